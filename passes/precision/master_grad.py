"""Hold, add up and reduce the parameters' gradients in float32."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from ...analysis.dataflow import values_read
from ...analysis.dead_code import erase_dead_chains
from ...analysis.training_step import Role, is_update, training_step
from ...dialects.define.definition import dist, pd
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.types import is_half, meta, meta_of
from ...verify.precision import COARSE
from ..base import Pass, PassType, Phase, Report
from .casting import SINGLE, dtype_of

MASTER_GRAD = "master_grad"


def _widened(value: SSAValue) -> SSAValue:
    """A float32 form, made as early as it can be: before the sum of a gradient's parts, or before its reduction."""
    op = value.owner
    assert isinstance(op, Operation)
    is_sum = is_op(op, pd.add_n, dist.all_reduce, dist.reduce_scatter, dist.slice)
    if isinstance(op, DefinedOp) and is_sum and all(isinstance(v.owner, Operation) for v in op.operands):
        operands = [_widened(operand) for operand in op.operands]
        call, types = op.call.with_metas(tuple(map(meta_of, operands))), [meta(meta_of(value).shape, SINGLE).type]
        made = op.from_call(call, operands, types, op.result_sizes, op.attributes, op.location)
        Builder(op).insert(made)
        return made.results[0]
    with Builder(op.next_op, like=op) as builder:
        builder.attributes[MASTER_GRAD] = UnitAttr()
        return pd.cast(value, dtype=SINGLE).value


def _hoist(cast: Operation) -> None:
    cast.results[0].replace_all_uses_with(_widened(cast.operands[0]))
    erase_dead_chains([cast])


@dataclass(frozen=True)
class MasterGradPass(Pass):
    """Cast each 16-bit gradient to float32 as it is made."""

    name = "auto-parallel-master-grad-pass"
    priority, type, tolerance = -20, PassType.CALC_OPT, COARSE
    only_rounds = True

    def parts(self) -> Sequence[Pass]:
        return [self, _AfterLowering()]

    def run(self, function: func.FuncOp, report: Report) -> None:
        step = training_step(function, self.name)
        readers = [op for op, role in step.roles.items() if role is Role.OPTIMIZE]
        read = dict.fromkeys(v for op in readers for v in values_read(op) if is_half(dtype_of(v)))
        gradients = [value for value in read if step.roles.get(value.owner) is Role.BACKWARD]  # pyright: ignore
        if not gradients:
            return
        wide = list[SSAValue]()
        for gradient in gradients:
            uses = [use for use in gradient.uses if step.roles.get(use.operation) is Role.OPTIMIZE]
            wide.append(_widened(gradient))
            for use in uses:
                op = use.operation
                if is_op(op, pd.cast) and dtype_of(op.results[0]) == SINGLE:
                    op.results[0].replace_all_uses_with(wide[-1])
                    erase_dead_chains([op])
                elif not is_op(op, pd.fetch, pd.write_back):
                    op.operands[use.index] = wide[-1]
            erase_dead_chains([gradient.owner])
        _follow([op for op in readers if op.parent], set(wide))
        report.count("gradients in float32", len(gradients))


def _follow(ops: Sequence[Operation], wide: set[SSAValue]) -> None:
    """In a program that was 16-bit from the start, the ops between a gradient and its update widen with it."""
    for op in ops:
        if not any(value in wide for value in op.operands) or is_update(op):
            continue
        has_effect = not isinstance(op, DefinedOp) or op.DEFINITION.effect
        narrow = [value for value in op.results if is_half(dtype_of(value))]
        if has_effect or is_op(op, pd.cast) or not narrow:
            continue
        with Builder(op):
            op.operands = [pd.cast(v, dtype=SINGLE).value if is_half(dtype_of(v)) else v for v in op.operands]
        for value in narrow:
            dtype, new = (
                dtype_of(value),
                Rewriter.replace_value_with_new_type(value, meta(meta_of(value).shape, SINGLE).type),
            )
            wide.add(new)
            for use in [use for use in new.uses if is_op(use.operation, pd.fetch, pd.write_back)]:
                with Builder(use.operation):
                    use.operation.operands[use.index] = pd.cast(new, dtype=dtype).value


@dataclass(frozen=True)
class _AfterLowering(MasterGradPass):
    """Lowering reduces a gradient where it is smallest, which is before its cast."""

    phase, priority, is_repeat = Phase.LOCAL, -20, True

    def run(self, function: func.FuncOp, report: Report) -> None:
        for op in [op for op in function.walk() if MASTER_GRAD in op.attributes]:
            if is_op(op.operands[0].owner, dist.all_reduce, dist.reduce_scatter, dist.slice):
                _hoist(op)
                report.count("reductions in float32")
