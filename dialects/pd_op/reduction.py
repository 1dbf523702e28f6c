"""Reductions and scans."""

from collections.abc import Callable, Sequence

import numpy as np

from ..definition import Op, composite, op, pd
from ..dims import Dim, Dims, Shaped, axes_of, axis_of, replaced, shaped
from ..dist.ops import identity_of
from ..errors import require
from ..kinds import DType, Fed, Float, Like, Longs, Tensor
from ..types import is_float, product, wide
from ._bodies import as_dtype, count_of, narrow, widen


def reduce_dims(x: Shaped, axis: Sequence[int], keepdim: bool) -> tuple[list[Dim | int], list[Dim]]:
    """The result's dims, and those that are reduced."""
    axes = axes_of(axis, x.ndim)
    kept = [1 if i in axes else dim for i, dim in enumerate(x.dims) if keepdim or i not in axes]
    return kept, [x.dims[i] for i in axes]


def unreduce(reduced: np.ndarray, x: np.ndarray, axis: Sequence[int]) -> np.ndarray:
    """Shape a reduction's result so that it broadcasts against its operand."""
    axes = axes_of(axis, x.ndim)
    return reduced.reshape([1 if i in axes else size for i, size in enumerate(x.shape)])


def _sum_dtype(given: np.dtype, asked: str) -> np.dtype:
    return np.dtype(asked or (given if is_float(given) else "int64"))


@op
def sum_(x: Tensor, *, axis: Fed[Longs] = (), dtype: DType = "", keepdim: bool = False) -> Tensor:
    result = _sum_dtype(x.dtype, dtype)
    # NumPy adds along an outer axis in sequence, which in float32 loses digits that a check needs.
    exact = np.float64 if is_float(result) and result.kind != "c" else result
    return x.sum(axes_of(axis, x.ndim), exact, keepdims=keepdim).astype(result)


@sum_.dims
def _(x: Shaped, *, axis: Sequence[int], dtype: str, keepdim: bool) -> Dims:
    kept, gone = reduce_dims(x, axis, keepdim)
    out = x.like(kept, _sum_dtype(x.dtype, dtype))
    kind = "any" if out.dtype.kind == "b" else "sum"
    return Dims(out, reduced=gone, reduction=kind, linear=[[x]] if out.dtype == x.dtype else [], commutes=[kind])


@sum_.grad("x")
def _(x: Like, out_grad: Tensor, *, axis: Fed[Longs] = (), keepdim: bool = False, reduce_all: bool = False) -> Tensor:
    return np.broadcast_to(unreduce(out_grad, x, () if reduce_all else axis), x.shape).astype(x.dtype)


@composite
def mean(x: Tensor, *, axis: Fed[Longs] = (), keepdim: bool = False) -> Tensor:
    total = pd.sum(widen(x), axis=axis, keepdim=keepdim)
    return narrow(total / count_of(x, axes_of(axis, x.ndim), total.dtype), x)


@mean.dims
def _(x: Shaped, *, axis: Sequence[int], keepdim: bool) -> Dims:
    kept, gone = reduce_dims(x, axis, keepdim)
    if not is_float(x.dtype):
        return Dims(x.like(kept), cooperative=gone)
    return Dims(x.like(kept), reduced=gone, aware=gone, linear=[[x]])


@mean.grad("x")
def _(x: Like, out_grad: Float, *, axis: Fed[Longs] = (), keepdim: bool = False, reduce_all: bool = False) -> Tensor:
    axis = () if reduce_all else axis
    share = widen(out_grad) / count_of(x, axes_of(axis, x.ndim), wide(out_grad.dtype))
    return pd.sum_grad(x, as_dtype(share, x.dtype), axis=axis, keepdim=keepdim)


@composite
def mean_all(x: Float) -> Tensor:
    return pd.mean(x)


mean_all.dims(lambda x: Dims(x.like([]), reduced=x.dims, aware=x.dims, linear=[[x]]))


