"""Operators, methods and indexing of values, against Paddle's and NumPy's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from pirkit import pir
from pirkit.runtime import run
from support import assert_close, floats, from_paddle, in_paddle

INPUTS = {
    "x": floats(3, 4),
    "y": np.abs(floats(4, seed=1)) + 0.5,
    "d": floats(4, dtype="float64"),
    "s": np.array(1.5),
    "t": floats(3, 4, 5, 2),
    "i": np.array([3, -2, 1, 2]),
    "j": np.array([[1], [0]]),
    "m": np.array([True, False, True, True]),
}
EXPRESSIONS = """
x + y; x - y; x * y; x / y; x + 2; 2 - x; x - 0.5; 3 * x; x / 3; 2 / y; -x; abs(x); x ** 2; y ** x; 2 ** x; y ** -0.5
x // y; x % y; x // 0.3; x % -0.3; x @ y; x @ x.T; x + d; x * s; s - x; i * s; d / 3; d + 0.1
i + 1; 7 - i; i * 0.5; i / 2; i / i; i // 2; i % 3; i ** 2; -i; i & i; i | i; i ^ i; ~i; m + 1; m & m; ~m
x < y; x <= 0; x > d; 0 >= x; x == x; i != 2; i > 1.5
x.sum(); x.sum(1, keepdim=True); m.sum(); x.mean([0, 1]); x.max(0); x.min(); t.flatten(); t.flatten(1, 2); t.T; t.mT
x.reshape([0, 2, -1]); x.reshape(4, 3); x.unsqueeze([0, 3]); j.squeeze(); x.split(2, 1)[1]; x.split([1, -1])[1]
y.expand([2, -1]); y.tile([2, 2]); x.astype('int32'); x.matmul(x, True); y.log(); y.rsqrt(); x.detach(); x.numel()
x[0]; x[-1, -1]; x[1:]; x[:, ::2]; x[::-1]; x[..., None]; x[None, 1, None]; t[1, ::-2, ..., 0]; x[i[2]]; y[i]; x[:, i]
x[[2, 0]]; t[:, i, i]; t[j, :, i]; t[:, j, i]; t[0, :, i]; t[:, 1, i]; t[:, i, 0, j]; x[x > 0]; x[:, m]
t[i[2], :, i]; t[:, i, i[2], j]
"""
EXPRESSIONS = [text.strip() for line in EXPRESSIONS.strip().splitlines() for text in line.split(";")]


def built(function, dynamic=False, **inputs):
    with pir.program_guard(pir.Program()) as program:
        shapes = {name: [-1] * x.ndim if dynamic else x.shape for name, x in inputs.items()}
        for value in function(**{name: pir.data(name, shapes[name], x.dtype) for name, x in inputs.items()}):
            pir.fetch(value)
    program.verify()
    return program


def results(program, **inputs):
    return list(run(program.module, inputs).outputs.values())


def test_expressions_mean_what_they_do_in_paddle():
    def evaluate(paddle=None, **values):
        return [eval(text, values) for text in EXPRESSIONS]

    _, want = from_paddle(evaluate, **INPUTS)
    program = built(evaluate, **INPUTS)
    ours, written = results(program, **INPUTS), in_paddle(program.module, INPUTS)
    for text, got, again, expected in zip(EXPRESSIONS, ours, written.values(), want.values(), strict=True):
        assert_close(got, expected, name=text)
        assert_close(again, expected, name=f"{text}, saved")


def test_numbers_are_exact():
    inputs = {"d": np.array([1.0, 3.0]), "i": np.array([1, -1])}
    big = 2**62 + 1

    def exact(d, i):
        return [d + 0.1, d / 3, 0.1 - d, d * 1e-60, i + big, i * np.array([-big, big]), -(i + big), d * 2j]

    for got, want in zip(results(built(exact, **inputs), **inputs), exact(**inputs), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@st.composite
def indexed(draw):
    """NumPy treats a number beside an array of indices as an array, unlike Paddle, so the two are not mixed."""
    shape = draw(arrays.array_shapes(min_dims=1, max_dims=4, min_side=1, max_side=4))
    if draw(st.booleans()):
        return shape, draw(arrays.basic_indices(shape, allow_newaxis=True))
    index, has_mask = [], draw(st.booleans())
    for size in shape:
        positions = arrays.arrays(
            "int64", st.sampled_from([(1,), (1, 1), (2, 1)]), elements=st.integers(-size, size - 1)
        )
        index += [None] * draw(st.integers(0, 1))
        index.append(draw(arrays.arrays(bool, size) if has_mask else st.slices(size) | positions))
        has_mask = False
    return shape, tuple(index)


@pytest.mark.parametrize("dynamic", [False, True])
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(indexed())
def test_indexing_is_numpys(dynamic, case):
    shape, index = case
    x = floats(*shape)
    part, filled, replaced = np.asarray(x[index]), x.copy(), x.copy()
    new = floats(*part.shape, seed=1)
    filled[index], replaced[index] = 7, new
    program = built(lambda x: [x[index], pir.setitem(x, index, 7), pir.setitem(x, index, new)], dynamic, x=x)
    for got, want in zip(results(program, x=x), [part, filled, replaced], strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    assert dynamic or program.get_output_value_by_name("out0").shape == list(part.shape)
