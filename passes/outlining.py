"""Make a block of moved ops the body of a new op."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from xdsl.ir import Attribute, Block, Operation, SSAValue

from ..dialects.ir.control_flow import YieldOp
from ..dialects.ir.program import ops_in, ops_of_block
from ..dialects.ir.xdsl_internals import set_operands, uses_of

Holder = TypeVar("Holder", bound=Operation)


def enclose(body: Block, create: Callable[[list[Attribute]], Holder]) -> Holder:
    """The body yields what is read outside it. `create` gets those types, and its op's results take over the reads."""
    inside = set(ops_in(body))
    leaving: list[SSAValue] = []
    # By index, since an op with thousands of operands may read from as many holders.
    outside_reads = defaultdict[Operation, list[tuple[int, int]]](list)
    for op in ops_of_block(body):
        for value in op.results:
            leaves = False
            for reader, index in uses_of(value):
                if reader not in inside:
                    outside_reads[reader].append((index, len(leaving)))
                    leaves = True
            if leaves:
                leaving.append(value)
    holder = create([value.type for value in leaving])
    results = list(holder.results)
    for reader, reads in outside_reads.items():
        set_operands(reader, {index: results[number] for index, number in sorted(reads)})
    body.add_op(YieldOp.create(operands=leaving))
    return holder
