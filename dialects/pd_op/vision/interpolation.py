"""Resizing. Every mode is a weighted sum of a few neighbours, along one dimension after another."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...define.definition import Op
from ...define.dims import Dims, Shaped
from ...define.kinds import Doubles, Float, Like, Tensor
from ...errors import require
from ...types import DYNAMIC
from ..common.gradients import gradient
from .windows import Taps, arranged, channels_back, channels_first, parts, spread_along, weighted


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    d = np.abs(distance)
    return np.where(d < 1, ((a + 2) * d - a - 3) * d * d + 1, np.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))


def _smoothed(size: int, count: int, step: float, method: str) -> Taps:
    """The filter widens with the step, and is cut off at the border."""
    width, centres = max(step, 1.0), step * (np.arange(count)[:, None] + 0.5)
    reach = int(np.ceil(width * (2 if method == "bicubic" else 1)))
    sources = np.floor(centres).astype(int) + np.arange(-reach, reach + 1)
    distance = (sources + 0.5 - centres) / width
    weights = _cubic(distance, -0.5) if method == "bicubic" else np.maximum(1 - np.abs(distance), 0)
    weights = np.where((sources >= 0) & (sources < size), weights, 0)
    return sources, weights / weights.sum(1, keepdims=True)


def _taps(size: int, count: int, scale: float, antialias: bool, at: dict[str, Any]) -> Taps:
    method, corners, positions = at["interp_method"], at["align_corners"], np.arange(count)[:, None]
    step = (size - 1) / max(count - 1, 1) if corners else 1 / scale if scale > 0 else size / count
    # As in Paddle, an image's single row or column is read from its start, not from its middle.
    step = 0 if count == 1 and method in ("bilinear", "bicubic") and not antialias else step
    if antialias:
        return _smoothed(size, count, step, method)
    if method == "nearest":
        # In float32, as in Paddle: rounding decides which pixel is taken.
        nearest = np.float32(step) * positions.astype(np.float32) + np.float32(0.5 * corners)
        return nearest.astype(int), np.ones((count, 1))
    is_centred = not corners and (method == "bicubic" or at["align_mode"] == 0)
    centres = step * (positions + 0.5) - 0.5 if is_centred else step * positions
    sources = np.floor(centres).astype(int) + (np.arange(-1, 3) if method == "bicubic" else np.arange(2))
    return sources, _cubic(sources - centres, -0.75) if method == "bicubic" else 1 - np.abs(sources - centres)


def _fixed_sizes(sizes: Sequence[int], scale: Sequence[float], given: Sequence[int]) -> list[int]:
    if not len(scale):
        return list(given[-len(sizes) :])
    scales = np.broadcast_to(scale[: len(sizes)], len(sizes))
    return [DYNAMIC if size == DYNAMIC else int(size * factor) for size, factor in zip(sizes, scales)]


def _all_taps(sizes: Sequence[int], antialias: bool, at: dict[str, Any]) -> list[Taps]:
    """Sizes that operands give come before a scale, which comes before the sizes in the attributes."""
    scale = at["scale"] if at["scale_tensor"] is None else at["scale_tensor"].ravel()
    counts = _fixed_sizes(sizes, scale, [at["out_d"], at["out_h"], at["out_w"]])
    if given := at["size_tensor"] or [at["out_size"]] * (at["out_size"] is not None):
        counts, scale = [int(n) for part in given for n in part.ravel()], ()
    require(len(counts) == len(sizes) and min(counts) > 0, f"cannot resize {list(sizes)} to {counts}")
    if list(sizes) == counts:
        return []
    scales = np.broadcast_to(scale[: len(sizes)] if len(scale) else 0, len(sizes))
    found = (_taps(*each, antialias, at) for each in zip(sizes, counts, scales.tolist()))
    return [(np.clip(sources, 0, size - 1), weights) for (sources, weights), size in zip(found, sizes)]


def _resized_dims(
    x: Shaped,
    out_size: Shaped | None,
    size_tensor: list[Shaped] | None,
    scale_tensor: Shaped | None,
    *,
    data_format: str,
    out_d: int,
    out_h: int,
    out_w: int,
    scale: Sequence[float],
    interp_method: str,
) -> Dims:
    methods = ("nearest", "linear", "bilinear", "trilinear", "bicubic")
    require(interp_method in methods and 3 <= x.ndim <= 5, f"cannot resize {x} by method {interp_method!r}")
    batch, channels, space = parts(x.dims, data_format)
    counts = [DYNAMIC] * len(space)
    if not (out_size or size_tensor or scale_tensor):
        counts = _fixed_sizes([dim.size for dim in space], scale, [out_d, out_h, out_w])
    return Dims(x.like(arranged(batch, channels, counts, data_format)), linear=[[x]])


def _interpolation(name: str, method: str, antialias: bool = False) -> None:
    def resize(
        x: Tensor,
        out_size: Tensor | None = None,
        size_tensor: list[Tensor] | None = None,
        scale_tensor: Tensor | None = None,
        *,
        data_format: str = "NCHW",
        out_d: int = 0,
        out_h: int = 0,
        out_w: int = 0,
        scale: Doubles = (),
        interp_method: str = method,
        align_corners: bool = True,
        align_mode: int = 1,
    ) -> Tensor:
        out = channels_first(x, data_format)
        for axis, (sources, weights) in enumerate(_all_taps(out.shape[2:], antialias, locals()), 2):
            weights = weights.T.astype(np.result_type(x.dtype, np.float32))[(..., *[None] * (x.ndim - axis - 1))]
            if len(weights) == 1:
                out = out.take(sources[:, 0], axis)
            else:
                terms = (weighted(out.take(column, axis), weight) for column, weight in zip(sources.T, weights))
                out = np.asarray(sum(terms))
        return channels_back(out, data_format).astype(x.dtype, copy=False)

    defined = Op(resize, name=name, results="output")
    defined.dims(_resized_dims)

    @gradient(defined, "x")
    def _(
        x: Like,
        out_size: Tensor | None,
        size_tensor: list[Tensor] | None,
        scale_tensor: Tensor | None,
        output_grad: Float,
        **at: Any,
    ) -> Tensor:
        sizes, total = parts(x.shape, at["data_format"])[2], channels_first(output_grad, at["data_format"])
        at |= {"out_size": out_size, "size_tensor": size_tensor, "scale_tensor": scale_tensor}
        for axis, taps in enumerate(_all_taps(sizes, antialias, at), 2):
            total = spread_along(total, taps, axis, sizes[axis - 2])
        return channels_back(total, at["data_format"])


for _method in ("nearest", "linear", "bilinear", "trilinear", "bicubic"):
    _interpolation(f"{_method}_interp", _method)
_interpolation("interp_antialias", "bilinear", antialias=True)
