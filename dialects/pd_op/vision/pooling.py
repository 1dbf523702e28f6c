"""Pooling."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped
from ...define.kinds import Fed, Float, IntArray, Longs, Tensor
from ...errors import require
from ...types import DYNAMIC
from ..common.gradients import gradient
from .windows import Taps, Windows, arranged, channels_back, channels_first, parts, spread_along


@dataclass(frozen=True)
class Ranges:
    """Where each window starts and stops along one dimension, and what its average divides by."""

    starts: np.ndarray
    stops: np.ndarray
    divisors: np.ndarray

    def members(self) -> np.ndarray:
        """[window, position]: each window's indices, its last one repeated to a common length."""
        width = max(int((self.stops - self.starts).max(initial=1)), 1)
        return np.maximum(np.minimum(self.starts[:, None] + np.arange(width), self.stops[:, None] - 1), 0)

    def taps(self) -> Taps:
        """The positions that each window averages, and their weights."""
        members = self.members()
        is_inside = self.starts[:, None] + np.arange(members.shape[1]) < self.stops[:, None]
        return members, is_inside / np.maximum(self.divisors, 1)[:, None]


def window_ranges(sizes: Sequence[int], options: dict[str, Any]) -> list[Ranges]:
    found: list[Ranges] = []
    if options["adaptive"] or options["global_pooling"]:
        for size, count in zip(sizes, window_counts(sizes, **options)):
            starts, stops = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
            found.append(Ranges(starts, stops, stops - starts))
        return found
    windows = _windows(sizes, **options)
    for size, width, stride, (low, _), count in zip(
        sizes, windows.kernel, windows.strides, windows.pads, windows.counts
    ):
        starts = np.arange(count) * stride - low
        stops = np.minimum(starts + width, size + low)
        inner = np.clip(starts, 0, size), np.minimum(stops, size)
        divisors = inner[1] - inner[0] if options["exclusive"] else stops - starts
        found.append(Ranges(*inner, np.ones_like(divisors) if options["pooling_type"] == "lp" else divisors))
    return found


def _windows(sizes: Sequence[int], **options: Any) -> Windows:
    names = ("kernel_size", "strides", "paddings", "padding_algorithm")
    return Windows.of(sizes, *(options[name] for name in names), ceil_mode=options["ceil_mode"])


def window_counts(sizes: Sequence[int], **options: Any) -> Sequence[int]:
    if options["global_pooling"]:
        return [1] * len(sizes)
    return options["kernel_size"] if options["adaptive"] else _windows(sizes, **options).counts


def pool(x: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    """A box's maximum and mean can both be taken one dimension at a time."""
    out = channels_first(x, options["data_format"])
    for axis, ranges in enumerate(window_ranges(out.shape[2:], options), 2):
        members = ranges.members().T
        if options["pooling_type"] == "max":
            out = functools.reduce(np.maximum, (out.take(column, axis) for column in members))
        else:
            shape = [-1] + [1] * (out.ndim - axis - 1)
            terms = (
                np.where((ranges.starts + i < ranges.stops).reshape(shape), out.take(column, axis), 0)
                for i, column in enumerate(members)
            )
            out = functools.reduce(np.add, terms) / np.maximum(ranges.divisors, 1).astype(x.dtype).reshape(shape)
    return channels_back(out, options["data_format"])


def pool_gradient(x: np.ndarray, out: np.ndarray, out_grad: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    x, out, incoming = (channels_first(tensor, options["data_format"]) for tensor in (x, out, out_grad))
    found = window_ranges(x.shape[2:], options)
    if options["pooling_type"] != "max":
        for axis, ranges in enumerate(found, 2):
            incoming = spread_along(incoming, ranges.taps(), axis, x.shape[axis])
        return channels_back(incoming, options["data_format"])
    # Only the first maximum of a window gets its gradient.
    x_grad, waiting = np.zeros(x.shape, x.dtype), np.ones(out.shape, bool)
    members = [ranges.members().T for ranges in found]
    for position in np.ndindex(*map(len, members)):
        index: Any = (slice(None), slice(None), *np.ix_(*(rows[i] for rows, i in zip(members, position))))
        first = waiting & (x[index] == out)
        np.add.at(x_grad, index, np.where(first, incoming, 0))
        waiting &= ~first
    return channels_back(x_grad, options["data_format"])


@op
def pool2d(
    x: Float,
    *,
    kernel_size: Fed[Longs],
    strides: Longs = (1, 1),
    paddings: Longs = (0, 0),
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str = "NCHW",
    pooling_type: str = "max",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
) -> Tensor:
    return pool(x, locals())


@pool2d.dims
def pool_dims(
    x: Shaped,
    *,
    kernel_size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    ceil_mode: bool,
    data_format: str,
    pooling_type: str,
    global_pooling: bool,
    adaptive: bool,
    padding_algorithm: str,
) -> Dims:
    options = dict(locals())
    require(pooling_type in ("max", "avg", "lp"), f"there is no pooling_type {pooling_type!r}")
    require(x.ndim == len(kernel_size) + 2, f"a window of {list(kernel_size)} does not fit shape {x}")
    batch, channels, space = parts(x.dims, data_format)
    counts = window_counts([dim.size for dim in space], **options)
    require(all(count > 0 or count == DYNAMIC for count in counts), "the result would be empty")
    return Dims(x.like(arranged(batch, channels, counts, data_format)), linear=[[x]] if pooling_type == "avg" else [])


@op
def pool3d(
    x: Float,
    *,
    kernel_size: Longs,
    strides: Longs = (1, 1, 1),
    paddings: Longs = (0, 0, 0),
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str = "NCDHW",
    pooling_type: str = "max",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
) -> Tensor:
    return pool(x, locals())


pool3d.dims(pool_dims)


def _pool_grad(x: Float, out: Float, out_grad: Float, **options: Any) -> Tensor:
    return pool_gradient(x, out, out_grad, options)


gradient(pool2d, "x")(_pool_grad)
gradient(pool3d, "x")(_pool_grad)


@op
def lp_pool2d(
    x: Float,
    *,
    kernel_size: IntArray,
    strides: Longs = (1, 1),
    paddings: Longs = (0, 0),
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str = "NCHW",
    pooling_type: str = "lp",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
    norm_type: float = 2.0,
) -> Tensor:
    if norm_type == np.inf:
        return pool(x, {**locals(), "pooling_type": "max"})
    return pool(x**norm_type, {**locals(), "pooling_type": "lp"}) ** (1 / norm_type)


lp_pool2d.dims(pool_dims)


@gradient(lp_pool2d, "x")
def _(x: Float, out: Float, out_grad: Float, **options: Any) -> Tensor:
    power = options["norm_type"] - 1
    if power == np.inf:
        return pool_gradient(x, out, out_grad, options | {"pooling_type": "max"})
    return x**power * pool_gradient(
        x, out, np.where(out == 0, 0, out_grad / out**power), options | {"pooling_type": "lp"}
    )
