"""Keep only a rank's shard of a gathered activation for the backward pass, as Megatron's sequence parallelism does."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, OpResult

from ...analysis.cost.sizes import assumed_bytes
from ...analysis.dataflow import data_read, forward_slice
from ...analysis.training_step import Role, Roles, roles_of
from ...dialects.define.definition import dist, pd
from ...dialects.dist.placement import MICRO
from ...dialects.dist.program import has_sub_meshes
from ...dialects.interface import named_ops
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.program import ops_of_kind
from ...dialects.ir.xdsl_internals import replace_operands
from ...spmd.lowering.reasons import reasons_of, set_reasons
from ..base import Form, Pass, PassType, Phase, Report


@dataclass(frozen=True)
class RegatherActivationsPass(Pass):
    """Gather a split activation again in the backward pass, instead of keeping it whole."""

    name = "regather-activations"
    phase = Phase.LOCAL
    priority = 50
    needs = Form.LOCAL
    type = PassType.CALC_OPT
    tolerance = 0

    min_bytes: int = 1 << 24
    """A smaller tensor is kept, which costs less than another collective."""

    def run(self, function: func.FuncOp, report: Report) -> None:
        block = function.body.block
        gathers = list(filter(self._is_large_gather, ops_of_kind(block, dist.all_gather)))
        if not gathers or has_sub_meshes(function):
            return
        roles = roles_of(function)
        position = {op: index for index, op in enumerate(roles)}
        on_inputs = forward_slice(block, named_ops(function).inputs.values())
        for gather in gathers:
            if roles.get(gather) is Role.FORWARD and gather in on_inputs:
                readers = sorted(_backward_readers(gather, roles), key=position.__getitem__)
                report.count("activations gathered again", bool(readers) and _gather_again(gather, readers, roles))

    def _is_large_gather(self, op: DefinedOp) -> bool:
        return MICRO not in op["over"].names and assumed_bytes(op.results[0]) >= self.min_bytes


def _backward_readers(gather: DefinedOp, roles: Roles) -> set[Operation]:
    (whole,) = gather.results
    readers = {use.operation for use in whole.uses}
    return {op for op in readers if roles.get(op) is Role.BACKWARD and whole in data_read(op)}


def _gather_again(gather: DefinedOp, readers: list[Operation], roles: Roles) -> bool:
    """It waits for a gradient, so that no pass or executor merges the two gathers or runs this one early."""
    first = readers[0]
    made = [value for value in first.operands if isinstance(value, OpResult)]
    incoming = [value for value in made if roles.get(value.op) is Role.BACKWARD]
    if not incoming:
        return False
    with Builder(first) as builder:
        shard = pd.depend(gather.operands[0], incoming[-1:]).value
        again = builder.add(gather.call, [shard], gather.results[0].type)
    set_reasons(builder.ops[-1], reasons_of(gather))
    for reader in readers:
        replace_operands(reader, {gather.results[0]: again})
    return True
