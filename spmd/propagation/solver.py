"""Give every op a placement.

A forward sweep places each op from its operands and from what its readers wished. A backward sweep gathers those
wishes, and splits the inputs and state that the user left open as far as all their readers agree. The sweeps
alternate until nothing changes.

Each op decides alone, so other policies are tried where they could help, and the fewest bytes win.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ...dialects.define.definition import dist, pd
from ...dialects.dist.attributes import OpPlacementAttr
from ...dialects.dist.placement import MICRO, Axes, Mesh, OpPlacement, Placement
from ...dialects.dist.program import DIST_ATTR, mesh_of
from ...dialects.interface import interface
from ...dialects.ir.control_flow import IfOp, WhileOp, yielded
from ...dialects.ir.dataflow import data_uses
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_of_block
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import meta_of, meta_of_type
from ..annotation.constraints import annotation_of, asked_by
from .choice import ANYWHERE, Rule, choose, moving_cost, rule_for
from .sub_meshes import Homes, homes_of

MOST_ROUNDS = 8
_MUCH_SMALLER = 4
Placements = dict[Operation, OpPlacement]


def whole(value: SSAValue) -> Placement | None:
    tensor = meta_of_type(value.type)
    return tensor and Placement.replicated(tensor.ndim)


@lru_cache(maxsize=1 << 12)
def _common(a: Placement, b: Placement) -> Placement:
    """The splits that both have, so that either follows by slicing."""

    def prefix(x: Axes, y: Axes) -> Axes:
        return x[: next((i for i, (p, q) in enumerate(zip(x, y)) if p != q), min(len(x), len(y)))]

    return Placement(tuple(map(prefix, a.dims, b.dims)))


@lru_cache(maxsize=1 << 12)
def _extended(base: Placement, more: Placement) -> Placement:
    """`base`, with the further splits of `more` that fit in."""
    dims = list(base.dims)
    for i, axes in enumerate(more.dims):
        if axes[: len(dims[i])] == dims[i] and not any(axis in own for own in dims for axis in axes[len(dims[i]) :]):
            dims[i] = axes
    return Placement(tuple(dims))


class Policy(NamedTuple):
    is_eager: bool = False
    """Wish every split that any reader wants. That carries an activation's annotation to the ops before it."""
    looks_far: bool = False
    """A large tensor that is made from small ones, such as a mask, moves for the price of those."""
    spared: Axes = ()
    """Ops that read a whole matrix of weights leave these axes unused, so its gradient is not reduced over them."""


@dataclass(slots=True)
class _Node:
    """An ordinary op, with what every sweep needs at hand."""

    op: DefinedOp
    rule: Rule
    operands: tuple[SSAValue, ...]
    results: tuple[SSAValue, ...]
    shared: tuple[bool, ...]
    """Operands with other readers too. A partial one is reduced once for all, so it does not stay partial here."""
    unread: tuple[Placement | None, ...]
    """Each result's wish while no reader has one."""
    anchored: tuple[Axes, ...]
    discounts: tuple[float, ...] = ()
    unused: Axes = ()
    last: tuple[Any, Any, OpPlacement] | None = None
    """Its operands' places and its results' wishes when it was last placed, and the answer."""


class _Source(NamedTuple):
    """An input or a state."""

    op: Operation
    value: SSAValue
    whole: Placement


@lru_cache(maxsize=1 << 12)
def _made_at(placement: Placement) -> OpPlacement:
    return OpPlacement((), (placement,))


