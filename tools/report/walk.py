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
from ...dialects.ir.builder import ON
from ...dialects.ir.control_flow import GroupOp, IfOp, WhileOp, YieldOp
from ...dialects.ir.operation import DefinedOp
from ...dialects.types import Meta
from ...formats.paddle.rank.facts import Fact, specialised
from ...runtime.interpreter import Lifetimes
from ...runtime.runner import bytes_sent
from .aliases import aliases_of
from .flops import elements, flops_of
from .shapes import Shapes


def bytes_of(tensor: Meta | None) -> int:
    return elements(tensor.shape) * tensor.dtype.itemsize if tensor else 0


class Buffer:
    """A tensor's memory. State is counted apart, so it has no `bytes` here."""

    __slots__ = ("bytes", "holders", "is_state", "tensor")

    def __init__(self, tensor: Meta | None, is_state: bool = False) -> None:
        self.tensor, self.is_state, self.holders = tensor, is_state, 0
        self.bytes = 0 if is_state else bytes_of(tensor)


class Message(NamedTuple):
    """A collective, or one end of a transfer."""

    value: SSAValue
    """The collective's result, or the value that travels."""
    kind: str
    axes: tuple[str, ...]
    group_size: int
    tensor: Meta | None
    times: int = 1
    peer: int | None = None

    @property
    def sent(self) -> float:
        return bytes_sent({"kind": self.kind, "group_size": self.group_size, "bytes": bytes_of(self.tensor)})


class Loop(NamedTuple):
    op: Operation
    flops: int
    sent: float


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

    def sent_since(self, count: int) -> float:
        return sum(message.sent * message.times for message in self.messages[count:])


@lru_cache(maxsize=1 << 12)
def _flops(call: Call, operands: tuple[Fact, ...], results: tuple[Meta | None, ...], used: tuple[bool, ...]) -> int:
    try:
        return flops_of(specialised(call, operands), results, used)
    except ShapeError:
        return 0  # in a branch that these sizes cannot reach


