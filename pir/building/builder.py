"""Add ops at the cursor, through the dialects' `Builder`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from keyword import iskeyword
from typing import Any

from xdsl import ir
from xdsl.dialects.builtin import NoneType

from ...dialects.define.definition import Op, active_builder, map_tensors, pd
from ...dialects.define.dims import flatten
from ...dialects.errors import ShapeError
from ...dialects.interface import is_state
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe
from ...dialects.types import meta_of
from ..errors import EditError, ForeignValueError
from ..objects import cursor, editing
from ..objects.handles import module_of, users_line, users_location
from ..objects.index import READ, ROLES, WRITE, Lookups, key_names
from ..objects.marks import marks
from ..objects.value import ValueBase
from .run_time_shapes import run_time_types


class CursorBuilder(Builder):
    """A `Builder` at the insertion point. It takes `Value`s too, and adds nothing if its `with` block raises."""

    def __init__(self) -> None:
        super().__init__()
        at = cursor.current()
        self.module = at.module
        self.block, self.before = at.resolve()
        self.index = Lookups.of(at.module).index()
        self.attributes = dict(marks())
        self.location = users_location()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if exception[0] is not None:
            self.discard()
        elif isinstance(outer := active_builder.get(), CursorBuilder) and outer.module is self.module:
            outer.ops += self.ops

    def discard(self) -> None:
        """An op stays if an edit has given it a reader from before."""
        for op in reversed(self.ops):
            if op.parent is not None and not any(result.first_use for result in op.results):
                cursor.step_past(op)
                op.parent.erase_op(op)
        self.ops.clear()

    def admit(self, tensor: Any) -> Any:
        """A tensor of this program as an xDSL value, and a fake one as None. Anything else is given back."""
        if isinstance(tensor, ValueBase):
            ssa = tensor._node
        elif type(tensor) is Symbol:
            ssa = tensor.value
        elif isinstance(tensor, ir.SSAValue):
            ssa = tensor
        else:
            return tensor
        if type(ssa.type) is NoneType:
            return None
        owner = ssa.owner
        if owner.parent is not self.block and module_of(owner, "a value of ") is not self.module:
            source = f" ({describe(owner)})" if isinstance(owner, ir.Operation) else ""
            raise ForeignValueError(
                f"{users_line()}: this value{source} belongs to another program than the one being built; "
                "to build in its own, use program_guard"
            )
        return ssa

    def apply(
        self,
        op: Op,
        operands: Sequence[Any],
        attributes: Mapping[str, Any],
        types: Sequence[ir.Attribute] | None = None,
    ) -> list[Any]:
        operands, attributes = map_tensors(self.admit, operands), dict(attributes)
        for spec in op.fed:
            if spec.name in attributes:
                (attributes[spec.name],) = map_tensors(self.admit, [attributes[spec.name]])
        for name in key_names(op):
            if name not in attributes:
                attributes[name] = self.index.new_key()
        try:
            _check_structure(op, operands)
            if types is None and op.fed:
                types = run_time_types(op, operands, attributes)
            return super().apply(op, operands, attributes, types)
        except ShapeError as error:
            cause = str(error).removeprefix(f"{op.name}: ")
            raise ShapeError(f"{users_line()}: {_show_call(op, operands, attributes)}: {cause}") from None

    def insert(self, op: ir.Operation) -> None:
        index, role = self.index, ROLES.get(op.DEFINITION) if isinstance(op, DefinedOp) else None
        if isinstance(op, DefinedOp) and role:
            other = index.find(role, op["name"])
            if other or role is not READ and self.block is not index.block:
                cause = f"is already {role} ({describe(other)})" if other else f"cannot be {role} inside a region"
                op.erase()
                raise EditError(f"{users_line()}: the name {op['name']!r} {cause}")
        if role is READ:
            # As in Paddle, these go first, where every later insertion point can read them.
            last = index.last_read
            following = last.next_op if last is not None and last.parent is index.block else index.block.first_op
            cursor.place(op, index.block, following)
            index.last_read = op
        else:
            cursor.place(op, self.block, self.before)
        self.ops.append(op)
        index.add(op)

    def renew_keys(self, op: ir.Operation) -> None:
        """Give a copy of a random op numbers of its own."""
        if isinstance(op, DefinedOp):
            for name in key_names(op.DEFINITION):
                op.properties[name] = op.DEFINITION.attribute[name].kind.encode(self.index.new_key())

    def store(self, tensor: Any, name: str, is_parameter: bool = False) -> None:
        """Write state back, in place of any earlier write."""
        earlier, read, ssa = self.index.find(WRITE, name), self.index.find(READ, name), self.admit(tensor)
        if read is not None and isinstance(ssa, ir.SSAValue):
            state, new = meta_of(*read.results), meta_of(ssa)
            if not is_state(read):
                raise EditError(f"{users_line()}: {name!r} is an input, not state")
            if not state.admits(new.shape, new.dtype):
                raise ShapeError(f"{users_line()}: {name!r} is {state}, but {ssa.type} is written to it")
        if earlier is not None and isinstance(ssa, ir.SSAValue) and self.block is self.index.block:
            if self.before is earlier:
                self.before = earlier.next_op
            editing.erase(earlier)
        self.apply(pd.write_back, [ssa], {"name": name, "is_parameter": is_parameter})

    def apply_in_place(self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        """As Paddle's op, which updates the state among its operands: it reads the newest value, and stores its own."""
        named = dict(zip((spec.name for spec in op.operands), map_tensors(self.admit, operands)))
        states = {key: map_tensors(state_name, [named.get(key)])[0] for key in op.overwrites.values()}
        for key, name in states.items():
            (named[key],) = map_tensors(self._newest, [named[key]], [name])
        results = self.apply(op, list(named.values()), attributes)
        if self.ops[-1].call.is_in_place:  # pyright: ignore[reportAttributeAccessIssue]
            for spec, entry in zip(op.results, results):
                for name, result in zip(flatten([states.get(op.overwrites.get(spec.name, ""))]), flatten([entry])):
                    if name is not None and result is not None:
                        self.store(result, name)
        return results

    def call(
        self, op: Op, args: Sequence[Any], keywords: Mapping[str, Any], types: Sequence[ir.Attribute] | None = None
    ) -> list[Any]:
        """Add an op as a user calls it: operands and then attributes, each by position or by name."""
        operands, attributes = _bind(op, args, keywords)
        if op is pd.write_back and "name" in attributes:
            self.store(*operands, **attributes)
            return []
        if op.in_place and types is None:
            return self.apply_in_place(op, operands, attributes)
        return self.apply(op, operands, attributes, types)

    def _newest(self, ssa: ir.SSAValue, name: str | None) -> ir.SSAValue:
        write = None if name is None else self.index.find(WRITE, name)
        return ssa if write is None else write.operands[0]


