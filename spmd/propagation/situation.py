"""What bears on an op's placement, apart from the placements around it. Ops that are alike share their decisions."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

from ...dialects.define.call import Call
from ...dialects.dist.placement import Axes, Mesh, OpPlacement, Placement
from ..attention import SEQUENCE, sequence_rule
from .choice import Choice
from .rule import Rule


@lru_cache(maxsize=1 << 12)
def _shared(placement: OpPlacement) -> OpPlacement:
    """Equal placements as one object, so that a sweep sees at a glance that an op has stayed where it was."""
    return placement


class Situation(NamedTuple):
    """It holds no size, so layers of different widths have the same. `Choice` explains the axes and the discounts."""

    structure: object
    """Of the op's rule."""
    is_attention: bool
    arrives_reduced: tuple[bool, ...]
    """For each operand: it cannot stay partial, since it has other readers too or comes from another sub-mesh."""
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
        self.for_any_sizes: dict[Hashable, Decision] = {}
        self.by_rule: dict[tuple[Rule, Hashable], Decision] = {}
        """Where bytes had to be weighed."""

    def make(
        self,
        call: Call,
        rule: Rule,
        operands: Sequence[Placement],
        preferred: Sequence[Placement | None],
        key: Hashable,
    ) -> Decision:
        """From where the operands are, and where readers would like the results. `key` stands for both."""
        situation = self.situation
        arriving = [at.settled if is_reduced else at for at, is_reduced in zip(operands, situation.arrives_reduced)]
        has_split_keys = situation.is_attention and bool(operands[1].dims[SEQUENCE])
        used = (sequence_rule(call) or rule) if has_split_keys else rule
        biases = (situation.protected_axes, situation.discounts, situation.barred_axes)
        choice = Choice(used, self.mesh, arriving, preferred, *biases)
        placement = _shared(choice.best())

        needs = [(index, at) for index, at in enumerate(placement.operands) if index not in rule.relation.shape_only]
        decision = Decision(placement, [(index, at.settled) for index, at in needs if at is not None])
        if choice.has_weighed_bytes or has_split_keys:
            self.by_rule[rule, key] = decision
        else:
            self.for_any_sizes[key] = decision
        return decision
