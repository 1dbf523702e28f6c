"""`append_backward` and `gradients`, against Paddle's gradients and against finite differences."""

import functools
import random

import numpy as np
import pytest
from expressions import ROWS, case_of
from pirkit import pir
from pirkit.dialects import Float, PirkitError, composite, pd
from pirkit.formats import parse
from pirkit.pir import ops
from pirkit.runtime import run
from support import Model, apply, assert_close, assert_same, count, floats, in_paddle

DIFFERENTIABLE = [name for name, row in ROWS.items() if not row.startswith("train(") and "lu_unpack" not in row]
"""A gradient into the permutation of `lu_unpack` is refused, where Paddle drops it."""
SAMPLE = random.Random(0).sample(DIFFERENTIABLE, 12)


def without_gradients(case):
    """Paddle's program for a row, less its backward pass."""
    program = pir.Program.from_module(case.program.clone())
    for op in program.global_block().ops:
        if op.name() == "pd_op.fetch" and op.attrs()["name"].startswith("grad/"):
            op.erase()
    return pir.Program.from_module(apply(program.module, "dce"))


def expect_paddles_gradients(case, part=slice(None)):
    names = [name.removeprefix("grad/") for name in case.expected if name.startswith("grad/")][part]
    # Paddle's set_value_grad is wrong; see docs/differences.md. We refuse a loop.
    if not names or count(case.program, "set_value_grad") or count(case.program, "while"):
        return
    program = without_gradients(case)
    with pir.program_guard(program):
        results = [program.get_output_value_by_name(name) for name in case.expected if name.startswith("out")]
        smooth = [y for y in results if y.dtype == "float32" and not y.stop_gradient]
        loss = functools.reduce(ops.add, (y.sin().sum() for y in smooth))
        for name, gradient in zip(names, pir.gradients(loss, names)):
            if gradient is None:
                assert not case.expected[f"grad/{name}"].any()
                names = [other for other in names if other != name]
            else:
                pir.fetch(gradient, f"grad/{name}")
    program.verify()
    for outputs in (
        run(program, case.inputs, case.parameters).outputs,
        in_paddle(program.module, case.inputs, case.state),
    ):
        for name in names:
            assert_close(outputs[f"grad/{name}"], case.expected[f"grad/{name}"], 3e-4, name)


@pytest.mark.parametrize("row", SAMPLE)
def test_gradients_are_paddles(row):
    expect_paddles_gradients(case_of(ROWS[row]))


@pytest.mark.sweep
@pytest.mark.parametrize("row", DIFFERENTIABLE)
def test_all_gradients_are_paddles_also_if_only_some_are_asked_for(row):
    case = case_of(ROWS[row])
    for part in slice(None), slice(0, None, 2), slice(1, None, 2):
        expect_paddles_gradients(case, part)


def expect_finite_differences(program, loss, **inputs):
    """The slope of the loss along a random direction in all the inputs, in float64."""
    with pir.program_guard(program):
        pir.fetch(loss, "loss")
        for name, gradient in zip(inputs, pir.gradients(loss, list(inputs))):
            pir.fetch(gradient, name)
    program.verify()
    direction = {name: floats(*x.shape, seed=7, dtype="float64") for name, x in inputs.items()}

    def at(distance):
        return run(program, {name: x + distance * direction[name] for name, x in inputs.items()}).outputs

    slope = sum((at(0)[name] * way).sum() for name, way in direction.items())
    assert slope != 0 and slope == pytest.approx((at(1e-6)["loss"] - at(-1e-6)["loss"]).sum() / 2e-6, rel=1e-6)


def variables(dynamic=False, **inputs):
    made = [pir.data(name, [-1 if dynamic else len(x), *x.shape[1:]], x.dtype) for name, x in inputs.items()]
    for value in made:
        value.stop_gradient = False
    return made


@composite(name="test.bounded_product")
def bounded_product(x: Float, y: Float):
    return pd.tanh(x * y) * x


