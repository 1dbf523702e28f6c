"""Ops that write elements by index. Where an index repeats, the last write wins."""

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped, axis_of, broadcast, same_dims, same_dtype
from ...define.kinds import Index, Like, Tensor
from ...dist.ops import identity_of
from ...errors import require
from ...types import DYNAMIC
from ..common.families import sum_to
from .gathering import added_at, align, aligned_key, coordinates, index_dims, index_line, picked_dims


def _rows(index: np.ndarray) -> tuple[slice, ...]:
    """Updates beyond the last index are ignored."""
    return (slice(len(index)),) if index.ndim else ()


@op
def scatter(x: Tensor, index: Index, updates: Tensor, *, overwrite: bool = True) -> Tensor:
    """Without `overwrite`, a row becomes the sum of its updates."""
    out, line, rows = x.copy(), index_line(index), updates[_rows(index)]
    out[line] = rows if overwrite else 0
    if not overwrite:
        np.add.at(out, line, rows)
    return out


@scatter.dims
def _(x: Shaped, index: Shaped, updates: Shaped) -> Dims:
    lead = len(index_dims(index))
    require(x.ndim and updates.ndim == x.ndim - 1 + lead, f"updates of shape {updates} do not fit {x}")
    require(not lead or not 0 <= updates.shape[0] < index.shape[0], f"{index} indices need as many updates")
    same_dims(x.like(x.dims[1:]), updates.like(updates.dims[lead:]))
    return Dims(x.like(dtype=same_dtype(x, updates)), whole=x.dims[:1], linear=[[x, updates]])


@scatter.grad("x updates")
def _(index: Index, updates: Like, out_grad: Tensor, *, overwrite: bool = True) -> tuple[Tensor, Tensor]:
    """As in Paddle, an update that a later one overwrites gets the gradient too."""
    x_grad, updates_grad = out_grad.copy(), np.zeros(updates.shape, out_grad.dtype)
    x_grad[index_line(index)] = 0
    updates_grad[_rows(index)] = out_grad[index_line(index)]
    return x_grad, updates_grad


@op
def scatter_nd_add(x: Tensor, index: Index, updates: Tensor) -> Tensor:
    out = x.copy()
    np.add.at(out[None], coordinates(index), updates)
    return out


@scatter_nd_add.dims
def _(x: Shaped, index: Shaped, updates: Shaped) -> Dims:
    same_dims(x.like(picked_dims(x, index)), updates)
    return Dims(x.like(dtype=same_dtype(x, updates)), whole=x.dims[: index.shape[-1]], linear=[[x, updates]])


@scatter_nd_add.grad("x updates")
def _(index: Index, updates: Like, out_grad: Tensor) -> tuple[Tensor, Tensor]:
    return out_grad, out_grad[None][coordinates(index)]


@op
def index_put(x: Tensor, indices: list[Tensor], value: Tensor, *, accumulate: bool = False) -> Tensor:
    out = x.copy()
    if accumulate:
        np.add.at(out, tuple(indices), value)
    else:
        out[tuple(indices)] = value
    return out


@index_put.dims
def _(x: Shaped, indices: list[Shaped], value: Shaped) -> Dims:
    require(all(index.dtype.kind in "biu" for index in indices), "indices must be integers or booleans")
    used = sum(index.ndim if index.dtype.kind == "b" else 1 for index in indices)
    require(used <= x.ndim, f"there are {used} indices for {x}")
    rest = x.dims[used:]
    for own, given in zip(reversed(rest), reversed(value.dims)):
        require(own.size != 1 or given.size in (1, DYNAMIC), f"a value of shape {value} does not fit {x}")
        broadcast([own], [given])
    return Dims(x.like(dtype=same_dtype(x, value)), whole=x.dims[:used], linear=[[x, value]])


