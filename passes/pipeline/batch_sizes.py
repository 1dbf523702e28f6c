"""The size of a dynamic batch is read from the inputs, which all micro-batches have before any of them runs."""

from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from xdsl.ir import Block, SSAValue

from ...dialects.define.definition import dist, pd
from ...dialects.dist.placement import MICRO
from ...dialects.errors import ShapeError
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.pd_op.common.bodies import count_of
from ...dialects.types import DYNAMIC, Meta, meta, meta_of
from .dataflow import Dataflow

_TRIAL_SIZE = 720_720
"""Any small number divides it."""


class _Size(NamedTuple):
    """A multiple of the size of a value's dimension."""

    value: SSAValue
    dim: int
    ratio: Fraction


def accumulate_before_other_axes(block: Block) -> None:
    """Lowering totals a size over all the axes that split it at once. Here `micro` gets a collective of its own."""
    for op in list(block.ops):
        if not isinstance(op, DefinedOp) or not is_op(op, dist.all_reduce, dist.all_gather):
            continue
        group = op["over"]
        others = [axis for axis in group.names if axis != MICRO]
        is_separable = op.DEFINITION is dist.all_reduce or group.names[-1:] == (MICRO,)
        if MICRO in group.names and others and is_separable:
            value = op.operands[0]
            with Builder(op):
                for axes in ([MICRO], others):
                    value = op.DEFINITION(value, **{**op.call.attributes, "over": group.along(axes)}).value
            op.results[0].replace_all_uses_with(value)
            block.erase_op(op)


def read_sizes_from_inputs(flow: Dataflow, blocking: Iterable[DefinedOp]) -> None:
    """For those of the accumulations that add up or join the sizes of an activation."""
    for accumulation in blocking:
        op = accumulation.operands[0].owner
        if isinstance(op, DefinedOp) and op.DEFINITION is pd.unsqueeze:
            op = op.operands[0].owner
        if not isinstance(op, DefinedOp) or op.DEFINITION is not pd.slice or len(op.operands) != 1:
            continue
        shape = op.operands[0].owner
        if not isinstance(shape, DefinedOp) or shape.DEFINITION is not pd.shape64 or meta_of(op.results[0]).ndim:
            continue
        size: _Size | None = _Size(shape.operands[0], op["starts"][0], Fraction(1))
        while size is not None and size.value.owner in flow.stateful:
            size = _in_operand(size)
        if size is not None:
            with Builder(op):
                own = count_of(Symbol(size.value), [size.dim], "int64") * size.ratio.numerator
                if size.ratio.denominator != 1:
                    own = pd.floor_divide(own, pd.full(shape=[], value=size.ratio.denominator, dtype="int64"))
            op.results[0].replace_all_uses_with(own.value)


def _in_operand(size: _Size) -> _Size | None:
    """The same size in terms of an operand of the op that makes it. Shape inference says whether that settles it."""
    op = size.value.owner
    if not isinstance(op, DefinedOp) or op.call.relation is None:
        return None
    index = op.results.index(size.value)
    relation = op.call.relation
    factor = (relation.results[index] or ())[size.dim]
    found: list[tuple[SSAValue, int]] = []
    trial_metas: list[Meta] = []
    for value, factors in zip(op.operands, relation.operands):
        tensor = meta_of(value)
        dims = [dim for dim, own in enumerate(factors) if own == factor and tensor.shape[dim] == DYNAMIC]
        found += [(value, dim) for dim in dims]
        shape = [_TRIAL_SIZE if dim in dims else length for dim, length in enumerate(tensor.shape)]
        trial_metas.append(meta(shape, tensor.dtype))
    try:
        trial = op.call.with_metas(tuple(trial_metas)).relation
    except ShapeError:
        return None
    result = trial.result_metas[index] if trial else None
    if not found or result is None or result.shape[size.dim] == DYNAMIC:
        return None
    return _Size(*found[0], size.ratio * Fraction(result.shape[size.dim], _TRIAL_SIZE))
