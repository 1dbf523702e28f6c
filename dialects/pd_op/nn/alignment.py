"""Losses that sum over every alignment of a sequence with its labels: CTC and the transducer."""

import numpy as np

from ...define.definition import op, pd
from ...define.dims import Dims, Shaped, same, same_dims
from ...define.kinds import Float, Index, Like, Tensor
from ...errors import require
from ..common.gradients import gradient
from ..tensor.selection import within


def _reach(logs: np.ndarray, symbols: np.ndarray) -> np.ndarray:
    """[time, position]: the log weight of all paths that arrive at a symbol, before it is emitted."""
    may_skip = symbols[2:] != symbols[:-2]
    table = np.full(logs.shape, -np.inf)
    table[0, :2] = 0
    for t in range(1, len(logs)):
        before = table[t] = table[t - 1] + logs[t - 1]
        table[t, 1:] = np.logaddexp(table[t, 1:], before[:-1])
        table[t, 2:] = np.logaddexp(table[t, 2:], np.where(may_skip, before[:-2], -np.inf))
    return table


@op(results="loss warpctcgrad")
def warpctc(
    logits: Float,
    label: Index,
    logits_length: Index,
    labels_length: Index,
    *,
    blank: int = 0,
    norm_by_times: bool = False,
) -> tuple[Tensor, Tensor]:
    """As in Paddle, labels that no alignment can give have loss 0."""
    logs = pd.log_softmax.kernel(logits.astype(np.float64))
    loss, slopes = np.zeros((len(label), 1), logits.dtype), np.zeros_like(logits)
    lengths = zip(within(logits_length, len(logits) + 1).flat, within(labels_length, label.shape[1] + 1).flat)
    for row, (frames, count) in enumerate(lengths):
        symbols = np.full(2 * count + 1, blank)
        symbols[1::2] = within(label[row, :count], logits.shape[2])
        if frames < max(count + (symbols[3::2] == symbols[1:-2:2]).sum(), 1):
            continue
        emitted = logs[:frames, row, symbols]
        through = _reach(emitted, symbols) + emitted + _reach(emitted[::-1, ::-1], symbols[::-1])[::-1, ::-1]
        loss[row] = -(total := np.logaddexp.reduce(through[0]))
        slopes[:frames, row] = np.exp(logs[:frames, row])
        np.subtract.at(slopes[:frames, row].T, symbols, np.exp(through - total).T)
    return loss, slopes


def _batched(logits: Shaped, axis: int, *others: Shaped | None) -> Dims:
    batch = same(logits.dims[axis], *(other.dims[0] for other in others if other))
    whole = [dim for position, dim in enumerate(logits.dims) if position != axis]
    return Dims(logits.like([batch, *[1] * axis]), logits.like(), whole=whole)


@warpctc.dims
def _(logits: Shaped, label: Shaped, logits_length: Shaped, labels_length: Shaped) -> Dims:
    require(logits.ndim == 3 and label.ndim == 2, "logits must be [time, batch, class] and labels [batch, position]")
    return _batched(logits, 1, label, logits_length, labels_length)


@gradient(warpctc, "logits")
def warpctc_grad(
    logits: Like, logits_length: Index, warpctcgrad: Float, loss_grad: Float, *, norm_by_times: bool
) -> Tensor:
    frames = np.maximum(logits_length, 1).astype(loss_grad.dtype).reshape(loss_grad.shape)
    return warpctcgrad * (loss_grad / frames if norm_by_times else loss_grad)


def _lattice(waits: np.ndarray, emits: np.ndarray) -> np.ndarray:
    """The log weight of all paths from the first corner, where each step waits a frame or emits a label."""
    table = np.full((len(emits), waits.shape[1]), -np.inf)
    table[0, 0] = 0
    for t in range(len(table)):
        if t:
            table[t] = table[t - 1] + waits[t - 1]
        for u in range(1, table.shape[1]):
            table[t, u] = np.logaddexp(table[t, u], table[t, u - 1] + emits[t, u - 1])
    return table


@op(results="loss warprnntgrad")
def warprnnt(
    input: Float,
    label: Index,
    input_lengths: Index,
    label_lengths: Index,
    *,
    blank: int = 0,
    fastemit_lambda: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """As on Paddle's CPU, the input is logarithms of probabilities: [batch, time, position, class]."""
    loss, slopes = np.zeros(len(input), input.dtype), np.zeros_like(input)
    lengths = zip(within(input_lengths - 1, input.shape[1]) + 1, within(label_lengths, input.shape[2]))
    for row, (frames, count) in enumerate(lengths):
        logs, labels = input[row, :frames].astype(np.float64), within(label[row, :count], input.shape[3])
        waits, emits = logs[:, : count + 1, blank], logs[:, np.arange(count), labels]
        ahead = _lattice(waits, emits)
        behind = (
            _lattice(waits[-2::-1, ::-1] if frames > 1 else waits[:0], emits[::-1, ::-1])[::-1, ::-1] + waits[-1, -1]
        )
        after_wait = np.vstack([behind[1:], [[-np.inf] * count + [0]]])
        loss[row] = -behind[0, 0]
        slopes[row, :frames, : count + 1, blank] = -np.exp(ahead + waits + after_wait - behind[0, 0])
        emitting = np.exp(ahead[:, :-1] + emits + behind[:, 1:] - behind[0, 0])
        slopes[row][:frames, np.arange(count), labels] -= (1 + fastemit_lambda) * emitting
    return loss, slopes


@warprnnt.dims
def _(input: Shaped, label: Shaped, input_lengths: Shaped, label_lengths: Shaped) -> Dims:
    require(input.ndim == 4 and label.ndim == 2, "the input must have four dimensions, and the labels two")
    return _batched(input, 0, label, input_lengths, label_lengths)


@gradient(warprnnt, "input")
def warprnnt_grad(input: Like, input_lengths: Like, warprnntgrad: Float, loss_grad: Float) -> Tensor:
    return warprnntgrad * loss_grad[:, None, None, None]


def _scaled_slopes(like: Shaped, slopes: Shaped, axis: int, lengths: Shaped, loss_grad: Shaped) -> Dims:
    same(same_dims(like, slopes)[axis], lengths.dims[0], loss_grad.dims[0])
    return Dims(like.like(), linear=[[loss_grad]])


warpctc_grad.dims(
    lambda logits, logits_length, warpctcgrad, loss_grad: _scaled_slopes(
        logits, warpctcgrad, 1, logits_length, loss_grad
    )
)
warprnnt_grad.dims(
    lambda input, input_lengths, warprnntgrad, loss_grad: _scaled_slopes(
        input, warprnntgrad, 0, input_lengths, loss_grad
    )
)
