"""Follow one rank through a block as a GPU runs it: views are free, and each kernel and message is noted."""

from collections.abc import Mapping
from functools import lru_cache

from xdsl.ir import Operation

from ...dialects.define.call import Call
from ...dialects.define.definition import dist, pd
from ...dialects.dist.submeshes import EVERY, is_transfer
from ...dialects.errors import ShapeError
from ...dialects.ir.control_flow import GroupOp
from ...dialects.ir.dataflow import data_uses
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import Meta
from ..dataflow import data_read
from ..shapes.facts import Fact, specialised
from .aliases import aliases_on_device
from .flops import used_results
from .kernels import NO_KERNEL, Kernel, kernel_of_call
from .sizes import bytes_of
from .walk import Buffer, Event, Walk


@lru_cache(maxsize=1 << 12)
def _work(
    call: Call, operands: tuple[Fact, ...], results: tuple[Meta | None, ...], used: tuple[bool, ...]
) -> tuple[Kernel, Mapping[int, int]]:
    try:
        call = specialised(call, operands)
        return kernel_of_call(call, results, used), aliases_on_device(call, results)
    except ShapeError:
        return NO_KERNEL, {}  # in a branch that these sizes cannot reach


class DeviceWalk(Walk):
    def run_op(self, op: DefinedOp) -> list[Buffer]:
        if op.DEFINITION is pd.full and not data_uses(op.results[0], most=1):
            return [Buffer(None)]  # it only lends its shape to a grad op
        trace = self._trace
        first_message = len(trace.messages)
        results = super().run_op(op)
        if messages := trace.messages[first_message:]:
            peer = op["target"] if is_transfer(op) and op["target"] != EVERY else None
            trace.events += [Event(op, message._replace(peer=peer)) for message in messages]
        elif op.DEFINITION is dist.wait:
            trace.events.append(Event(op, None))
        elif not is_transfer(op):
            self._run_kernel(op, results)
        return results

    def _run_kernel(self, op: DefinedOp, results: list[Buffer]) -> None:
        facts = tuple([self.shapes.of(value, self.coordinates) for value in operands_of(op)])
        tensors = tuple([self.shapes.of(value, self.coordinates).tensor for value in op.results])
        kernel, aliases = _work(op.call, facts, tensors, used_results(op))
        if kernel.launches:
            self._trace.events.append(Event(op, kernel))
        for result, index in aliases.items():
            results[result] = self.buffers[op.operands[index]] if index < len(facts) else results[index - len(facts)]

    def _run_regions(self, op: Operation) -> list[Buffer]:
        first_event = len(self._trace.events)
        results = super()._run_regions(op)
        if isinstance(op, GroupOp):
            self._compile(op, first_event, results)
        return results

    def _compile(self, group: GroupOp, first_event: int, results: list[Buffer]) -> None:
        """A kernel compiler makes one kernel of a group, so only what enters and leaves it goes through memory."""
        events = self._trace.events
        kernels = [event.work for event in events[first_event:] if isinstance(event.work, Kernel)]
        if kernels and len(kernels) == len(events) - first_event:
            read = {value for value in data_read(group) if not group.is_ancestor(value.owner)}
            size = sum(bytes_of(buffer.tensor) for buffer in [*results, *map(self.buffers.__getitem__, read)])
            events[first_event:] = [Event(events[-1].op, Kernel(sum(kernel.flops for kernel in kernels), size))]
