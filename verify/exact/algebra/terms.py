"""Tensors as multiples of nodes, with shapes and broadcasting, and the few operations that algebra understands."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple, TypeVar

from .monomials import Factor, Monomial, canonical
from .nodes import Node, Nodes, Scaled
from .numbers import Number, ratio, simplest, to_the, unknown_size

Shape = tuple[int, ...]
Head = tuple[Any, ...]
_MOST_PARTS = 4
_T = TypeVar("_T")


class Term(NamedTuple):
    scale: Number
    node: Node
    shape: Shape
    stored: Shape
    """The node's shape: 1 along the dimensions in which the tensor repeats itself."""

    @property
    def is_uniform(self) -> bool:
        """Whether every element is `scale`."""
        return self.node.size == 1

    def times(self, number: Number) -> "Term":
        if number == 1:
            return self
        return Term(simplest(self.scale * number), self.node, self.shape, self.stored)

    def over(self, number: Number) -> "Term":
        return self if number == 1 else Term(ratio(self.scale, number), self.node, self.shape, self.stored)

    def stretched(self, shape: Sequence[int]) -> "Term":
        """Broadcast. A dimension that repeats may also shrink."""
        stored = (1,) * (len(shape) - len(self.shape)) + self.stored
        assert all(own in (1, size) for own, size in zip(stored, shape, strict=True)), (self.shape, shape)
        return Term(self.scale, self.node, tuple(shape), stored)


