"""Kernels of Paddle's ops on tensor arrays (the lists of a traced program), and of `assert` and `print`.

Their operands are not all tensors, or they have effects, so in the IR they are `pd_op.opaque`: never moved, and with
whole operands. Yet they run.
"""

import sys
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from ..define.kinds import python_value
from ..errors import require
from ..ir.opaque import OpaqueOp


class TensorArray(tuple["np.ndarray | None", ...]):
    """A list of tensors. A position that was never written holds None."""

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self if item is not None)

    def position(self, index: Any) -> int:
        index = np.asarray(index).item()
        require(-len(self) <= index < len(self), f"index {index} is outside a list of {len(self)} tensors")
        return index % len(self)

    def tensors(self) -> list[np.ndarray]:
        found = [item for item in self if item is not None]
        require(len(found) == len(self), "a tensor of the list was never written")
        return found

    def at(self, index: Any) -> np.ndarray:
        return TensorArray([self[self.position(index)]]).tensors()[0]


_LONGEST = 1 << 24


def _write(array: TensorArray, x: np.ndarray, i: np.ndarray, **_: Any) -> Sequence[Any]:
    require(i.item() < _LONGEST, f"a list holds at most {_LONGEST} tensors")
    items = [*array, *[None] * (i.item() + 1 - len(array))]
    items[TensorArray(items).position(i)] = x
    written = TensorArray(items)
    return written, written, x, i


def _pop(array: TensorArray, *, index: int, **_: Any) -> Sequence[Any]:
    index = array.position(index)
    rest = TensorArray(array[:index] + array[index + 1 :])
    return rest, array.at(index), rest


def _join(array: TensorArray, *, axis: int, use_stack: bool, **_: Any) -> Sequence[Any]:
    parts = [np.expand_dims(x, axis) if use_stack else x for x in array.tensors()]
    return np.concatenate(parts, axis), np.array([x.shape[axis] for x in parts], np.int32)


def _part(array: TensorArray, joined: np.ndarray, *, axis: int, use_stack: bool, **_: Any) -> Sequence[Any]:
    """The gradient of `_join`."""
    parts = array.tensors()
    ends = np.cumsum([1 if use_stack else x.shape[axis] for x in parts])
    return [TensorArray(piece.reshape(x.shape) for piece, x in zip(np.split(joined, ends[:-1], axis), parts))]


def _filled_like(array: TensorArray, *, val: float, **_: Any) -> Sequence[Any]:
    return [TensorArray(None if x is None else np.full_like(x, val) for x in array)]


def _add(*arrays: TensorArray, **_: Any) -> Sequence[Any]:
    columns = ([x for x in column if x is not None] for column in zip_longest(*arrays))
    return [TensorArray(sum(column[1:], column[0]) if column else None for column in columns)]


def _slice(array: TensorArray, start: np.ndarray, end: np.ndarray, **_: Any) -> Sequence[Any]:
    return [TensorArray(array[start.item() : end.item()])]


def _assert(condition: np.ndarray, *data: np.ndarray, summarize: int, reason: str = "", **_: Any) -> Sequence[Any]:
    shown = "".join(f"; {x.ravel()[: summarize if summarize >= 0 else None]}" for x in data)
    require(condition.all(), reason or f"the program's assertion does not hold{shown}")
    return []


def _print(x: np.ndarray, *, message: str, summarize: int, **_: Any) -> Sequence[Any]:
    print(message, x.ravel()[: summarize if summarize >= 0 else None], file=sys.stderr)
    return [x]


HOST_KERNELS: dict[str, Callable[..., Sequence[Any]]] = {
    "pd_op.create_array": lambda **_: [TensorArray()],
    "pd_op.assign_array": lambda array, **_: [array],
    "pd_op.array_length": lambda array, **_: [np.array([len(array)], np.int64)],
    "pd_op.array_read": lambda array, i, **_: [array.at(i)],
    "pd_op.array_write_": _write,
    "pd_op.array_pop": _pop,
    "pd_op.array_to_tensor": _join,
    "pd_op.tensor_to_array": _part,
    "pd_op.create_array_like": _filled_like,
    "pd_op.add_n_array": _add,
    "pd_op.slice_array": _slice,
    "pd_op.slice_array_dense": lambda array, start, **_: [array.at(start)],
    "pd_op.assert": _assert,
    "pd_op.print": _print,
}
"""Each takes the flat operands, and the attributes by name. One that works in place also gives its operands back."""


def works_in_place(name: str) -> bool:
    return name.endswith("_") or name == "pd_op.array_pop"


def run_host_op(op: OpaqueOp, operands: Sequence[Any]) -> Sequence[Any]:
    return HOST_KERNELS[op.paddle_name](*operands, **{key: python_value(value) for key, value in op.attributes.items()})
