"""What a step of a whole program costs its ranks. Start here."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...dialects.dist.jobs import JobOp, holders, is_pipelined
from ...dialects.dist.placement import MICRO, Mesh
from ...dialects.dist.program import has_sub_meshes, is_local, mesh_of
from ...dialects.dist.submeshes import EVERY, is_transfer, sub_mesh_of
from ...dialects.errors import PirkitError, ShapeError
from ...dialects.interface import Variable, interface
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.ir.program import ops_in
from ..liveness import Lifetimes
from ..shapes.ranks import RankShapes
from ..shapes.shards import Shape
from ..stages import Stages
from .pipeline import stage_cost
from .sizes import bytes_of
from .walk import Event, Trace, Walk


@dataclass(frozen=True)
class RankCost:
    coordinates: dict[str, int]
    state: dict[str, int]
    """The bytes of each persistable that the rank holds."""
    resident_bytes: int
    """Of the state that is there when the step begins, which is all but what it only writes."""
    trace: Trace
    """Its FLOPs, its messages, and its memory beyond the resident state."""
    job_flops: Mapping[Operation, int]
    unsized: Mapping[SSAValue, None]
    """The values of which a size is not known, and counts as 1."""
    job_events: Mapping[Operation, list[Event]]
    """In a pipeline, one run of each job, and the transfers of what is sent once a step."""

    @property
    def state_bytes(self) -> int:
        return sum(self.state.values())

    @property
    def peak_bytes(self) -> int:
        return self.resident_bytes + self.trace.peak


class ProgramCost:
    """`inputs` holds the whole shapes of dynamic inputs. A program that is not lowered counts as one rank's."""

    def __init__(
        self, function: func.FuncOp, inputs: Mapping[str, Shape] = {}, shares: Mapping[Operation, float] = {}
    ) -> None:
        """`shares` are as for `RankShapes`."""
        self.function = function
        self.inputs = inputs
        self.shares = shares
        self.block = function.body.block
        self.variables = interface(function)
        self.mesh = mesh_of(function) if is_local(function) else Mesh()
        self.stages = Stages(function) if is_pipelined(function) else None
        self.pipeline = self.stages.pipeline if self.stages else None

        axes = mesh_of(function)
        if self.pipeline:
            axes = Mesh((*axes.names, MICRO), (*axes.sizes, self.pipeline.micro_batches))
        self.shapes = RankShapes(self.block, axes, inputs, shares=shares, on_misfit=self._refuse_input_sizes)

        self._state_on: dict[int | None, list[Variable]] = {}
        """By stage. What all stages hold is under None."""
        for variable in (self.variables.writes | self.variables.state).values():
            for stage in holders(variable.op) or [None]:
                self._state_on.setdefault(stage, []).append(variable)

    @cached_property
    def _lifetimes(self) -> Lifetimes:
        return Lifetimes(self.block)

    def _refuse_input_sizes(self, op: Operation, error: ShapeError) -> None:
        """In a branch or a loop, these sizes may never reach the op."""
        always_runs = op.parent is self.block or isinstance(op.parent_op(), JobOp)
        if self.inputs and always_runs and not self.shares:
            raise PirkitError(f"{describe(op)}: the sizes of the inputs do not fit: {error}") from None

    def representatives(self) -> Iterator[dict[str, int]]:
        """A rank for each stage or sub-mesh, and for the rest. On other axes the first, whose shards are largest."""
        named: dict[str, set[int]] = {axis: set() for axis in self.mesh.names}
        if self.pipeline:
            named[self.pipeline.axis].update(range(len(self.pipeline.schedule.stages)))
        for op in ops_in(self.block) if named and has_sub_meshes(self.function) else ():
            for axis, position in sub_mesh_of(op):
                named[axis].add(position)
            if isinstance(op, DefinedOp) and is_transfer(op):
                (axis,) = op["over"].names
                named[axis].update({op["source"], op["target"]} - {EVERY})
        choices: list[list[int]] = []
        for positions, size in zip(named.values(), self.mesh.sizes):
            others = (position for position in range(size) if position not in positions)
            choices.append(sorted([*positions, *itertools.islice(others, 1)]))
        return (dict(zip(named, chosen)) for chosen in itertools.product(*choices))

    def of(self, coordinates: dict[str, int], new_walk: type[Walk] = Walk) -> RankCost:
        state = self._state_held(coordinates)
        resident = sum(size for name, size in state.items() if name in self.variables.state)
        if self.stages:
            stage = stage_cost(self.stages, self.shapes, coordinates, new_walk)
            return RankCost(coordinates, state, resident, *stage)
        walk = new_walk(self.shapes, coordinates)
        trace, _ = walk.trace(self.block, self._lifetimes)
        return RankCost(coordinates, state, resident, trace, {}, walk.unsized, {})

    def _state_held(self, coordinates: Mapping[str, int]) -> dict[str, int]:
        variables = self._state_on.get(None, [])
        if self.pipeline:
            variables = variables + self._state_on.get(coordinates[self.pipeline.axis], [])
        return {
            variable.name: bytes_of(self.shapes.of(variable.value, coordinates).tensor)
            for variable in variables
            if sub_mesh_of(variable.op).holds(coordinates)
        }
