"""The sizes and starts of shards. A size that differs between ranks is one more unknown size."""

import math
from collections.abc import Mapping, Sequence

from ..algebra.numbers import Number, is_unknown, unknown
from ..algebra.terms import Term, Terms
from .values import Axes, Fault, Held, Local, listed


class Ranks:
    def __init__(self, terms: Terms, ways: Mapping[str, int]) -> None:
        self.terms = terms
        self.ways = ways
        self.starts: dict[Number, tuple[int, Axes]] = {}
        """The size, and the axes that cut it."""
        self.note = ""
        """What is odd about the current op, should its result turn out wrong."""
        self._routed: set[int] = set()
        self._parts: dict[int, tuple[int, str]] = {}

    def count(self, axes: Sequence[str]) -> int:
        return math.prod(self.ways[axis] for axis in axes)

    def real(self, axes: Sequence[str]) -> Axes:
        return tuple(axis for axis in axes if self.ways[axis] > 1)

    def part(self, size: int, axes: Sequence[str]) -> int:
        for axis in axes:
            if size % self.ways[axis] == 0:
                size //= self.ways[axis]
            else:
                whole, size = size, self.terms.size(("part", size, axis, self.ways[axis]))
                self._parts[size] = (whole, axis)
        return size

    def largest(self, local: int) -> int:
        """Over all ranks."""
        for part in self._parts_in(local):
            whole, axis = self._parts[part]
            most = self.largest(whole) if part in self._routed else -(-self.largest(whole) // self.ways[axis])
            local = local // part * most
        return local

    def routed(self, size: int, axes: Sequence[str], cause: object) -> int:
        """The local size of rows that lie on the ranks by their data. They are no range of the whole."""
        for axis in axes:
            whole, size = size, self.terms.size(("routed", size, axis, cause))
            self._parts[size] = (whole, axis)
            self._routed.add(size)
        return size

    def expect_in_order(self, local: int) -> None:
        for part in self._parts_in(local):
            if part in self._routed:
                raise Fault("the rows of {0} lie on the ranks by their data, so they cannot be put in order")
            self.expect_in_order(self._parts[part][0])

    def whole(self, local: int, axes: Sequence[str]) -> int:
        for axis in reversed(axes):
            part = next((part for part in self._parts_in(local) if self._parts[part][1] == axis), None)
            local = local * self.ways[axis] if part is None else local // part * self._parts[part][0]
        return local

    def _parts_in(self, local: int) -> list[int]:
        return [part for part in self._parts if local % part == 0] if is_unknown(local) else []

    def varying(self, local: int) -> Axes:
        """The axes along which a size differs, major first."""
        found: list[str] = []
        for part in self._parts_in(local):
            whole, axis = self._parts[part]
            found += [*self.varying(whole), axis] * (1 + (local % part**2 == 0))
        return tuple(found)

    def start(self, size: int, axes: Axes) -> Number:
        number = unknown(("start", size, axes)) if axes else 0
        self.starts[number] = (size, axes)
        return number

    def is_size(self, number: Number) -> bool:
        """Whether it is a known multiple of a product of sizes."""
        return not is_unknown(self.terms.without_sizes(number))

    def from_formula(self, term: Term) -> Held | Local:
        """A formula may turn out to be the same on all ranks."""
        is_number = math.prod(term.shape) == 1 and self.is_size(term.scale)
        return Held.whole(term) if is_number and not self.varying(term.scale.numerator) else Local(term)

    def settled(self, held: Held) -> Held:
        """A dimension that repeats forgets its split, but for what its local size shows."""
        term = held.term
        for dim, stored in enumerate(term.stored):
            if stored == 1 and (held.axes[dim] or held.local[dim] != term.shape[dim] or is_unknown(held.local[dim])):
                local = held.local[dim]
                axes = self.varying(local)
                held = held.with_dim(dim, local, ())
                if len(set(axes)) < len(axes) or any(map(held.uses, axes)):
                    raise Fault(f"the verifier cannot follow two sizes that both differ along {listed(axes)}")
                held = held.with_dim(dim, local, axes, self.whole(local, axes))
        return held

    def as_partial(self, held: Held, axis: str, kind: str) -> Held:
        """The same values on each rank, read as the parts of a reduction over the axis."""
        if axis in held.partial and held.kind == kind:
            return held
        if held.partial and held.kind != kind:
            raise Fault(f"{{0}} is {held}, which is no {kind}", is_certain=axis in held.partial)
        dim = next((dim for dim, axes in enumerate(held.axes) if axis in axes), None)
        if dim is not None:
            held = self._summed_along(held, dim, axis, kind)
        elif kind == "sum":
            self.note = f"is the same on all ranks along {listed([axis])}, so it counts {self.ways[axis]} times"
            held = held._replace(term=held.term.times(self.ways[axis]))
        elif kind == "prod":
            raise Fault("the verifier cannot follow a product of equal values")
        return held._replace(partial=held.partial | {axis}, kind=kind)

    def _summed_along(self, held: Held, dim: int, axis: str, kind: str) -> Held:
        """Shards of one element are also the parts of their sum."""
        if held.local[dim] != 1 or kind != "sum":
            raise Fault(f"{{0}} is {held}, so the ranks along {listed([axis])} hold no parts of one {kind}", True)
        shape, axes = held.term.shape, held.axes[dim]
        apart = self.terms.reshape(held.term, [*shape[:dim], *(self.ways[own] for own in axes), *shape[dim + 1 :]])
        total = self.terms.sum(apart, [dim + axes.index(axis)])
        term = self.terms.reshape(total, [*shape[:dim], shape[dim] // self.ways[axis], *shape[dim + 1 :]])
        return held._replace(term=term).with_dim(dim, 1, tuple(own for own in axes if own != axis))

    def placed(self, term: Term, axes: Sequence[Axes], partial: Sequence[tuple[str, str]] = ()) -> Held:
        """An input or a state, as the program declares it."""
        axes = tuple(map(self.real, axes))
        kinds = {axis: kind for axis, kind in partial if self.ways[axis] > 1}
        local = tuple(self.part(size, own) for size, own in zip(term.shape, axes))
        return Held(term, local, axes, frozenset(kinds), next(iter(kinds.values()), "sum"))

    def fitted(self, held: Held, like: Held) -> Held:
        """The same values on each rank, described with the splits of `like`."""
        given = held
        if not held.partial <= like.partial or len(held.local) != len(like.local):
            raise _misfit(given, like)
        for axis in sorted(like.partial):
            held = self.as_partial(held, axis, like.kind)
        for dim, (axes, local) in enumerate(zip(like.axes, like.local)):
            self.expect_in_order(held.local[dim])
            if held.term.stored[dim] == 1 and held.local[dim] == local:
                held = held.with_dim(dim, local, axes, like.term.shape[dim])
        if held.axes != like.axes:
            raise _misfit(given, like)
        return held


def _misfit(held: Held, like: Held) -> Fault:
    return Fault(f"{{0}} is {held}, but it must be {like}", is_certain=True)
