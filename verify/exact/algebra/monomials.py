"""Products of tensors in index notation, as plain data. Products, sums over axes, transposes and broadcasts all are.

A tensor is indexed as a flat array, by labels with the major one first, so a reshape is no operation at all.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

Labels = tuple[int, ...]


class Factor(NamedTuple):
    node: int
    power: int
    labels: Labels


class Monomial(NamedTuple):
    """The result has the first `free` labels, in order. The others are summed over."""

    free: int
    sizes: tuple[int, ...]
    factors: tuple[Factor, ...]

    @staticmethod
    def of_node(node: int, size: int) -> "Monomial":
        if size == 1:
            return Monomial(0, (), (Factor(node, 1, ()),))
        return Monomial(1, (size,), (Factor(node, 1, (0,)),))

    @property
    def has_sum(self) -> bool:
        return len(self.sizes) > self.free

    @property
    def is_view(self) -> bool:
        """Whether it only moves or repeats the elements of one tensor, or of the number 1."""
        return not self.has_sum and len(self.factors) < 2 and all(factor.power == 1 for factor in self.factors)


def canonical(out: Labels, factors: Sequence[Factor], sizes: Mapping[int, int]) -> tuple[int, Monomial]:
    """Gives also how often the sum repeats its terms, along labels that no factor has. No size may be 1."""
    # Only the order of the nodes counts, so every layer of a model asks the same.
    nodes = sorted({factor.node for factor in factors})
    ranked = tuple([(nodes.index(node), power, labels) for node, power, labels in factors])
    repeats, (free, own, found) = _canonical(out, ranked, tuple(sizes.items()))
    return repeats, Monomial(free, own, tuple([Factor(nodes[rank], power, labels) for rank, power, labels in found]))


@lru_cache(maxsize=1 << 12)
def _canonical(
    out: Labels, factors: tuple[tuple[int, int, Labels], ...], sized: tuple[tuple[int, int], ...]
) -> tuple[int, Monomial]:
    sizes = dict(sized)
    powers: dict[tuple[int, Labels], int] = {}
    for node, power, labels in factors:
        powers[node, labels] = powers.get((node, labels), 0) + power
    kept = [Factor(node, power, labels) for (node, labels), power in powers.items() if power]

    sequences = [out, *(factor.labels for factor in kept)]
    merged, absorbed = _merge_neighbours(sequences, sizes)
    repeats = 1
    for label, size in sizes.items():
        if label not in merged and label not in absorbed:
            repeats *= size

    names = {label: name for name, label in enumerate(label for label in out if label not in absorbed)}
    free = len(names)
    kept = [Factor(node, power, tuple(x for x in labels if x not in absorbed)) for node, power, labels in kept]
    if len(merged) > free:
        kept.sort(key=lambda factor: (factor[:2], [(names.get(x, free), merged[x]) for x in factor.labels]))
    renamed = [
        Factor(node, power, tuple([names.setdefault(x, len(names)) for x in labels])) for node, power, labels in kept
    ]
    return repeats, Monomial(free, tuple([merged[label] for label in names]), tuple(sorted(renamed)))


def _merge_neighbours(sequences: Sequence[Labels], sizes: Mapping[int, int]) -> tuple[dict[int, int], set[int]]:
    """Labels that always stand side by side are one label. Gives the sizes of those that stay, and those that go."""
    following: dict[int, int | None] = {}
    preceding: dict[int, int | None] = {}
    for labels in sequences:
        for left, right in zip((None, *labels), (*labels, None)):
            if left is not None and following.setdefault(left, right) != right:
                following[left] = None
            if right is not None and preceding.setdefault(right, left) != left:
                preceding[right] = None
    absorbed = {right for right, left in preceding.items() if left is not None and following[left] == right}
    merged: dict[int, int] = {}
    for label in following:
        if label not in absorbed:
            size, last = sizes[label], label
            while (last := following[last]) is not None and last in absorbed:
                size *= sizes[last]
            merged[label] = size
    return merged, absorbed


def substituted(monomial: Monomial, index: int, definition: Monomial) -> tuple[int, Monomial] | None:
    """With a definition in the place of one factor, as `canonical` gives it. None if their shapes do not nest."""
    _, power, labels = monomial.factors[index]
    outer = [factor for position, factor in enumerate(monomial.factors) if position != index]
    outside = (tuple(range(monomial.free)), *[factor.labels for factor in outer])
    inside = tuple([factor.labels for factor in definition.factors])
    found = _relabelled(outside, monomial.sizes, labels, inside, definition.sizes, definition.free)
    if found is None:
        return None
    (out, *new), sizes = found
    powers = [factor[:2] for factor in outer] + [(inner.node, inner.power * power) for inner in definition.factors]
    return canonical(out, [Factor(*head, own) for head, own in zip(powers, new)], sizes)


@lru_cache(maxsize=1 << 12)
def _relabelled(
    outside: tuple[Labels, ...],
    outer_sizes: tuple[int, ...],
    replaced: Labels,
    inside: tuple[Labels, ...],
    inner_sizes: tuple[int, ...],
    free: int,
) -> tuple[list[Labels], Mapping[int, int]] | None:
    """Both sets of labels in one numbering, in which `replaced` counts as the first `free` of the inner ones do."""
    offset = len(outer_sizes)
    sizes = dict(enumerate((*outer_sizes, *inner_sizes)))
    parts = _paired(replaced, range(offset, offset + free), sizes)
    if parts is None:
        return None

    def resolved(old: Iterable[int]) -> Labels:
        return tuple(new for label in old for new in (resolved(parts[label]) if label in parts else (label,)))

    shifted = [[label + offset for label in labels] for labels in inside]
    remaining = {label: size for label, size in sizes.items() if label not in parts}
    return [resolved(labels) for labels in (*outside, *shifted)], remaining


def with_one_apart(monomial: Monomial, index: int) -> Monomial:
    """The factor at `index` with a power of 1, and the rest of its power as a last factor. It is not canonical."""
    factor = monomial.factors[index]
    if factor.power == 1:
        return monomial
    factors = list(monomial.factors)
    factors[index] = factor._replace(power=1)
    return monomial._replace(factors=(*factors, factor._replace(power=factor.power - 1)))


def _paired(first: Iterable[int], second: Iterable[int], sizes: dict[int, int]) -> dict[int, Labels] | None:
    """What to replace labels by, so that two ways to count one range become the same. New labels join `sizes`."""
    left, right = list(first)[::-1], list(second)[::-1]
    parts: dict[int, Labels] = {}
    while left and right:
        if sizes[left[-1]] > sizes[right[-1]]:
            left, right = right, left
        small, large = left.pop(), right.pop()
        rest, remainder = divmod(sizes[large], sizes[small])
        if remainder:
            return None
        parts[large] = (small,)
        if rest > 1:
            minor = len(sizes)
            sizes[minor] = rest
            parts[large] = (small, minor)
            right.append(minor)
    return None if left or right else parts
