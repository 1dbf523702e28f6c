"""What the communication passes share."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ...analysis.replicas import varying_axes
from ...dialects.define.definition import dist, pd
from ...dialects.dist.jobs import JobOp, is_pipelined
from ...dialects.dist.ops import COLLECTIVES
from ...dialects.dist.pipeline import Pipeline
from ...dialects.dist.placement import MICRO, Mesh
from ...dialects.dist.program import is_local, mesh_of
from ...dialects.errors import PirkitError
from ...dialects.ir.control_flow import GroupOp, IfOp, WhileOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import place
from ...dialects.ir.program import functions, ops_in
from ...drr import Pattern, apply_patterns
from ..base import Form, Pass, PassType, Phase, Report


def is_between_ranks(over: Mesh) -> bool:
    """A collective over the axis of micro-batches is to become accumulation, so no pass here touches it."""
    return over.size > 1 and MICRO not in over.names


def is_collective(op: Operation) -> bool:
    return isinstance(op, DefinedOp) and op.DEFINITION in COLLECTIVES


def is_movable(op: Operation, divergent: frozenset[str]) -> bool:
    """Whether the op may run later than it does. `divergent` is as in `Replicas`."""
    if not isinstance(op, DefinedOp):
        return False
    if is_collective(op):
        return divergent.isdisjoint(op["over"].names)
    return not op.DEFINITION.effect or is_op(
        op, pd.data, pd.parameter, pd.fetch, pd.write_back, dist.expect_equal_sizes
    )


class Replicas:
    """Which ranks are sure to hold the same value, and to run the same block."""

    def __init__(self, function: func.FuncOp) -> None:
        self.body, self.axes = function.body.block, frozenset(mesh_of(function).names)
        self._stages = frozenset([Pipeline.of(function).axis] if is_pipelined(function) else [])
        varying = varying_axes(self.body)
        values: list[SSAValue] = [value for op in ops_in(self.body) for value in op.results]
        self._varying = {value: varying.get(value, frozenset()) for value in values}
        self.divergent = {self.body: frozenset[str]()}
        """Each block, with the axes along which some ranks may not run it.

        A collective over such an axis meets one of another block, so it must keep its form and its turn.
        """
        for op in ops_in(self.body):
            for block in (block for region in op.regions for block in region.blocks):
                self.divergent[block] = self.divergent[op.parent or self.body] | self._choosing(op)

    def varying(self, value: SSAValue) -> frozenset[str]:
        """A value that is newer than this analysis may vary along any axis."""
        return self._varying.get(value, self.axes)

    def agree(self, value: SSAValue, over: Mesh) -> bool:
        return self.varying(value).isdisjoint(over.names)

    def may_change(self, value: SSAValue) -> bool:
        """Whether the collective that makes this value may be replaced by others."""
        op = value.owner
        assert isinstance(op, DefinedOp) and op.parent is not None
        return is_between_ranks(op["over"]) and self.divergent[op.parent].isdisjoint(op["over"].names)

    def _choosing(self, op: Operation) -> frozenset[str]:
        if isinstance(op, IfOp):
            return self.varying(op.condition)
        if isinstance(op, WhileOp):
            return self.varying(op.results[0]) if op.results else self.axes
        if isinstance(op, GroupOp):
            return frozenset()
        return self._stages if isinstance(op, JobOp) else self.axes


@dataclass(frozen=True)
class CommunicationPass(Pass):
    """It takes a local program. One without a mesh has no collectives, and so leaves it nothing to do."""

    phase, type = Phase.LOCAL, PassType.COMM_OPT

    def run_on(self, module: ModuleOp, report: Report) -> None:
        for function in functions(module):
            if mesh_of(function).size > 1 and not is_local(function):
                raise PirkitError(f"{place(function)}: {self.name} needs {Form.LOCAL.value}")
        super().run_on(module, report)


@dataclass(frozen=True)
class CollectiveRewrite(CommunicationPass):
    """Applies patterns, which may ask what the ranks agree on."""

    def patterns(self, replicas: Replicas) -> Sequence[Pattern]:
        raise NotImplementedError

    def run(self, function: func.FuncOp, report: Report) -> None:
        outcome = apply_patterns(function, self.patterns(Replicas(function)), explain=report.explain)
        for name, times in outcome.applied.items():
            report.count(name, times)
        report.near_misses += map(str, outcome.near_misses)
