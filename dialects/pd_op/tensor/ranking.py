"""Ops that order elements, or find where they are."""

from collections.abc import Callable, Sequence

import numpy as np

from ...define.definition import Op, op, pd
from ...define.dims import Dims, Shaped, axis_of, replaced, shaped
from ...define.kinds import DType, Fed, Index, Ints, Like, Long, Tensor
from ...errors import require
from ...types import DYNAMIC, is_float, product
from ..common.bodies import as_dtype, positions
from ..math.reduction import reduce_dims, sort_order
from .gathering import added_at, aligned_key

_FAR = 2**52


def position_of_extreme(name: str, find: Callable[..., np.ndarray], extreme: str) -> None:
    def kernel(
        x: Tensor, *, axis: Fed[Long] = -1, keepdims: bool = False, flatten: bool = False, dtype: DType = "int64"
    ) -> Tensor:
        return find(x, None if flatten or not x.ndim else axis, keepdims=keepdims).astype(dtype or "int64")

    defined = Op(kernel, name=name)

    @defined.dims
    def _(x: Shaped, *, axis: int, keepdims: bool, flatten: bool, dtype: str) -> Dims:
        kept, gone = reduce_dims(x, () if flatten else [axis], keepdims)
        can_count = x.dtype.kind != "b" and all(dim.size != DYNAMIC for dim in gone)
        return Dims(x.like(kept, dtype or "int64"), cooperative=gone if can_count else [])

    @defined.body
    def _(x: Tensor, *, axis: int, keepdims: bool, flatten: bool, dtype: str) -> Tensor:
        """The least position that holds the extreme, or a NaN."""
        axes = list(range(x.ndim)) if flatten or not x.ndim else [axis_of(axis, x.ndim)]
        misses = pd.not_equal(x, getattr(pd, extreme)(x, axis=axes, keepdim=True))
        misses = pd.logical_and(misses, pd.equal(x, x)) if is_float(x.dtype) else misses
        ranks = pd.cast(misses, dtype="int64") * _FAR
        for each in axes:
            ranks = ranks + (positions(x, each) * product(x.shape[each + 1 :]) if flatten else positions(x, each))
        return as_dtype(pd.min(ranks, axis=axes, keepdim=keepdims), dtype or "int64")


position_of_extreme("argmax", np.argmax, "max")
position_of_extreme("argmin", np.argmin, "min")


def _scanned(x: Shaped, axis: int, dtype: str) -> Dims:
    axis = axis_of(axis, x.ndim)
    return Dims(x.like(), x.like(dtype=dtype or "int64"), whole=x.dims[axis : axis + 1])


def _returned_to(indices: np.ndarray, out_grad: np.ndarray, axis: int) -> np.ndarray:
    return added_at(out_grad.shape, aligned_key(indices, axis), out_grad) if out_grad.ndim else out_grad


@op(results="out indices")
def argsort(x: Tensor, *, axis: int = -1, descending: bool = False, stable: bool = False) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, np.int64(0)
    indices = sort_order(x, axis, descending)
    return np.take_along_axis(x, indices, axis), indices


argsort.dims(lambda x, axis: _scanned(x, axis, "int64"))


@argsort.grad("x")
def _(
    indices: Index, x: Like, out_grad: Tensor, *, axis: int = -1, descending: bool = False, stable: bool = False
) -> Tensor:
    return _returned_to(indices, out_grad, axis)


def running_extreme(name: str, extreme: np.ufunc) -> None:
    def kernel(x: Tensor, *, axis: int = -1, dtype: DType = "int64") -> tuple[Tensor, Tensor]:
        """Of equal elements, the latest counts."""
        line = np.atleast_1d(x)
        best = extreme.accumulate(line, axis)
        reached = np.where((line == best) | (line != line), np.indices(line.shape, sparse=True)[axis], 0)
        return best.reshape(x.shape), np.maximum.accumulate(reached, axis).astype(dtype or "int64").reshape(x.shape)

    defined = Op(kernel, name=name, results="out indices")
    defined.dims(_scanned)

    @defined.grad("x")
    def _(x: Like, indices: Index, out_grad: Tensor, *, axis: int = -1, dtype: DType = "int64") -> Tensor:
        return _returned_to(indices, out_grad, axis)


running_extreme("cummax", np.maximum)
running_extreme("cummin", np.minimum)


@op
def nonzero(condition: Tensor) -> Tensor:
    return np.argwhere(condition).astype(np.int64, copy=False)


nonzero.dims(lambda condition: Dims(shaped([DYNAMIC, condition.ndim], "int64")))


@op(results="out indices inverse counts")
def unique(
    x: Tensor,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Ints = (),
    dtype: DType = "int64",
    is_sorted: bool = False,
) -> tuple[Tensor | None, ...]:
    """As in Paddle, the result is sorted whatever `is_sorted` says; without it, `inverse` is always made."""
    out, *more = np.unique(x, True, True, True, axis[0] if axis else None, equal_nan=False)
    asked = (return_index, return_inverse or not is_sorted, return_counts)
    return out, *(found.reshape(-1).astype(dtype or "int64") if wanted else None for found, wanted in zip(more, asked))


@unique.dims
def _(
    x: Shaped,
    *,
    return_index: bool,
    return_inverse: bool,
    return_counts: bool,
    axis: Sequence[int],
    dtype: str,
    is_sorted: bool,
) -> Dims:
    require(len(axis) < 2, f"it takes one axis or none, not {list(axis)}")
    shape = replaced(x.like(x.shape).dims, axis[0], DYNAMIC) if axis else [DYNAMIC]
    count = x.shape[axis[0]] if axis else product(x.shape)
    sizes = zip((DYNAMIC, count, DYNAMIC), (return_index, return_inverse or not is_sorted, return_counts))
    return Dims(x.like(shape), *(shaped([size], dtype or "int64") if wanted else None for size, wanted in sizes))
