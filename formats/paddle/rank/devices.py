"""On a GPU, Paddle leaves shapes and what follows from them on the host, and would hand those to gloo, not NCCL."""

from xdsl.ir import Block, Operation, SSAValue

from ....dialects.define.definition import pd
from ....dialects.ir.builder import Builder
from ....dialects.ir.operation import DefinedOp, is_op
from ....dialects.ir.program import ops_in
from ....dialects.pd_op.collectives import RING_OPS
from ....dialects.types import meta_of


def _runs_on_host(op: Operation, on_host: set[SSAValue]) -> bool:
    """When in doubt, yes: a needless copy does no harm."""
    place = op.call.attributes.get("place") if isinstance(op, DefinedOp) else None
    if is_op(op, pd.shape, pd.shape64) or place == "cpu":
        return True
    tensors = op.operands[: op.call.operand_count] if isinstance(op, DefinedOp) else op.operands
    return bool(tensors) and on_host.issuperset(tensors)


def keep_collectives_on_device(block: Block) -> None:
    """An op runs on the GPU if one operand is there, so adding a zero from the GPU makes Paddle copy the other.

    What is written back goes there too, since a later program may send it.
    """
    on_host = set[SSAValue]()
    for op in list(ops_in(block)):
        if is_op(op, *RING_OPS, pd.write_back):
            if op.operands and (x := op.operands[0]) in on_host:
                dtype = meta_of(x).dtype
                with Builder(op):
                    join = pd.logical_or if dtype.kind == "b" else pd.add
                    op.operands[0] = join(x, pd.full(shape=(), value=0, dtype=dtype)).value
        elif _runs_on_host(op, on_host):
            on_host.update(op.results)
