"""Give every op of a program a placement, starting from the user's constraints.

The sweeps let each op decide alone, which can go wrong for the program as a whole. So they are run again under other
policies where those could help, and the run that reshards the fewest bytes wins.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ...analysis.dead_code import dead_ops
from ...dialects.define.definition import dist, pd
from ...dialects.dist.attributes import OpPlacementAttr
from ...dialects.dist.placement import MICRO, Axes, Mesh, Placement
from ...dialects.dist.program import DIST_ATTR, mesh_of
from ...dialects.interface import named_ops
from ...dialects.ir.operation import is_op
from ...dialects.ir.program import ops_of_block
from ...dialects.ir.xdsl_internals import uses_of
from ...dialects.types import meta_of
from ..annotation.constraints import annotation_of, requested_placement
from ..dynamic.splits import DynamicSplits
from .graph import PLACED_WITHOUT_RULE, ConstraintNode, Graph
from .placements import Placements
from .sub_meshes import assign_sub_meshes
from .sweeps import Propagation


class Policy(NamedTuple):
    splits_eagerly: bool = False
    """Split a value if any reader prefers that. It carries an activation's constraint to the ops before it."""
    barred_at_weights: Axes = ()
    """Ops that read a weight matrix leave these axes unused, so that its gradient is not reduced over them."""
    discounts_expanded: bool = False
    """A large tensor that is made from small ones, such as a mask, is resharded for the price of those."""


class _Problem:
    """A function and the constraints on its inputs and state: what all policies start from."""

    def __init__(self, function: func.FuncOp) -> None:
        self.sub_meshes = assign_sub_meshes(function)
        self.block = function.body.block
        self.mesh = mesh_of(function)
        self.dead = dead_ops(self.block)
        self.dynamic = DynamicSplits(self.block, self.dead, on_sub_meshes=bool(self.sub_meshes))
        named = named_ops(function)
        reads = named.inputs | named.state
        value_named: dict[str, SSAValue] = {name: value for name, op in reads.items() for value in op.results}
        self.inputs = list(map(value_named.__getitem__, named.inputs))
        self.state = list(map(value_named.__getitem__, named.state))
        self.replaced_state: dict[Operation, SSAValue] = {
            write: value_named[name] for name, write in named.writes.items() if name in named.state
        }
        self.annotated: dict[SSAValue, SSAValue] = {}
        """For each constrained input or state, its annotation's result, which is what other ops read."""
        self.constraints: dict[SSAValue, Placement] = {}
        for value in (*self.inputs, *self.state):
            if annotation := annotation_of(value):
                (self.annotated[value],) = annotation.results
                self.constraints[value] = requested_placement(annotation, self.mesh)
        ops = ops_of_block(self.block)
        protected = self._protected_axes()
        self.graph = Graph(self.mesh, self.block, ops, self.sub_meshes, protected, self.dynamic, dead=self.dead)

    def run(self, policy: Policy) -> Propagation:
        graph = self.graph
        if policy.discounts_expanded:
            graph = graph.with_nodes(graph.discounted_nodes())
        if barred := policy.barred_at_weights:
            graph = graph.with_nodes(graph.barred_nodes(barred, self._weight_matrices(barred)))
        propagation = Propagation(graph, self.constraints, self.replaced_state, policy.splits_eagerly)
        propagation.run(preferred={})
        return propagation

    def other_policies(self, plain: Propagation) -> list[Policy]:
        """The policies that could beat the plain one. Both are for constraints on activations."""
        inner = [node for node in plain.graph.constraint_nodes() if node.operand not in self.constraints]
        constrained = [node.requested for node in inner if _constrains_activation(node)]
        if not constrained:
            return []
        policies = [Policy(splits_eagerly=True)]
        axes = {axis for placement in constrained for axis in placement.axes}
        axes -= {MICRO, *self._batch_axes(plain.value_placements)}
        if barred := tuple(sorted(axes)):
            policies.append(Policy(barred_at_weights=barred))
            policies.append(Policy(splits_eagerly=True, barred_at_weights=barred))
        return policies

    def _batch_axes(self, placements: Mapping[SSAValue, Placement]) -> set[str]:
        """The axes of data parallelism: those that split dimension 0 of an input."""
        axes: set[str] = set()
        for value in self.inputs:
            placement = placements.get(value)
            if placement and placement.dims:
                axes.update(placement.dims[0])
        return axes

    def _protected_axes(self) -> dict[SSAValue, Axes]:
        """A tensor-parallel weight should stay split. One that is split over the batch's axes, as in FSDP, need not."""
        batch_axes = self._batch_axes(self.constraints)
        kept = {at: tuple(axis for axis in at.axes if axis not in batch_axes) for at in set(self.constraints.values())}
        return {self.annotated[value]: kept[at] for value in self.state if (at := self.constraints.get(value))}

    def _weight_matrices(self, axes: Axes) -> set[SSAValue]:
        """State of several dimensions, and its annotated forms unless one of these axes splits them."""
        matrices = [value for value in self.state if meta_of(value).ndim > 1]
        found = set(matrices)
        for value in matrices:
            placement = self.constraints.get(value)
            if placement and set(axes).isdisjoint(placement.axes):
                readers = [use.operation for use in value.uses]
                found.update(op.results[0] for op in readers if is_op(op, dist.shard_tensor))
        return found