class Walk:
    def __init__(self, shapes: Shapes, lifetimes: Lifetimes, coordinates: Mapping[str, int]) -> None:
        self.shapes, self.dying, self.coordinates = shapes, lifetimes.dying, coordinates
        self.buffers: dict[SSAValue, Buffer] = {}
        self.unsized: dict[SSAValue, None] = {}
        """The values of which a size is not known."""
        self.live, self.now = 0, Trace()

    def new_buffer(self, value: SSAValue, is_state: bool = False) -> Buffer:
        tensor = self.shapes.of(value, self.coordinates).tensor
        if tensor is not None and not tensor.is_static:
            self.unsized[value] = None
        return Buffer(tensor, is_state)

    def trace(self, block: Block) -> tuple[Trace, list[Buffer]]:
        """The block's cost, and what it yields. The outer values that it reads must be in `buffers`, and held."""
        self.live, self.now = 0, Trace()
        return self.now, self._block(block, list(map(self.new_buffer, block.args)))

    def _hold(self, buffer: Buffer) -> None:
        self.live += 0 if buffer.holders else buffer.bytes
        buffer.holders += 1

    def _define(self, values: Sequence[SSAValue], buffers: Sequence[Buffer]) -> None:
        for value, buffer in zip(values, buffers):
            self.buffers[value] = buffer
            self._hold(buffer)

    def _free(self, after: Operation | Block) -> None:
        for value in self.dying.get(after, ()):
            buffer = self.buffers[value]
            buffer.holders -= 1
            self.live -= 0 if buffer.holders else buffer.bytes

    def _block(self, block: Block, arguments: Sequence[Buffer] = ()) -> list[Buffer]:
        self._define(block.args, arguments)
        self._free(block)
        now, yielded = self.now, list[Buffer]()
        for op in block.ops:
            if isinstance(op, YieldOp | func.ReturnOp):
                yielded = [self.buffers[value] for value in op.operands]
            elif ON in op.attributes and not sub_mesh_of(op).holds(self.coordinates):
                self._define(op.results, [Buffer(None) for _ in op.results])
            else:
                self._define(op.results, self.results(op) if isinstance(op, DefinedOp) else self._regions(op))
            if self.live > now.peak:
                now.peak, now.peak_op = self.live, op
            if not (isinstance(op, DefinedOp) and op.DEFINITION.effect):
                now.curve.append(self.live)
            self._free(op)
        return yielded

    def results(self, op: DefinedOp) -> list[Buffer]:
        definition = op.DEFINITION
        if definition is pd.parameter or definition is pd.data:
            return [self.new_buffer(op.results[0], definition is pd.parameter or op["persistable"])]
        if op.name == "ps.fake_init":  # a table that the servers hold
            return [Buffer(None)]
        if is_transfer(op):
            return [self._transfer(op)]
        operands, results = [self.buffers[value] for value in op.operands], list(map(self.new_buffer, op.results))
        if definition is pd.fetch or definition is pd.write_back:
            self._hold(operands[0])
        elif definition in COLLECTIVES:
            kind, over = definition.short_name.removesuffix("_start"), op["over"]
            self.now.messages.append(Message(op.results[0], kind, over.names, over.size, operands[0].tensor))
        else:
            facts = tuple([self.shapes.of(value, self.coordinates) for value in op.operands])
            used = tuple([value.first_use is not None for value in op.results])
            self.now.flops += _flops(op.call, facts, tuple([result.tensor for result in results]), used)
        if definition.in_place:
            spare = [buffer.tensor for buffer in operands if buffer.is_state]
            for index, result in enumerate(results):
                if result.tensor in spare:
                    spare.remove(result.tensor)
                    results[index] = Buffer(result.tensor, is_state=True)
        for result, index in aliases_of(op.call).items():
            same = operands[index] if index < len(operands) else results[index - len(operands)]
            if results[result].tensor is same.tensor:
                results[result] = same
        return results

    def _transfer(self, op: DefinedOp) -> Buffer:
        """A source sends to each target. A piece has the shape that it has on the one of them that is `EVERY`."""
        (axis,), ends = op["over"].names, {"send": op["source"], "recv": op["target"]}
        here, piece = self.coordinates.get(axis, 0), op.operands[0] if ends["send"] == EVERY else op.results[0]
        for kind, other in (("send", "recv"), ("recv", "send")):
            if ends[kind] == EVERY and ends[other] != here:
                pieces = {self.shapes.of(piece, self.coordinates).tensor: 1}
            elif ends[kind] == here and ends[other] == EVERY:
                pieces = self.shapes.along(piece, axis, self.coordinates)
                pieces[self.shapes.of(piece, self.coordinates).tensor] -= 1
            else:
                pieces = {self.shapes.of(piece, self.coordinates).tensor: int(ends[kind] == here)}
            self.now.messages += [Message(op.results[0], kind, (axis,), 2, x, n) for x, n in pieces.items() if n]
        return self.new_buffer(op.results[0]) if ends["recv"] in (EVERY, here) else Buffer(None)

    def _regions(self, op: Operation) -> list[Buffer]:
        now = self.now
        flops, count = now.flops, len(now.messages)
        if isinstance(op, GroupOp):
            return self._block(op.body.block)
        if isinstance(op, IfOp):
            return self._costlier_branch(op)
        if isinstance(op, WhileOp):
            results = self._block(op.block, [self.buffers[value] for value in op.inputs])[1:]
            now.loops.append(Loop(op, now.flops - flops, now.sent_since(count)))
            return results
        return list(map(self.new_buffer, op.results))

    def _costlier_branch(self, op: IfOp) -> list[Buffer]:
        """Both branches count towards the peak. The cheaper one's collectives are listed, as run no times."""
        now, branches = self.now, list[tuple[tuple[float, int], range, list[Buffer]]]()
        flops = now.flops
        for region in op.regions:
            count, now.flops = len(now.messages), 0
            results = self._block(region.block)
            branches.append(((now.sent_since(count), now.flops), range(count, len(now.messages)), results))
        taken, skipped = sorted(branches, key=lambda branch: branch[0], reverse=True)
        for index in skipped[1]:
            now.messages[index] = now.messages[index]._replace(times=0)
        now.flops = flops + taken[0][1]
        return taken[2]
