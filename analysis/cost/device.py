"""Follow one rank through a block as a GPU runs it: views are free, and each kernel and message is noted."""

from functools import lru_cache

from xdsl.ir import SSAValue

from ...dialects.define.call import Call
from ...dialects.define.definition import dist
from ...dialects.errors import ShapeError
from ...dialects.ir.operation import DefinedOp
from ...dialects.types import Meta
from ..shapes.facts import Fact, specialised
from .aliases import is_view
from .flops import used_results
from .kernels import NO_KERNEL, Kernel, kernel_of_call
from .walk import Buffer, Event, Walk


@lru_cache(maxsize=1 << 12)
def _kernel(call: Call, operands: tuple[Fact, ...], results: tuple[Meta | None, ...], used: tuple[bool, ...]) -> Kernel:
    try:
        return kernel_of_call(specialised(call, operands), results, used)
    except ShapeError:
        return NO_KERNEL  # in a branch that these sizes cannot reach


class DeviceWalk(Walk):
    def run_op(self, op: DefinedOp) -> list[Buffer]:
        trace = self._trace
        first_message = len(trace.messages)
        results = super().run_op(op)
        if messages := trace.messages[first_message:]:
            trace.events += [Event(op, message) for message in messages]
        elif op.DEFINITION is dist.wait:
            trace.events.append(Event(op, None))
        else:
            facts = tuple([self.shapes.of(value, self.coordinates) for value in op.operands])
            tensors = tuple([self.shapes.of(value, self.coordinates).tensor for value in op.results])
            kernel = _kernel(op.call, facts, tensors, used_results(op))
            if kernel.launches:
                trace.events.append(Event(op, kernel))
            elif is_view(op.call, tensors):
                results[0] = self.buffers[_viewed(op)]
        return results


def _viewed(op: DefinedOp) -> SSAValue:
    return next(value for index, value in enumerate(op.operands) if index not in op.call.shape_only)
