"""Products and distances of vectors and matrices, beyond `matmul`."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from ...define.definition import composite, op, pd
from ...define.dims import Dim, Dims, Shaped, axis_of, broadcast, same, same_dims, same_dtype
from ...define.kinds import Float, Tensor
from ...errors import require
from ...types import product
from ..common.bodies import narrow, widen
from ..common.families import sum_to
from ..common.gradients import gradient
from .matmul import matmul_dims


def _added_product(name: str, ndim: int) -> None:
    def body(input: Tensor, x: Tensor, y: Tensor, *, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
        require(x.ndim == y.ndim == ndim >= input.ndim, f"the factors must have {ndim} dimensions")
        return pd.add(pd.scale(pd.matmul(x, y), scale=alpha), pd.scale(input, scale=beta))

    @gradient(composite(body, name=name), "input x y")
    def _(input: Tensor, x: Tensor, y: Tensor, out_grad: Tensor, *, beta: float, alpha: float) -> tuple[Any, ...]:
        for_input = pd.add_grad(input, out_grad, pd.scale(out_grad, scale=beta))[0]
        return for_input, *pd.matmul_grad(x, y, pd.scale(out_grad, scale=alpha))


_added_product("addmm", 2)
_added_product("baddbmm", 3)


@op
def dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, x.dtype)


@dot.dims
def _(x: Shaped, y: Shaped) -> Dims:
    *batch, inner = same_dims(x, y)
    return Dims(x.like(batch, same_dtype(x, y)), reduced=[inner], linear=[[x], [y]])


@dot.grad("x y")
def _(x: Tensor, y: Tensor, out_grad: Tensor) -> tuple[Tensor, Tensor]:
    return out_grad[..., None] * y.conj(), out_grad[..., None] * x.conj()


@op
def mv(x: Tensor, vec: Tensor) -> Tensor:
    return x @ vec


mv.dims(lambda x, vec: matmul_dims(x, vec))


@mv.grad("x vec")
def _(x: Tensor, vec: Tensor, out_grad: Tensor) -> tuple[Tensor, Tensor]:
    return np.outer(out_grad, vec), out_grad @ x


@op
def multi_dot(x: list[Tensor]) -> Tensor:
    return functools.reduce(np.matmul, x)


@multi_dot.dims
def _(x: list[Shaped]) -> Dims:
    require(len(x) > 1 and all(m.ndim == 2 for m in x[1:-1]), "it needs two or more factors, with matrices inside")
    inner = [same(left.dims[-1], right.dims[0]) for left, right in itertools.pairwise(x)]
    out = x[0].like([*x[0].dims[:-1], *x[-1].dims[1:]], same_dtype(*x))
    return Dims(out, reduced=inner, linear=[[factor] for factor in x])


@multi_dot.grad("x")
def _(x: list[Tensor], out_grad: Tensor) -> list[Tensor]:
    chain = [np.atleast_2d(x[0]), *x[1:-1], x[-1][:, None] if x[-1].ndim == 1 else x[-1]]
    incoming, flipped = out_grad.reshape(len(chain[0]), chain[-1].shape[1]), [matrix.T for matrix in chain]
    terms = ([*flipped[:i][::-1], incoming, *flipped[i + 1 :][::-1]] for i in range(len(x)))
    return [functools.reduce(np.matmul, factors).reshape(like.shape) for factors, like in zip(terms, x)]


def _interleaved(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both shaped to broadcast to [x0, y0, x1, y1, ...]."""
    ndim = max(x.ndim, y.ndim)
    left, right = ((1,) * (ndim - each.ndim) + each.shape for each in (x, y))
    return x.reshape([n for size in left for n in (size, 1)]), y.reshape([n for size in right for n in (1, size)])


@op
def kron(x: Tensor, y: Tensor) -> Tensor:
    blocks = np.multiply(*_interleaved(x, y))
    return blocks.reshape([a * b for a, b in zip(blocks.shape[::2], blocks.shape[1::2])])


