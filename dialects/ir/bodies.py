"""Trace an op's body, and put it in the op's place."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from ..define.bodies import Body
from ..define.call import Call
from ..define.definition import map_tensors
from ..define.dims import flatten
from ..errors import ShapeError
from .builder import Builder, Symbol, value_of
from .dataflow import erase_unused
from .operation import DefinedOp


def trace_body(call: Call, function: Callable[..., Any] | None = None) -> Body:
    """Of the op's own body, or of another function with its signature."""
    function = function or call.op.body_function
    assert function is not None
    block = Block(arg_types=[tensor.type for tensor in call.metas])
    operands = call.nest([Symbol(argument) for argument in block.args])
    with Builder(block):
        made = function(*operands, **call.attributes)
    if len(call.op.results) == 1:
        made = [made]
    results = map_tensors(value_of, made)
    returned = set(flatten(results))
    erase_unused(list(block.ops), lambda op: returned.isdisjoint(op.results))
    return Body(block, results)


def inline(body: Body, builder: Builder, operands: Sequence[SSAValue], used: Sequence[bool]) -> list[SSAValue | None]:
    """Copy the ops behind the used results, and give the flat results."""
    wanted = [value if is_used else None for value, is_used in zip(flatten(body.results), used)]
    copies: dict[Any, Any] = dict(zip(body.block.args, operands))
    for op in body.ops_for(wanted):
        inputs = [copies[value] for value in op.operands]
        copy = op.from_call(op.call, inputs, op.result_types, op.result_sizes, builder.attributes, builder.location)
        builder.insert(copy)
        copies.update(zip(op.results, copy.results))
    return [None if value is None else copies[value] for value in wanted]


def expand(op: DefinedOp) -> list[Operation]:
    """Replace an op by its body, and give the new ops."""
    body = op.call.body
    if body is None:
        raise ShapeError(f"{op.name} has no form in other ops")
    builder = Builder(op)
    used = [result.first_use is not None for result in op.results]
    for old, new in zip(op.results, inline(body, builder, op.operands, used)):
        if new is not None:
            old.replace_all_uses_with(new)
    op.detach()
    op.erase()
    return builder.ops
