"""Ops that change nothing, and would stand between those of a pattern.

A pattern finds its backward half by its exact form, so whatever goes from the forward pass goes from the gradient too.
"""

from xdsl.ir import Block, Operation, SSAValue

from ...analysis.dead_code import is_pure, remove_dead_code
from ...dialects.define.definition import pd
from ...dialects.dist.program import DIST_ATTR
from ...dialects.ir.builder import ON
from ...dialects.ir.dataflow import data_uses
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_in
from ...dialects.types import DYNAMIC, is_float, meta_of

_IDLE_IF_SAME_SHAPE = {
    **dict.fromkeys(["reshape", "flatten"], "x"),
    **dict.fromkeys(["reshape_grad", "flatten_grad"], "out_grad"),
}
"""Each op with the operand that it then passes on."""


def _undone_transpose(op: DefinedOp) -> SSAValue | None:
    inner = op.operands[0].owner
    if not isinstance(inner, DefinedOp) or inner.DEFINITION is not op.DEFINITION or data_uses(op.operands[0]) > 1:
        return None
    rank = len(op["perm"])
    both = [inner["perm"][axis] % rank for axis in op["perm"]]
    return inner.operands[0] if both == list(range(rank)) else None


def _before_widening(op: DefinedOp) -> SSAValue:
    """A cast's operand, or the float that was widened for it. Casting that back gives the same bits."""
    operand, inner = op.operands[0], op.operands[0].owner
    if operand.type == op.results[0].type or not isinstance(inner, DefinedOp) or not is_op(inner, pd.cast):
        return operand
    narrow, wide = meta_of(inner.operands[0]).dtype, meta_of(operand).dtype
    is_exact = is_float(narrow) and wide.kind == "f" and wide.itemsize > narrow.itemsize
    return inner.operands[0] if is_exact else operand


def _passed_on(op: DefinedOp) -> SSAValue | None:
    """The value that the op's result equals, provided that their types are the same."""
    name = op.DEFINITION.short_name
    if name == "assign":
        return op["x"]
    if name == "cast":
        return _before_widening(op)
    if name in _IDLE_IF_SAME_SHAPE:
        operand = op[_IDLE_IF_SAME_SHAPE[name]]
        inner = operand.owner
        if isinstance(inner, DefinedOp) and inner.DEFINITION is op.DEFINITION and operand.type != op.results[0].type:
            operand = operand if data_uses(operand) > 1 or _is_placed(inner) else inner[_IDLE_IF_SAME_SHAPE[name]]
        return operand if meta_of(operand).shape.count(DYNAMIC) < 2 else None
    if name == "scale":
        return op["x"] if op["scale"] == 1 and op["bias"] == 0 else None
    return _undone_transpose(op) if is_op(op, pd.transpose, pd.transpose_grad) else None


def _is_placed(op: Operation) -> bool:
    """Sharding has given it a placement or a sub-mesh, so it may stand for a transfer."""
    return ON in op.attributes or DIST_ATTR in op.attributes


def remove_idle_ops(block: Block) -> None:
    """Remove dead ops, and copies, casts, scales, reshapes and pairs of transposes that give back their operand."""
    remove_dead_code(block)
    has_changed = False
    for op in ops_in(block):
        if not isinstance(op, DefinedOp) or _is_placed(op):
            continue
        source = _passed_on(op)
        if source is None or source.type != op.results[0].type:
            continue
        # A fetch, a write or a region's result is in no pattern, and may count on a value of its own.
        result = op.results[0]
        if all(isinstance(use.operation, DefinedOp) and is_pure(use.operation) for use in result.uses):
            result.replace_all_uses_with(source)
            has_changed = True
    if has_changed:
        remove_dead_code(block)