@mean_all.grad("x")
def _(x: Like, out_grad: Float) -> Tensor:
    return pd.mean_grad(x, out_grad)


def extreme(name: str, kind: str, reduce: Callable[..., np.ndarray]) -> Op:
    def kernel(x: Tensor, *, axis: Fed[Longs] = (), keepdim: bool = False) -> Tensor:
        return reduce(x, axes_of(axis, x.ndim), keepdims=keepdim, initial=identity_of(kind, x.dtype))

    defined = Op(kernel, name=name)

    @defined.dims
    def _(x: Shaped, *, axis: Sequence[int], keepdim: bool) -> Dims:
        kept, gone = reduce_dims(x, axis, keepdim)
        return Dims(x.like(kept), reduced=gone, reduction=kind, linear=[[x]], commutes=[kind])

    @defined.grad("x")
    def _(
        x: Tensor,
        out: Tensor,
        out_grad: Tensor,
        *,
        axis: Fed[Longs] = (),
        keepdim: bool = False,
        reduce_all: bool = False,
    ) -> Tensor:
        axis = () if reduce_all else axis
        return np.where(x == unreduce(out, x, axis), unreduce(out_grad, x, axis), 0)

    return defined


extreme("max", "max", np.max)
extreme("min", "min", np.min)


@op
def squared_l2_norm(x: Float) -> Tensor:
    return np.square(x).sum(dtype=np.float64).astype(x.dtype).reshape(1)


squared_l2_norm.dims(lambda x: Dims(x.like([1]), reduced=x.dims))


@squared_l2_norm.grad("x")
def _(x: Float, out_grad: Float) -> Tensor:
    return 2 * x * out_grad.reshape(())


@op
def cumsum(
    x: Tensor, *, axis: Fed[int] = -1, flatten: bool = False, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    line = np.moveaxis(x.reshape(-1) if flatten or not x.ndim else x, 0 if flatten else axis, 0)
    line = line[::-1] if reverse else line
    totals = np.cumsum(line, 0, x.dtype)
    if exclusive:
        totals = np.concatenate([np.zeros_like(totals[:1]), totals[:-1]])
    totals = np.moveaxis(totals[::-1] if reverse else totals, 0, 0 if flatten else axis)
    return totals if flatten else totals.reshape(x.shape)


@cumsum.dims
def _(x: Shaped, *, axis: int, flatten: bool) -> Dims:
    if flatten:
        return Dims(x.like([product(x.shape)]), linear=[[x]])
    axis = axis_of(axis, x.ndim)
    return Dims(x.like(), whole=x.dims[axis : axis + 1], linear=[[x]])


@cumsum.grad("x")
def _(
    x: Like,
    out_grad: Tensor,
    *,
    axis: Fed[int] = -1,
    flatten: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
) -> Tensor:
    return cumsum.kernel(out_grad, axis=axis, flatten=flatten, exclusive=exclusive, reverse=not reverse).reshape(
        x.shape
    )


def sort_order(x: np.ndarray, axis: int, descending: bool) -> np.ndarray:
    """Equal elements keep their order, either way."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


@op(results="out indices")
def topk(
    x: Tensor, *, k: Fed[int] = 1, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, np.int64(0)
    indices = sort_order(x, axis, largest).take(np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


@topk.dims
def _(x: Shaped, *, k: int, axis: int) -> Dims:
    if not x.ndim:
        return Dims(x.like(), shaped([], "int64"))
    require(k >= 0 and not 0 <= x.shape[axis] < k, f"cannot take {k} of {x.shape[axis]} elements")
    out = x.like(replaced(x.dims, axis, k))
    return Dims(out, out.like(dtype="int64"))


@topk.grad("x")
def _(
    x: Like,
    indices: Tensor,
    out_grad: Tensor,
    *,
    k: Fed[int] = 1,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> Tensor:
    if not x.ndim:
        return out_grad
    x_grad = np.zeros(x.shape, out_grad.dtype)
    np.put_along_axis(x_grad, indices, out_grad, axis)
    return x_grad
