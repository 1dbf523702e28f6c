"""Which ops feed which. An op with regions counts as reading all that the ops within it read."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from ..dialects.ir.dataflow import data_read, outer_reads, values_read
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.program import ops_of_block

__all__ = [
    "backward_slice",
    "data_producers",
    "data_read",
    "enclosing_op",
    "forward_slice",
    "outer_reads",
    "producers",
    "reads_only_static_shape",
    "values_needed",
    "values_read",
]


def _owners_beside(op: Operation, values: Iterable[SSAValue]) -> list[Operation]:
    block = op.parent
    owners: list[Any] = []
    for value in values:
        if (owner := value.owner).parent is block and type(owner) is not Block:
            owners.append(owner)
    return owners


def producers(op: Operation) -> list[Operation]:
    """The ops of its own block whose results it reads, once for each read."""
    return _owners_beside(op, values_read(op))


def reads_only_static_shape(op: Operation, index: int) -> bool:
    """A static shape is known everywhere, so such an operand orders nothing."""
    return isinstance(op, DefinedOp) and index in op.call.static_shape_only


def values_needed(op: Operation) -> Sequence[SSAValue]:
    """What must be at hand when it runs: all that it reads, but for operands that only lend it a static shape."""
    values = values_read(op)
    if values and isinstance(op, DefinedOp) and (lent := op.call.static_shape_only):
        return [value for index, value in enumerate(values) if index not in lent]
    return values


def data_producers(op: Operation) -> list[Operation]:
    """The producers that must run before it, each once."""
    found = _owners_beside(op, values_needed(op))
    return list(dict.fromkeys(found)) if len(found) > 1 else found


def enclosing_op(op: Operation, block: Block | None) -> Operation | None:
    """The op of `block` that is `op` or holds it; None if `op` is outside the block."""
    found: Operation | None = op
    while found is not None and found.parent is not block:
        found = found.parent_op()
    return found


def backward_slice(
    ops: Iterable[Operation],
    through: Callable[[Operation], bool] = lambda op: True,
    producers_of: Callable[[Operation], Iterable[Operation]] = producers,
) -> set[Operation]:
    """The ops, and all that they depend on. A producer that `through` refuses is left out, and ends its path."""
    found = set(ops)
    waiting = list(found)
    while waiting:
        for producer in producers_of(waiting.pop()):
            if producer not in found and through(producer):
                found.add(producer)
                waiting.append(producer)
    return found


def forward_slice(
    block: Block, ops: Iterable[Operation], producers_of: Callable[[Operation], Iterable[Operation]] = producers
) -> set[Operation]:
    """The ops, and all in `block` that depend on them."""
    found = set(ops)
    for op in ops_of_block(block):
        if not found.isdisjoint(producers_of(op)):
            found.add(op)
    return found
