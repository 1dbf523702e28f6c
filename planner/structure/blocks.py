"""Cut a model into blocks, such as a transformer's layers. Stages are made of them, and equal ones cost the same."""

import bisect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from xdsl.ir import Operation

from ...analysis.dataflow import values_read
from ...analysis.liveness import live_at_cuts
from ...analysis.training_step import Role, is_grad_op
from ...dialects.define.definition import pd
from ...dialects.ir.operation import is_op
from .model import Model, Weight


@dataclass(eq=False)
class Block:
    is_repeated: bool
    incoming_bytes: int
    """What a stage that starts with it receives."""
    weights: list[Weight] = field(default_factory=list)
    ops: dict[Role, list[Operation]] = field(default_factory=lambda: {role: [] for role in Role})
    kind: int = 0
    """The same for blocks with the same ops and shapes."""


def find_blocks(model: Model) -> list[Block]:
    """In the order of the forward pass. Each has a weight, unless the model has none."""
    ops = model.forward.ops
    position: dict[object, int] = {op: index for index, op in enumerate(ops)}
    uses = {weight.name: [position[v.owner] for v in weight.outputs if v.owner in position] for weight in model.weights}
    layers = _layers(model, uses)
    crossing = live_at_cuts(ops, lambda value: model.bytes(value) * (value.owner in model.on_inputs))

    # A block can start at the narrowest cut before any layer.
    cuts = [0] + [min(range(last + 1, own + 1), key=crossing.__getitem__) for last, own in pairwise(layers)]
    widths = [crossing[cut] for cut in cuts]
    signatures = [(ops[at].name, *map(model.tensor, ops[at].operands)) for at in layers]
    starts = _starts(_numbered(signatures), widths, 0, len(layers)) or {0: False}
    blocks = [Block(is_repeated, crossing[layers[layer]] if layer else 0) for layer, is_repeated in starts.items()]

    first_ops = [cuts[layer] for layer in starts]
    block_at = [bisect.bisect_right(first_ops, index) - 1 for index in range(len(ops))]
    readers: dict[object, list[int]] = {op: [block_at[index]] for op, index in position.items()}
    for weight in model.weights:
        readers[weight.value.owner] = [block_at[index] for index in uses[weight.name]] or [0]
        blocks[readers[weight.value.owner][0]].weights.append(weight)
    _share_out_ops(model, blocks, readers)

    shapes = [[(op.name, *op.result_types) for role in Role for op in _sized(model, b.ops[role])] for b in blocks]
    for block, kind in zip(blocks, _numbered(list(map(tuple, shapes)))):
        block.kind = kind
    return blocks


def _layers(model: Model, uses: dict[str, list[int]]) -> list[int]:
    """The places of the ops that first read a weight. A bias belongs to the layer before it."""
    found: set[int] = set()
    for weight in model.weights:
        for first in uses[weight.name][:1]:
            is_bias = is_op(model.forward.ops[first], pd.add) and len(model.shape(weight.value)) == 1
            if not (is_bias or weight.is_table):
                found.add(first)
    return sorted(found)


def _numbered(items: Sequence[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(item, len(numbers)) for item in items]


def _sized(model: Model, ops: Sequence[Operation]) -> list[Operation]:
    return [op for op in ops if model.shape(op.results[0]) not in ((), (1,))]


def _starts(kinds: list[int], widths: list[int], low: int, high: int) -> dict[int, bool]:
    """The layers of a range at which blocks start, and whether each such block is one of a run of equal ones."""
    if low >= high:
        return {}
    run = _longest_run(kinds, widths, low, high)
    if not run:
        return {layer: False for layer in range(low, high) if layer == low or _is_narrow(widths, layer)}
    before = _starts(kinds, widths, low, run.start)
    return before | dict.fromkeys(run, True) | _starts(kinds, widths, run.stop, high)


def _is_narrow(widths: list[int], layer: int) -> bool:
    """The start of the model, where nothing crosses, is no rival."""
    return widths[layer] <= min(widths[max(layer - 1, 1) : layer + 2], default=0)


def _longest_run(kinds: list[int], widths: list[int], low: int, high: int) -> range:
    """The starts of the equal blocks that cover the most layers, and meet where little crosses."""
    own = np.array(kinds[low:high])
    best = range(0)
    for period in range(1, len(own) // 2 + 1):
        repeats = np.concatenate([[False], own[:-period] == own[period:], [False]])
        edges = np.flatnonzero(repeats[1:] != repeats[:-1])
        for begin, end in edges.reshape(-1, 2)[edges[1::2] - edges[::2] >= period].tolist():
            covered = (end - begin + period) // period * period
            if covered > len(best) * best.step:
                possible = range(low + begin, low + end + period - covered + 1)
                start = min(possible, key=lambda layer, period=period: widths[layer + period])
                if _is_narrow(widths, start + period):
                    best = range(start, start + covered, period)
    return best


def _share_out_ops(model: Model, blocks: list[Block], readers: dict[object, list[int]]) -> None:
    """A grad op goes with the latest forward value that it reads, and an update with its largest operand."""
    block_of = {op: found[0] for op, found in readers.items()}
    current = len(blocks) - 1
    for op, role in model.roles.items():
        if is_op(op, pd.data, pd.parameter) or (role is Role.FORWARD and op not in readers):
            continue
        if role is Role.BACKWARD:
            if is_grad_op(op):
                read = [readers[value.owner] for value in values_read(op) if value.owner in readers]
                # A tied weight is read in several blocks, of which the nearest is meant.
                current = max((min(found, key=lambda at: abs(at - current)) for found in read), default=current)
            block_of[op] = current
        elif role is Role.OPTIMIZE:
            placed = [value for value in op.operands if value.owner in block_of]
            block_of[op] = block_of[max(placed, key=model.bytes).owner] if placed else 0
        blocks[block_of[op]].ops[role].append(op)
