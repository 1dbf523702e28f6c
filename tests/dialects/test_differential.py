"""Each row of `differential/` gives Paddle's results: whole, split over three ranks, and written back to Paddle.

Every row is tried with one seeded split. The sweep (`make sweep`) adds the rows of `differential/sweep/`, and splits
each dimension of each input in turn.
"""

import random

import numpy as np
import pytest
from expressions import DISPUTED_ROWS, IMPOSSIBLE_ROWS, ROWS, SWEEP_ROWS, case_of, splits
from pirkit.dialects.define.definition import OPS
from pirkit.dialects.errors import PirkitError, PirkitWarning
from pirkit.runtime import run
from support import apply, assert_close, floats, in_paddle

pytestmark = pytest.mark.filterwarnings("error::pirkit.dialects.errors.PirkitWarning")
ALL_ROWS = ROWS | SWEEP_ROWS
SCALARS = {"bias", "y", "values"}
"""Attributes that Paddle takes as a number of any kind."""


def expect_paddles(outputs, case):
    unwritten = {f"state/{name}": value for name, value in case.state.items()}
    for name, want in case.expected.items():
        assert_close((unwritten | outputs)[name], want, 3e-4, name)


def check(case, program):
    expect_paddles(run(program, case.inputs, case.parameters, steps=case.steps).outputs, case)


def expect_paddles_attributes(case):
    """Paddle does not check an attribute's kind when it reads a file; with the wrong one it crashes or misreads."""
    for raw in case.document["program"]["regions"][0]["blocks"][0]["ops"] if case.document else ():
        if op := OPS.get("pd_op." + raw["#"].removeprefix("1.").removesuffix("_")):
            saved = {entry["N"]: entry["AT"] for entry in raw["A"]}
            for spec in (spec for spec in op.attributes if not (spec.fed or spec.own or spec.name in SCALARS)):
                assert saved[spec.name]["#"] == spec.kind.tag, (op, spec.name)
                if spec.kind.tag == "0.a_array":
                    assert {item["#"] for item in saved[spec.name]["D"]} <= {spec.kind.item.tag}, (op, spec.name)


@pytest.mark.parametrize("row", [*ROWS, *(pytest.param(row, marks=pytest.mark.sweep) for row in SWEEP_ROWS)])
def test_row_matches_paddle(row):
    case = case_of(ALL_ROWS[row])
    expect_paddles_attributes(case)
    check(case, case.program)
    check(case, apply(case.program, plan=random.Random(ALL_ROWS[row]).choice(splits(case))))
    expect_paddles(in_paddle(apply(case.program, "dce"), case.inputs, case.state, case.steps), case)


@pytest.mark.parametrize("row", DISPUTED_ROWS)
def test_gradient_is_right_where_paddles_is_not(row):
    case = case_of(DISPUTED_ROWS[row])
    ours, step = run(case.program, case.inputs, case.parameters).outputs, 3e-3
    assert_close(ours["out0"], case.expected["out0"], 3e-4)
    direction = {name: floats(*x.shape, seed=5) for name, x in case.inputs.items()}

    def loss(distance):
        moved = {name: x + distance * direction[name] for name, x in case.inputs.items()}
        return np.sin(in_paddle(case.program, moved, case.state)["out0"], dtype=float).sum()

    def slope(outputs):
        return sum((outputs[f"grad/{name}"] * way).sum() for name, way in direction.items())

    measured = (loss(step) - loss(-step)) / (2 * step)
    assert slope(ours) == pytest.approx(measured, rel=0.01)
    assert slope(case.expected) != pytest.approx(measured, rel=0.05)


@pytest.mark.sweep
@pytest.mark.parametrize("row", IMPOSSIBLE_ROWS)
def test_paddle_still_cannot(row):
    expression, _, reason = IMPOSSIBLE_ROWS[row].partition("  # ")
    with pytest.raises(Exception) as caught:  # noqa: B017
        case_of(expression)
    assert not isinstance(caught.value, PirkitError | PirkitWarning)
    assert reason and reason in f"{caught.typename}: {caught.value}"


@pytest.mark.sweep
@pytest.mark.parametrize("row", ALL_ROWS)
def test_row_matches_paddle_however_it_is_split(row):
    case = case_of(ALL_ROWS[row])
    for plan in splits(case):
        try:
            check(case, apply(case.program, plan=plan))
        except Exception as error:
            error.add_note(f"with {plan}")
            raise


@pytest.mark.sweep
@pytest.mark.parametrize("row", ALL_ROWS)
def test_row_matches_paddle_at_any_batch_size(row):
    try:
        case = case_of(ALL_ROWS[row], any_batch=True)
    except (PirkitError, PirkitWarning):
        raise
    except Exception as error:
        pytest.skip(f"Paddle needs a known batch size: {error!r:.80}")
    for program in (case.program, apply(case.program, plan=splits(case)[0])):
        check(case, program)
    expect_paddles(in_paddle(case.program, case.inputs, case.state, case.steps), case)
