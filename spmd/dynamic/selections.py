"""A loss such as `loss[loss > 0].mean()` is written with a mask, so that no size depends on data.

Each micro-batch can then do its part, and XLA can compile it.
"""

import math
from typing import Any, TypeVar

from xdsl.ir import Operation

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...dialects.ir.operation import is_op
from ...dialects.pd_op.common.bodies import constant, narrow, widen
from ...dialects.types import is_float
from ...drr import Destination, Source, Value, apply_patterns, one_of, pattern, tensor

_Root = TypeVar("_Root", bound=Operation)


def _masked_reduction(x: Symbol, mask: Symbol, kind: str, is_widened: bool) -> Symbol:
    x = pd.cast(x, dtype="float32") if is_widened else x
    total = pd.sum(widen(pd.where(mask, x, pd.full_like(x, value=0))))
    if kind == "sum":
        return narrow(total, x)
    count = pd.cast(pd.sum(mask), dtype=total.dtype)
    # The mean of nothing is NaN, but its gradient is zero.
    mean = total / pd.maximum(count, constant(1, count))
    return narrow(pd.where(pd.equal(count, constant(0, count)), constant(math.nan, mean), mean), x)


@pattern
def reduce_selected(
    src: Source, dst: Destination, x: Value = tensor("..."), mask: Value = tensor("...", dtype="bool")
) -> dict[Value, Any]:
    selected = src.masked_select(x, mask)
    summed = src.optional(src.cast(selected, dtype="float32"), selected)
    axis = one_of((), (0,), (-1,))
    out = src.either(mean=src.mean(summed, axis=axis), mean_all=src.mean_all(summed), sum=src.sum(summed, axis=axis))
    src.require("floats", lambda x: is_float(x.dtype), x)
    return {out: dst.compute(_masked_reduction, x, mask, out.which, summed.which)}


def _masked_rows(x: Symbol, mask: Symbol, kind: str, is_widened: bool) -> Symbol:
    mask = pd.unsqueeze(mask, axis=range(mask.ndim, x.ndim)) if mask.ndim < x.ndim else mask
    return _masked_reduction(x, pd.expand_as(mask, x), kind, is_widened)


@pattern
def reduce_selected_rows(
    src: Source, dst: Destination, x: Value = tensor(), mask: Value = tensor(dtype="bool")
) -> dict[Value, Any]:
    """Paddle's `x[mask]`, if the mask has fewer dimensions."""
    selected = src.gather_nd(x.like("a b c", "a b 1"), src.nonzero(mask.like("a b")))
    summed = src.optional(src.cast(selected, dtype="float32"), selected)
    out = src.either(mean=src.mean(summed), mean_all=src.mean_all(summed), sum=src.sum(summed))
    src.require("floats", lambda x: is_float(x.dtype), x)
    src.require("a mask of the first dimensions", lambda x, mask: x.shape[: mask.ndim] == mask.shape, x, mask)
    src.differs_on("dynamic", "a dynamic size of the mask is taken to be that of x")
    return {out: dst.compute(_masked_rows, x, mask, out.which, summed.which)}


def without_selections(root: _Root) -> _Root:
    """Of a module or a function: a copy, if anything may change."""
    if any(is_op(op, pd.masked_select, pd.nonzero) for op in root.walk()):
        root = root.clone()
        apply_patterns(root, [reduce_selected, reduce_selected_rows], fold=False)
    return root
