"""The numbered values. Each is a flat array: a sum or a product of others, or an atom that algebra cannot open."""

import math
import random
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .monomials import Factor, Monomial, canonical, substituted, with_one_apart
from .numbers import Number, ratio, simplest, unknown

_MODULUS = (1 << 61) - 1
_MOST_CANDIDATES = 8
_MOST_FACTORS = 800
"""These bound the search for one identity. What it does not find stays two values, which is never wrong."""

_WATCHED = frozenset({"log", "positions", "later"})

Polynomial = dict[Monomial, Number]


@dataclass(eq=False, slots=True)
class Node:
    number: int
    size: int
    height: int
    fingerprint: tuple[int, int]
    """Its value modulo a prime, at two points, if every tensor were one number. Multiples have the same quotient."""
    inverse: tuple[int, int] = (1, 1)
    """Stands for its reciprocal. Of a sum that is a new number, or else every softmax would have a gradient of 0."""
    head: Any = None
    """Of an atom, the function. It is a tuple that starts with a name."""
    operands: tuple[Any, ...] = ()
    terms: tuple["Scaled", ...] = ()
    product: Monomial | None = None
    summands: frozenset[str] = frozenset()
    """Which of the `_WATCHED` atoms it is a sum or a view of."""

    @property
    def is_atom(self) -> bool:
        return self.product is None and not self.terms

    @property
    def is_view(self) -> bool:
        return self.product is not None and self.product.is_view


class Scaled(NamedTuple):
    scale: Number
    node: Node


