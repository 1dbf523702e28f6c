"""Calls that differ only in their sizes share the work on a relation, and each still gets its own."""

import itertools
from dataclasses import fields

import pytest
from pirkit.dialects import Dim, Dims, ShapeError, op, pd, same
from pirkit.dialects.define.call import Call
from pirkit.dialects.define.definition import OPS
from pirkit.dialects.types import meta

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
