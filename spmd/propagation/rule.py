"""An op's sharding rule: the placements at which running it on shards gives shards of the right result.

As in Shardy, an op's relation joins the dimensions of its operands and results into factors: a matrix product has the
factors i, j and k. An assignment of mesh axes to factors places every operand and result at once. Splitting a factor
that the op reduces, such as k, leaves the result partial. A linear op may also let a partial operand stay partial.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from ...analysis.cost.sizes import ASSUMED_SIZE, bytes_of
from ...dialects.caching import cached_property, interned
from ...dialects.define.call import Call
from ...dialects.define.relation import Relation
from ...dialects.dist.placement import Axes, Mesh, OpPlacement, Placement
from ...dialects.types import Meta
from ..partitioners import PARTITIONERS

_MOST_ASSIGNMENTS = 512
MUCH_SMALLER = 4

Assignment = dict[int, Axes]
"""The mesh axes that split each factor."""
Partial = Sequence[tuple[str, str]]
"""The mesh axes over which a value is still to be reduced, each with the kind of reduction."""
_Candidates = dict[int, list[Axes]]
"""The splits that each factor could take, the preferred ones first."""


class _Structure:
    """Stands for its parts, which are slow to hash."""

    def __init__(self, *parts: object) -> None:
        self.parts = parts


_structure = interned(_Structure)
_shared_placement = lru_cache(maxsize=1 << 12)(Placement)
"""Tables find a key sooner if it is the very object that they hold."""


@dataclass(frozen=True, eq=False)
class Rule:
    """What can be done with one relation. Without `can_partition`, its `aware` factors stay whole."""

    relation: Relation
    can_partition: bool
    pinned: tuple[tuple[int, int], ...] = field(default=(), kw_only=True)
    """Operands with a dimension each, all of one factor, that must stay split as they were made."""

    @cached_property
    def structure(self) -> object:
        """The same object for rules that differ only in their tensors' sizes, and so allow the same placements."""
        relation = self.relation
        dimensions = (relation.factors, relation.operands, relation.results, relation.pending, relation.shape_only)
        booleans = tuple([tensor.dtype.kind == "b" for tensor in relation.operand_metas])
        return _structure(dimensions, relation.linear, relation.commutes, booleans, self.can_partition, self.pinned)

    @cached_property
    def tensor_factors(self) -> list[tuple[int, ...]]:
        """The factor of each dimension, for each operand and then each result."""
        results = [factors or () for factors in self.relation.results]
        return [*self.relation.operands, *results]

    @cached_property
    def components(self) -> list[int]:
        """For each factor, a label that it shares with those it meets in a tensor.

        A mesh axis can split only one factor of a component, but may be used again in another.
        """
        relation = self.relation
        tensors = list(relation.operands)
        for factors, pending in zip(relation.results, relation.pending):
            reduced = tuple(factor for factor, _ in pending)
            tensors.append((factors or ()) + reduced)

        parents = list(range(len(relation.factors)))  # a union-find forest
        for factors in tensors:
            splittable = [factor for factor in factors if not relation.factors[factor].whole]
            for first, second in itertools.pairwise(splittable):
                parents[_root(parents, second)] = _root(parents, first)
        return [_root(parents, factor) for factor in range(len(parents))]

    @cached_property
    def operand_bytes(self) -> list[int]:
        return list(map(_assumed_bytes, self.relation.operand_metas))

    @cached_property
    def unreduced_bytes(self) -> list[tuple[int, int]]:
        """The index and the size of each result that is no reduction."""
        results = enumerate(zip(self.relation.result_metas, self.relation.pending))
        return [(index, _assumed_bytes(tensor)) for index, (tensor, pending) in results if not pending]

    @cached_property
    def expands(self) -> bool:
        """Whether a result is much larger than all the operands."""
        return any(sum(self.operand_bytes) * MUCH_SMALLER <= size for _, size in self.unreduced_bytes)

    def pinned_assignment(self, operands: Sequence[Placement]) -> Assignment:
        return {self.relation.operands[index][dim]: operands[index].dims[dim] for index, dim in self.pinned[:1]}

    def allows(self, mesh: Mesh, index: int, axes: Axes) -> bool:
        """Whether these axes may split the factor with this index."""
        factor = self.relation.factors[index]
        if factor.whole or (factor.aware and not self.can_partition):
            return False
        return factor.divides % mesh.ways(axes) == 0

    def placement(self, assignment: Assignment, kept: Partial = (), group: Sequence[int] = ()) -> OpPlacement:
        """The op's placement under an assignment. `kept` stays partial, from the operands in `group` to the results."""

        def placed(factors: Sequence[int], partial: Partial = ()) -> Placement:
            dims = tuple([assignment.get(factor, ()) for factor in factors])
            return _shared_placement(dims, tuple(sorted(partial)) if partial else ())

        in_group = set(group)
        forms = [(own, index in in_group) for index, own in enumerate(self.relation.operands)]
        # An op on a list may have thousands of operands, all alike.
        by_form = {(own, is_in): placed(own, kept if is_in else ()) for own, is_in in set(forms)}
        operands = map(by_form.__getitem__, forms)
        results: list[Placement | None] = []
        for factors, pending in zip(self.relation.results, self.relation.pending):
            reduced = [(axis, kind) for factor, kind in pending for axis in assignment.get(factor, ())]
            results.append(None if factors is None else placed(factors, [*kept, *reduced]))
        return OpPlacement(tuple(operands), tuple(results))

    def assignment_of(self, placement: OpPlacement) -> Assignment:
        assignment: Assignment = {}
        for factors, tensor in zip(self.tensor_factors, (*placement.operands, *placement.results)):
            if tensor is not None:
                assignment.update((factor, axes) for factor, axes in zip(factors, tensor.dims) if axes)
        return assignment

    def is_sound(self, mesh: Mesh, placement: OpPlacement) -> bool:
        """Whether running the op on such shards gives such shards."""
        assignment = self.assignment_of(placement)
        claims = [(self.components[factor], axis) for factor, axes in assignment.items() for axis in axes]
        if len(set(claims)) != len(claims):
            return False
        if not all(self.allows(mesh, factor, axes) for factor, axes in assignment.items()):
            return False

        partials = {index: at.partial for index, at in enumerate(placement.operands) if at and at.partial}
        group = list(partials)
        kept = partials[group[0]] if group else ()
        if group and not self._may_stay_partial(kept, group, {axis for _, axis in claims}):
            return False

        expected = self.placement(assignment, kept, group)
        if expected.operands != placement.operands or len(expected.results) != len(placement.results):
            return False
        return all(given in (None, own) for given, own in zip(placement.results, expected.results))

    def _may_stay_partial(self, kept: Partial, group: Sequence[int], split_axes: set[str]) -> bool:
        relation = self.relation
        if not any(set(group) == set(linear) for linear in relation.linear):
            return False
        is_boolean = relation.operand_metas[group[0]].dtype == bool
        for axis, kind in kept:
            if kind not in relation.commutes or axis in split_axes:
                return False
            if kind in ("any", "all") and not is_boolean:
                return False
        return True

    def assignments(self, mesh: Mesh, seen: Sequence[Placement | None], barred: Axes = ()) -> list[list[Assignment]]:
        """For each component, the ways to keep splits that were seen, such that no more of them can be kept.

        `seen` has a placement for each operand and then each result. No assignment uses an axis in `barred`.
        """
        by_component: dict[int, _Candidates] = {}
        pinned = [self.relation.operands[index][dim] for index, dim in self.pinned]
        for factor, axes in self._splits_in(seen):
            if factor not in pinned and self.allows(mesh, factor, axes) and set(axes).isdisjoint(barred):
                candidates = by_component.setdefault(self.components[factor], {})
                if axes not in candidates.setdefault(factor, []):
                    candidates[factor].append(axes)
        found = (_maximal_assignments(candidates, {}) for candidates in by_component.values())
        return [list(itertools.islice(assignments, _MOST_ASSIGNMENTS)) for assignments in found]

    def _splits_in(self, seen: Sequence[Placement | None]) -> Iterator[tuple[int, Axes]]:
        """Each factor with the axes that split it, and then with ever fewer of them, dropping the minor ones."""
        for factors, placement in zip(self.tensor_factors, seen):
            if placement is None:
                continue
            for factor, axes in zip(factors, placement.dims):
                for length in range(len(axes), 0, -1):
                    yield factor, axes[:length]