def state_name(ssa: Any) -> str | None:
    """The state that a value is, or is stored as."""
    if not isinstance(ssa, ir.SSAValue):
        return None
    named: list[Any] = [ssa.owner] if is_state(ssa.owner) else [use.operation for use in ssa.uses]
    return next((op["name"] for op in named if is_op(op, pd.parameter, pd.data, pd.write_back)), None)


def _check_structure(op: Op, operands: Sequence[Any]) -> None:
    for spec, entry in zip(op.operands, operands):
        if entry is None:
            if not spec.optional:
                raise ShapeError(f"operand {spec.name} is absent")
        elif spec.is_list != isinstance(entry, list):
            raise ShapeError(f"operand {spec.name} must be {'a list of values' if spec.is_list else 'one value'}")
        elif spec.is_list and (any(item is None or isinstance(item, list) for item in entry)):
            raise ShapeError(f"each item of operand {spec.name} must be a value")


def _show_call(op: Op, operands: Sequence[Any], attributes: Mapping[str, Any]) -> str:
    def show(item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(show, item[:8]))}{', ...' * (len(item) > 8)}]"
        return str(item.type) if isinstance(item, ir.SSAValue) else " ".join(f"{item!r:.40}".split())

    given = {spec.name: entry for spec, entry in zip(op.operands, operands) if entry is not None}
    given |= {name: item for name, item in attributes.items() if name not in key_names(op)}
    return f"{op.name}({', '.join(f'{name}={show(item)}' for name, item in given.items())})"


def _bind(op: Op, args: Sequence[Any], given: Mapping[str, Any]) -> tuple[Any, Any]:
    count, keywords = len(op.operands), dict(given)
    for name in [name for name in keywords if name.endswith("_") and iskeyword(name[:-1])]:
        keywords[name[:-1]] = keywords.pop(name)
    try:
        for spec, given in zip(op.attributes, args[count:]):
            if spec.name in keywords:
                raise ShapeError(f"{op.name} got attribute {spec.name} twice")
            keywords[spec.name] = given
        if len(args) > count + len(op.attributes):
            raise ShapeError(f"{op.name} takes at most {count + len(op.attributes)} arguments, got {len(args)}")
        return op.bind(args[:count], keywords)
    except ShapeError as error:
        raise ShapeError(f"{users_line()}: {error}") from None
