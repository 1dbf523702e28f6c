"""Rules for the ops that give a tensor a shape with dynamic sizes: reshapes, expansions and fills.

Such an op's own relation cannot tell which dynamic size is which, least of all if the program computes the shape.
"""

import math
from collections.abc import Set
from functools import lru_cache
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...analysis.shapes.symbolic import ONE, Size, SymbolicShapes, padded
from ...dialects.define.call import Call
from ...dialects.define.definition import pd
from ...dialects.define.dims import REDUCTIONS, Dims, shaped
from ...dialects.define.relation import freeze
from ...dialects.ir.operation import DefinedOp
from ...dialects.types import Meta, meta_of
from ..propagation.rule import Rule
from .merged import RESHAPES, Leads, aligned, block_of, lead_of

EXPANSIONS = {pd.expand, pd.tile, pd.expand_grad, pd.tile_grad}
SHAPING_OPS = {*RESHAPES, *EXPANSIONS, pd.full_with_tensor}


class Pair(NamedTuple):
    """A dimension of the op's `x` and one of its shaped tensor, which are split alike."""

    old: int
    new: int
    divides: int = 0
    is_assumed: bool = False
    """Their unknowns are only taken to be equal, so the lowered program has to check."""


class Shaping(NamedTuple):
    pairs: tuple[Pair, ...] = ()
    free: tuple[int, ...] = ()
    """The dimensions of the shaped tensor that the op makes, and can make in shards."""


def shaped_value(op: DefinedOp) -> SSAValue:
    """The tensor that has the new shape: the result, or for a grad op the incoming gradient."""
    return op.results[0] if op.DEFINITION.forward is None else op["out_grad"]


def shaping_of(op: DefinedOp, shapes: SymbolicShapes, leads: Leads, readable: Set[Size]) -> Shaping | None:
    """None if the op's own relation has to do. `readable` are the unknowns that a rank can look up before the op."""
    source, target = shapes.of(op.operands[0]), shapes.of(shaped_value(op))
    is_static = not any(size.unknowns for size in (*source, *target))
    if (is_static and op.call.relation) or not all(size.number for size in (*source, *target)):
        return None
    if op.DEFINITION in RESHAPES:
        return _reshaping(source, target, leads, readable)
    if op.DEFINITION is pd.full_with_tensor:
        source = ()
    source = tuple(padded(source, len(target)))
    if op.DEFINITION in (pd.tile, pd.tile_grad) and any(old not in (ONE, new) for old, new in zip(source, target)):
        return None
    if any(old != new and not readable >= new.factors for old, new in zip(source, target)):
        return None
    return _expansion(source, target, leads, added=len(target) - meta_of(op.operands[0]).ndim)


def _reshaping(source: tuple[Size, ...], target: tuple[Size, ...], leads: Leads, readable: Set[Size]) -> Shaping | None:
    pairs: list[Pair] = []
    unread = {dim for dim, size in enumerate(target) if not readable >= size.factors}
    for old, new in aligned(source, target):
        before, after = source[old], target[new]
        lead_before, lead_after = lead_of(before, leads), lead_of(after, leads)
        rest = Size.product(source).over(before)
        is_equal = before == after or rest == Size.product(target).over(after)  # since the elements are as many
        is_cut_alike = is_equal and block_of(before, leads) == block_of(after, leads)
        if is_cut_alike or (lead_before and lead_before == lead_after):
            pairs.append(Pair(old, new))
        elif lead_before and lead_after and _have_met(lead_before, lead_after):
            # The check is of the two sizes, or else the reshape's own of the number of elements.
            if not unread or (before.is_unknown and after.is_unknown and new not in unread):
                pairs.append(Pair(old, new, is_assumed=True))
        elif before not in leads and after not in leads and math.gcd(before.number, after.number) > 1:
            pairs.append(Pair(old, new, divides=math.gcd(before.number, after.number)))
    unread -= {pair.new for pair in pairs if source[pair.old].unknowns == target[pair.new].unknowns}
    return Shaping(tuple(pairs)) if len(unread) < 2 else None


def _have_met(one: Size, other: Size) -> bool:
    """Whether two unknowns are equal unless one is a broadcast 1."""
    return not set(one.unknowns[0]).isdisjoint(other.unknowns[0])


def _expansion(source: tuple[Size, ...], target: tuple[Size, ...], leads: Leads, added: int) -> Shaping:
    pairs: list[Pair] = []
    free: list[int] = []
    for dim, (before, after) in enumerate(zip(source, target)):
        if before == ONE:
            if not after.unknowns or lead_of(after, leads):
                free.append(dim)
        elif before == after:
            pairs.append(Pair(dim - added, dim))
        elif before.is_unknown and after.is_unknown:
            pairs.append(Pair(dim - added, dim, is_assumed=True))
    return Shaping(tuple(pairs), tuple(free))


@lru_cache(maxsize=1 << 10)
def shaping_rule(call: Call, tensor: Meta, shaping: Shaping) -> Rule:
    """`tensor` is the type of the shaped value."""
    operands = [shaped(operand.shape, operand.dtype) for operand in call.metas]
    x = operands[0]
    is_gradient = call.op.forward is not None
    new = operands[1] if is_gradient else shaped(tensor.shape, tensor.dtype)
    for pair in shaping.pairs:
        x.dims[pair.old].join(new.dims[pair.new], pair.divides)
    splittable = {new.dims[dim].factor for dim in (*shaping.free, *(pair.new for pair in shaping.pairs))}
    whole = [dim for each in (*operands, new) for dim in each.dims if dim.factor not in splittable]

    if call.op is pd.full_with_tensor:
        dims = Dims(new, whole=whole)
    elif not is_gradient:
        dims = Dims(new, whole=whole, linear=[[x]], commutes=REDUCTIONS)
    else:
        summed = [new.dims[dim] for dim in shaping.free]
        kinds = REDUCTIONS if call.op in RESHAPES else ["sum"]
        dims = Dims(x.like(dtype=new.dtype), whole=whole, reduced=summed, linear=[[new]], commutes=kinds)
    return Rule(freeze(operands, dims, call.shape_only), can_partition=False)
