"""Startup programs and random functions. Our numbers are not Paddle's, so their distributions are compared."""

import numpy as np
import paddle
import pytest
from expressions import initial_state, modules, read, rows_of
from pirkit.dialects import PirkitError
from pirkit.runtime import run
from support import apply, assert_close, assert_same, from_paddle, in_paddle, paddle_loads

pytestmark = pytest.mark.filterwarnings("error::pirkit.dialects.errors.PirkitWarning")
SHAPE = [40, 30, 3, 3]
INITIALIZERS, DRAWS = rows_of("random/initializers.txt"), rows_of("random/functions.txt")


def assert_alike(got, want):
    """The two samples' cumulative distributions are close everywhere."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    got, want = (np.sort(x.astype(float).round(5), None) for x in (got, want))
    marks = np.concatenate([got, want])
    assert np.abs(np.searchsorted(got, marks) - np.searchsorted(want, marks)).max() < 0.04 * got.size


def startup_program(row, dtype, seed):
    paddle.enable_static()
    paddle.seed(seed)
    startup, chosen = paddle.static.Program(), eval(INITIALIZERS[row], modules(paddle) | {"SHAPE": SHAPE})
    with paddle.static.program_guard(paddle.static.Program(), startup):
        name = paddle.create_parameter(SHAPE, dtype, attr=paddle.ParamAttr("w", chosen)).name
    return startup, initial_state(startup)[name]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("row", INITIALIZERS)
def test_startup_program(row, dtype):
    (startup, want), (_, other) = (startup_program(row, dtype, seed) for seed in (1, 2))
    program, compare = read(startup)[0], assert_close if np.array_equal(want, other) else assert_alike
    compare(run(program).outputs["state/w"], want)
    compare(initial_state(paddle_loads(program))["w"], want)


@pytest.mark.parametrize("row", DRAWS)
def test_random_function(row):
    paddle.seed(1)
    inputs = {"x": np.tile(np.float32([0.5, 1, 3]), (4000, 1))}
    program, want = from_paddle(lambda paddle, x: eval(DRAWS[row], modules(paddle) | {"x": x}), **inputs)
    ours = run(program, inputs).outputs
    for outputs in (ours, in_paddle(program, inputs)):
        for name in want:
            assert_alike(outputs[name], want[name])
    assert_same(run(apply(program, plan={"mesh": {"dp": 3}, "shard": {"x": ["dp", "_"]}}), inputs).outputs, ours)


@pytest.mark.parametrize("count", [2, 9])
def test_sampled_class_centers_start_with_the_labels(count):
    k = np.array([11, 3, 11, 19, 0])
    program, want = from_paddle(lambda paddle, k: paddle.nn.functional.class_center_sample(k, 20, count), k=k)
    got = run(program, {"k": k}, steps=2).outputs
    for remapped, centers in zip(got["out0"], got["out1"]):
        assert_close(remapped, want["out0"])
        assert_close(centers[remapped], k)
        assert len(set(centers)) == len(want["out1"]) == max(count, 4)
    assert np.array_equal(*got["out1"]) == (count == 2)
    with pytest.raises(PirkitError, match="a label is outside the 20 classes"):
        run(program, {"k": k + 1})


@pytest.mark.sweep
def test_paddles_ranks_sample_the_same_class_centers():
    k = np.array([11, 3, 11, 19, 0])
    program, want = from_paddle(lambda paddle, k: paddle.nn.functional.class_center_sample(k, 20, 9), k=k)
    result = run(apply(program, plan={"mesh": {"dp": 2}, "shard": {"k": ["dp"]}}), {"k": k}, engine="paddle")
    assert_close(result.outputs["out0"], want["out0"])
    assert_close(result.outputs["out1"][:4], want["out1"][:4])
