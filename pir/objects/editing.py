"""The edits that the objects make to xDSL's ops, with errors that name the user's line."""

from typing import Any

from xdsl import ir
from xdsl.traits import IsTerminator

from ...dialects.define.definition import AT_RUN_TIME, pd
from ...dialects.define.kinds import PLAIN_KINDS, ListKind, checked
from ...dialects.errors import ShapeError
from ...dialects.ir.control_flow import YieldOp
from ...dialects.ir.opaque import OpaqueOp
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ..errors import EditError, ForeignValueError
from . import cursor
from .handles import module_of, users_line
from .index import Lookups


def paddle_name(op: ir.Operation) -> str:
    if isinstance(op, DefinedOp):
        if op.DEFINITION is pd.parameter:
            return "builtin.parameter"
        return f"{op.name}_" if op.call.is_in_place else op.name
    if isinstance(op, OpaqueOp):
        return op.paddle_name
    return "cf.yield" if isinstance(op, YieldOp) else op.name


def _note(name: str, new: Any) -> ir.Attribute:
    if isinstance(new, ir.Attribute):
        return new
    is_list = isinstance(new, list | tuple)
    if (kind := PLAIN_KINDS.get(type(next(iter(new), 0) if is_list else new))) is None:
        raise ShapeError(f"attribute {name} cannot be {new!r:.80}: expected a bool, a number, a string or a list")
    kind = ListKind(kind) if is_list else kind
    return kind.encode(checked(kind, name, new))


def set_attribute(op: ir.Operation, name: str, new: Any) -> None:
    try:
        if isinstance(op, DefinedOp) and name in op.DEFINITION.attribute:
            if op[name] is AT_RUN_TIME:
                raise ShapeError(f"an operand supplies attribute {name}")
            kind = op.DEFINITION.attribute[name].kind
            op.properties = op.properties | {name: kind.encode(checked(kind, name, new))}
            Lookups.of(module_of(op)).forget_index()
        else:
            op.attributes[name] = _note(name, new)
    except ShapeError as error:
        raise ShapeError(f"{users_line()}: {paddle_name(op)}: {error}") from None


def _detach(op: ir.Operation) -> None:
    if op.has_trait(IsTerminator, value_if_unregistered=False):
        raise EditError(f"{users_line()}: {paddle_name(op)} must end its block")
    cursor.step_past(op)
    op.detach()


def move(op: ir.Operation, block: ir.Block, before: ir.Operation | None) -> None:
    if module_of(op) is not module_of(block):
        raise ForeignValueError(f"{users_line()}: {paddle_name(op)} cannot be moved to another program")
    if op.is_ancestor(block):
        raise EditError(f"{users_line()}: {paddle_name(op)} cannot be moved into itself")
    if op is not before:
        _detach(op)
        cursor.place(op, block, before)


def erase(op: ir.Operation) -> None:
    for result in op.results:
        if (use := result.first_use) is not None:
            reader = f"its result {result.index} is read by {describe(use.operation)}"
            raise EditError(f"{users_line()}: {paddle_name(op)} cannot be erased: {reader}")
    _detach(op)
    op.erase()
