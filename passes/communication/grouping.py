"""Choose the collectives of a block that can share a message, and bring them together."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation

from ...analysis.dataflow import backward_slice, producers
from ...analysis.order import move_to_end, topological_order
from ...dialects.ir.operation import DefinedOp
from .base import is_movable


@dataclass(eq=False)
class Bucket:
    members: list[DefinedOp] = field(default_factory=list)
    size: int = 0
    is_open: bool = True


Claim = tuple[Hashable, int, int]
"""What a collective must share with the rest of its bucket, its own size, and the most that a bucket may hold."""


def plan_buckets(block: Block, divergent: frozenset[str], claim: Callable[[DefinedOp], Claim | None]) -> list[Bucket]:
    """A bucket takes members until it is full, or until an op that cannot wait needs one of its results.

    A member closes the buckets that it depends on, so no two buckets wait for each other.
    """
    ops = list(block.ops)
    above = {op: list(producers(op)) for op in ops}
    # Delaying the forward and backward passes would run later work first, and keep more values alive.
    urgent = backward_slice((op for op in ops if op.name.endswith("_grad")), producers_of=above.__getitem__)
    buckets: list[Bucket] = []
    filling: dict[Hashable, Bucket] = {}
    awaited: dict[Operation, set[Bucket]] = {}
    for op in ops:
        needs = awaited[op] = {bucket for other in above[op] for bucket in awaited[other] if bucket.is_open}
        can_move = is_movable(op, divergent)
        claimed = claim(op) if can_move and isinstance(op, DefinedOp) else None
        for bucket in filling.values() if not can_move else needs if claimed or op in urgent else ():
            bucket.is_open = False
        if claimed and isinstance(op, DefinedOp):
            key, size, limit = claimed
            bucket = filling.get(key)
            if bucket is not None and bucket.size + size > limit:
                if size > limit:  # it travels alone, and the smaller ones go on gathering
                    buckets.append(Bucket([op], size, is_open=False))
                    continue
                bucket.is_open = False
            if bucket is None or not bucket.is_open:
                bucket = filling[key] = Bucket()
                buckets.append(bucket)
            bucket.members.append(op)
            bucket.size += size
            needs.add(bucket)
    return buckets


def bring_together(block: Block, buckets: Sequence[Bucket]) -> None:
    """Each bucket goes where its last member was, and takes the earlier readers of its results along."""
    ops = list(block.ops)
    turn = {op: index for index, op in enumerate(ops)}
    units: dict[int, Sequence[Operation]] = {index: [op] for op, index in turn.items()}
    for bucket in buckets:
        last = turn[bucket.members[-1]]
        for member in bucket.members:
            del units[turn[member]]
            turn[member] = last
        units[last] = bucket.members

    def needs(index: int) -> list[int]:
        return [turn[producer] for op in units[index] for producer in producers(op)]

    order = topological_order(sorted(units), needs)
    move_to_end(block, [op for index in order for op in units[index]])
