"""A program as the sweeps see it: a node for each op, with the facts that no sweep changes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.define.definition import dist, pd
from ...dialects.dist.placement import Axes, OpPlacement, Placement
from ...dialects.ir.dataflow import data_uses
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import meta_of
from ..dynamic.splits import DynamicSplits
from .choice import ANY_SPLIT
from .rule import Rule, rule_for
from .sub_meshes import SubMeshes

PLACED_WITHOUT_RULE = {pd.data, pd.parameter, pd.fetch, pd.write_back, dist.shard_tensor, dist.reshard}
"""The program's interface, and the user's constraints."""
_MUCH_SMALLER = 4


class Decision(NamedTuple):
    """A node's placement, with the surroundings that it was chosen for."""

    operands: tuple[Placement, ...]
    preferred: tuple[Placement | None, ...]
    placement: OpPlacement


@dataclass(slots=True)
class RuleNode:
    """An op that its sharding rule places. `Choice` explains the axes and the discounts."""

    op: DefinedOp
    rule: Rule
    operands: tuple[SSAValue, ...]
    results: tuple[SSAValue, ...]
    arrives_reduced: tuple[bool, ...]
    """For each operand: it cannot stay partial, since it has other readers too or comes from another sub-mesh."""
    default_preferred: tuple[Placement | None, ...]
    """For each result, while no reader has a preference."""
    protected_axes: tuple[Axes, ...]
    barred_axes: Axes
    discounts: tuple[float, ...] = ()
    last_decision: Decision | None = None


class SourceNode(NamedTuple):
    """An input or a state."""

    op: Operation
    value: SSAValue
    replicated: Placement


Node = RuleNode | SourceNode | Operation
"""A bare op is a fetch, a write-back, a constraint, control flow, or an op without a rule."""


class Graph:
    """The nodes of some ops of a block, and of all the blocks within them.

    `protected` gives the axes over which a value should not be gathered; what is computed from such values alone
    inherits that. The values in `returned` have one more reader, outside the block. `dead` ops are placed like others,
    but count as no readers.
    """

    def __init__(
        self,
        block: Block,
        ops: Iterable[Operation],
        sub_meshes: SubMeshes,
        protected: Mapping[SSAValue, Axes],
        dynamic: DynamicSplits,
        returned: Iterable[SSAValue] = (),
        dead: Set[Operation] = frozenset(),
    ) -> None:
        self.block = block
        self.sub_meshes = sub_meshes
        self.nodes: dict[Block, list[Node]] = {}
        self.dead = dead
        self._rules = dynamic.rules
        self._protected = dict(protected)
        self._returned = set(returned)
        self._reader_counts: dict[SSAValue, int] = {}
        self._add_block(block, ops)
        if dynamic.routes:
            self._keep_routes_off_taken_axes(dynamic.routes)

    def reader_count(self, value: SSAValue) -> int:
        """How many ops read the value's data. Only none, one and several are told apart."""
        count = self._reader_counts.get(value)
        if count is None:
            count = data_uses(value, ignored=self.dead)
            if value in self._returned:
                count += 1
            self._reader_counts[value] = count
        return count

    def rule_nodes(self) -> Iterator[RuleNode]:
        for nodes in self.nodes.values():
            yield from (node for node in nodes if isinstance(node, RuleNode))

    def bar_axes(self, axes: Axes, values: set[SSAValue]) -> None:
        """Keep the ops that read one of these values off these axes, but for those that an operand must keep."""
        for node in self.rule_nodes():
            if not values.isdisjoint(node.operands):
                protected = {axis for own in node.protected_axes for axis in own}
                node.barred_axes += tuple(axis for axis in axes if axis not in protected)

    def discount_expanded_operands(self) -> list[RuleNode]:
        """Price each operand that is made from much smaller tensors, as a mask is, by those. Gives its readers."""
        origin_bytes: dict[SSAValue, int] = {}
        discounted: list[RuleNode] = []
        for node in self.rule_nodes():
            sizes = node.rule.operand_bytes
            prices = [origin_bytes.get(value, size) for value, size in zip(node.operands, sizes)]
            if prices != sizes:
                node.discounts = tuple(price / size if price < size else 1 for price, size in zip(prices, sizes))
                node.last_decision = None
                discounted.append(node)
            total = sum(prices)
            for value, size, reduced in zip(node.results, node.rule.result_bytes, node.rule.relation.pending):
                if not reduced and total * _MUCH_SMALLER <= size:
                    origin_bytes[value] = total
        return discounted

    def _keep_routes_off_taken_axes(self, routes: Mapping[Operation, Sequence[Operation]]) -> None:
        """Routed rows stay as `nonzero` splits them, so it leaves alone the axes that the experts need."""
        nodes: dict[Operation, RuleNode] = {node.op: node for node in self.rule_nodes()}
        for nonzero, ops in routes.items():
            taken = [axes for op in ops for axes in (nodes[op].barred_axes, *nodes[op].protected_axes)]
            nodes[nonzero].barred_axes += tuple(sorted({axis for axes in taken for axis in axes}))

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
        if op.DEFINITION not in PLACED_WITHOUT_RULE:
            rule = self._rules.get(op) or rule_for(op.call)
            return op if rule is None else self._rule_node(op, rule)
        if is_op(op, pd.data, pd.parameter):
            (value,) = op.results
            return SourceNode(op, value, Placement.replicated(meta_of(value).ndim))
        if op.DEFINITION is dist.reshard and op.operands[0] in self._protected:
            self._protected[op.results[0]] = self._protected[op.operands[0]]
        return op

    def _rule_node(self, op: DefinedOp, rule: Rule) -> RuleNode:
        operands = tuple(operands_of(op))
        results = tuple(op.results)

        protected = tuple([self._protected.get(value, ()) for value in operands])
        if not any(protected):
            protected = ()
        elif all(protected):
            self._protected.update(dict.fromkeys(results, protected[0]))

        arrives_reduced = [self.reader_count(value) > 1 for value in operands]
        barred: Axes = ()
        if sub_mesh := self.sub_meshes.get(op):
            barred = sub_mesh.axes
            for index, value in enumerate(operands):
                if self.sub_meshes.get(value.owner) != sub_mesh:
                    arrives_reduced[index] = True

        preferred = tuple([ANY_SPLIT if self.reader_count(value) else None for value in results])
        return RuleNode(op, rule, operands, results, tuple(arrives_reduced), preferred, protected, barred)
