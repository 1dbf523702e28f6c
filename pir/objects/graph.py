"""Paddle's objects, and the ways from one to another: a program has blocks, which have ops, which have values.

They refer to each other, so they share a file. What each does by itself is in its base class.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xdsl import ir
from xdsl.dialects import func

from ...dialects.define.definition import pd
from ...dialects.ir.operation import is_op
from ...dialects.ir.program import main_function, ops_in
from ..building.methods import TensorMethods
from ..errors import EditError, NotFoundError
from . import cursor, editing
from .handles import block_of, handle, module_of, users_line
from .index import Lookups
from .operation import OperationBase
from .program import ProgramBase, named
from .value import ssa_within


class Program(ProgramBase):
    """An xDSL module, with the values of its state."""

    def global_block(self) -> Block:
        return Block(Lookups.of(self.module).body())

    @property
    def blocks(self) -> list[Block]:
        return [Block(block) for block in main_function(self.module).walk_blocks()]

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    def num_ops(self) -> int:
        """Those in regions count too."""
        return sum(map(len, self.blocks))

    def list_vars(self) -> list[Value]:
        results = (result for op in ops_in(self.global_block().block) for result in op.results)
        return [found for found in map(Value, results) if found.initialized()]

    def get_all_parameter_values(self) -> dict[str, Value]:
        return {parameter.name: parameter for parameter in self.global_block().all_parameters()}

    def get_parameter_value_by_name(self, name: str) -> Value:
        return Value(named("parameter", self._interface().state, name).value)

    def get_input_value_by_name(self, name: str) -> Value:
        return Value(named("input", self._interface().inputs, name).value)

    def get_output_value_by_name(self, name: str) -> Value:
        variables = self._interface()
        return Value(named("output", variables.writes | variables.fetches, name).value)

    def __repr__(self) -> str:
        return f"<Program of {self.num_ops()} ops>"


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
        return [Operation(op) for op in self.block.ops if not isinstance(op, func.ReturnOp)]

    @property
    def parent_op(self) -> Operation | None:
        """None for the global block."""
        op = self.block.parent_op()
        return None if op is None or isinstance(op, func.FuncOp) else Operation(op)

    @property
    def parent_block(self) -> Block | None:
        return (op := self.parent_op) and op.get_parent_block()

    def args(self) -> list[Value]:
        return [Value(argument) for argument in self.block.args]

    def all_parameters(self) -> list[Value]:
        return [Value(op.results[0]) for op in self.block.ops if is_op(op, pd.parameter)]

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
        editing.move(op.op, self.block, ops[offset].op if offset < len(ops) else None)

    def move_op_to_block_end(self, op: Operation) -> None:
        editing.move(op.op, self.block, None)

    def __enter__(self) -> Block:
        cursor.push(cursor.end_of(self.block))
        return self

    def __exit__(self, *exception: object) -> None:
        cursor.pop()

    def __len__(self) -> int:
        return self.num_ops()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Operation]:
        return iter(self.ops)

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self._node,)


class Operation(OperationBase):
    """`Operation(op)` is the object for an xDSL op."""

    __slots__ = ()

    def get_parent_block(self) -> Block:
        return Block(block_of(self.op))

    def blocks(self) -> list[Block]:
        return [Block(block) for region in self.op.regions for block in region.blocks]

    def _operand_at(self, position: int) -> OpOperand:
        return OpOperand(self, [at for _, at in self._slots()].index(position))

    def operands(self) -> list[OpOperand]:
        return [OpOperand(self, index) for index in range(self.num_operands())]

    def operand(self, index: int) -> OpOperand:
        return self._item("operand", self.operands(), index)

    def operands_source(self) -> list[Value]:
        return [Value(None if at is None else self._node.operands[at]) for _, at in self._slots()]

    def operand_source(self, index: int) -> Value:
        return self._item("operand", self.operands_source(), index)

    def results(self) -> list[Value]:
        return [Value(result) for result in self.op.results]

    def result(self, index: int) -> Value:
        return Value(self._item("result", self.op.results, index))


@dataclass(frozen=True)
class OpOperand:
    """One use of a value."""

    _owner: Operation
    _index: int

    def owner(self) -> Operation:
        return self._owner

    def index(self) -> int:
        return self._index

    def source(self) -> Value:
        return self._owner.operand_source(self._index)

    def set_source(self, source: Value) -> None:
        op, (name, position) = self._owner.op, self._owner._slots()[self._index]
        if position is None:
            raise EditError(f"{users_line()}: {op.name} was built without operand {name}; build a new op with it")
        op.operands[position] = ssa_within(source, op)


class Value(TensorMethods):
    """`Value(ssa)` is the object for an xDSL value. `==` adds an op, so compare with `is` or `is_same`."""

    __slots__ = ()

    @property
    def block(self) -> Block:
        owner = self._real().owner
        return Block(owner) if isinstance(owner, ir.Block) else Operation(owner).get_parent_block()

    @property
    def program(self) -> Program:
        return self.block.program

    def get_defining_op(self) -> Operation | None:
        owner = self.ssa.owner
        return Operation(owner) if isinstance(owner, ir.Operation) else None

    def all_used_ops(self) -> list[Operation]:
        """An op for each use, the newest first."""
        return [Operation(use.operation) for use in self.ssa.uses]

    def first_use(self) -> OpOperand | None:
        use = self.ssa.first_use
        return use and Operation(use.operation)._operand_at(use.index)

    def __hash__(self) -> int:
        return id(self)


def fake_value() -> Value:
    """A value without a type or an op. As an operand, it means that the operand is absent."""
    return Value()


def is_fake_value(value: Value) -> bool:
    """Whether the value stands for an absent tensor."""
    return not value.initialized()


def get_fake_value_name() -> str:
    """Paddle's name for a fake value."""
    return "Fake_var"


def value_is_persistable(value: Value) -> bool:
    """Whether the value outlives a run: it is state, or is stored as state."""
    return value.persistable
