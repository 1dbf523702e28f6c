"""Reductions and scans."""

from collections.abc import Callable, Sequence

import numpy as np

from ...define.definition import Op, composite, op, pd
from ...define.dims import Dim, Dims, Shaped, axes_of, axis_of, replaced, same_dims, shaped
from ...define.kinds import DType, Fed, Float, Like, Longs, Tensor
from ...dist.ops import identity_of
from ...errors import require
from ...types import is_float, product, wide
from ..common.bodies import as_dtype, constant, count_of, narrow, widen, with_axes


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


def spread_back(reduced: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`unreduce` for bodies."""
    return reduced if reduced.ndim in (x.ndim, 0) else with_axes(reduced, axes)


def reduction_dims(x: Shaped, axis: Sequence[int], keepdim: bool, kind: str, dtype: str = "") -> Dims:
    kept, gone = reduce_dims(x, axis, keepdim)
    out = x.like(kept, dtype)
    return Dims(out, reduced=gone, reduction=kind, linear=[[x]] if out.dtype == x.dtype else [], commutes=[kind])


def counting_grad_dims(
    x: Shaped, out: Shaped, out_grad: Shaped, *, axis: Sequence[int], keepdim: bool, reduce_all: bool
) -> Dims:
    """For a gradient that looks along the reduced axes again."""
    kept, gone = reduce_dims(x, () if reduce_all else axis, keepdim)
    same_dims(x.like(kept), out, out_grad)
    return Dims(x.like(), cooperative=gone, linear=[[out_grad]])


def shared_among(chosen: Tensor, incoming: Tensor, axes: Sequence[int]) -> Tensor:
    """Elements that tie for an extreme share its gradient evenly."""
    weights = pd.cast(chosen, dtype=wide(incoming.dtype))
    return narrow(widen(incoming) * weights / pd.sum(weights, axis=axes, keepdim=True), incoming)


def _shared_gradient(
    x: Tensor, out: Tensor, out_grad: Tensor, *, axis: Longs = (), keepdim: bool = False, reduce_all: bool = False
) -> Tensor:
    axes = axes_of(() if reduce_all else axis, x.ndim)
    return shared_among(pd.equal(x, spread_back(out, x, axes)), spread_back(out_grad, x, axes), axes)


def _declare_shared_gradient(forward: Op, function: Callable[..., Tensor]) -> None:
    backward = forward.grad("x")(function)
    backward.body(function)
    backward.dims(counting_grad_dims)


def extreme(name: str, kind: str, reduce: Callable[..., np.ndarray]) -> Op:
    def kernel(x: Tensor, *, axis: Fed[Longs] = (), keepdim: bool = False) -> Tensor:
        return reduce(x, axes_of(axis, x.ndim), keepdims=keepdim, initial=identity_of(kind, x.dtype))

    defined = Op(kernel, name=name)

    @defined.dims
    def _(x: Shaped, *, axis: Sequence[int], keepdim: bool) -> Dims:
        return reduction_dims(x, axis, keepdim, kind)

    def backward(
        x: Tensor,
        out: Tensor,
        out_grad: Tensor,
        *,
        axis: Fed[Longs] = (),
        keepdim: bool = False,
        reduce_all: bool = False,
    ) -> Tensor:
        return _shared_gradient(x, out, out_grad, axis=axis, reduce_all=reduce_all)

    _declare_shared_gradient(defined, backward)
    return defined


extreme("max", "max", np.max)
extreme("min", "min", np.min)


def plain_reduction(name: str, kind: str, reduce: Callable[..., np.ndarray], dtype: str = "") -> Op:
    """A reduction whose axes Paddle stores as an attribute."""

    def kernel(x: Tensor, *, axis: Longs = (), keepdim: bool = False) -> Tensor:
        x = x.astype(dtype or x.dtype, copy=False)
        return reduce(x, axes_of(axis, x.ndim), keepdims=keepdim, initial=identity_of(kind, x.dtype))

    defined = Op(kernel, name=name)
    defined.dims(lambda x, axis, keepdim: reduction_dims(x, axis, keepdim, kind, dtype))
    return defined


plain_reduction("all", "all", np.minimum.reduce, "bool")
plain_reduction("any", "any", np.maximum.reduce, "bool")
for _op in (plain_reduction("amax", "max", np.max), plain_reduction("amin", "min", np.min)):
    _declare_shared_gradient(_op, _shared_gradient)


@op
def prod(x: Tensor, *, axis: Fed[Longs] = (), keepdim: bool = False, reduce_all: bool = False) -> Tensor:
    return x.prod(axes_of(() if reduce_all else axis, x.ndim), x.dtype, keepdims=keepdim)


prod.dims(lambda x, axis, keepdim, reduce_all: reduction_dims(x, () if reduce_all else axis, keepdim, "prod"))


@prod.grad("x")
def prod_grad(
    x: Tensor, out: Tensor, out_grad: Tensor, *, axis: Fed[Longs] = (), keepdim: bool = False, reduce_all: bool = False
) -> Tensor:
    """The product of the other elements. Zeros are counted, since nothing can be divided by them."""
    axes = axes_of(() if reduce_all else axis, x.ndim)
    is_zero = pd.cast(pd.equal(x, constant(0, x)), dtype=x.dtype)
    others = prod(x + is_zero, axis=axes, keepdim=True) / (x + is_zero)
    alone = pd.equal(pd.sum(is_zero, axis=axes, keepdim=True, dtype=x.dtype), is_zero)
    return narrow(spread_back(out_grad, x, axes) * others * pd.cast(alone, dtype=x.dtype), x)


prod_grad.body(prod_grad.kernel)
prod_grad.dims(counting_grad_dims)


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