@index_put.grad("x value")
def _(
    x: Like, indices: list[Tensor], value: Like, out_grad: Tensor, *, accumulate: bool = False
) -> tuple[Tensor, Tensor]:
    x_grad, picked = out_grad.copy(), np.asarray(out_grad[tuple(indices)])
    if not accumulate:
        x_grad[tuple(indices)] = 0
    return x_grad, sum_to(picked[(None,) * (value.ndim - picked.ndim)], value)


_COMBINED = {
    "add": (np.add, "sum"),
    "mean": (np.add, "sum"),
    "mul": (np.multiply, "prod"),
    "multiply": (np.multiply, "prod"),
    "amax": (np.maximum, "max"),
    "amin": (np.minimum, "min"),
}


def _covered(indices: np.ndarray) -> tuple[slice, ...]:
    return tuple(map(slice, indices.shape))


@op
def put_along_axis(
    arr: Tensor, indices: Index, values: Tensor, *, axis: int, reduce: str = "assign", include_self: bool = True
) -> Tensor:
    out, key, values = arr.copy(), aligned_key(indices, axis), values[_covered(indices)]
    if reduce == "assign":
        out[key] = values
        return out
    combine, kind = _COMBINED[reduce]
    if not include_self:
        out[key] = identity_of(kind, arr.dtype)
    combine.at(out, key, values)
    if reduce != "mean":
        return out
    counts = np.maximum(added_at(arr.shape, key, np.ones(indices.shape, np.int64)) + include_self, 1)
    return (out // counts if arr.dtype.kind in "iu" else out / counts).astype(arr.dtype)


@put_along_axis.dims
def _(arr: Shaped, indices: Shaped, values: Shaped, *, axis: int, reduce: str) -> Dims:
    require(reduce == "assign" or reduce in _COMBINED, f"reduce is {reduce!r}, not assign, {', '.join(_COMBINED)}")
    axis = axis_of(axis, arr.ndim)
    align(indices, arr, axis)
    align(indices, values)
    out, linear = arr.like(dtype=same_dtype(arr, values)), [[arr, values]] if reduce in ("assign", "add") else []
    return Dims(out, whole=[arr.dims[axis]], linear=linear)


@put_along_axis.grad("arr values")
def _(
    arr: Tensor,
    indices: Index,
    values: Tensor,
    out: Tensor,
    out_grad: Tensor,
    *,
    axis: int,
    reduce: str = "assign",
    include_self: bool = True,
) -> tuple[Tensor, Tensor]:
    key, given = aligned_key(indices, axis), values[_covered(indices)]
    counts = added_at(arr.shape, key, np.ones(indices.shape, np.int64))
    takes_part = (counts == 0) | (include_self and reduce != "assign")
    if reduce == "assign":
        order, last = np.arange(indices.size).reshape(indices.shape), np.zeros(arr.shape, np.int64)
        last[key] = order
        own, theirs = 1, last[key] == order
    elif reduce in ("add", "mean"):
        own = 1 / (counts + takes_part) if reduce == "mean" else np.ones(arr.shape)
        theirs = own[key]
    elif reduce in ("amax", "amin"):
        wins, won = takes_part & (arr == out), given == out[key]
        ties = np.maximum(added_at(arr.shape, key, won.astype(np.int64)) + wins, 1)
        own, theirs = wins / ties, won / ties[key]
    else:
        own, theirs = _other_factors(np.where(takes_part, arr, 1), key, given)
    values_grad = np.zeros(values.shape, out_grad.dtype)
    values_grad[_covered(indices)] = out_grad[key] * theirs
    return np.where(takes_part, out_grad * own, 0).astype(out_grad.dtype), values_grad


def _other_factors(first: np.ndarray, key: tuple[np.ndarray, ...], more: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each factor of each product, the product of the others."""
    zeros = added_at(first.shape, key, (more == 0).astype(np.int64)) + (first == 0)
    total = first + (first == 0)
    np.multiply.at(total, key, more + (more == 0))

    def without(x: np.ndarray, total: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        return np.where(zeros == (x == 0), total / (x + (x == 0)), 0)

    return without(first, total, zeros), without(more, total[key], zeros[key])
