"""Which ranks of a lowered program are sure to hold the same value."""

from xdsl.ir import Block, Operation, SSAValue

from ..dialects.define.definition import dist
from ..dialects.dist.attributes import ShardedAttr
from ..dialects.dist.program import SHARDED
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.ir.program import ops_in
from .dataflow import values_needed

_NONE = frozenset[str]()


def _axes_of_results(op: Operation, of_operands: frozenset[str]) -> frozenset[str]:
    sharded = op.attributes.get(SHARDED)
    if isinstance(sharded, ShardedAttr):
        return of_operands.union(sharded.data.placement.axes)
    if not isinstance(op, DefinedOp) or "over" not in op.call.attributes:
        return of_operands
    if is_op(op, dist.all_reduce, dist.all_reduce_start, dist.all_gather, dist.broadcast):
        return of_operands.difference(op["over"].names)
    return of_operands.union(op["over"].names)


def varying_axes(block: Block) -> dict[SSAValue, frozenset[str]]:
    """For each value, the mesh axes along which ranks may hold different ones. A value with none is left out."""
    found: dict[SSAValue, frozenset[str]] = {}
    has_changed = True
    while has_changed:  # a loop feeds its results back to its arguments
        has_changed = False
        for op in ops_in(block):
            read = list(op.operands if op.regions else values_needed(op))
            made = list[SSAValue](op.results)
            for inner in (inner for region in op.regions for inner in region.blocks):
                if inner.last_op is not None:
                    read += inner.last_op.operands
                    made += inner.args
            axes = _axes_of_results(op, _NONE.union(*(found.get(value, _NONE) for value in read)))
            for value in made:
                before = found.get(value, _NONE)
                if not axes <= before:
                    found[value] = before | axes
                    has_changed = True
    return found
