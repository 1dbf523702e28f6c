"""What an op reads, and whether anything reads it. `analysis/` builds on these; they are here for the dialects' use."""

from collections.abc import Callable, Container, Sequence
from itertools import chain

from xdsl.ir import Block, Operation, SSAValue

from .operation import DefinedOp
from .program import ops_in
from .xdsl_internals import operands_of


def with_inner_ops(op: Operation) -> list[Operation]:
    """As `op.walk()`, in a third of the time."""
    found = [op]
    for region in op.regions:
        for block in region.blocks:
            found += ops_in(block)
    return found


def values_read(op: Operation) -> Sequence[SSAValue]:
    """The operands of an op, and of the ops in its regions."""
    if not op.regions:
        return operands_of(op)
    return list(chain.from_iterable(map(operands_of, with_inner_ops(op))))


def data_read(op: Operation) -> Sequence[SSAValue]:
    """The values of which an op, or an op in its regions, reads more than the shape."""
    if op.regions:
        return [value for inner in with_inner_ops(op) for value in data_operands(inner)]
    return data_operands(op)


def data_operands(op: Operation) -> Sequence[SSAValue]:
    """Those of which it reads more than the shape."""
    operands = operands_of(op)
    if operands and isinstance(op, DefinedOp) and (shape_only := op.call.shape_only):
        return [value for index, value in enumerate(operands) if index not in shape_only]
    return operands


def data_uses(value: SSAValue, most: int = 2, ignored: Container[Operation] = ()) -> int:
    """How many operands read the value's data, not only its shape. Counting stops at `most`."""
    count = 0
    for use in value.uses:
        reader = use.operation
        if reader in ignored:
            continue
        if not isinstance(reader, DefinedOp) or use.index not in reader.call.shape_only:
            count += 1
            if count == most:
                break
    return count


def outer_reads(op: Operation) -> list[SSAValue]:
    """The results of other ops in its own block that an op, or an op within it, reads. Each is listed once."""
    block = op.parent
    outer: dict[SSAValue, None] = {}
    for value in values_read(op):
        if value.owner.parent is block and type(value.owner) is not Block:
            outer[value] = None
    return list(outer)


def is_unused(op: Operation) -> bool:
    for result in op.results:  # noqa: SIM110  (in half the time of `all`)
        if result.first_use is not None:
            return False
    return True


def erase_unused(ops: Sequence[Operation], may_go: Callable[[Operation], bool] = lambda op: True) -> None:
    """Erase those of `ops` that nothing reads. They are given in order, so that a whole chain goes."""
    for op in reversed(ops):
        if op.parent is not None and is_unused(op) and may_go(op):
            op.parent.erase_op(op)
