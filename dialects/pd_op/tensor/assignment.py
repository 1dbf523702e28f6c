"""Ops that replace some elements of a tensor: what `x[index] = value` becomes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...define.definition import op, pd
from ...define.dims import Dim, Dims, Shaped, axis_of, broadcast, same, same_dtype, shaped
from ...define.kinds import Doubles, Fed, Index, Like, Long, Longs, Mask, Tensor
from ...errors import require
from ...types import DYNAMIC
from ..common.families import sum_to
from ..common.gradients import gradient


def _as_indexed(items: Sequence[Any], one: Any, decrease_axes: Sequence[int], none_axes: Sequence[int]) -> list[Any]:
    """A window's dimensions as the assigned value sees them."""
    found: list[Any] = []
    for axis, item in enumerate(items):
        found += [one] * list(none_axes).count(axis) + [item] * (axis not in decrease_axes)
    return found + [one] * sum(axis >= len(items) for axis in none_axes)


def _window(x: np.ndarray, at: dict[str, Any]) -> np.ndarray:
    """A view of the elements that are assigned."""
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(at["axes"], at["starts"], at["ends"], at["steps"], strict=True):
        is_last = axis in at["decrease_axes"] and (start, end) == (-1, 0)
        key[axis] = slice(start, None if is_last else end, step)
    view = x[(*key, ...)]
    return view.reshape(_as_indexed(view.shape, 1, at["decrease_axes"], at["none_axes"]))


def _assigned(x: np.ndarray, value: np.ndarray, at: dict[str, Any]) -> np.ndarray:
    out = x.copy()
    _window(out, at)[...] = value
    return out


@op(exact=True)
def set_value(
    x: Tensor,
    *,
    starts: Fed[Longs],
    ends: Fed[Longs],
    steps: Fed[Longs],
    axes: Longs,
    decrease_axes: Longs = (),
    none_axes: Longs = (),
    shape: Longs = (1,),
    values: Doubles,
) -> Tensor:
    return _assigned(x, np.reshape(values, shape).astype(x.dtype), locals())


@op(exact=True)
def set_value_with_tensor(
    x: Tensor,
    values: Tensor,
    *,
    starts: Fed[Longs],
    ends: Fed[Longs],
    steps: Fed[Longs],
    axes: Longs,
    decrease_axes: Longs = (),
    none_axes: Longs = (),
) -> Tensor:
    return _assigned(x, values, locals())


@set_value_with_tensor.dims
def _assigned_dims(
    x: Shaped, values: Shaped, *, axes: Sequence[int], decrease_axes: Sequence[int], none_axes: Sequence[int]
) -> Dims:
    same_dtype(x, values)
    cut = {axis_of(axis, x.ndim) for axis in axes}
    window = [Dim(DYNAMIC) if axis in cut else dim for axis, dim in enumerate(x.dims)]
    broadcast(_as_indexed(window, Dim(1), decrease_axes, none_axes), values.dims)
    return Dims(x.like(), whole=[x.dims[axis] for axis in cut], linear=[[x, values]])


@set_value.dims
def _(
    x: Shaped,
    *,
    axes: Sequence[int],
    decrease_axes: Sequence[int],
    none_axes: Sequence[int],
    shape: Sequence[int],
    values: Sequence[float],
) -> Dims:
    require(math.prod(shape) == len(values), f"{len(values)} values do not fill shape {list(shape)}")
    constant = shaped(shape, x.dtype)
    _assigned_dims(x, constant, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes)
    return Dims(x.like(), whole=constant.dims)


@op(results="x_grad", exact=True)
def set_value_grad(out_grad: Tensor) -> Tensor:
    """Paddle's op is not told which elements were assigned, so it passes on their gradient too."""
    return out_grad


set_value_grad.dims(lambda out_grad: Dims(out_grad.like(), linear=[[out_grad]]))


@set_value.vjp
def _(out_grad: Tensor, starts: Any, ends: Any, steps: Any, axes: Any, decrease_axes: Any) -> Tensor:
    window = {"starts": starts, "ends": ends, "steps": steps, "axes": axes, "decrease_axes": decrease_axes}
    return pd.set_value(out_grad, values=[0], **window)


