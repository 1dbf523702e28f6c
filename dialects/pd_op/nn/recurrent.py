"""Recurrent layers: simple, LSTM and GRU, stacked and in both directions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...define.definition import op
from ...define.dims import Dim, Dims, Shaped, same, same_dims, shaped
from ...define.kinds import Float, Index, Like, Tensor
from ...errors import require
from ..common.gradients import gradient
from ..math.special import sigmoid
from ..random.draws import Key, draw

_GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}
State = np.ndarray
"""[part, batch, hidden]: the output, and for an LSTM the cell."""
Backward = Callable[..., Any]


def _cell(mode: str, fed: np.ndarray, recalled: np.ndarray, state: State) -> tuple[State, Backward]:
    """One step from the projected input and state. Its backward function gives the gradients of all three."""
    if mode == "LSTM":
        i, f, g, o = np.split(fed + recalled, 4, 1)
        i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
        cell = f * state[1] + i * g
        shown = np.tanh(cell)

        def lstm(new: State) -> tuple[np.ndarray, np.ndarray, State]:
            total = new[1] + new[0] * o * (1 - shown * shown)
            inner = [total * g * i * (1 - i), total * state[1] * f * (1 - f), total * i * (1 - g * g)]
            gates = np.concatenate([*inner, new[0] * shown * o * (1 - o)], 1)
            return gates, gates, np.stack([np.zeros_like(total), total * f])

        return np.stack([o * shown, cell]), lstm
    if mode == "GRU":
        (fed_r, fed_z, fed_c), (old_r, old_z, old_c) = np.split(fed, 3, 1), np.split(recalled, 3, 1)
        r, z = sigmoid(fed_r + old_r), sigmoid(fed_z + old_z)
        candidate = np.tanh(fed_c + r * old_c)

        def gru(new: State) -> tuple[np.ndarray, np.ndarray, State]:
            inner = new[0] * (1 - z) * (1 - candidate * candidate)
            gates = [inner * old_c * r * (1 - r), new[0] * (state[0] - candidate) * z * (1 - z)]
            return np.concatenate([*gates, inner], 1), np.concatenate([*gates, inner * r], 1), new * z

        return z * state + (1 - z) * candidate, gru
    out = np.tanh(fed + recalled) if mode == "RNN_TANH" else np.maximum(fed + recalled, 0)
    slope = 1 - out * out if mode == "RNN_TANH" else out > 0
    return out[None], lambda new: (new[0] * slope, new[0] * slope, np.zeros_like(new))


def _sweep(
    mode: str, x: np.ndarray, state: State, weights: Sequence[np.ndarray], live: np.ndarray, times: range
) -> tuple[np.ndarray, State, Backward]:
    """One layer in one direction. Where a sequence is not `live`, its state stays and its output is zero."""
    w_input, w_hidden, b_input, b_hidden = weights
    fed, out, steps = x @ w_input.T + b_input, np.zeros((len(x), *state.shape[1:]), x.dtype), []
    for t in times:
        new, back = _cell(mode, fed[t], state[0] @ w_hidden.T + b_hidden, state)
        steps.append((t, state[0], back))
        out[t], state = np.where(live[t], new[0], 0), np.where(live[t], new, state)

    def backward(out_grad: np.ndarray, state_grad: State) -> tuple[np.ndarray, State, list[np.ndarray]]:
        for_fed, for_recalled, hidden = np.zeros_like(fed), np.zeros_like(fed), np.zeros_like(out)
        for t, before, back in reversed(steps):
            hidden[t] = before
            incoming = np.where(live[t], state_grad, 0)
            incoming[0] += np.where(live[t], out_grad[t], 0)
            for_fed[t], for_recalled[t], direct = back(incoming)
            direct[0] += for_recalled[t] @ w_hidden
            state_grad = np.where(live[t], direct, state_grad)
        matrices = [np.tensordot(a, b, ((0, 1), (0, 1))) for a, b in ((for_fed, x), (for_recalled, hidden))]
        return for_fed @ w_input, state_grad, [*matrices, for_fed.sum((0, 1)), for_recalled.sum((0, 1))]

    return out, state, backward


def _slots(cell: int, count: int) -> list[int]:
    """Where a cell's weights are in the list: all matrices come before all biases."""
    return [2 * cell, 2 * cell + 1, count // 2 + 2 * cell, count // 2 + 2 * cell + 1]


def _layers(x: np.ndarray, masks: np.ndarray, at: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, list[Backward]]:
    """The output, the last states as [part, cell, batch, hidden], and each cell's backward function."""
    weights, lengths, states, backwards = at["weight_list"], at["sequence_length"], np.stack(at["pre_state"]), []
    live = (np.arange(len(x))[:, None] < (len(x) if lengths is None else lengths))[..., None]
    for layer in range(at["num_layers"]):
        x, outs = x * masks[layer - 1] if layer and len(masks) else x, []
        for step in (1, -1)[: 1 + at["is_bidirec"]]:
            cell = len(backwards)
            own = [weights[slot] for slot in _slots(cell, len(weights))]
            out, states[:, cell], backward = _sweep(
                at["mode"], x, states[:, cell].copy(), own, live, range(len(x))[::step]
            )
            outs.append(out)
            backwards.append(backward)
        x = np.concatenate(outs, 2)
    return x, states, backwards


def _drops(dropout_prob: float, num_layers: int, is_test: bool) -> bool:
    return dropout_prob > 0 and num_layers > 1 and not is_test


@op(results="out dropout_state_out state[] reserve")
def rnn(
    x: Float,
    pre_state: list[Float],
    weight_list: list[Float],
    sequence_length: Index | None,
    dropout_state_in: Like,
    *,
    dropout_prob: float = 0.0,
    is_bidirec: bool = False,
    input_size: int = 10,
    hidden_size: int = 100,
    num_layers: int = 1,
    mode: str = "RNN_TANH",
    seed: int = 0,
    is_test: bool = False,
    key: Key = 0,
) -> tuple[Tensor, Tensor, list[Tensor], Tensor]:
    """x is [time, batch, feature]. `reserve` holds the factors of the dropout between layers."""
    masks = np.zeros(0, x.dtype)
    if _drops(dropout_prob, num_layers, is_test):
        numbers = draw((num_layers - 1, *x.shape[:2], hidden_size * (1 + is_bidirec)), key, seed)
        masks = ((numbers >= dropout_prob) / max(1 - dropout_prob, 1e-30)).astype(x.dtype)
    out, states, _ = _layers(x, masks, locals())
    return out, np.zeros(0, np.uint8), list(states), masks


@rnn.dims
def _(
    x: Shaped,
    pre_state: list[Shaped],
    weight_list: list[Shaped],
    sequence_length: Shaped | None,
    *,
    dropout_prob: float,
    is_bidirec: bool,
    hidden_size: int,
    num_layers: int,
    mode: str,
    is_test: bool,
) -> Dims:
    require(mode in _GATES, f"there is no mode {mode!r}")
    cells, width = num_layers * (1 + is_bidirec), hidden_size * (1 + is_bidirec)
    require(len(weight_list) == 4 * cells, f"{cells} cells need {4 * cells} weights, not {len(weight_list)}")
    require(len(pre_state) == 1 + (mode == "LSTM"), f"mode {mode} does not have {len(pre_state)} states")
    time, batch, _ = x.dims
    stacked, _, hidden = same_dims(x.like([cells, batch, hidden_size]), *pre_state)
    same(batch, sequence_length.dims[0] if sequence_length else batch)
    same(Dim(hidden_size * _GATES[mode]), *(weight.dims[0] for weight in weight_list))
    drops = _drops(dropout_prob, num_layers, is_test)
    return Dims(
        x.like([time, batch, width]),
        shaped([0], "uint8"),
        [state.like() for state in pre_state],
        x.like([num_layers - 1, time, batch, width] if drops else [0]),
        whole=[time, stacked, hidden, *[batch] * drops],
    )


@gradient(rnn, "x pre_state weight_list")
def _(
    x: Float,
    pre_state: list[Float],
    weight_list: list[Float],
    sequence_length: Index | None,
    out: Float,
    dropout_state_out: Tensor,
    reserve: Float,
    out_grad: Float,
    state_grad: list[Float],
    **at: Any,
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    at |= {"pre_state": pre_state, "weight_list": weight_list, "sequence_length": sequence_length}
    backwards, ways = _layers(x, reserve, at)[2], 1 + at["is_bidirec"]
    for_states, for_weights = np.stack(state_grad), dict[int, np.ndarray]()
    for layer in reversed(range(at["num_layers"])):
        parts, out_grad = np.split(out_grad, ways, 2), 0
        for cell, part in enumerate(parts, layer * ways):
            for_input, for_states[:, cell], own = backwards[cell](part, for_states[:, cell])
            for_weights.update(zip(_slots(cell, len(weight_list)), own))
            out_grad = out_grad + for_input
        out_grad = out_grad * reserve[layer - 1] if layer and len(reserve) else out_grad
    return out_grad, list(for_states), [for_weights[slot] for slot in range(len(weight_list))]
