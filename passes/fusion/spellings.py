"""The usual ways to write the parts of a transformer. Each helper adds them to a source graph."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ...dialects.pd_op.fused.transformer import SWAP_HEADS, UPSCALE
from ...drr import ANY, Source, Value, attribute, one_of


class Dropout(NamedTuple):
    """The attributes of a dropout that may be absent; its rate is then 0."""

    rate: Any
    mode: Any
    fix_seed: Any
    seed: Any
    key: Any


def dropout(src: Source, x: Value, is_test: Any) -> tuple[Value, Dropout]:
    found = Dropout(
        attribute(0.0, 0.4),
        attribute(UPSCALE, "downgrade_in_infer"),
        attribute(False, True),
        attribute(0, 7),
        attribute(0, 1, 2),
    )
    dropped, _ = src.dropout(
        x, p=found.rate, is_test=is_test, mode=found.mode, fix_seed=found.fix_seed, seed=found.seed, key=found.key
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


class Attention:
    """softmax(scale * q k^T + mask) v, with the scale anywhere, by multiplying or dividing.

    Each of q, k and v is given twice: as [b s h d], to be found behind a transpose, and as [b h s d].
    `repeat` may add spellings in which key and value heads are repeated along an axis.
    In self-attention, all three must be found in the same form.
    """

    def __init__(
        self,
        src: Source,
        rows_first: tuple[Value, ...],
        heads_first: tuple[Value, ...],
        is_test: Any,
        repeat: Callable[[Value, int], Value] = lambda x, axis: x,
        is_self_attention: bool = False,
    ) -> None:
        self.src, self.factors = src, list[Any]()
        q_rows, k_rows, v_rows = (
            self.scaled(rows_first[0]),
            self.scaled(repeat(rows_first[1], 2)),
            repeat(rows_first[2], 2),
        )
        transposed = [src.transpose(x, perm=SWAP_HEADS) for x in (q_rows, k_rows, v_rows)]
        if is_self_attention:
            q, k, v = src.together(rows_first=transposed, heads_first=heads_first)
            src.require("q, k and v in one layout", lambda *found: all(found) or not any(found), *rows_first)
        else:
            q, k, v = map(src.either, transposed, heads_first)
        q, k, v = self.scaled(q), self.scaled(repeat(k, 1)), repeat(v, 1)
        k_columns = src.either(
            src.transpose(k_rows, perm=(0, 2, 3, 1)), src.transpose(k, perm=one_of((0, 1, 3, 2), (0, 1, -1, -2)))
        )
        scores = self.scaled(src.either(src.matmul(q, k, transpose_y=True), q @ self.scaled(k_columns))).shaped(
            "b h s t"
        )
        self.mask = src.tensor("mask").like("b|1 h|1 s s" if is_self_attention else "b|1 h|1 s t", "1")
        src.require("a mask of at most four dimensions", lambda mask: mask is None or mask.ndim <= 4, self.mask)
        weights = src.softmax(src.optional(scores + self.mask, scores), axis=one_of(-1, 3)).shaped("b h s t")
        weights, self.dropout = dropout(src, weights, is_test)
        self.out = weights @ v
        self.scale = src.compute(math.prod, self.factors)
        src.require("a finite scale other than 0", lambda scale: scale != 0 and math.isfinite(scale), self.scale)

    def scaled(self, x: Value) -> Value:
        src, number = self.src, attribute(1.0, 0.3, 2.0)
        constant = src.constant(number)
        spelled = src.either(
            src.scale(x, scale=number, bias_after_scale=ANY), x * constant, divide=x / constant, plain=x
        )
        self.factors.append(src.compute(_factor, spelled.which, number))
        return spelled


def _factor(spelling: Any, number: float) -> float:
    return (1 / number if number else math.inf) if spelling == "divide" else number
