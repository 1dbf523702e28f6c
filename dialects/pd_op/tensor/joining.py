"""Ops that join tensors, or cut them apart."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...define.definition import AT_RUN_TIME, op, pd
from ...define.dims import REDUCTIONS, Dim, Dims, Shaped, axis_of, replaced, same, same_dims, same_dtype
from ...define.kinds import Fed, Like, Longs, Tensor
from ...errors import require
from ...types import DYNAMIC
from .reshaping import moved


@op(exact=True)
def concat(x: list[Tensor], *, axis: Fed[int] = 0) -> Tensor:
    return np.concatenate(x, axis)


@concat.dims
def _(x: list[Shaped], *, axis: int) -> Dims:
    require(len({part.ndim for part in x}) == 1 and x[0].ndim, f"cannot join shapes {', '.join(map(str, x))}")
    axis = axis_of(axis, x[0].ndim)
    sizes = [part.shape[axis] for part in x]
    total = DYNAMIC if DYNAMIC in sizes else sum(sizes)
    dims = [total if i == axis else same(*column) for i, column in enumerate(zip(*(part.dims for part in x)))]
    return moved(x[0].like(dims, same_dtype(*x)), *x)


concat.simplify(lambda x: x[0] if len(x) == 1 else None)


def _cut(x: np.ndarray, sizes: Sequence[int], axis: int) -> list[np.ndarray]:
    return np.split(x, np.cumsum(sizes, dtype=int)[:-1], axis)


@concat.grad("x", exact=True)
def _(x: list[Like], out_grad: Tensor, *, axis: Fed[int] = 0) -> list[Tensor]:
    return _cut(out_grad, [part.shape[axis] for part in x], axis)


@op(exact=True)
def stack(x: list[Tensor], *, axis: int = 0) -> Tensor:
    return np.stack(x, axis)


@stack.dims
def _(x: list[Shaped], *, axis: int) -> Dims:
    dims: list[Dim | int] = list(same_dims(*x))
    dims.insert(axis_of(axis, len(dims) + 1), len(x))
    return moved(x[0].like(dims, same_dtype(*x)), *x)


@stack.grad("x", exact=True)
def _(x: list[Like], out_grad: Tensor, *, axis: int = 0) -> list[Tensor]:
    return list(np.moveaxis(out_grad, axis, 0))


def _sections(sections: Sequence[int], size: int) -> list[int]:
    known = sum(section for section in sections if section != -1)
    fits = size == DYNAMIC or (known <= size if -1 in sections else known == size)
    require(fits and list(sections).count(-1) < 2, f"sections {list(sections)} do not add up to {size}")
    return [size - known if section == -1 and size != DYNAMIC else section for section in sections]


def _parts(x: Shaped, sizes: Sequence[int], axis: int) -> Dims:
    return Dims([x.like(replaced(x.dims, axis, size)) for size in sizes])


@op(results="out[]", exact=True)
def split(x: Tensor, *, sections: Fed[Longs], axis: Fed[int] = 0) -> list[Tensor]:
    return _cut(x, _sections(sections, x.shape[axis]), axis)


split.dims(lambda x, sections, axis: _parts(x, _sections(sections, x.shape[axis]), axis))


@op(results="out[]", exact=True)
def split_with_num(x: Tensor, *, num: int, axis: Fed[int] = 0) -> list[Tensor]:
    return np.split(x, num, axis)


@split_with_num.dims
def _(x: Shaped, *, num: int, axis: int) -> Dims:
    size = x.shape[axis]
    require(0 < num < 1 << 20 and (size == DYNAMIC or size % num == 0), f"cannot cut {size} into {num} equal parts")
    return _parts(x, [DYNAMIC if size == DYNAMIC else size // num] * num, axis)


for _op in (split, split_with_num):
    _op.vjp(lambda out_grad, axis: pd.concat(out_grad, axis=axis))


@op(results="out[]", exact=True)
def unbind(input: Tensor, *, axis: int = 0) -> list[Tensor]:
    return list(np.moveaxis(input, axis, 0))


@unbind.dims
def _(input: Shaped, *, axis: int) -> Dims:
    require(0 <= input.shape[axis] < 1 << 20, f"cannot unbind a dimension of size {input.shape[axis]}")
    return Dims([input.like(replaced(input.dims, axis)) for _ in range(input.shape[axis])])


unbind.vjp(lambda out_grad, axis: pd.stack(out_grad, axis=axis))


def _window(ndim: int, axes: Sequence[int], starts: Sequence[int], ends: Sequence[int]) -> tuple[Any, ...]:
    key = [slice(None)] * ndim
    for axis, start, end in zip(axes, starts, ends, strict=True):
        key[axis] = slice(start, end)
    return (*key, ...)


@op(exact=True)
def slice_(
    input: Tensor,
    *,
    axes: Longs,
    starts: Fed[Longs],
    ends: Fed[Longs],
    infer_flags: Longs = (),
    decrease_axis: Longs = (),
) -> Tensor:
    # Paddle spells x[-1] as the range from -1 to 0.
    ends = [_end(axis in decrease_axis, start, end) for axis, start, end in zip(axes, starts, ends)]
    return input[_window(input.ndim, axes, starts, ends)].squeeze(tuple(decrease_axis)).copy()


def _end(is_index: bool, start: int, end: int) -> int:
    return 2**62 if is_index and start == -1 and end == 0 else end


@slice_.dims
def _(
    input: Shaped,
    *,
    axes: Sequence[int],
    starts: Sequence[int] = AT_RUN_TIME,
    ends: Sequence[int] = AT_RUN_TIME,
    decrease_axis: Sequence[int],
) -> Dims:
    dims: list[Dim | int] = list(input.dims)
    for axis in axes:
        dims[axis] = DYNAMIC
    if AT_RUN_TIME not in (starts, ends):
        for axis, start, end in zip(axes, starts, ends, strict=True):
            size, end = input.shape[axis], _end(axis in decrease_axis, start, end)
            dims[axis] = DYNAMIC if size == DYNAMIC else len(range(size)[start:end])
    gone = {axis_of(axis, input.ndim) for axis in decrease_axis}
    require(all(input.like(dims).shape[axis] in (1, DYNAMIC) for axis in gone), "a dropped axis must have size 1")
    out = input.like(dim for i, dim in enumerate(dims) if i not in gone)
    return Dims(out, linear=[[input]], commutes=REDUCTIONS)


@slice_.grad("input", exact=True)
def _(
    input: Like,
    out_grad: Tensor,
    *,
    axes: Longs,
    starts: Fed[Longs],
    ends: Fed[Longs],
    infer_flags: Longs = (),
    decrease_axis: Longs = (),
) -> Tensor:
    ends = [_end(axis in decrease_axis, start, end) for axis, start, end in zip(axes, starts, ends)]
    input_grad = np.zeros(input.shape, out_grad.dtype)
    window = input_grad[_window(input.ndim, axes, starts, ends)]
    window[...] = out_grad.reshape(window.shape)
    return input_grad


@op(exact=True)
def triu(x: Tensor, *, diagonal: int = 0) -> Tensor:
    return np.triu(x, diagonal)


@op(exact=True)
def tril(x: Tensor, *, diagonal: int = 0) -> Tensor:
    return np.tril(x, diagonal)


@triu.dims
@tril.dims
def _(x: Shaped) -> Dims:
    require(x.ndim >= 2, f"{x} is not a matrix")
    return Dims(x.like(), whole=x.dims[-2:], linear=[[x]])


@triu.grad("x", exact=True)
def _(out_grad: Tensor, *, diagonal: int = 0) -> Tensor:
    return np.triu(out_grad, diagonal)


@tril.grad("x", exact=True)
def _(out_grad: Tensor, *, diagonal: int = 0) -> Tensor:
    return np.tril(out_grad, diagonal)
