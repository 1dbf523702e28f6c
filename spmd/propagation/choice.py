"""The rule engine: from an op's dimension relation and its neighbours' placements, the op's own placement.

Splits that agree are all kept. Where they conflict, and where a partial value may stay partial, the bytes decide.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from ...dialects.define.call import Call
from ...dialects.define.relation import Relation
from ...dialects.dist.placement import MICRO, Axes, Mesh, OpPlacement, Placement
from ...dialects.dist.submeshes import SubMesh
from ...dialects.types import Meta
from ..partitioners import PARTITIONERS
from ..routes import route, whole_bytes

ANYWHERE = Placement((("*",),))
"""The wish of a result whose readers take it as it comes. An unread result's wish is None."""
MESSAGE_BYTES = 64
"""What one more message is worth, so that many tiny reductions become one."""
_KEEP_WEIGHT = 1e6
_MOST_ASSIGNMENTS = 512

Assignment = dict[int, Axes]
"""The mesh axes that split each factor."""


@dataclass(frozen=True, eq=False)
class Rule:
    """What can be done with one relation. Without `can_partition`, its `aware` factors stay whole."""

    relation: Relation
    can_partition: bool

    @cached_property
    def tensors(self) -> list[tuple[int, ...]]:
        return [*self.relation.operands, *(factors or () for factors in self.relation.results)]

    @cached_property
    def components(self) -> list[int]:
        """For each factor, a label shared by those it meets in a tensor. Others may use the same mesh axis."""
        relation, labels = self.relation, list(range(len(self.relation.factors)))

        def label(factor: int) -> int:
            while labels[factor] != factor:
                labels[factor] = factor = labels[labels[factor]]
            return factor

        made = [(*(own or ()), *(f for f, _ in pending)) for own, pending in zip(relation.results, relation.pending)]
        for factors in (*relation.operands, *made):
            for first, second in itertools.pairwise(f for f in factors if not relation.factors[f].whole):
                labels[label(first)] = label(second)
        return [label(factor) for factor in range(len(labels))]

    @cached_property
    def sizes(self) -> tuple[list[int], list[int]]:
        """The bytes of the operands, and of the results."""
        operands, results = self.relation.operand_metas, self.relation.result_metas
        return list(map(whole_bytes, operands)), [whole_bytes(tensor) if tensor else 0 for tensor in results]

    def allows(self, mesh: Mesh, index: int, axes: Axes) -> bool:
        factor = self.relation.factors[index]
        return not factor.whole and (self.can_partition or not factor.aware) and factor.divides % mesh.ways(axes) == 0

    def placement(
        self, assignment: Assignment, kept: Sequence[tuple[str, str]] = (), group: Sequence[int] = ()
    ) -> OpPlacement:
        """`kept` is what stays partial, from the operands in `group` to the results."""

        def dims(factors: Sequence[int]) -> tuple[Axes, ...]:
            return tuple(assignment.get(factor, ()) for factor in factors)

        def partial(pending: Sequence[tuple[int, str]]) -> tuple[tuple[str, str], ...]:
            return tuple(sorted((*kept, *((axis, kind) for f, kind in pending for axis in assignment.get(f, ())))))

        relation, passing = self.relation, tuple(sorted(kept))
        return OpPlacement(
            tuple(
                Placement(dims(factors), passing if i in group else ()) for i, factors in enumerate(relation.operands)
            ),
            tuple(
                None if f is None else Placement(dims(f), partial(p))
                for f, p in zip(relation.results, relation.pending)
            ),
        )

    def assignment_of(self, placement: OpPlacement) -> Assignment:
        pairs = (
            zip(factors, p.dims) for factors, p in zip(self.tensors, (*placement.operands, *placement.results)) if p
        )
        return {factor: axes for factor, axes in itertools.chain.from_iterable(pairs) if axes}

    def is_sound(self, mesh: Mesh, placement: OpPlacement) -> bool:
        """Whether running the op on such pieces gives such pieces."""
        assignment = self.assignment_of(placement)
        group = tuple(i for i, operand in enumerate(placement.operands) if operand and operand.partial)
        kept = placement.operands[group[0]].partial if group else ()  # pyright: ignore[reportOptionalMemberAccess]
        claims = [(self.components[factor], axis) for factor, axes in assignment.items() for axis in axes]
        wanted = self.placement(assignment, kept, group)
        return (
            len(set(claims)) == len(claims)
            and all(self.allows(mesh, factor, axes) for factor, axes in assignment.items())
            and (not group or set(group) in map(set, self.relation.linear))
            and all(kind in self.relation.commutes and all(axis != a for _, a in claims) for axis, kind in kept)
            and all(
                kind not in ("any", "all") or self.relation.operand_metas[group[0]].dtype == bool for _, kind in kept
            )
            and wanted.operands == placement.operands
            and len(wanted.results) == len(placement.results)
            and all(given in (None, own) for given, own in zip(placement.results, wanted.results))
        )

    def assignments(self, mesh: Mesh, seen: Sequence[Placement | None], barred: Axes = ()) -> list[list[Assignment]]:
        """For each component, the ways to keep splits that were seen, such that no more of them can be kept."""
        options: dict[int, dict[int, dict[Axes, None]]] = {}
        for factors, placement in zip(self.tensors, seen):
            for factor, axes in zip(factors, placement.dims if placement and placement is not ANYWHERE else ()):
                for prefix in (axes[:length] for length in range(len(axes), 0, -1)):
                    if self.allows(mesh, factor, prefix) and not set(prefix) & set(barred):
                        options.setdefault(self.components[factor], {}).setdefault(factor, {})[prefix] = None
        return [list(itertools.islice(_maximal(component), _MOST_ASSIGNMENTS)) for component in options.values()]


