"""Fusions around convolutions: a relu before a depthwise one, and the units of a residual network."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...drr import ANY, Destination, Pattern, Source, Value, attribute, pattern, tensor
from .base import GraphFusion
from .batch_norm import LAYOUTS, training_norm

_IMAGE, _FILTER = "n c c c", "c c 3 3"


def _window(layout: Any, groups: int = 1) -> dict[str, Any]:
    return {
        "strides": attribute((1, 1)),
        "paddings": attribute((1, 1)),
        "dilations": attribute((1, 1)),
        "padding_algorithm": attribute("EXPLICIT", "SAME"),
        "groups": attribute(groups),
        "data_format": layout,
    }


@pattern
def relu_depthwise_conv(src: Source, dst: Destination, x: Value = tensor(), w: Value = tensor()) -> dict[Value, Any]:
    window = _window(attribute(*LAYOUTS), groups=3)
    out = src.depthwise_conv2d(src.relu(x.like("n 3 3 3")), w.like("3 1 3 3"), **window)
    return {out: dst.depthwise_conv2d(x, w, **window, fuse_relu_before_depthwise_conv=True)}


class Unit(NamedTuple):
    """A matched convolution and batch norm."""

    out: Any
    affine: tuple[Any, Any, Any]
    """The fused op's raw convolution, scale and bias, which together are `out`."""
    saved: dict[Value, Any]
    """Replacements that keep the program's grad ops working."""
    norm_inputs: list[Any]
    fused_inputs: list[Any]


def _has_several(x: Any, channels: Any) -> bool:
    """Whatever the dynamic sizes turn out to be."""
    return abs(math.prod(x.shape)) > abs(math.prod(channels.shape))


def _unit(src: Source, dst: Destination, x: Value, layout: Any, name: str) -> Unit:
    w, window = src.tensor(f"{name}w").like(_FILTER), _window(layout)
    conv = src.conv2d(x, w, **window)
    norm = training_norm(src, conv, layout, name)
    raw, *statistics, scale, bias = dst.fused_scale_bias_relu_conv_bn(
        x, w, None, None, *norm.vectors, **window | norm.options
    )
    src.require("several values in a channel: a norm of one gives it back", _has_several, conv, norm.vectors[0])
    src.differs_on("infinite", "the norm becomes x * scale + bias, where an infinite scale gives inf - inf")
    src.differs_on("large", "x * scale + bias cancels where a channel's mean is far larger than its spread")
    scratch = dst.full(shape=[0], value=0, dtype="uint8")
    saved = {conv: raw, norm.out: dst.same_shape(raw), **dict(zip(norm.statistics, [*statistics, scratch]))}
    return Unit(
        norm.out,
        (raw, scale, bias),
        saved,
        [conv, *norm.vectors[:2], *norm.statistics],
        [*statistics[2:], *norm.vectors[:2], raw],
    )


def _residual(is_dual: bool) -> Pattern:
    @pattern(name=f"resunit_{'dual' if is_dual else 'shortcut'}", benefit=3 + is_dual)
    def residual(src: Source, dst: Destination, x: Value = tensor(), z: Value = tensor()) -> dict[Value, Any]:
        layout = attribute(*LAYOUTS)
        main = _unit(src, dst, x.like(_IMAGE), layout, "")
        side = (
            _unit(src, dst, z.like(_IMAGE), layout, "side_")
            if is_dual
            else Unit(z.like(_IMAGE), (z, None, None), {}, [], [])
        )
        src.require("branches of one type", lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), main.out, side.out)
        fused = dst.fused_scale_bias_add_relu(*main.affine, *side.affine, fuse_dual=is_dual, data_format=layout)
        return {src.relu(main.out + side.out): fused, **main.saved, **side.saved}

    return residual


def _norm_grad(src: Source, operands: list[Any], incoming: Value, layout: Any) -> tuple[Value, ...]:
    return src.batch_norm_grad(
        *operands, incoming, momentum=ANY, epsilon=ANY, data_format=layout, trainable_statistics=ANY
    )


