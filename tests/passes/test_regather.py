"""With sequence parallelism, a rank keeps only its shard of each block's input."""

import pytest
from pirkit.dialects import pd
from pirkit.runtime import run
from pirkit.tools import compile_program
from pirkit.verify import verify_programs
from small_steps import pipeline, sgd_step
from support import apply, assert_same, floats, sent

LAYERS, WAYS = 4, 4
INPUTS = {"x": floats(2, 64, 8)}
WEIGHTS = {f"{name}{i}": floats(8, 8, seed=i) / 4 for i in range(LAYERS) for name in ("up", "down")}
PLAN = {"mesh": {"mp": WAYS}, "shard": {"up*": ["_", "mp"], "down*": ["mp", "_"]}}
PLAN["activations"] = {"down*": ["_", "mp", "_"]}
ALWAYS = {"regather_activations": {"min_bytes": 0}}


def loss(x, **weights):
    for i in range(LAYERS):
        x = x + pd.tanh(pd.sin(x) @ weights[f"up{i}"]) @ weights[f"down{i}"]
    return pd.mean(pd.square(x))


def test_it_trades_a_gather_for_most_of_an_activation():
    program, whole = sgd_step(loss, INPUTS, WEIGHTS), INPUTS["x"].nbytes
    kept, again = (run(apply(program, plan=PLAN | {"passes": own}), INPUTS, WEIGHTS) for own in ({}, ALWAYS))
    assert_same(again.outputs, kept.outputs, 0)
    others = whole * (WAYS - 1) / WAYS
    assert sent(again.ranks[0]) - sent(kept.ranks[0]) == (LAYERS - 1) * others  # the first input is whole
    assert again.ranks[0]["peak_bytes"] <= kept.ranks[0]["peak_bytes"] - (LAYERS - 2) * others


@pytest.mark.parametrize("schedule", ["1F1B", "ZBH1"])
@pytest.mark.parametrize("passes", [{}, {"auto_parallel_recompute": {"segments": ["*[01]"]}}, {"fuse": {}, "cse": {}}])
def test_with_other_passes(schedule, passes):
    program = sgd_step(loss, INPUTS, WEIGHTS)
    plan = pipeline(schedule, 2, 2, passes | ALWAYS) | PLAN | {"mesh": {"pp": 2, "mp": 2}}
    lowered = apply(program, plan=plan)
    assert_same(run(lowered, INPUTS, WEIGHTS).outputs, run(program, INPUTS, WEIGHTS).outputs)
    assert verify_programs(program, lowered)


@pytest.mark.parametrize(("rows", "times"), [(64, 0), (1 << 18, LAYERS - 1)])
def test_a_plan_does_it_for_large_activations(rows, times):
    program = sgd_step(loss, {"x": floats(2, rows, 8)}, WEIGHTS)
    (done,) = (step for step in compile_program(program, PLAN)[1]["passes"] if "regather" in step["name"])
    assert sum(done["applied"].values()) == times
