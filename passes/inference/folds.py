"""Batch norms, scales and biases move into the weights of the convolution or product beside them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.common.bodies import narrow, widen
from ...dialects.pd_op.nn.normalization import channel_axis
from ...dialects.types import is_float, wide
from ...drr import ANY, Destination, Pattern, Source, Value, attribute, pattern, tensor
from ..base import PatternPass
from .linear import (
    PER_CHANNEL,
    along_channels,
    biased,
    channels_of,
    convolution,
    is_per_channel,
    norm_as_affine,
    product,
    repeated,
    running_norm,
    scaled,
)

Layer = Callable[[Source, Value, Value], Value]


def _affine(out: Symbol, bias: Symbol | None, factor: Symbol, shift: Symbol | None = None) -> Symbol:
    """(out + bias) * factor + shift, where the last two broadcast against the result."""
    if bias is not None:
        moved = widen(bias) * factor
        shift = moved if shift is None else moved + shift
    if shift is None:
        return scaled(out, factor)
    # Paddle's fused ops need a bias for each channel, even if all are the same.
    zeros = pd.full(shape=[out.shape[channels_of(out)]], value=0, dtype=shift.dtype)
    return scaled(out, factor) + narrow(shift + along_channels(zeros, out), out)


def _normalised(out: Symbol, bias: Symbol | None, vectors: list[Any], epsilon: float) -> Symbol:
    factor, shift = norm_as_affine(vectors, epsilon)
    return _affine(out, bias, along_channels(factor, out), along_channels(shift, out))


def _norm_after(layer: Layer, name: str) -> Pattern:
    @pattern(name=name)
    def fold(
        src: Source,
        dst: Destination,
        x: Value = tensor(),
        w: Value = tensor(weight=True),
        layout: str = attribute("NCHW", "NHWC"),
    ) -> dict[Value, Any]:
        out = layer(src, x, w)
        total, bias = biased(src, out)
        normed, vectors, epsilon = running_norm(src, total, layout)
        src.require("a bias that adds no dimension", lambda out, total: out.shape == total.shape, out, total)
        src.require(
            "a norm over the output channels",
            lambda out, layout: channels_of(out) == channel_axis(out.ndim, layout),
            out,
            layout,
        )
        return {normed: dst.compute(_normalised, out, bias, vectors, epsilon)}

    return fold


def _is_not_shared(w: Symbol) -> bool:
    return w.value.has_one_use()


def _number(value: float, like: Symbol) -> Symbol:
    return pd.full(shape=[1], value=value, dtype=wide(like.dtype))


def _with_scale(out: Symbol, bias: Symbol | None, factor: float, shift: float, is_after: bool) -> Symbol:
    shift = shift if is_after else shift * factor
    return _affine(out, bias, _number(factor, out), _number(shift, out) if shift else None)


def _scales(layer: Layer, name: str) -> tuple[Pattern, ...]:
    def linear(src: Source, x: Value) -> tuple[Value, Value]:
        w = src.tensor("w", weight=True)
        src.require("a weight of floats", lambda w: is_float(w.dtype), w)
        src.require("a weight that nothing else reads, since it would be copied", _is_not_shared, w)
        return layer(src, x, w), w

    @pattern(name=f"{name}_scale")
    def by_number(
        src: Source,
        dst: Destination,
        x: Value = tensor(),
        factor: float = attribute(0.3, -2.0),
        shift: float = attribute(0.0, 0.7),
        is_after: bool = attribute(True, False),
    ) -> dict[Value, Any]:
        out, _ = linear(src, x)
        total, bias = biased(src, out)
        result = src.scale(total, scale=factor, bias=shift, bias_after_scale=is_after)
        src.require("finite numbers", lambda *numbers: np.isfinite(numbers).all(), factor, shift)
        return {result: dst.compute(_with_scale, out, bias, factor, shift, is_after)}

    @pattern(name=f"{name}_multiply")
    def by_weight(
        src: Source, dst: Destination, x: Value = tensor(), factor: Value = tensor(weight=True)
    ) -> dict[Value, Any]:
        out, _ = linear(src, x)
        total, bias = biased(src, out)
        result = total * factor.like(*PER_CHANNEL)
        src.require("one factor for each output channel", is_per_channel, factor, out)
        return {result: dst.compute(lambda out, bias, factor: _affine(out, bias, widen(factor)), out, bias, factor)}

    @pattern(name=f"scale_{name}")
    def of_input(
        src: Source, dst: Destination, x: Value = tensor(), factor: float = attribute(0.3, 2.0)
    ) -> dict[Value, Any]:
        """A depthwise convolution may hold a relu, which a negative factor would turn around."""
        before = src.scale(x, scale=factor, bias_after_scale=ANY)
        out, w = linear(src, before)
        x.examples = before.examples
        src.require("a finite, positive factor", lambda factor: 0 < factor < np.inf, factor)
        return {out: dst.compute(repeated, out, x, w * factor)}

    return by_number, by_weight, of_input


def _one_holds_other(a: Symbol, b: Symbol) -> bool:
    return a.dtype == b.dtype and np.broadcast_shapes(a.shape, b.shape) in (a.shape, b.shape)


@pattern
def two_biases(
    src: Source,
    dst: Destination,
    x: Value = tensor(weight=False),
    a: Value = tensor(weight=True),
    b: Value = tensor(weight=True),
) -> dict[Value, Any]:
    src.require("a sum of the biases that is no larger than they are", _one_holds_other, a, b)
    return {x + a + b: x + (a + b)}


@dataclass(frozen=True)
class Conv2dBnFusePass(PatternPass):
    """Fold a batch norm with running statistics into the convolution or product before it."""

    name = "conv2d-bn-fuse-pass"
    patterns = (_norm_after(convolution, "conv_batch_norm"), _norm_after(product, "matmul_batch_norm"))


@dataclass(frozen=True)
class MatmulScaleFusePass(PatternPass):
    """Fold constant factors and biases into the weights of a product or a convolution."""

    name = "matmul-scale-fuse-pass"
    patterns = (*_scales(product, "matmul"), *_scales(convolution, "conv"), two_biases)
