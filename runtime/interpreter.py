"""Run one rank's step on NumPy. The step is a generator that stops at each collective, for an engine to serve."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ..analysis.liveness import Lifetimes
from ..dialects.define.call import Call
from ..dialects.define.context import KernelContext, enter_context
from ..dialects.define.definition import Op, dist, pd
from ..dialects.define.dims import flatten
from ..dialects.define.kinds import ListKind, checked
from ..dialects.dist.ops import COLLECTIVES
from ..dialects.dist.submeshes import is_transfer, sub_mesh_of
from ..dialects.errors import PirkitError, ShapeError
from ..dialects.ir.builder import ON
from ..dialects.ir.control_flow import GroupOp, IfOp, WhileOp, YieldOp
from ..dialects.ir.opaque import OpaqueOp
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.places import describe
from ..dialects.ir.xdsl_internals import operands_of
from ..dialects.pd_op.host import HOST_KERNELS, TensorArray, run_host_op
from ..dialects.types import meta_of_type, show_shape
from .memory import Memory, placeholder
from .progress import position
from .transfers import Courier

MAX_ITERATIONS = 1_000_000


class CannotRun(PirkitError):
    """The program holds an op that has no kernel here."""


@dataclass(frozen=True)
class Request:
    """A rank waits at a collective, with the tensor that it hands in."""

    op: DefinedOp
    tensor: np.ndarray
    group: tuple[int, ...] = ()
    """Its ranks, where they do not follow from the program's one mesh."""


Step = Generator[Any, Any, Any]
"""Yields each `Request`, or a pipeline's `Transfer`, and is sent the reply."""


