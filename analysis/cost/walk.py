"""Follow one rank through a block as the interpreter would, with sizes in place of data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ...dialects.define.call import Call
from ...dialects.define.definition import pd
from ...dialects.dist.ops import COLLECTIVES
from ...dialects.dist.submeshes import EVERY, is_transfer, sub_mesh_of
from ...dialects.errors import ShapeError
from ...dialects.interface import is_state
from ...dialects.ir.builder import ON
from ...dialects.ir.control_flow import GroupOp, IfOp, WhileOp, YieldOp
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.program import ops_of_block
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import Meta, meta_of_type
from ..liveness import Lifetimes
from ..shapes.facts import Fact, specialised
from ..shapes.ranks import RankShapes
from .aliases import aliases_of
from .flops import flops_of_call, may_have_flops, used_results
from .kernels import Kernel
from .sizes import bytes_of
from .traffic import Message, kind_of


class Buffer:
    """A tensor's memory. State is counted apart, so it has no `bytes` here."""

    __slots__ = ("bytes", "holders", "is_state", "tensor")

    def __init__(self, tensor: Meta | None, is_state: bool = False) -> None:
        self.tensor = tensor
        self.is_state = is_state
        self.holders = 0
        self.bytes = 0 if is_state else bytes_of(tensor)


class Loop(NamedTuple):
    """The cost of one iteration."""

    op: Operation
    flops: int
    sent: float


class Event(NamedTuple):
    """What a device does next: a kernel, a message, or with neither, the wait for a started collective."""

    op: Operation
    work: Kernel | Message | None


@dataclass
class Trace:
    """What a run of ops costs. Memory is counted from what was live when it began."""

    flops: int = 0
    peak: int = 0
    peak_op: Operation | None = None
    curve: list[int] = field(default_factory=list)
    """The bytes that are live at each op."""
    messages: list[Message] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    """Only a `DeviceWalk` notes them."""

    def sent_since(self, first_message: int) -> float:
        return sum(message.sent * message.times for message in self.messages[first_message:])

    def reach(self, live: int, op: Operation) -> None:
        if live > self.peak:
            self.peak, self.peak_op = live, op


class _Branch(NamedTuple):
    sent: float
    flops: int
    events: list[Event]
    messages: range
    results: list[Buffer]


@lru_cache(maxsize=1 << 12)
def _flops(call: Call, operands: tuple[Fact, ...], results: tuple[Meta | None, ...], used: tuple[bool, ...]) -> int:
    try:
        return flops_of_call(specialised(call, operands), results, used)
    except ShapeError:
        return 0  # in a branch that these sizes cannot reach