class Propagation:
    def __init__(
        self,
        mesh: Mesh,
        returned: Iterable[SSAValue | None] = (),
        policy: Policy = Policy(),
        homes: Homes | None = None,
    ) -> None:
        self.mesh, self.returned, self.policy, self.homes = mesh, set(returned), policy, homes or {}
        self.merge = _extended if policy.is_eager else _common
        self.at: dict[SSAValue, Placement] = {}
        self.wishes: dict[SSAValue, Placement] = {}
        self.stored: dict[SSAValue, Placement] = {}
        """Inputs, state and loop-carried values: those that keep one placement from step to step."""
        self.pinned: set[SSAValue] = set()
        self.anchors: dict[SSAValue, Axes] = {}
        self.state: dict[str, SSAValue] = {}
        self.written: dict[Operation, SSAValue] = {}
        """The state that each write-back replaces."""
        self.placements: Placements = {}
        self.changed = False
        self._nodes: dict[Block, list[_Node | _Source | Operation]] = {}
        self._readers: dict[SSAValue, int] = {}
        self._choices: dict[tuple[object, ...], OpPlacement] = {}

    def pin(self, value: SSAValue, placement: Placement) -> None:
        self.stored[value] = self.at[value] = placement
        self.pinned.add(value)

    def solve(self, block: Block, ops: Iterable[Operation], wanted: Mapping[SSAValue, Placement]) -> Placements:
        self.prepare(block, ops)
        if self.policy.looks_far:
            self.look_far()
        if self.policy.spared:
            self.spare_weights()
        self.forward(block)
        for _ in range(MOST_ROUNDS):
            self.changed, self.wishes = False, dict(wanted)
            self.backward(block)
            self.forward(block)
            if not self.changed:
                break
        return self.placements

    def prepare(self, block: Block, ops: Iterable[Operation]) -> None:
        nodes = self._nodes[block] = []
        for op in ops:
            if is_op(op, pd.data, pd.parameter):
                (value,) = op.results
                nodes.append(_Source(op, value, Placement.replicated(meta_of(value).ndim)))
                continue
            for region in op.regions:
                for inner in region.blocks:
                    self.prepare(inner, inner.ops)
            rule = rule_for(op.call) if isinstance(op, DefinedOp) and op.DEFINITION not in _SPECIAL else None
            if not isinstance(op, DefinedOp) or rule is None:
                if is_op(op, dist.reshard) and op.operands[0] in self.anchors:
                    self.anchors[op.results[0]] = self.anchors[op.operands[0]]
                nodes.append(op)
                continue
            operands, results = tuple(operands_of(op)), tuple(op.results)
            anchored = tuple([self.anchors.get(value, ()) for value in operands])
            if anchored and all(anchored):
                self.anchors.update(dict.fromkeys(results, anchored[0]))
            shared = tuple([self.readers(value) > 1 for value in operands])
            unread = tuple([ANYWHERE if self.readers(value) else None for value in results])
            node = _Node(op, rule, operands, results, shared, unread, anchored if any(anchored) else ())
            if home := self.homes.get(op):
                node.unused = home.axes
                node.shared = tuple(s or self.homes.get(value.owner) != home for s, value in zip(shared, operands))
            nodes.append(node)

    def ordinary_nodes(self) -> Iterable[_Node]:
        return (node for nodes in self._nodes.values() for node in nodes if isinstance(node, _Node))

    def spare_weights(self) -> None:
        matrices = {value for value in self.state.values() if meta_of(value).ndim > 1}
        for value in self.pinned & matrices:
            if not set(self.policy.spared) & set(self.stored[value].axes):
                matrices.update(
                    use.operation.results[0] for use in value.uses if is_op(use.operation, dist.shard_tensor)
                )
        for node in self.ordinary_nodes():
            if not matrices.isdisjoint(node.operands):
                node.unused += tuple(a for a in self.policy.spared if not any(a in axes for axes in node.anchored))

    def look_far(self) -> list[_Node]:
        """Discount each operand that is made from much smaller tensors. Gives the ops that read one."""
        source_bytes, found = dict[SSAValue, int](), list[_Node]()
        for node in self.ordinary_nodes():
            operands, results = node.rule.sizes
            least = [source_bytes.get(value, size) for value, size in zip(node.operands, operands)]
            if least != operands:
                node.discounts = tuple(small / size if small < size else 1 for small, size in zip(least, operands))
                node.last = None
                found.append(node)
            for value, size, pending in zip(node.results, results, node.rule.relation.pending):
                if not pending and sum(least) * _MUCH_SMALLER <= size:
                    source_bytes[value] = sum(least)
        return found

    def readers(self, value: SSAValue) -> int:
        if (count := self._readers.get(value)) is None:
            count = self._readers[value] = data_uses(value) + (value in self.returned)
        return count

    def place(self, node: _Node) -> OpPlacement:
        operands = tuple(map(self.at.__getitem__, node.operands))
        wished = tuple(map(self.wishes.get, node.results, node.unread))
        if (last := node.last) is not None and last[0] == operands and last[1] == wished:
            return last[2]
        key = (node.rule, operands, wished, node.shared, node.anchored, node.discounts, node.unused)
        if (found := self._choices.get(key)) is None:
            seen = [p.settled if is_shared else p for p, is_shared in zip(operands, node.shared)]
            found = choose(node.rule, self.mesh, seen, wished, node.anchored, node.discounts, node.unused)
            self._choices[key] = found
        node.last = (operands, wished, found)
        return found

    def forward(self, block: Block) -> None:
        at, placements = self.at, self.placements
        at.update((arg, found) for arg in block.args if (found := self.stored.get(arg) or whole(arg)))
        for node in self._nodes[block]:
            if isinstance(node, _Node):
                op, results, placement = node.op, node.results, self.place(node)
            elif isinstance(node, _Source):
                placements[node.op] = _made_at(placement := self.stored.get(node.value, node.whole))
                at[node.value] = placement
                continue
            else:
                op, results, placement = node, node.results, self.place_special(node)
            placements[op] = placement
            for value, result in zip(results, placement.results):
                if result is not None:
                    at[value] = result

    def backward(self, block: Block) -> None:
        for node in reversed(self._nodes[block]):
            if isinstance(node, _Node):
                unread = node.rule.relation.shape_only
                for i, (value, need) in enumerate(zip(node.operands, self.place(node).operands)):
                    if need is not None and i not in unread:
                        self.wish(value, need.settled if need.partial else need)
            elif isinstance(node, _Source):
                self.grow(node.value, self.wishes.get(node.value))
            elif is_op(node, pd.fetch, dist.reshard, pd.write_back):
                self.wish_for_port(node)  # pyright: ignore[reportArgumentType]
            else:
                if isinstance(node, WhileOp):
                    for argument, result in zip(node.block.args, node.results):
                        self.grow(argument, self.wishes.get(result))
                for inner in (inner for region in reversed(node.regions) for inner in region.blocks):
                    self.backward(inner)
                for value, need in zip(operands_of(node), self.placements[node].operands):
                    if need is not None:
                        self.wish(value, need)

    def wish_for_port(self, op: DefinedOp) -> None:
        if (state := self.written.get(op)) is not None:
            (value,) = operands_of(op)
            # State that nothing else reads for its data follows the value that replaces it.
            if not self.readers(state):
                self.grow(state, self.at[value])
            self.wish(value, self.at[state])

    def wish(self, value: SSAValue, need: Placement) -> None:
        known = self.wishes.get(value)
        if known is not need:
            self.wishes[value] = need if known is None or known == need else self.merge(known, need)

    def grow(self, value: SSAValue, more: Placement | None) -> None:
        if more is not None and value not in self.pinned and (now := self.stored.get(value) or whole(value)):
            self.stored[value] = _extended(now, self.within_home(value.owner, more))
            self.changed |= self.stored[value] != now

    def within_home(self, op: object, placement: Placement) -> Placement:
        """Without the splits over axes that the op's sub-mesh lacks."""
        if not (home := self.homes.get(op)):
            return placement
        return Placement(tuple(tuple(axis for axis in axes if axis not in home.axes) for axes in placement.dims))

    def cost(self) -> float:
        """The bytes that resharding sends, with each copy made once, from the nearest one."""
        total, copies = 0.0, dict[SSAValue, list[Placement]]()
        for op, placement in self.placements.items():
            for value, need in data_needs(op, placement):
                if need is not None and need not in (held := copies.setdefault(value, [self.at[value]])):
                    total += min(moving_cost(self.mesh, meta_of(value), have, need) for have in held)
                    held.append(need)
        return total

    def place_special(self, op: Operation) -> OpPlacement:
        if isinstance(op, DefinedOp):
            if op.DEFINITION is pd.fetch or op.DEFINITION is pd.write_back:
                state, (value,) = self.written.get(op), operands_of(op)
                kept = self.at[value].settled if state is None else self.stored.get(state) or whole(state)
                return OpPlacement((kept and self.within_home(op, kept),), ())
            if op.DEFINITION is dist.shard_tensor or op.DEFINITION is dist.reshard:
                placement = asked_by(op, self.mesh)
                return OpPlacement((placement,), (placement,))
        if isinstance(op, IfOp | WhileOp):
            return self.place_control_flow(op)
        for inner in (inner for region in op.regions for inner in region.blocks):
            self.forward(inner)
        return OpPlacement(tuple(map(whole, op.operands)), tuple(map(whole, op.results)))

    def place_control_flow(self, op: IfOp | WhileOp) -> OpPlacement:
        """The condition is whole, so every rank takes the same path."""
        conditions = [whole(op.condition)]
        if isinstance(op, WhileOp):
            for argument, initial in zip(op.block.args, op.inputs):
                self.grow(argument, self.at.get(initial))
            self.forward(op.block)
            carried = tuple(self.at.get(argument) for argument in op.block.args)
            for argument, last in zip(op.block.args, yielded(op.body)[1:]):
                self.grow(argument, self.at.get(last))
            self.placements[_terminator(op.block)] = OpPlacement((whole(yielded(op.body)[0]), *carried), ())
            return OpPlacement((*conditions, *carried), carried)
        for region in op.regions:
            self.forward(region.block)
        results = tuple(
            None if first not in self.at else _extended(self.at[first].settled, self.at[second])
            for first, second in zip(*map(yielded, op.regions))
        )
        self.placements.update((_terminator(region.block), OpPlacement(results, ())) for region in op.regions)
        return OpPlacement(tuple(conditions), results)


