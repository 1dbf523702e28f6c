"""Programs and their blocks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
from xdsl import ir
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from ...dialects.define.definition import pd
from ...dialects.errors import PirkitError, ShapeError, suggest
from ...dialects.interface import Interface
from ...dialects.ir.operation import is_op
from ...dialects.ir.program import main_function, new_program, ops_in
from ...dialects.ps.job import interface_of
from ...dialects.types import show_shape
from ...dialects.verification import verify
from ...formats.mlir.text import print_mlir
from ..errors import NotFoundError
from . import insertion, operation, value
from .handles import handle, module_of, users_line
from .index import Index

if TYPE_CHECKING:
    from .cloning import IrMapping
    from .operation import Operation
    from .value import Value


class Program:
    """An xDSL module, with the values of its state."""

    module: ModuleOp
    """The IR itself: an edit through either is seen through both."""
    weights: dict[str, np.ndarray]
    """The state by name, as whole tensors."""
    random_seed: int
    """Seeds the initial values of parameters."""

    def __init__(self) -> None:
        self._adopt(new_program(ir.Block()))

    def _adopt(self, module: ModuleOp) -> None:
        self.module, self.weights, self.random_seed = module, {}, 0
        self._index: Index | None = None
        self._function: ir.Operation | None = None
        module._pir_handle = self  # pyright: ignore[reportAttributeAccessIssue]

    @classmethod
    def from_module(cls, module: ModuleOp, weights: Mapping[str, np.ndarray] | None = None) -> Program:
        """The program of an xDSL module, which is not copied. A module has one program."""
        if not isinstance(module, ModuleOp):
            raise PirkitError(f"{users_line()}: expected an xDSL ModuleOp, got {type(module).__name__}")
        found: Program | None = getattr(module, "_pir_handle", None)
        if found is None or found.module is not module:
            main_function(module)
            found = cls.__new__(cls)
            found._adopt(module)
        if weights is not None:
            found.weights = dict(weights)
        return found

    def _body(self) -> ir.Block:
        """The function's block as it is now. Only the search for the function is saved, while it stays in place."""
        function = self._function
        if function is None or function.parent is not self.module.regions[0].first_block:
            function = self._function = main_function(self.module)
        return function.regions[0].block

    def global_block(self) -> Block:
        return Block(self._body())

    @property
    def blocks(self) -> list[Block]:
        return [Block(block) for block in main_function(self.module).walk_blocks()]

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    def num_ops(self) -> int:
        """Those in regions count too."""
        return sum(map(len, self.blocks))

    def clone(self, mapping: IrMapping | None = None) -> Program:
        """A copy, which shares the arrays of the weights. `mapping` receives each value's copy."""
        values: dict[ir.SSAValue, ir.SSAValue] = {}
        copy = Program.from_module(self.module.clone(values), self.weights)
        copy.random_seed = self.random_seed
        if mapping is not None:
            mapping._values.update(values)
        return copy

    def verify(self) -> None:
        """Raise unless each op fits its operands and follows their definitions. Edits are not checked one by one."""
        verify(self.module)

    def _ports(self) -> Interface:
        return interface_of(self.module)

    def _index_of(self, block: ir.Block) -> Index:
        if self._index is None or self._index.block is not block:
            self._index = Index(block)
        return self._index

    def _forget_index(self) -> None:
        self._index = None

    def list_vars(self) -> list[Value]:
        results = (result for op in ops_in(self.global_block().block) for result in op.results)
        return [found for found in map(value.Value, results) if found.initialized()]

    def get_all_parameter_values(self) -> dict[str, Value]:
        return {parameter.name: parameter for parameter in self.global_block().all_parameters()}

    def get_parameter_value_by_name(self, name: str) -> Value:
        return value.Value(_named("parameter", self._ports().state, name).value)

    def get_input_value_by_name(self, name: str) -> Value:
        return value.Value(_named("input", self._ports().inputs, name).value)

    def get_output_value_by_name(self, name: str) -> Value:
        ports = self._ports()
        return value.Value(_named("output", ports.writes | ports.fetches, name).value)

    def state_dict(self) -> dict[str, np.ndarray]:
        """The value of each piece of state that has one."""
        found = {name: port.value_in(self.weights) for name, port in self._ports().state.items()}
        return {name: array for name, array in found.items() if array is not None}

    def set_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Replace some of the weights; none, unless all of them fit."""
        ports, arrays = self._ports().state, {name: np.asarray(array) for name, array in state.items()}
        for name, array in arrays.items():
            if not (wanted := _named("state", ports, name).meta).admits(array.shape, array.dtype):
                raise ShapeError(f"{users_line()}: {name!r} is {wanted}, not {show_shape(array.shape)} {array.dtype}")
        self.weights.update(arrays)

    def _optimized_guard(self, param_and_grads: Any) -> AbstractContextManager[None]:
        """Paddle's optimizers build within this. It does nothing there either."""
        return nullcontext()

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        copy = self.clone()
        copy.weights = {name: array.copy() for name, array in self.weights.items()}
        return copy

    def __str__(self) -> str:
        return print_mlir(self.module)

    def __repr__(self) -> str:
        return f"<Program of {self.num_ops()} ops>"


