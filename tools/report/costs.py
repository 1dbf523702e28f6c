"""What a step costs the ranks: one rank for each stage or sub-mesh, the one that holds the largest pieces."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...dialects.dist.jobs import SCHEDULED, holders, is_pipelined, job_needs
from ...dialects.dist.pipeline import Pipeline
from ...dialects.dist.placement import MICRO, Mesh
from ...dialects.dist.program import is_local, mesh_of
from ...dialects.dist.submeshes import EVERY, is_transfer, sub_mesh_of
from ...dialects.interface import Variable, interface
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.program import ops_in
from ...runtime.interpreter import Lifetimes
from .shapes import Shape, Shapes
from .stages import Stages
from .walk import Trace, Walk, bytes_of


@dataclass(frozen=True)
class RankCost:
    coordinates: dict[str, int]
    state: dict[str, int]
    """The bytes of each persistable that the rank holds."""
    trace: Trace
    job_flops: Mapping[Operation, int]
    unsized: Mapping[SSAValue, None]


class Costs:
    def __init__(self, function: func.FuncOp, inputs: Mapping[str, Shape]) -> None:
        self.block, self.ports = function.body.block, interface(function)
        mesh = mesh_of(function)
        self.mesh = mesh if is_local(function) else Mesh()
        self.pipeline = Pipeline.of(function) if is_pipelined(function) else None
        if self.pipeline:
            mesh = Mesh((*mesh.names, MICRO), (*mesh.sizes, self.pipeline.micro_batches))
        self.shapes, self._lifetimes = Shapes(self.block, mesh, inputs), Lifetimes().of(self.block)
        self._stages = Stages(function, self.shapes, self._lifetimes) if self.pipeline else None
        self._held: dict[int | None, list[Variable]] = {}
        for port in (self.ports.writes | self.ports.state).values():
            for stage in holders(port.op) or [None]:
                self._held.setdefault(stage, []).append(port)

    def representatives(self) -> Iterator[dict[str, int]]:
        """A rank at each position that the program names, and the first of the rest."""
        named: dict[str, set[int]] = {axis: set() for axis in self.mesh.names}
        if self.pipeline:
            named[self.pipeline.axis].update(range(len(self.pipeline.schedule.stages)))
        for op in ops_in(self.block) if named else ():
            for axis, position in sub_mesh_of(op):
                named[axis].add(position)
            if isinstance(op, DefinedOp) and is_transfer(op):
                named[op["over"].names[0]].update({op["source"], op["target"]} - {EVERY})
        choices = [
            sorted({*positions, *itertools.islice((i for i in range(size) if i not in positions), 1)})
            for positions, size in zip(named.values(), self.mesh.sizes)
        ]
        return (dict(zip(named, chosen)) for chosen in itertools.product(*choices))

    def of(self, coordinates: dict[str, int]) -> RankCost:
        stage = coordinates[self.pipeline.axis] if self.pipeline else -1
        ports = (port for key in (None, stage) for port in self._held.get(key, ()))
        state = {
            port.name: bytes_of(self.shapes.of(port.value, coordinates).tensor)
            for port in ports
            if sub_mesh_of(port.op).holds(coordinates)
        }
        if self._stages:
            return RankCost(coordinates, state, *self._stages.trace(coordinates))
        walk = Walk(self.shapes, self._lifetimes, coordinates)
        return RankCost(coordinates, state, walk.trace(self.block)[0], {}, walk.unsized)


def timeline(pipeline: Pipeline, job_flops: Mapping[Operation, int]) -> dict[str, Any]:
    """When each job runs, if it takes as long as its FLOPs and transfers are free."""
    needs, jobs = job_needs(pipeline.jobs), [job for job in pipeline.jobs if job.kind in SCHEDULED]
    even = {"F": 1, "B": 1 if any(job.kind == "W" for job in jobs) else 2, "W": 1}
    is_timed = any(job_flops[job] for job in jobs)
    costs: dict[Any, float] = {(j.stage, j.kind, j.chunk): job_flops[j] if is_timed else even[j.kind] for j in jobs}
    ends, ideal = pipeline.schedule.timeline(needs, costs), pipeline.schedule.timeline(needs, even)
    length, ideal_length = (max(end for own in stages for _, end in own) for stages in (ends, ideal))
    stages = [
        [{"job": str(a), "start": end - costs[stage, a.kind, a.chunk], "end": end} for a, end in own]
        for stage, own in enumerate(ends)
    ]
    return {
        "axis": pipeline.axis,
        "micro_batches": pipeline.micro_batches,
        "bubble": 1 - sum(costs.values()) * pipeline.micro_batches / (length * len(stages)),
        "bubble_if_balanced": 1 - sum(even[a.kind] for own in ideal for a, _ in own) / (ideal_length * len(stages)),
        "unit": "FLOPs" if is_timed else "ticks",
        "length": length,
        "stages": stages,
    }
