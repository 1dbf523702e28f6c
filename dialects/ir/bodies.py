"""Trace an op's body, and put it in the op's place."""

from xdsl.ir import Block, Operation

from ..define.bodies import Body, data_uses
from ..define.call import Call
from ..define.definition import map_tensors
from ..define.dims import flatten
from ..errors import ShapeError
from .builder import Builder, Symbol, value_of
from .operation import DefinedOp


def trace_body(call: Call) -> Body:
    assert call.op.body_function is not None
    block = Block(arg_types=[m.type for m in call.metas])
    with Builder(block):
        made = call.op.body_function(*call.nest([Symbol(arg) for arg in block.args]), **call.attributes)
    results = map_tensors(value_of, [made] if len(call.op.results) == 1 else made)
    returned = set(flatten(results))
    for op in reversed(list(block.ops)):
        if all(result.first_use is None and result not in returned for result in op.results):
            block.erase_op(op)
    unread = frozenset(i for i, arg in enumerate(block.args) if arg not in returned and not data_uses(arg))
    return Body(block, results, unread)


def expand(op: DefinedOp) -> list[Operation]:
    """Replace an op by its body, and give the new ops."""
    body = op.call.body
    if body is None:
        raise ShapeError(f"{op.name} has no form in other ops")
    builder = Builder(op)
    used = [result.first_use is not None for result in op.results]
    for old, new in zip(op.results, body.inline(builder, op.operands, used)):
        if new is not None:
            old.replace_all_uses_with(new)
    op.detach()
    op.erase()
    return builder.ops
