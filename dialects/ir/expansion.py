"""Undo fusion: expand fused ops, and inline groups."""

from collections import Counter
from collections.abc import Callable, Hashable

from xdsl.ir import Block, Operation

from .bodies import expand
from .control_flow import GroupOp, yielded
from .operation import DefinedOp
from .program import ops_in

_WRONG_IN_PADDLE = {"pd_op.dequantize_linear", "pd_op.depend"}
"""Paddle 3.3.1 runs the first with the kernel of `quantize_linear`, and fails on the second."""
_NEVER_BROADCAST = {"pd_op.where", "pd_op.where_grad"}
"""Paddle's kernels take operands of one shape; its Python layer broadcasts them first."""
_SMALL_EPSILON = {"pd_op.layer_norm", "pd_op.batch_norm"}
"""Paddle refuses an epsilon over 0.001."""


def is_foreign(op: Operation) -> bool:
    """Whether Paddle lacks the op, or its op cannot say what this one does."""
    if not isinstance(op, DefinedOp) or op.DEFINITION.body_function is None:
        return type(op) is GroupOp
    if op.name in _NEVER_BROADCAST:
        stretched = {tuple(size == 1 for size in tensor.shape) for tensor in op.call.metas}
        return len(stretched) > 1
    if op.name in _SMALL_EPSILON and op["epsilon"] > 0.0010001:
        return True
    own = (spec for spec in op.DEFINITION.attributes if spec.own and not spec.is_random_key)
    return op.name in _WRONG_IN_PADDLE or any(op[spec.name] != spec.default for spec in own)


def is_fused(op: Operation) -> bool:
    if op.name in _WRONG_IN_PADDLE or op.name in _NEVER_BROADCAST or op.name in _SMALL_EPSILON:
        return False
    return is_foreign(op) or (isinstance(op, DefinedOp) and op.DEFINITION.is_fused)


def _inline(group: GroupOp) -> None:
    block = group.body.block
    outer = group.parent
    assert outer is not None
    for result, value in zip(group.results, yielded(group.body)):
        result.replace_all_uses_with(value)
    ops = list(block.ops)[:-1]
    for op in ops:
        op.detach()
        outer.insert_op_before(op, group)
    outer.erase_op(group)


def expand_all(
    block: Block,
    chosen: Callable[[Operation], bool] = is_fused,
    scope: Callable[[Operation], Hashable] = lambda op: op.parent,
) -> Counter[str]:
    """Expand the chosen ops, and those in their bodies. Gives the count for each name.

    A fused grad op recomputes some of its forward op's work. Expanded, the two share it again if they have
    one `scope`, which Paddle needs of a dropout: it cannot draw the same mask twice.
    """
    waiting = [op for op in ops_in(block) if chosen(op)]
    waiting.reverse()
    counts = Counter[str]()
    made: dict[tuple[object, ...], Operation] = {}
    while waiting:
        op = waiting.pop()
        counts[op.name] += 1
        if isinstance(op, GroupOp):
            _inline(op)
        elif isinstance(op, DefinedOp):
            kept = [inner for inner in expand(op) if chosen(inner) or not _merged(inner, scope(inner), made)]
            waiting += [inner for inner in reversed(kept) if chosen(inner)]
    return counts


def _merged(op: Operation, scope: Hashable, made: dict[tuple[object, ...], Operation]) -> bool:
    """Replace an op by an equal one that an earlier expansion made."""
    assert isinstance(op, DefinedOp) and op.parent is not None
    twin = made.setdefault((scope, op.call, *op.operands), op)
    if twin is op:
        return False
    for result, other in zip(op.results, twin.results):
        result.replace_all_uses_with(other)
    op.parent.erase_op(op)
    return True
