"""A convolution whose taps move by learned offsets, and may be weighted by a mask."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...define.definition import op
from ...define.dims import Dim, Dims, Shaped, same, same_dtype
from ...define.kinds import Float, Ints, Tensor
from ...errors import require
from ...types import DYNAMIC, product
from ..common.gradients import gradient
from .warping import neighbours
from .windows import Windows, weighted


class _Samples:
    """Where the taps read. Arrays are [image, group of offsets, channel of that group, tap x position]."""

    def __init__(self, x: np.ndarray, offset: np.ndarray, filter: np.ndarray, mask: Any, at: dict[str, Any]) -> None:
        groups, kernel, counts = at["deformable_groups"], filter.shape[2:], offset.shape[2:]
        taps, points = math.prod(kernel), math.prod(kernel) * math.prod(counts)
        shifts = offset.reshape(len(x), groups, taps, 2, math.prod(counts))
        within, windows = np.indices(kernel).reshape(2, taps, 1), np.indices(counts).reshape(2, 1, -1)
        positions = []
        for axis in range(2):
            usual = within[axis] * at["dilations"][axis] + windows[axis] * at["strides"][axis] - at["paddings"][axis]
            positions.append((usual.astype(x.dtype) + shifts[:, :, :, axis]).reshape(len(x), groups, 1, points))
        self.corners = list(neighbours(positions, x.shape[2:]))
        self.is_near = (positions[0] > -1) & (positions[1] > -1)
        """As in Paddle, a tap that lies exactly on the padding has no slope towards the image."""
        self.image = x.reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))
        self.mask = 1 if mask is None else mask.reshape(len(x), groups, 1, points)
        self.values = np.asarray(sum(weighted(self.at(index), weight) for index, weight, _ in self.corners))
        width = math.prod(filter.shape[1:])
        self.columns = (self.values * self.mask).reshape(len(x), at["groups"], width, math.prod(counts))
        self.filter = filter.reshape(at["groups"], len(filter) // at["groups"], width)

    def at(self, index: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.image, index, 3)


@op
def deformable_conv(
    x: Float,
    offset: Float,
    filter: Float,
    mask: Float | None = None,
    *,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    dilations: Ints = (1, 1),
    deformable_groups: int = 1,
    groups: int = 1,
    im2col_step: int = 1,
) -> Tensor:
    """Each tap has a shift down and one across."""
    samples = _Samples(x, offset, filter, mask, locals())
    return (samples.filter @ samples.columns).reshape(len(x), len(filter), *offset.shape[2:])


@deformable_conv.dims
def _(
    x: Shaped,
    offset: Shaped,
    filter: Shaped,
    mask: Shaped | None,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    deformable_groups: int,
    groups: int,
) -> Dims:
    require(all(tensor.ndim == 4 for tensor in (x, offset, filter, mask or x)), "its operands need four dimensions")
    require(min(groups, deformable_groups) > 0, "it needs at least one group")
    require(x.shape[1] in (DYNAMIC, product([filter.shape[1], groups])), f"filter {filter} does not fit {x}")
    taps = product([deformable_groups, *filter.shape[2:]])
    counts = Windows.of(x.shape[2:], filter.shape[2:], strides, paddings, "EXPLICIT", dilations).counts
    images = x.dims[0]
    for tensor, channels in ((offset, product([2, taps])), (mask, taps)):
        if tensor is not None:
            images = same(images, tensor.dims[0])
            for dim, size in zip(tensor.dims[1:], (channels, *counts)):
                same(dim, Dim(size))
    made = filter.dims[0] if groups == 1 else filter.shape[0]
    return Dims(x.like([images, made, *counts], same_dtype(x, offset, filter, mask)), linear=[[x], [filter]])


@gradient(deformable_conv, "x offset filter mask")
def _(x: Float, offset: Float, filter: Float, mask: Float | None, out_grad: Float, **at: Any) -> tuple[Tensor, ...]:
    samples = _Samples(x, offset, filter, mask, at)
    incoming = out_grad.reshape(len(x), *samples.filter.shape[:2], samples.columns.shape[3])
    for_filter = (incoming @ samples.columns.swapaxes(2, 3)).sum(0).reshape(filter.shape)
    for_columns = (samples.filter.swapaxes(1, 2) @ incoming).reshape(samples.values.shape)
    for_mask = None if mask is None else (for_columns * samples.values).sum(2).reshape(mask.shape)
    for_values = for_columns * samples.mask

    for_image, planes = np.zeros_like(samples.image), np.indices((*samples.image.shape[:3], 1), sparse=True)[:3]
    for_shifts = np.zeros((2, *for_values.shape[:2], for_values.shape[3]), x.dtype)
    for index, weight, slopes in samples.corners:
        np.add.at(for_image, (*planes, index), weighted(for_values, weight))
        for_shifts += [weighted(for_values * samples.at(index), slope * samples.is_near).sum(2) for slope in slopes]
    by_tap = for_shifts.reshape(*for_shifts.shape[:3], math.prod(filter.shape[2:]), samples.columns.shape[3])
    return for_image.reshape(x.shape), np.moveaxis(by_tap, 0, 3).reshape(offset.shape), for_filter, for_mask
