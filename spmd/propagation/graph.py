"""A program as the sweeps see it: a node for each op, with the facts that no sweep changes."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any, final

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.define.definition import dist, pd
from ...dialects.dist.placement import Axes, Mesh, OpPlacement, Placement
from ...dialects.ir.dataflow import data_operands
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.program import ops_in
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import meta_of
from ..annotation.constraints import requested_placement
from ..attention import is_attention
from ..dynamic.splits import DynamicSplits
from .choice import ANY_SPLIT
from .rule import MUCH_SMALLER, Rule, rule_for
from .situation import Decisions, Situation
from .sub_meshes import SubMeshes

PLACED_WITHOUT_RULE = {pd.data, pd.parameter, pd.fetch, pd.write_back, dist.shard_tensor, dist.reshard}
"""The program's interface, and the user's constraints."""

Picker = Callable[[Mapping[SSAValue, Any]], Hashable]
"""Gives a table's entries for some values, as one key."""


@final
@dataclass(slots=True)
class RuleNode:
    """An op that its sharding rule places."""

    op: DefinedOp
    rule: Rule
    operands: tuple[SSAValue, ...]
    results: tuple[SSAValue, ...]
    decisions: Decisions
    at_operands: Picker
    at_results: Picker


@final
@dataclass(slots=True)
class SourceNode:
    """An input or a state."""

    op: Operation
    value: SSAValue
    replicated: Placement


@final
@dataclass(slots=True)
class ResultNode:
    """A fetch or a write-back."""

    op: Operation
    value: SSAValue


@final
@dataclass(slots=True)
class ConstraintNode:
    """A `shard_tensor` or a `reshard`."""

    op: Operation
    operand: SSAValue
    result: SSAValue
    requested: Placement
    placement: OpPlacement
    is_preference: bool
    """Whether the operand is best made as it is requested."""


Node = RuleNode | SourceNode | ResultNode | ConstraintNode | Operation
"""A bare op is control flow, or an op without a rule."""