X, Y = floats(4, 6, dtype="float64"), floats(4, 6, seed=1, dtype="float64")
FUNCTIONS = {
    "one value read many times": lambda x, y: (x * x + x.exp() / (2 + y * y) - x).mean(),
    "attention": lambda x, y: (ops.softmax(x @ y.T * 0.3) @ y).tanh(),
    "indexing": lambda x, y: x[1:, ::2].sum() * y[0, -1] + pir.setitem(x, 1, y[2]).square().sum(),
    "an unused part of a split": lambda x, y: ops.concat([x.split(3, 1)[2], y], axis=1).sin(),
    "dropout": lambda x, y: ops.dropout(x * y, p=0.5)[0].sin(),
    "an op that has only a body": lambda x, y: pir.apply(bounded_product, x, y) + pir.apply(bounded_product, y, y),
    "sizes from values": lambda x, y: x.tile([1, ops.shape(y)[1]])[:, : ops.shape(y)[0]].sin().sum() * y.sum(),
    "a comparison": lambda x, y: ops.where(x > y, x * y, y) * (x > 0).cast("float64"),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradient_is_the_slope(name, dynamic):
    with pir.program_guard(pir.Program()) as program:
        loss = FUNCTIONS[name](*variables(dynamic, x=X, y=Y))
    expect_finite_differences(program, loss, x=X, y=Y)


BRANCHES = """
func.func @main() {
  %x = pd_op.data(name = "x", shape = [4, 6], dtype = float64) : tensor<4x6xf64>
  %y = pd_op.data(name = "y", shape = [4, 6], dtype = float64) : tensor<4x6xf64>
  %first = pd_op.sum(%x) : tensor<f64>
  %second = pd_op.sum(%y) : tensor<f64>
  %is_more = pd_op.greater_than(%first, %second) : tensor<i1>
  %a, %b = pd_op.if(%is_more) {
    %product = pd_op.multiply(%x, %y) : tensor<4x6xf64>
    %wave = pd_op.sin(%product) : tensor<4x6xf64>
    pd_op.yield(%wave, %wave)
  } else {
    %grown = pd_op.exp(%y) : tensor<4x6xf64>
    pd_op.yield(%grown, %y)
  } : tensor<4x6xf64>, tensor<4x6xf64>
  %out = pd_op.multiply(%a, %b) : tensor<4x6xf64>
  pd_op.fetch(%out, name = "out")
  func.return
}
"""


@pytest.mark.parametrize("pipeline", ["dce", "build_cinn"])
@pytest.mark.parametrize("inputs", [{"x": X, "y": Y}, {"x": Y, "y": X}])
def test_gradient_through_regions(inputs, pipeline):
    program = pir.Program.from_module(apply(parse(BRANCHES), pipeline))
    expect_finite_differences(program, program.get_output_value_by_name("out"), **inputs)
    assert_same(in_paddle(program.module, inputs), run(program, inputs).outputs)


def test_a_loop_is_refused_by_its_place_and_leaves_no_op():
    program = pir.load(Model("control_flow").folder / "model.json")
    before, (loss, *_) = str(program), [op.operand_source(0) for op in program.global_block() if "fetch" in op.name()]
    with pytest.raises(PirkitError, match=r"model.json: op \d+: pd_op.while.*it has no gradient"):
        pir.append_backward(loss)
    assert str(program) == before


def test_what_takes_no_gradient():
    with pir.program_guard(pir.Program()) as program:
        names = ("used", "unused", "frozen", "detached", "barred", "behind")
        weights = {name: pir.parameter(name, X, trainable=name != "frozen") for name in names}
        hidden = weights["behind"].exp()
        loss = weights["used"] * weights["frozen"] * weights["detached"].detach() * weights["barred"] * hidden
        pairs = pir.append_backward(loss + weights["used"].detach(), no_grad_set={"barred", hidden})
        assert [(w.name, gradient is not None) for w, gradient in pairs] == [(name, name == "used") for name in names]
        pir.fetch(pairs[0][1], "gradient")
    assert_close(run(program).outputs["gradient"], X**3 * np.exp(X))
    assert count(program.module, "exp_grad") == 0


def test_several_targets_with_given_gradients_and_an_inner_value():
    with pir.program_guard(pir.Program()) as program:
        x, y = variables(x=X, y=Y)
        inner = x * 3
        for gradient in pir.gradients([inner.sin(), inner, inner], [x, inner], [y, None, y]):
            pir.fetch(gradient)
    outputs = run(program, {"x": X, "y": Y}).outputs
    assert_close(outputs["out1"], np.cos(3 * X) * Y + 1 + Y)
    assert_close(outputs["out0"], 3 * outputs["out1"])


def test_bad_arguments_are_refused_at_the_users_line():
    with pir.program_guard(pir.Program()):
        (foreign,) = variables(x=X)
    with pir.program_guard(pir.Program()):
        (x,) = variables(x=X)
        for call, says in [
            (lambda: pir.gradients(x > 0, x), "xi1> has no gradient"),
            (lambda: pir.gradients(x, foreign), "belongs to another program"),
            (lambda: pir.gradients(x, "xx"), "no input or state 'xx'; did you mean 'x'"),
            (lambda: pir.gradients(x, x, x.sum()), "the gradient given for a"),
            (lambda: pir.gradients([x, x], x, [x]), "2 targets, but 1"),
            (lambda: pir.append_backward(1.0), "expected a Value"),
            (lambda: pir.gradients(pir.gradients(pir.ops.mish(x), x), x), "pd_op.mish_grad: it has no gradient"),
        ]:
            with pytest.raises(PirkitError, match=rf"{__file__}:\d+.*{says}"):
                call()
