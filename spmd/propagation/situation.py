"""What bears on an op's placement, apart from the placements around it. Ops that are alike share their decisions."""

from collections.abc import Sequence
from typing import NamedTuple

from ...dialects.define.call import Call
from ...dialects.dist.placement import Axes, Mesh, OpPlacement, Placement
from ..attention import SEQUENCE, sequence_rule
from .choice import ANY_SPLIT, Choice
from .rule import Rule

Around = tuple[Placement | None, ...]
"""Where an op's operands are, and then where its readers would like its results."""


class Situation(NamedTuple):
    """It holds no size, so layers of different widths have the same. `Choice` explains the axes and the discounts."""

    structure: object
    """Of the op's rule."""
    is_attention: bool
    arrives_reduced: tuple[bool, ...]
    """For each operand: it cannot stay partial, since it has other readers too or comes from another sub-mesh."""
    is_read: tuple[bool, ...]
    """For each result."""
    protected_axes: tuple[Axes, ...]
    barred_axes: Axes
    discounts: tuple[float, ...] = ()


class Decision(NamedTuple):
    placement: OpPlacement
    preferences: Sequence[tuple[int, Placement]]
    """The operands whose data the op reads, by index, and where it would like them to be made."""


class Decisions:
    """Those made so far in one situation."""

    def __init__(self, mesh: Mesh, situation: Situation) -> None:
        self.mesh = mesh
        self.situation = situation
        self.default_preferred = [ANY_SPLIT if is_read else None for is_read in situation.is_read]
        """For each result, while no reader has a preference."""
        self.for_any_sizes: dict[Around, Decision] = {}
        self._by_rule: dict[tuple[Rule, Around], Decision] = {}
        """Where bytes had to be weighed."""

    def make(self, call: Call, rule: Rule, around: Around) -> Decision:
        known = self._by_rule.get((rule, around))
        if known is not None:
            return known
        situation = self.situation
        count = len(situation.arrives_reduced)
        operands = [at for at in around[:count] if at is not None]
        arriving = [at.settled if is_reduced else at for at, is_reduced in zip(operands, situation.arrives_reduced)]
        has_split_keys = situation.is_attention and bool(operands[1].dims[SEQUENCE])
        used = (sequence_rule(call) or rule) if has_split_keys else rule
        biases = (situation.protected_axes, situation.discounts, situation.barred_axes)
        choice = Choice(used, self.mesh, arriving, around[count:], *biases)
        placement = choice.best()

        needs = [(index, at) for index, at in enumerate(placement.operands) if index not in rule.relation.shape_only]
        decision = Decision(placement, [(index, at.settled) for index, at in needs if at is not None])
        if choice.has_weighed_bytes or has_split_keys:
            self._by_rule[rule, around] = decision
        else:
            self.for_any_sizes[around] = decision
        return decision
