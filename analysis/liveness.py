"""How long each value is needed. Reading only its shape does not keep a tensor's data alive."""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import accumulate

from xdsl.ir import Block, Operation, SSAValue

from ..dialects.ir.program import ops_of_block
from .dataflow import data_read


def last_readers(
    ops: Iterable[Operation], reads: Callable[[Operation], Iterable[SSAValue]] = data_read
) -> dict[SSAValue, Operation]:
    """For each value that the ops read, the last of them that does."""
    return {value: op for op in ops for value in reads(op)}


class Lifetimes:
    """When the values of a block, and of the blocks within it, can be freed. It holds for every rank and step."""

    def __init__(self, block: Block, consumed: Iterable[SSAValue] = (), handed_over: Iterable[SSAValue] = ()) -> None:
        """The block is the last to read the outer values `consumed`. Its terminator does not keep `handed_over`."""
        self.dying: dict[Operation | Block, list[SSAValue]] = {}
        """The values that are not needed after an op. Under a block: its arguments that nothing reads."""
        self._add(block, consumed, set(handed_over))

    def _add(self, block: Block, consumed: Iterable[SSAValue] = (), handed_over: Container[SSAValue] = ()) -> None:
        ops = list(ops_of_block(block))
        last = last_readers(ops[:-1])
        for terminator in ops[-1:]:
            last |= {value: terminator for value in data_read(terminator) if value not in handed_over}
        for argument in (*block.args, *consumed):
            self.dying.setdefault(last.get(argument, block), []).append(argument)
        for op in ops:
            for result in op.results:
                self.dying.setdefault(last.get(result, op), []).append(result)
            for region in op.regions:
                for inner in region.blocks:
                    self._add(inner)


def live_at_cuts(ops: Sequence[Operation], size_of: Callable[[SSAValue], int]) -> list[int]:
    """For a cut just before each op, and one at the end: the size of all that ops before it make for ops after it."""
    position = {op: index for index, op in enumerate(ops)}
    last = last_readers(ops)
    changes = [0] * (len(ops) + 1)
    for index, op in enumerate(ops):
        for result in op.results:
            if result in last:
                size = size_of(result)
                changes[index + 1] += size
                changes[position[last[result]] + 1] -= size
    return list(accumulate(changes))
