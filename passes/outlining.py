"""Make a block of moved ops the body of a new op."""

from collections.abc import Callable
from typing import TypeVar

from xdsl.ir import Attribute, Block, Operation, SSAValue

from ..dialects.ir.control_flow import YieldOp
from ..dialects.ir.program import ops_in, ops_of_block
from ..dialects.ir.xdsl_internals import replace_operands, uses_of

Holder = TypeVar("Holder", bound=Operation)


def enclose(body: Block, create: Callable[[list[Attribute]], Holder]) -> Holder:
    """The body yields what is read outside it. `create` gets those types, and its op's results take over the reads."""
    inside = set(ops_in(body))
    leaving: list[SSAValue] = []
    outside_readers: dict[Operation, None] = {}
    for op in ops_of_block(body):
        for value in op.results:
            if readers := [reader for reader, _ in uses_of(value) if reader not in inside]:
                leaving.append(value)
                outside_readers.update(dict.fromkeys(readers))
    holder = create([value.type for value in leaving])
    results = dict(zip(leaving, holder.results))
    for reader in outside_readers:
        replace_operands(reader, results)
    body.add_op(YieldOp.create(operands=leaving))
    return holder
