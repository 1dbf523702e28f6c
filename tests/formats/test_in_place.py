"""Paddle's in-place ops become pure values when read, and are restored, with copies where needed, when written."""

import numpy as np
import pytest
from pirkit.dialects import Builder, pd
from pirkit.dialects.ir.program import new_program
from pirkit.formats import load, save
from pirkit.runtime import run
from support import assert_same, count, floats, from_paddle, in_paddle
from xdsl.ir import Block


def later_reads_see_the_write(paddle, x):
    a = x + 1
    before = a * 2
    paddle._C_ops.scale_(a, 3.0, 0.0, True)
    return before, a + 0


def the_result_is_the_operand(paddle, x):
    a = x + 1
    b = paddle._C_ops.relu_(a)
    paddle._C_ops.add_(b, x)
    paddle._C_ops.scale_(a, 2.0, 0.0, True)
    return a + 0, b + 0


def a_copy_is_not_written(paddle, x):
    a = x + 1
    b = paddle.assign(a)
    paddle._C_ops.tanh_(a)
    return a + 0, b + 0


def assignment(paddle, x):
    a, b = x + 1, x * 2
    paddle.assign(b, a)
    paddle._C_ops.tanh_(b)
    return a + 0, b + 0


def a_constant_is_written(paddle, x):
    a = paddle.full([2, 3], 1.0)
    before = a + x
    paddle._C_ops.add_(a, x)
    return before, a * x


def a_list_member_is_written(paddle, x):
    first, second = paddle.split(x + 1, 2)
    paddle._C_ops.scale_(first, 5.0, 0.0, True)
    return paddle.concat([first, second])


def slice_assignment(paddle, x):
    a = x + 1
    before = a.sum()
    paddle._C_ops.set_value_(a, [0], [1], [1], [0], [], [], [1], [7.0])
    return before, a + 0


def in_one_branch(paddle, x):
    a = x + 1

    def write():
        paddle._C_ops.scale_(a, 3.0, 0.0, True)
        return a.sum()

    return paddle.static.nn.cond(x.sum() > 0, write, lambda: a.mean()), a + 0


def in_a_loop(paddle, x):
    outer = x + 1

    def body(i, carried):
        paddle._C_ops.add_(outer, carried)
        return i + 1, carried * 2

    _, last = paddle.static.nn.while_loop(lambda i, _: i < 3, body, [paddle.full([1], 0, "int64"), x * 1])
    return last, outer + 0


def in_a_branch_in_a_loop(paddle, x):
    outer = x + 1

    def write():
        paddle._C_ops.scale_(outer, 2.0, 1.0, True)
        return outer.sum()

    def body(i, total):
        return i + 1, total + paddle.static.nn.cond(i != 1, write, lambda: outer.mean())

    _, total = paddle.static.nn.while_loop(lambda i, _: i < 3, body, [paddle.full([1], 0, "int64"), x.sum()])
    return total, outer + 0


def on_a_loops_argument(paddle, x):
    start = x + 1

    def body(i, carried):
        return i + 1, paddle._C_ops.scale_(carried, 2.0, 0.0, True)

    _, last = paddle.static.nn.while_loop(lambda i, _: i < 2, body, [paddle.full([1], 0, "int64"), start])
    return last


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "case",
    [
        later_reads_see_the_write,
        the_result_is_the_operand,
        a_copy_is_not_written,
        assignment,
        a_constant_is_written,
        a_list_member_is_written,
        slice_assignment,
        in_one_branch,
        in_a_loop,
        in_a_branch_in_a_loop,
        on_a_loops_argument,
    ],
)
def test_as_in_paddle(case, sign):
    import paddle

    inputs = {"x": floats(2, 3) * sign}
    # Left to itself, Paddle runs ops on two names of one buffer in any order. What we write must not depend on that.
    paddle.set_flags({"FLAGS_new_executor_sequential_run": True})
    try:
        program, expected = from_paddle(case, **inputs)
    finally:
        paddle.set_flags({"FLAGS_new_executor_sequential_run": False})
    assert_same(run(program, inputs).outputs, expected)
    assert_same(in_paddle(program, inputs), expected)


def updated(w, gradient):
    return pd.sgd(w, pd.full(shape=[1], value=0.5), gradient)[0]


def old_value_is_read_later(x, a, b):
    new = updated(a, x)
    return a + new, {"a": new}


def two_updates_of_one_value(x, a, b):
    return x, {"a": updated(a, x), "b": updated(a, b)}


def update_is_not_stored(x, a, b):
    return updated(a, x) + updated(x, b), {}


def update_goes_elsewhere(x, a, b):
    return x, {"a": updated(b, x), "b": updated(a, x)}


def swap(x, a, b):
    return a, {"a": b, "b": a}


def fetched_before_the_update(x, a, b):
    first = updated(a, x)
    return first, {"a": updated(first, x)}


def plain_update(x, a, b):
    return x, {"a": updated(a, x)}


@pytest.mark.parametrize(
    "case",
    [
        old_value_is_read_later,
        two_updates_of_one_value,
        update_is_not_stored,
        update_goes_elsewhere,
        swap,
        fetched_before_the_update,
        plain_update,
    ],
)
def test_written_updates_keep_the_values_that_are_still_needed(tmp_path, case):
    block, inputs, state = Block(), {"x": floats(4)}, {"a": floats(4, seed=1), "b": floats(4, seed=2)}
    with Builder(block):
        x = pd.data(name="x", shape=[4], dtype="float32")
        result, writes = case(x, *(pd.parameter(name=name, shape=[4], dtype="float32") for name in state))
        pd.fetch(result, name="y")
        for name, value in writes.items():
            pd.write_back(value, name=name)
    program, unwritten = new_program(block), {f"state/{name}": value for name, value in state.items()}
    expected = unwritten | run(program, inputs, state, steps=3).outputs
    assert_same(in_paddle(program, inputs, state, steps=3), expected)
    save(program, tmp_path / "p.json")
    again = load(tmp_path / "p.json")
    assert_same(unwritten | run(again, inputs, state, steps=3).outputs, expected)
    if case is plain_update:
        assert count(again, "assign") == 0 and not np.array_equal(expected["state/a"], state["a"])
