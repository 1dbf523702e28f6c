"""Paddle's calls that move the insertion point, which is the cursor in terms of the objects."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from xdsl import ir

from ...dialects.errors import PirkitError
from . import cursor
from .cursor import Cursor
from .graph import Block, Operation, Program
from .handles import users_line


@dataclass(frozen=True)
class InsertionPoint:
    """Before an op, at the end of a block, or at the end of the program, whatever block that has by then."""

    program: Program
    anchor: ir.Operation | ir.Block | None = None

    def resolve(self) -> tuple[ir.Block, ir.Operation | None]:
        """The block, and the op before which new ones go."""
        return Cursor(self.program.module, self.anchor).resolve()

    def block(self) -> Block:
        return Block(self.resolve()[0])


def get_current_insertion_point() -> InsertionPoint:
    """Where this thread's next op goes. `set_insertion_point` goes back to it."""
    module, anchor = cursor.current()
    return InsertionPoint(Program.from_module(module), anchor)


def default_main_program() -> Program:
    """The program that new ops go to."""
    return get_current_insertion_point().program


@contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[Program]:
    """Build at the end of a program. `startup_program` stays empty: initial values go to `main_program.weights`."""
    if not isinstance(main_program, Program):
        raise PirkitError(f"{users_line()}: expected a Program, got {type(main_program).__name__}")
    cursor.push(Cursor(main_program.module))
    try:
        yield main_program
    finally:
        cursor.pop()


def set_insertion_point(point: InsertionPoint | Operation) -> None:
    """Go back to a saved point, or before an op."""
    if isinstance(point, Operation):
        cursor.move_to(cursor.before(point.op, point.get_parent_block().block))
    elif isinstance(point, InsertionPoint):
        cursor.move_to(Cursor(point.program.module, point.anchor))
    else:
        raise PirkitError(f"{users_line()}: expected an insertion point or an Operation, got {type(point).__name__}")


def set_insertion_point_after(op: Operation) -> None:
    """Build just after an op."""
    cursor.move_to(cursor.before(op.op.next_op, op.get_parent_block().block))


def set_insertion_point_to_block_end(block: Block) -> None:
    """Build at the end of a block, before its terminator."""
    cursor.move_to(cursor.end_of(block.block))


def reset_insertion_point_to_start() -> None:
    """Build at the start of the current program."""
    block = default_main_program().global_block().block
    cursor.move_to(cursor.before(block.first_op, block))


def reset_insertion_point_to_end() -> None:
    """Build at the end of the current program."""
    set_insertion_point(InsertionPoint(default_main_program()))
