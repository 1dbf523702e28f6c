"""How to lower an op at a placement. It is worked out and checked once for all ops that are alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from xdsl.ir import Attribute

from ...dialects.define.call import Call
from ...dialects.define.definition import Op
from ...dialects.dist.placement import Mesh, OpPlacement
from ..attention import by_own_rule, over_heads, runs_in_blocks, sequence_axes, sequence_rule
from ..partitioners import PARTITIONERS, Partitioner
from ..propagation.rule import Rule, rule_for
from .attention_blocks import attend_in_blocks
from .checks import check_against_rule, expect_replicated

OperandDim = tuple[int, int]
"""An operand's index, and one of its dimensions."""


@dataclass(frozen=True)
class Recipe:
    """Unless a partitioner or the body takes its place, the op itself runs on its operands' shards."""

    is_split: bool = False
    partitioner: Partitioner | None = None
    uses_body: bool = False
    placement: OpPlacement | None = None
    """Where the op really runs, if that is not where its `dist_attr` says."""
    shape_only: frozenset[int] = frozenset()
    """The operands of which the op reads no data."""
    assumed_equal: Sequence[Sequence[OperandDim]] = ()
    """Groups of dynamic dimensions that are split on the assumption that none is a broadcast 1."""
    restricted: frozenset[OperandDim] = frozenset()
    """The dimensions that the op cannot take split, or not in every way."""
    local_types: dict[tuple[int, ...], tuple[Sequence[Attribute], Sequence[Attribute]]] = field(default_factory=dict)
    """A cache: global result types with their local forms, by the `id`s of the former, which are slow to hash."""


class Recipes:
    """Those of one lowering. Ops that differ only in their sizes share a recipe."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._by_structure: dict[tuple[Op, object, OpPlacement], Recipe] = {}

    def find(self, call: Call, placement: OpPlacement, rule: Rule | None) -> Recipe:
        """`rule` takes the place of the call's own."""
        if rule is None and sequence_axes(call, placement) and (rule := sequence_rule(call)):
            return self._over_split_sequence(call, placement, rule)
        return self._by_rule(call, placement, rule or rule_for(call))

    def _over_split_sequence(self, call: Call, placement: OpPlacement, rule: Rule) -> Recipe:
        """Attention runs on a share of the heads if it can, or else on blocks of the keys."""
        mesh = self._mesh
        check_against_rule(rule, mesh, placement)
        placement = over_heads(mesh, call, placement)
        axes = sequence_axes(call, placement)
        if axes and runs_in_blocks(mesh, call, axes):
            recipe = replace(self._by_rule(call, placement, rule), partitioner=attend_in_blocks)
        else:
            placement = by_own_rule(mesh, call, placement) if axes else placement
            recipe = self._by_rule(call, placement, rule_for(call))
        # The kernels of the gradient read all that was saved, so no stand-in of the same shape will do.
        return replace(recipe, placement=placement, shape_only=frozenset())

    def _by_rule(self, call: Call, placement: OpPlacement, rule: Rule | None) -> Recipe:
        if rule is None:
            expect_replicated((*placement.operands, *placement.results))
            every_dim = [(index, dim) for index, tensor in enumerate(call.metas) for dim in range(tensor.ndim)]
            return Recipe(restricted=frozenset(every_dim))
        key = (call.op, rule.structure, placement)
        recipe = self._by_structure.get(key)
        if recipe is None:
            check_against_rule(rule, self._mesh, placement)
            recipe = self._by_structure[key] = _recipe(call.op, rule, placement)
        return recipe


def _recipe(op: Op, rule: Rule, placement: OpPlacement) -> Recipe:
    factors = rule.relation.factors
    factor_of: dict[OperandDim, int] = {}
    for index, own in enumerate(rule.relation.operands):
        factor_of.update(((index, dim), factor) for dim, factor in enumerate(own))
    restricted = [dim for dim, factor in factor_of.items() if factors[factor].whole or factors[factor].divides]

    split_factors = list(rule.assignment_of(placement))
    assumed_equal: list[list[OperandDim]] = []
    for split in split_factors:
        if factors[split].assumed:
            assumed_equal.append([dim for dim, factor in factor_of.items() if factor == split])

    has_partitioner = op in PARTITIONERS
    return Recipe(
        is_split=bool(split_factors),
        partitioner=PARTITIONERS.get(op) if split_factors else None,
        uses_body=not has_partitioner and any(factors[split].aware for split in split_factors),
        shape_only=rule.relation.shape_only,
        assumed_equal=assumed_equal,
        restricted=frozenset(restricted),
    )
