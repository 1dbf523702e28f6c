"""Hold, add up and reduce the parameters' gradients in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from ...analysis.dataflow import values_read
from ...analysis.dead_code import erase_dead_chains
from ...analysis.training_step import Role, TrainingStep, is_update, training_step
from ...dialects.define.definition import dist, pd
from ...dialects.dist.program import mesh_of
from ...dialects.dist.submeshes import SubMeshAttr, holders_of, is_transfer
from ...dialects.ir.builder import ON, Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.pd_op.common.bodies import widen
from ...dialects.types import is_half, meta, meta_of
from ...verify.precision import COARSE
from ..base import Pass, PassType, Phase, Report
from .casting import SINGLE, dtype_of

MASTER_GRAD = "master_grad"
"""On the cast of a gradient to float32: it moves ahead of the gradient's sums, once the program is lowered."""
_SUMS = (pd.add_n, dist.all_reduce, dist.reduce_scatter, dist.slice)


def _in_float32(value: SSAValue) -> Attribute:
    return meta(meta_of(value).shape, SINGLE).type


def _widened(value: SSAValue) -> SSAValue:
    """A float32 form, made as early as it can be: before the sum of a gradient's parts, or before its reduction."""
    op = value.owner
    assert isinstance(op, Operation)
    is_sum = is_op(op, *_SUMS) and all(isinstance(term, OpResult) for term in op.operands)
    if isinstance(op, DefinedOp) and is_sum:
        operands = [_widened(operand) for operand in op.operands]
        call = op.call.with_metas(tuple(map(meta_of, operands)))
        made = op.from_call(call, operands, [_in_float32(value)], op.result_sizes, op.attributes, op.location)
        Builder(op).insert(made)
        return made.results[0]
    return _cast(value)


def _cast(value: SSAValue) -> SSAValue:
    op = value.owner
    assert isinstance(op, Operation)
    with Builder(op.next_op, like=op) as builder:
        builder.attributes[MASTER_GRAD] = UnitAttr()
        if is_transfer(op):  # its senders run it too, but get no result
            builder.attributes[ON] = SubMeshAttr(holders_of(value))
        return pd.cast(value, dtype=SINGLE).value


@dataclass(frozen=True)
class MasterGradPass(Pass):
    """Cast each 16-bit gradient to float32 as it is made."""

    name = "auto-parallel-master-grad-pass"
    priority = -20
    type = PassType.CALC_OPT
    tolerance = COARSE
    only_rounds = True

    def parts(self) -> Sequence[Pass]:
        return [_BeforeLowering(), _AfterLowering()]

    def run(self, function: func.FuncOp, report: Report) -> None:
        self._widen(function, report, _widened)

    def _widen(self, function: func.FuncOp, report: Report, widened_form: Callable[[SSAValue], SSAValue]) -> None:
        step = training_step(function, self.name)
        optimizer = [op for op, role in step.roles.items() if role is Role.OPTIMIZE]
        read = dict.fromkeys(value for op in optimizer for value in values_read(op))
        gradients = [value for value in read if is_half(dtype_of(value)) and step.is_gradient(value)]
        widened = {_hand_to_optimizer(widened_form(gradient), gradient, step) for gradient in gradients}
        _widen_readers([op for op in optimizer if op.parent], widened)
        report.count("gradients in float32", len(gradients))


def _hand_to_optimizer(widened: SSAValue, gradient: SSAValue, step: TrainingStep) -> SSAValue:
    uses = [use for use in gradient.uses if step.roles.get(use.operation) is Role.OPTIMIZE]
    for use in uses:
        reader = use.operation
        if is_op(reader, pd.cast) and dtype_of(reader.results[0]) == SINGLE:
            reader.results[0].replace_all_uses_with(widened)
            erase_dead_chains([reader])
        elif not is_op(reader, pd.fetch, pd.write_back):
            reader.operands[use.index] = widened
    erase_dead_chains([gradient.owner])
    return widened


def _widen_readers(ops: Sequence[Operation], widened: set[SSAValue]) -> None:
    """In a program that was 16-bit from the start, the ops between a gradient and its update widen with it."""
    for op in ops:
        if widened.isdisjoint(op.operands) or not isinstance(op, DefinedOp):
            continue
        narrow_results = [value for value in op.results if is_half(dtype_of(value))]
        if op.DEFINITION.effect or is_update(op) or is_op(op, pd.cast) or not narrow_results:
            continue
        with Builder(op):
            op.operands = [widen(Symbol(value)).value if is_half(dtype_of(value)) else value for value in op.operands]
        widened.update(map(_retype_as_float32, narrow_results))


def _retype_as_float32(value: SSAValue) -> SSAValue:
    """Fetches and state keep their dtype."""
    dtype = dtype_of(value)
    widened = Rewriter.replace_value_with_new_type(value, _in_float32(value))
    for use in list(widened.uses):
        if is_op(use.operation, pd.fetch, pd.write_back):
            with Builder(use.operation):
                use.operation.operands[use.index] = pd.cast(widened, dtype=dtype).value
    return widened


@dataclass(frozen=True)
class _BeforeLowering(MasterGradPass):
    """On a mesh a tied weight's terms are cast only afterwards, or lowering would reduce each by itself."""

    def run(self, function: func.FuncOp, report: Report) -> None:
        self._widen(function, report, _cast if mesh_of(function).names else _widened)


@dataclass(frozen=True)
class _AfterLowering(MasterGradPass):
    """Lowering reduces a gradient where it is smallest, which is before its cast."""

    phase = Phase.LOCAL
    is_repeat = True

    def run(self, function: func.FuncOp, report: Report) -> None:
        casts = [op for op in function.walk() if MASTER_GRAD in op.attributes]
        for cast in casts:
            if is_op(cast.operands[0].owner, *_SUMS):
                cast.results[0].replace_all_uses_with(_widened(cast.operands[0]))
                erase_dead_chains([cast])
                report.count("reductions in float32")
