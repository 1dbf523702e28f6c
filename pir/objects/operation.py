"""Ops: their names, attributes and edits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, TypeVar

from xdsl import ir

from ...dialects.define.definition import AT_RUN_TIME, pd
from ...dialects.define.kinds import INT32, checked, python_value
from ...dialects.errors import suggest
from ...dialects.ir.opaque import OpaqueOp
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ..errors import EditError, NotFoundError
from . import editing
from .cloning import CloneOptions, IrMapping, clone_op
from .handles import block_of, handle, module_of, users_line
from .value import ValueBase, ssa_within

_T = TypeVar("_T")


class OperationBase:
    """What an `Operation` knows of itself."""

    __slots__ = ("_node",)
    _node: ir.Operation

    def __new__(cls, op: ir.Operation) -> Self:
        return handle(cls, op)

    @property
    def op(self) -> ir.Operation:
        """The xDSL op."""
        module_of(self._node)
        return self._node

    def name(self) -> str:
        """As in Paddle: `pd_op.matmul`, `pd_op.adamw_`, `builtin.parameter`."""
        return editing.paddle_name(self.op)

    def id(self) -> int:
        return id(self.op)

    def num_regions(self) -> int:
        return len(self.op.regions)

    def _item(self, what: str, items: Sequence[_T], index: int) -> _T:
        if not 0 <= index < len(items):
            raise NotFoundError(f"{users_line()}: {self.name()} has no {what} {index}: it has {len(items)}")
        return items[index]

    def _slots(self) -> list[tuple[str, int | None]]:
        """For each operand, its name and its position in the xDSL op. An absent one keeps its place, as in Paddle."""
        op = self.op
        if not isinstance(op, DefinedOp):
            return [(f"operand_{index}", index) for index in range(len(op.operands))]
        positions = range(len(op.operands))
        entries = op.call.named(positions) | op.call.fed(positions)
        return [(name, i) for name, entry in entries.items() for i in (entry if isinstance(entry, list) else [entry])]

    def num_operands(self) -> int:
        return len(self._slots())

    def get_input_names(self) -> list[str]:
        """A name for each operand; the tensors of a list share one."""
        return [name for name, _ in self._slots()]

    def num_results(self) -> int:
        return len(self.op.results)

    def get_output_names(self) -> list[str]:
        op = self.op
        if not isinstance(op, DefinedOp):
            return [f"result_{index}" for index in range(len(op.results))]
        return [spec.name for spec, size in zip(op.DEFINITION.results, op.result_sizes) for _ in range(size)]

    def attrs(self) -> dict[str, Any]:
        """A copy, in Python values. It includes the constants that Paddle keeps as operands, such as a `shape`."""
        op = self.op
        found = {name: python_value(attribute) for name, attribute in op.attributes.items()}
        if isinstance(op, DefinedOp):
            found |= op.call.attributes
            if op.DEFINITION is pd.parameter:
                found["parameter_name"] = found["name"]
        elif not isinstance(op, OpaqueOp):
            found |= {name: python_value(attribute) for name, attribute in op.properties.items()}
        return {name: list(x) if type(x) is tuple else x for name, x in found.items() if x is not AT_RUN_TIME}

    def get_attr_names(self) -> list[str]:
        op = self.op
        return list(op.DEFINITION.attribute if isinstance(op, DefinedOp) else op.attributes)

    def has_attr(self, name: str) -> bool:
        return name in self.attrs()

    def attr(self, name: str) -> Any:
        if name not in (found := self.attrs()):
            raise NotFoundError(f"{users_line()}: {self.name()} has no attribute {name}{suggest(name, found)}")
        return found[name]

    def set_attr(self, name: str, new: Any) -> None:
        """Set one of the op's own attributes, or add a note. The types of its results are not inferred again."""
        editing.set_attribute(self.op, name, new)

    int_attr = str_attr = attr
    set_bool_attr = set_int_attr = set_str_attr = set_int_array_attr = set_str_array_attr = set_attr

    def erase_attr(self, name: str) -> None:
        if self.op.attributes.pop(name, None) is None and self.has_attr(name):
            raise EditError(f"{users_line()}: {self.name()} needs its attribute {name}")

    @property
    def op_role(self) -> int:
        return python_value(self.op.attributes.get("op_role", -1))

    @op_role.setter
    def op_role(self, role: int) -> None:
        self.set_attr("op_role", checked(INT32, "op_role", role))

    @property
    def chunk_id(self) -> int:
        return python_value(self.op.attributes.get("chunk_id", -1))

    @chunk_id.setter
    def chunk_id(self, chunk: int) -> None:
        self.set_attr("chunk_id", checked(INT32, "chunk_id", chunk))

    def replace_all_uses_with(self, values: Sequence[ValueBase]) -> None:
        op = self.op
        if len(values) != len(op.results):
            raise EditError(f"{users_line()}: {self.name()} has {len(op.results)} results, not {len(values)}")
        pairs = [(old, ssa_within(new, op)) for old, new in zip(op.results, values) if old.first_use]
        for use, new in [(use, new) for old, new in pairs for use in old.uses]:
            use.operation.operands[use.index] = new

    def move_before(self, other: Self) -> None:
        editing.move(self.op, block_of(other.op), other.op)

    def erase(self) -> None:
        """Remove an op whose results nothing reads. Its objects raise from then on."""
        editing.erase(self.op)

    def clone(self, mapping: IrMapping | None = None, options: CloneOptions | None = None) -> Self:
        """A copy at the insertion point. It reads what `mapping` gives for its operands, and adds its results there."""
        return type(self)(clone_op(self.op, mapping or IrMapping(), options or CloneOptions()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._node,)

    def __str__(self) -> str:
        return str(self.op)

    def __repr__(self) -> str:
        return f"Operation({describe(self._node)})"
