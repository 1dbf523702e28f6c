"""An op on shards is the op on whole tensors, if its dimension relation allows their splits."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from ....dialects.define.call import Call
from ....dialects.define.relation import Relation
from ....dialects.errors import ShapeError
from ....dialects.types import Meta, is_float
from ..algebra.numbers import is_unknown
from ..algebra.terms import Terms
from ..meanings.evaluation import Meanings
from ..meanings.sizes import meta_with
from .mesh import Ranks
from .values import Axes, Fault, Held, listed

_CUTTING = {"concat", "split", "split_with_num", "slice", "concat_grad", "slice_grad", "tile", "unbind", "stack"}
"""People pack shards with these, which may be right."""


class Split(NamedTuple):
    axes: Axes
    local: int
    size: int
    """Each rank has `local` of `size`, and as large a share of the other dimensions of this factor."""
    operand: int
    dim: int


class NeedsBody(Fault):
    """The op reads a size or a position that its split changes."""


def on_shards(
    meanings: Meanings,
    ranks: Ranks,
    call: Call,
    operands: Sequence[Held],
    declared: Sequence[Meta | None],
    unsplit: Call | None = None,
) -> list[Held | None]:
    """A caller that has checked what the op does about sizes and positions gives the `unsplit` call."""
    if all(x.is_whole for x in operands):
        return [x and Held.whole(x) for x in meanings.apply(call, [x.term for x in operands], declared)]
    operands, relation, splits = _aligned(meanings.terms, call, unsplit or call, operands)
    call = unsplit or call
    _expect_splittable(ranks, call, operands, relation, splits, is_aware=unsplit is not None)
    operands, passed = _partial_operands(meanings, ranks, call, operands, relation, splits)

    results: list[Held | None] = []
    terms = meanings.apply(call, [x.term for x in operands], declared)
    for term, factors, pending in zip(terms, relation.results, relation.pending):
        if term is None or factors is None:
            results.append(None)
            continue
        own = [splits.get(factor) for factor in factors]
        local = tuple([size * split.local // split.size if split else size for size, split in zip(term.shape, own)])
        kinds = passed | {axis: kind for factor, kind in pending if factor in splits for axis in splits[factor].axes}
        if len(set(kinds.values())) > 1:
            raise Fault("the verifier cannot follow partial values of two kinds")
        axes = tuple([split.axes if split else () for split in own])
        results.append(ranks.settled(Held(term, local, axes, frozenset(kinds), next(iter(kinds.values()), "sum"))))
    return results


def _relation(call: Call, shapes: Sequence[Sequence[int]]) -> Relation | None:
    return call.with_metas(tuple([meta_with(shape, like) for shape, like in zip(shapes, call.metas)])).relation


def _aligned(
    terms: Terms, call: Call, unsplit: Call, operands: Sequence[Held]
) -> tuple[list[Held], Relation, dict[int, Split]]:
    """A dimension that repeats takes the split of those that it is paired with. So may one of size 1, if it must."""
    local = _relation(call, [x.local for x in operands])
    if local is None:
        index = next(index for index, x in enumerate(operands) if not x.is_whole)
        raise Fault(f"{{{index}}} is {operands[index]}, and nothing says what this op does on shards")
    given = _splits(local, operands)
    operands = [_as_copies(terms, x, factors, given) for x, factors in zip(operands, local.operands)]
    try:
        return _with_splits(unsplit, _adopted(operands, local, given, single=False))
    except Fault:
        return _with_splits(unsplit, _adopted(operands, local, given, single=True))


def _splits(relation: Relation, operands: Sequence[Held]) -> dict[int, Split]:
    found: dict[int, Split] = {}
    for index, (x, factors) in enumerate(zip(operands, relation.operands)):
        for dim, axes in enumerate(x.axes):
            if axes and (factors[dim] not in found or x.term.stored[dim] != 1):
                found[factors[dim]] = Split(axes, x.local[dim], x.term.shape[dim], index, dim)
    return found


def _as_copies(terms: Terms, x: Held, factors: Sequence[int], splits: dict[int, Split]) -> Held:
    """A whole dimension that is copies of a shorter one is also a shard of more copies."""
    for dim, factor in enumerate(factors):
        split = None if x.axes[dim] else splits.get(factor)
        if (
            split
            and not any(map(x.uses, split.axes))
            and (term := terms.repeated_further(x.term, dim, Fraction(split.size, split.local)))
        ):
            x = x._replace(term=term).with_dim(dim, x.local[dim], split.axes)
    return x


def _adopted(operands: Sequence[Held], local: Relation, splits: dict[int, Split], single: bool) -> list[Held]:
    found: list[Held] = []
    for x, factors in zip(operands, local.operands):
        for dim, stored in enumerate(x.term.stored):
            split = splits.get(factors[dim]) if stored == 1 else None
            if split and (x.local[dim] != 1 or single or x.term.is_uniform):
                size, rest = divmod(x.local[dim] * split.size, split.local)
                if not rest:
                    x = x.with_dim(dim, x.local[dim], split.axes, size)
        found.append(x)
    return found


def _with_splits(call: Call, operands: list[Held]) -> tuple[list[Held], Relation, dict[int, Split]]:
    try:
        relation = _relation(call, [x.term.shape for x in operands])
    except ShapeError:
        relation = None
    if relation is None:
        raise _mismatch(call, operands, range(min(len(operands), 4)))
    splits = _splits(relation, operands)
    for index, (x, factors) in enumerate(zip(operands, relation.operands)):
        for dim, factor in enumerate(factors):
            split = splits.get(factor)
            if split and (x.axes[dim] != split.axes or x.local[dim] * split.size != x.term.shape[dim] * split.local):
                fault = _mismatch(call, operands, sorted({index, split.operand}))
                fault.is_certain &= x.axes[dim] != split.axes or not is_unknown(x.term.shape[dim])
                raise fault
    return operands, relation, splits


def _mismatch(call: Call, operands: Sequence[Held], chosen: Sequence[int]) -> Fault:
    facts = ", but ".join(f"{{{index}}} is {operands[index]}" for index in chosen)
    return Fault(f"{facts}; {call.op.short_name} pairs shards that do not belong together", _is_certain(call))


def _is_certain(call: Call) -> bool:
    return call.op.short_name not in _CUTTING


def _expect_splittable(
    ranks: Ranks, call: Call, operands: Sequence[Held], relation: Relation, splits: dict[int, Split], is_aware: bool
) -> None:
    users: dict[str, Split] = {}
    read = (factors for index, factors in enumerate(relation.operands) if index not in call.shape_only)
    mattering = {factor for factors in (*read, *relation.results) for factor in factors or ()}
    mattering |= {factor for pending in relation.pending for factor, _ in pending}
    for index, split in splits.items():
        factor = relation.factors[index]
        ways = ranks.count(split.axes)
        does_divide = not factor.divides or (split.local * ways == split.size and factor.divides % ways == 0)
        if factor.whole or factor.cooperative or not does_divide or (factor.aware and not is_aware):
            fact = f"{{{split.operand}}} is split over {listed(split.axes)} along dimension {split.dim}"
            text = f"{fact}; {call.op.short_name} needs that dimension whole"
            if factor.whole or factor.cooperative:
                raise Fault(text, _is_certain(call) and not is_unknown(operands[split.operand].term.shape[split.dim]))
            raise NeedsBody(text)
        for axis in split.axes if index in mattering else ():
            if (other := users.setdefault(axis, split)) is not split:
                raise _mismatch(call, operands, sorted({other.operand, split.operand}))


def _partial_operands(
    meanings: Meanings, ranks: Ranks, call: Call, operands: list[Held], relation: Relation, splits: dict[int, Split]
) -> tuple[list[Held], dict[str, str]]:
    """Gives the axes over which the results are partial because the op is linear, each with its kind."""
    passed: dict[str, str] = {}
    for axis in sorted({axis for x in operands for axis in x.partial}):
        holders = {index for index, x in enumerate(operands) if axis in x.partial}
        first = min(holders)
        kind = operands[first].kind
        groups = _linear_groups(meanings, call, relation, kind)
        group = next((group for group in groups if holders <= set(group)), None)
        if group is None or any(axis in split.axes for split in splits.values()):
            text = f"{{{first}}} is a partial {kind} over {listed([axis])}; {call.op.short_name} needs it whole"
            raise Fault(text, is_certain=kind == "sum" and (group is None or _is_certain(call)))
        for index in group:
            if operands[index].term.scale or kind != "sum" or operands[index].partial:
                ranks.note, note = "", ranks.note
                operands[index] = ranks.as_partial(operands[index], axis, kind)
                ranks.note = f"{{{index}}} {ranks.note}" if ranks.note else note
        passed[axis] = kind
    return operands, passed


def _linear_groups(meanings: Meanings, call: Call, relation: Relation, kind: str) -> Sequence[Sequence[int]]:
    """Over the reals, more ops are linear than their relations say."""
    name = call.op.short_name
    is_real_cast = name == "cast" and all(x and is_float(x.dtype) for x in (*call.metas, *relation.result_metas))
    if is_real_cast or name in ("split", "split_with_num", "unbind"):
        return [[0]]
    declared = relation.linear if kind in relation.commutes else ()
    return [*declared, *meanings.function(call).linear_groups] if kind == "sum" else declared
