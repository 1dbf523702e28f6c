"""Losses other than cross entropy."""

from typing import Any

import numpy as np

from ...define.definition import composite, op, pd
from ...define.dims import Dims, Shaped, broadcast, same, same_dims
from ...define.kinds import Float, Index, Like, Long, Tensor
from ...errors import require
from ...types import DYNAMIC
from ..common.bodies import count_of, narrow, widen, with_axes
from ..common.gradients import gradient
from ..tensor.selection import within
from .loss import class_weights, kept_labels


def _unless_zero(guard: Tensor, x: Tensor) -> Tensor:
    """x, but 0 where the guard is, even if x is not finite there."""
    zeros = pd.full_like(guard, value=0)
    return pd.where(pd.equal(guard, zeros), zeros, x)


def _targets(input: Tensor, label: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    require(input.ndim == label.ndim + 1 > 1, f"labels of shape {label.shape} do not fit an input of {input.shape}")
    targets = class_weights(with_axes(label, [1]), input, False, ignore_index, 1)
    return targets if weight is None else targets * with_axes(weight, range(1, input.ndim - 1))


@op(results="out total_weight")
def nll_loss(
    input: Float, label: Index, weight: Float | None = None, *, ignore_index: Long = -100, reduction: str = "mean"
) -> tuple[Tensor, Tensor]:
    kept_labels(label, input.shape[1], ignore_index)
    return _nll_loss(input, label, weight, ignore_index=ignore_index, reduction=reduction)


@nll_loss.body
def _nll_loss(input: Tensor, label: Tensor, weight: Any, *, ignore_index: int, reduction: str) -> tuple[Tensor, Tensor]:
    require(reduction in ("none", "sum", "mean"), f"there is no reduction {reduction!r}")
    targets = _targets(input, label, weight, ignore_index)
    out = -pd.sum(_unless_zero(targets, targets * input), axis=[1] if reduction == "none" else [])
    total = pd.sum(targets)
    return _unless_zero(total, out / total) if reduction == "mean" else out, total


@composite(results="input_grad")
def nll_loss_grad(
    input: Like,
    label: Index,
    weight: Float | None,
    total_weight: Float,
    out_grad: Float,
    *,
    ignore_index: Long = -100,
    reduction: str = "mean",
) -> Tensor:
    share = out_grad / total_weight if reduction == "mean" else with_axes(out_grad, [1] * (reduction == "none"))
    targets = _targets(input, label, weight, ignore_index)
    return _unless_zero(targets, -targets * share) + pd.full_like(input, value=0)


nll_loss_grad.forward, nll_loss.backward = nll_loss, nll_loss_grad


def _averaged(ndim: int, reduction: str) -> range:
    require(reduction in ("none", "sum", "mean", "batchmean"), f"there is no reduction {reduction!r}")
    return range(ndim)[: {"mean": ndim, "batchmean": 1}.get(reduction, 0)]


def _divisor(x: Tensor, reduction: str) -> Any:
    return count_of(x, _averaged(x.ndim, reduction), x.dtype)


def _probabilities(label: Tensor, log_target: bool) -> Tensor:
    return pd.exp(label) if log_target else pd.relu(label)


@composite
def kldiv_loss(x: Float, label: Float, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    target = _probabilities(widen(label), log_target)
    terms = _unless_zero(target, target * ((widen(label) if log_target else pd.log(target)) - widen(x)))
    return narrow(terms if reduction == "none" else pd.sum(terms / _divisor(terms, reduction)), x)


@kldiv_loss.dims
def _(x: Shaped, label: Shaped, *, reduction: str) -> Dims:
    dims = same_dims(x, label)
    averaged = [dims[axis] for axis in _averaged(x.ndim, reduction)]
    return Dims(x.like()) if reduction == "none" else Dims(x.like([]), reduced=dims, aware=averaged)


@gradient(kldiv_loss, "x")
def _(x: Like, label: Float, out_grad: Float, *, reduction: str, log_target: bool) -> Tensor:
    target = _probabilities(widen(label), log_target)
    return narrow(-target * widen(out_grad) / _divisor(target, reduction), x)


def _counted(terms: Tensor, label: Tensor, normalize: bool, ignore_index: int) -> Tensor:
    kept = pd.cast(pd.not_equal(label, pd.full_like(label, value=ignore_index)), dtype=terms.dtype)
    terms = _unless_zero(kept, terms)
    return terms / pd.clip(pd.sum(kept), min=1e-5, max=np.inf) if normalize else terms


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return x
    return x * (weight if x.ndim else pd.reshape(weight, shape=()))


@composite
def sigmoid_cross_entropy_with_logits(
    x: Float, label: Float, pos_weight: Float | None = None, *, normalize: bool = False, ignore_index: int = -100
) -> Tensor:
    surprise = pd.relu(-x) + pd.log1p(pd.exp(-pd.abs(x)))
    return _counted((1 - label) * x + _weighted(surprise, pos_weight), label, normalize, ignore_index)


@gradient(sigmoid_cross_entropy_with_logits, "x")
def _(x: Float, label: Float, pos_weight: Float | None, out_grad: Float, **at: Any) -> Tensor:
    return _counted(out_grad * (1 - label - _weighted(pd.sigmoid(-x), pos_weight)), label, **at)


@op(results="out residual")
def huber_loss(input: Float, label: Float, *, delta: float) -> tuple[Tensor, Tensor]:
    residual = label - input
    size = np.abs(residual)
    return np.where(size <= delta, size * size / 2, delta * (size - delta / 2)), residual


huber_loss.dims(lambda input, label: Dims(input.like(same_dims(input, label)), input.like()))


@gradient(huber_loss, "input label")
def _(residual: Float, out_grad: Float, *, delta: float) -> tuple[Tensor, Tensor]:
    pull = out_grad * np.clip(residual, -delta, delta)
    return -pull, pull


@op
def log_loss(input: Float, label: Float, *, epsilon: float = 1e-4) -> Tensor:
    return -label * np.log(input + epsilon) - (1 - label) * np.log(1 - input + epsilon)


log_loss.dims(lambda input, label: Dims(input.like(broadcast(input.dims, label.dims))))


@gradient(log_loss, "input")
def _(input: Float, label: Float, out_grad: Float, *, epsilon: float) -> Tensor:
    return out_grad * ((1 - label) / (1 - input + epsilon) - label / (input + epsilon))


@composite
def identity_loss(x: Float, *, reduction: int = 1) -> Tensor:
    """The reductions 0, 1 and 2 are sum, mean and none."""
    return (pd.sum, pd.mean, pd.assign)[reduction](x)


@gradient(identity_loss, "x")
def _(x: Like, out_grad: Float, *, reduction: int) -> Tensor:
    return pd.assign(out_grad) if reduction == 2 else (pd.sum_grad, pd.mean_grad)[reduction](x, out_grad)


def _tree_paths(label: np.ndarray, path: Any, code: Any, classes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """[batch, depth]: the nodes on each label's path, its turns, and where the path still goes on."""
    if path is not None:
        is_on = np.logical_and.accumulate(path >= 0, 1)
        return path * is_on, (code != 0) & is_on, is_on
    leaf = (within(label.reshape(len(label), 1), classes) + classes) >> np.arange((classes - 1).bit_length())
    return np.maximum((leaf >> 1) - 1, 0), (leaf & 1 == 1) & (leaf > 1), leaf > 1


@op(results="out pre_out w_out")
def hsigmoid_loss(
    x: Float,
    label: Index,
    w: Float,
    bias: Float | None = None,
    path: Index | None = None,
    code: Index | None = None,
    *,
    num_classes: int,
    is_sparse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """As in Paddle, a path that is shorter than the longest adds log 2 for each missing node."""
    nodes, turns, is_on = _tree_paths(label, path, code, num_classes)
    logits = (w[nodes] * x[:, None]).sum(2) + (0 if bias is None else bias.ravel()[nodes])
    logits = np.where(is_on, np.clip(logits, -40, 40), 0)
    softplus = np.logaddexp(logits, 0)
    return (softplus - logits * turns).sum(1, keepdims=True), softplus, np.zeros(0, w.dtype)


@hsigmoid_loss.dims
def _(x: Shaped, label: Shaped, w: Shaped, path: Shaped | None, code: Shaped | None) -> Dims:
    batch = same(*(tensor.dims[0] for tensor in (x, label, path, code) if tensor))
    same(x.dims[1], w.dims[1])
    return Dims(x.like([batch, 1]), x.like([batch, DYNAMIC]), w.like([0]))


@gradient(hsigmoid_loss, "x w bias")
def _(
    x: Float,
    w: Float,
    label: Index,
    path: Index | None,
    code: Index | None,
    bias: Like | None,
    pre_out: Float,
    out_grad: Float,
    *,
    num_classes: int,
) -> tuple[Tensor, Tensor, Tensor]:
    nodes, turns, is_on = _tree_paths(label, path, code, num_classes)
    pull = np.where(is_on, out_grad * (-np.expm1(-pre_out) - turns), 0)
    for_w, for_bias = np.zeros(w.shape, w.dtype), np.zeros(len(w), w.dtype)
    np.add.at(for_w, nodes, pull[..., None] * x[:, None])
    np.add.at(for_bias, nodes, pull)
    return (pull[..., None] * w[nodes]).sum(1), for_w, None if bias is None else for_bias.reshape(bias.shape)
