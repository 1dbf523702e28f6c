"""What each op of a lowered, micro-batched program depends on, and so when it can run.

An op is *varying* if its results differ between micro-batches. An *accumulation*, which is a collective over the axis
`micro`, turns a varying value into one of the whole batch. What follows the accumulations runs once a step, like the
optimizer, unless a varying op waits for it, as the loss may wait for a count of tokens.
"""

from collections.abc import Iterable
from functools import cached_property, lru_cache

from xdsl.ir import Block, Operation, SSAValue

from ...analysis.dataflow import data_producers, producers
from ...analysis.training_step import gradient_positions
from ...dialects.caching import CACHE_SIZE
from ...dialects.define.call import Call
from ...dialects.define.definition import dist, pd
from ...dialects.dist.ops import COLLECTIVES
from ...dialects.dist.pipeline import is_accumulation
from ...dialects.dist.placement import MICRO, Mesh
from ...dialects.errors import PirkitError
from ...dialects.interface import is_state
from ...dialects.ir.dataflow import with_inner_ops
from ...dialects.ir.opaque import OpaqueOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe
from ...dialects.ir.program import filter_kinds, ops_of_block
from ...dialects.types import meta_of_type, product


class Dataflow:
    """A snapshot: after an edit of the block, make a new one."""

    def __init__(self, block: Block) -> None:
        self.producers = {op: data_producers(op) for op in ops_of_block(block)}
        """For each op, in order, the ops whose data it reads."""
        self.varying: set[Operation] = set()
        self.stateful: set[Operation] = set()
        """Ops that depend on state."""
        self.depth: dict[Operation, int] = {}
        """The most accumulations on any path to the op, itself included."""
        self.awaited: set[Operation] = set()
        """Ops that some varying op waits for."""
        self.accumulations: list[DefinedOp] = []

        over_micro_batches = _users_of_micro_axis(self.producers)
        for op, earlier in self.producers.items():
            depth = 0
            for producer in earlier:
                if self.depth[producer] > depth:
                    depth = self.depth[producer]
            if op in over_micro_batches and isinstance(op, DefinedOp) and is_accumulation(op):
                self.accumulations.append(op)
                depth += 1
            elif op in over_micro_batches or not self.varying.isdisjoint(earlier):
                self.varying.add(op)
            self.depth[op] = depth
            if not self.stateful.isdisjoint(earlier) or is_state(op) or type(op) is OpaqueOp:
                self.stateful.add(op)
        for op, earlier in reversed(self.producers.items()):
            if op in self.varying or op in self.awaited:
                self.awaited.update(earlier)

    @cached_property
    def repeatable(self) -> set[Operation]:
        """Work on inputs alone, or on state alone, is done by each job that needs it, and never sent."""
        on_inputs = [op for op in self.varying if op not in self.stateful]
        constant = [op for op, depth in self.depth.items() if depth == 0 and op not in self.varying]
        on_state = [op for op in constant if op in self.awaited or op not in self.stateful]
        return {op for op in on_inputs + on_state if op.results and not is_source(op) and type(op) is not OpaqueOp}

    def state_read_by(self, op: Operation) -> list[Operation]:
        """Directly, or through repeatable ops."""
        return self._state_behind_all(producers(op))

    def producers_and_state(self, op: Operation) -> list[Operation]:
        found = producers(op)
        return found + self._state_behind_all(found)

    def _state_behind_all(self, ops: list[Operation]) -> list[Operation]:
        found: list[Operation] = []
        for op in ops:
            found += self._state_behind.get(op, ())
        return found

    @cached_property
    def _state_behind(self) -> dict[Operation, list[Operation]]:
        """For each state and each repeatable op, the state that it is made from."""
        behind: dict[Operation, list[Operation]] = {}
        for op, earlier in self.producers.items():
            if not earlier and is_state(op):
                behind[op] = [op]
            elif op in self.repeatable:
                states = [state for producer in earlier for state in behind.get(producer, ())]
                behind[op] = list(dict.fromkeys(states))
        return behind


def is_source(op: object) -> bool:
    """Whether the op gives an input or a state."""
    return is_op(op, pd.data, pd.parameter)


def is_one_number(value: SSAValue) -> bool:
    tensor = meta_of_type(value.type)
    return tensor is not None and product(tensor.shape) == 1


def is_zeros(value: SSAValue) -> bool:
    op = value.owner
    while isinstance(op, DefinedOp) and is_op(op, pd.cast, pd.assign, dist.slice):
        op = op.operands[0].owner
    return isinstance(op, DefinedOp) and is_op(op, pd.full, pd.full_like) and op["value"] == 0


def gradient_operands(op: DefinedOp) -> list[int]:
    """The positions of the gradients that a grad op takes, in which it is linear. Any other op has none."""
    if op.DEFINITION.forward is None and not op.name.endswith("_grad"):
        return []
    return list(gradient_positions(op.call))


def describe_reader(op: Operation) -> str:
    """For errors: the user wrote no collective, so one is named by the op that it serves."""
    while op.name.startswith("dist.") and op.results and (use := op.results[0].first_use):
        op = use.operation
    return describe(op)


@lru_cache(maxsize=CACHE_SIZE)
def _has_micro_group(call: Call) -> bool:
    return any(type(group) is Mesh and MICRO in group.names for group in call.attributes.values())


def _users_of_micro_axis(ops: Iterable[Operation]) -> set[Operation]:
    """Those that do, or hold an op that does. Refuses any collective over that axis but an accumulation among them."""
    users: set[Operation] = set()
    for op in filter_kinds(lambda op: bool(op.regions) or op.name.startswith("dist."), ops):
        for inner in with_inner_ops(op):
            if isinstance(inner, DefinedOp) and inner.name.startswith("dist.") and _has_micro_group(inner.call):
                if inner.DEFINITION in COLLECTIVES and not (inner is op and is_accumulation(op)):
                    raise PirkitError(f"{describe_reader(inner)}: it needs values of several micro-batches at once")
                users.add(op)
    return users
