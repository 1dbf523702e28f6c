"""A program is a module with one function. Its inputs, state and results are named ops in that function."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from xdsl.dialects import builtin, func
from xdsl.ir import Block, Operation, Region, SSAValue

from ..define.definition import Op
from ..errors import PirkitError
from .operation import DefinedOp
from .places import place
from .xdsl_internals import append, replace_operands

_OpT = TypeVar("_OpT", bound=Operation)


def new_program(block: Block) -> builtin.ModuleOp:
    block.add_op(func.ReturnOp())
    return builtin.ModuleOp([func.FuncOp("main", ((), ()), Region(block))])


def functions(module: builtin.ModuleOp) -> list[func.FuncOp]:
    found: list[func.FuncOp] = []
    for op in module.ops:
        if isinstance(op, builtin.ModuleOp):
            found += functions(op)
        elif isinstance(op, func.FuncOp) and op.body.blocks:
            found.append(op)
    return found


def main_function(module: builtin.ModuleOp) -> func.FuncOp:
    found = functions(module)
    if len(found) != 1:
        found = [function for function in found if function.sym_name.data == "main"]
    if len(found) != 1 or len(found[0].body.blocks) != 1:
        raise PirkitError(f"{place(module)}: a program is one func.func of one block, or has one named @main")
    return found[0]


def ops_of_block(block: Block) -> Iterator[Operation]:
    """As `block.ops`, in a third of the time."""
    op = block.first_op
    while op is not None:
        following = op.next_op
        yield op
        op = following


def ops_in(block: Block) -> Iterator[Operation]:
    """Every op, each before those in its regions. The current op may be removed."""
    op = block.first_op
    while op is not None:
        following = op.next_op
        yield op
        if op.regions:
            for region in op.regions:
                for inner in region.blocks:
                    yield from ops_in(inner)
        op = following


def copy_of(op: _OpT, copies: dict[SSAValue, SSAValue] | None = None) -> _OpT:
    """As `op.clone(copies)`, in half the time for a whole program."""
    copies = {} if copies is None else copies
    copy = _copy_in_order(op, copies)
    for region in copy.regions:
        for block in region.blocks:
            for inner in ops_in(block):
                replace_operands(inner, copies)  # one that is read before it is defined
    return copy


def _copy_in_order(op: _OpT, copies: dict[SSAValue, SSAValue]) -> _OpT:
    if any(len(region.blocks) != 1 or region.block.args for region in op.regions):
        return op.clone(copies)
    copy = op.clone_without_regions(copies)
    for region, new_region in zip(op.regions, copy.regions):
        block = Block()
        for inner in ops_of_block(region.block):
            append(block, _copy_in_order(inner, copies) if inner.regions else inner.clone_without_regions(copies))
        new_region.add_block(block)
    return copy


def of_kind(ops: Iterable[Any], *definitions: Op) -> list[DefinedOp]:
    """The ops that have one of these definitions."""
    classes = {definition.cls for definition in definitions}
    return [op for op in ops if type(op) in classes]


def filter_kinds(is_wanted: Callable[[Operation], bool], ops: Iterable[Operation]) -> list[Any]:
    """As `filter`, for a test that sees only the definition of an op that has one. It asks once for each definition."""
    ops = list(ops)
    one_of_each = dict(zip(map(type, ops), ops))
    others = {cls for cls in one_of_each if not issubclass(cls, DefinedOp)}
    classes = others | {cls for cls, op in one_of_each.items() if is_wanted(op)}
    return [op for op in ops if type(op) in classes and (type(op) not in others or is_wanted(op))]


def ops_of_kind(block: Block, *definitions: Op) -> list[DefinedOp]:
    """Among the block's own."""
    return of_kind(ops_of_block(block), *definitions)
