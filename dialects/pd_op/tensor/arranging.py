"""Ops that mirror, spread or take the diagonals of tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...define.definition import op, pd
from ...define.dims import Dim, Dims, Shaped, axis_of, broadcast, replaced, same_dims, same_dtype, shaped
from ...define.kinds import Ints, Like, Tensor
from ...errors import require
from ...types import DYNAMIC, is_float, product
from ..common.families import sum_to
from ..common.gradients import carried_back, copying_gradient, gradient
from .assignment import diagonal_dims, diagonal_view
from .reshaping import moved


@op(exact=True)
def flip(x: Tensor, *, axis: Ints) -> Tensor:
    return np.flip(x, tuple(axis)) if x.ndim else x


flip.dims(lambda x, axis: moved(x.like(), x, whole=[x.dims[i] for i in axis if x.ndim]))
flip.vjp(lambda out_grad, axis: pd.flip(out_grad, axis=axis))


@op(results="out[]", exact=True)
def unstack(x: Tensor, *, axis: int = 0, num: int = 0) -> list[Tensor]:
    return list(np.moveaxis(x, axis, 0))


@unstack.dims
def _(x: Shaped, *, axis: int, num: int) -> Dims:
    count = num if x.shape[axis] == DYNAMIC else x.shape[axis]
    require(0 < count < 1 << 20 and num in (0, count), f"cannot unstack a dimension of {x.shape[axis]} into {num}")
    return Dims([x.like(replaced(x.dims, axis)) for _ in range(count)])


@gradient(unstack, "x", only="axis", exact=True)
def unstack_grad(out_grad: list[Tensor], *, axis: int) -> Tensor:
    return np.stack(out_grad, axis)


@unstack_grad.dims
def _(out_grad: list[Shaped], *, axis: int) -> Dims:
    dims: list[Dim | int] = list(same_dims(*out_grad))
    dims.insert(axis_of(axis, len(dims) + 1), len(out_grad))
    return moved(out_grad[0].like(dims), *out_grad)


@op(results="out[]", exact=True)
def meshgrid(inputs: list[Tensor]) -> list[Tensor]:
    return list(np.meshgrid(*inputs, indexing="ij"))


@meshgrid.dims
def _(inputs: list[Shaped]) -> Dims:
    require(all(x.ndim < 2 for x in inputs), "a grid is made of vectors")
    dims = [x.dims[0] if x.ndim else Dim(1) for x in inputs]
    return Dims([shaped(dims, same_dtype(*inputs)) for _ in inputs])


@meshgrid.grad("inputs")
def _(inputs: list[Like], out_grad: list[Tensor]) -> list[Tensor]:
    axes = set(range(len(inputs)))
    return [part.sum(tuple(axes - {axis})).reshape(x.shape) for axis, (x, part) in enumerate(zip(inputs, out_grad))]


@op(results="out[]", exact=True)
def broadcast_tensors(input: list[Tensor]) -> list[Tensor]:
    return [x.copy() for x in np.broadcast_arrays(*input)]


@broadcast_tensors.dims
def _(input: list[Shaped]) -> Dims:
    dims = broadcast(*(x.dims for x in input))
    return Dims([x.like(dims) for x in input])


@broadcast_tensors.grad("input")
def _(input: list[Like], out_grad: list[Tensor]) -> list[Tensor]:
    return [sum_to(part, x) for x, part in zip(input, out_grad)]


def _total_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype("int64") if dtype.name in ("bool", "int32") else dtype


@op
def reduce_as(x: Tensor, target: Like) -> Tensor:
    dtype = _total_dtype(x.dtype)
    return sum_to(x.astype(dtype, copy=False), np.broadcast_to(np.zeros((), dtype), target.shape))


@reduce_as.dims
def _(x: Shaped, target: Shaped) -> Dims:
    broadcast(x.dims, target.dims)
    return Dims(target.like(dtype=_total_dtype(x.dtype)), reduced=x.dims, linear=[[x]] * is_float(x.dtype))


@reduce_as.grad("x")
def _(x: Like, target: Like, out_grad: Tensor) -> Tensor:
    return np.broadcast_to(out_grad, x.shape).copy()


@op(exact=True)
def diag(x: Tensor, *, offset: int = 0, padding_value: float = 0.0) -> Tensor:
    if x.ndim == 2:
        return x.diagonal(offset).copy()
    out = np.full((x.size + abs(offset),) * 2, padding_value).astype(x.dtype)
    diagonal_view(out, offset, 0, 1)[...] = x
    return out


def _side(length: int, offset: int) -> int:
    return DYNAMIC if length == DYNAMIC else length + abs(offset)


@diag.dims
def _(x: Shaped, *, offset: int) -> Dims:
    require(x.ndim < 3, f"{x} is neither a vector nor a matrix")
    return Dims(x.like([diagonal_dims(x, offset, 0, 1)[2]] if x.ndim == 2 else [_side(product(x.shape), offset)] * 2))


copying_gradient(diag, only="offset")


def _embedded(items: Sequence[Any], sides: Sequence[Any], first: int, second: int) -> list[Any]:
    found = list(items)
    axes = [axis_of(axis, len(found) + 2) for axis in (first, second)]
    require(axes[0] != axes[1], "a diagonal needs two different axes")
    for axis, side in zip(sorted(axes), sides):
        found.insert(axis, side)
    return found


@op(exact=True)
def diag_embed(input: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    out = np.zeros(_embedded(input.shape[:-1], [_side(input.shape[-1], offset)] * 2, dim1, dim2), input.dtype)
    diagonal_view(out, offset, dim1, dim2)[...] = input
    return out


@diag_embed.dims
def _(input: Shaped, *, offset: int, dim1: int, dim2: int) -> Dims:
    sides = [_side(input.shape[-1], offset)] * 2
    return Dims(input.like(_embedded(input.dims[:-1], sides, dim1, dim2)), linear=[[input]])


diag_embed.vjp(lambda out_grad, offset, dim1, dim2: pd.diagonal(out_grad, offset=offset, axis1=dim1, axis2=dim2))


@op(exact=True)
def diagonal(x: Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return x.diagonal(offset, axis1, axis2).copy()


@diagonal.dims
def _(x: Shaped, *, offset: int, axis1: int, axis2: int) -> Dims:
    others, _, length = diagonal_dims(x, offset, axis1, axis2)
    return moved(x.like([*others, length]), x)


copying_gradient(diagonal)


@op
def trace(x: Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return x.trace(offset, axis1, axis2, x.dtype)


trace.dims(lambda x, offset, axis1, axis2: Dims(x.like(diagonal_dims(x, offset, axis1, axis2)[0]), linear=[[x]]))


@gradient(trace, "x")
def _(x: Like, out_grad: Tensor, *, offset: int, axis1: int, axis2: int) -> Tensor:
    x_grad = np.zeros(x.shape, out_grad.dtype)
    diagonal_view(x_grad, offset, axis1, axis2)[...] = out_grad[..., None]
    return x_grad


def _framed(x: np.ndarray, length: int, hop: int, axis: int) -> np.ndarray:
    starts, within = np.arange(0, x.shape[axis] - length + 1, hop), np.arange(length)
    return x.take(starts[:, None] + within if axis == 0 else within[:, None] + starts, axis)


@op(exact=True)
def frame(x: Tensor, *, frame_length: int, hop_length: int, axis: int = -1) -> Tensor:
    return _framed(x, frame_length, hop_length, axis)


@frame.dims
def _(x: Shaped, *, frame_length: int, hop_length: int, axis: int) -> Dims:
    size = x.shape[axis]
    require(axis in (0, -1) and min(frame_length, hop_length) > 0, "frames need axis 0 or -1, and positive lengths")
    require(not 0 <= size < frame_length, f"a frame of {frame_length} does not fit a dimension of {size}")
    count = DYNAMIC if size == DYNAMIC else (size - frame_length) // hop_length + 1
    return moved(x.like([count, frame_length, *x.dims[1:]] if axis == 0 else [*x.dims[:-1], frame_length, count]), x)


copying_gradient(frame)


def _overlapped(items: Sequence[Any], shape: Sequence[int], hop: int, axis: int) -> tuple[list[Any], int]:
    """The dimensions of the signal, and the length of a frame."""
    count, length = shape[:2] if axis == 0 else shape[:-3:-1]
    size = DYNAMIC if DYNAMIC in (count, length) else (count - 1) * hop + length
    return [size, *items[2:]] if axis == 0 else [*items[:-2], size], length


@op
def overlap_add(x: Tensor, *, hop_length: int, axis: int = -1) -> Tensor:
    shape, length = _overlapped(x.shape, x.shape, hop_length, axis)
    return carried_back(lambda numbers: _framed(numbers, length, hop_length, axis), shape, x)


@overlap_add.dims
def _(x: Shaped, *, hop_length: int, axis: int) -> Dims:
    require(axis in (0, -1) and hop_length > 0, "frames need axis 0 or -1, and a positive hop_length")
    return Dims(x.like(_overlapped(x.dims, x.shape, hop_length, axis)[0]), linear=[[x]])


@gradient(overlap_add, "x")
def _(x: Like, out_grad: Tensor, *, hop_length: int, axis: int) -> Tensor:
    return _framed(out_grad, x.shape[1 if axis == 0 else -2], hop_length, axis)
