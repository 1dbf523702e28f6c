"""How each value came by its sharding, read from the `dist_attr`s that propagation left.

For each mesh axis, a search starts at the annotations and follows the ops that keep the axis. It prefers the way that
data flows, and steps from a reader back to its operands only for what is then left over.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.define.definition import dist, pd
from ...dialects.dist.attributes import OpPlacementAttr
from ...dialects.dist.placement import Placement
from ...dialects.dist.program import DIST_ATTR
from ...dialects.ir.control_flow import YieldOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import place
from ...dialects.ir.program import ops_in
from ...dialects.types import meta_of_type, show_shape
from .names import Names, op_name

PLAN, PROGRAM = "the plan", "the program"
Authors = Mapping[object, str]
"""Who asked for a placement: by the annotating op, or by a variable's name and an axis."""


class _Node(NamedTuple):
    op: Operation
    operands: Sequence[SSAValue]
    needs: Sequence[Placement | None]
    results: Sequence[SSAValue]


def constrained_variable(op: Operation) -> DefinedOp | None:
    """The input or the state whose placement an annotation fixes."""
    owner = op.operands[0].owner if is_op(op, dist.shard_tensor) else None
    return owner if isinstance(owner, DefinedOp) and is_op(owner, pd.data, pd.parameter) else None


def has_placements(block: Block) -> bool:
    return block.first_op is not None and DIST_ATTR in block.first_op.attributes


def _axes_of(at: Placement | None) -> frozenset[str]:
    return frozenset(at.axes if at else ())


def _role(at: Placement | None, axis: str) -> int | None:
    """The dimension that the axis splits, or -1 if the value is partial over it."""
    if at is None or axis not in at.axes:
        return None
    return next((dim for dim, axes in enumerate(at.dims) if axis in axes), -1)


class Lineage:
    """`values` has a row for each tensor. All is worked out at once, since lowering then replaces the ops."""

    def __init__(self, block: Block, authors: Authors) -> None:
        self.names, self.authors = Names(block), authors
        self._text, self._axes = cache(str), cache(_axes_of)
        self.values: list[dict[str, Any]] = []
        self.ids: dict[SSAValue, int] = {}
        self.variables: dict[str, int] = {}
        self.nodes: dict[Operation, _Node] = {}
        self._at: list[Placement] = []
        self._makers: list[list[_Node]] = []
        self._readers: list[list[tuple[_Node, Placement]]] = []
        for op in ops_in(block):
            if isinstance(found := op.attributes.get(DIST_ATTR), OpPlacementAttr):
                self._add(op, *found.data)
        for axis in sorted({axis for at in set(self._at) for axis in at.axes}):
            self._search(axis)

    def first_reader(self, value: SSAValue, need: Placement) -> Operation | None:
        readers = self._readers[self.ids[value]] if value in self.ids else ()
        return next((node.op for node, at in readers if at == need), None)

    def _add(self, op: Operation, needs: Sequence[Placement | None], made: Sequence[Placement | None]) -> None:
        operands, results = tuple(op.operands), list[SSAValue](op.results)
        if (variable := constrained_variable(op)) and variable.results[0] in self.ids:
            self.ids[op.results[0]] = self.ids[variable.results[0]]
            return
        for value, at in zip(op.results, made):
            if at is not None and (tensor := meta_of_type(value.type)):
                self.ids[value] = len(self.values)
                row = {"id": len(self.values), "op": op_name(op), "name": str(self.names.subjects.get(value, ""))}
                row |= {"layer": self.names.layers.get(op, ""), "place": place(op), "placement": self._text(at)}
                self.values.append(row | {"shape": show_shape(tensor.shape), "from": {}})
                self._at.append(at)
                self._makers.append([])
                self._readers.append([])
        for inner in (inner for region in op.regions for inner in region.blocks):
            self.ids.update((arg, self.ids[value]) for arg, value in zip(inner.args, results) if value in self.ids)
        if isinstance(op, YieldOp) and (parent := op.parent_op()):
            results = list(parent.results)
        elif isinstance(op, DefinedOp) and is_op(op, pd.data, pd.parameter) and op.results[0] in self.ids:
            self.variables[op["name"]] = self.ids[op.results[0]]
        elif isinstance(op, DefinedOp) and is_op(op, pd.write_back) and op["name"] in self.variables:
            self._makers[self.variables[op["name"]]].append(_Node(op, operands, needs, ()))
        node = self.nodes[op] = _Node(op, operands, needs, [value for value in results if value in self.ids])
        for value in node.results:
            self._makers[self.ids[value]].append(node)
        for value, need in zip(operands, needs):
            if need is not None and value in self.ids:
                self._readers[self.ids[value]].append((node, need))

    def _roots(self, axis: str) -> tuple[dict[int, str], dict[int, str]]:
        """The values for which the axis was asked; and those that a pass constrained, perhaps to no effect."""
        asked, constrained = dict[int, str](), dict[int, str]()
        for name, index in self.variables.items():
            if author := self.authors.get((name, axis)):
                (asked if author in (PLAN, PROGRAM) else constrained)[index] = author
        for op, node in self.nodes.items():
            if (author := self.authors.get(op)) and node.results:
                index, source = self.ids[node.results[0]], self.ids.get(node.operands[0])
                if is_op(op, dist.shard_tensor):
                    (asked if author in (PLAN, PROGRAM) else constrained)[index] = author
                elif source is None or _role(self._at[source], axis) != _role(self._at[index], axis):
                    asked[index] = author
        return asked, constrained

    def _search(self, axis: str) -> None:
        ahead, behind = deque[int](), deque[tuple[int, int, str]]()
        passed, asked_back, authors = set[Operation](), set[Operation](), dict[int, str]()
        asked, constrained = self._roots(axis)

        def reach(index: int, origin: dict[str, Any]) -> None:
            if index not in authors and axis in self._axes(self._at[index]):
                author = authors[index] = origin.get("by") or authors[origin["value"]]
                # A pass's constraint is its own choice if the chain starts with that pass too.
                self.values[index]["from"][axis] = {"by": author} if constrained.get(index) == author else origin
                ahead.append(index)

        def step_back(node: _Node, index: int, how: str) -> None:
            if node.op not in asked_back:
                asked_back.add(node.op)
                wanted = (v for v, need in zip(node.operands, node.needs) if axis in self._axes(need))
                behind.extend((self.ids[value], index, how) for value in wanted if value in self.ids)

        for roots in (asked, constrained):
            for index, author in roots.items():
                reach(index, {"by": author})
            while ahead or behind:
                while ahead:
                    index = ahead.popleft()
                    for node in self._makers[index]:
                        step_back(node, index, "reader")
                    for node, need in self._readers[index]:
                        if node.op not in passed and axis in self._axes(need):
                            passed.add(node.op)
                            step_back(node, index, "peer")
                            for result in self._results_of(node):
                                reach(result, {"value": index, "as": "operand"})
                for _ in range(len(behind)):
                    index, source, how = behind.popleft()
                    reach(index, {"value": source, "as": how})

    def _results_of(self, node: _Node) -> list[int]:
        """A write-back makes its state."""
        if isinstance(node.op, DefinedOp) and is_op(node.op, pd.write_back) and node.op["name"] in self.variables:
            return [self.variables[node.op["name"]]]
        return [self.ids[value] for value in node.results]
