"""A loss such as `loss[loss > 0].mean()` is written with a mask, so that each micro-batch can do its part."""

import math
from typing import Any

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.common.bodies import constant, narrow, widen
from ...dialects.types import is_float
from ...drr import Destination, Source, Value, one_of, pattern, tensor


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
    src: Source, dst: Destination, x: Value = tensor("..."), mask: Value = tensor("...")
) -> dict[Value, Any]:
    selected = src.masked_select(x, mask)
    summed = src.optional(src.cast(selected, dtype="float32"), selected)
    axis = one_of((), (0,), (-1,))
    out = src.either(mean=src.mean(summed, axis=axis), mean_all=src.mean_all(summed), sum=src.sum(summed, axis=axis))
    src.require("floats", lambda x: is_float(x.dtype), x)
    return {out: dst.compute(_masked_reduction, x, mask, out.which, summed.which)}
