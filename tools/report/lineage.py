"""How each value came by its sharding, read from the `dist_attr`s that propagation left."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.caching import CACHE_SIZE
from ...dialects.define.definition import dist, pd
from ...dialects.dist.attributes import OpPlacementAttr
from ...dialects.dist.placement import Axes, OpPlacement, Placement
from ...dialects.dist.program import DIST_ATTR
from ...dialects.ir.control_flow import YieldOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import place
from ...dialects.ir.program import ops_in
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import meta_of_type
from .names import Names, op_name
from .origins import Node, Search

PLAN, PROGRAM = "the plan", "the program"
Authors = Mapping[object, str]
"""Who asked for a placement: by the annotating op, or by a variable's name and an axis."""


def constrained_variable(op: Operation) -> DefinedOp | None:
    """The input or the state whose placement an annotation fixes."""
    if not is_op(op, dist.shard_tensor):
        return None
    owner = operands_of(op)[0].owner
    return owner if isinstance(owner, DefinedOp) and owner.DEFINITION.is_named else None


def has_placements(block: Block) -> bool:
    return block.first_op is not None and DIST_ATTR in block.first_op.attributes


@lru_cache(maxsize=CACHE_SIZE)
def _role(at: Placement | None, axis: str) -> int | None:
    """The dimension that the axis splits, or -1 if the value is partial over it."""
    if at is None or axis not in at.axes:
        return None
    return next((dim for dim, axes in enumerate(at.dims) if axis in axes), -1)


@lru_cache(maxsize=CACHE_SIZE)
def _needs(placement: OpPlacement) -> list[tuple[int, Placement, Axes]]:
    return [(index, need, need.axes) for index, need in enumerate(placement.operands) if need is not None]


class Lineage:
    """`values` has a row for each tensor. All is worked out at once, since lowering then replaces the ops."""

    def __init__(self, block: Block, authors: Authors) -> None:
        self.names, self.authors = Names(block), authors
        self.values: list[dict[str, Any]] = []
        self.ids: dict[SSAValue, int] = {}
        self.variables: dict[str, int] = {}
        self.nodes: dict[Operation, Node] = {}
        self._at: list[Placement] = []
        self._makers: dict[int, list[Node]] = defaultdict(list)
        self._readers: dict[str, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
        self._holding: dict[str, list[int]] = defaultdict(list)
        self._first_readers: dict[tuple[int, Placement], Operation] = {}
        for op in ops_in(block):
            if type(found := op.attributes.get(DIST_ATTR)) is OpPlacementAttr:
                self._add(op, found.data)
        self._constraints = [node for op, node in self.nodes.items() if op in authors and node.results]
        for axis in sorted(self._holding):
            self._search(axis)

    def first_reader(self, value: SSAValue, need: Placement) -> Operation | None:
        """Of a partial value."""
        return self._first_readers.get((self.ids.get(value, -1), need))

    def _add(self, op: Operation, placement: OpPlacement) -> None:
        ids, operands = self.ids, operands_of(op)
        if len(operands) == 1 and constrained_variable(op) and operands[0] in ids:
            for result in op.results:
                ids[result] = ids[operands[0]]
            return
        node = self.nodes[op] = Node(op, operands, [], self._add_rows(op, placement.results) if op.results else [])
        for index, need, axes in _needs(placement):
            row = ids.get(operands[index])
            if row is None:
                continue
            if self._at[row].partial:
                self._first_readers.setdefault((row, need), op)
            if axes:
                node.reads.append(row)
            for axis in axes:
                self._readers[axis][row].append(node)

        if not isinstance(op, DefinedOp):
            self._join_regions(node)
        elif op.DEFINITION.is_named:
            name = op["name"]
            if node.results:
                self.variables[name] = node.results[0]
            elif op.DEFINITION is pd.write_back and name in self.variables:
                node.results.append(self.variables[name])
        for row in node.results if node.reads else ():
            self._makers[row].append(node)

    def _add_rows(self, op: Operation, made: Sequence[Placement | None]) -> list[int]:
        name, layer, where = op_name(op), self.names.layers.get(op, ""), place(op)
        added: list[int] = []
        for value in op.results:
            at = made[value.index]
            if at is not None and (tensor := meta_of_type(value.type)):
                row = self.ids[value] = len(self.values)
                subject = self.names.subjects.get(value)
                self.values.append(
                    {
                        "id": row,
                        "op": name,
                        "name": str(subject) if subject else "",
                        "layer": layer,
                        "place": where,
                        "placement": str(at),
                        "shape": tensor.spelling[0],
                        "from": {},
                    }
                )
                self._at.append(at)
                added.append(row)
                for axis in at.axes:
                    self._holding[axis].append(row)
        return added

    def _join_regions(self, node: Node) -> None:
        """A loop's arguments stand for its results, and a yield makes those of its op."""
        op, ids = node.op, self.ids
        for inner in (inner for region in op.regions for inner in region.blocks):
            ids.update((argument, ids[value]) for argument, value in zip(inner.args, op.results) if value in ids)
        if isinstance(op, YieldOp) and (parent := op.parent_op()):
            node.results = [ids[value] for value in parent.results if value in ids]

    def _roots(self, axis: str) -> tuple[dict[int, str], dict[int, str]]:
        """The values for which the axis was asked; and those that a pass constrained, perhaps to no effect."""
        asked, constrained = dict[int, str](), dict[int, str]()
        for name, index in self.variables.items():
            if author := self.authors.get((name, axis)):
                (asked if author in (PLAN, PROGRAM) else constrained)[index] = author
        for node in self._constraints:
            author, index, source = self.authors[node.op], node.results[0], self.ids.get(node.operands[0])
            if is_op(node.op, dist.shard_tensor):
                (asked if author in (PLAN, PROGRAM) else constrained)[index] = author
            elif source is None or _role(self._at[source], axis) != _role(self._at[index], axis):
                asked[index] = author
        return asked, constrained

    def _search(self, axis: str) -> None:
        asked, constrained = self._roots(axis)
        search = Search(self._makers, self._readers[axis], self._holding[axis], constrained)
        search.start_from(asked)
        search.start_from(constrained)
        for row, origin in search.origins.items():
            self.values[row]["from"][axis] = origin
