"""Normalisations within one sample: over groups of channels, and by the root mean square."""

from collections.abc import Sequence
from typing import Any

from ...define.definition import composite, pd
from ...define.dims import Dim, Dims, Shaped, regroup, same, same_dims
from ...define.kinds import Double, Float, Like, Longs, Tensor
from ...define.targets import ALL_FLOATS, runs_on
from ...errors import require
from ...types import DYNAMIC, product, wide
from ..common.bodies import narrow, sum_over, widen, with_axes
from .normalization import channel_axis, other_axes, per_channel


class _Groups:
    """Statistics of shape [batch, groups]. Space is reduced first, so no large tensor is reshaped."""

    def __init__(self, x: Tensor, groups: int | None, data_format: str) -> None:
        self.space, self.groups = other_axes(x, data_format)[1:], groups
        self.width = 1 if groups is None else x.shape[channel_axis(x.ndim, data_format)] // groups

    def mean(self, x: Tensor) -> Tensor:
        x = pd.mean(x, axis=self.space) if self.space else x
        return x if self.width == 1 else pd.mean(pd.reshape(x, shape=[0, self.groups, self.width]), axis=[2])

    def spread(self, statistic: Tensor) -> Tensor:
        if self.width != 1:
            repeated = pd.tile(pd.unsqueeze(statistic, axis=[2]), repeat_times=[1, 1, self.width])
            statistic = pd.flatten(repeated, start_axis=1, stop_axis=2)
        return with_axes(statistic, self.space)


def _normalize(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, groups: _Groups, epsilon: float, data_format: str
) -> tuple[Tensor, Tensor, Tensor]:
    mean = groups.mean(widen(x))
    centred = widen(x) - groups.spread(mean)
    variance = groups.mean(centred * centred)
    y = centred * groups.spread(pd.rsqrt(variance + epsilon))
    y = y if scale is None else y * per_channel(scale, x, data_format)
    y = y if bias is None else y + per_channel(bias, x, data_format)
    return narrow(y, x), mean, variance


