"""Sliding windows over any number of spatial dimensions, for convolution and pooling."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import require
from ...types import DYNAMIC

Taps = tuple[np.ndarray, np.ndarray]
"""For each position of a result along one axis, the positions that it reads and their weights."""


def weighted(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """An element without weight is not read, even if it is infinite."""
    return np.where(weights != 0, x * weights, 0)


def spread_along(incoming: np.ndarray, taps: Taps, axis: int, size: int) -> np.ndarray:
    """The gradient of a weighted sum along an axis of this size."""
    sources, weights = taps
    rows = np.moveaxis(incoming, axis, 0)
    total = np.zeros((size, *rows.shape[1:]), rows.dtype)
    for position, tap in zip(*np.nonzero(weights)):
        total[sources[position, tap]] += rows[position] * weights[position, tap].item()
    return np.moveaxis(total, 0, axis)


def channels_first(x: np.ndarray, data_format: str) -> np.ndarray:
    return np.moveaxis(x, -1, 1) if is_channels_last(data_format) else x


def channels_back(x: np.ndarray, data_format: str) -> np.ndarray:
    return np.moveaxis(x, 1, -1) if is_channels_last(data_format) else x


def is_channels_last(data_format: str) -> bool:
    return data_format.endswith("C") and len(data_format) > 2


def parts(items: Sequence[Any], data_format: str) -> tuple[Any, Any, Sequence[Any]]:
    """Batch, channels, and the spatial dimensions."""
    return (items[0], items[-1], items[1:-1]) if is_channels_last(data_format) else (items[0], items[1], items[2:])


def arranged(batch: Any, channels: Any, space: Sequence[Any], data_format: str) -> list[Any]:
    return [batch, *space, channels] if is_channels_last(data_format) else [batch, channels, *space]


@dataclass(frozen=True)
class Windows:
    sizes: Sequence[int]
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]
    counts: Sequence[int]
    """How many windows there are along each dimension: the result's spatial shape."""

    @staticmethod
    def of(
        sizes: Sequence[int],
        kernel: Sequence[int],
        strides: Sequence[int],
        paddings: Sequence[int],
        algorithm: str,
        dilations: Sequence[int] | None = None,
        ceil_mode: bool = False,
    ) -> "Windows":
        ndim = len(sizes)
        dilations = [1] * ndim if dilations is None or algorithm == "SAME" else dilations
        require(len(kernel) == len(strides) == len(dilations) == ndim, f"the window must have {ndim} dimensions")
        require(min(*strides, *dilations) > 0, "strides and dilations must be positive")
        require(len(paddings) in (ndim, 2 * ndim), f"there must be {ndim} or {2 * ndim} paddings")
        pads = list(zip(paddings, paddings) if len(paddings) == ndim else zip(paddings[::2], paddings[1::2]))
        counts: list[int] = []
        for i, (size, width, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations)):
            if algorithm != "EXPLICIT":
                total = max((-(-size // stride) - 1) * stride + width - size, 0) if algorithm == "SAME" else 0
                pads[i] = (total // 2, total - total // 2)
            room = size + sum(pads[i]) - dilation * (width - 1) - 1 + (stride - 1) * ceil_mode
            known = DYNAMIC not in (size, width)
            require(not known or room > -stride, f"a window of {width} does not fit a dimension of {size}")
            counts.append(max(room, 0) // stride + 1 if known else DYNAMIC)
        return Windows(sizes, kernel, strides, dilations, pads, counts)

    def padded(self, x: np.ndarray, fill: Any = 0) -> np.ndarray:
        """Pad a channels-first tensor so that every window lies within it."""
        widths = [(0, 0), (0, 0)]
        for i, (low, _) in enumerate(self.pads):
            reach = (self.counts[i] - 1) * self.strides[i] + self.dilations[i] * (self.kernel[i] - 1) + 1
            widths.append((low, max(reach - low - self.sizes[i], 0)))
        return np.pad(x, widths, constant_values=fill) if any(map(any, widths)) else x

    def cropped(self, padded: np.ndarray) -> np.ndarray:
        return padded[(..., *(slice(low, low + size) for (low, _), size in zip(self.pads, self.sizes)))]

    def taps(self) -> Iterator[tuple[Any, ...]]:
        """For each position in the window, the index that picks it from every window of the padded tensor."""
        for position in itertools.product(*map(range, self.kernel)):
            steps = zip(position, self.dilations, self.strides, self.counts)
            yield (..., *(slice(at * gap, at * gap + (n - 1) * step + 1, step) for at, gap, step, n in steps))
