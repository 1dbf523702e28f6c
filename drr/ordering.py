"""Give each new op its own place, move the readers that must follow it, and notice cycles."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from ..analysis.dataflow import enclosing_op
from ..analysis.order import Order, Position
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.xdsl_internals import insert_after, operands_of


class Refusal(Exception):
    """A match cannot be rewritten. Nothing has changed."""

    def __init__(self, op: Operation, cause: str) -> None:
        super().__init__(cause)
        self.op, self.cause = op, cause


class Arrangement:
    """A trial placement of new ops. The IR changes only in `commit`."""

    def __init__(
        self, order: Order, new: Sequence[Operation], removed: set[Operation], replaced: Mapping[SSAValue, SSAValue]
    ) -> None:
        self.order, self.removed, self.new = order, removed, set(new)
        self.trial: dict[Operation, Position] = {}
        self.steps: list[tuple[Operation, Operation]] = []
        self.takes_over: dict[Operation, list[SSAValue]] = {}
        self._place(new, replaced)
        for old, value in replaced.items():
            if isinstance(value.owner, Operation) and (value.owner in self.new or value.owner.parent is order.block):
                self.takes_over.setdefault(value.owner, []).append(old)
                self._push_readers(value.owner, old)

    def at(self, op: Operation) -> Position:
        return self.trial.get(op) or self.order.position[op]

    def _put(self, op: Operation, after: Operation) -> None:
        self.trial[op] = self.order.just_after(self.at(after))
        self.steps.append((op, after))

    def _place(self, new: Sequence[Operation], replaced: Mapping[SSAValue, SSAValue]) -> None:
        """Each op goes where the first op that it replaces was, or as soon after as its operands allow."""
        anchors: dict[object, Operation] = {}

        def anchor(op: object, at: Operation) -> None:
            if op in self.new and (op not in anchors or self.at(at) < self.at(anchors[op])):
                anchors[op] = at

        for old, value in replaced.items():
            anchor(value.owner, old.owner)  # pyright: ignore[reportArgumentType]
        for op in reversed(new):
            for value in operands_of(op):
                anchor(value.owner, anchors[op])
        tails: dict[Operation, Operation] = {}
        for op in new:
            owners: list[Any] = [value.owner for value in operands_of(op)]
            above = [owner for owner in owners if owner in self.new or owner.parent is self.order.block]
            tail = tails.get(anchors[op], anchors[op])
            after = max((tail, *above), key=self.at)
            self._put(op, after)
            if after is tail:
                tails[anchors[op]] = op

    def _readers(self, value: SSAValue) -> Iterator[Operation]:
        for use in value.uses:
            reader = use.operation if use.operation in self.new else enclosing_op(use.operation, self.order.block)
            if reader is not None and reader not in self.removed:
                yield reader

    def _push_readers(self, op: Operation, old: SSAValue) -> None:
        """Pearce and Kelly's step: only what is out of order is visited."""
        limit = self.at(op)
        waiting = [reader for reader in self._readers(old) if self.at(reader) <= limit]
        early = set(waiting)
        while waiting:
            current = waiting.pop()
            if current is op:
                raise Refusal(old.owner, "the rewrite would make a cycle")  # pyright: ignore[reportArgumentType]
            if not isinstance(current, DefinedOp) and any(inner.name == "pd_op.opaque" for inner in current.walk()):
                raise Refusal(current, "it would have to move, and it may have an effect")
            for value in (*current.results, *self.takes_over.get(current, ())):
                for reader in self._readers(value):
                    if reader not in early and self.at(reader) <= limit:
                        early.add(reader)
                        waiting.append(reader)
        for reader in sorted(early, key=self.at, reverse=True) if early else ():
            self._put(reader, op)

    def commit(self) -> None:
        block = self.order.block
        for op, after in self.steps:
            if op.parent is not None:
                block.detach_op(op)
            insert_after(block, op, after)
        self.order.position.update(self.trial)
