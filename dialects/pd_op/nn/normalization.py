"""Normalisations. Their bodies are written in reductions, so a split batch or feature axis stays split."""

from typing import Any

from ...define.definition import composite, pd
from ...define.dims import Dims, Shaped, axis_of, regroup, same, shaped
from ...define.kinds import Float, Tensor
from ...errors import require
from ...types import DYNAMIC, product, wide
from ..common.bodies import constant, count_of, narrow, sum_over, widen, with_axes


def _over_features(vector: Tensor, x: Tensor, begin: int) -> Tensor:
    return widen(vector if x.ndim - begin == 1 else pd.reshape(vector, shape=x.shape[begin:]))


def normalized_grad(normalized: Tensor, incoming: Tensor, axes: list[int]) -> Tensor:
    """The gradient through subtracting the mean and dividing by the deviation, but for that division."""
    along = pd.mean(incoming * normalized, axis=axes, keepdim=True)
    return incoming - pd.mean(incoming, axis=axes, keepdim=True) - normalized * along


@composite(results="out mean variance")
def layer_norm(
    x: Float, scale: Float | None = None, bias: Float | None = None, *, epsilon: float = 1e-5, begin_norm_axis: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    begin = axis_of(begin_norm_axis, x.ndim)
    axes = list(range(begin, x.ndim))
    mean = pd.mean(widen(x), axis=axes)
    centred = widen(x) - with_axes(mean, axes)
    variance = pd.mean(centred * centred, axis=axes)
    out = centred * with_axes(pd.rsqrt(variance + epsilon), axes)
    out = out if scale is None else out * _over_features(scale, x, begin)
    out = out if bias is None else out + _over_features(bias, x, begin)
    return narrow(out, x), mean, variance


@layer_norm.dims
def _(x: Shaped, scale: Shaped | None, bias: Shaped | None, *, begin_norm_axis: int) -> Dims:
    begin = axis_of(begin_norm_axis, x.ndim)
    features, width = x.dims[begin:], product(x.shape[begin:])
    for vector in filter(None, (scale, bias)):
        fits = vector.ndim == 1 and (DYNAMIC in (width, *vector.shape) or vector.shape == (width,))
        require(fits, f"scale and bias must have {width} elements, not {vector}")
        regroup(features, vector.dims)
    statistic = x.like(x.dims[:begin], wide(x.dtype))
    return Dims(x.like(), statistic, statistic.like(), cooperative=features)


@layer_norm.grad("x scale bias")
def _(
    x: Float,
    scale: Float | None,
    bias: Float | None,
    mean: Float,
    variance: Float,
    out_grad: Float,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    begin = axis_of(begin_norm_axis, x.ndim)
    axes, incoming = list(range(begin, x.ndim)), widen(out_grad)
    inverse = with_axes(pd.rsqrt(variance + epsilon), axes)
    normalized = (widen(x) - with_axes(mean, axes)) * inverse
    scaled = incoming if scale is None else incoming * _over_features(scale, x, begin)

    def for_vector(vector: Tensor, terms: Tensor) -> Tensor:
        total = sum_over(terms, range(begin))
        return narrow(total if len(axes) == 1 else pd.flatten(total, start_axis=0, stop_axis=-1), vector)

    return (
        narrow(normalized_grad(normalized, scaled, axes) * inverse, x),
        None if scale is None else for_vector(scale, incoming * normalized),
        None if bias is None else for_vector(bias, incoming),
    )


def channel_axis(ndim: int, data_format: str) -> int:
    return 1 if data_format.startswith("NC") or data_format == "AnyLayout" else ndim - 1


def other_axes(x: Tensor, data_format: str) -> list[int]:
    return [axis for axis in range(x.ndim) if axis != channel_axis(x.ndim, data_format)]


def per_channel(vector: Tensor, x: Tensor, data_format: str) -> Tensor:
    """Shape a vector so that it broadcasts along the channels of x."""
    return with_axes(widen(vector), range(1, x.ndim - channel_axis(x.ndim, data_format)))


def uses_batch_statistics(is_test: bool, use_global_stats: bool, trainable_statistics: bool) -> bool:
    return not use_global_stats and (not is_test or trainable_statistics)


def _if_several(x: Tensor, axes: list[int], usual: Tensor, otherwise: Tensor) -> Tensor:
    """As in Paddle, a batch norm does nothing unless each channel has several elements."""
    count = count_of(x, axes, "int64")
    if isinstance(count, int):
        return usual if count > 1 else otherwise
    return pd.where(pd.greater_than(count, constant(1, count)), usual, otherwise)


def _may_be_single(x: Tensor, axes: list[int]) -> bool:
    return all(x.shape[axis] in (1, DYNAMIC) for axis in axes)


@composite(
    results="out mean_out variance_out saved_mean saved_variance reserve_space",
    overwrites={"mean_out": "mean", "variance_out": "variance"},
    in_place=uses_batch_statistics,
)
def batch_norm(
    x: Float,
    mean: Float,
    variance: Float,
    scale: Float | None = None,
    bias: Float | None = None,
    *,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> tuple[Any, ...]:
    """As in Paddle, `saved_variance` is the inverse deviation, and the running variance is the biased one."""
    axes, training = other_axes(x, data_format), uses_batch_statistics(is_test, use_global_stats, trainable_statistics)
    centre = pd.mean(widen(x), axis=axes) if training else widen(mean)
    centred = widen(x) - per_channel(centre, x, data_format)
    spread = pd.mean(centred * centred, axis=axes) if training else widen(variance)
    inverse = pd.rsqrt(spread + epsilon)
    out = centred * per_channel(inverse if scale is None else inverse * widen(scale), x, data_format)
    out = out if bias is None else out + per_channel(bias, x, data_format)
    if training:
        mean = _if_several(x, axes, narrow(widen(mean) * momentum + centre * (1 - momentum), mean), mean)
        variance = _if_several(
            x, axes, narrow(widen(variance) * momentum + spread * (1 - momentum), variance), variance
        )
    if training and _may_be_single(x, axes):
        out = _if_several(x, axes, out, widen(x))
    return narrow(out, x), mean, variance, centre, inverse, pd.full(shape=[0], value=0, dtype="uint8")


@batch_norm.dims
def _(
    x: Shaped,
    mean: Shaped | None,
    variance: Shaped | None,
    scale: Shaped | None,
    bias: Shaped | None,
    *,
    is_test: bool,
    data_format: str,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> Dims:
    vectors = list(filter(None, (mean, variance, scale, bias)))
    require(x.ndim > 1 and all(v.ndim == 1 for v in vectors), "x needs channels, and the other operands one dimension")
    channels = same(x.dims[channel_axis(x.ndim, data_format)], *(vector.dims[0] for vector in vectors))
    saved = x.like([channels], wide(x.dtype))
    training = uses_batch_statistics(is_test, use_global_stats, trainable_statistics)
    return Dims(
        x.like(),
        (mean or saved).like(),
        (variance or saved).like(),
        saved,
        saved.like(),
        shaped([DYNAMIC], "uint8"),
        cooperative=[x.dims[axis] for axis in other_axes(x, data_format) if training],
    )


@batch_norm.grad("x scale bias")
def _(
    x: Float,
    scale: Float | None,
    bias: Float | None,
    mean_out: Float | None,
    variance_out: Float | None,
    saved_mean: Float,
    saved_variance: Float,
    reserve_space: Tensor | None,
    out_grad: Float,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    is_test: bool = False,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    axes, incoming = other_axes(x, data_format), widen(out_grad)

    def spread(vector: Tensor) -> Tensor:
        return per_channel(vector, x, data_format)

    normalized = (widen(x) - spread(saved_mean)) * spread(saved_variance)
    for_scale, for_bias = pd.sum(incoming * normalized, axis=axes), pd.sum(incoming, axis=axes)
    training = uses_batch_statistics(is_test, use_global_stats, trainable_statistics)
    if training:
        count = count_of(x, axes, incoming.dtype)
        incoming = incoming - spread(for_bias / count) - normalized * spread(for_scale / count)
    for_x = incoming * spread(saved_variance if scale is None else saved_variance * widen(scale))
    if training and _may_be_single(x, axes):
        for_x = _if_several(x, axes, for_x, widen(out_grad))
        for_bias = _if_several(x, axes, for_bias, pd.full_like(for_bias, value=0))
    return (
        narrow(for_x, x),
        None if scale is None else narrow(for_scale, scale),
        None if bias is None else narrow(for_bias, bias),
    )