_SPECIAL = {pd.data, pd.parameter, pd.fetch, pd.write_back, dist.shard_tensor, dist.reshard}


def _terminator(block: Block) -> Operation:
    assert block.last_op is not None
    return block.last_op


def data_needs(op: Operation, placement: OpPlacement) -> Iterable[tuple[SSAValue, Placement | None]]:
    """The operands whose data the op reads, and where it needs them."""
    unread = op.call.shape_only if isinstance(op, DefinedOp) else ()
    needs = zip(operands_of(op), placement.operands)
    return [need for i, need in enumerate(needs) if i not in unread] if unread else needs


def solve(function: func.FuncOp) -> Placements:
    """Each op's placement. The program does not change."""
    homes = homes_of(function)
    plain, policies = _solved(function, Policy(), homes), [Policy()]
    inner = [op for op in plain.placements if is_op(op, dist.shard_tensor) and not _is_special(op.operands[0].owner)]
    if inner:
        policies.append(Policy(is_eager=True))
        inputs = (plain.at[port.value] for port in interface(function).inputs.values())
        batch_axes = {MICRO, *(axis for at in inputs for axes in at.dims[:1] for axis in axes)}
        if spared := {axis for op in inner for axis in plain.at[op.results[0]].axes} - batch_axes:
            policies += [policy._replace(spared=tuple(sorted(spared))) for policy in policies]
    solvers = [plain, *(_solved(function, policy, homes) for policy in policies[1:])]
    best = min(solvers, key=Propagation.cost) if inner else plain
    if any(best.place(node) != best.placements[node.op] for node in best.look_far()):
        best = min(best, _solved(function, best.policy._replace(looks_far=True), homes), key=Propagation.cost)
    return best.placements


