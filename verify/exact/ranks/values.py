"""What is known of a value on all ranks at once."""

from typing import NamedTuple

from xdsl.ir import Operation

from ..algebra.terms import Shape, Term, replaced

Axes = tuple[str, ...]


class Held(NamedTuple):
    """Each rank holds a shard of the term, or with `partial`, one of the parts that `kind` reduces to that shard.

    Along a dimension in which the term repeats itself, nobody can tell whether it is split. It then has its local size.
    """

    term: Term
    local: Shape
    axes: tuple[Axes, ...]
    partial: frozenset[str] = frozenset()
    kind: str = "sum"

    @staticmethod
    def whole(term: Term) -> "Held":
        return Held(term, term.shape, ((),) * len(term.shape))

    @property
    def is_whole(self) -> bool:
        return not self.partial and not any(self.axes)

    def uses(self, axis: str) -> bool:
        return axis in self.partial or any(axis in axes for axes in self.axes)

    def with_dim(self, dim: int, local: int, axes: Axes, size: int | None = None) -> "Held":
        """Only a dimension that repeats can take another `size`."""
        term = self.term if size is None else self.term.stretched(replaced(self.term.shape, dim, size))
        return Held(term, replaced(self.local, dim, local), replaced(self.axes, dim, axes), self.partial, self.kind)

    def __str__(self) -> str:
        facts = [f"split over {listed(axes)} along dimension {dim}" for dim, axes in enumerate(self.axes) if axes]
        if self.partial:
            facts.insert(0, f"a partial {self.kind} over {listed(sorted(self.partial))}")
        return " and ".join(facts) or "whole"


class Local(NamedTuple):
    """A formula in the rank's position and in the sizes of its shards."""

    term: Term


class Ids(NamedTuple):
    """Indices, less the start of the rank's shard of what they point into. `start` has their shape."""

    held: Held
    start: Term


class Fault(Exception):
    """No relation holds for a result. In `text`, {0} stands for the op's first operand, and so on.

    If it is certain, the op does something that no right program does. Otherwise the verifier merely cannot follow.
    """

    def __init__(self, text: str, is_certain: bool = False) -> None:
        self.text, self.is_certain = text, is_certain


class Lost(NamedTuple):
    """What follows from a fault. It matters only if a result of the program does."""

    op: Operation
    fault: Fault


Value = Held | Local | Ids | Lost


def listed(axes: Axes | list[str]) -> str:
    return ", ".join(axes).replace("{", "{{").replace("}", "}}")
