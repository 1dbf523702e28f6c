"""Where new ops go, and the marks that they get. Each thread has its own, and its own default program."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from xdsl import ir
from xdsl.dialects import func
from xdsl.traits import IsTerminator

from ...dialects.define.kinds import INT32, TEXT, Kind, checked, python_value
from ...dialects.errors import PirkitError
from . import operation, program
from .handles import module_of, users_line

if TYPE_CHECKING:
    from .operation import Operation
    from .program import Block, Program


@dataclass(frozen=True)
class InsertionPoint:
    """Before an op, at the end of a block, or at the end of the program, whatever block that has by then."""

    program: Program
    anchor: ir.Operation | ir.Block | None = None

    def resolve(self) -> tuple[ir.Block, ir.Operation | None]:
        """The block, and the op before which new ones go."""
        anchor = self.anchor
        if anchor is None:
            return self.program._body(), None
        module_of(anchor, "the insertion point at ")
        return (anchor, None) if isinstance(anchor, ir.Block) else (anchor.parent, anchor)  # pyright: ignore[reportReturnType]

    def block(self) -> Block:
        return program.Block(self.resolve()[0])


_points: ContextVar[tuple[InsertionPoint, ...]] = ContextVar("insertion_points", default=())
"""The current point is the last; the others are restored as guards end."""
_marks: ContextVar[dict[str, ir.Attribute] | None] = ContextVar("marks", default=None)


def get_current_insertion_point() -> InsertionPoint:
    """Where this thread's next op goes. `set_insertion_point` goes back to it."""
    if not (points := _points.get()):
        _points.set(points := (InsertionPoint(program.Program()),))
    return points[-1]


def default_main_program() -> Program:
    """The program that new ops go to."""
    return get_current_insertion_point().program


def push(point: InsertionPoint) -> None:
    get_current_insertion_point()
    _points.set((*_points.get(), point))


def pop() -> None:
    _points.set(_points.get()[:-1])


@contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[Program]:
    """Build at the end of a program. `startup_program` stays empty: initial values go to `main_program.weights`."""
    if not isinstance(main_program, program.Program):
        raise PirkitError(f"{users_line()}: expected a Program, got {type(main_program).__name__}")
    push(InsertionPoint(main_program))
    try:
        yield main_program
    finally:
        pop()


def end_of(block: ir.Block) -> InsertionPoint:
    owner = program.Block(block).program
    return InsertionPoint(owner, None if block is owner._body() else block)


def _before(op: ir.Operation | None, block: ir.Block) -> InsertionPoint:
    if op is None or isinstance(op, func.ReturnOp):
        return end_of(block)
    return InsertionPoint(program.Block(block).program, op)


def place(op: ir.Operation, block: ir.Block, before: ir.Operation | None) -> None:
    """A block's end is before its terminator."""
    last = block.last_op
    if before is None and last is not None and (isinstance(last, func.ReturnOp) or last.has_trait(IsTerminator)):
        before = last
    if before is None:
        block.add_op(op)
    else:
        block.insert_op_before(op, before)


def step_past(op: ir.Operation) -> None:
    """Keep this thread's insertion points in their place when an op leaves it."""
    if op.parent is not None and any(point.anchor is op for point in _points.get()):
        _points.set(tuple(_before(op.next_op, op.parent) if p.anchor is op else p for p in _points.get()))


def set_insertion_point(point: InsertionPoint | Operation) -> None:
    """Go back to a saved point, or before an op."""
    if isinstance(point, operation.Operation):
        point = _before(point.op, point.get_parent_block().block)
    if not isinstance(point, InsertionPoint):
        raise PirkitError(f"{users_line()}: expected an insertion point or an Operation, got {type(point).__name__}")
    _points.set((*_points.get()[:-1], point))


def set_insertion_point_after(op: Operation) -> None:
    """Build just after an op."""
    set_insertion_point(_before(op.op.next_op, op.get_parent_block().block))


def set_insertion_point_to_block_end(block: Block) -> None:
    """Build at the end of a block, before its terminator."""
    set_insertion_point(end_of(block.block))


def reset_insertion_point_to_start() -> None:
    """Build at the start of the current program."""
    block = default_main_program().global_block().block
    set_insertion_point(_before(block.first_op, block))


def reset_insertion_point_to_end() -> None:
    """Build at the end of the current program."""
    set_insertion_point(InsertionPoint(default_main_program()))


def marks() -> dict[str, ir.Attribute]:
    """The attributes that every new op gets."""
    return _marks.get() or {}


def _set_mark(name: str, kind: Kind, given: Any, unset: Any) -> None:
    others, given = {key: mark for key, mark in marks().items() if key != name}, checked(kind, name, given)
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
