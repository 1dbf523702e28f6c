"""The rows of `differential/` give Paddle's results on data at the edges, whole and split.

docs/differences.md explains each row of `differential/edges/differences`, on which they do not.
"""

import random

import numpy as np
import pytest
from edge_data import KINDS, PaddleFails, edge_case, expect_paddles_but_for_nans, known_differences, usual_case
from expressions import ROWS, SWEEP_ROWS, splits
from pirkit.dialects import pd
from pirkit.dialects.errors import PirkitError
from pirkit.runtime import run
from support import apply, assert_same, build, count, floats, from_paddle, in_paddle

ALL_ROWS = ROWS | SWEEP_ROWS
QUICK = {
    "F.avg_pool2d(x, 3, 2, 1), F.interpolate(y, size=[9, 4], mode='bilinear', antialias=True)": ["infinities"],
    "nn.BatchNorm1D(6)(m)": ["batch of 0", "batch of 1"],
    "F.binary_cross_entropy_with_logits(m + 1, p.detach(), pos_weight=v.detach()), paddle.max(p)": ["0-D", "zeros"],
    "V.deform_conv2d(x, y.tile([1, 3, 1, 1])[:, :6], vol[:, :, 0, :3, :1], padding=[1, 0])": ["ties"],
    "paddle.median(m)": ["empty"],
    "[F.grid_sample(x, y[..., :2], padding_mode=pad) for pad in ('border', 'reflection')]": ["ties"],
    "paddle.linalg.vector_norm(s, 0.5, [1, 2])": ["ties"],
}


def check(case, row):
    def expect_paddles(program):
        expect_paddles_but_for_nans(run(program, case.inputs, case.parameters, steps=case.steps).outputs, case)

    expect_paddles(case.program)
    try:
        if plans := splits(case):
            expect_paddles(apply(case.program, plan=random.Random(row).choice(plans)))
    except PirkitError as error:
        if "a dynamic dimension that is split is broadcast here" not in str(error):
            raise


@pytest.mark.parametrize(("row", "kind"), [(row, kind) for row, kinds in QUICK.items() for kind in kinds])
def test_some_rows_at_the_edges(row, kind):
    check(usual_case(row, kind), row)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", ALL_ROWS)
def test_every_row_at_the_edges(place, kind):
    row = ALL_ROWS[place]
    try:
        check(edge_case(row, kind), row)
    except PaddleFails as error:
        pytest.skip(f"Paddle fails: {error}")
    except (AssertionError, PirkitError):
        if any(row.startswith(start) for start in known_differences()[kind]):
            pytest.xfail("a known difference")
        raise


@pytest.mark.parametrize("target", [(0, 0, 2, 2), (0, -1, 2), (0, 0, -1), (0, -1), (-1, 0, 4)])
def test_a_written_reshape_keeps_its_meaning_when_a_size_is_zero(target):
    def model(x):
        unknown = pd.data(name="y", shape=(-1, -1, 4), dtype="float32")
        return pd.reshape(unknown, shape=target), pd.reshape(x, shape=[0, 0, 2, 2])

    program = build(model, dynamic=["x"], x=floats(2, 3, 4))
    for batch, length in [(2, 3), (0, 3), (2, 0)]:
        inputs = {"x": floats(batch, 3, 4), "y": floats(batch, length, 4)}
        assert_same(in_paddle(program, inputs), run(program, inputs).outputs)


def test_paddles_own_target_for_an_empty_tensor_is_read_as_it_means_it():
    x = floats(0, 3, 4)
    program, want = from_paddle(lambda paddle, x: paddle.reshape(x, [0, 0, 2, 2]), x=x)
    assert want["out0"].shape == (0, 0, 2, 2) and count(program, "reshape") == 1
    assert_same(run(program, {"x": x}).outputs, want)
    assert_same(in_paddle(program, {"x": x}), want)


def test_tied_extremes_share_their_gradient_across_ranks():
    x = np.array([[1, 0, 1, 1, 0, 1]], "float32")
    program = build(lambda x: pd.max_grad(x, top := pd.max(x, axis=[1]), top, axis=[1]), x=x)
    split = apply(program, plan={"mesh": {"mp": 3}, "shard": {"x": ["_", "mp"]}})
    assert_same(run(split, {"x": x}).outputs, {"out0": x / 4})


def test_the_slope_of_silu_does_not_cancel_far_out():
    x = np.array([1e9, -1e9], "float32")
    program = build(lambda x: pd.silu_grad(x, pd.silu(x), pd.full_like(x, value=1.0)), x=x)
    assert_same(run(program, {"x": x}).outputs, {"out0": np.array([1, 0], "float32")})
