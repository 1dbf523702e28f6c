"""The usual ways to write the parts of a transformer. Each helper adds them to a source graph."""

import math
from typing import Any, NamedTuple

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.fused.transformer import SWAP_HEADS, UPSCALE
from ...dialects.types import is_float
from ...drr import ANY, Source, Value, attribute, one_of


class Dropout(NamedTuple):
    """The attributes of a dropout that may be absent; its rate is then 0."""

    rate: Any
    mode: Any
    fix_seed: Any
    seed: Any
    key: Any


def dropout(src: Source, x: Value, is_test: Any, operand: Value | None = None) -> tuple[Value, Dropout]:
    """x, or the dropout of `operand`, which is x by default."""
    found = Dropout(
        attribute(0.0, 0.4),
        attribute(UPSCALE, "downgrade_in_infer"),
        attribute(False, True),
        attribute(0, 7),
        attribute(0, 1, 2),
    )
    dropped, _ = src.dropout(
        operand or x,
        p=found.rate,
        is_test=is_test,
        mode=found.mode,
        fix_seed=found.fix_seed,
        seed=found.seed,
        key=found.key,
    )
    return src.optional(dropped, x), found


def linear(src: Source, x: Value, name: str, inputs: str, outputs: str) -> tuple[Value, Value, Value]:
    """The result, the weight, and the bias, which may be absent."""
    weight, bias = src.tensor(f"{name}_weight", f"{inputs} {outputs}"), src.tensor(f"{name}_bias", outputs)
    product = x @ weight
    return src.optional(product + bias, product), weight, bias


def layer_norm(src: Source, x: Value) -> tuple[Value, list[Value], Any]:
    """Over the last dimension. The result, the scale and bias, and epsilon."""
    vectors = [src.tensor(name, "e", optional=True) for name in ("norm_scale", "norm_bias")]
    epsilon, begin = attribute(1e-5, 0.1), attribute(2)
    src.require("a norm over the last dimension", lambda x, begin: begin % x.ndim == x.ndim - 1, x, begin)
    return src.layer_norm(x, *vectors, epsilon=epsilon, begin_norm_axis=begin)[0], vectors, epsilon


def one_dtype(src: Source, *tensors: Any) -> None:
    src.require("one dtype", lambda *tensors: len({x.dtype for x in tensors if x is not None}) == 1, *tensors)


def four_dimensional(x: Any) -> Any:
    """With leading dimensions of size 1. None stays None."""
    return x if x is None or x.ndim == 4 else pd.unsqueeze(x, axis=range(4 - x.ndim))


class Casts:
    """The casts that a pattern looks through. Its fused op works in float32 inside, so it needs none of them."""

    def __init__(self, src: Source) -> None:
        self.src = src
        self.results: list[Value] = []

    def optional(self, x: Value) -> Value:
        self.results.append(self.src.cast(x, dtype=ANY))
        return self.src.optional(self.results[-1], x)

    def require_no_narrower_than(self, *tensors: Value) -> None:
        """A cast to a dtype that is narrower than all of these rounds on purpose."""
        self.src.require("no cast that rounds on purpose", _keep_precision, self.results, tensors)


def _keep_precision(casts: list[Symbol | None], tensors: tuple[Symbol | None, ...]) -> bool:
    own = {x.dtype for x in tensors if x}
    least = min(dtype.itemsize for dtype in own)
    return all(is_float(x.dtype) and (x.dtype in own or x.dtype.itemsize > least) for x in casts if x)


def selected(src: Source, condition: Value, x: Value, y: Value) -> Value:
    """`where`, also as Paddle's Python broadcasts for it: by adding zeros of all three shapes to each operand."""
    for_x, for_y, for_condition = (src.full_like(like, value=0.0, dtype=ANY) for like in (x, y, condition))
    zeros = for_x + for_y + src.cast(for_condition, dtype=ANY)
    stretched = src.cast(src.cast(condition, dtype=ANY) + zeros, dtype="bool")
    return src.either(src.where(stretched, x + zeros, y + zeros), src.where(condition, x, y))


class Attention:
    """softmax(scale * q k^T + mask) v, with the scale anywhere, by multiplying or dividing.

    Each of q, k and v is given twice: as [b s h d], to be found behind a transpose, and as [b h s d].
    In self-attention, all three must be found in the same form.
    A subclass adds spellings through `repeated`, `converted` and `masked`.
    """

    def __init__(
        self,
        src: Source,
        rows_first: tuple[Value, ...],
        heads_first: tuple[Value, ...],
        is_test: Any,
        is_self_attention: bool = False,
    ) -> None:
        self.src, self.factors = src, list[Any]()
        q_rows = self.scaled(rows_first[0])
        k_rows = self.scaled(self.repeated(rows_first[1], 2))
        v_rows = self.repeated(rows_first[2], 2)
        transposed = [src.transpose(x, perm=SWAP_HEADS) for x in (q_rows, k_rows, v_rows)]
        if is_self_attention:
            q, k, v = src.together(rows_first=transposed, heads_first=heads_first)
            src.require("q, k and v in one layout", lambda *found: all(found) or not any(found), *rows_first)
        else:
            q, k, v = map(src.either, transposed, heads_first)
        q = self.converted(self.scaled(q))
        k = self.scaled(self.repeated(k, 1))
        v = self.converted(self.repeated(v, 1))
        k_columns = src.either(
            src.transpose(k_rows, perm=(0, 2, 3, 1)), src.transpose(k, perm=one_of((0, 1, 3, 2), (0, 1, -1, -2)))
        )
        self.product = src.either(
            src.matmul(q, self.converted(k), transpose_y=True), q @ self.converted(self.scaled(k_columns))
        ).shaped("b h s t")
        scores = self.masked(self.scaled(self.product, self.converted(self.product)))
        weights = src.softmax(self.converted(scores), axis=one_of(-1, 3)).shaped("b h s t")
        dropped, self.dropout = dropout(src, weights, is_test, self.converted(weights))
        self.out = self.converted(dropped) @ v
        self.scale = src.compute(math.prod, self.factors)
        src.require("a finite scale other than 0", lambda scale: scale != 0 and math.isfinite(scale), self.scale)

    def repeated(self, x: Value, axis: int) -> Value:
        """k or v, whose heads lie along the axis."""
        return x

    def converted(self, x: Value) -> Value:
        return x

    def masked(self, scores: Value) -> Value:
        src = self.src
        self.mask = src.tensor("mask").like("b|1 h|1 s s", "1")
        src.require("a mask of at most four dimensions", lambda mask: mask is None or mask.ndim <= 4, self.mask)
        return src.optional(scores + self.mask, scores)

    def scaled(self, x: Value, operand: Value | None = None) -> Value:
        """x, or a multiple of `operand`, which is x by default."""
        src, number, operand = self.src, attribute(1.0, 0.3, 2.0), operand or x
        constant = src.constant(number)
        product = src.scale(operand, scale=number, bias_after_scale=ANY)
        spelled = src.either(product, operand * constant, divide=operand / constant, plain=x)
        self.factors.append(src.compute(_factor, spelled.which, number))
        return spelled


def _factor(spelling: Any, number: float) -> float:
    return (1 / number if number else math.inf) if spelling == "divide" else number
