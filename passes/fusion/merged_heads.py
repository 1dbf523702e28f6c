"""Attention whose heads are merged into the batch, as in Bloom and BART, gets four dimensions so that it can fuse."""

from typing import Any, NamedTuple

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.common.bodies import as_dtype
from ...dialects.pd_op.fused.transformer import UPSCALE
from ...dialects.types import is_float
from ...drr import ANY, Destination, Source, Value, attribute, one_of, pattern, tensor


class _Step(NamedTuple):
    """A factor for the scores, and then a mask, which is None if there is none."""

    factor: float
    mask: Symbol | None
    scores: Symbol
    """What the mask is added to."""


def _in_four_dimensions(
    q: Symbol, k: Symbol, by_rows: bool, v: Symbol, steps: list[_Step], softmax: Symbol, heads: int
) -> Symbol:
    def apart(x: Symbol) -> Symbol:
        return pd.reshape(x, shape=[-1, heads, *x.shape[1:]])

    rows = apart(k) if by_rows else pd.transpose(apart(k), perm=[0, 1, 3, 2])
    scores = pd.matmul(apart(q), rows, transpose_y=True)
    for factor, mask, like in steps:
        scores = as_dtype(scores, like.dtype)
        scores = scores if factor == 1 else scores * factor
        if mask is not None:
            is_merged = mask.ndim == like.ndim == 3 and mask.shape[0] != 1
            scores += apart(mask) if is_merged else mask
    return as_dtype(pd.softmax(as_dtype(scores, softmax.dtype)), v.dtype) @ apart(v)


@pattern(benefit=3)
def merged_heads(
    src: Source, dst: Destination, q: Value = tensor("n s d"), v: Value = tensor("n t e")
) -> dict[Value, Any]:
    steps, casts = list[Value](), list[Value]()

    def regrouped(x: Value, shape: str) -> Value:
        return src.optional(src.reshaped(x, shape), x)

    def converted(x: Value) -> Value:
        casts.append(src.cast(x, dtype=ANY))
        return src.optional(casts[-1], x)

    def scaled_and_masked(x: Value) -> Value:
        factor, mask = attribute(1.0, 0.3), src.tensor("mask").like("s t", "1 1 t")
        x = converted(x)
        x = src.optional(src.scale(x, scale=factor, bias_after_scale=ANY), x)
        total = x + mask
        steps.append(src.compute(_Step, factor, mask, x))
        src.require("a mask that adds no size", lambda x, total: not total or total.shape == x.shape, x, total)
        return src.optional(total, x)

    rows, columns = src.tensor("k", "n t d").like("4 t d"), src.tensor("k", "n d t").like("4 d t")
    scores = src.either(src.matmul(q.like("4 s d"), rows, transpose_y=True), q @ columns, src.bmm(q, columns))
    scores = scaled_and_masked(regrouped(scaled_and_masked(scores), "b h s t"))
    softmax = src.softmax(converted(regrouped(scores, "n s t")), axis=one_of(-1))
    weights = regrouped(converted(softmax), "n s t")
    # A dropout that drops would draw other numbers in four dimensions.
    weights = src.optional(src.dropout(weights, p=ANY, is_test=True, mode=UPSCALE)[0], weights)
    out = src.reshaped(src.either(weights @ v.like("4 t e"), src.bmm(weights, v)), "b h s e")

    sizes = [src.size(name) for name in "hsdte"]
    src.require("static sizes, but for the batch", lambda sizes: min(sizes) > 0, sizes)
    src.require("floats", lambda found: all(is_float(x.dtype) for x in found if x), [q, *casts])
    k, by_rows = dst.compute(lambda rows, columns: rows or columns, rows, columns), dst.compute(bool, rows)
    return {out: dst.compute(_in_four_dimensions, q, k, by_rows, v, steps, softmax, sizes[0])}