@lru_cache(maxsize=1 << 12)
def _assumed_bytes(tensor: Meta | None) -> int:
    return bytes_of(tensor, ASSUMED_SIZE)


def _root(parents: list[int], item: int) -> int:
    while parents[item] != item:
        parents[item] = parents[parents[item]]  # shortens the path for the next search
        item = parents[item]
    return item


def _maximal_assignments(candidates: _Candidates, chosen: Assignment) -> Iterator[Assignment]:
    """The ways to complete `chosen` that use no axis twice, and leave no factor that could be split further."""
    used = {axis for axes in chosen.values() for axis in axes}
    undecided = [factor for factor in candidates if factor not in chosen]
    if undecided:
        factor = undecided[0]
        for axes in (*candidates[factor], ()):
            if used.isdisjoint(axes):
                yield from _maximal_assignments(candidates, {**chosen, factor: axes})
    elif not any(_can_grow(axes, candidates[factor], used) for factor, axes in chosen.items()):
        yield chosen


def _can_grow(axes: Axes, candidates: list[Axes], used: set[str]) -> bool:
    """Whether a candidate continues `axes` with unused axes."""
    length = len(axes)
    longer = [other for other in candidates if len(other) > length and other[:length] == axes]
    return any(used.isdisjoint(other[length:]) for other in longer)


@lru_cache(maxsize=1 << 12)
def rule_for(call: Call) -> Rule | None:
    """None if the op's shapes are known only at run time; it then needs all its operands replicated."""
    if call.relation is None:
        return None
    if (keyless := call.without_keys()) is not call:
        return rule_for(keyless)
    has_body = call.op.body_function is not None and call.operand_count == len(call.metas)
    return Rule(call.relation, can_partition=call.op in PARTITIONERS or has_body)
