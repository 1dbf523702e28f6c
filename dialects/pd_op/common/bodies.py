"""Helpers for bodies. They work on arrays and on symbols alike."""

from collections.abc import Sequence
from typing import Any

from ...define.definition import pd
from ...define.kinds import Tensor
from ...types import DYNAMIC, product, wide


def as_dtype(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else pd.cast(x, dtype=dtype)


def widen(x: Tensor) -> Tensor:
    return as_dtype(x, wide(x.dtype))


def narrow(x: Tensor, like: Tensor) -> Tensor:
    return as_dtype(x, like.dtype)


def sum_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Unlike `pd.sum`, no axes means no sum."""
    return pd.sum(x, axis=list(axes)) if axes else x


def with_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    return pd.unsqueeze(x, axis=list(axes)) if axes else x


def count_of(x: Tensor, axes: Sequence[int], dtype: Any) -> Any:
    """How many elements lie along the axes: a number, or a scalar tensor if a size is dynamic."""
    count: Any = product(x.shape[axis] for axis in axes if x.shape[axis] != DYNAMIC)
    for axis in (axis for axis in axes if x.shape[axis] == DYNAMIC):
        size = pd.slice(pd.shape64(x), axes=[0], starts=[axis], ends=[axis + 1], decrease_axis=[0])
        count = pd.cast(size, dtype=dtype) * count
    return count


def constant(value: Any, like: Tensor) -> Tensor:
    return pd.full(shape=(), value=value, dtype=like.dtype)


def sum_before(x: Tensor, axis: int) -> Tensor:
    """An exclusive scan. Paddle's executor runs `cumsum` in place where it can, and `exclusive` then gives zeros."""
    return pd.cumsum(x, axis=axis) - x


def positions(x: Tensor, axis: int) -> Tensor:
    """Each element's index along an axis, in a shape that broadcasts against x."""
    axis %= x.ndim
    if x.shape[axis] == DYNAMIC:
        return sum_before(pd.full_like(x, value=1, dtype="int64"), axis)
    return with_axes(pd.arange(start=0, end=x.shape[axis], step=1, dtype="int64"), range(1, x.ndim - axis))


def element_of(vector: Tensor, index: int) -> Tensor:
    """One element, as a vector."""
    return pd.slice(vector, axes=[0], starts=[index], ends=[index + 1])
