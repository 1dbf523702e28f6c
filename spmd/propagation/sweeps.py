"""The fixed point of sharding propagation.

A forward sweep places each op, from where its operands are and where its readers prefer its results. A backward sweep
gathers those preferences, and splits the inputs and state that have no constraint as far as all their readers agree.
Such a value only ever gains splits, and the sweeps alternate until none does.
"""

from collections.abc import Mapping
from functools import cached_property, lru_cache

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.dist.placement import OpPlacement, Placement
from ...dialects.ir.control_flow import IfOp, WhileOp, yielded
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import meta_of
from ..routes import resharding_cost
from .choice import ANY_SPLIT
from .graph import ConstraintNode, Graph, ResultNode, RuleNode, SourceNode
from .placements import Placements, combined_splits, common_splits, data_needs, replicated
from .situation import Decision

MOST_ROUNDS = 8


class Propagation:
    """One run of the sweeps over a graph.

    `constraints` fixes the placements of some inputs, state or block arguments. `replaced_state` gives the state that
    each write-back replaces. With `splits_eagerly`, a value is split if any of its readers prefers that.
    """

    def __init__(
        self,
        graph: Graph,
        constraints: Mapping[SSAValue, Placement],
        replaced_state: Mapping[Operation, SSAValue],
        splits_eagerly: bool = False,
    ) -> None:
        self.graph = graph
        self.mesh = graph.mesh
        self.placements: Placements = {}
        self.value_placements = dict(constraints)
        """Where each value is made."""
        self._constraints = constraints
        self._replaced_state = replaced_state
        self._merge_preferences = combined_splits if splits_eagerly else common_splits
        self._preferred = graph.no_preferences
        """Where each value's readers would like it."""
        self._stored = dict(constraints)
        """Where inputs, state and loop-carried values are: those that keep one placement from step to step."""
        self._has_changed = False
        self._chosen: dict[Operation, OpPlacement] = {}
        """By the last backward sweep. Such a choice stands until one of the op's operands is among `_moved`."""
        self._moved: set[SSAValue] = set()

    def run(self, preferred: Mapping[SSAValue, Placement]) -> None:
        """`preferred` is for the values that are read outside the block."""
        self._sweep_forward(self.graph.block)
        for _ in range(MOST_ROUNDS):
            self._has_changed = False
            self._preferred, self._moved = {**self.graph.no_preferences, **preferred}, set()
            self._sweep_backward(self.graph.block)
            self._sweep_forward(self.graph.block)
            if not self._has_changed:
                break

    @cached_property
    def cost(self) -> float:
        """The bytes that resharding sends after `run`, with each copy made once, from the nearest one."""
        total = 0.0
        copies: dict[SSAValue, list[Placement]] = {}
        made_at = self.value_placements.get
        for op, placement in self.placements.items():
            if placement.operands == tuple(map(made_at, operands_of(op))) or op in self.graph.dead:
                continue
            for value, need in data_needs(op, placement):
                if need is None:
                    continue
                held = copies.setdefault(value, [self.value_placements[value]])
                if need not in held:
                    total += min(resharding_cost(self.mesh, meta_of(value), have, need) for have in held)
                    held.append(need)
        return total

    def choose(self, node: RuleNode) -> Decision:
        """The node's best placement as things stand."""
        decisions = node.decisions
        key = (node.at_operands(self.value_placements), node.at_results(self._preferred))
        known = decisions.for_any_sizes.get(key) or decisions.by_rule.get((node.rule, key))
        if known is not None:
            return known
        operands = [self.value_placements[value] for value in node.operands]
        preferred = [self._preferred[value] for value in node.results]
        return decisions.make(node.op.call, node.rule, operands, preferred, key)

    def _sweep_forward(self, block: Block) -> None:
        for argument in block.args:
            if stored := self._stored_at(argument):
                self._move(argument, stored)
        placements, chosen, moved = self.placements, self._chosen, self._moved
        for node in self.graph.nodes[block]:
            if type(node) is RuleNode:
                placement = chosen.get(node.op)
                if placement is None or not moved.isdisjoint(node.operands):
                    placement = self.choose(node).placement
                if placements.get(node.op) is not placement:
                    self._record(node.op, placement)
            elif type(node) is SourceNode:
                stored = self._stored.setdefault(node.value, node.replicated)
                if node.op not in placements or self.value_placements[node.value] is not stored:
                    placements[node.op] = _source_placement(stored)
                    self._move(node.value, stored)
            elif type(node) is ConstraintNode:
                placements[node.op] = node.placement
                self.value_placements[node.result] = node.requested
            elif type(node) is ResultNode:
                is_fixed = self._replaced_state.get(node.op) in self._constraints
                if not is_fixed or node.op not in placements:
                    placements[node.op] = _result_placement(self._need_of_result(node))
            else:
                self._record(node, self._place_without_rule(node))

    def _move(self, value: SSAValue, placement: Placement) -> None:
        self.value_placements[value] = placement
        self._moved.add(value)

    def _record(self, op: Operation, placement: OpPlacement) -> None:
        self.placements[op] = placement
        if self._chosen:
            self._moved.update(op.results)
        for value in op.results:
            if (made := placement.results[value.index]) is not None:
                self.value_placements[value] = made

    def _place_without_rule(self, op: Operation) -> OpPlacement:
        if isinstance(op, WhileOp):
            return self._place_while(op)
        if isinstance(op, IfOp):
            return self._place_if(op)
        for region in op.regions:
            for block in region.blocks:
                self._sweep_forward(block)
        return OpPlacement(tuple(map(replicated, op.operands)), tuple(map(replicated, op.results)))

    def _need_of_result(self, node: ResultNode) -> Placement | None:
        """New state goes where the old one is stored. Any other result keeps its splits, and is reduced."""
        state = self._replaced_state.get(node.op)
        need = self.value_placements[node.value].settled if state is None else self._stored_at(state)
        return need and self._within_sub_mesh(node.op, need)

    def _place_while(self, op: WhileOp) -> OpPlacement:
        """A carried value takes the splits of its first and of its next value. Conditions are replicated."""
        next_condition, *next_values = yielded(op.body)
        for argument, first in zip(op.block.args, op.inputs):
            self._split_further(argument, self.value_placements.get(first))
        self._sweep_forward(op.block)
        carried = tuple(self.value_placements.get(argument) for argument in op.block.args)
        for argument, following in zip(op.block.args, next_values):
            self._split_further(argument, self.value_placements.get(following))
        self.placements[_terminator(op.block)] = OpPlacement((replicated(next_condition), *carried), ())
        return OpPlacement((replicated(op.condition), *carried), carried)

    def _place_if(self, op: IfOp) -> OpPlacement:
        """A result takes the splits of both branches. The condition is replicated, so all ranks take one branch."""
        for region in op.regions:
            self._sweep_forward(region.block)
        results: list[Placement | None] = []
        for then_value, else_value in zip(yielded(op.then_region), yielded(op.else_region)):
            if then_at := self.value_placements.get(then_value):
                results.append(combined_splits(then_at.settled, self.value_placements[else_value]))
            else:
                results.append(None)
        for region in op.regions:
            self.placements[_terminator(region.block)] = OpPlacement(tuple(results), ())
        return OpPlacement((replicated(op.condition),), tuple(results))

    def _sweep_backward(self, block: Block) -> None:
        dead = self.graph.dead
        for node in reversed(self.graph.nodes[block]):
            if type(node) is RuleNode:
                if node.op not in dead:
                    self._chosen[node.op], preferences = self.choose(node)
                    for index, need in preferences:
                        self._prefer(node.operands[index], need)
            elif type(node) is SourceNode:
                self._split_further(node.value, self._preferred.get(node.value))
            elif type(node) is ConstraintNode:
                if node.is_preference:
                    self._prefer(node.operand, node.requested)
            elif type(node) is ResultNode:
                self._match_state(node)
            elif node not in dead:
                self._prefer_as_placed(node)

    def _match_state(self, node: ResultNode) -> None:
        """A new value is best made where its state is. State that no op reads follows the new value instead."""
        state = self._replaced_state.get(node.op)
        if state is None:
            return
        if state not in self.graph.read:
            self._split_further(state, self.value_placements[node.value])
        self._prefer(node.value, self.value_placements[state])

    def _prefer_as_placed(self, op: Operation) -> None:
        """For an op without a rule: it prefers its operands where the forward sweep has put them."""
        if isinstance(op, WhileOp):
            for argument, result in zip(op.block.args, op.results):
                self._split_further(argument, self._preferred.get(result))
        for region in reversed(op.regions):
            for block in region.blocks:
                self._sweep_backward(block)
        for value, need in zip(operands_of(op), self.placements[op].operands):
            if need is not None:
                self._prefer(value, need)

    def _prefer(self, value: SSAValue, need: Placement) -> None:
        known = self._preferred.get(value)
        if known is None or known is ANY_SPLIT:
            self._preferred[value] = need
        elif known is not need and known != need:
            self._preferred[value] = self._merge_preferences(known, need)

    def _stored_at(self, value: SSAValue) -> Placement | None:
        return self._stored.get(value) or replicated(value)

    def _split_further(self, value: SSAValue, more: Placement | None) -> None:
        """Give an input, a state or a loop-carried value the splits of `more` that fit, unless it is constrained."""
        if more is None or more is ANY_SPLIT or value in self._constraints:
            return
        before = self._stored_at(value)
        if before is None or before == more:
            return
        after = combined_splits(before, self._within_sub_mesh(value.owner, more))
        self._stored[value] = after
        if after != before:
            self._has_changed = True

    def _within_sub_mesh(self, op: object, placement: Placement) -> Placement:
        """Without the splits over axes that the op's sub-mesh lacks."""
        sub_mesh = self.graph.sub_meshes.get(op)
        if not sub_mesh:
            return placement
        dims = [tuple(axis for axis in axes if axis not in sub_mesh.axes) for axes in placement.dims]
        partial = [(axis, kind) for axis, kind in placement.partial if axis not in sub_mesh.axes]
        return Placement(tuple(dims), tuple(partial))


@lru_cache(maxsize=1 << 12)
def _source_placement(placement: Placement) -> OpPlacement:
    return OpPlacement((), (placement,))


@lru_cache(maxsize=1 << 12)
def _result_placement(need: Placement | None) -> OpPlacement:
    return OpPlacement((need,), ())


def _terminator(block: Block) -> Operation:
    assert block.last_op is not None
    return block.last_op