class Nodes:
    """A value that equals a multiple of an earlier one is given as that. A value of one element is a number."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._by_key: dict[Hashable, Scaled] = {}
        self._by_fingerprint: dict[tuple[int, int], list[Node]] = {}
        self.all: list[Node] = []
        self.one = self._new(1, 0, (1, 1), product=Monomial(0, (), ()))
        self.zero = Scaled(0, self.one)

    def atom(self, head: tuple[Any, ...], operands: tuple[Any, ...], size: int) -> Scaled:
        """Each operand is a tuple of a scale, a node, and whatever else tells it from others."""
        key = (head, operands, size)
        found = self._by_key.get(key)
        if found is None:
            height = 1 + max((operand[1].height for operand in operands), default=0)
            a, b = self._draw()
            both = pow(a * b, -1, _MODULUS)
            inverse = b * both % _MODULUS, a * both % _MODULUS
            node = self._new(size, height, (a, b), inverse=inverse, head=head, operands=operands)
            node.summands = _WATCHED & {head[0]}
            found = self._by_key[key] = self._settled(node)
        return found

    def part(self, kind: str, node: Node, size: int, start: int, length: int, inner: int) -> Scaled:
        """To "take" a range of an axis, or to "put" it among zeros, is a product with a matrix of 0 and 1."""
        head = (kind, size * inner, start * inner, length * inner)
        found = self._by_key.get((head, node))
        if found is None:
            block = math.gcd(size, start, length)  # so that all ways to cut one range have one matrix
            size, start, length, inner = size // block, start // block, length // block, inner * block
            old, new = (size, length) if kind == "take" else (length, size)
            matrix = self.atom(("selection", kind, size, start, length), (), size * length).node
            sizes = {label: n for label, n in enumerate([node.size // (old * inner), old, new, inner]) if n > 1}
            own, chosen, out = (
                tuple(label for label in labels if label in sizes)
                for labels in ((0, 1, 3), (1, 2) if kind == "take" else (2, 1), (0, 2, 3))
            )
            factors = [Factor(matrix.number, 1, chosen), *[Factor(node.number, 1, own)] * (node.size > 1)]
            made = self._of_monomial(canonical(out, factors, sizes)[1])
            made.head, made.operands = head, (Scaled(1, node),)
            found = self._by_key[head, node] = self._settled(made)
        return found

    def summands_of(self, node: Node, name: str) -> Polynomial:
        """Multiplied out as far as it takes to lay bare the atoms of that name, if it has any."""
        polynomial: Polynomial = {Monomial.of_node(node.number, node.size): 1} if name in node.summands else {}
        waiting = [node]
        while waiting:
            node = waiting.pop()
            is_ones = node.product is not None and not node.product.factors
            if is_ones or (name in node.summands and not node.is_atom):
                polynomial = self.opened(polynomial, node)
                waiting += [term.node for term in node.terms]
                waiting += [self.all[factor.node] for factor in node.product.factors] if node.product else []
        return polynomial

    def sum(self, terms: Iterable[Scaled]) -> Scaled:
        """Of nodes of one size."""
        totals: dict[Node, Number] = {}
        for scale, node in terms:
            totals[node] = totals[node] + scale if node in totals else scale
        kept = [Scaled(simplest(scale), node) for node, scale in totals.items() if scale]
        if len(kept) < 2:
            return kept[0] if kept else self.zero
        kept.sort(key=lambda term: term.node.number)
        first = kept[0].scale
        key = tuple([Scaled(ratio(scale, first), node) for scale, node in kept])
        found = self._by_key.get(key)
        if found is None:
            weights = [_modular(scale) for scale, _ in key]
            a, b = (sum(w * node.fingerprint[i] for w, (_, node) in zip(weights, key)) % _MODULUS for i in (0, 1))
            height = 1 + max(node.height for _, node in key)
            node = self._new(key[0].node.size, height, (a, b), inverse=self._draw(), terms=key)
            node.summands = node.summands.union(*(node.summands for _, node in key))
            found = self._by_key[key] = self._settled(node)
        return Scaled(simplest(first * found.scale), found.node)

    def product(self, monomial: Monomial) -> Scaled:
        found = self._by_key.get(monomial)
        if found is None:
            found = self._by_key[monomial] = self._new_product(monomial)
        return found

    def _new_product(self, monomial: Monomial) -> Scaled:
        for index, factor in enumerate(monomial.factors):
            inner = self.all[factor.node]
            is_simple = (
                inner.product and not inner.head and not inner.product.has_sum and len(inner.product.factors) < 2
            )
            if is_simple and inner.product and (seen := substituted(monomial, index, inner.product)):
                repeats, through = seen
                scale, node = self.product(through)
                return Scaled(scale * repeats, node)
        if not monomial.sizes and not monomial.factors:
            return Scaled(1, self.one)
        if found := self._divided_late(monomial):
            return found
        inners = [self.all[factor.node] for factor in monomial.factors]
        if monomial.is_view and inners and len(monomial.sizes) == 1:
            return Scaled(1, inners[0])
        return self._settled(self._of_monomial(monomial))

    def _of_monomial(self, monomial: Monomial) -> Node:
        inners = [self.all[factor.node] for factor in monomial.factors]
        size, height = math.prod(monomial.sizes[: monomial.free]), 1 + max((x.height for x in inners), default=0)
        inverse = self._draw() if monomial.has_sum else _fingerprint(inners, monomial, -1)
        node = self._new(size, height, _fingerprint(inners, monomial, 1), inverse=inverse, product=monomial)
        if monomial.is_view and inners:
            node.summands = inners[0].summands
        return node

    def _divided_late(self, monomial: Monomial) -> Scaled | None:
        """The sum of quotients by one divisor, as the quotient of a sum. So a softmax adds up to 1."""
        inner = self.all[monomial.factors[0].node].product if len(monomial.factors) == 1 else None
        if not monomial.has_sum or inner is None or inner.has_sum or monomial.factors[0].power != 1:
            return None
        repeats, opened = substituted(monomial, 0, inner) or (0, monomial)
        free, sizes = tuple(range(opened.free)), dict(enumerate(opened.sizes))
        divisors = [x for x in opened.factors if x.power < 0 and set(x.labels) == set(free)]
        others = [x for x in opened.factors if x not in divisors]
        if not divisors or not others or not free:
            return None
        scale, total = self.product(canonical(free, others, sizes)[1])
        factors = [Factor(total.number, 1, free), *divisors]
        own, node = self.product(canonical(free, factors, {label: sizes[label] for label in free})[1])
        return Scaled(simplest(repeats * scale * own), node)

    def _draw(self) -> tuple[int, int]:
        return self._random.getrandbits(60) | 1, self._random.getrandbits(60) | 1

    def _new(self, size: int, height: int, fingerprint: tuple[int, int], **form: Any) -> Node:
        self.all.append(Node(len(self.all), size, height, fingerprint, **form))
        return self.all[-1]

    def _settled(self, node: Node) -> Scaled:
        scale, node = self._earlier(node)
        return Scaled(scale * unknown(node.number), self.one) if node.size == 1 else Scaled(scale, node)

    def _earlier(self, node: Node) -> Scaled:
        a, b = node.fingerprint
        reciprocal = node.inverse[1] if node.is_atom else pow(b or 1, -1, _MODULUS)
        candidates = self._by_fingerprint.setdefault((node.size, a * reciprocal % _MODULUS), [])
        for candidate in candidates[:_MOST_CANDIDATES] if a else ():
            if self._viewed(candidate) is not self._viewed(node) and (scale := self._ratio(node, candidate)):
                return Scaled(scale, candidate)
        candidates.append(node)
        return Scaled(1, node)

    def _viewed(self, node: Node) -> Node:
        is_view = node.product is not None and node.is_view and node.product.factors
        return self.all[node.product.factors[0].node] if is_view and node.product else node

    def _ratio(self, first: Node, second: Node) -> Number | None:
        """Multiply both out, the latest node that only one side has first, until they are proportional."""
        sides: list[Polynomial] = [{Monomial.of_node(node.number, node.size): 1} for node in (first, second)]
        effort = 0
        while effort < _MOST_FACTORS:
            if (found := _proportion(*sides)) is not None:
                return found
            left, right = ({factor.node for monomial in side for factor in monomial.factors} for side in sides)
            if left == right:
                return None
            latest = max(
                (self.all[number] for number in left ^ right), key=lambda x: (x.height, not x.is_atom, x.number)
            )
            side = int(latest.number in right)
            opened = sides[side] if latest.is_atom else self.opened(sides[side], latest)
            if opened == sides[side]:
                return None  # no earlier node can hold it
            effort += sum(len(monomial.factors) + 1 for monomial in opened)
            sides[side] = opened
        return None

    def opened(self, polynomial: Polynomial, node: Node) -> Polynomial:
        """With the node's definition in its place, once in each monomial that allows it."""
        total: Polynomial = {}
        for monomial, scale in polynomial.items():
            index = next((i for i, factor in enumerate(monomial.factors) if factor.node == node.number), None)
            terms = None if index is None else _multiplied_out(monomial, index, node)
            for term, share in terms or [(monomial, 1)]:
                total[term] = total.get(term, 0) + scale * share
        return {monomial: scale for monomial, scale in total.items() if scale}


