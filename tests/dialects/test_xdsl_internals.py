"""Each shortcut past xDSL's interface, against xDSL's own way. These fail when xDSL changes its private fields."""

import inspect

import pytest
from pirkit.dialects import Builder, pd, unchecked
from pirkit.dialects.ir import xdsl_internals as internals
from xdsl.context import Context
from xdsl.dialects import test
from xdsl.dialects.builtin import (
    DenseArrayBase,
    FileLineColLoc,
    FloatAttr,
    IntAttr,
    StringAttr,
    TensorType,
    f32,
    i32,
    i64,
)
from xdsl.ir import Block, Operation, OpResult, Region, Use
from xdsl.irdl import IRDLOperation
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Span


def arguments(count):
    return Block(arg_types=[i32] * count).args


def uses(value):
    return [(use.operation, use.index) for use in value.uses]


def fields(thing):
    """Those that have a value of their own, in a slot or not."""
    return {*vars(thing), *(name for cls in type(thing).__mro__ for name in vars(cls).get("__slots__", ()))}


def test_a_fast_op_has_every_field_that_xdsl_gives_one():
    x, y = arguments(2)
    cls = pd.add.cls
    given = {"properties": {"p": i32}, "attributes": {"a": f32}}
    public = cls.create(operands=[x, y, x], result_types=[i32, f32], **given)
    fast = internals.create_op(cls, [x, y, x], [i32, f32], given["attributes"])
    fast.properties = dict(given["properties"])

    for name in fields(public) - {"_call", "_last_call", "_last_properties", "results", "_operand_uses"}:
        assert getattr(fast, name) == getattr(public, name), name
    assert fields(fast) <= fields(public) | set(dir(Operation)), "a field that xDSL no longer has"
    assert uses(x) == [(fast, 2), (fast, 0), (public, 2), (public, 0)]
    for ours, theirs in zip(fast.results, public.results, strict=True):
        assert isinstance(ours, OpResult) and fields(ours) == fields(theirs) | {"first_use"}
        assert (ours.type, ours.index, ours.owner) == (theirs.type, theirs.index, fast)
    assert fields(x.first_use) == set(vars(Use(fast, 0)))
    fast.erase()
    assert uses(x) == [(public, 2), (public, 0)] and uses(y) == [(public, 1)]


def test_the_operands_are_one_tuple_until_they_are_edited():
    x, y = arguments(2)
    op = test.TestOp([x, y])
    before = internals.operands_of(op)
    assert before == tuple(op.operands) and internals.operands_of(op) is before
    op.operands[0] = y
    assert before == (x, y) and internals.operands_of(op) == (y, y)


def test_replacing_operands_keeps_the_uses_right():
    x, y, z = arguments(3)
    op = test.TestOp([x, y, x])
    internals.replace_operands(op, {x: z})
    assert list(op.operands) == [z, y, z]
    assert not x.uses and sorted(index for _, index in uses(z)) == [0, 2]
    internals.drop_operands(op)
    assert not y.uses and not z.uses and not op.operands
    op.erase()


def test_inserted_ops_are_linked_as_xdsl_links_them():
    a, b, c, d = (internals.create_op(pd.add.cls, [], [], {}) for _ in range(4))
    block = Block()
    internals.append(block, a)
    internals.append(block, c)
    internals.insert_after(block, b, a)
    internals.insert_after(block, d, c)
    assert list(block.ops) == [a, b, c, d] == list(reversed(block.ops))[::-1]
    assert (block.first_op, block.last_op, b.parent) == (a, d, block)
    assert [op.next_op for op in (a, b, c, d)] == [b, c, d, None]
    with pytest.raises(ValueError, match="already attached"):
        internals.append(block, a)
    with pytest.raises(ValueError, match="contained in"):
        internals.append(block, test.TestOp(regions=[Region(block)]))


def test_an_op_is_inserted_before_another():
    a, b, c = (internals.create_op(pd.add.cls, [], [], {}) for _ in range(3))
    block = Block([c])
    internals.insert_before(block, a, c)
    internals.insert_before(block, b, c)
    assert list(block.ops) == [a, b, c] == list(reversed(block.ops))[::-1]


