"""Functions that `jit.save` stores with types that are not the true ones, or with regions, give the eager results."""

import loop_functions
import numpy as np
import pytest
from loop_functions import FOLDER
from pirkit import pir
from pirkit.dialects.autodiff import NoGradient
from pirkit.dialects.errors import PirkitError
from pirkit.formats import load, parse
from pirkit.runtime import run
from support import apply, assert_close, count, floats, in_paddle

X = floats(2, 3)


def saved(name):
    return load(FOLDER / f"{name}.json")


def eager(name, turns):
    import paddle

    with paddle.base.dygraph.guard():
        return np.array(getattr(loop_functions, name)(paddle.to_tensor(X), paddle.to_tensor(turns)))


def inputs(turns):
    return {"x": X, "turns": np.array(turns)}


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.json")))
def test_it_runs_here_and_back_in_paddle(name):
    program = apply(saved(name), "canonicalize,cse,dce")
    for turns in (1, 3):
        want = eager(name, turns)
        assert_close(run(program, inputs(turns)).outputs["fetch_name_0"], want)
        assert_close(in_paddle(program, inputs(turns))["fetch_name_0"], want)


@pytest.mark.parametrize("name", ["count_becomes_float", "index_widens", "flag_becomes_vector", "grows"])
def test_a_loop_that_never_runs_keeps_its_values(name):
    got = run(saved(name), inputs(0)).outputs["fetch_name_0"]
    np.testing.assert_array_equal(got, eager(name, 0))


def test_a_loop_that_changes_a_shape_must_run():
    with pytest.raises(
        PirkitError, match=r"must run, since it turns a variable from tensor<f32> into tensor<\?x3xf32>"
    ):
        run(saved("scalar_becomes_matrix"), inputs(0))


def test_only_a_variable_that_is_read_takes_an_iteration_out_of_the_loop():
    assert [count(saved(name), "if") for name in ("index_widens", "count_becomes_float")] == [0, 1]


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
