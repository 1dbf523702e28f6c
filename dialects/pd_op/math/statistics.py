"""Order statistics, counts, running products and reductions over segments."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...define.definition import Op, op
from ...define.dims import Dims, Shaped, axes_of, axis_of, same, same_dims, shaped
from ...define.kinds import DType, Fed, Float, Index, IntArray, Ints, Like, Long, Tensor
from ...errors import require
from ...types import DYNAMIC, is_float, product
from ..common.gradients import gradient
from ..tensor.selection import within
from .reduction import reduce_dims, unreduce


def _rows(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """The given axes as one, at the end."""
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[axis] for axis in axes))


def _reduced_shape(x: np.ndarray, axes: Sequence[int], keepdim: bool) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]


def _routed(x: np.ndarray, axes: Sequence[int], indices: np.ndarray, out_grad: np.ndarray, picks: int = 1) -> Tensor:
    """Each row's gradient is shared by the elements that were picked from it."""
    kept, gone = _reduced_shape(x, axes, False), [x.shape[axis] for axis in axes]
    share = (indices.reshape(*kept, picks, 1) == np.arange(math.prod(gone))).mean(-2, dtype=out_grad.dtype)
    rows = np.where(share > 0, share * out_grad.reshape(*kept, 1), 0)
    return np.moveaxis(rows.reshape((*kept, *gone)), range(-len(axes), 0), axes)


def _picked(x: np.ndarray, axis: int, keepdim: bool, choose: Any) -> tuple[Tensor, Tensor]:
    """`choose` gives a position in each sorted row."""
    axes = axes_of([axis], x.ndim)
    rows, shape = _rows(x, axes), _reduced_shape(x, axes, keepdim)
    order = np.argsort(rows, -1, kind="stable")
    indices = np.take_along_axis(order, choose(np.take_along_axis(rows, order, -1)), -1)
    return np.take_along_axis(rows, indices, -1).reshape(shape), indices.reshape(shape)