@kron.dims
def _(x: Shaped, y: Shaped) -> Dims:
    pairs = list(itertools.zip_longest(x.dims[::-1], y.dims[::-1], fillvalue=Dim(1)))[::-1]
    dims = [a if b.size == 1 else b if a.size == 1 else product([a.size, b.size]) for a, b in pairs]
    return Dims(x.like(dims, same_dtype(x, y)), linear=[[x], [y]])


@kron.grad("x y")
def _(x: Tensor, y: Tensor, out_grad: Tensor) -> tuple[Tensor, Tensor]:
    left, right = _interleaved(x, y)
    blocks = out_grad.reshape(np.broadcast_shapes(left.shape, right.shape))
    return sum_to(blocks * right.conj(), left).reshape(x.shape), sum_to(blocks * left.conj(), right).reshape(y.shape)


_ANY_AXIS = 9
"""Paddle's mark for the first axis of size 3."""


@op
def cross(x: Tensor, y: Tensor, *, axis: int = _ANY_AXIS) -> Tensor:
    return np.cross(x, y, axis=x.shape.index(3) if axis == _ANY_AXIS else axis)


@cross.dims
def _(x: Shaped, y: Shaped, *, axis: int) -> Dims:
    dims = same_dims(x, y)
    # A shard of an earlier dimension could have size 3 too.
    whole = dims[: x.shape.index(3) + 1] if axis == _ANY_AXIS else [same(dims[axis], Dim(3))]
    return Dims(x.like(dtype=same_dtype(x, y)), whole=whole, linear=[[x], [y]])


@gradient(cross, "x y")
def _(x: Tensor, y: Tensor, out_grad: Tensor, *, axis: int) -> tuple[Tensor, Tensor]:
    return cross.kernel(y.conj(), out_grad, axis=axis), cross.kernel(out_grad, x.conj(), axis=axis)


@op
def bilinear(x: Float, y: Float, weight: Float, bias: Float | None = None) -> Tensor:
    out = (np.tensordot(x, weight, (1, 1)) * y[:, None]).sum(2)
    return out if bias is None else out + bias


@bilinear.dims
def _(x: Shaped, y: Shaped, weight: Shaped, bias: Shaped | None) -> Dims:
    made, left, right = weight.dims
    batch = same_dims(x, x.like([x.dims[0], left]))[0]
    same_dims(y, y.like([batch, right]))
    same_dims(bias, weight.like([1, made]))
    return Dims(x.like([batch, made], same_dtype(x, y, weight, bias)))


@bilinear.grad("x y weight bias")
def bilinear_grad(x: Float, y: Float, weight: Float, out_grad: Float) -> tuple[Tensor, ...]:
    pairs = np.tensordot(out_grad, weight, (1, 0))
    for_weight = np.tensordot(out_grad, x[:, :, None] * y[:, None], (0, 0))
    return (pairs * y[:, None]).sum(2), (pairs * x[:, :, None]).sum(1), for_weight, out_grad.sum(0, keepdims=True)


@bilinear_grad.dims
def _(x: Shaped, y: Shaped, weight: Shaped, out_grad: Shaped) -> Dims:
    batch, made = same(x.dims[0], y.dims[0], out_grad.dims[0]), same(weight.dims[0], out_grad.dims[1])
    whole = [same(x.dims[1], weight.dims[1]), same(y.dims[1], weight.dims[2])]
    return Dims(x.like(), y.like(), weight.like(), weight.like([1, made]), reduced=[batch, made], whole=whole)


def _norm(x: np.ndarray, p: float, axes: Any = None) -> np.ndarray:
    sizes = np.abs(x).astype(np.float64)
    if math.isinf(p):
        return (sizes.max(axes, initial=0) if p > 0 else sizes.min(axes, initial=np.inf)).astype(x.dtype)
    return ((sizes**p).sum(axes) ** (1 / p) if p else np.count_nonzero(sizes, axes) + np.zeros(())).astype(x.dtype)


