"""An op remembers its call, and must forget it at every kind of edit."""

import pytest
from pirkit.dialects import Builder, pd
from pirkit.dialects.define.kinds import LONGS
from pirkit.dialects.ir import xdsl_internals as internals
from pirkit.dialects.ir.operation import set_call
from pirkit.dialects.types import meta, meta_of
from xdsl.ir import Block
from xdsl.rewriter import Rewriter

WIDE = meta([2, 5], "float32")


def summed():
    """A sum, and a wider tensor that it could read."""
    block = Block(arg_types=[meta([2, 3], "float32").type, WIDE.type])
    with Builder(block):
        return pd.sum(block.args[0], axis=[0]).value.owner, block.args[1]


def as_built(op):
    return op


def once_its_properties_were_read(op):
    assert op.properties["axis"] == LONGS.encode((0,))
    return op


def cloned(op):
    op.parent.add_op(copy := op.clone())
    return copy


def made_by_xdsl(op):
    op.parent.add_op(made := op.create(operands=op.operands, result_types=op.result_types, properties=op.properties))
    return made


OPERAND_EDITS = {
    "one operand": lambda op, wide: op.operands.__setitem__(0, wide),
    "all operands": lambda op, wide: setattr(op, "operands", [wide]),
    "all uses": lambda op, wide: op.operands[0].replace_all_uses_with(wide),
    "a value of a new type": lambda op, wide: Rewriter.replace_value_with_new_type(op.operands[0], wide.type),
    "many at once": lambda op, wide: internals.replace_operands(op, {op.operands[0]: wide}),
    "the type in place": lambda op, wide: internals.set_type(op.operands[0], wide.type),
}
origins = pytest.mark.parametrize("origin", [as_built, once_its_properties_were_read, cloned, made_by_xdsl])


@origins
@pytest.mark.parametrize("edit", OPERAND_EDITS)
def test_the_call_follows_the_operands(origin, edit):
    op, wide = summed()
    op = origin(op)
    assert op.call.metas != (WIDE,)
    OPERAND_EDITS[edit](op, wide)
    assert op.call.metas == (WIDE,) == (meta_of(op.operands[0]),) and op["axis"] == (0,)


@origins
def test_the_call_follows_properties_that_were_handed_out_earlier(origin):
    op = origin(summed()[0])
    held = op.properties
    for axis in (1, 0, 1):
        held["axis"] = LONGS.encode((axis,))
        assert op["axis"] == (axis,) == op.clone()["axis"]


@origins
def test_the_call_follows_new_properties(origin):
    op = origin(summed()[0])
    twin = op.clone()
    op.properties = {"axis": LONGS.encode((1,))}
    assert (op["axis"], twin["axis"]) == ((1,), (0,))


@origins
def test_a_new_call_shows_in_the_properties_and_survives_an_edit(origin):
    op, wide = summed()
    op = origin(op)
    set_call(op, op.call.with_attributes(axis=(-2,)))
    op.operands = [wide]
    assert op["axis"] == (-2,) and op.properties["axis"] == LONGS.encode((-2,))
