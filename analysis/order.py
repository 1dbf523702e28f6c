"""What runs before what: legal orders that stay close to a given one, and the positions of a block's ops."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from xdsl.ir import Block, Operation

from ..dialects.ir.program import ops_of_block
from .dataflow import producers

Node = TypeVar("Node", bound=Hashable)
Position = tuple[int, ...]


def topological_order(nodes: Sequence[Node], needs: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Of the nodes that are ready, always the first in `nodes`. So a node that comes too early is delayed."""
    index_of = {node: index for index, node in enumerate(nodes)}
    readers: list[list[int]] = [[] for _ in nodes]
    missing: list[int] = []
    for index, node in enumerate(nodes):
        needed = {index_of[other] for other in needs(node)}
        missing.append(len(needed))
        for other in needed:
            readers[other].append(index)

    ready = [index for index, count in enumerate(missing) if not count]
    order: list[Node] = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            missing[reader] -= 1
            if not missing[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        raise ValueError(f"{len(nodes) - len(order)} nodes are in a cycle, or wait for one")
    return order


def hoist_producers(block: Block) -> None:
    """Restore a legal order the other way: an op that is read too early moves up, to just before its reader."""
    placed: dict[Operation, None] = {}
    for root in block.ops:
        stack = [root]
        while stack:
            missing = [op for op in producers(stack[-1]) if op not in placed]
            if missing:
                stack += reversed(missing)
            else:
                placed.setdefault(stack.pop())
    move_to_end(block, placed)


def move_to_end(block: Block, ops: Iterable[Operation]) -> None:
    """Given all of the block's ops, this sets their order."""
    for op in ops:
        block.detach_op(op)
        block.add_op(op)


class Order:
    """Order numbers for one block. A place just after an op extends that op's number, so nothing is renumbered."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.position: dict[Operation, Position] = {op: (index,) for index, op in enumerate(ops_of_block(block))}
        self._stamp = 0

    def just_after(self, position: Position) -> Position:
        self._stamp -= 1
        return (*position, self._stamp)
