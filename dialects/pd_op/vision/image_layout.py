"""Ops that move an image's elements between its channels, its positions and its border."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...define.definition import AT_RUN_TIME, Op, op
from ...define.dims import Dim, Dims, Shaped, replaced
from ...define.kinds import Double, Fed, Float, Ints, Like, Longs, Tensor
from ...errors import require
from ...types import DYNAMIC, product
from ..common.gradients import carried_back, copying_gradient, gradient
from ..tensor.reshaping import moved
from .windows import Windows, arranged, channels_back, channels_first, parts


def _times(dim: Dim, factor: int) -> Dim:
    """A dimension in which each element has become a block, so that even splits carry over."""
    longer = Dim(product([dim.size, factor]))
    if dim.size > 0:
        dim.join(longer, dim.size)
    return longer


def _over(dim: Dim, factor: int) -> Dim:
    require(factor > 0 and (dim.size == DYNAMIC or dim.size % factor == 0), f"{factor} does not divide {dim.size}")
    shorter = Dim(DYNAMIC if dim.size == DYNAMIC else dim.size // factor)
    if dim.size > 0:
        dim.join(shorter, shorter.size)
    return shorter


def _to_space(x: np.ndarray, block: int, data_format: str) -> np.ndarray:
    x = channels_first(x, data_format)
    n, c, h, w = x.shape
    blocks = x.reshape(n, c // block**2, block, block, h, w).transpose(0, 1, 4, 2, 5, 3)
    return channels_back(blocks.reshape(n, c // block**2, h * block, w * block), data_format)


def _to_channels(x: np.ndarray, block: int, data_format: str) -> np.ndarray:
    x = channels_first(x, data_format)
    n, c, h, w = x.shape
    blocks = x.reshape(n, c, h // block, block, w // block, block).transpose(0, 1, 3, 5, 2, 4)
    return channels_back(blocks.reshape(n, c * block**2, h // block, w // block), data_format)


def _block_dims(x: Shaped, block: int, data_format: str, to_space: bool) -> Dims:
    require(x.ndim == 4 and block > 0, f"{x} is not a batch of images, or the factor is not positive")
    batch, channels, space = parts(x.dims, data_format)
    for_channels, for_space = (_over, _times) if to_space else (_times, _over)
    space = [for_space(dim, block) for dim in space]
    return moved(x.like(arranged(batch, for_channels(channels, block**2), space, data_format)), x)


@op(exact=True)
def pixel_shuffle(x: Tensor, *, upscale_factor: int = 1, data_format: str = "NCHW") -> Tensor:
    return _to_space(x, upscale_factor, data_format)


@gradient(pixel_shuffle, "x", exact=True)
def pixel_shuffle_grad(out_grad: Tensor, *, upscale_factor: int, data_format: str) -> Tensor:
    return _to_channels(out_grad, upscale_factor, data_format)


@op(exact=True)
def pixel_unshuffle(x: Tensor, *, downscale_factor: int = 1, data_format: str = "NCHW") -> Tensor:
    return _to_channels(x, downscale_factor, data_format)


@gradient(pixel_unshuffle, "x", exact=True)
def pixel_unshuffle_grad(out_grad: Tensor, *, downscale_factor: int, data_format: str) -> Tensor:
    return _to_space(out_grad, downscale_factor, data_format)


pixel_shuffle.dims(lambda x, upscale_factor, data_format: _block_dims(x, upscale_factor, data_format, True))
pixel_unshuffle.dims(lambda x, downscale_factor, data_format: _block_dims(x, downscale_factor, data_format, False))
pixel_shuffle_grad.dims(
    lambda out_grad, upscale_factor, data_format: _block_dims(out_grad, upscale_factor, data_format, False)
)
pixel_unshuffle_grad.dims(
    lambda out_grad, downscale_factor, data_format: _block_dims(out_grad, downscale_factor, data_format, True)
)


def _permuting_gradient(forward: Op) -> None:
    @gradient(forward, "x")
    def _(out_grad: Tensor, **attributes: Any) -> Tensor:
        return carried_back(lambda numbers: forward.kernel(numbers, **attributes), out_grad.shape, out_grad)


@op(exact=True)
def channel_shuffle(x: Tensor, *, groups: int, data_format: str = "NCHW") -> Tensor:
    x = channels_first(x, data_format)
    return channels_back(x[:, np.arange(x.shape[1]).reshape(groups, -1).T.ravel()], data_format)


@channel_shuffle.dims
def _(x: Shaped, *, groups: int, data_format: str) -> Dims:
    channels = parts(x.dims, data_format)[1]
    _over(channels, groups)
    return moved(x.like(), x, whole=[channels])


_permuting_gradient(channel_shuffle)


@op(exact=True)
def temporal_shift(x: Tensor, *, seg_num: int, shift_ratio: float = 0.25, data_format: str = "NCHW") -> Tensor:
    x = channels_first(x, data_format)
    first, second = (int(np.float32(x.shape[1] * n) * np.float32(shift_ratio)) for n in (1, 2))
    clips = x.reshape(len(x) // seg_num, seg_num, *x.shape[1:])
    out = np.zeros_like(clips)
    out[:, 1:, :first] = clips[:, :-1, :first]
    out[:, :-1, first:second] = clips[:, 1:, first:second]
    out[:, :, second:] = clips[:, :, second:]
    return channels_back(out.reshape(x.shape), data_format)


@temporal_shift.dims
def _(x: Shaped, *, seg_num: int, data_format: str) -> Dims:
    batch, channels, _ = parts(x.dims, data_format)
    _over(batch, seg_num)
    return Dims(x.like(), whole=[channels, *[batch] * (batch.size == DYNAMIC)], linear=[[x]])


_permuting_gradient(temporal_shift)


def _patch_windows(sizes: Sequence[int], at: dict[str, Any]) -> Windows:
    top, left, bottom, right = at["paddings"]
    return Windows.of(sizes, at["kernel_sizes"], at["strides"], [top, bottom, left, right], "EXPLICIT", at["dilations"])


@op(exact=True)
def unfold(x: Tensor, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Tensor:
    windows = _patch_windows(x.shape[2:], locals())
    padded = windows.padded(x)
    patches = np.stack([padded[tap] for tap in windows.taps()], 2)
    return patches.reshape(len(x), x.shape[1] * patches.shape[2], math.prod(windows.counts))


@unfold.dims
def _(x: Shaped, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Dims:
    count = product(_patch_windows(x.shape[2:], locals()).counts)
    return Dims(x.like([x.dims[0], _times(x.dims[1], math.prod(kernel_sizes)), count]), linear=[[x]])


copying_gradient(unfold)


@op
def fold(
    x: Tensor, *, output_sizes: Ints, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints
) -> Tensor:
    window = {"kernel_sizes": kernel_sizes, "strides": strides, "paddings": paddings, "dilations": dilations}
    shape = (len(x), x.shape[1] // math.prod(kernel_sizes), *output_sizes)
    return carried_back(lambda numbers: unfold.kernel(numbers, **window), shape, x)


@fold.dims
def _(x: Shaped, *, output_sizes: Ints, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Dims:
    count = product(_patch_windows(output_sizes, locals()).counts)
    require(x.ndim == 3 and x.shape[2] in (count, DYNAMIC), f"{x} does not hold {count} patches")
    return Dims(x.like([x.dims[0], _over(x.dims[1], math.prod(kernel_sizes)), *output_sizes]), linear=[[x]])


@gradient(fold, "x")
def _(x: Like, out_grad: Tensor, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Tensor:
    return unfold.kernel(out_grad, kernel_sizes=kernel_sizes, strides=strides, paddings=paddings, dilations=dilations)


def _in_groups(x: np.ndarray, groups: int, axis: int) -> np.ndarray:
    x = np.moveaxis(x, axis, -1)
    return x.reshape(*x.shape[:-1], x.shape[-1] // groups, groups)


@op
def maxout(x: Float, *, groups: int, axis: int = 1) -> Tensor:
    return np.moveaxis(_in_groups(x, groups, axis).max(-1), -1, axis)


maxout.dims(lambda x, groups, axis: Dims(x.like(replaced(x.dims, axis, _over(x.dims[axis], groups)))))


@gradient(maxout, "x")
def _(x: Float, out: Float, out_grad: Float, *, groups: int, axis: int) -> Tensor:
    first = _in_groups(x, groups, axis).argmax(-1)[..., None] == np.arange(groups)
    spread = np.where(first, np.moveaxis(out_grad, axis, -1)[..., None], 0)
    return np.moveaxis(spread.reshape(*spread.shape[:-2], x.shape[axis]), -1, axis)


_BORDERS: dict[str, Any] = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _sides(paddings: Sequence[int]) -> list[tuple[int, int]]:
    """Paddle lists the last dimension first."""
    return list(zip(paddings[::2], paddings[1::2]))[::-1]


@op(exact=True)
def pad3d(
    x: Tensor, *, paddings: Fed[Longs], mode: str = "constant", pad_value: Double = 0.0, data_format: str = "NCDHW"
) -> Tensor:
    widths = np.array(arranged((0, 0), (0, 0), _sides(paddings), data_format))
    fill = {"constant_values": np.asarray(pad_value).astype(x.dtype)} if mode == "constant" else {}
    padded = np.pad(x, np.maximum(widths, 0), _BORDERS[mode], **fill)
    return padded[tuple(slice(-min(low, 0), min(high, 0) or None) for low, high in widths)]


@pad3d.dims
def _(x: Shaped, *, paddings: Sequence[int] = AT_RUN_TIME, mode: str, data_format: str) -> Dims:
    require(mode in _BORDERS, f"there is no mode {mode!r}")
    batch, channels, space = parts(x.dims, data_format)
    if paddings is AT_RUN_TIME:
        return Dims(x.like(arranged(batch, channels, [DYNAMIC] * len(space), data_format)))
    sides = zip(space, _sides(paddings), strict=True)
    space = [dim if not any(pair) else DYNAMIC if dim.size == DYNAMIC else dim.size + sum(pair) for dim, pair in sides]
    return Dims(x.like(arranged(batch, channels, space, data_format)))


copying_gradient(pad3d, pad_value=0)