class Walk:
    def __init__(self, shapes: RankShapes, coordinates: Mapping[str, int]) -> None:
        self.shapes = shapes
        self.coordinates = coordinates
        self.buffers: dict[SSAValue, Buffer] = {}
        self.unsized: dict[SSAValue, None] = {}
        """The values of which a size is not known."""
        self._dying: Mapping[Operation | Block, Sequence[SSAValue]] = {}
        self._live = 0
        self._trace = Trace()

    def trace(self, block: Block, lifetimes: Lifetimes) -> tuple[Trace, list[Buffer]]:
        """The block's cost, and what it yields. The outer values that it reads must be in `buffers`, and held."""
        self._dying = lifetimes.dying
        self._live = 0
        self._trace = Trace()
        yielded = self._run_block(block, list(map(self.new_buffer, block.args)))
        return self._trace, yielded

    def new_buffer(self, value: SSAValue, is_state: bool = False) -> Buffer:
        tensor = meta_of_type(value.type)
        if tensor is None or not tensor.is_static:
            tensor = self.shapes.of(value, self.coordinates).tensor
            if tensor is not None and not tensor.is_static:
                self.unsized[value] = None
        return Buffer(tensor, is_state)

    def _hold(self, buffer: Buffer) -> None:
        if not buffer.holders:
            self._live += buffer.bytes
        buffer.holders += 1

    def _define(self, values: Sequence[SSAValue], buffers: Sequence[Buffer]) -> None:
        for value, buffer in zip(values, buffers):
            self.buffers[value] = buffer
            self._hold(buffer)

    def _free(self, after: Operation | Block) -> None:
        for value in self._dying.get(after, ()):
            buffer = self.buffers[value]
            buffer.holders -= 1
            if not buffer.holders:
                self._live -= buffer.bytes

    def _run_block(self, block: Block, arguments: Sequence[Buffer] = ()) -> list[Buffer]:
        self._define(block.args, arguments)
        self._free(block)
        yielded: list[Buffer] = []
        for op in ops_of_block(block):
            if type(op) in (YieldOp, func.ReturnOp):
                yielded = [self.buffers[value] for value in op.operands]
            elif ON in op.attributes and not sub_mesh_of(op).holds(self.coordinates):
                self._define(op.results, [Buffer(None) for _ in op.results])
            elif isinstance(op, DefinedOp):
                self._define(op.results, self.run_op(op))
            else:
                self._define(op.results, self._run_regions(op))
            self._trace.reach(self._live, op)
            if not (isinstance(op, DefinedOp) and op.DEFINITION.effect):
                self._trace.curve.append(self._live)
            self._free(op)
        return yielded

    def run_op(self, op: DefinedOp) -> list[Buffer]:
        """Count what the op computes or sends, and give its results."""
        definition = op.DEFINITION
        if definition is pd.parameter or definition is pd.data:
            return [self.new_buffer(op.results[0], is_state(op))]
        if op.name == "ps.fake_init":  # a table that the servers hold
            return [Buffer(None)]
        if is_transfer(op):
            return [self._run_transfer(op)]

        operands = [self.buffers[value] for value in operands_of(op)]
        results = [self.new_buffer(value) for value in op.results]
        if definition is pd.fetch or definition is pd.write_back:
            self._hold(operands[0])
        elif definition in COLLECTIVES:
            over = op["over"]
            self._trace.messages.append(Message(op.results[0], kind_of(op), over.names, over.size, operands[0].tensor))
        elif may_have_flops(definition):
            facts = tuple([self.shapes.of(value, self.coordinates) for value in operands_of(op)])
            tensors = tuple([result.tensor for result in results])
            self._trace.flops += _flops(op.call, facts, tensors, used_results(op))
        _reuse_memory(op, operands, results)
        return results

    def _run_transfer(self, op: DefinedOp) -> Buffer:
        """A source sends to each target. A shard has the shape that it has at the end that is `EVERY`."""
        (axis,) = op["over"].names
        here = self.coordinates.get(axis, 0)
        source, target = op["source"], op["target"]
        shard = op.operands[0] if source == EVERY else op.results[0]
        own = self.shapes.of(shard, self.coordinates).tensor
        for kind, this_end, other_end in (("send", source, target), ("recv", target, source)):
            if this_end == here and other_end == EVERY:
                counts = self.shapes.along(shard, axis, self.coordinates)
                counts[own] -= 1  # it sends nothing to itself
            elif this_end == here or (this_end == EVERY and other_end != here):
                counts = {own: 1}
            else:
                continue
            for tensor, times in counts.items():
                if times:
                    self._trace.messages.append(Message(op.results[0], kind, (axis,), 2, tensor, times))
        return self.new_buffer(op.results[0]) if target in (EVERY, here) else Buffer(None)

    def _run_regions(self, op: Operation) -> list[Buffer]:
        if isinstance(op, GroupOp):
            return self._run_block(op.body.block)
        if isinstance(op, IfOp):
            return self._run_costlier_branch(op)
        if isinstance(op, WhileOp):
            return self._run_one_iteration(op)
        return list(map(self.new_buffer, op.results))

    def _run_one_iteration(self, op: WhileOp) -> list[Buffer]:
        trace = self._trace
        flops_before, first_message = trace.flops, len(trace.messages)
        _condition, *results = self._run_block(op.block, [self.buffers[value] for value in op.inputs])
        trace.loops.append(Loop(op, trace.flops - flops_before, trace.sent_since(first_message)))
        return results

    def _run_costlier_branch(self, op: IfOp) -> list[Buffer]:
        """Both branches count towards the peak. The cheaper one's collectives are listed, as run no times."""
        trace = self._trace
        flops_before, events_before = trace.flops, trace.events
        branches: list[_Branch] = []
        for region in op.regions:
            first_message = len(trace.messages)
            trace.flops, trace.events = 0, []
            results = self._run_block(region.block)
            messages = range(first_message, len(trace.messages))
            branches.append(_Branch(trace.sent_since(first_message), trace.flops, trace.events, messages, results))
        taken, skipped = sorted(
            branches, key=lambda branch: (branch.sent, branch.flops, len(branch.events)), reverse=True
        )
        for index in skipped.messages:
            trace.messages[index] = trace.messages[index].repeated(0)
        trace.flops = flops_before + taken.flops
        events_before += taken.events
        trace.events = events_before
        return taken.results


def _reuse_memory(op: DefinedOp, operands: Sequence[Buffer], results: list[Buffer]) -> None:
    """An update's results take the place of the state that it reads, and some results are an operand itself."""
    if op.DEFINITION.in_place:
        spare = [buffer.tensor for buffer in operands if buffer.is_state]
        for index, result in enumerate(results):
            if result.tensor in spare:
                spare.remove(result.tensor)
                results[index] = Buffer(result.tensor, is_state=True)
    for result, index in aliases_of(op.call).items():
        same = operands[index] if index < len(operands) else results[index - len(operands)]
        if results[result].tensor is same.tensor:
            results[result] = same
