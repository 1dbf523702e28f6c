"""Small edits and walks over a function's own block."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Block, Operation, Region, SSAValue

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp
from ...dialects.ps.job import PsJob


def own_ops(function: func.FuncOp) -> list[Operation]:
    return list(function.body.block.ops)[:-1]


def at_start(function: func.FuncOp) -> Builder:
    return _bare(function.body.block.first_op)


def at_end(function: func.FuncOp) -> Builder:
    return _bare(function.body.block.last_op)


def _bare(op: Operation | None) -> Builder:
    builder = Builder(op)
    builder.attributes = {}
    return builder


def add_function(job: PsJob, name: str) -> func.FuncOp:
    function = func.FuncOp(name, ((), ()), Region(Block([func.ReturnOp()])))
    job.module.body.block.add_op(function)
    return function


def append(function: func.FuncOp, op: Operation) -> None:
    at_end(function).insert(op)


def erase(ops: Iterable[Operation]) -> None:
    """The ops are in the block's order, and nothing else reads them."""
    for op in reversed(list(ops)):
        op.detach()
        op.erase()


def replace(op: Operation, values: Sequence[SSAValue]) -> None:
    for old, new in zip(op.results, values):
        old.replace_all_uses_with(new)
    erase([op])


def rebuild(op: DefinedOp, **changed: Any) -> DefinedOp:
    """In place of an op without operands, the same with other attributes."""
    with Builder(op) as builder:
        builder.attributes = dict(op.attributes)
        types = None if op.call.relation else op.result_types
        builder.apply(op.DEFINITION, [], {**op.call.attributes, **changed}, types)
    (made,) = builder.ops
    assert isinstance(made, DefinedOp)
    replace(op, made.results)
    return made


def is_input(op: object) -> bool:
    return isinstance(op, DefinedOp) and op.DEFINITION is pd.data and not op["persistable"]


def name_of(op: Any) -> str:
    return op["name"]


def reorder(function: func.FuncOp, ops: Iterable[Operation]) -> None:
    for op in ops:
        op.detach()
        append(function, op)


def copy_into(function: func.FuncOp, op: Operation, values: dict[SSAValue, SSAValue]) -> Operation:
    """`values` maps what the op reads, and gains what it makes."""
    copy = op.clone(values)
    for old, new in zip(op.walk(), copy.walk()):
        new.location = old.location
    append(function, copy)
    return copy


def unique(name: str, taken: Mapping[str, Any] | set[str]) -> str:
    return next(each for n in range(len(taken) + 1) if (each := f"{name}.{n}" if n else name) not in taken)
