"""Where a dimension is cut that a reshape has merged from a dynamic one and others.

If `?x4x8` becomes `?x8`, the ranks can keep their shards only if the rows are cut in fours, whatever the batch size.
So such a size has a *leading* unknown: that is what is split, and each of its elements takes a block of rows with it.
All dimensions of one size are cut alike, so a placement still means one thing.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from xdsl.ir import Operation

from ...analysis.shapes.symbolic import ONE, Size, SymbolicShapes
from ...dialects.define.definition import pd
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.types import meta_of_type

Leads = dict[Size, Size]
"""The leading unknown of each merged size."""


def lead_of(size: Size, leads: Leads) -> Size | None:
    return size if size.is_unknown else leads.get(size)


def block_of(size: Size, leads: Leads) -> Size:
    """A dimension of this size is cut only between blocks of so many elements."""
    return size.over(leads.get(size, size)) or ONE


@lru_cache(maxsize=1 << 10)
def aligned(source: tuple[Size, ...], target: tuple[Size, ...]) -> list[tuple[int, int]]:
    """The pairs of dimensions that lead the same run of elements before and after a reshape."""
    pairs: dict[int, int] = {}
    for old in (dim for dim, size in enumerate(source) if size != ONE):
        for new in (dim for dim, size in enumerate(target) if size != ONE and dim not in pairs.values()):
            has_same_head = Size.product(source[:old]) == Size.product(target[:new])
            if has_same_head or Size.product(source[old:]) == Size.product(target[new:]):
                pairs[old] = new
                break
    return list(pairs.items())


def find_leads(ops: Sequence[Operation], shapes: SymbolicShapes, readable: set[Size]) -> Leads:
    """`readable` are the unknowns whose value a rank can look up."""
    leads: Leads = {}
    for op in ops:
        if is_op(op, pd.reshape, pd.flatten):
            source, target = shapes.of(op.operands[0]), shapes.of(op.results[0])
            for old, new in aligned(source, target):
                lead = lead_of(source[old], leads)
                merged = target[new]
                if lead and not merged.is_unknown and merged.over(lead) and readable.issuperset(merged.factors):
                    leads.setdefault(merged, lead)
    if leads:
        _drop_conflicts(leads, {group for op in ops for group in _split_alike(op, shapes) if len(group) > 1})
    return leads


def _split_alike(op: Operation, shapes: SymbolicShapes) -> Iterator[frozenset[Size]]:
    """Sets of sizes that an op needs cut in the same places. A 1 stands for the ordinary cut."""
    if is_op(op, pd.write_back) or op.regions or op.next_op is None:
        # State, and what control flow hands on, is cut in the ordinary way.
        for value in op.operands:
            if meta_of_type(value.type):
                yield from (frozenset([size, ONE]) for size in shapes.of(value))
    elif isinstance(op, DefinedOp) and op.DEFINITION not in RESHAPES and (relation := op.call.relation):
        groups: dict[int, set[Size]] = {}
        for value, factors in zip((*op.operands, *op.results), (*relation.operands, *relation.results)):
            if factors and meta_of_type(value.type):
                for factor, size in zip(factors, shapes.of(value)):
                    groups.setdefault(factor, set()).add(size)
        yield from (frozenset(sizes) for factor, sizes in groups.items() if not relation.factors[factor].whole)


def _drop_conflicts(leads: Leads, groups: Iterable[frozenset[Size]]) -> None:
    """A merged size that meets one with other blocks, as an input that came flat, is cut in the ordinary way."""

    def is_conflict(group: frozenset[Size]) -> bool:
        blocks = [block_of(size, leads) for size in group]
        return len({(block.number, len(block.unknowns)) for block in blocks}) > 1

    while conflicts := list(filter(is_conflict, groups)):
        for size in frozenset[Size]().union(*conflicts):
            leads.pop(size, None)


RESHAPES = {pd.reshape, pd.flatten, pd.reshape_grad, pd.flatten_grad, pd.unsqueeze_grad, pd.squeeze_grad}
