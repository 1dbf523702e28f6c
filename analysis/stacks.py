"""The gradient of an `if` pops from lists what its forward branch pushed. Recomputing that needs no lists."""

from xdsl.dialects import func
from xdsl.ir import Operation, OpResult, SSAValue

from ..dialects.ir.control_flow import IfOp, yielded
from ..dialects.ir.opaque import OpaqueOp
from ..dialects.ir.program import ops_in
from ..dialects.types import meta_of_type
from .dataflow import backward_slice

_STACK_OPS = ("create_array", "array_length", "array_write_", "array_pop")


def _is_host_op(op: object, *names: str) -> bool:
    return isinstance(op, OpaqueOp) and op.paddle_name.removeprefix("pd_op.") in names


def is_idle_stack_op(op: Operation) -> bool:
    """Whether it gives no tensor to anything but a stack."""
    readers = (use.operation for result in op.results if meta_of_type(result.type) for use in result.uses)
    return _is_host_op(op, *_STACK_OPS) and all(_is_host_op(reader, *_STACK_OPS) for reader in readers)


def has_only_idle_lists(function: func.FuncOp) -> bool:
    """Whether no result can depend on what a list holds."""
    opaque = (op for op in ops_in(function.body.block) if isinstance(op, OpaqueOp))
    return all(is_idle_stack_op(op) or all(meta_of_type(value.type) for value in op.operands) for op in opaque)


def _pushed(pop: Operation) -> SSAValue | None:
    """The one item of the list, if the same branch of an earlier `if` on the same condition has put it there."""
    gradient, items = pop.parent_op(), pop.operands[0]
    if not (isinstance(gradient, IfOp) and isinstance(items, OpResult) and isinstance(items.op, IfOp)):
        return None
    if items.op.condition is not gradient.condition or items.op.parent is not gradient.parent:
        return None
    branch = items.op.regions[gradient.regions.index(pop.parent_region())]
    push = yielded(branch)[items.index].owner
    if isinstance(push, Operation) and _is_host_op(push, "array_write_"):
        return push.operands[1] if _is_host_op(push.operands[0].owner, "create_array") else None
    return None


def without_stacks(function: func.FuncOp) -> func.FuncOp:
    """A copy, if anything has to change. The ops on the lists stay in it, idle."""
    if not any(_is_host_op(op, "array_pop") for op in ops_in(function.body.block)):
        return function
    function = function.clone()
    for pop in [op for op in ops_in(function.body.block) if _is_host_op(op, "array_pop")]:
        value = _pushed(pop)
        if value is None:
            continue
        copies: dict[SSAValue, SSAValue] = {}
        maker, forward = value.owner, pop.operands[0].owner
        if isinstance(maker, Operation) and maker.parent_op() is forward:
            needed = backward_slice([maker])
            assert maker.parent is not None and pop.parent is not None
            pop.parent.insert_ops_before([op.clone(copies) for op in maker.parent.ops if op in needed], pop)
        pop.results[1].replace_all_uses_with(copies.get(value, value))
    return function
