"""Ops that make regular patterns of numbers, or tell a tensor's size."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...define.definition import Op, op, pd
from ...define.dims import Dims, Shaped, replaced, shaped
from ...define.kinds import Double, DType, Fed, Index, Ints, Like, Long, Longs, Place, Tensor
from ...types import DYNAMIC
from ..common.bodies import count_of
from .creation import sized


@op
def empty(*, shape: Fed[Longs], dtype: DType = "float32", place: Place = "cpu") -> Tensor:
    """Zeros, so that every run agrees."""
    return np.zeros(shape, dtype)


@empty.dims
def _(*, shape: Sequence[int], dtype: str) -> Dims:
    return Dims(sized(shape, dtype))


@op
def empty_like(x: Like, *, dtype: DType = "", place: Place = "undefined") -> Tensor:
    return np.zeros(x.shape, dtype or x.dtype)


empty_like.dims(lambda x, dtype: Dims(x.like(dtype=dtype)))


@op
def full_batch_size_like(
    input: Like,
    *,
    shape: Ints,
    dtype: DType,
    value: Double,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    place: Place = "cpu",
) -> Tensor:
    sizes = list(shape)
    sizes[output_dim_idx] = input.shape[input_dim_idx]
    return pd.full.kernel(shape=sizes, value=value, dtype=dtype)


@full_batch_size_like.dims
def _(input: Shaped, *, shape: Sequence[int], dtype: str, input_dim_idx: int, output_dim_idx: int) -> Dims:
    return Dims(shaped(replaced(shaped(shape, dtype).dims, output_dim_idx, input.dims[input_dim_idx]), dtype))


@op
def eye(
    *, num_rows: Fed[Long], num_columns: Fed[Long] = -1, dtype: DType = "float32", place: Place = "undefined"
) -> Tensor:
    return np.eye(num_rows, num_rows if num_columns == -1 else num_columns, dtype=dtype)


@eye.dims
def _(*, num_rows: int, num_columns: int, dtype: str) -> Dims:
    return Dims(sized([num_rows, num_rows if num_columns == -1 else num_columns], dtype))


def _spaced(start: np.ndarray, stop: np.ndarray, count: np.ndarray, dtype: str) -> np.ndarray:
    return np.linspace(float(start.astype(dtype).item()), float(stop.astype(dtype).item()), count.item())


@op
def linspace(start: Tensor, stop: Tensor, number: Index, *, dtype: DType, place: Place = "undefined") -> Tensor:
    return _spaced(start, stop, number, dtype).astype(dtype)


@op
def logspace(
    start: Tensor, stop: Tensor, num: Index, base: Tensor, *, dtype: DType, place: Place = "undefined"
) -> Tensor:
    return (float(base.astype(dtype).item()) ** _spaced(start, stop, num, dtype)).astype(dtype)


@linspace.dims
@logspace.dims
def _(*, dtype: str) -> Dims:
    return Dims(shaped([DYNAMIC], dtype))


@op
def tril_indices(
    *, rows: int, cols: int, offset: int = 0, dtype: DType = "int64", place: Place = "undefined"
) -> Tensor:
    return np.array(np.tril_indices(rows, offset, cols), dtype)


@op
def triu_indices(*, row: int, col: int, offset: int = 0, dtype: DType = "int64", place: Place = "undefined") -> Tensor:
    return np.array(np.triu_indices(row, offset, col), dtype)


def _lower_count(rows: int, columns: int, offset: int) -> int:
    """How many elements lie on or below a diagonal: a triangle, less what sticks out of the matrix."""
    sides = ((1, rows + offset), (-1, offset), (-1, rows + offset - columns), (1, offset - columns))
    return sum(sign * math.comb(max(side, 0) + 1, 2) for sign, side in sides)


tril_indices.dims(lambda rows, cols, offset, dtype: Dims(shaped([2, _lower_count(rows, cols, offset)], dtype)))
triu_indices.dims(lambda row, col, offset, dtype: Dims(shaped([2, _lower_count(col, row, -offset)], dtype)))


def _size_query(name: str, result: str, dtype: str, answer: Callable[[Tensor], Tensor]) -> None:
    def kernel(x: Like) -> Tensor:
        count = count_of(x, range(x.ndim), "int64")
        return answer(pd.full(shape=(), value=count, dtype="int64") if isinstance(count, int) else count)

    defined = Op(kernel, name=name, results=result, exact=True)
    defined.body(kernel)
    defined.dims(lambda x: Dims(shaped([], dtype), aware=x.dims))


_size_query("numel", "size", "int64", lambda count: count)
_size_query("is_empty", "out", "bool", lambda count: pd.logical_not(count))