@op(results="out indices")
def kthvalue(x: Tensor, *, k: Long = 1, axis: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _picked(x, axis, keepdim, lambda rows: within(np.full((*rows.shape[:-1], 1), k - 1), rows.shape[-1]))


def _end_of_longest_run(rows: np.ndarray) -> np.ndarray:
    positions = np.arange(rows.shape[-1])
    starts = np.maximum.accumulate(np.where(rows != np.roll(rows, 1, -1), positions, 0), -1)
    return (positions - starts).argmax(-1, keepdims=True)


@op(results="out indices")
def mode(x: Tensor, *, axis: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _picked(x, axis, keepdim, _end_of_longest_run)


@kthvalue.dims
@mode.dims
def _(x: Shaped, *, axis: int, keepdim: bool) -> Dims:
    out = x.like(reduce_dims(x, [axis], keepdim)[0])
    return Dims(out, out.like(dtype="int64"))


def _picked_grad(x: Like, indices: Index, out_grad: Tensor, *, axis: int) -> Tensor:
    return _routed(x, axes_of([axis], x.ndim), indices, out_grad)


gradient(kthvalue, "x")(_picked_grad)
gradient(mode, "x")(_picked_grad)


def _median(name: str, skips_nan: bool) -> None:
    def result_dtype(dtype: np.dtype, mode: str) -> np.dtype:
        return dtype if is_float(dtype) or mode == "min" else np.dtype("float32")

    def kernel(x: Tensor, *, axis: IntArray = (), keepdim: bool = True, mode: str = "avg") -> tuple[Tensor, Tensor]:
        axes = axes_of(axis, x.ndim)
        rows, shape = _rows(x, axes), _reduced_shape(x, axes, keepdim)
        count = (rows == rows).sum(-1, keepdims=True)
        middle = np.concatenate([np.maximum(count - 1, 0) // 2, count // 2][: 1 + (mode == "avg")], -1)
        if not rows.shape[-1]:
            rows = np.full(count.shape, np.nan, result_dtype(x.dtype, "avg"))
        # NaNs sort last, so the first of them is at `count`.
        middle = middle if skips_nan else np.where(count < rows.shape[-1], count, middle)
        indices = np.take_along_axis(np.argsort(rows, -1, kind="stable"), middle, -1)
        values = np.take_along_axis(rows, indices, -1).astype(result_dtype(x.dtype, mode))
        out = values.mean(-1) if mode == "avg" else values
        return out.reshape(shape), np.where(count > 0, indices, -1).reshape(shape + [2] * (mode == "avg"))

    defined = Op(kernel, name=name, results="out medians")

    @defined.dims
    def _(x: Shaped, *, axis: Sequence[int], keepdim: bool, mode: str) -> Dims:
        require(mode in ("avg", "min"), f"there is no mode {mode!r}")
        out = x.like(reduce_dims(x, axis, keepdim)[0], result_dtype(x.dtype, mode))
        return Dims(out, out.like([*out.dims, *[2] * (mode == "avg")], "int64"))

    @gradient(defined, "x")
    def _(x: Tensor, out: Tensor, medians: Index, out_grad: Tensor, *, axis: Sequence[int], mode: str) -> Tensor:
        axes = axes_of(axis, x.ndim)
        routed = _routed(x, axes, medians, out_grad, 1 + (mode == "avg"))
        if mode != "avg":
            return routed
        # Elements that equal the median share its gradient.
        equal = x == unreduce(out, x, axis)
        count = equal.sum(axes, out_grad.dtype, keepdims=True)
        return np.where(count > 0, np.where(equal, unreduce(out_grad, x, axis) / count, 0), routed)


_median("median", skips_nan=False)
_median("nanmedian", skips_nan=True)


@op(results="out index counts", exact=True)
def unique_consecutive(
    x: Tensor, *, return_inverse: bool = False, return_counts: bool = False, axis: Ints = (), dtype: DType = "int64"
) -> tuple[Tensor, Tensor, Tensor]:
    items = np.moveaxis(x, axis[0], 0) if axis else x.ravel()
    is_new = np.ones(len(items), bool)
    is_new[1:] = (items[1:] != items[:-1]).any(tuple(range(1, items.ndim)))
    return (
        np.moveaxis(items[is_new], 0, axis[0]) if axis else items[is_new],
        (is_new.cumsum() - 1).astype(dtype) if return_inverse else None,
        np.diff(np.flatnonzero(is_new), append=len(items)).astype(dtype) if return_counts else None,
    )


@unique_consecutive.dims
def _(x: Shaped, *, return_inverse: bool, return_counts: bool, axis: Sequence[int], dtype: str) -> Dims:
    along = axis_of(axis[0], x.ndim) if axis else 0
    shape = x.shape if axis else [product(x.shape)]
    return Dims(
        x.like([*shape[:along], DYNAMIC, *shape[along + 1 :]]),
        shaped([shape[along]], dtype) if return_inverse else None,
        shaped([DYNAMIC], dtype) if return_counts else None,
    )


def _count_dtype(weights: Any) -> np.dtype:
    return np.dtype("int64" if weights is None else "float32" if weights.dtype == "float32" else "float64")


@op
def bincount(x: Index, weights: Tensor | None = None, *, minlength: Fed[int] = 0) -> Tensor:
    return np.bincount(x, weights, minlength).astype(_count_dtype(weights))


bincount.dims(lambda weights: Dims(shaped([DYNAMIC], _count_dtype(weights))))


@op
def histogram(
    input: Tensor,
    weight: Tensor | None = None,
    *,
    bins: Long = 100,
    min: float = 0.0,
    max: float = 0.0,
    density: bool = False,
) -> Tensor:
    """Equal limits stand for the range of the data."""
    if min == max and input.size:
        min, max = input.min(), input.max()
    limits = (min - 1, max + 1) if min == max else (min, max)
    counts = np.histogram(input, bins, limits, density, weight)[0]
    return counts.astype("float32" if density or weight is not None else "int64")


@histogram.dims
def _(input: Shaped, weight: Shaped | None, *, bins: int, min: float, max: float, density: bool) -> Dims:
    dims, out = same_dims(input, weight), shaped([bins], "float32" if density or weight else "int64")
    return Dims(out, reduced=dims if min != max and not density else ())


def _scanned(function: Any, tensors: Sequence[np.ndarray], axis: int, reverse: bool) -> np.ndarray:
    """Apply a function that scans along the first axis."""
    step = -1 if reverse else 1
    lines = function(*(np.moveaxis(np.atleast_1d(x), axis, 0)[::step] for x in tensors))
    return np.moveaxis(lines[::step], 0, axis).reshape(tensors[0].shape)


def _delayed(lines: np.ndarray, first: float, steps: int = 1) -> np.ndarray:
    """Shifted by one position: forward, or with -1 steps back. With 0 steps it stays."""
    shifted = np.roll(lines, steps, 0)
    shifted[slice(steps, None) if steps < 0 else slice(steps)] = first
    return shifted


@op
def cumprod(x: Tensor, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _scanned(lambda lines: _delayed(lines.cumprod(0, x.dtype), 1, exclusive), [x], dim, reverse)


cumprod.dims(lambda x, dim: Dims(x.like(), whole=x.dims[axis_of(dim, x.ndim) :][:1]))


@gradient(cumprod, "x")
def _(x: Tensor, out: Tensor, out_grad: Tensor, *, dim: int, exclusive: bool, reverse: bool) -> Tensor:
    def backward(lines: np.ndarray, incoming: np.ndarray) -> np.ndarray:
        # A recurrence, because dividing by x fails at zeros.
        later = _delayed(incoming, 0, -exclusive)
        for i in reversed(range(len(lines) - 1)):
            later[i] += later[i + 1] * lines[i + 1]
        return later * _delayed(lines.cumprod(0), 1)

    return _scanned(backward, [x.conj(), out_grad], dim, reverse)


@op
def logcumsumexp(
    x: Float, *, axis: int = -1, flatten: bool = False, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    x, axis = (x.ravel(), 0) if flatten else (x, axis)
    return _scanned(lambda lines: _delayed(np.logaddexp.accumulate(lines), -np.inf, exclusive), [x], axis, reverse)


@logcumsumexp.dims
def _(x: Shaped, *, axis: int, flatten: bool) -> Dims:
    return Dims(x.like([product(x.shape)])) if flatten else Dims(x.like(), whole=x.dims[axis_of(axis, x.ndim) :][:1])


@gradient(logcumsumexp, "x")
def _(x: Float, out: Float, out_grad: Float, *, reverse: bool, **attributes: Any) -> Tensor:
    def share(weights: np.ndarray) -> np.ndarray:
        logs = np.where((weights > 0) & (out > -np.inf), np.log(weights) - out, -np.inf)
        return np.exp(logcumsumexp.kernel(logs, reverse=not reverse, **attributes).reshape(x.shape) + x)

    return share(out_grad) - share(-out_grad)


def _per_segment(counts: np.ndarray, like: np.ndarray) -> np.ndarray:
    return counts.astype(like.dtype).reshape(len(counts), *[1] * (like.ndim - 1))


@op(results="out summed_ids")
def segment_pool(x: Tensor, segment_ids: Index, *, pooltype: str = "SUM") -> tuple[Tensor, Tensor]:
    counts = np.bincount(segment_ids)
    out = np.zeros((len(counts), *x.shape[1:]), x.dtype)
    if pooltype in ("MAX", "MIN"):
        out[segment_ids] = x
    {"MAX": np.maximum, "MIN": np.minimum}.get(pooltype, np.add).at(out, segment_ids, x)
    if pooltype == "MEAN":
        out = (out / _per_segment(np.maximum(counts, 1), x)).astype(x.dtype)
    return out, counts.astype(x.dtype)[:, None]


@segment_pool.dims
def _(x: Shaped, segment_ids: Shaped, *, pooltype: str) -> Dims:
    require(pooltype in ("SUM", "MEAN", "MAX", "MIN"), f"there is no pooltype {pooltype!r}")
    same(x.dims[0], segment_ids.dims[0])
    return Dims(x.like([DYNAMIC, *x.dims[1:]]), x.like([DYNAMIC, 1]))


@gradient(segment_pool, "x")
def _(
    x: Tensor, segment_ids: Index, out: Tensor, summed_ids: Tensor | None, out_grad: Tensor, *, pooltype: str
) -> Tensor:
    spread = out_grad[segment_ids]
    if pooltype == "MEAN":
        return spread / _per_segment(np.bincount(segment_ids)[segment_ids], x)
    return spread if pooltype == "SUM" else np.where(x == out[segment_ids], spread, 0)


@op(results="accuracy correct total")
def accuracy(x: Like, indices: Index, label: Index) -> tuple[Tensor, Tensor, Tensor]:
    correct = (indices == label.reshape(len(label), 1)).any(1).sum()
    return np.asarray(correct / max(len(label), 1), np.float32), np.asarray(correct, np.int32), np.int32(len(label))


accuracy.dims(lambda: Dims(shaped([], "float32"), shaped([], "int32"), shaped([], "int32")))