class Graph:
    """The nodes of some ops of a block, and of all the blocks within them.

    `protected` gives the axes over which a value should not be gathered; what is computed from such values alone
    inherits that. The values in `returned` have one more reader, outside the block. `dead` ops are placed like others,
    but count as no readers.
    """

    def __init__(
        self,
        mesh: Mesh,
        block: Block,
        ops: Iterable[Operation],
        sub_meshes: SubMeshes,
        protected: Mapping[SSAValue, Axes],
        dynamic: DynamicSplits,
        returned: Iterable[SSAValue] = (),
        dead: Set[Operation] = frozenset(),
    ) -> None:
        self.mesh = mesh
        self.block = block
        self.sub_meshes = sub_meshes
        self.nodes: dict[Block, list[Node]] = {}
        self.dead = dead
        reads = Counter([*_data_reads(block, dead), *set(returned)])
        self.read = set(reads)
        """The values whose data some op reads."""
        self.no_preferences: dict[SSAValue, Placement | None] = dict.fromkeys(reads, ANY_SPLIT)
        """What each op's results are taken to prefer until a reader says: any split, or if there is none, nothing."""
        self._shared = {value for value, count in reads.items() if count > 1}
        self._rules = dynamic.rules
        self._protected = {value: axes for value, axes in protected.items() if axes}
        self._decisions = cache(lambda *fields: Decisions(mesh, Situation(*fields)))
        self._add_block(block, ops)
        if dynamic.routes:
            self._keep_routes_off_taken_axes(dynamic.routes)

    def rule_nodes(self) -> Iterator[RuleNode]:
        for nodes in self.nodes.values():
            yield from [node for node in nodes if type(node) is RuleNode]

    def constraint_nodes(self) -> Iterator[ConstraintNode]:
        for nodes in self.nodes.values():
            yield from [node for node in nodes if type(node) is ConstraintNode]

    def with_nodes(self, changed: Iterable[RuleNode]) -> "Graph":
        """A graph in which these take the place of their ops' nodes."""
        by_op = {node.op: node for node in changed}
        graph = copy.copy(self)
        graph.nodes = {}
        for block, nodes in self.nodes.items():
            graph.nodes[block] = [by_op.get(node.op, node) if type(node) is RuleNode else node for node in nodes]
        return graph

    def barred_nodes(self, axes: Axes, values: set[SSAValue]) -> Iterator[RuleNode]:
        """The readers of these values, kept off these axes, but for those that an operand must keep."""
        for node in self.rule_nodes():
            if not values.isdisjoint(node.operands):
                situation = node.decisions.situation
                protected = {axis for own in situation.protected_axes for axis in own}
                barred = situation.barred_axes + tuple(axis for axis in axes if axis not in protected)
                yield replace(node, decisions=self._decisions(*situation._replace(barred_axes=barred)))

    def discounted_nodes(self) -> Iterator[RuleNode]:
        """The readers of operands that are made from much smaller tensors, as a mask is, with those as the price."""
        origin_bytes: dict[SSAValue, int] = {}
        for node in self.rule_nodes():
            if not node.rule.expands and origin_bytes.keys().isdisjoint(node.operands):
                continue
            sizes = node.rule.operand_bytes
            prices = list(map(origin_bytes.get, node.operands, sizes))
            if prices != sizes:
                discounts = tuple(price / size if price < size else 1 for price, size in zip(prices, sizes))
                situation = node.decisions.situation._replace(discounts=discounts)
                yield replace(node, decisions=self._decisions(*situation))
            total = sum(prices)
            for index, size in node.rule.unreduced_bytes:
                if total * MUCH_SMALLER <= size:
                    origin_bytes[node.results[index]] = total

    def _keep_routes_off_taken_axes(self, routes: Mapping[Operation, Sequence[Operation]]) -> None:
        """Routed rows stay as `nonzero` splits them, so it leaves alone the axes that the experts need."""
        nodes: dict[Operation, RuleNode] = {node.op: node for node in self.rule_nodes()}
        for nonzero, ops in routes.items():
            experts = [nodes[op].decisions.situation for op in ops]
            taken = [axes for situation in experts for axes in (situation.barred_axes, *situation.protected_axes)]
            own = nodes[nonzero].decisions.situation
            barred = own.barred_axes + tuple(sorted({axis for axes in taken for axis in axes}))
            nodes[nonzero].decisions = self._decisions(*own._replace(barred_axes=barred))

    def _add_block(self, block: Block, ops: Iterable[Operation]) -> None:
        nodes = self.nodes[block] = []
        for op in ops:
            for region in op.regions:
                for inner in region.blocks:
                    self._add_block(inner, inner.ops)
            nodes.append(self._node(op))

    def _node(self, op: Operation) -> Node:
        if not isinstance(op, DefinedOp):
            return op
        definition = op.DEFINITION
        if definition not in PLACED_WITHOUT_RULE:
            rule = self._rules.get(op) or rule_for(op.call)
            return op if rule is None else self._rule_node(op, rule)
        if not op.results:
            return ResultNode(op, *operands_of(op))
        (result,) = op.results
        if not operands_of(op):
            return SourceNode(op, result, Placement.replicated(meta_of(result).ndim))

        (operand,) = operands_of(op)
        if definition is dist.reshard and operand in self._protected:
            self._protected[result] = self._protected[operand]
        requested = requested_placement(op, self.mesh)
        is_preference = definition is dist.shard_tensor and op not in self.dead
        return ConstraintNode(op, operand, result, requested, _kept_at(requested), is_preference)

    def _rule_node(self, op: DefinedOp, rule: Rule) -> RuleNode:
        operands = operands_of(op)
        results = tuple(op.results)

        protected: tuple[Axes, ...] = ()
        if not self._protected.keys().isdisjoint(operands):
            protected = tuple([self._protected.get(value, ()) for value in operands])
            if all(protected):
                self._protected.update(dict.fromkeys(results, protected[0]))

        arrives_reduced = tuple([value in self._shared for value in operands])
        barred: Axes = ()
        if sub_mesh := self.sub_meshes.get(op):
            barred = sub_mesh.axes
            is_foreign = [self.sub_meshes.get(value.owner) != sub_mesh for value in operands]
            arrives_reduced = tuple(map(any, zip(arrives_reduced, is_foreign)))

        for result in results:
            self.no_preferences.setdefault(result)
        attends = is_attention(op.DEFINITION)
        decisions = self._decisions(rule.structure, attends, arrives_reduced, protected, barred)
        return RuleNode(op, rule, operands, results, decisions, _picker(operands), _picker(results))


def _picker(values: Sequence[SSAValue]) -> Picker:
    return itemgetter(*values) if values else lambda table: ()


@lru_cache(maxsize=1 << 12)
def _kept_at(placement: Placement) -> OpPlacement:
    return OpPlacement((placement,), (placement,))


def _data_reads(block: Block, dead: Set[Operation]) -> list[SSAValue]:
    """Each value once for each operand that reads its data, and not only its shape."""
    reads: list[SSAValue] = []
    for op in ops_in(block):
        if op not in dead:
            reads += data_operands(op)
    return reads