def _gradients(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse: Tensor,
    y_grad: Tensor,
    groups: _Groups,
    data_format: str,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    incoming, axes = widen(y_grad), other_axes(x, data_format)
    normalized = (widen(x) - groups.spread(mean)) * groups.spread(inverse)
    scaled = incoming if scale is None else incoming * per_channel(scale, x, data_format)
    along = normalized * groups.spread(groups.mean(scaled * normalized))
    return (
        narrow((scaled - groups.spread(groups.mean(scaled)) - along) * groups.spread(inverse), x),
        None if scale is None else narrow(pd.sum(incoming * normalized, axis=axes), scale),
        None if bias is None else narrow(pd.sum(incoming, axis=axes), bias),
    )


def _channels(x: Shaped, scale: Shaped | None, bias: Shaped | None, data_format: str) -> tuple[Dim, list[Dim]]:
    """The channels, and the spatial dims."""
    vectors = list(filter(None, (scale, bias)))
    require(x.ndim > 1 and all(v.ndim == 1 for v in vectors), "x needs channels, and scale and bias one dimension")
    channels = same(x.dims[channel_axis(x.ndim, data_format)], *(vector.dims[0] for vector in vectors))
    return channels, [x.dims[axis] for axis in other_axes(x, data_format)[1:]]


@composite(results="y mean variance")
def group_norm(
    x: Float,
    scale: Float | None = None,
    bias: Float | None = None,
    *,
    epsilon: Double = 1e-5,
    groups: int,
    data_format: str = "NCHW",
) -> tuple[Tensor, Tensor, Tensor]:
    return _normalize(x, scale, bias, _Groups(x, groups, data_format), epsilon, data_format)


@group_norm.dims
def _(x: Shaped, scale: Shaped | None, bias: Shaped | None, *, groups: int, data_format: str) -> Dims:
    channels, space = _channels(x, scale, bias, data_format)
    require(groups > 0 and max(channels.size, 0) % groups == 0, f"{channels.size} channels are not {groups} groups")
    statistic = x.like([x.dims[0], groups], wide(x.dtype))
    results = x.like(), statistic, statistic.like()
    if x.shape[channel_axis(x.ndim, data_format)] == DYNAMIC:
        return Dims(*results, whole=[channels, *space])
    if groups == 1:
        return Dims(*results, cooperative=[channels, *space])
    channels.join(statistic.dims[1], 0 if groups == channels.size else groups)
    return Dims(*results, aware=[channels], cooperative=space)


@group_norm.grad("x scale bias")
def _(
    x: Float,
    scale: Float | None,
    bias: Float | None,
    y: Float,
    mean: Float,
    variance: Float,
    y_grad: Float,
    *,
    epsilon: Double = 1e-5,
    groups: int,
    data_format: str = "NCHW",
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    inverse = pd.rsqrt(variance + epsilon)
    return _gradients(x, scale, bias, mean, inverse, y_grad, _Groups(x, groups, data_format), data_format)


@composite(results="y saved_mean saved_variance")
def instance_norm(
    x: Float, scale: Float | None = None, bias: Float | None = None, *, epsilon: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """As in Paddle, the statistics are flat, and `saved_variance` is the inverse deviation."""
    y, mean, variance = _normalize(x, scale, bias, _Groups(x, None, "NCHW"), epsilon, "NCHW")
    return y, *(pd.flatten(saved, start_axis=0, stop_axis=1) for saved in (mean, pd.rsqrt(variance + epsilon)))


@instance_norm.dims
def _(x: Shaped, scale: Shaped | None, bias: Shaped | None) -> Dims:
    _, space = _channels(x, scale, bias, "NCHW")
    saved = x.like([product(x.shape[:2])], wide(x.dtype))
    regroup(x.dims[:2], saved.dims)
    # A split that the flat statistics cannot follow is kept, and they are gathered.
    apart = [dim for dim in x.dims[:2] if dim.factor is not saved.dims[0].factor]
    return Dims(x.like(), saved, saved.like(), cooperative=[*apart, *space])


@instance_norm.grad("x scale bias")
def _(
    x: Float,
    scale: Float | None,
    bias: Like | None,
    saved_mean: Float,
    saved_variance: Float,
    y_grad: Float,
    *,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    groups = _Groups(x, None, "NCHW")
    outline = (
        groups.mean(widen(x)) if DYNAMIC in x.shape[:2] else pd.full(shape=x.shape[:2], value=0, dtype=saved_mean.dtype)
    )
    mean, inverse = (pd.reshape_grad(outline, saved) for saved in (saved_mean, saved_variance))
    return _gradients(x, scale, bias, mean, inverse, y_grad, groups, "NCHW")


def _last_axes(x: Tensor, scale: Tensor | None, normalized_shape: Sequence[int]) -> list[int]:
    count = len(normalized_shape) or (1 if scale is None else scale.ndim)
    require(0 < count <= x.ndim, f"cannot normalise {count} of {x.ndim} dimensions")
    return list(range(x.ndim - count, x.ndim))


@composite(fused=True, results="y invvar")
def rms_norm(
    x: Float, scale: Float | None = None, *, normalized_shape: Longs = (), epsilon: Double = 1e-5
) -> tuple[Tensor, Tensor]:
    """`invvar` is the inverse of the root mean square."""
    axes = _last_axes(x, scale, normalized_shape)
    inverse = pd.rsqrt(pd.mean(pd.square(widen(x)), axis=axes) + epsilon)
    y = widen(x) * with_axes(inverse, axes)
    return narrow(y if scale is None else y * widen(scale), x), inverse


@rms_norm.dims
def _rms_dims(x: Shaped, scale: Shaped | None, *, normalized_shape: Sequence[int] = ()) -> Dims:
    begin = _last_axes(x, scale, normalized_shape)[0]
    named = x.like(normalized_shape) if normalized_shape else None
    features = same_dims(x.like(x.dims[begin:]), scale, named)
    return Dims(x.like(), x.like(x.dims[:begin], wide(x.dtype)), cooperative=features)


@rms_norm.grad("x scale")
def rms_norm_grad(
    x: Float, scale: Float | None, invvar: Float, y_grad: Float, *, normalized_shape: Longs = (), epsilon: Double = 1e-5
) -> tuple[Tensor, Tensor | None]:
    axes, incoming = _last_axes(x, scale, normalized_shape), widen(y_grad)
    inverse = with_axes(invvar, axes)
    normalized, scaled = widen(x) * inverse, incoming if scale is None else incoming * widen(scale)
    x_grad = (scaled - normalized * pd.mean(scaled * normalized, axis=axes, keepdim=True)) * inverse
    return narrow(x_grad, x), None if scale is None else narrow(sum_over(incoming * normalized, range(axes[0])), scale)


@composite(fused=True, results="y invvar")
def fused_rms_norm_ext(x: Float, scale: Float, *, epsilon: float = 1e-5) -> tuple[Tensor, Tensor]:
    return rms_norm.kernel(x, scale, epsilon=epsilon)


fused_rms_norm_ext.dims(lambda x, scale: _rms_dims(x, scale))


@fused_rms_norm_ext.grad("x scale")
def _(x: Float, scale: Float, invvar: Float, y_grad: Float, *, epsilon: float = 1e-5) -> tuple[Tensor, Tensor]:
    return rms_norm_grad.kernel(x, scale, invvar, y_grad)


def _norm_shape(x: Tensor, scale: Tensor | None, normalized_shape: Sequence[int]) -> Sequence[int]:
    return normalized_shape or [x.shape[axis] for axis in _last_axes(x, scale, ())]


_RMS_NORM = runs_on(rms_norm, gpu=ALL_FLOATS, wide="invvar")
_RMS_NORM.needs(lambda: "y invvar")
for _kernel in (_RMS_NORM, _RMS_NORM.of_grad()):

    @_kernel.condition
    def _(*, normalized_shape: Sequence[int]) -> None:
        require(normalized_shape and min(normalized_shape) > 0, "the kernel needs a normalized_shape")

    @_kernel.respell
    def _(given: Any, op: Any) -> Any:
        return op(**vars(given) | {"normalized_shape": _norm_shape(given.x, given.scale, given.normalized_shape)})


_EXTENSION = runs_on(fused_rms_norm_ext)
_EXTENSION.respell(lambda x, scale, epsilon: rms_norm(x, scale, normalized_shape=scale.shape, epsilon=epsilon))
_EXTENSION.of_grad().respell(
    lambda x, scale, invvar, y_grad, epsilon: rms_norm_grad(
        x, scale, invvar, y_grad, normalized_shape=scale.shape, epsilon=epsilon
    )
)
