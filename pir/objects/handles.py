"""What ties the objects to the xDSL IR. Each node has one object, so that `is` and dictionaries work on them."""

import sys
from functools import lru_cache
from typing import Any, TypeVar

from xdsl import ir
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp

from ...dialects.ir.places import describe
from ...dialects.ir.xdsl_internals import location
from ..errors import ErasedError

_T = TypeVar("_T")
_OURS = (__name__.partition(".")[0] + ".", "contextlib")


def handle(cls: type[_T], node: Any) -> _T:
    """The object for a node. It keeps the node as `_node`, and nothing that a pass could outdate."""
    found: Any = getattr(node, "_pir_handle", None)
    if found is None:
        found = node._pir_handle = object.__new__(cls)
        found._node = node
    return found


def rebind(target: Any, node: Any) -> None:
    """Make an object stand for another node, as the argument of an in-place call must."""
    vars(target._node).pop("_pir_handle", None)
    target._node = node
    node._pir_handle = target


def module_of(node: ir.Operation | ir.Block, what: str = "") -> ModuleOp:
    """The module that holds a node. `what` says what of an op was asked for, if it is in none."""
    top: Any = node
    while top.parent is not None:
        top = top.parent
    if not isinstance(top, ModuleOp):
        subject = f"{what}an op ({describe(node)})" if isinstance(node, ir.Operation) else f"{what}a block"
        raise ErasedError(f"{users_line()}: this is {subject} that was erased, or that a pass has replaced")
    return top


def block_of(op: ir.Operation) -> ir.Block:
    if op.parent is None:
        raise ErasedError(f"{users_line()}: this op ({describe(op)}) is in no block")
    return op.parent


def _users_frame() -> tuple[str, int]:
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def users_line() -> str:
    """The innermost call from outside pirkit, as `file:line`."""
    return "{}:{}".format(*_users_frame())


@lru_cache(maxsize=4096)
def _location(file: str, line: int) -> FileLineColLoc:
    return location(file.encode(errors="replace").decode(), line, 1)


def users_location() -> FileLineColLoc:
    return _location(*_users_frame())