def _fingerprint(nodes: Sequence[Node], monomial: Monomial, sign: int) -> tuple[int, int]:
    a = b = 1
    for node, (_, power, _) in zip(nodes, monomial.factors):
        first, second = node.fingerprint if power * sign > 0 else node.inverse
        a, b = a * first ** abs(power) % _MODULUS, b * second ** abs(power) % _MODULUS
    return a, b


def _multiplied_out(monomial: Monomial, index: int, node: Node) -> Sequence[tuple[Monomial, Number]] | None:
    definition: list[tuple[Number, Monomial]] = [(1, node.product)] if node.product else []
    definition += [(scale, Monomial(1, (node.size,), (Factor(x.number, 1, (0,)),))) for scale, x in node.terms]
    if node.terms or definition[0][1].has_sum:
        if monomial.factors[index].power < 0:
            return None
        monomial = with_one_apart(monomial, index)
    terms: list[tuple[Monomial, Number]] = []
    for scale, part in definition:
        found = substituted(monomial, index, part)
        if found is None:
            return None
        terms.append((found[1], scale * found[0]))
    return terms


def _proportion(left: Polynomial, right: Polynomial) -> Number | None:
    if left.keys() != right.keys():
        return None
    ratios = {ratio(scale, right[monomial]) for monomial, scale in left.items()}
    return ratios.pop() if len(ratios) == 1 else None


def _modular(number: Number) -> int:
    return number.numerator * pow(number.denominator, -1, _MODULUS) % _MODULUS
