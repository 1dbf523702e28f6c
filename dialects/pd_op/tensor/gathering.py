"""Ops that pick elements by index."""

from typing import Any

import numpy as np

from ...define.definition import op
from ...define.dims import Dim, Dims, Shaped, axis_of, replaced, same
from ...define.kinds import Fed, Index, Like, Tensor
from ...errors import require
from ...types import DYNAMIC
from .reshaping import moved

Key = Any
"""A NumPy index: a tuple of arrays and slices."""


def added_at(shape: tuple[int, ...], key: Key, terms: np.ndarray) -> np.ndarray:
    total = np.zeros(shape, terms.dtype)
    np.add.at(total, key, terms)
    return total


def index_line(index: np.ndarray) -> np.ndarray:
    """Paddle takes a column of indices for a vector."""
    return index[:, 0] if index.ndim == 2 else index


def index_dims(index: Shaped) -> list[Dim]:
    require(index.ndim < 2 or index.shape[1:] in ((1,), (DYNAMIC,)), f"an index of shape {index} is not a vector")
    return list(index.dims[:1])


def _along(x: np.ndarray, index: np.ndarray, axis: int) -> Key:
    return (*[slice(None)] * axis_of(axis, x.ndim), index_line(index))


@op(exact=True)
def gather(x: Tensor, index: Index, *, axis: Fed[int] = 0) -> Tensor:
    return x[_along(x, index, axis)]


@op(exact=True)
def index_select(x: Tensor, index: Index, *, axis: int = 0) -> Tensor:
    return x[_along(x, index, axis)]


@gather.dims
@index_select.dims
def _(x: Shaped, index: Shaped, *, axis: int) -> Dims:
    require(x.ndim, "a scalar has no elements to pick from")
    return moved(x.like(replaced(x.dims, axis, *index_dims(index))), x)


@gather.grad("x")
def _(x: Like, index: Index, out_grad: Tensor, *, axis: Fed[int] = 0) -> Tensor:
    return added_at(x.shape, _along(x, index, axis), out_grad)


@index_select.grad("x")
def _(x: Like, index: Index, out_grad: Tensor, *, axis: int = 0) -> Tensor:
    return added_at(x.shape, _along(x, index, axis), out_grad)


def coordinates(index: np.ndarray) -> Key:
    """The key for `x[None]`, which also serves an index of no coordinates."""
    return (np.zeros(index.shape[:-1], np.int64), *np.moveaxis(index, -1, 0))


def picked_dims(x: Shaped, index: Shaped) -> list[Dim]:
    require(index.ndim and 0 <= index.shape[-1] <= x.ndim, f"an index of shape {index} does not fit {x}")
    return [*index.dims[:-1], *x.dims[index.shape[-1] :]]


@op(exact=True)
def gather_nd(x: Tensor, index: Index) -> Tensor:
    return x[None][coordinates(index)]


gather_nd.dims(lambda x, index: moved(x.like(picked_dims(x, index)), x))


@gather_nd.grad("x")
def _(x: Like, index: Index, out_grad: Tensor) -> Tensor:
    return added_at((1, *x.shape), coordinates(index), out_grad)[0]


def aligned_key(indices: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    key: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    key[axis] = indices
    return tuple(key)


def align(indices: Shaped, other: Shaped, skipped: int | None = None) -> None:
    """Indices may cover only the start of the other tensor's dimensions. Those cannot be split."""
    require(indices.ndim == other.ndim > 0, f"indices of shape {indices} do not fit {other}")
    for i, (mine, theirs) in enumerate(zip(indices.dims, other.dims)):
        if i == skipped:
            continue
        if mine.size == theirs.size == DYNAMIC:
            same(mine, theirs).mark("assumed")
        elif mine.size == theirs.size:
            same(mine, theirs)
        else:
            require(theirs.size == DYNAMIC or mine.size < theirs.size, f"indices of shape {indices} exceed {other}")
            mine.mark("whole")
            theirs.mark("whole")


@op(exact=True)
def take_along_axis(arr: Tensor, indices: Index, *, axis: int) -> Tensor:
    return arr[aligned_key(indices, axis)]


@take_along_axis.dims
def _(arr: Shaped, indices: Shaped, *, axis: int) -> Dims:
    align(indices, arr, axis_of(axis, arr.ndim))
    return moved(arr.like(indices.dims), arr)


@take_along_axis.grad("arr")
def _(arr: Like, indices: Index, out_grad: Tensor, *, axis: int) -> Tensor:
    return added_at(arr.shape, aligned_key(indices, axis), out_grad)
