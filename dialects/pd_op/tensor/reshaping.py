"""Ops that give the same elements another shape or order."""

import math
from collections.abc import Sequence

import numpy as np

from ...define.definition import op, pd
from ...define.dims import REDUCTIONS, Dim, Dims, Shaped, axis_of, broadcast, regroup, same, shaped
from ...define.kinds import Fed, Ints, Like, Longs, Own, Tensor
from ...errors import require
from ...ir.builder import Symbol, producer
from ...types import DYNAMIC, product
from ..common.families import sum_to


def moved(out: Shaped, *sources: Shaped, whole: Sequence[Dim] = ()) -> Dims:
    """The relation of an op that only moves elements, so that any partial value may stay partial."""
    return Dims(out, whole=whole, linear=[sources], commutes=REDUCTIONS)


def _target(given: Sequence[int], shape: Sequence[int], allow_zero: bool) -> list[int]:
    copied = [given[i] if size == 0 and i < len(given) else size for i, size in enumerate(shape)]
    return list(shape) if allow_zero or (0 in given and 0 not in copied and -1 not in shape) else copied


@op(exact=True)
def reshape(x: Tensor, *, shape: Fed[Longs], allow_zero: Own[bool] = False) -> Tensor:
    """0 copies the operand's size, unless `allow_zero` is set or only an empty result fits."""
    sizes = _target(x.shape, shape, allow_zero)
    if -1 in sizes and 0 in sizes:
        # A copied 0 cancels, as it does for every other batch size.
        copied = [i for i, size in enumerate(shape) if size == 0]
        rest = math.prod(size for i, size in enumerate(x.shape) if i not in copied)
        sizes[sizes.index(-1)] = rest // math.prod(size for size in shape if size > 0)
    return x.reshape(sizes)