def _named(what: str, ports: Mapping[str, Any], name: str) -> Any:
    if name not in ports:
        raise NotFoundError(f"{users_line()}: the program has no {what} {name!r}{suggest(name, ports)}")
    return ports[name]


class Block:
    """`Block(block)` is the object for an xDSL block."""

    __slots__ = ("_node",)
    _node: ir.Block

    def __new__(cls, block: ir.Block) -> Block:
        return handle(cls, block)

    @property
    def block(self) -> ir.Block:
        """The xDSL block."""
        module_of(self._node)
        return self._node

    @property
    def program(self) -> Program:
        return Program.from_module(module_of(self._node))

    @property
    def ops(self) -> list[Operation]:
        """A copy of the list, so ops may be erased in a loop over it."""
        return [operation.Operation(op) for op in self.block.ops if not isinstance(op, func.ReturnOp)]

    @property
    def parent_op(self) -> Operation | None:
        """None for the global block."""
        op = self.block.parent_op()
        return None if op is None or isinstance(op, func.FuncOp) else operation.Operation(op)

    @property
    def parent_block(self) -> Block | None:
        return (op := self.parent_op) and op.get_parent_block()

    def args(self) -> list[Value]:
        return [value.Value(argument) for argument in self.block.args]

    def all_parameters(self) -> list[Value]:
        return [value.Value(op.results[0]) for op in self.block.ops if is_op(op, pd.parameter)]

    def num_ops(self) -> int:
        return len(self.ops)

    def empty(self) -> bool:
        return not self.ops

    def _end(self, index: int) -> Operation:
        if not (ops := self.ops):
            raise NotFoundError(f"{users_line()}: the block is empty")
        return ops[index]

    def front(self) -> Operation:
        return self._end(0)

    def back(self) -> Operation:
        return self._end(-1)

    def remove_op(self, op: Operation) -> None:
        if op.get_parent_block() is not self:
            raise NotFoundError(f"{users_line()}: {op.name()} is not in this block")
        op.erase()

    def move_op(self, op: Operation, offset: int) -> None:
        """Put an op before the one that is now at `offset`."""
        ops = self.ops
        if not 0 <= offset <= len(ops):
            raise NotFoundError(f"{users_line()}: the block has no position {offset}: it has {len(ops)} ops")
        op._move(self.block, ops[offset].op if offset < len(ops) else None)

    def move_op_to_block_end(self, op: Operation) -> None:
        op._move(self.block, None)

    def __enter__(self) -> Block:
        insertion.push(insertion.end_of(self.block))
        return self

    def __exit__(self, *exception: object) -> None:
        insertion.pop()

    def __len__(self) -> int:
        return self.num_ops()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Operation]:
        return iter(self.ops)

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self._node,)
