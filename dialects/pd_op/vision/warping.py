"""Ops that read an image at computed positions."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped, same, same_dtype
from ...define.kinds import Fed, Float, Like, Longs, Tensor
from ...errors import require
from ..common.gradients import gradient
from .windows import weighted


def _base_grid(sizes: Sequence[int], align_corners: bool, dtype: np.dtype) -> np.ndarray:
    """[*sizes, coordinate]: x first, and a 1 at the end."""
    lines = [np.linspace(-1, 1, size) * (1 if align_corners else (size - 1) / size) for size in sizes]
    return np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], -1).astype(dtype)


@op(results="output")
def affine_grid(input: Float, *, output_shape: Fed[Longs], align_corners: bool = True) -> Tensor:
    return np.einsum("...k,nck->n...c", _base_grid(output_shape[2:], align_corners, input.dtype), input)


@affine_grid.dims
def _(input: Shaped, *, output_shape: Sequence[int]) -> Dims:
    require(input.ndim == 3 and len(output_shape) in (4, 5), f"{input} does not map a grid of {list(output_shape)}")
    return Dims(input.like([input.dims[0], *output_shape[2:], input.dims[1]]), linear=[[input]])


@gradient(affine_grid, "input")
def _(input: Like, output_grad: Float, *, output_shape: Sequence[int], align_corners: bool) -> Tensor:
    base, axes = _base_grid(output_shape[2:], align_corners, output_grad.dtype), range(len(output_shape) - 2)
    return np.tensordot(output_grad, base, ([axis + 1 for axis in axes], list(axes)))


def _in_pixels(unit: np.ndarray, size: int, padding_mode: str, align_corners: bool) -> tuple[np.ndarray, Any]:
    """A coordinate from -1 to 1 as a position in the image, and the slope of that mapping."""
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    position, slope = (unit + 1) * (span / 2), span / 2
    if padding_mode == "reflection" and span:
        phase = np.abs(position) % (2 * span)
        slope = np.where((position < 0) == (phase > span), slope, -slope)  # at a mirror, as in Paddle
        position = np.minimum(phase, 2 * span - phase)
    position = position + low
    if padding_mode == "zeros":
        return position, slope
    return np.clip(position, 0, size - 1), np.where((position >= 0) & (position <= size - 1), slope, 0)


def neighbours(
    positions: Sequence[np.ndarray], sizes: Sequence[int]
) -> Iterator[tuple[np.ndarray, np.ndarray, list[np.ndarray]]]:
    """For each corner around the positions: its flat index, its weight, and the weight's slope along each axis.

    A corner outside the image has no weight.
    """
    lows = [np.floor(position) for position in positions]
    for corner in itertools.product((0, 1), repeat=len(sizes)):
        at = [low + side for low, side in zip(lows, corner)]
        inside = np.all([(place >= 0) & (place < size) for place, size in zip(at, sizes)], 0)
        shares = [
            position - low if side else 1 - (position - low) for position, low, side in zip(positions, lows, corner)
        ]
        index = np.ravel_multi_index(tuple(np.where(inside, place, 0).astype(int) for place in at), sizes)
        slopes = [
            math.prod(shares[:axis] + shares[axis + 1 :], start=inside) * (2 * side - 1)
            for axis, side in enumerate(corner)
        ]
        yield np.asarray(index), np.where(inside, math.prod(shares), 0), slopes


def _sampled(x: np.ndarray, grid: np.ndarray, at: dict[str, Any]) -> tuple[Iterator[Any], list[Any], np.ndarray]:
    """The corners and the slopes at each of [batch, 1, point], and the image as [batch, channel, pixel]."""
    sizes, points = x.shape[2:], grid.reshape(len(grid), 1, math.prod(grid.shape[1:-1]), grid.shape[-1])
    mapped = [_in_pixels(points[..., ~i], n, at["padding_mode"], at["align_corners"]) for i, n in enumerate(sizes)]
    positions = [np.rint(position) if at["mode"] == "nearest" else position for position, _ in mapped]
    return neighbours(positions, sizes), [slope for _, slope in mapped], x.reshape(*x.shape[:2], math.prod(sizes))


@op
def grid_sample(
    x: Float, grid: Float, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = True
) -> Tensor:
    corners, _, image = _sampled(x, grid, locals())
    out = sum(weighted(np.take_along_axis(image, index, 2), weight) for index, weight, _ in corners)
    return np.reshape(out, (*x.shape[:2], *grid.shape[1:-1]))


@grid_sample.dims
def _(x: Shaped, grid: Shaped, *, mode: str, padding_mode: str) -> Dims:
    require(x.ndim == grid.ndim > 3, f"a grid of shape {grid} does not fit {x}")
    require(mode in ("bilinear", "nearest"), f"there is no mode {mode!r}")
    require(padding_mode in ("zeros", "border", "reflection"), f"there is no padding_mode {padding_mode!r}")
    return Dims(x.like([same(x.dims[0], grid.dims[0]), x.dims[1], *grid.dims[1:-1]], same_dtype(x, grid)), linear=[[x]])


@gradient(grid_sample, "x grid")
def _(x: Float, grid: Float, out_grad: Float, **at: Any) -> tuple[Tensor, Tensor]:
    corners, stretches, image = _sampled(x, grid, at)
    incoming = out_grad.reshape(*x.shape[:2], math.prod(grid.shape[1:-1]))
    x_grad, grid_grad = np.zeros(image.shape, x.dtype), np.zeros((len(x), incoming.shape[2], x.ndim - 2), x.dtype)
    batch, channel = np.arange(len(x))[:, None, None], np.arange(x.shape[1])[:, None]
    for index, weight, slopes in corners:
        np.add.at(x_grad, (batch, channel, index), weighted(incoming, weight))
        pull = (np.take_along_axis(image, index, 2) * incoming).sum(1, keepdims=True)
        for axis, (slope, stretch) in enumerate(zip(slopes, stretches) if at["mode"] != "nearest" else ()):
            grid_grad[..., ~axis] += (pull * slope * stretch)[:, 0]
    return x_grad.reshape(x.shape), grid_grad.reshape(grid.shape)
