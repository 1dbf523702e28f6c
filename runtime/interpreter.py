"""Run one rank's step on NumPy. The step is a generator that stops at each collective, for an engine to serve."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ..analysis.liveness import Lifetimes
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


class Memory:
    """Counts the bytes that are live, as a runtime would that updates state in place."""

    def __init__(self, state: Iterable[np.ndarray]) -> None:
        self._state = {id(array): array for array in state}
        self._holders: dict[int, int] = {}
        self.live = self.peak = sum(array.nbytes for array in self._state.values())

    def update_in_place(self, operands: Sequence[np.ndarray], results: Sequence[np.ndarray | None]) -> None:
        """An update's results take the place of the state that it reads."""
        spare = [(x.shape, x.dtype) for x in operands if id(x) in self._state]
        for result in results:
            if result is not None and (result.shape, result.dtype) in spare and id(result) not in self._holders:
                spare.remove((result.shape, result.dtype))
                self._state[id(result)] = result

    def hold(self, array: np.ndarray) -> None:
        if id(array) not in self._state and getattr(array, "base", None) is not _ZEROS:
            holders = self._holders[id(array)] = self._holders.get(id(array), 0) + 1
            if holders == 1:
                self.live += array.nbytes
                self.peak = max(self.peak, self.live)

    def release(self, array: np.ndarray) -> None:
        if id(array) in self._holders:
            self._holders[id(array)] -= 1
            if not self._holders[id(array)]:
                del self._holders[id(array)]
                self.live -= array.nbytes


def outline(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """The shape and dtype without the data, for ops that read no more."""
    return np.ndarray(shape, dtype, _ZEROS, strides=(0,) * len(shape))


_ZEROS = bytes(16)


class Interpreter:
    """One step of one rank. `tensors` are its pieces of the inputs and the state."""

    def __init__(
        self,
        lifetimes: Lifetimes,
        context: KernelContext,
        inputs: Mapping[str, np.ndarray],
        state: Mapping[str, np.ndarray],
    ) -> None:
        self.lifetimes, self.context = lifetimes, context
        self.tensors = {**inputs, **state}
        self.values: dict[SSAValue, np.ndarray] = {}
        self.fetched: dict[str, np.ndarray] = {}
        self.written: dict[str, np.ndarray] = {}
        self.memory = Memory(state.values())
        self.courier = Courier(context)
        self.served: Mapping[Op, Callable[[DefinedOp, Sequence[np.ndarray]], Step]] = {}
        """Ops whose results the rank gives, and may wait for."""

    def run(self, block: Block, arguments: Sequence[np.ndarray] = ()) -> Step:
        self.define(block.args, arguments)
        self.free(block)
        yielded: list[np.ndarray] = []
        for op in block.ops:
            position.op = op
            if (ON in op.attributes or is_transfer(op)) and (yield from self.settle_elsewhere(op)):
                self.free(op)
                continue
            operands = [self.values[value] for value in operands_of(op)]
            if isinstance(op, DefinedOp):
                if op.DEFINITION in COLLECTIVES or op.DEFINITION is dist.wait:
                    results = [(yield Request(op, operands[0]))]
                elif op.DEFINITION in self.served:
                    results = yield from self.served[op.DEFINITION](op, operands)
                else:
                    results = self.compute(op, operands)
            elif isinstance(op, YieldOp | func.ReturnOp):
                yielded, results = operands, []
            elif isinstance(op, IfOp):
                results = yield from self.run(op.regions[0 if _truth(op, operands[0]) else 1].block)
            elif isinstance(op, GroupOp) or op.name == "ps.heter_listen_and_serv":
                results = yield from self.run(op.regions[0].block)
            elif isinstance(op, WhileOp):
                results = yield from self.loop(op, operands)
            elif isinstance(op, OpaqueOp) and op.paddle_name in HOST_KERNELS:
                try:
                    results = run_host_op(op, operands)
                except (PirkitError, ValueError, IndexError, TypeError, AttributeError) as error:
                    raise PirkitError(f"{describe(op)}: {error}") from error
            else:
                raise CannotRun(f"{describe(op)}: there is no kernel for this op; define it and pass it with --load")
            self.check(op, results)
            self.define(op.results, results)
            self.free(op)
        return yielded

    def settle_elsewhere(self, op: Operation) -> Step:
        """Skip an op of another sub-mesh, or take part in a transfer. False if the op is to run as any other."""
        if not sub_mesh_of(op).holds(self.context.coordinates):
            return True
        if is_transfer(op):
            result = yield from self.courier.transfer(op, self.values.get(op.operands[0]))
            if result is not None:
                self.check(op, [result])
                self.define(op.results, [result])
        return is_transfer(op)

    def loop(self, op: WhileOp, operands: list[np.ndarray]) -> Step:
        outer = self.context.moment
        for iteration in range(MAX_ITERATIONS):
            if not _truth(op, operands[0]):
                self.context.moment = outer
                return operands[1:]
            self.context.moment = (*outer, iteration)
            operands = yield from self.run(op.block, operands[1:])
        raise PirkitError(f"{describe(op)}: the loop has not ended after {MAX_ITERATIONS} iterations")

    def compute(self, op: DefinedOp, operands: list[np.ndarray]) -> Sequence[np.ndarray | None]:
        definition, call = op.DEFINITION, op.call
        if definition is pd.data or definition is pd.parameter:
            return [self.tensors[op["name"]]]
        if definition is pd.fetch or definition is pd.write_back:
            (self.fetched if definition is pd.fetch else self.written)[op["name"]] = operands[0]
            self.memory.hold(operands[0])
            return []
        try:
            attributes = dict(call.attributes)
            for name, tensors in call.fed(operands).items():
                kind, numbers = definition.attribute[name].kind, [n for x in tensors for n in x.reshape(-1).tolist()]
                attributes[name] = checked(kind, name, numbers if isinstance(kind, ListKind) else numbers[0])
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
                self.memory.release(array)
                like = array if isinstance(array, np.ndarray) else np.zeros(0)
                self.values[value] = outline(like.shape, like.dtype)


def _truth(op: Operation, condition: np.ndarray) -> bool:
    if condition.size != 1:
        raise PirkitError(f"{describe(op)}: the condition has {condition.size} elements")
    return bool(condition.item())
