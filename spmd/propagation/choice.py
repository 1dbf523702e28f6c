"""Choose one op's placement, from its rule and from the placements around it.

Splits that agree are all kept. Where they conflict, and where a partial value may stay partial, the option that
reshards the fewest bytes wins.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...dialects.dist.placement import MICRO, Axes, Mesh, OpPlacement, Placement
from ..routes import resharding_cost
from .rule import Assignment, Partial, Rule

ANY_SPLIT = Placement((("*",),))
"""The preference for a result whose readers take any split, but no partial value. An unread result's is None."""
_GATHER_PENALTY = 1e6


@dataclass(slots=True)
class Choice:
    """All that bears on one op's placement. `best` gives it."""

    rule: Rule
    mesh: Mesh
    operands: Sequence[Placement]
    """Where the operands are now."""
    preferred: Sequence[Placement | None]
    """Where the readers would like the results."""
    protected_axes: Sequence[Axes] = ()
    """For each operand, the axes over which it is not gathered if there is any other way."""
    discounts: Sequence[float] = ()
    """For each operand, a factor on the cost of resharding it."""
    barred_axes: Axes = ()
    """The op splits nothing over these."""
    has_weighed_bytes: bool = field(default=False, init=False)
    """Whether `best` had to compare costs. If not, its answer holds for tensors of any size."""

    def best(self) -> OpPlacement:
        best = self._cheapest()
        for kept, group in self._ways_to_stay_partial():
            # An operand of the group that is not partial yet must be made so, with zeros on all ranks but one.
            needs_zeros = any(not set(kept) <= set(self.operands[index].partial) for index in group)
            if MICRO in dict(kept) and (needs_zeros or self._accumulates_first(kept, group)):
                continue
            option = self._cheapest(kept, group)
            cost, best_cost = self._cost(option), self._cost(best)
            # At equal cost a sum stays partial: it may meet another one, and the two are then reduced as one.
            if cost < best_cost or (cost == best_cost and not needs_zeros):
                best = option
        return best

    def _accumulates_first(self, kept: Partial, group: Sequence[int]) -> bool:
        """Micro-batches are added up for free. Then none is sent, and none waits for an operand such as a divisor."""
        is_wanted_partial = any(at is not None and MICRO in dict(at.partial) for at in self.preferred)
        would_send = any(entry not in kept for index in group for entry in self.operands[index].partial)
        would_wait = len({*group, *self.rule.relation.shape_only}) < len(self.operands)
        return not is_wanted_partial and (would_send or would_wait)

    def _ways_to_stay_partial(self) -> Iterator[tuple[Partial, Sequence[int]]]:
        """Reductions of one kind that can wait until after the op, with the operands in which the op is linear."""
        relation = self.rule.relation
        pinned = self._pinned_axes()
        for group in relation.linear:
            pending = {entry for index in group for entry in self.operands[index].partial}
            commuting = sorted(
                (axis, kind) for axis, kind in pending if kind in relation.commutes and axis not in pinned
            )
            # One, all but one, or all: the other subsets would double the time with every axis.
            for count in sorted({1, len(commuting) - 1, len(commuting)} - {0, -1}):
                for kept in itertools.combinations(commuting, count):
                    if len({kind for _, kind in kept}) == 1:
                        yield kept, group

    def _pinned_axes(self) -> Axes:
        return tuple(axis for index, dim in self.rule.pinned[:1] for axis in self.operands[index].dims[dim])

    def _cheapest(self, kept: Partial = (), group: Sequence[int] = ()) -> OpPlacement:
        """The best splits, given what stays partial. The rule's components are decided one after the other."""
        preferred = [None if at is ANY_SPLIT else at for at in self.preferred]
        barred = (*dict(kept), *self.barred_axes, *self._pinned_axes())
        components = self.rule.assignments(self.mesh, [*self.operands, *preferred], barred)
        chosen = self.rule.pinned_assignment(self.operands)

        def cost_with(option: Assignment) -> float:
            return self._cost(self.rule.placement(chosen | option, kept, group))

        for options in components:
            chosen.update(options[0])
        for options in components:
            if len(options) > 1:
                chosen.update(min(options, key=cost_with))
        return self.rule.placement(chosen, kept, group)

    def _cost(self, placement: OpPlacement) -> float:
        """The bytes that bring the operands to the op, and its results to their readers."""
        self.has_weighed_bytes = True
        relation = self.rule.relation
        total = 0.0
        for index, (tensor, have, need) in enumerate(zip(relation.operand_metas, self.operands, placement.operands)):
            is_free = index in relation.shape_only and tensor.is_static
            if need is not None and not is_free:
                total += resharding_cost(self.mesh, tensor, have, need) * self._weight(index, have, need)
        for tensor, made, preferred in zip(relation.result_metas, placement.results, self.preferred):
            if tensor and made and preferred:
                target = made.settled if preferred is ANY_SPLIT else preferred
                total += resharding_cost(self.mesh, tensor, made, target)
        return total

    def _weight(self, index: int, have: Placement, need: Placement) -> float:
        if self.protected_axes:
            lost = {axis for before, after in zip(have.dims, need.dims) for axis in before if axis not in after}
            if not lost.isdisjoint(self.protected_axes[index]):
                return _GATHER_PENALTY
        if self.discounts and not have.partial:
            return self.discounts[index]
        return 1
