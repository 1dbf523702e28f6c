"""What can be told of a constant or a mask from the ops that make it. No tensor of its size is ever built."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.define.definition import AT_RUN_TIME
from ...dialects.ir.builder import Symbol
from ...dialects.ir.operation import DefinedOp
from ...dialects.types import meta_of

MASKED = -9000.0
"""Added to a score, this or less hides its key. The mildest in use is -10000, which bfloat16 rounds to -9984."""

_MOVES = {"assign", "expand", "expand_as", "reshape", "squeeze", "unsqueeze"}
_ORDERS = {"less_than", "less_equal", "greater_than", "greater_equal"}
_POINTWISE = {
    *_ORDERS,
    *("add", "subtract", "multiply", "scale", "cast", "log", "clip", "where", "masked_fill", "equal", "not_equal"),
    *(f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "not")),
}
_DEPTH = 40


class _Positions(NamedTuple):
    """Each element is `start` plus its index along an axis, counted from the end."""

    axis: int
    start: int


_Known = np.ndarray | _Positions | None
"""An array holds two values: that on and below the diagonal of the last two dimensions, and that above it."""


def _is_uniform(known: _Known) -> bool:
    return isinstance(known, np.ndarray) and bool(known[0] == known[1])


def _is_matrix(shape: tuple[int, ...]) -> bool:
    """Whether broadcasting cannot stretch the last two dimensions."""
    return len(shape) > 1 and min(shape[-2:]) > 1


def _moved(known: _Known, before: tuple[int, ...], after: tuple[int, ...], is_broadcast: bool) -> _Known:
    if not isinstance(known, _Positions):
        return known if _is_uniform(known) or before[-2:] == after[-2:] else None
    if is_broadcast:
        return known
    is_vector = max(before) == math.prod(before) and max(after) == math.prod(after) and min(*before, *after) > 0
    return _Positions(after.index(max(after)) - len(after), known.start) if is_vector else None


def _ordered(op: DefinedOp, left: _Positions, right: _Positions) -> _Known:
    """A comparison of each row's position with each column's. It is monotonic, so four places settle it."""
    if {left.axis, right.axis} != {-1, -2}:
        return None
    far = 2**31
    index = {-2: np.array([0, far, 0, 0]), -1: np.array([0, 0, 1, far])}
    on, below, next_above, above = op.DEFINITION.kernel(*(index[x.axis] + x.start for x in (left, right)))
    return np.array([below, above]) if on == below and next_above == above else None


def _created(op: DefinedOp) -> _Known:
    name, result = op.DEFINITION.short_name, meta_of(op.results[0])
    if name == "arange":
        is_counting = result.dtype.kind == "i" and result.shape[0] > 1 and op["step"] == 1
        return _Positions(-1, int(op["start"])) if is_counting and op["start"] is not AT_RUN_TIME else None
    values = op["values"] if name == "assign_value" else [op["value"]]
    if len(set(values)) != 1 or values[0] is AT_RUN_TIME:
        return None
    return np.full(2, values[0]).astype(result.dtype)


def _transformed(op: DefinedOp, operands: list[_Known]) -> _Known:
    name, first = op.DEFINITION.short_name, operands[0]
    before, after = meta_of(op.operands[0]).shape, meta_of(op.results[0]).shape
    if first is None:
        return None
    if name == "full_with_tensor":
        return first.astype(op["dtype"]) if isinstance(first, np.ndarray) else None
    if name in _MOVES:
        return _moved(first, before, after, is_broadcast=name.startswith("expand"))
    if AT_RUN_TIME in op.call.attributes.values():
        return None
    if isinstance(first, _Positions):
        if name in _ORDERS and isinstance(operands[1], _Positions):
            return _ordered(op, first, operands[1])
        is_shift = name == "scale" and op["scale"] == 1
        return _Positions(first.axis, first.start + int(op["bias"])) if is_shift else None
    if name in ("tril", "triu"):
        is_causal_cut = op["diagonal"] == (name == "triu") and _is_matrix(after)
        return np.where([name == "tril", name == "triu"], first, np.zeros_like(first)) if is_causal_cut else None
    if name == "slice":
        is_corner = not op["decrease_axis"] and not any(op["starts"]) and _is_matrix(after)
        return first if is_corner or _is_uniform(first) else None
    if all(isinstance(known, np.ndarray) for known in operands):
        return op.DEFINITION.kernel(*operands, **op.call.attributes)
    return None


def _halves(tensor: Symbol) -> np.ndarray | None:
    """The value on and below the diagonal and that above it, if the tensor holds no others."""

    @cache
    def know(value: SSAValue, depth: int) -> _Known:
        op = value.owner
        if not isinstance(op, DefinedOp) or depth > _DEPTH:
            return None
        name = op.DEFINITION.short_name
        if name in ("full", "full_like", "assign_value", "arange"):
            return _created(op)
        if name not in _MOVES and name not in _POINTWISE and name not in ("tril", "triu", "slice", "full_with_tensor"):
            return None
        read = op.operands if name in _POINTWISE else op.operands[:1]
        return _transformed(op, [know(operand, depth + 1) for operand in read])

    with np.errstate(all="ignore"):
        known = know(tensor.value, 0)
    return known if isinstance(known, np.ndarray) else None


def constant_of(tensor: Symbol) -> float | None:
    """The number that every element is."""
    halves = _halves(tensor)
    return float(halves[0]) if halves is not None and _is_uniform(halves) else None


def is_causal(bias: Symbol) -> bool:
    """Whether an additive mask hides exactly the later keys."""
    halves = _halves(bias)
    is_square = _is_matrix(bias.shape) and bias.shape[-1] == bias.shape[-2]
    return halves is not None and is_square and float(halves[0]) == 0 and float(halves[1]) <= MASKED


def keeps_diagonal(keep: Symbol) -> bool:
    """Whether a boolean mask is known to leave each query a key."""
    halves = _halves(keep)
    return halves is not None and bool(halves[0])