class Interpreter:
    """One step of one rank, on its shards of the inputs and the state."""

    def __init__(
        self,
        lifetimes: Lifetimes,
        context: KernelContext,
        inputs: Mapping[str, np.ndarray],
        state: Mapping[str, np.ndarray],
    ) -> None:
        self.lifetimes = lifetimes
        self.context = context
        self.tensors = {**inputs, **state}
        self.values: dict[SSAValue, np.ndarray] = {}
        self.fetched: dict[str, np.ndarray] = {}
        self.written: dict[str, np.ndarray] = {}
        self.memory = Memory(state.values())
        self.courier = Courier(context)
        self.served: Mapping[Op, Callable[[DefinedOp, Sequence[np.ndarray]], Step]] = {}
        """Ops whose results the rank gives, and may wait for."""
        self.takers: Mapping[SSAValue, Callable[[np.ndarray], None]] = {}
        """Who gets a value's tensor just before it is freed."""

    def run(self, block: Block, arguments: Sequence[np.ndarray] = ()) -> Step:
        """Returns what the block yields."""
        self.define(block.args, arguments)
        self.free(block)
        yielded: list[np.ndarray] = []
        for op in block.ops:
            position.op = op
            if ON in op.attributes and not sub_mesh_of(op).holds(self.context.coordinates):
                pass  # other ranks run it
            elif is_transfer(op):
                yield from self.run_transfer(op)
            elif isinstance(op, YieldOp | func.ReturnOp):
                yielded = [self.values[value] for value in op.operands]
            else:
                operands = [self.values[value] for value in operands_of(op)]
                if not isinstance(op, DefinedOp):
                    results = yield from self.run_other(op, operands)
                elif op.DEFINITION in COLLECTIVES or op.DEFINITION is dist.wait:
                    reply = yield Request(op, operands[0])
                    results = [reply]
                elif op.DEFINITION in self.served:
                    results = yield from self.served[op.DEFINITION](op, operands)
                else:
                    results = self.compute(op, operands)
                self.check(op, results)
                self.define(op.results, results)
            self.free(op)
        return yielded

    def run_transfer(self, op: Operation) -> Step:
        """Only a source has the operand, and only a target gets the result."""
        result = yield from self.courier.transfer(op, self.values.get(op.operands[0]))
        if result is not None:
            self.check(op, [result])
            self.define(op.results, [result])

    def run_other(self, op: Operation, operands: list[np.ndarray]) -> Step:
        """An op with regions, or one that has no definition."""
        if isinstance(op, IfOp):
            branch = op.then_region if _truth(op, operands[0]) else op.else_region
            return (yield from self.run(branch.block))
        if isinstance(op, GroupOp) or op.name == "ps.heter_listen_and_serv":
            return (yield from self.run(op.regions[0].block))
        if isinstance(op, WhileOp):
            return (yield from self.run_loop(op, operands))
        if not isinstance(op, OpaqueOp) or op.paddle_name not in HOST_KERNELS:
            raise CannotRun(f"{describe(op)}: there is no kernel for this op; define it and pass it with --load")
        try:
            return run_host_op(op, operands)
        except (PirkitError, ValueError, IndexError, TypeError, AttributeError) as error:
            raise PirkitError(f"{describe(op)}: {error}") from error

    def run_loop(self, op: WhileOp, operands: list[np.ndarray]) -> Step:
        condition, *carried = operands
        outer_moment = self.context.moment
        for iteration in range(MAX_ITERATIONS):
            if not _truth(op, condition):
                self.context.moment = outer_moment
                return carried
            self.context.moment = (*outer_moment, iteration)
            condition, *carried = yield from self.run(op.block, carried)
        raise PirkitError(f"{describe(op)}: the loop has not ended after {MAX_ITERATIONS} iterations")

    def compute(self, op: DefinedOp, operands: list[np.ndarray]) -> Sequence[np.ndarray | None]:
        """An op that needs no other rank."""
        definition, call = op.DEFINITION, op.call
        if definition is pd.data or definition is pd.parameter:
            return [self.tensors[op["name"]]]
        if definition is pd.fetch or definition is pd.write_back:
            outputs = self.fetched if definition is pd.fetch else self.written
            outputs[op["name"]] = operands[0]
            self.memory.hold(operands[0])
            return []
        try:
            attributes = _attributes(call, operands)
            enter_context(self.context)
            results = list(flatten(definition.run(call.nest(operands), attributes)))
        except (PirkitError, ValueError, IndexError, TypeError, ArithmeticError, MemoryError) as error:
            shapes = ", ".join(show_shape(x.shape) for x in operands)
            raise PirkitError(f"{describe(op)}: failed on operands of shapes ({shapes}): {error}") from error
        if definition.in_place:
            self.memory.update_in_place(operands, results)
        return results

    def check(self, op: Operation, results: Sequence[np.ndarray | None]) -> None:
        """Kernels never read result types, so a difference shows a fault in a rule or a pass."""
        if len(results) != len(op.results):
            raise ShapeError(f"{describe(op)}: it gave {len(results)} results, not {len(op.results)}")
        for value, array in zip(op.results, results):
            declared = meta_of_type(value.type)
            if declared is not None and (array is None or not declared.admits(array.shape, array.dtype)):
                got = "nothing" if array is None else f"{show_shape(array.shape)} {array.dtype}"
                raise ShapeError(f"{describe(op)}: result {value.index} is declared {declared}, but it gave {got}")

    def define(self, values: Sequence[SSAValue], arrays: Sequence[np.ndarray | None]) -> None:
        for value, array in zip(values, arrays):
            if array is not None and (meta_of_type(value.type) is not None or isinstance(array, TensorArray)):
                self.values[value] = array
                self.memory.hold(array)

    def free(self, after: Operation | Block) -> None:
        for value in self.lifetimes.dying.get(after, ()):
            if (array := self.values.get(value)) is not None:
                if value in self.takers:
                    self.takers[value](array)
                self.memory.release(array)
                like = array if isinstance(array, np.ndarray) else np.zeros(0)
                self.values[value] = placeholder(like.shape, like.dtype)


def _attributes(call: Call, operands: Sequence[np.ndarray]) -> dict[str, Any]:
    """The op's attributes, with those that operands supply at run time."""
    attributes = dict(call.attributes)
    for name, tensors in call.fed(operands).items():
        kind = call.op.attribute[name].kind
        numbers = [number for tensor in tensors for number in tensor.reshape(-1).tolist()]
        attributes[name] = checked(kind, name, numbers if isinstance(kind, ListKind) else numbers[0])
    return attributes


def _truth(op: Operation, condition: np.ndarray) -> bool:
    if condition.size != 1:
        raise PirkitError(f"{describe(op)}: the condition has {condition.size} elements")
    return bool(condition.item())
