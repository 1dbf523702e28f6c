"""Ops that may go: nothing reads them, and they have no effect."""

from collections.abc import Callable, Iterable

from xdsl.ir import Block, Operation
from xdsl.transforms.dead_code_elimination import would_be_trivially_dead

from ..dialects.ir.dataflow import erase_unused, is_unused, values_read
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.program import ops_in, ops_of_block

__all__ = ["dead_ops", "erase_dead_chains", "erase_unused", "is_pure", "is_unused", "remove_dead_code"]


def is_pure(op: Operation) -> bool:
    """Whether its results are all that it does. Inputs, state, fetches, terminators and unknown ops are not pure."""
    return not op.DEFINITION.effect if isinstance(op, DefinedOp) else would_be_trivially_dead(op)


def remove_dead_code(block: Block, may_go: Callable[[Operation], bool] = is_pure) -> None:
    """Erase every unread op that `may_go`, in the block and in the regions within it."""
    for op in reversed(list(ops_of_block(block))):
        if is_unused(op) and may_go(op):
            block.erase_op(op)
            continue
        for region in op.regions:
            for inner in region.blocks:
                remove_dead_code(inner, may_go)


def dead_ops(block: Block) -> set[Operation]:
    """The ops, at any depth, on whose results no effect depends."""
    waiting: list[Operation | Block] = []
    for op in ops_in(block):
        if op.results and is_unused(op):
            waiting.append(op)
    dead: set[Operation] = set()
    while waiting:
        op = waiting.pop()
        if isinstance(op, Operation) and op not in dead and is_pure(op):
            if all(use.operation in dead for result in op.results for use in result.uses):
                dead.update(op.walk() if op.regions else [op])
                waiting += [value.owner for value in values_read(op)]
    return dead


def erase_dead_chains(ends: Iterable[Operation | Block]) -> None:
    """Erase those of `ends` that are dead, and then what only they read. Other dead code stays."""
    waiting = list(ends)
    while waiting:
        op = waiting.pop()
        if isinstance(op, Operation) and op.parent is not None and is_unused(op) and is_pure(op):
            waiting += [value.owner for value in values_read(op)]
            op.parent.erase_op(op)
