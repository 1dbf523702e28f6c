"""Ops that move elements along their axes: padding, rolling and strided slices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...define.definition import AT_RUN_TIME, op
from ...define.dims import Dim, Dims, Shaped, axis_of
from ...define.kinds import Double, Fed, Ints, Like, Longs, Tensor
from ...errors import require
from ...types import DYNAMIC
from .reshaping import moved


def _widths(paddings: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(paddings[::2], paddings[1::2]))


@op(exact=True)
def pad(x: Tensor, *, paddings: Ints, pad_value: Fed[Double] = 0.0) -> Tensor:
    return np.pad(x, _widths(paddings), constant_values=np.asarray(pad_value).astype(x.dtype)) if x.ndim else x


@pad.dims
def _(x: Shaped, *, paddings: Sequence[int]) -> Dims:
    fits = len(paddings) == 2 * x.ndim and min(paddings, default=0) >= 0
    require(fits, f"{x} needs {2 * x.ndim} paddings that are not negative, not {list(paddings)}")
    grown = zip(x.dims, map(sum, _widths(paddings)))
    return Dims(x.like(dim if not more else DYNAMIC if dim.size == DYNAMIC else dim.size + more for dim, more in grown))


@pad.grad("x", exact=True)
def _(x: Like, out_grad: Tensor, *, paddings: Ints, pad_value: Fed[Double] = 0.0) -> Tensor:
    return out_grad[(*(slice(low, low + size) for low, size in zip(paddings[::2], x.shape)), ...)].copy()


@op(exact=True)
def roll(x: Tensor, *, shifts: Fed[Longs] = (), axis: Longs = ()) -> Tensor:
    """Without axes, the elements roll in their flat order."""
    require(len(shifts) == max(len(axis), 1), f"shifts {list(shifts)} do not fit axes {list(axis)}")
    return np.roll(x, shifts, axis or None) if x.ndim else x


@roll.dims
def _(x: Shaped, *, axis: Sequence[int]) -> Dims:
    rolled = {axis_of(each, x.ndim) for each in axis}
    return moved(x.like(), x, whole=[dim for i, dim in enumerate(x.dims) if i in rolled or not axis])


@roll.grad("x", exact=True)
def _(x: Like, out_grad: Tensor, *, shifts: Fed[Longs] = (), axis: Longs = ()) -> Tensor:
    return roll.kernel(out_grad, shifts=[-shift for shift in shifts], axis=axis)


def _strided(
    ndim: int, axes: Sequence[int], starts: Sequence[int], ends: Sequence[int], strides: Sequence[int]
) -> tuple[Any, ...]:
    key = [slice(None)] * ndim
    for axis, *bounds in zip(axes, starts, ends, strides, strict=True):
        key[axis] = slice(*bounds)
    return (*key, ...)


@op(exact=True)
def strided_slice(x: Tensor, *, axes: Ints, starts: Fed[Longs], ends: Fed[Longs], strides: Fed[Longs]) -> Tensor:
    return x[_strided(x.ndim, axes, starts, ends, strides)].copy()


@strided_slice.dims
def _(
    x: Shaped,
    *,
    axes: Sequence[int],
    starts: Sequence[int] = AT_RUN_TIME,
    ends: Sequence[int] = AT_RUN_TIME,
    strides: Sequence[int],
) -> Dims:
    require(0 not in strides, "a stride cannot be 0")
    dims: list[Dim | int] = list(x.dims)
    key = None if AT_RUN_TIME in (starts, ends) else _strided(x.ndim, axes, starts, ends, strides)
    for axis in (axis_of(each, x.ndim) for each in axes):
        dims[axis] = DYNAMIC if key is None or x.shape[axis] == DYNAMIC else len(range(x.shape[axis])[key[axis]])
    return moved(x.like(dims), x)


@strided_slice.grad("x", exact=True)
def _(x: Like, out_grad: Tensor, *, axes: Ints, starts: Fed[Longs], ends: Fed[Longs], strides: Fed[Longs]) -> Tensor:
    x_grad = np.zeros(x.shape, out_grad.dtype)
    x_grad[_strided(x.ndim, axes, starts, ends, strides)] = out_grad
    return x_grad