def _norm_slope(x: np.ndarray, norm: np.ndarray, p: float) -> np.ndarray:
    if math.isinf(p):
        return np.sign(x) * (np.abs(x) == norm)
    return np.where((x != 0) & (p != 0), np.sign(x) * (np.abs(x) / norm) ** (p - 1), 0)


@op
def dist(x: Float, y: Float, *, p: float = 2.0) -> Tensor:
    return _norm(x - y, p)


@dist.dims
def _(x: Shaped, y: Shaped, *, p: float) -> Dims:
    dims, kind = broadcast(x.dims, y.dims), {0: "sum", 1: "sum", math.inf: "max", -math.inf: "min"}.get(p)
    return Dims(x.like([]), reduced=dims, reduction=kind) if kind else Dims(x.like([]), cooperative=dims)


dist.body(lambda x, y, p: narrow(pd.p_norm(widen(x) - widen(y), porder=p, asvector=True), x))


@gradient(dist, "x y")
def dist_grad(x: Float, y: Float, out: Float, out_grad: Float, *, p: float) -> tuple[Tensor, Tensor]:
    pull = out_grad * _norm_slope(x - y, out, p)
    return sum_to(pull, x), sum_to(-pull, y)


dist_grad.dims(lambda x, y: Dims(x.like(), y.like(), reduced=broadcast(x.dims, y.dims)))


def _slice_norms(x: np.ndarray, p: float, axis: int) -> tuple[np.ndarray, tuple[int, ...]]:
    others = tuple(other for other in range(x.ndim) if other != axis_of(axis, x.ndim))
    return np.expand_dims(_norm(x, p, others), others), others


@op
def renorm(x: Float, *, p: float, axis: int, max_norm: float) -> Tensor:
    norms, _ = _slice_norms(x, p, axis)
    return np.where(norms > max_norm, x * (max_norm / norms), x)


renorm.dims(lambda x, axis: Dims(x.like(), whole=[dim for dim in x.dims if dim is not x.dims[axis]]))


@gradient(renorm, "x")
def _(x: Float, out_grad: Float, *, p: float, axis: int, max_norm: float) -> Tensor:
    norms, others = _slice_norms(x, p, axis)
    along = (x * out_grad).sum(others, keepdims=True) / norms
    return np.where(norms > max_norm, (out_grad - along * _norm_slope(x, norms, p)) * (max_norm / norms), out_grad)


@composite
def clip_by_norm(x: Float, *, max_norm: float) -> Tensor:
    norm = pd.sqrt(pd.sum(pd.square(widen(x))))
    return narrow(widen(x) * (max_norm / pd.clip(norm, min=max_norm, max=math.inf)), x)


def _power_iteration(weight: np.ndarray, u: np.ndarray, v: np.ndarray, at: dict[str, Any]) -> tuple[Any, np.ndarray]:
    """The largest singular value, and its slope with respect to the weight."""
    moved = np.moveaxis(weight, at["dim"], 0)
    matrix, u, v = moved.reshape(len(moved), -1), u.ravel(), v.ravel()
    for _ in range(at["power_iters"]):
        v = matrix.T @ u
        v = v / (np.linalg.norm(v) + at["eps"])
        u = matrix @ v
        u = u / (np.linalg.norm(u) + at["eps"])
    return u @ matrix @ v, np.moveaxis(np.outer(u, v).reshape(moved.shape), 0, at["dim"])


@op
def spectral_norm(
    weight: Float, u: Float, v: Float, *, dim: int = 0, power_iters: int = 1, eps: float = 1e-12
) -> Tensor:
    return weight / _power_iteration(weight, u, v, locals())[0]


spectral_norm.dims(lambda weight: Dims(weight.like(), whole=weight.dims))


@gradient(spectral_norm, "weight")
def _(weight: Float, u: Float, v: Float, out_grad: Float, **at: Any) -> Tensor:
    """The singular vectors count as constants."""
    sigma, slope = _power_iteration(weight, u, v, at)
    return (out_grad - slope * (out_grad * weight).sum() / sigma) / sigma
