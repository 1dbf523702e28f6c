"""Values: the results of ops and the arguments of blocks."""

from __future__ import annotations

from collections import deque
from typing import Any, Self

import numpy as np
from xdsl import ir

from ...analysis.dataflow import data_read
from ...dialects.define.definition import pd
from ...dialects.define.kinds import BOOLS, python_value
from ...dialects.errors import ShapeError
from ...dialects.interface import is_state
from ...dialects.ir.operation import is_op
from ...dialects.ir.xdsl_internals import set_type
from ...dialects.types import ABSENT, is_absent, is_float, meta_of_type
from ..errors import EditError, ForeignValueError, NotFoundError
from .editing import set_attribute
from .handles import handle, module_of, users_line
from .types import Type

STOP_GRADIENT = "stop_gradient"


class ValueBase:
    """What a `Value` knows of itself."""

    __slots__ = ("_node",)
    _node: ir.SSAValue

    def __new__(cls, ssa: ir.SSAValue | None = None) -> Self:
        return handle(cls, ir.Block(arg_types=[ABSENT]).args[0] if ssa is None else ssa)

    @property
    def ssa(self) -> ir.SSAValue:
        """The xDSL value."""
        node = self._node
        if not (is_absent(node) and isinstance(node, ir.BlockArgument)):
            module_of(node.owner, "a value of ")
        return node

    def type(self) -> Type:
        return Type(self.ssa.type)

    def set_type(self, type: Type) -> None:
        """Declare another type. Those of later values are not inferred again."""
        ssa = self.ssa
        if isinstance(ssa, ir.OpResult) and is_op(ssa.op, pd.data, pd.parameter):
            set_attribute(ssa.op, "shape", type.shape)
            set_attribute(ssa.op, "dtype", type.dtype)
        set_type(ssa, type.attribute)

    @property
    def shape(self) -> list[int]:
        return self.type().shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.type().dtype

    @property
    def has_name(self) -> bool:
        return _name_of(self.ssa) is not None

    @property
    def name(self) -> str:
        """That of the input or the state that it is, or else the one that it is fetched or stored under."""
        if (found := _name_of(self.ssa)) is None:
            raise NotFoundError(f"{users_line()}: {self} has no name: only inputs, state and fetches have one")
        return found

    def _real(self) -> ir.SSAValue:
        if is_absent(ssa := self.ssa):
            raise ShapeError(f"{users_line()}: this is a fake value, which stands for an absent tensor")
        return ssa

    def index(self) -> int:
        """Its position among its op's results, or its block's arguments."""
        return self.ssa.index  # pyright: ignore[reportAttributeAccessIssue]

    def initialized(self) -> bool:
        return not is_absent(self.ssa)

    def is_same(self, other: Self) -> bool:
        return self is other

    def is_dense_tensor_type(self) -> bool:
        return meta_of_type(self.ssa.type) is not None

    def use_empty(self) -> bool:
        return self.ssa.first_use is None

    def has_one_use(self) -> bool:
        return self.ssa.has_one_use()

    def replace_all_uses_with(self, value: Self) -> None:
        ssa = self._real()
        ssa.replace_all_uses_with(ssa_within(value, ssa.owner))

    @property
    def persistable(self) -> bool:
        """Whether it outlives a run: it is state, or is stored as state."""
        ssa = self.ssa
        return is_state(ssa.owner) or any(is_op(use.operation, pd.write_back) for use in ssa.uses)

    @property
    def is_parameter(self) -> bool:
        return is_op(self.ssa.owner, pd.parameter)

    @property
    def trainable(self) -> bool:
        owner: Any = self.ssa.owner
        return self.is_parameter and owner["trainable"]

    @trainable.setter
    def trainable(self, flag: bool) -> None:
        if not self.is_parameter:
            raise EditError(f"{users_line()}: {self} is not a parameter")
        set_attribute(self._node.owner, "trainable", flag)  # pyright: ignore[reportArgumentType]
        self.stop_gradient = not flag

    @property
    def stop_gradient(self) -> bool:
        """As it was set; otherwise, whether it depends on nothing that takes a gradient."""
        return _is_stopped(self.ssa)

    @stop_gradient.setter
    def stop_gradient(self, flag: bool) -> None:
        ssa = self._real()
        if not isinstance(ssa, ir.OpResult):
            raise EditError(f"{users_line()}: stop_gradient cannot be set on a block's argument")
        flags = tuple(bool(flag) if other is ssa else _is_stopped(other) for other in ssa.op.results)
        if not flag and is_op(ssa.op, pd.data, pd.parameter):
            ssa.op.attributes.pop(STOP_GRADIENT, None)
        else:
            ssa.op.attributes[STOP_GRADIENT] = BOOLS.encode(flags)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._node,)

    def __repr__(self) -> str:
        node = self._node
        if is_absent(node):
            return "Value(fake)"
        source = f"define_op_name={node.op.name}, index={node.index}" if isinstance(node, ir.OpResult) else "block_arg"
        return f"Value({source}, dtype={node.type})"


def _name_of(ssa: ir.SSAValue) -> str | None:
    named: list[Any] = [ssa.owner] if is_op(ssa.owner, pd.data, pd.parameter) else []
    named += [use.operation for use in ssa.uses if is_op(use.operation, pd.fetch, pd.write_back)]
    return named[0]["name"] if named else None


def _is_stopped(ssa: ir.SSAValue) -> bool:
    pending, seen = deque([ssa]), {ssa}
    while pending:
        value = pending.popleft()
        tensor = meta_of_type(value.type)
        if not isinstance(value, ir.OpResult):
            return False
        flags = python_value(value.op.attributes.get(STOP_GRADIENT, ()))
        if len(flags) == len(value.op.results):
            if not flags[value.index]:
                return False
        elif is_op(value.op, pd.data, pd.parameter):
            return False
        elif tensor is None or is_float(tensor.dtype):
            sources = [source for source in data_read(value.op) if source not in seen]
            seen.update(sources)
            pending += sources
    return True


def ssa_within(value: ValueBase, node: ir.Operation | ir.Block) -> ir.SSAValue:
    """The xDSL value, which must be of the program that holds `node`."""
    if not isinstance(value, ValueBase):
        raise ShapeError(f"{users_line()}: expected a Value, got {type(value).__name__}")
    ssa = value._real()
    if module_of(ssa.owner) is not module_of(node):
        raise ForeignValueError(f"{users_line()}: {value} belongs to another program")
    return ssa