@reshape.dims
def _(x: Shaped, *, shape: Sequence[int], allow_zero: bool) -> Dims:
    misfit = f"cannot reshape {x} to {list(shape)}"
    require(list(shape).count(-1) < 2 and min(shape, default=0) >= -1, misfit)
    sizes = _target(x.shape, shape, allow_zero)
    copied = {i for i, size in enumerate(shape) if size == 0 and i < x.ndim and sizes[i] == x.shape[i]}
    total = product(size for i, size in enumerate(x.shape) if i not in copied)
    known = math.prod(size for i, size in enumerate(shape) if i not in copied and size != -1)
    if total != DYNAMIC:
        require(known and total % known == 0 if -1 in shape else total == known or 0 in x.shape and 0 in sizes, misfit)
        sizes = [total // known if asked == -1 else size for asked, size in zip(shape, sizes)]
    out = x.like(sizes)
    # Dimensions copied in front stay themselves, even if several are dynamic.
    lead = next(i for i in range(len(shape) + 1) if i not in copied)
    for source, target in zip(x.dims[:lead], out.dims):
        source.join(target)
    left, right = x.dims[lead:], out.dims[lead:]
    if sum(dim.size == DYNAMIC for dim in left) == sum(dim.size == DYNAMIC for dim in right):
        regroup(left, right)
    return moved(out, x)


@reshape.simplify
def _(x: Symbol, out: Symbol) -> Symbol | None:
    if x.shape == out.shape and x.shape.count(DYNAMIC) < 2:
        return x
    inner = producer(x, reshape)
    return pd.reshape(inner["x"], shape=out.shape) if inner and min(out.shape, default=1) > 0 else None


@op(exact=True)
def flatten(x: Tensor, *, start_axis: int = 1, stop_axis: int = 1) -> Tensor:
    start, stop = axis_of(start_axis, x.ndim), axis_of(stop_axis, x.ndim) + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


@flatten.dims
def _(x: Shaped, *, start_axis: int, stop_axis: int) -> Dims:
    start, stop = axis_of(start_axis, x.ndim), axis_of(stop_axis, x.ndim) + 1
    require(start < stop, "start_axis is after stop_axis")
    merged = Dim(product(x.shape[start:stop]))
    regroup(x.dims[start:stop], [merged])
    return moved(x.like([*x.dims[:start], merged, *x.dims[stop:]]), x)


def _unsqueezed(items: Sequence[Dim | int], axis: Sequence[int]) -> list[Dim | int]:
    result = list(items)
    for position in axis:
        result.insert(axis_of(position, len(result) + 1), 1)
    return result


@op(exact=True)
def unsqueeze(x: Tensor, *, axis: Fed[Longs]) -> Tensor:
    return x.reshape(_unsqueezed(x.shape, axis))


unsqueeze.dims(lambda x, axis: moved(x.like(_unsqueezed(x.dims, axis)), x))


def squeezed_axes(shape: Sequence[int], axis: Sequence[int]) -> list[int]:
    """An axis that is named and dynamic is taken to have size 1."""
    if not axis or not shape:
        return [i for i, size in enumerate(shape) if size == 1]
    return sorted({i for i in (axis_of(a, len(shape)) for a in axis) if shape[i] in (1, DYNAMIC)})


@op(exact=True)
def squeeze(x: Tensor, *, axis: Fed[Longs] = ()) -> Tensor:
    return x.squeeze(tuple(squeezed_axes(x.shape, axis)))


@squeeze.dims
def _(x: Shaped, *, axis: Sequence[int]) -> Dims:
    gone = squeezed_axes(x.shape, axis)
    kept = [dim for i, dim in enumerate(x.dims) if i not in gone]
    # A rank's shard may have size 1 where the whole has not.
    named = [dim for i, dim in enumerate(x.dims) if not axis or i in axis or i - x.ndim in axis]
    return Dims(x.like(kept), aware=named, whole=[x.dims[i] for i in gone], linear=[[x]], commutes=REDUCTIONS)


def _restore(x: Like, out_grad: Tensor) -> Tensor:
    return out_grad.reshape(x.shape)


def _restore_axes(x: Like, out_grad: Tensor, *, axis: Fed[Longs] = ()) -> Tensor:
    return out_grad.reshape(x.shape)


def _restored(x: Shaped, out_grad: Shaped) -> Dims:
    sizes = {product(x.shape), product(out_grad.shape)} - {DYNAMIC}
    require(len(sizes) < 2, f"a gradient of shape {out_grad} does not fit {x}")
    left, right = ([dim for dim in tensor.dims if dim.size != 1] for tensor in (x, out_grad))
    # Several dynamic sizes cannot be told apart, so they stay whole.
    if all(sum(dim.size == DYNAMIC for dim in side) < 2 for side in (left, right)):
        if sum(dim.size == DYNAMIC for dim in left) == sum(dim.size == DYNAMIC for dim in right):
            regroup(left, right)
    related = {dim.factor for dim in right}
    return moved(x.like(dtype=out_grad.dtype), out_grad, whole=[dim for dim in x.dims if dim.factor not in related])


for _op, _kernel in ((reshape, _restore), (flatten, _restore), (unsqueeze, _restore_axes), (squeeze, _restore_axes)):
    _backward = _op.grad("x", exact=True)(_kernel)
    _backward.dims(_restored)
    _backward.vjp(lambda out_grad, x_grad_grad: (None, pd.reshape_grad(out_grad, x_grad_grad)))


def _permutation(perm: Sequence[int], ndim: int) -> list[int]:
    order = [axis_of(axis, ndim) for axis in perm]
    require(sorted(order) == list(range(ndim)), f"{list(perm)} is not a permutation of {ndim} dimensions")
    return order


@op(exact=True)
def transpose(x: Tensor, *, perm: Ints) -> Tensor:
    return x.transpose(perm)


transpose.dims(lambda x, perm: moved(x.like(x.dims[i] for i in _permutation(perm, x.ndim)), x))


@transpose.simplify
def _(x: Symbol, *, perm: Sequence[int]) -> Symbol | None:
    if _permutation(perm, x.ndim) == list(range(x.ndim)):
        return x
    inner = producer(x, transpose)
    return inner and pd.transpose(inner["x"], perm=[inner["perm"][i] for i in perm])  # pyright: ignore[reportReturnType]


@transpose.grad("x", exact=True)
def transpose_grad(out_grad: Tensor, *, perm: Ints) -> Tensor:
    return out_grad.transpose(np.argsort(_permutation(perm, out_grad.ndim)))


transpose_grad.vjp(lambda x_grad_grad, perm: transpose(x_grad_grad, perm=perm))


@transpose_grad.dims
def _(out_grad: Shaped, *, perm: Sequence[int]) -> Dims:
    order = _permutation(perm, out_grad.ndim)
    return moved(out_grad.like(out_grad.dims[order.index(i)] for i in range(len(order))), out_grad)


@op(exact=True)
def tile(x: Tensor, *, repeat_times: Fed[Longs]) -> Tensor:
    return np.tile(x, repeat_times)


@tile.dims
def _(x: Shaped, *, repeat_times: Sequence[int]) -> Dims:
    require(min(repeat_times, default=0) >= 0, f"cannot repeat {list(repeat_times)} times")
    ndim = max(x.ndim, len(repeat_times))
    dims = [Dim(1) for _ in range(ndim - x.ndim)] + list(x.dims)
    repeats = [1] * (ndim - len(repeat_times)) + list(repeat_times)
    return moved(x.like(dim if n == 1 else product([dim.size, n]) for dim, n in zip(dims, repeats)), x)


@tile.grad("x")
def _(x: Like, out_grad: Tensor, *, repeat_times: Fed[Longs]) -> Tensor:
    sizes = [1] * (out_grad.ndim - x.ndim) + list(x.shape)
    repeats = [1] * (out_grad.ndim - len(repeat_times)) + list(repeat_times)
    copies = out_grad.reshape([n for pair in zip(repeats, sizes) for n in pair])
    return copies.sum(tuple(range(0, copies.ndim, 2))).reshape(x.shape)


@op(exact=True)
def expand(x: Tensor, *, shape: Fed[Longs]) -> Tensor:
    return np.broadcast_to(x, [x.shape[i - len(shape)] if size == -1 else size for i, size in enumerate(shape)]).copy()


@expand.dims
def _(x: Shaped, *, shape: Sequence[int]) -> Dims:
    extra = len(shape) - x.ndim
    require(extra >= 0 and min(shape[:extra], default=0) >= 0, f"cannot expand {x} to {list(shape)}")
    dims = [Dim(size) for size in shape[:extra]]
    for dim, size in zip(x.dims, shape[extra:]):
        stretches = size != -1 and dim.size in (1, DYNAMIC) and size != dim.size
        dims.append(dim if size == -1 else Dim(size) if stretches else same(dim, Dim(size)))
        if stretches and dim.size == DYNAMIC:
            dims[-1].mark("whole")
    return Dims(shaped(dims, x.dtype), aware=dims, linear=[[x]], commutes=REDUCTIONS)


@expand.grad("x")
def _(x: Like, out_grad: Tensor, *, shape: Fed[Longs]) -> Tensor:
    return sum_to(out_grad, x)


@op(exact=True)
def expand_as(x: Tensor, y: Like | None = None, *, target_shape: Longs = ()) -> Tensor:
    return expand.kernel(x, shape=target_shape if y is None else y.shape)


def _stretched(x: Shaped, wide: Shaped) -> list[Dim]:
    dims = broadcast(x.dims, wide.dims)
    fits = len(dims) == wide.ndim and all(size != 1 or dim.size in (1, DYNAMIC) for dim, size in zip(dims, wide.shape))
    require(fits, f"cannot expand {x} to {wide}")
    return [own if own.size == 1 else dim for dim, own in zip(dims, wide.dims)]


@expand_as.dims
def _(x: Shaped, y: Shaped | None, *, target_shape: Sequence[int]) -> Dims:
    if y is None:
        return expand.dims_function(x, shape=target_shape)  # pyright: ignore[reportOptionalCall]
    dims = _stretched(x, y)
    return Dims(x.like(dims), aware=dims, linear=[[x]], commutes=REDUCTIONS)


@expand_as.grad("x")
def expand_as_grad(x: Like, out_grad: Tensor, *, target_shape: Longs = ()) -> Tensor:
    return sum_to(out_grad, x)


expand_as_grad.vjp(lambda out_grad, x_grad_grad: (None, expand_as(x_grad_grad, out_grad, target_shape=out_grad.shape)))


@expand_as_grad.dims
def _(x: Shaped, out_grad: Shaped) -> Dims:
    dims = _stretched(x, out_grad)
    return Dims(x.like(), reduced=dims, aware=dims, linear=[[out_grad]])