def broadcast(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold the same elements in two shapes. Those of size 1 are left out."""
    sides = [[dim for dim, size in enumerate(shape) if size != 1][::-1] for shape in (old, new)]
    groups: list[tuple[list[int], list[int]]] = []
    counts = [1, 1]
    while sides[0] or sides[1]:
        if counts[0] == counts[1]:
            groups.append(([], []))
        side = int(counts[1] < counts[0])
        groups[-1][side].append(sides[side].pop())
        counts[side] *= (old, new)[side][groups[-1][side][-1]]
    return groups


class Terms:
    """Two terms of one `Terms` that compare equal are equal tensors, whatever the atoms stand for."""

    def __init__(self) -> None:
        self.nodes = Nodes()
        self._sizes: dict[Hashable, int] = {}

    def size(self, name: Hashable) -> int:
        """A size that is known only when the program runs."""
        if name not in self._sizes:
            self._sizes[name] = unknown_size(len(self._sizes))
        return self._sizes[name]

    def known_size(self, name: Hashable) -> int | None:
        return self._sizes.get(name)

    def without_sizes(self, number: Number) -> Number:
        """What is left of a product when the unknown sizes are taken out."""
        numerator = number.numerator
        for size in self._sizes.values():
            while numerator and numerator % size == 0:
                numerator //= size
        return ratio(numerator, number.denominator)

    def constant(self, value: Number, shape: Sequence[int] = ()) -> Term:
        return Term(0 if 0 in shape else value, self.nodes.one, tuple(shape), (1,) * len(shape))

    def _term(self, found: Scaled, scale: Number, shape: Shape, stored: Shape) -> Term:
        scale = found.scale if scale == 1 else simplest(scale * found.scale)
        product = found.node.product
        if not scale or (product is not None and not product.factors):
            return self.constant(scale, shape)
        return Term(scale, found.node, shape, stored)

    def like(self, x: Term, found: Scaled) -> Term:
        """Another node of the same size, in the shape of x."""
        return self._term(found, 1, x.shape, x.stored)

    def atom(self, head: Head, operands: Sequence[Term], shape: Sequence[int]) -> Term:
        shape = tuple(shape)
        if 0 in shape:
            return self.constant(0, shape)
        return self._term(self.nodes.atom(head, tuple(operands), math.prod(shape)), 1, shape, shape)

    def pointwise(self, head: Head, operands: Sequence[Term]) -> Term:
        """A function that each element of the result gets from the same elements of the operands."""
        shape, stored = broadcast(*(x.shape for x in operands)), broadcast(*(x.stored for x in operands))
        if 0 in shape:
            return self.constant(0, shape)
        flat = tuple(Scaled(x.scale, x.node) if x.is_uniform else self._filled(x, stored) for x in operands)
        return self._term(self.nodes.atom(head, flat, math.prod(stored)), 1, shape, stored)

    def _filled(self, x: Term, stored: Shape) -> Scaled:
        """With the repetitions that make up that shape."""
        if x.node.size == math.prod(stored):
            return Scaled(x.scale, x.node)
        own = x.stretched(stored).stored
        sizes = {dim: size for dim, size in enumerate(stored) if size != 1}
        factors = [] if x.is_uniform else [Factor(x.node.number, 1, tuple(dim for dim in sizes if own[dim] != 1))]
        scale, node = self.nodes.product(canonical(tuple(sizes), factors, sizes)[1])
        return Scaled(simplest(x.scale * scale), node)

    def filled(self, x: Term, stored: Shape | None = None) -> Term:
        """The same tensor, with its repetitions inside the node."""
        stored = x.shape if stored is None else stored
        return Term(*self._filled(x, stored), x.shape, stored)

    def repeated_further(self, x: Term, dim: int, factor: Number) -> Term | None:
        """If a dimension is copies of a shorter one, as after a reshape of a broadcast: with more such copies."""
        product, before = x.node.product, math.prod(x.stored[:dim])
        if product is None or x.node.head or x.stored[dim] == 1:
            return None
        read = {label for each in product.factors for label in each.labels}
        for label, count in enumerate(product.sizes[: product.free]):
            is_major = math.prod(product.sizes[:label]) == before and x.stored[dim] % count == 0
            if is_major and label not in read and (count * factor).denominator == 1:
                longer = product._replace(sizes=replaced(product.sizes, label, int(count * factor)))
                size = int(x.stored[dim] * factor)
                shape, stored = replaced(x.shape, dim, size), replaced(x.stored, dim, size)
                return self._term(self.nodes.product(longer), x.scale, shape, stored)
        return None

    def are_equal(self, a: Term, b: Term) -> bool:
        if a == b or a.shape != b.shape:
            return a == b
        stored = broadcast(a.stored, b.stored)
        return a.stored != b.stored and self._filled(a, stored) == self._filled(b, stored)

    def add(self, *terms: Term) -> Term:
        shape = broadcast(*(x.shape for x in terms))
        kept = [x for x in terms if x.scale]
        if not kept or 0 in shape:
            return self.constant(0, shape)
        stored = broadcast((1,) * len(shape), *(x.stored for x in kept))
        if len(kept) > 1 and kept[0].node.terms and (found := self._added_in_parts(kept, shape)):
            return found
        return self._term(self.nodes.sum([self._filled(x, stored) for x in kept]), 1, shape, stored)

    def contract(
        self,
        operands: Sequence[tuple[Term, Sequence[int]]],
        out: Sequence[int | None],
        sizes: Mapping[int, int],
        power: int = 1,
    ) -> Term:
        """As `einsum`, with a label for each dimension. The labels of `sizes` that `out` lacks are summed over."""
        if power == 1 and (found := self._contracted_in_parts(operands, out, sizes)):
            return found
        shape = tuple(1 if label is None else sizes[label] for label in out)
        scale: Number = 1
        factors: list[Factor] = []
        for x, labels in operands:
            scale = x.scale if scale == 1 else scale * x.scale
            if not x.is_uniform:
                own = tuple([label for label, size in zip(labels, x.stored) if size != 1])
                factors.append(Factor(x.node.number, power, own))
        if not scale or 0 in sizes.values():
            return self.constant(0, shape)
        used = {label for factor in factors for label in factor.labels}
        stored = tuple(size if label in used else 1 for label, size in zip(out, shape))
        kept = {label: size for label, size in sizes.items() if label in used or (size != 1 and label not in out)}
        repeats, monomial = canonical(tuple(x for x in out if x is not None and x in used), factors, kept)
        made = self._total_of_parts(monomial) or self.nodes.product(monomial)
        return self._term(made, to_the(scale, power) * repeats, shape, stored)

    def multiply(self, *terms: Term) -> Term:
        shape = broadcast(*(x.shape for x in terms))
        labels = range(len(shape))
        return self.contract([(x, labels[len(shape) - len(x.shape) :]) for x in terms], labels, dict(enumerate(shape)))

    def power(self, x: Term, exponent: int) -> Term:
        if not x.scale and exponent < 0:
            return self.pointwise(("power", exponent), [x])
        labels = range(len(x.shape))
        return self.contract([(x, labels)], labels, dict(enumerate(x.shape)), exponent)

    def sum(self, x: Term, axes: Sequence[int]) -> Term:
        """The axes stay, with a size of 1."""
        labels = range(len(x.shape))
        return self.contract([(x, labels)], [None if dim in axes else dim for dim in labels], dict(enumerate(x.shape)))

    def reshape(self, x: Term, shape: Sequence[int]) -> Term:
        shape = tuple(shape)
        if x.is_uniform:
            return self.constant(x.scale, shape)
        if x.stored == x.shape:
            return Term(x.scale, x.node, shape, shape)
        old, new = list(x.shape), list(shape)
        for old_dims, new_dims in reshape_groups(x.shape, shape):
            if all(x.stored[dim] == 1 for dim in old_dims):
                old = [1 if dim in old_dims else size for dim, size in enumerate(old)]
                new = [1 if dim in new_dims else size for dim, size in enumerate(new)]
        return Term(*self._filled(x, tuple(old)), shape, tuple(new))

    def take(self, x: Term, axis: int, start: int, length: int) -> Term:
        """A range of one axis."""
        shape = replaced(x.shape, axis, length)
        if x.stored[axis] == 1 or length == x.shape[axis]:
            return x.stretched(shape)
        if not length:
            return self.constant(0, shape)
        inner, stored = math.prod(x.stored[axis + 1 :]), replaced(x.stored, axis, length)
        found = self._part_taken(x.node, x.shape[axis] * inner, start * inner, length * inner)
        found = found or self.nodes.part("take", x.node, x.shape[axis], start, length, inner)
        return self._term(found, x.scale, shape, stored)

    def put(self, x: Term, axis: int, start: int, size: int) -> Term:
        """With zeros around it, so that one axis has this size."""
        shape, length = replaced(x.shape, axis, size), x.shape[axis]
        if length == size or not x.scale:
            return x.stretched(shape)
        inner, stored = math.prod(x.stored[axis + 1 :]), replaced(x.stored, axis, size)
        scale, node = self._filled(x, replaced(x.stored, axis, length))
        return self._term(self.nodes.part("put", node, size, start, length, inner), scale, shape, stored)

    def concat(self, parts: Sequence[Term], axis: int) -> Term:
        size = sum(part.shape[axis] for part in parts)
        if all(part.is_uniform and part.scale == parts[0].scale for part in parts):
            return parts[0].stretched(replaced(parts[0].shape, axis, size))
        stored = broadcast(*(replaced(part.stored, axis, 1) for part in parts))
        placed: list[Term] = []
        start = 0
        for part in parts:
            placed.append(self.put(self.filled(part, replaced(stored, axis, part.shape[axis])), axis, start, size))
            start += part.shape[axis]
        return self.add(*placed)

    def _added_in_parts(self, terms: Sequence[Term], shape: Shape) -> Term | None:
        aligned = [x.stretched(shape) for x in terms]
        cuts = {_cuts_of(x) for x in aligned}
        if len(cuts) > 1 or not (found := cuts.pop()):
            return None
        dim, parts = found
        return self.concat([self.add(*(self.take(x, dim, *part) for x in aligned)) for part in parts], dim)

    def _contracted_in_parts(
        self, operands: Sequence[tuple[Term, Sequence[int]]], out: Sequence[int | None], sizes: Mapping[int, int]
    ) -> Term | None:
        """Weights that are packed into one product, as those of q, k and v often are, come apart again."""
        for x, labels in operands:
            if not x.node.terms or not (found := _cuts_of(x)):
                continue
            label, parts = labels[found[0]], found[1]
            dims = [own.index(label) if label in own else None for _, own in operands]
            if any(dim is not None and _cuts_of(y) != (dim, parts) for (y, _), dim in zip(operands, dims)):
                continue
            results: list[Term] = []
            for start, length in parts:
                taken = [
                    (y if dim is None else self.take(y, dim, start, length), own)
                    for (y, own), dim in zip(operands, dims)
                ]
                results.append(self.contract(taken, out, {**sizes, label: length}))
            return self.concat(results, out.index(label)) if label in out else self.add(*results)
        return None

    def _part_taken(self, node: Node, row: int, start: int, length: int) -> Scaled | None:
        """A range of a concatenation that is just one of its parts, or none."""
        found: list[Scaled] = []
        for scale, part in _parts_of(node):
            _, own_row, own_start, own_length = part.head
            if own_row == row and (own_start, own_length) == (start, length):
                found.append(Scaled(scale, part.operands[0].node))
            elif own_row != row or (own_start < start + length and start < own_start + own_length):
                return None
        return self.nodes.sum(found) if _parts_of(node) else None

    def _total_of_parts(self, monomial: Monomial) -> Scaled | None:
        """The sum of all of a concatenation, as the sum of its parts' sums."""
        if monomial.free or len(monomial.factors) != 1 or monomial.factors[0].power != 1:
            return None
        parts = _parts_of(self.nodes.all[monomial.factors[0].node])
        inners = [Term(scale, x, (x.size,), (x.size,)) for scale, part in parts for _, x in part.operands]
        return Scaled(simplest(sum(self.sum(x, [0]).scale for x in inners)), self.nodes.one) if parts else None

    def exp(self, x: Term) -> Term:
        """exp(a - log b) is exp(a) / b, which makes all the usual spellings of softmax one."""
        rest: list[Scaled] = []
        quotients: list[Term] = []
        for monomial, scale in self.nodes.summands_of(x.node, "log").items():
            inner = self.nodes.all[monomial.factors[0].node] if monomial.factors else self.nodes.one
            if inner.head == ("log",) and scale * x.scale == -1:
                (argument,) = inner.operands
                factors = (monomial.factors[0]._replace(node=argument.node.number, power=-1),)
                inverse = self.nodes.product(monomial._replace(factors=factors))
                quotients.append(self._term(inverse, ratio(1, argument.scale), x.shape, x.stored))
            else:
                own, node = self.nodes.product(monomial)
                rest.append(Scaled(own * scale, node))
        if not quotients:
            return self.pointwise(("exp",), [x])
        exponent = self._term(self.nodes.sum(rest), x.scale, x.shape, x.stored)
        return self.multiply(self.pointwise(("exp",), [exponent]), *quotients)


def _parts_of(node: Node) -> Sequence[Scaled]:
    terms = node.terms or (Scaled(1, node),)
    return terms if all(term.node.head and term.node.head[0] == "put" for term in terms) else ()


def _cuts_of(x: Term) -> tuple[int, tuple[tuple[int, int], ...]] | None:
    """Of a concatenation of a few parts: the dimension, and the start and length of each."""
    heads = sorted(part.node.head[1:] for part in _parts_of(x.node)) if len(x.node.terms) <= _MOST_PARTS else []
    if len(heads) < 2:
        return None
    row = heads[0][0]
    ends = list(accumulate(length for _, _, length in heads))
    if [head[:2] for head in heads] != [(row, start) for start in (0, *ends[:-1])] or ends[-1] != row:
        return None
    for dim, size in enumerate(x.stored):
        inner = math.prod(x.stored[dim + 1 :])
        if size * inner == row and size > 1 and not any(end % inner for end in ends):
            return dim, tuple((start // inner, length // inner) for _, start, length in heads)
    return None


def replaced(items: tuple[_T, ...], index: int, item: _T) -> tuple[_T, ...]:
    return (*items[:index], item, *items[index + 1 :])
