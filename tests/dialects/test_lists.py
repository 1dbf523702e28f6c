"""Python lists, asserts and prints in functions that Paddle has traced."""

import numpy as np
import paddle
import pytest
from pirkit.dialects import PirkitError
from pirkit.formats import load
from pirkit.runtime import run
from support import apply, assert_close, assert_same, floats, from_paddle, in_fresh_process, in_paddle

pytestmark = [pytest.mark.filterwarnings("ignore", "error::pirkit.dialects.errors.PirkitWarning")]


def append_in_a_loop(x):
    rows = []
    for i in range(paddle.shape(x)[0]):
        rows.append(x[i] * 2)
    return paddle.stack(rows, 1), paddle.concat(rows)


def read_back_and_pop(x):
    parts = [x]
    while parts[-1].abs().sum() < 1000:
        parts.append(parts[-1] * 2)
    last = parts.pop()
    return last, paddle.concat(parts, 1), parts[1] * paddle.cast(len(parts) + paddle.zeros([], "int64"), "float32")


def overwrite_and_slice(x):
    parts = []
    for i in range(paddle.shape(x)[0]):
        parts.append(x + i.astype("float32") if paddle.is_tensor(i) else x + i)
    parts[0] = x * 3
    return paddle.concat(parts[0:2], 1), parts[-1]


def pop_in_a_loop(x):
    rows = []
    for i in range(paddle.shape(x)[0]):
        rows.append(x[i])
    total = paddle.zeros([])
    for _ in range(paddle.shape(x)[0] - 2):
        total = total * 2 + rows.pop(0).sum()
    return total, paddle.stack(rows)


def append_in_a_branch(x):
    parts = [x]
    if x.abs().sum() > 1:
        parts.append(x + 1)
    return (paddle.concat(parts),)


FUNCTIONS = [append_in_a_loop, read_back_and_pop, overwrite_and_slice, pop_in_a_loop, append_in_a_branch]


def trace_all(folder):
    for function in FUNCTIONS:
        spec = paddle.static.InputSpec([-1, 3], "float32", "x")
        static = paddle.jit.to_static(function, input_spec=[spec], full_graph=True)
        paddle.jit.save(static, str(folder / function.__name__))


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = in_fresh_process(trace_all, tmp_path_factory.mktemp("traced"))
    return lambda function: load(folder / f"{function.__name__}.json")


@pytest.mark.parametrize("function", FUNCTIONS)
def test_traced_function_gives_its_eager_results(function, traced):
    program, inputs = traced(function), {"x": floats(5, 3)}
    paddle.disable_static()
    want = [y.numpy() for y in function(paddle.to_tensor(inputs["x"]))]
    split = apply(program, plan={"mesh": {"dp": 3}, "shard": {"x": ["dp", "_"]}})
    tidy = apply(program, "canonicalize,cse,dce")
    for outputs in (*(run(each, inputs).outputs for each in (program, split, tidy)), in_paddle(tidy, inputs)):
        for got, wanted in zip(outputs.values(), want, strict=True):
            assert_close(got, wanted)


def test_assert_and_print(capsys):
    def checked(paddle, x):
        paddle.static.nn.control_flow.Assert(x.sum() < 100, [x], 2)
        return paddle.static.Print(x, message="x is") * 2

    program, want = from_paddle(checked, x=np.ones(3, "float32"))
    assert_same(run(program, {"x": np.ones(3, "float32")}).outputs, want)
    assert "x is [1. 1. 1.]" in capsys.readouterr().err
    with pytest.raises(PirkitError, match=r"pd_op.assert.*does not hold; \[50. 50.\]"):
        run(program, {"x": np.full(3, 50, "float32")})


def test_reading_past_the_end_is_an_error(traced):
    with pytest.raises(PirkitError, match="index 1 is outside a list of 1 tensors"):
        run(traced(read_back_and_pop), {"x": np.full((2, 3), 100, "float32")})
