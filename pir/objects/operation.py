"""Ops, and the uses of values by them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from xdsl import ir
from xdsl.traits import IsTerminator

from ...dialects.define.definition import AT_RUN_TIME, pd
from ...dialects.define.kinds import INT32, PLAIN_KINDS, ListKind, checked, python_value
from ...dialects.errors import ShapeError, suggest
from ...dialects.ir.control_flow import YieldOp
from ...dialects.ir.opaque import OpaqueOp
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ..errors import EditError, ForeignValueError, NotFoundError
from . import cloning, insertion, program, value
from .handles import handle, module_of, users_line

if TYPE_CHECKING:
    from .value import Value

_T = TypeVar("_T")


class Operation:
    """`Operation(op)` is the object for an xDSL op."""

    __slots__ = ("_node",)
    _node: ir.Operation

    def __new__(cls, op: ir.Operation) -> Operation:
        return handle(cls, op)

    @property
    def op(self) -> ir.Operation:
        """The xDSL op."""
        module_of(self._node)
        return self._node

    def name(self) -> str:
        """As in Paddle: `pd_op.matmul`, `pd_op.adamw_`, `builtin.parameter`."""
        op = self.op
        if isinstance(op, DefinedOp):
            return "builtin.parameter" if op.DEFINITION is pd.parameter else op.name + "_" * op.call.is_in_place
        return op.paddle_name if isinstance(op, OpaqueOp) else "cf.yield" if isinstance(op, YieldOp) else op.name

    def id(self) -> int:
        return id(self.op)

    def get_parent_block(self) -> program.Block:
        return program.Block(self.op.parent)  # pyright: ignore[reportArgumentType]

    def num_regions(self) -> int:
        return len(self.op.regions)

    def blocks(self) -> list[program.Block]:
        return [program.Block(block) for region in self.op.regions for block in region.blocks]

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

    def _operand_at(self, position: int) -> OpOperand:
        return OpOperand(self, [at for _, at in self._slots()].index(position))

    def num_operands(self) -> int:
        return len(self._slots())

    def operands(self) -> list[OpOperand]:
        return [OpOperand(self, index) for index in range(self.num_operands())]

    def operand(self, index: int) -> OpOperand:
        return self._item("operand", self.operands(), index)

    def operands_source(self) -> list[Value]:
        return [value.Value(None if at is None else self._node.operands[at]) for _, at in self._slots()]

    def operand_source(self, index: int) -> Value:
        return self._item("operand", self.operands_source(), index)

    def get_input_names(self) -> list[str]:
        """A name for each operand; the tensors of a list share one."""
        return [name for name, _ in self._slots()]

    def num_results(self) -> int:
        return len(self.op.results)

    def results(self) -> list[Value]:
        return [value.Value(result) for result in self.op.results]

    def result(self, index: int) -> Value:
        return value.Value(self._item("result", self.op.results, index))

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
        op = self.op
        try:
            if isinstance(op, DefinedOp) and name in op.DEFINITION.attribute:
                if op[name] is AT_RUN_TIME:
                    raise ShapeError(f"an operand supplies attribute {name}")
                kind = op.DEFINITION.attribute[name].kind
                op.properties = op.properties | {name: kind.encode(checked(kind, name, new))}
                self.get_parent_block().program._forget_index()
            else:
                op.attributes[name] = _note(name, new)
        except ShapeError as error:
            raise ShapeError(f"{users_line()}: {self.name()}: {error}") from None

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

    def replace_all_uses_with(self, values: Sequence[Value]) -> None:
        op = self.op
        if len(values) != len(op.results):
            raise EditError(f"{users_line()}: {self.name()} has {len(op.results)} results, not {len(values)}")
        pairs = [(old, value.ssa_within(new, op)) for old, new in zip(op.results, values) if old.first_use]
        for use, new in [(use, new) for old, new in pairs for use in old.uses]:
            use.operation.operands[use.index] = new

    def _detach(self) -> None:
        op = self.op
        if op.has_trait(IsTerminator, value_if_unregistered=False):
            raise EditError(f"{users_line()}: {self.name()} must end its block")
        insertion.step_past(op)
        op.detach()

    def move_before(self, other: Operation) -> None:
        self._move(other.get_parent_block().block, other.op)

    def _move(self, block: ir.Block, before: ir.Operation | None) -> None:
        op = self.op
        if module_of(op) is not module_of(block):
            raise ForeignValueError(f"{users_line()}: {self.name()} cannot be moved to another program")
        if op.is_ancestor(block):
            raise EditError(f"{users_line()}: {self.name()} cannot be moved into itself")
        if op is not before:
            self._detach()
            insertion.place(op, block, before)

    def erase(self) -> None:
        """Remove an op whose results nothing reads. Its objects raise from then on."""
        op = self.op
        for result in op.results:
            if (use := result.first_use) is not None:
                reader = f"its result {result.index} is read by {describe(use.operation)}"
                raise EditError(f"{users_line()}: {self.name()} cannot be erased: {reader}")
        self._detach()
        op.erase()

    def clone(self, mapping: cloning.IrMapping | None = None, options: cloning.CloneOptions | None = None) -> Operation:
        """A copy at the insertion point. It reads what `mapping` gives for its operands, and adds its results there."""
        return Operation(cloning.clone_op(self.op, mapping or cloning.IrMapping(), options or cloning.CloneOptions()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Operation, (self._node,)

    def __str__(self) -> str:
        return str(self.op)

    def __repr__(self) -> str:
        return f"Operation({describe(self._node)})"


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
        op.operands[position] = value.ssa_within(source, op)


def _note(name: str, new: Any) -> ir.Attribute:
    if isinstance(new, ir.Attribute):
        return new
    is_list = isinstance(new, list | tuple)
    if (kind := PLAIN_KINDS.get(type(next(iter(new), 0) if is_list else new))) is None:
        raise ShapeError(f"attribute {name} cannot be {new!r:.80}: expected a bool, a number, a string or a list")
    kind = ListKind(kind) if is_list else kind
    return kind.encode(checked(kind, name, new))
