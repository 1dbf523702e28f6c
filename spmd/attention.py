"""Context parallelism: fused attention whose queries, keys and values are all split along the sequence.

To propagation the sequence is one factor, which the op keeps split. Lowering then finds a way to run it: the ranks
trade their share of the sequence for a share of the heads, as in DeepSpeed-Ulysses, or else see the keys in blocks.
"""

from dataclasses import replace
from functools import lru_cache

from ..dialects.define.call import Call
from ..dialects.define.definition import Op, pd
from ..dialects.define.relation import SPLITTABLE
from ..dialects.dist.placement import Axes, Mesh, OpPlacement
from ..dialects.types import DYNAMIC
from .propagation.rule import Rule, rule_for

SEQUENCE, HEADS = 1, 2
"""Dimensions of q, k and v, which are the first three operands."""
_ATTENTION = ("pd_op.flash_attn", "pd_op.fused_dot_product_attention")


def is_attention(op: Op) -> bool:
    return (op.forward or op).name in _ATTENTION


@lru_cache(maxsize=1 << 8)
def sequence_rule(call: Call) -> Rule | None:
    """The rule that splits queries and keys alike. A mask is split with the queries, and has all the keys."""
    own = rule_for(call)
    if own is None or any(tensor.shape[SEQUENCE] in (0, 1) for tensor in call.metas[:2]):
        return None
    relation = own.relation
    queries, keys = (factors[SEQUENCE] for factors in relation.operands[:2])
    sequence, all_keys = len(relation.factors), len(relation.factors) + 1

    def renamed(factors: tuple[int, ...]) -> tuple[int, ...]:
        is_like_k = len(factors) == 4 and factors[SEQUENCE] == keys
        names = {queries: sequence, keys: sequence if is_like_k else all_keys}
        return tuple(names.get(factor, factor) for factor in factors)

    joined = replace(
        relation,
        factors=(*relation.factors, SPLITTABLE, SPLITTABLE._replace(whole=True)),
        operands=tuple(map(renamed, relation.operands)),
        results=tuple(factors and renamed(factors) for factors in relation.results),
        pending=tuple(tuple(entry for entry in each if entry[0] not in (queries, keys)) for each in relation.pending),
    )
    return Rule(joined, own.can_partition)


def sequence_axes(call: Call, placement: OpPlacement) -> Axes:
    """The axes that split the sequence of both the queries and the keys, if this is attention."""
    if not is_attention(call.op):
        return ()
    q, k = placement.operands[:2]
    if q is None or k is None or len(q.dims) != 4 or q.dims[SEQUENCE:HEADS] != k.dims[SEQUENCE:HEADS]:
        return ()
    return q.dims[SEQUENCE]


def over_heads(mesh: Mesh, call: Call, placement: OpPlacement) -> OpPlacement:
    """With as many of the sequence's minor axes on the heads as divide the key heads evenly."""
    rule = sequence_rule(call)
    assert rule is not None
    q, k = rule.relation.operands[:2]
    key_heads = call.metas[1].shape[HEADS]
    assignment = rule.assignment_of(placement)
    axes = assignment[q[SEQUENCE]]
    if q[HEADS] != k[HEADS] or key_heads == DYNAMIC:
        return placement
    for kept in range(len(axes)):
        on_heads = assignment.get(q[HEADS], ()) + axes[kept:]
        if key_heads % mesh.ways(on_heads) == 0 and rule.allows(mesh, q[HEADS], on_heads):
            return rule.placement(assignment | {q[SEQUENCE]: axes[:kept], q[HEADS]: on_heads})
    return placement


def runs_in_blocks(mesh: Mesh, call: Call, axes: Axes) -> bool:
    """Blocks need equal shards of the keys, and a kernel that neither draws by position nor hands out its weights."""
    queries, keys = (tensor.shape[SEQUENCE] for tensor in call.metas[:2])
    attributes = call.attributes
    if (call.op.forward or call.op) is not pd.flash_attn or DYNAMIC in (queries, keys) or keys % mesh.ways(axes):
        return False
    drops = attributes["dropout"] and not attributes.get("is_test")
    return not (drops or attributes.get("return_softmax") or attributes.get("is_block"))


def by_own_rule(mesh: Mesh, call: Call, placement: OpPlacement) -> OpPlacement:
    """The last resort: only the keys stay split, or else only the queries, if the op's own rule allows either."""
    rule, own = sequence_rule(call), rule_for(call)
    assert rule is not None and own is not None
    assignment = rule.assignment_of(placement)
    axes = assignment.pop(rule.relation.operands[0][SEQUENCE])
    queries, keys = (factors[SEQUENCE] for factors in own.relation.operands[:2])
    kept = [factor for factor in (keys, queries) if own.allows(mesh, factor, axes)]
    return own.placement(assignment | dict.fromkeys(kept[:1], axes))
