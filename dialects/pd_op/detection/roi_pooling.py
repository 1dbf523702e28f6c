"""Pooling over regions of interest, in bins of whole pixels."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped
from ...define.kinds import Float, Index, Like, Tensor
from ...errors import require
from ...types import DYNAMIC
from ..common.gradients import gradient
from .geometry import expect_regions, images_of

Bin = tuple[int, int, int, int, slice, slice]
"""Its box, its row and column in that box, its image, and its rows and columns there."""


def _rounded(x: np.ndarray) -> np.ndarray:
    """Halves round away from zero."""
    return np.trunc(x + np.copysign(x.dtype.type(0.5), x))


def _slices(edges: np.ndarray, shift: float, size: int) -> list[slice]:
    starts, stops = (np.clip(ends + shift, 0, size).astype(int) for ends in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    return list(map(slice, starts, stops))


def _bins(x: np.ndarray, boxes: np.ndarray, boxes_num: Any, at: dict[str, Any], is_snapped: bool) -> Iterator[Bin]:
    """Those that are not empty. A box is snapped to the feature map's pixels, or else to the image's."""
    counts, scale = (at["pooled_width"], at["pooled_height"]), at["spatial_scale"]
    for index, (image, box) in enumerate(zip(images_of(boxes, boxes_num, len(x)), boxes)):
        box = _rounded(box * scale if is_snapped else box)
        low, high = box[:2], box[2:] + 1
        low, high = (low, high) if is_snapped else (low * scale, high * scale)
        sides: list[list[slice]] = []
        for start, length, count, size in zip(low, high - low, counts, x.shape[:1:-1]):
            edges = np.arange(count + 1, dtype=box.dtype) * (
                max(length, box.dtype.type(1 if is_snapped else 0.1)) / count
            )
            sides.append(_slices(edges, start, size) if is_snapped else _slices(edges + start, 0, size))
        for row, column in np.ndindex(counts[::-1]):
            rows, columns = sides[1][row], sides[0][column]
            if rows.start < rows.stop and columns.start < columns.stop:
                yield index, row, column, image, rows, columns


@op(results="out arg_max")
def roi_pool(
    x: Float,
    boxes: Float,
    boxes_num: Index | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    bins = _bins(x, boxes, boxes_num, locals(), is_snapped=True)
    out = np.zeros((len(boxes), x.shape[1], pooled_height, pooled_width), x.dtype)
    arg_max, pixels = np.full(out.shape, -1, np.int64), np.arange(x.shape[2] * x.shape[3]).reshape(x.shape[2:])
    for box, row, column, image, rows, columns in bins:
        places = pixels[rows, columns].ravel()
        values = x[image, :, rows, columns].reshape(x.shape[1], len(places))
        out[box, :, row, column], arg_max[box, :, row, column] = values.max(1), places[values.argmax(1)]
    return out, arg_max


@roi_pool.dims
def _(x: Shaped, boxes: Shaped, *, pooled_height: int, pooled_width: int) -> Dims:
    expect_regions(x, boxes, pooled_height, pooled_width)
    out = x.like([boxes.shape[0], x.dims[1], pooled_height, pooled_width])
    return Dims(out, out.like(dtype="int64"))


@gradient(roi_pool, "x")
def _(x: Like, boxes: Float, boxes_num: Index | None, arg_max: Index, out_grad: Float) -> Tensor:
    x_grad = np.zeros((*x.shape[:2], x.shape[2] * x.shape[3]), out_grad.dtype)
    chosen = np.nonzero(arg_max >= 0)
    np.add.at(x_grad, (images_of(boxes, boxes_num, len(x))[chosen[0]], chosen[1], arg_max[chosen]), out_grad[chosen])
    return x_grad.reshape(x.shape)


def _by_bin(x: np.ndarray, at: dict[str, Any]) -> np.ndarray:
    return x.reshape(len(x), at["output_channels"], at["pooled_height"], at["pooled_width"], *x.shape[2:])


@op
def psroi_pool(
    x: Float,
    boxes: Float,
    boxes_num: Index | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    output_channels: int = 1,
    spatial_scale: float = 1.0,
) -> Tensor:
    """Each bin is the mean of channels of its own."""
    at = dict(locals())
    out, maps = np.zeros((len(boxes), output_channels, pooled_height, pooled_width), x.dtype), _by_bin(x, at)
    for box, row, column, image, rows, columns in _bins(x, boxes, boxes_num, at, is_snapped=False):
        out[box, :, row, column] = maps[image, :, row, column, rows, columns].mean((1, 2))
    return out


@psroi_pool.dims
def _(x: Shaped, boxes: Shaped, *, pooled_height: int, pooled_width: int, output_channels: int) -> Dims:
    expect_regions(x, boxes, pooled_height, pooled_width)
    channels = output_channels * pooled_height * pooled_width
    require(x.shape[1] in (channels, DYNAMIC), f"{x} does not have {channels} channels")
    return Dims(x.like([boxes.shape[0], output_channels, pooled_height, pooled_width]), linear=[[x]])


@gradient(psroi_pool, "x")
def _(x: Like, boxes: Float, boxes_num: Index | None, out_grad: Float, **at: Any) -> Tensor:
    maps = _by_bin(np.zeros(x.shape, out_grad.dtype), at)
    for box, row, column, image, rows, columns in _bins(x, boxes, boxes_num, at, is_snapped=False):
        region = maps[image, :, row, column, rows, columns]
        region += out_grad[box, :, row, column, None, None] / (region.shape[1] * region.shape[2])
    return maps.reshape(x.shape)