def _maximal(options: dict[int, dict[Axes, None]]) -> Iterator[Assignment]:
    def extend(chosen: Assignment, used: frozenset[str], factors: list[int]) -> Iterator[Assignment]:
        if factors:
            for axes in (*options[factors[0]], ()):
                if used.isdisjoint(axes):
                    yield from extend({**chosen, factors[0]: axes}, used.union(axes), factors[1:])
        elif not any(
            len(longer) > len(axes) and longer[: len(axes)] == axes and used.isdisjoint(longer[len(axes) :])
            for factor, axes in chosen.items()
            for longer in options[factor]
        ):
            yield chosen

    return extend({}, frozenset(), list(options))


@lru_cache(maxsize=1 << 12)
def rule_for(call: Call) -> Rule | None:
    """None if the op's shapes are known only at run time; it then needs all its operands whole."""
    relation = call.relation
    has_body = call.op.body_function is not None and call.operand_count == len(call.metas)
    return relation and Rule(relation, call.op in PARTITIONERS or has_body)


def moving_cost(mesh: Mesh, tensor: Meta, source: Placement, target: Placement, *homes: SubMesh) -> float:
    """`homes` are the sub-meshes of the source and the target, if there are any."""
    if source == target and not homes:
        return 0.0
    found = route(mesh, source, target, *homes)
    return found.share * whole_bytes(tensor) + found.messages * MESSAGE_BYTES


def choose(
    rule: Rule,
    mesh: Mesh,
    operands: Sequence[Placement],
    wishes: Sequence[Placement | None],
    anchored: Sequence[Axes] = (),
    discounts: Sequence[float] = (),
    unused: Axes = (),
) -> OpPlacement:
    """`anchored` gives, for each operand, the axes over which it should not be gathered if there is any other way.

    `discounts` scales the cost of moving each operand, for those that can be made in place from smaller tensors.
    The op splits nothing over the axes in `unused`.
    """
    relation = rule.relation

    def cost(placement: OpPlacement) -> float:
        total = 0.0
        for i, (tensor, have, need) in enumerate(zip(relation.operand_metas, operands, placement.operands)):
            if need is not None and (i not in relation.shape_only or not tensor.is_static):
                moves = anchored and any(
                    a in axes and a not in kept for axes, kept in zip(have.dims, need.dims) for a in anchored[i]
                )
                weight = _KEEP_WEIGHT if moves else discounts[i] if discounts and not have.partial else 1
                total += moving_cost(mesh, tensor, have, need) * weight
        for tensor, made, wish in zip(relation.result_metas, placement.results, wishes):
            if tensor and made and wish:
                total += moving_cost(mesh, tensor, made, made.settled if wish is ANYWHERE else wish)
        return total

    def cheapest(barred: Axes, kept: Sequence[tuple[str, str]] = (), group: Sequence[int] = ()) -> OpPlacement:
        components = rule.assignments(mesh, [*operands, *wishes], (*barred, *unused))
        chosen = {factor: axes for options in components for factor, axes in options[0].items()}
        for options in components:
            if len(options) > 1:
                chosen |= min(options, key=lambda option: cost(rule.placement(chosen | option, kept, group)))
        return rule.placement(chosen, kept, group)

    best = cheapest(())
    for group in relation.linear:
        seen = sorted({entry for i in group for entry in operands[i].partial if entry[1] in relation.commutes})
        for count in range(1, len(seen) + 1):
            for kept in (kept for kept in itertools.combinations(seen, count) if len({k for _, k in kept}) == 1):
                option = cheapest(tuple(axis for axis, _ in kept), kept, group)
                # At equal cost a sum stays pending, to meet another one later, unless zeros must be made for that.
                is_whole_group = all(set(kept) <= set(operands[i].partial) for i in group)
                if not is_whole_group and MICRO in dict(kept):
                    continue
                if cost(option) < cost(best) or (is_whole_group and cost(option) == cost(best)):
                    best = option
    return best