def _chain(has_backward: bool) -> Pattern:
    @pattern(name="resunit_chain" + "_grad" * has_backward, benefit=2)
    def chain(
        src: Source, dst: Destination, x: Value = tensor(), w: Value = tensor(), dy: Value = tensor()
    ) -> dict[Value, Any]:
        """A convolution, batch norm and relu before a unit: the norm and the relu become the unit's prologue."""
        layout = attribute(*LAYOUTS)
        before, window = _unit(src, dst, x.like(_IMAGE), layout, "before_"), _window(layout)
        active, (raw, scale, bias) = src.relu(before.out), before.affine
        vectors = [src.tensor(role, positive=True).like("c") for role in ("scale", "bias", "mean", "variance")]
        options = window | {"momentum": attribute(0.9), "epsilon": attribute(1e-5)}
        old = src.fused_scale_bias_relu_conv_bn(active, w.like(_FILTER), None, None, *vectors, **options)
        new = dst.fused_scale_bias_relu_conv_bn(raw, w, scale, bias, *vectors, **options, fuse_prologue=True)
        replaced = dict(zip(old, new)) | before.saved
        if has_backward:
            active_grad, w_grad = src.conv2d_grad(active, w, dy.like(_IMAGE), **window)
            gradients = _norm_grad(src, before.norm_inputs, src.relu_grad(active, active_grad), layout)
            fused = dst.fused_dconv_drelu_dbn(dy, w, None, None, scale, bias, None, *before.fused_inputs, **window)
            replaced |= {**dict(zip(gradients, fused[1:])), w_grad: fused[0]}
        return replaced

    return chain


def _residual_grad(is_dual: bool) -> Pattern:
    @pattern(name=f"resunit_{'dual' if is_dual else 'shortcut'}_grad")
    def residual_grad(src: Source, dst: Destination) -> dict[Value, Any]:
        """Back from the first convolution of one unit, through the end of the unit before it."""
        layout = attribute(*LAYOUTS)
        dy, other, z, *shapes = (src.tensor(name).like(_IMAGE) for name in ("dy", "other", "z", "left", "right"))
        w, window = src.tensor("w").like(_FILTER), _window(layout)

        def vector(name: str, optional: bool = False) -> Value:
            return src.tensor(name, positive=True, optional=optional).like("c")

        def norm(x: Value, incoming: Value) -> tuple[tuple[Value, ...], list[Value]]:
            gamma, beta, mean, inverse = map(vector, ("gamma", "beta", "mean", "inverse"))
            running, scratch = [vector("running", True), vector("running", True)], src.tensor("scratch", optional=True)
            return _norm_grad(src, [x, gamma, beta, *running, mean, inverse, scratch], incoming, layout), [
                mean,
                inverse,
                gamma,
                beta,
                x,
            ]

        x = src.tensor("x").like(_IMAGE)
        side = [vector("scale2"), vector("bias2")] if is_dual else [None, None]
        active = src.keep(
            src.fused_scale_bias_add_relu(
                x, vector("scale"), vector("bias"), z, *side, fuse_dual=is_dual, data_format=layout
            )
        )
        active_grad, w_grad = src.conv2d_grad(active, w, dy, **window)
        total = src.either(src.add_n([active_grad, other]), src.add_n([other, active_grad]), alone=active_grad)
        left, right = src.add_grad(*shapes, src.relu_grad(active, total))
        src.require("branches of one shape", lambda a, b: a.shape == b.shape, *shapes)
        main, shortcut = src.together(straight=(left, right), crossed=(right, left))
        first, first_saved = norm(x, main)
        second, second_saved = norm(z, shortcut) if is_dual else ((shortcut,), [])
        flags = {
            "fuse_dual": is_dual,
            "fuse_shortcut": not is_dual,
            "fuse_add": dst.compute(lambda which: which != "alone", total.which),
        }
        fused = dst.fused_dconv_drelu_dbn(
            dy, w, other, None if is_dual else z, None, None, active, *first_saved, *second_saved, **window, **flags
        )
        return {**dict(zip((*first, *second), fused[1:])), w_grad: fused[0]}

    return residual_grad


@dataclass(frozen=True)
class FuseReluDepthwiseConvPass(GraphFusion):
    """Let a depthwise convolution apply the relu before it, whose result is then never stored."""

    name = "fuse-relu-depthwise-conv"
    priority = 20
    patterns = (relu_depthwise_conv,)


@dataclass(frozen=True)
class FuseResUnitPass(GraphFusion):
    """Fuse the convolutions, training-mode batch norms and relus of residual units."""

    name = "fuse-resunit"
    priority = 10
    patterns = tuple(make(flag) for make in (_residual, _chain, _residual_grad) for flag in (True, False))
