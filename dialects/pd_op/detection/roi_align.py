"""Pooling over regions of interest, by bilinear samples."""

import math
from collections.abc import Iterator

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped
from ...define.kinds import Float, Index, Like, Tensor
from .geometry import expect_regions, images_of


def _bin_weights(low: float, high: float, size: int, bins: int, sampling_ratio: int, aligned: bool) -> np.ndarray:
    """[bins, size]: each pixel's share in each bin. The two axes of a bilinear sample are independent."""
    step = (high - low if aligned else max(high - low, 1)) / bins
    count = sampling_ratio if sampling_ratio > 0 else max(math.ceil(step), 0)
    at = low + step * (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / max(count, 1))
    nearness = np.maximum(1 - np.abs(np.clip(at, 0, size - 1)[..., None] - np.arange(size)), 0)
    return (nearness * ((at >= -1) & (at <= size))[..., None]).sum(1) / max(count, 1)


def _regions(
    x: np.ndarray,
    boxes: np.ndarray,
    boxes_num: np.ndarray | None,
    bins: tuple[int, int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each box, its image and the weights of its rows and columns."""
    owners = images_of(boxes, boxes_num, len(x))
    for image, (left, top, right, bottom) in zip(owners, boxes * spatial_scale - aligned / 2):
        rows = _bin_weights(top, bottom, x.shape[2], bins[0], sampling_ratio, aligned)
        yield image, rows, _bin_weights(left, right, x.shape[3], bins[1], sampling_ratio, aligned)


@op
def roi_align(
    x: Float,
    boxes: Float,
    boxes_num: Index | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    bins = pooled_height, pooled_width
    out = np.zeros((len(boxes), x.shape[1], *bins), x.dtype)
    for box, (image, rows, columns) in enumerate(
        _regions(x, boxes, boxes_num, bins, spatial_scale, sampling_ratio, aligned)
    ):
        out[box] = rows @ x[image] @ columns.T
    return out


@roi_align.dims
def _(x: Shaped, boxes: Shaped, *, pooled_height: int, pooled_width: int) -> Dims:
    expect_regions(x, boxes, pooled_height, pooled_width)
    return Dims(x.like([boxes.shape[0], x.dims[1], pooled_height, pooled_width]), linear=[[x]])


@roi_align.grad("x")
def _(
    x: Like,
    boxes: Float,
    boxes_num: Index | None,
    out_grad: Float,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    x_grad, bins = np.zeros(x.shape, out_grad.dtype), (pooled_height, pooled_width)
    regions = _regions(x, boxes, boxes_num, bins, spatial_scale, sampling_ratio, aligned)
    for incoming, (image, rows, columns) in zip(out_grad, regions):
        x_grad[image] += rows.T @ incoming @ columns
    return x_grad
