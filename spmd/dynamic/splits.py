"""All that propagation and lowering need to know of a program's dynamic sizes. Each works it out anew."""

from collections.abc import Sequence, Set
from itertools import islice

from xdsl.ir import Block, Operation, SSAValue

from ...analysis.shapes.symbolic import Size, SymbolicShapes
from ...dialects.define.definition import pd
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.program import ops_in
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import meta_of, meta_of_type
from ..propagation.rule import Rule
from .merged import Leads, find_leads
from .shaping import SHAPING_OPS, Shaping, shaped_value, shaping_of, shaping_rule

_MOST_HOLDERS = 8
_READING_SIZES = {op.name for op in (*SHAPING_OPS, pd.nonzero, pd.shape, pd.shape64)}


class DynamicSplits:
    """It is empty for a program whose sizes are static.

    On sub-meshes a rank may not hold the tensor that has a size, so there none is looked up, and none is merged.
    """

    def __init__(
        self, block: Block | None = None, dead: Set[Operation] = frozenset(), on_sub_meshes: bool = False
    ) -> None:
        self.shapes = SymbolicShapes()
        self.rules: dict[Operation, Rule] = {}
        """These take the place of the ops' own."""
        self.shapings: dict[Operation, Shaping] = {}
        self.routes: dict[Operation, list[Operation]] = {}
        """For each `nonzero` that can run on shards, the ops that have its rows."""
        self.leads: Leads = {}
        self.holders: dict[Size, list[tuple[SSAValue, int]]] = {}
        """For each unknown, the first few values outside any region that have a dimension of that size."""
        if block is None or not _needs_sizes(block):
            return
        ops = [op for op in ops_in(block) if op not in dead]
        new_unknowns = self._follow(ops, holding=None if on_sub_meshes else block)
        self.leads = find_leads(ops, self.shapes, set(self.holders))
        self._add_shapings(ops, new_unknowns)
        self._add_routes(ops)

    def _follow(self, ops: Sequence[Operation], holding: Block | None) -> dict[Operation, list[Size]]:
        """Gives the unknowns that each op of the block `holding` is the first to hold."""
        first: dict[Operation, list[Size]] = {}
        for op in ops:
            if isinstance(op, DefinedOp):
                self.shapes.follow(op)
            for value in _dynamic(op.results) if op.parent is holding else ():
                for dim, size in enumerate(self.shapes.of(value)):
                    if size.is_unknown:
                        holders = self.holders.setdefault(size, [])
                        if not holders:
                            first.setdefault(op, []).append(size)
                        if len(holders) < _MOST_HOLDERS:
                            holders.append((value, dim))
        return first

    def _add_shapings(self, ops: Sequence[Operation], new_unknowns: dict[Operation, list[Size]]) -> None:
        readable: set[Size] = set()
        for op in ops:
            if isinstance(op, DefinedOp) and op.DEFINITION in SHAPING_OPS:
                shaping = shaping_of(op, self.shapes, self.leads, readable)
                if shaping is not None:
                    self.shapings[op] = shaping
                    self.rules[op] = shaping_rule(op.call, meta_of(shaped_value(op)), shaping)
            if not op.regions:  # or the ops within would come after it
                readable.update(new_unknowns.get(op, ()))

    def _add_routes(self, ops: Sequence[Operation]) -> None:
        nonzeros = [op for op in ops if isinstance(op, DefinedOp) and op.DEFINITION is pd.nonzero]
        if not nonzeros:
            return
        from .routing import routing_rules  # it imports the families of all the ops that it knows

        with_member: dict[int, dict[Operation, None]] = {}
        for op in ops:
            sizes = [size for value in _dynamic((*op.operands, *op.results)) for size in self.shapes.of(value)]
            for member in {member for size in sizes for unknown in size.unknowns for member in unknown}:
                with_member.setdefault(member, {})[op] = None
        for nonzero in nonzeros:
            rows = self.shapes.of(nonzero.results[0])[0]
            if rows.is_unknown:
                others = [op for op in with_member[rows.unknowns[0][0]] if op is not nonzero]
                if found := routing_rules(nonzero, others, self.shapes, self.rules):
                    self.rules.update(found)
                    self.routes[nonzero] = others


def _dynamic(values: Sequence[SSAValue]) -> list[SSAValue]:
    return [value for value in values if (tensor := meta_of_type(value.type)) and not tensor.is_static]


def _needs_sizes(block: Block) -> bool:
    values: list[SSAValue] = []
    for op in ops_in(block):
        if op.name in _READING_SIZES:
            values += islice(operands_of(op), 1)
            values += op.results
    return bool(_dynamic(values))