def _constrains_activation(node: ConstraintNode) -> bool:
    """Not an input or a state, nor the new value of a state, nor a fetch that is to be whole."""
    if not is_op(node.op, dist.shard_tensor) or is_op(node.operand.owner, *PLACED_WITHOUT_RULE):
        return False
    ends = [pd.write_back, pd.fetch] if node.requested.is_replicated else [pd.write_back]
    return not all(is_op(reader, *ends) for reader in _readers_past_reshards(node.result))


def _readers_past_reshards(value: SSAValue) -> Iterator[Operation]:
    for reader, _ in uses_of(value):
        yield from _readers_past_reshards(*reader.results) if is_op(reader, dist.reshard) else [reader]


def _discounts_change_a_choice(propagation: Propagation) -> bool:
    discounted = propagation.graph.discounted_nodes()
    return any(propagation.choose(node).placement != propagation.placements[node.op] for node in discounted)


def solve(function: func.FuncOp) -> Placements:
    """Each op's placement. The program does not change."""
    problem = _Problem(function)
    policy = Policy()
    best = problem.run(policy)
    for other in problem.other_policies(best):
        run = problem.run(other)
        if run.placements != best.placements and run.cost < best.cost:
            policy, best = other, run
    if _discounts_change_a_choice(best):
        discounted = problem.run(policy._replace(discounts_expanded=True))
        best = min(best, discounted, key=lambda run: run.cost)
    return best.placements


def propagate(function: func.FuncOp) -> Placements:
    """Attach a `dist_attr` to every op. Nothing else changes."""
    placements = solve(function)
    terminator = function.body.block.last_op
    shared_attribute = cache(OpPlacementAttr)
    for op, placement in placements.items():
        if op is not terminator:
            op.attributes[DIST_ATTR] = shared_attribute(placement)
    return placements


def propagate_body(
    mesh: Mesh,
    block: Block,
    ops: Sequence[Operation],
    arguments: Sequence[Placement | None],
    results: Mapping[SSAValue, Placement],
) -> Placements:
    """Place the ops of an op's body, given where its arguments are and where its results should be."""
    constraints: dict[SSAValue, Placement] = {value: at for value, at in zip(block.args, arguments) if at is not None}
    protected = {value: at.settled.axes for value, at in constraints.items()}
    graph = Graph(mesh, block, ops, sub_meshes={}, protected=protected, dynamic=DynamicSplits(), returned=results)
    propagation = Propagation(graph, constraints, replaced_state={})
    propagation.run(preferred=results)
    return propagation.placements
