"""Dynamic sizes, and what ops reveal of them."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from ....dialects.define.call import Call
from ....dialects.types import DYNAMIC, Meta, meta
from ..algebra.nodes import Node
from ..algebra.numbers import Number, is_unknown
from ..algebra.terms import Shape, Term, Terms


class SameSize(Exception):
    """A dynamic size of an input must equal another size. The walk starts again, knowing that."""

    def __init__(self, size: int, equal: int) -> None:
        self.size, self.equal = size, equal


def meta_with(shape: Sequence[int], like: Meta) -> Meta:
    if shape == like.shape:
        return like
    return meta([DYNAMIC if is_unknown(size) else size for size in shape], like.dtype)


class Sizes:
    def __init__(self, terms: Terms, equalities: Mapping[int, int]) -> None:
        self.terms = terms
        self._equalities = equalities
        self.of_inputs: list[int] = []
        self.may_learn = True
        """Only the first program may say which inputs are valid."""
        self.seen: dict[Node, set[Shape]] = {}
        """The shapes in which the first program has each node."""
        self.all_seen: set[Shape] = set()
        self.is_watching = True
        self.counted: dict[int, Number] = {}
        """For the size of a selection, the sum of its mask."""

    def see(self, x: Term) -> Term:
        if self.is_watching:
            self.seen.setdefault(x.node, set()).add(x.shape)
            self.all_seen.add(x.shape)
        return x

    def of_input(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        """Call this for every input before any other size is made, so that each walk draws the same numbers."""
        sizes = [self.terms.size((name, dim)) if size == DYNAMIC else size for dim, size in enumerate(shape)]
        self.of_inputs += [size for size in sizes if is_unknown(size) and size not in self.of_inputs]
        return tuple(map(self._known, sizes))

    def _known(self, size: int) -> int:
        for old, new in self._equalities.items():
            while size and size % old == 0:
                size = size // old * new
        return size

    def of_number(self, number: Number) -> int:
        """A size that the program computes. It stays as it is if it is a product of sizes."""
        if not is_unknown(number):
            return int(number)
        rest = self.terms.without_sizes(number)
        return int(number) if rest.denominator == 1 and rest > 0 and not is_unknown(rest) else self.terms.size(number)

    def learn(self, first: int, second: int) -> None:
        quotient = Fraction(first, second)
        sides = sorted([quotient.numerator, quotient.denominator], key=lambda size: size not in self.of_inputs)
        rest = Fraction(sides[1], math.gcd(sides[1], math.prod(self.of_inputs)))
        if self.may_learn and sides[0] in self.of_inputs and not is_unknown(rest):
            raise SameSize(*sides)

    def resized(self, x: Term, shape: Sequence[int]) -> Term:
        """The same elements, under another name for their shape."""
        if all(stored == 1 or old == new for stored, old, new in zip(x.stored, x.shape, shape, strict=True)):
            return x.stretched(shape)
        return self.reshaped(x, shape)

    def reshaped(self, x: Term, shape: Sequence[int]) -> Term:
        old, new = math.prod(x.shape), math.prod(shape)
        if old == new or x.is_uniform or not new:
            return self.see(self.terms.reshape(x, shape) if new else self.terms.constant(0, shape))
        self.learn(old, new)
        flat = self.terms.reshape(x, [old])._replace(scale=1)
        return self.terms.atom(("resized",), [flat], shape).times(x.scale)

    def agreed(self, call: Call, operands: Sequence[Term]) -> Sequence[Term]:
        """Dynamic sizes that an op pairs are taken to be equal, and neither a broadcast 1."""
        relation = call.relation
        if relation is None or all(tensor.is_static for tensor in call.metas):
            return operands
        chosen: dict[int, int] = {}
        for x, factors in zip(operands, relation.operands):
            for size, factor in zip(x.shape, factors):
                if not relation.factors[factor].divides:
                    if chosen.setdefault(factor, size) != size and size:
                        self.learn(size, chosen[factor] or size)
                    chosen[factor] = min(size, chosen[factor])
        shapes = [
            tuple(chosen.get(factor, size) for size, factor in zip(x.shape, factors))
            for x, factors in zip(operands, relation.operands)
        ]
        return [x if shape == x.shape else self.resized(x, shape) for x, shape in zip(operands, shapes)]