@pytest.mark.parametrize("index", range(3))
def test_a_detached_op_leaves_the_others_linked(index):
    ops = [internals.create_op(pd.add.cls, [], [], {}) for _ in range(3)]
    block, gone = Block(ops), ops.pop(index)
    internals.detach(gone)
    assert list(block.ops) == ops == list(reversed(block.ops))[::-1]
    assert (gone.parent, gone.prev_op, gone.next_op) == (None, None, None)


def test_operands_are_read_and_set_as_in_xdsl():
    x, y = arguments(2)
    op = internals.create_op(pd.add.cls, [x, y], [], {})
    assert op.operands[1] is y and op.operands[:1].types == (i32,)
    op.operands = reversed(op.operands)
    assert list(op.operands) == [y, x] and (uses(x), uses(y)) == ([(op, 1)], [(op, 0)])
    op.operands[0] = x
    assert not y.uses and len(uses(x)) == 2


def test_uses_are_listed_as_xdsl_lists_them():
    x, y = arguments(2)
    ops = [test.TestOp([x, y, x]), internals.create_op(pd.add.cls, [y, x], [], {}), test.TestOp([x])]
    assert internals.uses_of(x) == uses(x) and len(uses(x)) == 4
    ops[0].erase()
    assert internals.uses_of(x) == uses(x) == [(ops[2], 0), (ops[1], 1)]


def test_a_copy_follows_its_own_operands_and_properties():
    x, y = Block(arg_types=[TensorType(f32, [2, 3]), TensorType(f32, [4, 5])]).args
    with Builder():
        op = pd.scale(x, scale=2.0).value.owner
    op.results[0].name_hint = "scaled"
    copies = {x: y}
    copy = op.clone(copies)
    assert copy.call.metas[0].shape == (4, 5) and copies[op.results[0]] is copy.results[0]
    assert copy.results[0].name_hint == "scaled" and copy.results[0].type == x.type
    copy.properties["scale"] = FloatAttr(3.0, f32)
    assert (op["scale"], copy["scale"]) == (2, 3)


@pytest.mark.parametrize("sizes", [[], [0], [3, 1 << 20]])
def test_unchecked_attributes_equal_checked_ones(sizes):
    pairs = [
        (unchecked.tensor_type(f32, sizes), TensorType(f32, sizes)),
        (unchecked.integer_array(32, [*sizes, -1]), DenseArrayBase.from_list(i32, [*sizes, -1])),
        (unchecked.integer_array(64, sizes), DenseArrayBase.from_list(i64, sizes)),
        (unchecked.unchecked(StringAttr, data=str(sizes)), StringAttr(str(sizes))),
    ]
    for ours, theirs in pairs:
        assert vars(ours) == vars(theirs) and hash(ours) == hash(theirs) and str(ours) == str(theirs)


def test_a_type_is_set_in_place():
    values = [*arguments(1), *test.TestOp(result_types=[i32]).results]
    values += internals.create_op(pd.add.cls, [], [i32], {}).results
    for value in values:
        internals.set_type(value, f32)
        assert value.type == f32


def test_a_location_equals_a_checked_one_with_or_without_notes():
    public = FileLineColLoc(StringAttr("a.mlir"), IntAttr(3), IntAttr(7))
    fast = internals.location("a.mlir", 3, 7)
    assert vars(fast) == vars(public) and vars(fast.line) == vars(public.line)
    noted = internals.with_notes(fast, reason="why")
    assert noted.reason == "why" and not hasattr(fast, "reason")
    for made in (fast, noted):
        assert made == public and hash(made) == hash(public) and str(made) == str(public)


def test_the_parser_skips_text_and_learns_of_a_value():
    parser = Parser(Context(), "skipped text %x")
    (x,) = arguments(1)
    span = Span(0, 1, parser.lexer.input)
    internals.define_value(parser, "x", x, span)
    internals.resume_from(parser, len("skipped text"))
    assert parser.parse_operand(i32) is x and x.name_hint == "x"
    with pytest.raises(ParseError, match="already defined"):
        internals.define_value(parser, "x", x, span)


def test_an_op_class_shows_xdsls_signature():
    assert inspect.signature(internals.FastOperation) == inspect.signature(IRDLOperation)
