"""Read `while` as Paddle saves it.

A variable is declared with the type that it has before the loop, whatever the body makes of it. Here a variable has one
type: the one that the body yields. A first iteration that reads it at its earlier type is taken out of the loop.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Block, Region, SSAValue

from ....dialects.define.definition import pd
from ....dialects.define.kinds import INT64, TEXT
from ....dialects.errors import ShapeError
from ....dialects.ir.builder import Builder, Symbol
from ....dialects.ir.control_flow import IfOp, WhileOp, YieldOp
from ....dialects.ir.opaque import OpaqueOp
from ....dialects.pd_op.common.bodies import as_dtype
from ....dialects.types import DYNAMIC, Meta, meta_of, meta_of_type, product
from ..codec import Json, read_type
from .regions import carried_buffers, common_type, hand_on_corrections, read_region
from .scope import Scope, attributes_of, blocks_of, ids_of
from .values import Id

_MAX_REREADS = 64
"""For one loop, with the loops within it."""


def read_loop(scope: Scope, name: str, raw: Json) -> None:
    (body,) = blocks_of(raw)
    carried = carried_buffers(scope, raw)
    ids = [*ids_of(raw, "O"), *carried]
    condition, *initial = [scope.values.required(id) for id in (*ids_of(raw, "I"), *carried)]
    if len(initial) != len(ids) or len(body["args"]) != len(raw["O"]):
        raise ShapeError("it must have as many arguments and results as inputs")
    buffers = [value.type for value in initial[len(raw["O"]) :]]
    declared = [read_type(argument["TT"]) for argument in body["args"]] + buffers
    types = [_settled(scope, type, value) for type, value in zip(declared, initial)]
    if not scope.depth:
        scope.rereads = 0
    while True:
        start = scope.checkpoint()
        block = read_region(scope, body, types, carried, declared)
        wanted = [_settled(scope, type, value) for type, value in zip(types, _yielded(block)[1:], strict=True)]
        if wanted == types:
            break
        scope.rereads += 1
        if scope.rereads > _MAX_REREADS:
            raise ShapeError("the types of its variables change at every iteration")
        scope.roll_back(start)
        before = [_converted(scope, *each, condition) for each in zip(initial, wanted, ids)]
        wanted = [_settled(scope, type, value) for type, value in zip(wanted, before)]
        if any(argument.first_use and not _is_alike(argument.type, type) for argument, type in zip(block.args, wanted)):
            condition, *initial = _first_iteration(scope, block, [condition, *initial], before, wanted)
        else:
            block.erase(safe_erase=False)
            initial = before
        types = wanted

    stated = [read_type(result["TT"]) for result in raw["O"]] + buffers
    op = WhileOp.create(
        operands=[condition, *initial],
        result_types=[type if type != old else own for own, old, type in zip(stated, declared, types)],
        regions=[Region(block)],
        attributes=scope.extras(name, attributes_of(raw)),
    )
    scope.add(op)
    scope.note_corrections(op.results, stated)
    hand_on_corrections(scope, op.results, _yielded(block)[1:])
    scope.values.current.update(zip(ids, op.results))


def _yielded(block: Block) -> list[SSAValue]:
    assert block.last_op is not None
    return list(block.last_op.operands)


def _is_alike(first: Attribute, second: Attribute) -> bool:
    """Whether they differ at most in their sizes."""
    old, new = meta_of_type(first), meta_of_type(second)
    return old is None or new is None or (old.ndim, old.dtype) == (new.ndim, new.dtype)


def _settled(scope: Scope, type: Attribute, value: SSAValue) -> Attribute:
    """The type of a variable that has had one type, and is given a value."""
    if not _is_alike(type, value.type):
        return value.type
    return common_type(type, value.type, trusts_first=value not in scope.corrected)


def _stand_in(tensor: Meta) -> Symbol:
    """Zeros, for a variable that has no value yet."""
    return pd.full(shape=[1 if size == DYNAMIC else size for size in tensor.shape], value=0, dtype=tensor.dtype)


def _converted(scope: Scope, value: SSAValue, type: Attribute, id: Id, condition: SSAValue) -> SSAValue:
    """A variable at its new type, should the loop never run. If it cannot have that type, the loop must run."""
    if _is_alike(value.type, type):
        return value
    old, new = meta_of(value), meta_of_type(type)
    assert new is not None
    with Builder(scope.block) as builder:
        builder.location = scope.location
        if old.ndim == new.ndim:
            return as_dtype(Symbol(value), new.dtype).value
        if product(old.shape) == product(new.shape) == 1:
            return pd.reshape(as_dtype(Symbol(value), new.dtype), shape=new.shape).value
        if scope.is_read(id):
            scope.add(_assertion(condition, f"the loop must run, since it turns a variable from {old} into {new}"))
        return _stand_in(new).value


def _assertion(condition: SSAValue, reason: str) -> OpaqueOp:
    properties = {"op_name": "pd_op.assert", "operand_layout": "t 1", "result_layout": ""}
    return OpaqueOp.create(
        operands=[condition, condition],
        properties={key: StringAttr(text) for key, text in properties.items()},
        attributes={"summarize": INT64.encode(-1), "reason": TEXT.encode(reason)},
    )


def _first_iteration(
    scope: Scope, block: Block, operands: Sequence[SSAValue], skipped: Sequence[SSAValue], types: Sequence[Attribute]
) -> Sequence[SSAValue]:
    """Make a body the branch of an `if`. Gives the condition and the variables after it."""
    condition, *initial = operands
    for argument, value in zip(list(block.args), initial):
        argument.replace_all_uses_with(value)
        block.erase_arg(argument)
    again = meta_of(_yielded(block)[0])
    with Builder(otherwise := Block()) as builder:
        builder.location = scope.location
        builder.insert(YieldOp.create(operands=[_stand_in(again).value, *skipped]))
    op = IfOp.create(
        operands=[condition], result_types=[again.type, *types], regions=[Region(block), Region(otherwise)]
    )
    scope.add(op)
    return op.results
