"""Follow one mesh axis from its annotations through the ops that keep it.

The search prefers the way that data flows, and steps from a reader back to its operands only for what is left over.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Operation, SSAValue


@dataclass(slots=True, eq=False)
class Node:
    """An op, with its values as the numbers of their rows."""

    op: Operation
    operands: Sequence[SSAValue]
    reads: list[int]
    results: list[int]
    """What it passes an axis on to. A write-back makes its state."""


class Search:
    """`readers` gives the ops that need a row split or partial over the axis, and `holding` the rows that are."""

    def __init__(
        self,
        makers: Mapping[int, Sequence[Node]],
        readers: Mapping[int, Sequence[Node]],
        holding: Iterable[int],
        constrained: Mapping[int, str],
    ) -> None:
        self.origins: dict[int, dict[str, Any]] = {}
        self._makers = makers
        self._readers = readers
        self._constrained = constrained
        self._unreached = set(holding)
        self._authors: dict[int, str] = {}
        self._passed: set[Node] = set()

    def start_from(self, roots: Mapping[int, str]) -> None:
        """Each root is a row, with who asked for its placement."""
        reached = [row for row in roots if row in self._unreached]
        for row in reached:
            self._reach(row, roots[row], {"by": roots[row]})
        while reached:
            reached = self._step_back(self._follow_data(reached))

    def _reach(self, row: int, author: str, origin: dict[str, Any]) -> None:
        self._unreached.remove(row)
        self._authors[row] = author
        # A pass's constraint is its own choice if the chain starts with that pass too.
        self.origins[row] = {"by": author} if self._constrained.get(row) == author else origin

    def _follow_data(self, rows: list[int]) -> list[tuple[Node, int, str]]:
        """Gives the ops met on the way that read what may be left over: each with a row, and what that is to them."""
        met: list[tuple[Node, int, str]] = []
        unreached = self._unreached
        for row in rows:
            for node in self._makers.get(row, ()):
                if not unreached.isdisjoint(node.reads):
                    met.append((node, row, "reader"))
            for node in self._readers.get(row, ()):
                if node in self._passed:
                    continue
                self._passed.add(node)
                if not unreached.isdisjoint(node.reads):
                    met.append((node, row, "peer"))
                for result in node.results:
                    if result in unreached:
                        self._reach(result, self._authors[row], {"value": row, "as": "operand"})
                        rows.append(result)
        return met

    def _step_back(self, met: Iterable[tuple[Node, int, str]]) -> list[int]:
        reached: list[int] = []
        for node, source, how in met:
            for row in node.reads:
                if row in self._unreached and node in self._readers.get(row, ()):
                    self._reach(row, self._authors[source], {"value": source, "as": how})
                    reached.append(row)
        return reached
