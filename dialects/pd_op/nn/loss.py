"""Cross entropy."""

import numpy as np

from ...define.definition import op, pd
from ...define.dims import Dims, Shaped, axis_of, replaced, same, same_dims
from ...define.kinds import Float, Tensor
from ...errors import require
from ...types import DYNAMIC
from ..common.bodies import as_dtype, narrow, widen, with_axes
from .activation import shifted


def kept_labels(label: np.ndarray, classes: int, ignore_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Labels that are safe to index with, and which of them count."""
    kept = label != ignore_index
    outside = kept & ((label < 0) | (label >= classes))
    if outside.any():
        raise ValueError(f"label {label[outside].flat[0]} is outside the {classes} classes")
    return np.where(kept, label, 0).astype(np.int64), kept


@op(results="softmax loss")
def cross_entropy_with_softmax(
    input: Float,
    label: Tensor,
    *,
    soft_label: bool = False,
    use_softmax: bool = True,
    numeric_stable_mode: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Tensor, Tensor]:
    if use_softmax:
        logs = input - input.max(axis, keepdims=True, initial=-np.inf)
        logs = logs - np.log(np.exp(logs).sum(axis, keepdims=True))
    else:
        logs = np.log(input)
    softmax = np.exp(logs) if use_softmax else input
    if soft_label:
        return softmax, -np.where(label == 0, 0, label * logs).sum(axis, keepdims=True).astype(input.dtype)
    index, kept = kept_labels(label, input.shape[axis], ignore_index)
    return softmax, np.where(kept, -np.take_along_axis(logs, index, axis), 0)


@cross_entropy_with_softmax.dims
def _(input: Shaped, label: Shaped, *, soft_label: bool, axis: int) -> Dims:
    require(input.ndim == label.ndim > 0, f"labels of shape {label} do not fit logits of shape {input}")
    axis = axis_of(axis, input.ndim)
    require(soft_label or label.shape[axis] in (1, DYNAMIC), f"hard labels must have size 1 on axis {axis}")
    for i, dims in enumerate(zip(input.dims, label.dims)):
        if soft_label or i != axis:
            same(*dims)
    classes = input.dims[axis]
    loss = input.like(replaced(input.dims, axis, 1))
    return Dims(input.like(), loss, cooperative=[classes], whole=[classes] * (classes.size == DYNAMIC))


def class_weights(label: Tensor, like: Tensor, soft_label: bool, ignore_index: int, axis: int) -> Tensor:
    """Each class's weight. Hard labels are compared with the class numbers, which works on any part of them."""
    if soft_label:
        return as_dtype(label, like.dtype)
    axis, label = axis_of(axis, like.ndim), as_dtype(label, "int64")
    classes = with_axes(pd.arange(start=0, end=like.shape[axis], step=1, dtype="int64"), range(1, like.ndim - axis))
    kept = pd.not_equal(label, pd.full(shape=(), value=ignore_index, dtype="int64"))
    return pd.cast(pd.logical_and(pd.equal(label, classes), kept), dtype=like.dtype)


@cross_entropy_with_softmax.body
def _(
    input: Tensor, label: Tensor, *, soft_label: bool, use_softmax: bool, ignore_index: int, axis: int, **_: bool
) -> tuple[Tensor, Tensor]:
    if use_softmax:
        logs = shifted(input, axis)
        logs = logs - pd.log(pd.sum(pd.exp(logs), axis=[axis], keepdim=True))
    else:
        logs = pd.log(widen(input))
    targets, zeros = class_weights(label, logs, soft_label, ignore_index, axis), pd.full_like(logs, value=0)
    terms = pd.where(pd.equal(targets, zeros), zeros, targets * logs)
    loss = narrow(-pd.sum(terms, axis=[axis], keepdim=True), input)
    return narrow(pd.exp(logs), input) if use_softmax else input, loss


@cross_entropy_with_softmax.grad("input")
def cross_entropy_grad(
    label: Tensor,
    softmax: Float,
    loss_grad: Float,
    *,
    soft_label: bool = False,
    use_softmax: bool = True,
    numeric_stable_mode: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> Tensor:
    targets, kept = label, True
    if not soft_label:
        index, kept = kept_labels(label, softmax.shape[axis], ignore_index)
        targets = np.zeros_like(softmax)
        np.put_along_axis(targets, index, 1, axis)
    slope = softmax - targets if use_softmax else np.where(targets == 0, 0, -targets / softmax)
    return np.where(kept, loss_grad * slope, 0).astype(softmax.dtype)


@cross_entropy_grad.body
def _(
    label: Tensor,
    softmax: Tensor,
    loss_grad: Tensor,
    *,
    soft_label: bool,
    use_softmax: bool,
    ignore_index: int,
    axis: int,
    **_: bool,
) -> Tensor:
    targets = class_weights(label, softmax, soft_label, ignore_index, axis)
    if not use_softmax:
        zeros = pd.full_like(softmax, value=0)
        return loss_grad * pd.where(pd.equal(targets, zeros), zeros, -targets / softmax)
    if not soft_label:
        kept = pd.not_equal(label, pd.full(shape=(), value=ignore_index, dtype=label.dtype))
        loss_grad = loss_grad * pd.cast(kept, dtype=loss_grad.dtype)
    return loss_grad * (softmax - targets)


@op
def bce_loss(input: Float, label: Float) -> Tensor:
    """As in Paddle, a logarithm is at least -100."""
    return (label - 1) * np.maximum(np.log1p(-input), -100) - label * np.maximum(np.log(input), -100)


bce_loss.dims(lambda input, label: Dims(input.like(same_dims(input, label))))


@bce_loss.grad("input")
def _(input: Float, label: Float, out_grad: Float) -> Tensor:
    return out_grad * (input - label) / np.maximum((1 - input) * input, 1e-12)
