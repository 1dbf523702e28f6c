"""Give each new op its own place, move the readers that must follow it, and notice cycles."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeGuard

from xdsl.ir import Block, Operation, SSAValue

from ..analysis.dataflow import enclosing_op
from ..analysis.order import Order, Position
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.xdsl_internals import insert_after, operands_of, uses_of
from .errors import Refusal


def producer_of(value: SSAValue) -> Operation:
    """For a value that a pattern matched or made as a result."""
    assert isinstance(value.owner, Operation)
    return value.owner


class Arrangement:
    """A trial placement of new ops. The IR changes only in `commit`."""

    def __init__(
        self, order: Order, new: Sequence[Operation], removed: set[Operation], replaced: Mapping[SSAValue, SSAValue]
    ) -> None:
        self.order = order
        self.removed = removed
        self.new = set(new)
        self.trial: dict[Operation, Position] = {}
        self.steps: list[tuple[Operation, Operation]] = []
        """Each op to insert or move, and the op that it then follows."""
        self.takes_over: dict[Operation, list[SSAValue]] = {}
        """The old values whose readers each op will have."""
        self._place(new, replaced)
        for old, value in replaced.items():
            owner = value.owner
            if self._is_here(owner):
                self.takes_over.setdefault(owner, []).append(old)
                self._push_readers(owner, old)

    def _is_here(self, op: Operation | Block) -> TypeGuard[Operation]:
        return op in self.new or op.parent is self.order.block

    def at(self, op: Operation) -> Position:
        return self.trial.get(op) or self.order.position[op]

    def _put(self, op: Operation, after: Operation) -> None:
        self.trial[op] = self.order.just_after(self.at(after))
        self.steps.append((op, after))

    def _anchors(self, new: Sequence[Operation], replaced: Mapping[SSAValue, SSAValue]) -> dict[object, Operation]:
        """For each new op, the first of the old ops that it helps to replace."""
        anchors: dict[object, Operation] = {}

        def offer(op: object, anchor: Operation) -> None:
            if op in self.new and (op not in anchors or self.at(anchor) < self.at(anchors[op])):
                anchors[op] = anchor

        for old, value in replaced.items():
            offer(value.owner, producer_of(old))
        for op in reversed(new):
            for value in operands_of(op):
                offer(value.owner, anchors[op])
        return anchors

    def _place(self, new: Sequence[Operation], replaced: Mapping[SSAValue, SSAValue]) -> None:
        """Each op goes where the first op that it replaces was, or as soon after as its operands allow."""
        anchors = self._anchors(new, replaced)
        last_at: dict[Operation, Operation] = {}
        for op in new:
            anchor = anchors[op]
            owners = [value.owner for value in operands_of(op)]
            producers = [owner for owner in owners if self._is_here(owner)]
            earliest = last_at.get(anchor, anchor)
            after = max((earliest, *producers), key=self.at)
            self._put(op, after)
            if after is earliest:
                last_at[anchor] = op

    def _readers(self, value: SSAValue) -> Iterator[Operation]:
        for user, _ in uses_of(value):
            reader = user if user in self.new else enclosing_op(user, self.order.block)
            if reader is not None and reader not in self.removed:
                yield reader

    def _push_readers(self, op: Operation, old: SSAValue) -> None:
        """Pearce and Kelly's step: only what is out of order is visited."""
        limit = self.at(op)
        waiting = [reader for reader in self._readers(old) if self.at(reader) <= limit]
        if not waiting:
            return
        early = set(waiting)
        while waiting:
            current = waiting.pop()
            if current is op:
                raise Refusal(producer_of(old), "the rewrite would make a cycle")
            if not isinstance(current, DefinedOp) and any(inner.name == "pd_op.opaque" for inner in current.walk()):
                raise Refusal(current, "it would have to move, and it may have an effect")
            for value in (*current.results, *self.takes_over.get(current, ())):
                for reader in self._readers(value):
                    if reader not in early and self.at(reader) <= limit:
                        early.add(reader)
                        waiting.append(reader)
        for reader in sorted(early, key=self.at, reverse=True):
            self._put(reader, op)

    def commit(self) -> None:
        block = self.order.block
        for op, after in self.steps:
            if op.parent is not None:
                block.detach_op(op)
            insert_after(block, op, after)
        self.order.position.update(self.trial)
