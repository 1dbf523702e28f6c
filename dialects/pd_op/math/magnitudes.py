"""Norms and `logsumexp`. Their bodies are written in reductions, so a split axis stays split."""

import math
from collections.abc import Sequence

import numpy as np

from ...define.definition import composite, pd
from ...define.dims import Dims, Shaped, axes_of
from ...define.kinds import Fed, Float, Ints, Longs, Tensor
from ..common.bodies import constant, narrow, widen
from .reduction import counting_grad_dims, reduce_dims, shared_among, spread_back


def _together(x: Shaped, axis: Sequence[int], keepdim: bool) -> Dims:
    kept, gone = reduce_dims(x, axis, keepdim)
    return Dims(x.like(kept), cooperative=gone)


def finite(x: Tensor) -> Tensor:
    """Infinities become the largest numbers, so that subtracting one from itself gives no NaN."""
    largest = float(np.finfo(np.float32 if x.dtype.itemsize < 8 else np.float64).max)
    return pd.clip(x, min=-largest, max=largest)


@composite
def logsumexp(x: Float, *, axis: Ints = (), keepdim: bool = False, reduce_all: bool = False) -> Tensor:
    axes = axes_of(() if reduce_all else axis, x.ndim)
    peak = finite(pd.max(widen(x), axis=axes, keepdim=keepdim))
    total = pd.sum(pd.exp(widen(x) - spread_back(peak, x, axes)), axis=axes, keepdim=keepdim)
    return narrow(pd.log(total) + peak, x)


logsumexp.dims(lambda x, axis, keepdim, reduce_all: _together(x, () if reduce_all else axis, keepdim))


@logsumexp.grad("x")
def _(
    x: Float, out: Float, out_grad: Float, *, axis: Ints = (), keepdim: bool = False, reduce_all: bool = False
) -> Tensor:
    axes = axes_of(() if reduce_all else axis, x.ndim)
    return spread_back(out_grad, x, axes) * pd.exp(x - spread_back(out, x, axes))


def _or_one(norm: Tensor) -> Tensor:
    """A divisor for elements that are all zero where their norm is."""
    return norm + pd.cast(pd.equal(norm, constant(0, norm)), dtype=norm.dtype)


@composite
def frobenius_norm(x: Float, *, axis: Fed[Longs] = (), keep_dim: bool = False, reduce_all: bool = False) -> Tensor:
    return narrow(pd.sqrt(pd.sum(pd.square(widen(x)), axis=() if reduce_all else axis, keepdim=keep_dim)), x)


frobenius_norm.dims(lambda x, axis, keep_dim, reduce_all: _together(x, () if reduce_all else axis, keep_dim))


@frobenius_norm.grad("x")
def _(
    x: Float, out: Float, out_grad: Float, *, axis: Fed[Longs] = (), keep_dim: bool = False, reduce_all: bool = False
) -> Tensor:
    axes = axes_of(() if reduce_all else axis, x.ndim)
    return x / spread_back(_or_one(out), x, axes) * spread_back(out_grad, x, axes)


_PLAIN_ORDERS = {0.0: "sum", 1.0: "sum", math.inf: "max", -math.inf: "min"}
"""The norms that are one reduction, with nothing after it."""


@composite
def p_norm(
    x: Float,
    *,
    porder: float = 2.0,
    axis: int = -1,
    epsilon: float = 1e-12,
    keepdim: bool = False,
    asvector: bool = False,
) -> Tensor:
    axes, sizes = () if asvector else [axis], pd.abs(widen(x))
    if porder in _PLAIN_ORDERS:
        terms = sizes if porder else pd.cast(pd.not_equal(sizes, constant(0, sizes)), dtype=sizes.dtype)
        return narrow(getattr(pd, _PLAIN_ORDERS[porder])(terms, axis=axes, keepdim=keepdim), x)
    return narrow(pd.pow(pd.sum(pd.pow(sizes, y=porder), axis=axes, keepdim=keepdim), y=1 / porder), x)


@p_norm.dims
def _(x: Shaped, *, porder: float, axis: int, keepdim: bool, asvector: bool) -> Dims:
    axes = () if asvector else [axis]
    if porder not in _PLAIN_ORDERS:
        return _together(x, axes, keepdim)
    kept, gone = reduce_dims(x, axes, keepdim)
    return Dims(x.like(kept), reduced=gone, reduction=_PLAIN_ORDERS[porder])


@p_norm.grad("x")
def p_norm_grad(
    x: Float,
    out: Float,
    out_grad: Float,
    *,
    porder: float = 2.0,
    axis: int = -1,
    epsilon: float = 1e-12,
    keepdim: bool = False,
    asvector: bool = False,
) -> Tensor:
    axes = axes_of(() if asvector else [axis], x.ndim)
    norm, incoming = spread_back(out, x, axes), spread_back(out_grad, x, axes)
    if not porder:
        return pd.full_like(x, value=0)
    if math.isinf(porder):
        return pd.sign(x) * shared_among(pd.equal(pd.abs(x), norm), incoming, axes)
    return pd.sign(x) * pd.pow(_or_one(pd.abs(x) / _or_one(norm)), y=porder - 1) * incoming


@p_norm_grad.dims
def _(x: Shaped, out: Shaped, out_grad: Shaped, *, axis: int, keepdim: bool, asvector: bool) -> Dims:
    return counting_grad_dims(x, out, out_grad, axis=[axis], keepdim=keepdim, reduce_all=asvector)


@composite(results="out norm")
def norm(x: Float, *, axis: int, epsilon: float = 1e-10, is_test: bool = False) -> tuple[Tensor, Tensor | None]:
    length = pd.sqrt(pd.sum(pd.square(widen(x)), axis=[axis], keepdim=True) + epsilon)
    return narrow(widen(x) / length, x), None if is_test else narrow(length, x)


@norm.grad("x")
def _(x: Float, norm: Float, out_grad: Float, *, axis: int, epsilon: float = 1e-10, is_test: bool = False) -> Tensor:
    unit = x / norm
    return (out_grad - unit * pd.sum(unit * out_grad, axis=[axis], keepdim=True)) / norm
