"""A program is a module with one function. Its inputs, state and results are named ops in that function."""

from collections.abc import Iterator

from xdsl.dialects import builtin, func
from xdsl.ir import Block, Operation, Region

from ..define.definition import Op
from ..errors import PirkitError
from .operation import DefinedOp
from .places import place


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


def ops_of_kind(block: Block, *definitions: Op) -> list[DefinedOp]:
    """The block's own ops that have one of these definitions."""
    names = {definition.name for definition in definitions}
    return [op for op in ops_of_block(block) if op.name in names and isinstance(op, DefinedOp)]
