"""Where new ops go, in xDSL's terms. Each thread has its own cursor, and its own default program."""

from contextvars import ContextVar
from typing import NamedTuple

from xdsl import ir
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.traits import IsTerminator

from ...dialects.ir.program import new_program
from ...dialects.ir.xdsl_internals import insert_before
from .handles import block_of, module_of
from .index import Lookups


class Cursor(NamedTuple):
    """Before an op, at the end of a block, or at the end of the module's function, whatever block that has by then."""

    module: ModuleOp
    anchor: ir.Operation | ir.Block | None = None

    def resolve(self) -> tuple[ir.Block, ir.Operation | None]:
        """The block, and the op before which new ones go."""
        if self.anchor is None:
            return Lookups.of(self.module).body(), None
        module_of(self.anchor, "the insertion point at ")
        if isinstance(self.anchor, ir.Block):
            return self.anchor, None
        return block_of(self.anchor), self.anchor


_cursors: ContextVar[tuple[Cursor, ...]] = ContextVar("cursors", default=())
"""The current one is the last; the others are restored as guards end."""


def current() -> Cursor:
    if not _cursors.get():
        _cursors.set((Cursor(new_program(ir.Block())),))
    return _cursors.get()[-1]


def move_to(cursor: Cursor) -> None:
    _cursors.set((*_cursors.get()[:-1], cursor))


def push(cursor: Cursor) -> None:
    current()  # the default program is the one to come back to
    _cursors.set((*_cursors.get(), cursor))


def pop() -> None:
    _cursors.set(_cursors.get()[:-1])


def end_of(block: ir.Block) -> Cursor:
    module = module_of(block)
    return Cursor(module, None if block is Lookups.of(module).body() else block)


def before(op: ir.Operation | None, block: ir.Block) -> Cursor:
    if op is None or isinstance(op, func.ReturnOp):
        return end_of(block)
    return Cursor(module_of(block), op)


def step_past(op: ir.Operation) -> None:
    """Keep this thread's cursors in their place when an op leaves it."""
    cursors = _cursors.get()
    if op.parent is not None and any(cursor.anchor is op for cursor in cursors):
        moved = before(op.next_op, op.parent)
        _cursors.set(tuple(moved if cursor.anchor is op else cursor for cursor in cursors))


def place(op: ir.Operation, block: ir.Block, before: ir.Operation | None) -> None:
    """A block's end is before its terminator."""
    last = block.last_op
    if before is None and last is not None and (isinstance(last, func.ReturnOp) or last.has_trait(IsTerminator)):
        before = last
    if before is None:
        block.add_op(op)
    else:
        insert_before(block, op, before)