@gradient(set_value_with_tensor, "x values")
def _(values: Like, out_grad: Tensor, **at: Any) -> tuple[Tensor, Tensor]:
    window = _window(out_grad, at)
    window = window.reshape((1,) * (values.ndim - window.ndim) + window.shape)
    return _assigned(out_grad, np.zeros(()), at), sum_to(window, values)


@op
def masked_fill(x: Tensor, mask: Mask, value: Tensor) -> Tensor:
    return np.where(mask, value.reshape(()) if value.shape == (1,) else value, x).astype(x.dtype, copy=False)


@masked_fill.dims
def _(x: Shaped, mask: Shaped, value: Shaped) -> Dims:
    dims = broadcast(x.dims, mask.dims, () if value.shape == (1,) else value.dims)
    return Dims(x.like(dims), linear=[[x, value]] if x.dtype == value.dtype else [])


@masked_fill.grad("x value")
def _(x: Like, mask: Mask, value: Like, out_grad: Tensor) -> tuple[Tensor, Tensor]:
    filled = np.where(mask, out_grad, 0)
    filled = filled.reshape((1,) * (value.ndim - filled.ndim) + filled.shape)
    return sum_to(np.where(mask, 0, out_grad), x), sum_to(filled, value)


def diagonal_view(x: np.ndarray, offset: int, first: int, second: int) -> np.ndarray:
    view = x.diagonal(offset, first, second)
    view.flags.writeable = True
    return view


def diagonal_dims(x: Shaped, offset: int, first: int, second: int) -> tuple[list[Dim], list[Dim], int]:
    """The other dims, the two that a diagonal crosses, and its length."""
    first, second = axis_of(first, x.ndim), axis_of(second, x.ndim)
    require(first != second, "a diagonal needs two different axes")
    rows, columns = x.shape[first], x.shape[second]
    length = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    others = [dim for axis, dim in enumerate(x.dims) if axis not in (first, second)]
    return others, [x.dims[first], x.dims[second]], DYNAMIC if DYNAMIC in (rows, columns) else length


@op(exact=True)
def fill_diagonal_tensor(x: Tensor, y: Tensor, *, offset: Long = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    out = x.copy()
    view = diagonal_view(out, offset, dim1, dim2)
    view[...] = y.reshape(view.shape) if y.ndim else y
    return out


@fill_diagonal_tensor.dims
def _(x: Shaped, y: Shaped, *, offset: int, dim1: int, dim2: int) -> Dims:
    others, crossed, length = diagonal_dims(x, offset, dim1, dim2)
    if others:
        for mine, theirs in zip([*others, Dim(length)], y.dims, strict=True):
            same(mine, theirs)
    return Dims(x.like(), whole=crossed, linear=[[x, y]])


@gradient(fill_diagonal_tensor, "x", exact=True)
def fill_diagonal_tensor_grad(out_grad: Tensor, **attributes: Any) -> Tensor:
    return fill_diagonal_tensor.kernel(out_grad, np.zeros(()), **attributes)


@fill_diagonal_tensor_grad.dims
def _(out_grad: Shaped, *, dim1: int, dim2: int) -> Dims:
    return Dims(out_grad.like(), whole=[out_grad.dims[dim1], out_grad.dims[dim2]], linear=[[out_grad]])


@op
def index_add(x: Tensor, index: Index, add_value: Tensor, *, axis: int = 0) -> Tensor:
    out = x.copy()
    np.add.at(np.moveaxis(out, axis, 0), index.reshape(-1), np.moveaxis(add_value, axis, 0))
    return out


@index_add.dims
def _(x: Shaped, add_value: Shaped, *, axis: int) -> Dims:
    axis = axis_of(axis, x.ndim)
    for position, dims in enumerate(zip(x.dims, add_value.dims, strict=True)):
        if position != axis:
            same(*dims)
    return Dims(x.like(dtype=same_dtype(x, add_value)), whole=[x.dims[axis]], linear=[[x, add_value]])


@gradient(index_add, "x add_value")
def _(index: Index, add_value: Like, out_grad: Tensor, *, axis: int) -> tuple[Tensor, Tensor]:
    return out_grad, out_grad.take(index.reshape(-1), axis)


@op
def increment(x: Tensor, *, value: float = 1.0) -> Tensor:
    return x + np.asarray(value).astype(x.dtype)


increment.dims(lambda x: Dims(x.like()))
increment.vjp(lambda out_grad: out_grad)