def _is_special(owner: object) -> bool:
    return isinstance(owner, DefinedOp) and owner.DEFINITION in _SPECIAL


def _solved(function: func.FuncOp, policy: Policy, homes: Homes) -> Propagation:
    mesh, ports = mesh_of(function), interface(function)
    solver = Propagation(mesh, policy=policy, homes=homes)
    solver.state = {name: port.value for name, port in ports.state.items()}
    solver.written = {port.op: solver.state[name] for name, port in ports.writes.items() if name in solver.state}
    batch_axes: set[str] = set()
    for name, port in (ports.inputs | ports.state).items():
        if annotation := annotation_of(port.value):
            placement = asked_by(annotation, mesh)
            solver.pin(port.value, placement)
            if name in ports.inputs:
                batch_axes.update(placement.dims[0] if placement.dims else ())
            else:
                solver.anchors[annotation.results[0]] = tuple(axis for axis in placement.axes if axis not in batch_axes)
    solver.solve(function.body.block, ops_of_block(function.body.block), {})
    return solver


def propagate(function: func.FuncOp) -> Placements:
    """Attach a `dist_attr` to every op. Nothing else changes."""
    last, placements, attribute = function.body.block.last_op, solve(function), cache(OpPlacementAttr)
    for op, placement in placements.items():
        if op is not last:
            op.attributes[DIST_ATTR] = attribute(placement)
    return placements


def propagate_body(
    mesh: Mesh,
    block: Block,
    ops: Sequence[Operation],
    operands: Sequence[Placement | None],
    wanted: Mapping[SSAValue, Placement],
) -> Placements:
    """Place the ops of a body whose arguments are placed, and whose results should be."""
    solver = Propagation(mesh, wanted)
    for argument, placement in zip(block.args, operands):
        if placement is not None:
            solver.pin(argument, placement)
            solver.anchors[argument] = placement.settled.axes
    return solver.solve(block, ops, wanted)
