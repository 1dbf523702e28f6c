"""Label smoothing, and the cross entropies that Paddle uses over a split vocabulary.

Here they stand for the whole computation, and sharding splits the classes. With `nranks` above 1 an op is one rank's
share of a program that Paddle has split already: it can be read and written, but not run.
"""

import numpy as np

from ...define.definition import composite, op, pd
from ...define.dims import Dims, Shaped, replaced, same, same_dims
from ...define.kinds import Float, Index, Long, Tensor
from ...errors import require
from ...types import DYNAMIC
from ..common.bodies import as_dtype, constant, narrow, positions, widen


@op
def label_smooth(label: Float, prior_dist: Float | None = None, *, epsilon: float = 0.0) -> Tensor:
    prior = 1 / max((1, *label.shape[-1:])) if prior_dist is None else prior_dist.reshape(label.shape[-1:])
    return (1 - epsilon) * label + epsilon * prior


@label_smooth.dims
def _(label: Shaped, prior_dist: Shaped | None) -> Dims:
    if not label.ndim:
        return Dims(label.like())
    classes = label.dims[-1]
    if prior_dist is None:
        return Dims(label.like(), whole=[classes])
    require(set(prior_dist.shape[:-1]) <= {1, DYNAMIC}, f"a prior of shape {prior_dist} is not one row")
    same(classes, prior_dist.dims[-1])
    return Dims(label.like())


@label_smooth.grad("label")
def label_smooth_grad(out_grad: Float, *, epsilon: float = 0.0) -> Tensor:
    return (1 - epsilon) * out_grad


label_smooth_grad.dims(lambda out_grad: Dims(out_grad.like(), linear=[[out_grad]]))


def _expect_alone(nranks: int, ring_id: int) -> None:
    require(nranks <= 1, f"it exchanges results with {nranks} ranks on ring {ring_id}, which only Paddle can do")


def _loss_dims(logits: Shaped, label: Shaped, nranks: int, keeps_labels: bool) -> Dims:
    require(logits.ndim == label.ndim > 0, f"labels of shape {label} do not fit logits of shape {logits}")
    same_dims(logits.like(logits.dims[:-1]), label.like(label.dims[:-1]))
    classes, loss = logits.dims[-1], logits.like(replaced(logits.dims, -1, label.dims[-1] if keeps_labels else 1))
    if nranks > 1:
        return Dims(logits.like(), loss, whole=[*logits.dims, *label.dims])
    dims = Dims(logits.like(), loss, cooperative=[classes], whole=[classes] * (classes.size == DYNAMIC))
    dims.pending[loss] = [(label.dims[-1], "sum")]
    label.dims[-1].mark("free")
    return dims


@composite(results="softmax loss")
def c_softmax_with_cross_entropy(
    logits: Float, label: Index, *, ignore_index: Long = -100, ring_id: int = 0, rank: int = 0, nranks: int = 0
) -> tuple[Tensor, Tensor]:
    _expect_alone(nranks, ring_id)
    return pd.cross_entropy_with_softmax(logits, label, ignore_index=ignore_index)


@c_softmax_with_cross_entropy.dims
def _(logits: Shaped, label: Shaped, *, nranks: int) -> Dims:
    require(label.shape[-1:] in ((1,), (DYNAMIC,)), f"labels of shape {label} must end in a dimension of 1")
    label.dims[-1].mark("whole")
    return _loss_dims(logits, label, nranks, keeps_labels=False)


@c_softmax_with_cross_entropy.grad("logits")
def _(
    softmax: Float,
    label: Index,
    loss_grad: Float,
    *,
    ignore_index: Long = -100,
    ring_id: int = 0,
    rank: int = 0,
    nranks: int = 0,
) -> Tensor:
    _expect_alone(nranks, ring_id)
    return pd.cross_entropy_with_softmax_grad(label, softmax, loss_grad, ignore_index=ignore_index)


def _hits(label: Tensor, like: Tensor, ignore_index: int) -> Tensor:
    """[..., labels, classes]: whether a label that counts names a class."""
    if isinstance(label, np.ndarray) and ((label != ignore_index) & ((label < 0) | (label >= like.shape[-1]))).any():
        raise ValueError(f"a label is outside the {like.shape[-1]} classes")
    named = pd.unsqueeze(as_dtype(label, "int64"), axis=[label.ndim])
    classes = positions(pd.unsqueeze(like, axis=[like.ndim - 1]), -1)
    return pd.logical_and(pd.equal(named, classes), pd.not_equal(named, constant(ignore_index, named)))


@composite(results="softmax loss")
def c_softmax_with_multi_label_cross_entropy(
    logits: Float,
    label: Index,
    smooth_weight: Float,
    *,
    ignore_index: Long = -100,
    sum_multi_label_loss: bool = True,
    ring_id: int = 0,
    rank: int = 0,
    nranks: int = 0,
) -> tuple[Tensor, Tensor]:
    _expect_alone(nranks, ring_id)
    logs, hits = pd.log_softmax(widen(logits), axis=-1), _hits(label, logits, ignore_index)
    zeros = pd.full_like(hits, value=0, dtype=logs.dtype)
    picked = pd.sum(pd.where(hits, zeros + pd.unsqueeze(logs, axis=[logs.ndim - 1]), zeros), axis=[-1])
    losses = -picked * widen(smooth_weight)
    loss = pd.sum(losses, axis=[-1], keepdim=True) if sum_multi_label_loss else losses
    return narrow(pd.exp(logs), logits), narrow(loss, logits)


@c_softmax_with_multi_label_cross_entropy.dims
def _(logits: Shaped, label: Shaped, smooth_weight: Shaped, *, sum_multi_label_loss: bool, nranks: int) -> Dims:
    same_dims(label, smooth_weight)
    return _loss_dims(logits, label, nranks, keeps_labels=not sum_multi_label_loss)


@c_softmax_with_multi_label_cross_entropy.grad("logits")
def _(
    softmax: Float,
    label: Index,
    smooth_weight: Float,
    loss_grad: Float,
    *,
    ignore_index: Long = -100,
    sum_multi_label_loss: bool = True,
    ring_id: int = 0,
    rank: int = 0,
    nranks: int = 0,
) -> Tensor:
    """The true gradient. Paddle's equals it if each row's weights add up to 1 and its losses have one gradient."""
    _expect_alone(nranks, ring_id)
    kept = pd.cast(pd.not_equal(label, constant(ignore_index, label)), dtype=softmax.dtype)
    shares, hits = smooth_weight * loss_grad * kept, pd.cast(_hits(label, softmax, ignore_index), dtype=softmax.dtype)
    named = pd.sum(hits * pd.unsqueeze(shares, axis=[shares.ndim]), axis=[-2])
    return softmax * pd.sum(shares, axis=[-1], keepdim=True) - named
