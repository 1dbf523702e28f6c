"""Startup programs and random functions. Our numbers are not Paddle's, so their distributions are compared."""

import numpy as np
import paddle
import pytest
from expressions import initial_state, read
from pirkit.runtime import run
from support import assert_close, from_paddle, in_paddle

pytestmark = pytest.mark.filterwarnings("error::pirkit.dialects.errors.PirkitWarning")
SHAPE = [40, 30, 3, 3]
EXACT = ["Constant(0.5)", "Assign(np.arange(10800.0).reshape(SHAPE))", "Dirac()", "Bilinear()"]
RANDOM = ["Normal(1, 2)", "TruncatedNormal(1, 2, -1, 2)", "Uniform(-1, 3)", "Orthogonal()"]
RANDOM += ["XavierNormal()", "XavierUniform()", "KaimingNormal()", "KaimingUniform()"]
DRAWS = [
    "paddle.randint(2, 9, [9000]) + x.astype('int64').flatten()[0]",
    "paddle.randperm(9000) + x.astype('int64').flatten()[0]",
    "paddle.multinomial(x, 2) + 3 * paddle.multinomial(x, 2, True)",
    "x.clone().exponential_(2.0)",
    "paddle.standard_gamma(x)",
    "paddle.distribution.Dirichlet(x).sample()",
    "paddle.binomial((x * 5).astype('int64'), x / 4)",
    "F.gumbel_softmax(x, 0.5)",
    "F.rrelu(-x)",
    "F.dropout2d(x[..., None, None]) + F.alpha_dropout(x)[..., None, None]",
]


def assert_alike(got, want):
    """The two samples' cumulative distributions are close everywhere."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    got, want = (np.sort(x.astype(float).round(5), None) for x in (got, want))
    marks = np.concatenate([got, want])
    assert np.abs(np.searchsorted(got, marks) - np.searchsorted(want, marks)).max() < 0.04 * got.size


@pytest.mark.parametrize("initializer", EXACT + RANDOM)
def test_startup_program(initializer):
    paddle.enable_static()
    paddle.seed(1)
    startup, chosen = paddle.static.Program(), eval(initializer, vars(paddle.nn.initializer) | globals())
    with paddle.static.program_guard(paddle.static.Program(), startup):
        name = paddle.create_parameter(SHAPE, "float32", default_initializer=chosen).name
    got = run(read(startup)[0]).outputs[f"state/{name}"]
    (assert_close if initializer in EXACT else assert_alike)(got, initial_state(startup)[name])


@pytest.mark.parametrize("expression", DRAWS)
def test_random_function(expression):
    paddle.seed(1)
    x = np.tile(np.float32([0.5, 1, 3]), (4000, 1))
    program, want = from_paddle(lambda paddle, x: eval(expression, {"F": paddle.nn.functional, **locals()}), x=x)
    assert_alike(run(program, {"x": x}).outputs["out0"], want["out0"])
    assert_alike(in_paddle(program, {"x": x})["out0"], want["out0"])
