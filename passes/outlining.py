"""Make a block of moved ops the body of a new op."""

from collections.abc import Callable
from typing import TypeVar

from xdsl.ir import Attribute, Block, Operation

from ..dialects.ir.control_flow import YieldOp

Holder = TypeVar("Holder", bound=Operation)


def enclose(body: Block, create: Callable[[list[Attribute]], Holder]) -> Holder:
    """The body yields what is read outside it. `create` gets those types, and its op's results take over the reads."""
    leaving = [v for op in body.ops for v in op.results if any(not body.is_ancestor(use.operation) for use in v.uses)]
    holder = create([value.type for value in leaving])
    for value, result in zip(leaving, holder.results):
        value.replace_uses_with_if(result, lambda use: not body.is_ancestor(use.operation))
    body.add_op(YieldOp.create(operands=leaving))
    return holder
