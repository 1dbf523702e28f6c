"""The attributes that every new op gets. Each thread has its own."""

from contextvars import ContextVar
from typing import Any

from xdsl import ir

from ...dialects.define.kinds import INT32, TEXT, Kind, checked, python_value

_marks: ContextVar[dict[str, ir.Attribute] | None] = ContextVar("marks", default=None)


def marks() -> dict[str, ir.Attribute]:
    return _marks.get() or {}


def _set_mark(name: str, kind: Kind, given: Any, unset: Any) -> None:
    given = checked(kind, name, given)
    others = {key: mark for key, mark in marks().items() if key != name}
    _marks.set(others if given == unset else others | {name: kind.encode(given)})


def get_op_role() -> int:
    """The role that new ops are marked with, or -1."""
    return python_value(marks().get("op_role", -1))


def set_op_role(role: int) -> None:
    """Mark the ops built from now on: 0 forward, 1 backward, 2 optimize, or -1 for no mark."""
    _set_mark("op_role", INT32, role, -1)


def get_chunk_id() -> int:
    """The chunk that new ops are marked with, or -1."""
    return python_value(marks().get("chunk_id", -1))


def set_chunk_id(chunk_id: int) -> None:
    """Mark the ops built from now on with their pipeline chunk; -1 for no mark."""
    _set_mark("chunk_id", INT32, chunk_id, -1)


def get_comp_op_name() -> str:
    """The composite op that new ops are marked with, or "" if none is."""
    return python_value(marks().get("comp_op_name", ""))


def set_comp_op_name(name: str) -> None:
    """Mark the ops built from now on with the composite op that they come from; "" for no mark."""
    _set_mark("comp_op_name", TEXT, name, "")
