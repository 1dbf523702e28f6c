"""Functions that `jit.save` stores with types that are not the true ones, or with regions, give the eager results."""

import numpy as np
import pytest
from pirkit import pir
from pirkit.dialects.autodiff import NoGradient
from pirkit.dialects.errors import PirkitError
from pirkit.formats import load, parse
from pirkit.runtime import run
from support import apply, assert_close, count, floats, in_fresh_process, in_paddle

X = floats(2, 3)


def named_inside(x, turns):
    for _ in range(turns):
        step = x.sin()
        x = x - step
    return x * step


def scalar_becomes_matrix(x, turns):
    total = x.sum()
    for _ in range(turns):
        total = total.mean() * x + total
    return total * 2


def count_becomes_float(x, turns):
    total = 0
    for _ in range(turns):
        total = total + x.sum()
    return total * 2


def index_widens(x, turns):
    best = x[0].astype("int32")
    for _ in range(turns):
        x = (x * 5).sin()
        best = x.argmin(0)
    return best + 1


def flag_becomes_vector(x, turns):
    go = turns > 0
    while go:
        x = x / 2
        go = (x * x).sum().unsqueeze(0) > 0.1
    return x


def nested(x, turns):
    total = 0
    for _ in range(turns):
        inner = x.max()
        for _ in range(turns):
            inner = inner + x[0]
        total = total + inner.sum() if x.sum() < 100 else total + x.min()
    return total


def grows(x, turns):
    rows = x * 1
    for _ in range(turns):
        rows = rows.tile([2, 1]) + 1
    return rows


FUNCTIONS = [named_inside, scalar_becomes_matrix, count_becomes_float, index_widens, flag_becomes_vector, nested, grows]
TURNS = (0, 1, 3)


def save_functions(folder):
    import paddle

    specs = [paddle.static.InputSpec([-1, 3], "float32", "x"), paddle.static.InputSpec([], "int64", "turns")]
    for function in FUNCTIONS:
        for turns in TURNS[function is named_inside :]:
            np.save(folder / f"{function.__name__}{turns}.npy", function(paddle.to_tensor(X), paddle.to_tensor(turns)))
        paddle.jit.save(paddle.jit.to_static(function, specs, full_graph=True), str(folder / function.__name__))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return in_fresh_process(save_functions, tmp_path_factory.mktemp("functions"))


def inputs(turns):
    return {"x": X, "turns": np.array(turns)}


@pytest.mark.parametrize("name", [function.__name__ for function in FUNCTIONS])
def test_it_runs_here_and_back_in_paddle(name, folder):
    program = apply(load(folder / f"{name}.json"), "canonicalize,cse,dce")
    for turns in TURNS[1:]:
        want = np.load(folder / f"{name}{turns}.npy")
        assert_close(run(program, inputs(turns)).outputs["fetch_name_0"], want)
        assert_close(in_paddle(program, inputs(turns))["fetch_name_0"], want)


@pytest.mark.parametrize("name", ["count_becomes_float", "index_widens", "flag_becomes_vector", "grows"])
def test_a_loop_that_never_runs_keeps_its_values(name, folder):
    got = run(load(folder / f"{name}.json"), inputs(0)).outputs["fetch_name_0"]
    np.testing.assert_array_equal(got, np.load(folder / f"{name}0.npy"))


def test_a_loop_that_changes_a_shape_must_run(folder):
    with pytest.raises(
        PirkitError, match=r"must run, since it turns a variable from tensor<f32> into tensor<\?x3xf32>"
    ):
        run(load(folder / "scalar_becomes_matrix.json"), inputs(0))


def test_only_a_variable_that_is_read_takes_an_iteration_out_of_the_loop(folder):
    assert [count(load(folder / f"{name}.json"), "if") for name in ("index_widens", "count_becomes_float")] == [0, 1]


@pytest.fixture(scope="module")
def pylayer_text():
    import paddle

    paddle.enable_static()
    with paddle.static.program_guard(program := paddle.static.Program()):
        x = paddle.static.data("x", X.shape)
        x.stop_gradient = False
        y = paddle.static.nn.static_pylayer(paddle.tanh, [x * 2], lambda gradient: -3 * gradient)
        paddle._pir_ops.fetch(y, "y", 0)
        paddle._pir_ops.fetch(paddle.static.gradients([y.sum()], [x])[0], "gradient", 1)
    return str(program)


def test_a_pylayer_keeps_its_own_gradient(pylayer_text):
    program = apply(parse(pylayer_text), "fuse")
    for outputs in (run(program, {"x": X}).outputs, in_paddle(program, {"x": X})):
        assert_close(outputs["y"], np.tanh(2 * X))
        assert_close(outputs["gradient"], np.full_like(X, -6))


def test_no_other_gradient_is_made_up_for_a_pylayer(pylayer_text, tmp_path):
    (path := tmp_path / "model.pir").write_text(pylayer_text)
    program = pir.load(path)
    fetch = next(op for op in program.global_block().ops if op.name() == "pd_op.fetch")
    with pytest.raises(NoGradient, match="part of a PyLayer"):
        pir.gradients(fetch.operand_source(0), "x")


def test_text_of_an_older_paddle(pylayer_text):
    older = pylayer_text.replace("tensor<", "pd_op.tensor<").replace("dtype:", "dtype:(pd_op.DataType)")
    assert_close(run(parse(older), {"x": X}).outputs["y"], np.tanh(2 * X))
