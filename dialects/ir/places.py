"""Where an op comes from, as errors name it."""

from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Operation

from ..define.kinds import python_value
from .builder import LAYER_PATH
from .opaque import OpaqueOp


def place(op: Operation) -> str:
    """The file, and the line or the op's number in it."""
    at: Any = op
    while at is not None and not isinstance(at.location, builtin.FileLineColLoc):
        at = at.parent_op()
    if at is None:
        return "<program>"
    file = python_value(at.location.filename)
    line = at.location.line.data
    column = at.location.column.data
    if not line:
        return file
    return f"{file}:{line}:{column}" if column else f"{file}: op {line}"


def describe(op: Operation) -> str:
    """An op as errors name it: its place, its name and its layer."""
    name = op.paddle_name if isinstance(op, OpaqueOp) and "op_name" in op.properties else op.name
    layer = op.attributes.get(LAYER_PATH)
    return f"{place(op)}: {name}" + (f" in {python_value(layer)}" if layer is not None else "")
