"""Calls that differ only in their sizes share the work on a relation, and each still gets its own."""

import itertools
from dataclasses import fields

import pytest
from pirkit.dialects import Dim, Dims, ShapeError, op, pd, same
from pirkit.dialects.define.call import Call
from pirkit.dialects.define.definition import OPS
from pirkit.dialects.types import meta
from pirkit.spmd.propagation.rule import rule_for

SIZES = (-1, 0, 1, 2, 3, 6)


def outcome(relate):
    try:
        relation = relate()
    except ShapeError as error:
        return str(error)
    return [getattr(relation, field.name) for field in fields(relation)]


@pytest.mark.parametrize(
    ("name", "ranks", "attributes"),
    [
        ("matmul", (2, 2), {}),
        ("add", (2, 1), {}),
        ("add_grad", (1, 1, 1), {}),
        ("tanh_grad", (2, 1), {}),
        ("cross", (1, 1), {"axis": 0}),
        ("expand", (2,), {"shape": [2, 3, -1]}),
        ("reshape", (2,), {"shape": [2, -1]}),
        ("sum", (3,), {"axis": [1], "keepdim": True}),
    ],
)
def test_a_shared_relation_is_the_one_that_the_call_would_work_out(name, ranks, attributes):
    shapes = [itertools.product(SIZES, repeat=rank) for rank in ranks]
    for chosen in itertools.product(*shapes):
        call = Call.of(getattr(pd, name), [meta(shape, "float32") for shape in chosen], attributes)
        assert outcome(lambda call=call: call.relation) == outcome(lambda call=call: call._relate([])), chosen


@pytest.fixture
def probe():
    """An op whose relation the test gives."""
    defined = op(lambda x: x, name="pd_op.template_probe")
    yield defined
    del OPS[defined.name]


def result_shape(defined, *shape):
    return Call.of(defined, [meta(shape, "float32")], {}).relation.result_metas[0].shape


def test_a_relation_that_only_hands_sizes_on_is_worked_out_once(probe):
    runs = []
    probe.dims(lambda x: runs.append(x) or Dims(x.like([x.dims[1], 4, x.dims[0]])))
    assert [result_shape(probe, rows, 5) for rows in (4, 6, 7)] == [(5, 4, 4), (5, 4, 6), (5, 4, 7)]
    assert len(runs) == 1


def test_a_size_that_is_read_counts_each_time(probe):
    probe.dims(lambda x: Dims(x.like([x.shape[0] // 2])))
    assert [result_shape(probe, size) for size in (4, 6)] == [(2,), (3,)]


def test_a_size_that_must_equal_a_number_is_checked_each_time(probe):
    probe.dims(lambda x: Dims(x.like([same(x.dims[0], Dim(3))])))
    assert result_shape(probe, 3) == (3,)
    with pytest.raises(ShapeError, match="must be equal"):
        result_shape(probe, 4)


def test_attention_in_each_layer_has_its_own_key_but_shares_the_rest():
    qkv = [meta([2, 8, 4, 16], "float32")] * 3
    first, second = (Call.of(pd.flash_attn, [*qkv, None, None], {"dropout": 0.5, "key": key}) for key in (1, 2))
    assert first.relation is second.relation and rule_for(first) is rule_for(second)
    assert "body" not in vars(first) | vars(second)
    keys = [{op["key"] for op in call.body.ops if op.DEFINITION.random_keys} - {0} for call in (first, second)]
    assert keys == [{1}, {2}]


def test_named_ops_get_the_relation_of_their_own_shape():
    for shape in [(2, 3), (3, 2), (2, 3), (2, 2)]:
        read = Call.of(pd.data, [], {"name": "x", "shape": shape, "dtype": "float32"})
        write = Call.of(pd.write_back, [meta(shape, "float32")], {"name": "x"})
        assert read.relation.result_metas == write.relation.operand_metas == (meta(shape, "float32"),)
