"""Which ranks of a lowered program are sure to hold the same value."""

from collections.abc import Iterable

from xdsl.ir import Block, Operation, SSAValue

from ..dialects.define.definition import dist
from ..dialects.dist.attributes import ShardedAttr
from ..dialects.dist.program import SHARDED
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.ir.program import ops_of_block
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
    _follow(block, found)
    return found


def _follow(block: Block, found: dict[SSAValue, frozenset[str]]) -> None:
    for op in ops_of_block(block):
        if not op.regions:
            _spread(op, values_needed(op), op.results, found)
            continue
        inners = [inner for region in op.regions for inner in region.blocks]
        read = [*op.operands, *(value for inner in inners if inner.last_op for value in inner.last_op.operands)]
        arguments = [argument for inner in inners for argument in inner.args]
        _spread(op, read, arguments, found)
        has_changed = True
        while has_changed:  # a loop feeds its results back to its arguments
            for inner in inners:
                _follow(inner, found)
            has_changed = _spread(op, read, arguments, found)
        _spread(op, read, op.results, found)


def _spread(
    op: Operation, read: Iterable[SSAValue], made: Iterable[SSAValue], found: dict[SSAValue, frozenset[str]]
) -> bool:
    """Whether any of `made` got a further axis."""
    axes, has_changed = _axes_of_results(op, _NONE.union(*[found.get(value, _NONE) for value in read])), False
    for value in made:
        before = found.get(value, _NONE)
        if not axes <= before:
            found[value], has_changed = before | axes, True
    return has_changed
