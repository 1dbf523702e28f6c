"""Ops that are linear in a weight, so that a factor for each channel of the result can move into that weight."""

from typing import Any

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol, named_symbols
from ...dialects.ir.operation import DefinedOp
from ...dialects.pd_op.common.bodies import narrow, widen
from ...dialects.pd_op.nn.normalization import channel_axis, uses_batch_statistics
from ...drr import ANY, Source, Value, attribute

WINDOW = dict.fromkeys(("strides", "paddings", "padding_algorithm", "dilations", "data_format"), ANY)
PER_CHANNEL = ("1 4 1 1", "4", "1", "4 1 1", "1 4 1 1 1", "k")
"""Shapes of a bias or a factor, for the patterns' check."""


def convolution(src: Source, x: Value, w: Value) -> Value:
    """Of any kind, with any attributes."""
    x.like("n 4 4 4", "n 4 3 4", "n 4 3 3 4")
    w.like("4 4 1 1", "4 4 3 3", "4 2 1 3", "4 1 3 3", "4 4 1 1 3")
    window = {**WINDOW, "groups": attribute(1, 2, 4)}
    forward = [src.op(name)(x, w, **window) for name in ("conv2d", "depthwise_conv2d", "conv3d")]
    transposed = [
        src.op(f"{name}_transpose")(x, w, **window, output_padding=ANY, output_size=ANY)
        for name in ("conv2d", "depthwise_conv2d", "conv3d")
    ]
    return src.either(*forward, *transposed)


def product(src: Source, x: Value, w: Value) -> Value:
    """With a matrix."""
    x.like("m k", "b m k", "k k")
    w.shaped("_ _").like("k k", "k 4")
    return src.matmul(x, w, transpose_x=ANY, transpose_y=ANY)


def biased(src: Source, out: Value) -> tuple[Value, Value]:
    """The result with its bias, which may be absent, and that bias."""
    bias = src.tensor("bias", weight=True).like(*PER_CHANNEL)
    src.require("a bias of the result's dtype", lambda bias, out: not bias or bias.dtype == out.dtype, bias, out)
    return src.optional(out + bias, out), bias


def running_norm(src: Source, x: Value, layout: Any) -> tuple[Value, list[Value], Any]:
    """A batch norm that uses its running statistics. The result, its four vectors, and epsilon."""
    vectors = [src.tensor("mean", weight=True), src.tensor("variance", weight=True, positive=True)]
    vectors += [src.tensor(role, weight=True, optional=True) for role in ("gamma", "beta")]
    vectors = [vector.like("4") for vector in vectors]
    modes = {mode: attribute(True, False) for mode in ("is_test", "use_global_stats", "trainable_statistics")}
    src.require("the running statistics", lambda modes: not uses_batch_statistics(**modes), modes)
    epsilon = attribute(1e-5, 0.1)
    return src.batch_norm(x, *vectors, **modes, momentum=ANY, epsilon=epsilon, data_format=layout)[0], vectors, epsilon


def norm_as_affine(vectors: list[Any], epsilon: float) -> tuple[Symbol, Symbol]:
    """The factor and the shift of each channel, in float32 or more."""
    mean, variance, gamma, beta = (vector and widen(vector) for vector in vectors)
    factor = pd.rsqrt(variance + epsilon)
    factor = factor * gamma if gamma else factor
    return factor, beta - mean * factor if beta else -(mean * factor)


def maker_of(out: Symbol) -> DefinedOp:
    assert isinstance(out.value.owner, DefinedOp)
    return out.value.owner


def channels_of(out: Symbol) -> int:
    """The axis of a convolution's or a product's result along which the weight's output channels run."""
    op = maker_of(out)
    return out.ndim - 1 if op.DEFINITION is pd.matmul else channel_axis(out.ndim, op["data_format"])


def is_per_channel(factor: Symbol, out: Symbol) -> bool:
    """Whether, broadcast against the result, it differs along the channels only."""
    shape = (1,) * (out.ndim - factor.ndim) + factor.shape
    axis = channels_of(out)
    is_flat = all(size == 1 for at, size in enumerate(shape) if at != axis)
    return factor.ndim <= out.ndim and is_flat and shape[axis] in (1, out.shape[axis])


def along_channels(vector: Symbol, out: Symbol) -> Symbol:
    """A convolution's has the result's rank, since Paddle's oneDNN passes take no other for a bias."""
    if maker_of(out).DEFINITION is pd.matmul:
        return vector
    return pd.reshape(vector, shape=[-1 if axis == channels_of(out) else 1 for axis in range(out.ndim)])


def repeated(out: Symbol, x: Symbol | None = None, w: Symbol | None = None) -> Symbol:
    """The op that made `out` once more, with another input or weight."""
    op = maker_of(out)
    given: dict[str, Any] = named_symbols(op)
    for spec, operand in zip(op.DEFINITION.operands, (x, w)):
        given[spec.name] = operand or given[spec.name]
    return op.DEFINITION(**given)


def scaled(out: Symbol, factor: Symbol) -> Symbol:
    """`out` times a factor for each channel, or one for all, by way of its weight."""
    op = maker_of(out)
    w = Symbol(op.operands[1])
    wide = widen(w)
    factor = narrow(factor, wide)
    if op.DEFINITION is pd.matmul:
        wide = wide * pd.reshape(factor, shape=[-1, 1] if op["transpose_y"] else [1, -1])
    elif not op.name.endswith("_transpose"):
        wide = wide * pd.reshape(factor, shape=[-1, *[1] * (w.ndim - 1)])
    else:
        # The filter is [input channels, output channels of a group, ...].
        groups = op["groups"]
        factor = pd.expand(pd.reshape(factor, shape=[-1]), shape=[groups * w.shape[1]])
        grouped = pd.reshape(wide, shape=[groups, w.shape[0] // groups, w.shape[1], -1])
        wide = pd.reshape(grouped * pd.reshape(factor, shape=[groups, 1, -1, 1]), shape=w.shape)
    return repeated(out, w=narrow(wide, w))
