"""Ops that make tensors from attributes or shapes."""

import math
from collections.abc import Sequence

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped, shaped
from ...define.kinds import Double, Doubles, DType, Fed, Index, IntArray, Ints, Like, Longs, Place, Tensor
from ...errors import require
from ...types import is_float


def _filled(shape: Sequence[int], value: float, dtype: np.dtype | str) -> np.ndarray:
    dtype = np.dtype(dtype)
    if dtype.kind == "i" and abs(value) >= 2**63:
        return np.full(shape, np.iinfo(dtype).max if value > 0 else np.iinfo(dtype).min, dtype)
    return np.full(shape, np.asarray(value).astype(dtype), dtype)


def sized(shape: Sequence[int], dtype: np.dtype | str) -> Shaped:
    require(all(size >= 0 for size in shape), f"{list(shape)} is not a shape")
    return shaped(shape, dtype)


@op
def full(*, shape: IntArray, value: Double, dtype: DType = "float32", place: Place = "undefined") -> Tensor:
    return _filled(shape, value, dtype)


@op
def full_with_tensor(value: Tensor, *, shape: Fed[Longs], dtype: DType = "float32") -> Tensor:
    return np.full(shape, value.reshape(()).astype(dtype))


@full.dims
@full_with_tensor.dims
def _(*, shape: Sequence[int], dtype: str) -> Dims:
    out = sized(shape, dtype)
    return Dims(out, aware=out.dims)


@op
def full_like(x: Like, *, value: Fed[Double], dtype: DType = "", place: Place = "undefined") -> Tensor:
    return _filled(x.shape, value, dtype or x.dtype)


full_like.dims(lambda x, dtype: Dims(x.like(dtype=dtype)))


@op
def fill(x: Like, *, value: Fed[Double] = 0.0) -> Tensor:
    return _filled(x.shape, value, x.dtype)


fill.dims(lambda x: Dims(x.like()))


@fill.grad("x")
def _(out_grad: Like, *, value: Fed[Double] = 0.0) -> Tensor:
    return np.zeros(out_grad.shape, out_grad.dtype)


@op
def full_int_array(*, value: Longs, dtype: DType = "int64", place: Place = "cpu") -> Tensor:
    return np.array(value, dtype)


full_int_array.dims(lambda value, dtype: Dims(shaped([len(value)], dtype)))


@op
def assign_value(*, shape: Ints, dtype: DType, values: Doubles, place: Place = "undefined") -> Tensor:
    return np.array(values).astype(dtype).reshape(shape)


@assign_value.dims
def _(*, shape: Sequence[int], dtype: str, values: Sequence[float]) -> Dims:
    require(math.prod(shape) == len(values), f"{len(values)} values do not fill shape {list(shape)}")
    return Dims(sized(shape, dtype))


def _steps(start: float, end: float, step: float) -> int:
    return max(0, math.ceil((end - start) / step))


@op
def arange(
    *, start: Fed[Double], end: Fed[Double], step: Fed[Double], dtype: DType = "float64", place: Place = "undefined"
) -> Tensor:
    if not is_float(np.dtype(dtype)) and all(value.is_integer() for value in (start, end, step)):
        return np.arange(int(start), int(end), int(step)).astype(dtype)
    return (start + step * np.arange(_steps(start, end, step))).astype(dtype)


arange.dims(lambda start, end, step, dtype: Dims(shaped([_steps(start, end, step)], dtype)))


def _steps_to(start: float, end: float, step: float) -> int:
    return max(0, math.floor((end - start) / step) + 1)


@op
def range_v2(
    *, start: Fed[Double], end: Fed[Double], step: Fed[Double], dtype: DType = "float64", place: Place = "undefined"
) -> Tensor:
    """As `arange`, but `end` is included."""
    return (start + step * np.arange(_steps_to(start, end, step))).astype(dtype)


range_v2.dims(lambda start, end, step, dtype: Dims(shaped([_steps_to(start, end, step)], dtype)))


@op
def one_hot(x: Index, *, num_classes: Fed[int]) -> Tensor:
    if x.size and not 0 <= x.min() <= x.max() < num_classes:
        raise ValueError(f"an index is outside the {num_classes} classes")
    return (x[..., None] == np.arange(num_classes)).astype(np.float32)


one_hot.dims(lambda x, num_classes: Dims(x.like([*x.dims, num_classes], "float32")))


@op
def shape64(input: Like) -> Tensor:
    return np.array(input.shape, np.int64)


@op
def shape(input: Like) -> Tensor:
    return np.array(input.shape, np.int32)


shape64.dims(lambda input: Dims(shaped([input.ndim], "int64"), aware=input.dims))
shape.dims(lambda input: Dims(shaped([input.ndim], "int32"), aware=input.dims))
