"""How each value came by its sharding, read from the `dist_attr`s that propagation left.

For each mesh axis, a search starts at the annotations and follows the ops that keep the axis. It prefers the way that
data flows, and steps from a reader back to its operands only for what is then left over.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.caching import CACHE_SIZE
from ...dialects.define.definition import dist, pd
from ...dialects.dist.attributes import OpPlacementAttr
from ...dialects.dist.placement import Placement
from ...dialects.dist.program import DIST_ATTR
from ...dialects.ir.control_flow import YieldOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import place
from ...dialects.ir.program import ops_in
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import meta_of_type, show_shape
from .names import Names, op_name

PLAN, PROGRAM = "the plan", "the program"
Authors = Mapping[object, str]
"""Who asked for a placement: by the annotating op, or by a variable's name and an axis."""


@dataclass(slots=True)
class _Node:
    op: Operation
    operands: Sequence[SSAValue]
    reads: list[tuple[int, frozenset[str]]]
    """Each operand that has a row, with the axes over which the op needs it split or partial."""
    results: list[int]
    """What it passes an axis on to. A write-back makes its state."""


def constrained_variable(op: Operation) -> DefinedOp | None:
    """The input or the state whose placement an annotation fixes."""
    if not is_op(op, dist.shard_tensor):
        return None
    owner = operands_of(op)[0].owner
    return owner if isinstance(owner, DefinedOp) and is_op(owner, pd.data, pd.parameter) else None


def has_placements(block: Block) -> bool:
    return block.first_op is not None and DIST_ATTR in block.first_op.attributes


@lru_cache(maxsize=CACHE_SIZE)
def _axes_of(at: Placement) -> frozenset[str]:
    return frozenset(at.axes)


@lru_cache(maxsize=CACHE_SIZE)
def _role(at: Placement | None, axis: str) -> int | None:
    """The dimension that the axis splits, or -1 if the value is partial over it."""
    if at is None or axis not in at.axes:
        return None
    return next((dim for dim, axes in enumerate(at.dims) if axis in axes), -1)


class Lineage:
    """`values` has a row for each tensor. All is worked out at once, since lowering then replaces the ops."""

    def __init__(self, block: Block, authors: Authors) -> None:
        self.names, self.authors = Names(block), authors
        self._shape = cache(lambda tensor: show_shape(tensor.shape))
        self.values: list[dict[str, Any]] = []
        self.ids: dict[SSAValue, int] = {}
        self.variables: dict[str, int] = {}
        self.nodes: dict[Operation, _Node] = {}
        self._at: list[Placement] = []
        self._makers: dict[int, list[_Node]] = defaultdict(list)
        self._readers: dict[int, list[tuple[_Node, Placement, frozenset[str]]]] = defaultdict(list)
        for op in ops_in(block):
            if type(found := op.attributes.get(DIST_ATTR)) is OpPlacementAttr:
                self._add(op, *found.data)
        self._axes = list(map(_axes_of, self._at))
        self._constraints = [node for op, node in self.nodes.items() if op in authors and node.results]
        for axis in sorted(frozenset().union(*set(self._axes))):
            self._search(axis)

    def first_reader(self, value: SSAValue, need: Placement) -> Operation | None:
        readers = self._readers[self.ids[value]] if value in self.ids else ()
        return next((node.op for node, at, _ in readers if at == need), None)

    def _add(self, op: Operation, needs: Sequence[Placement | None], made: Sequence[Placement | None]) -> None:
        ids, operands = self.ids, operands_of(op)
        if len(operands) == 1 and constrained_variable(op) and operands[0] in ids:
            ids.update(dict.fromkeys(op.results, ids[operands[0]]))
            return
        node = self.nodes[op] = _Node(op, operands, [], self._add_rows(op, made) if made else [])
        for value, need in zip(operands, needs):
            if need is not None and value in ids:
                axes = _axes_of(need)
                node.reads.append((ids[value], axes))
                self._readers[ids[value]].append((node, need, axes))

        if not isinstance(op, DefinedOp):
            self._join_regions(node)
        elif op.DEFINITION is pd.write_back and op["name"] in self.variables:
            node.results.append(self.variables[op["name"]])
        elif (op.DEFINITION is pd.data or op.DEFINITION is pd.parameter) and node.results:
            self.variables[op["name"]] = node.results[0]
        for index in node.results:
            self._makers[index].append(node)

    def _add_rows(self, op: Operation, made: Sequence[Placement | None]) -> list[int]:
        name, layer, where = op_name(op), self.names.layers.get(op, ""), place(op)
        added: list[int] = []
        for value, at in zip(op.results, made):
            if at is not None and (tensor := meta_of_type(value.type)):
                index = self.ids[value] = len(self.values)
                subject = self.names.subjects.get(value)
                self.values.append(
                    {
                        "id": index,
                        "op": name,
                        "name": str(subject) if subject else "",
                        "layer": layer,
                        "place": where,
                        "placement": str(at),
                        "shape": self._shape(tensor),
                        "from": {},
                    }
                )
                self._at.append(at)
                added.append(index)
        return added

    def _join_regions(self, node: _Node) -> None:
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
        ahead, behind = deque[int](), deque[tuple[int, int, str]]()
        passed, asked_back, authors = set[Operation](), set[Operation](), dict[int, str]()
        asked, constrained = self._roots(axis)
        unreached = {index for index, axes in enumerate(self._axes) if axis in axes}

        def reach(index: int, author: str, origin: dict[str, Any]) -> None:
            unreached.remove(index)
            authors[index] = author
            # A pass's constraint is its own choice if the chain starts with that pass too.
            self.values[index]["from"][axis] = {"by": author} if constrained.get(index) == author else origin
            ahead.append(index)

        def step_back(node: _Node, index: int, how: str) -> None:
            if node.op not in asked_back:
                asked_back.add(node.op)
                for operand, axes in node.reads:
                    if operand in unreached and axis in axes:
                        behind.append((operand, index, how))

        def step_from(index: int) -> None:
            for node in self._makers[index]:
                step_back(node, index, "reader")
            for node, _, axes in self._readers[index]:
                if axis in axes and node.op not in passed:
                    passed.add(node.op)
                    step_back(node, index, "peer")
                    for result in node.results:
                        if result in unreached:
                            reach(result, authors[index], {"value": index, "as": "operand"})

        for roots in (asked, constrained):
            for index, author in roots.items():
                if index in unreached:
                    reach(index, author, {"by": author})
            while ahead or behind:
                while ahead:
                    step_from(ahead.popleft())
                for _ in range(len(behind)):
                    index, source, how = behind.popleft()
                    if index in unreached:
                        reach(index, authors[source], {"value": source, "as": how})
