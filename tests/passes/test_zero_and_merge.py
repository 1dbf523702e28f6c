"""ZeRO shards a parameter's whole family, and gradient merge sends nothing between updates, whatever else runs."""

import itertools

import numpy as np
import pytest
from pirkit import pir
from pirkit.dialects import PirkitError
from pirkit.pir import ops
from pirkit.runtime import run
from plan_cases import AMP, FP16, MASTER_GRAD, MERGE, RECOMPUTE, ZERO
from support import apply, assert_close, floats, sent

WIDTH, RANKS = 32, 4
WEIGHTS = {name: floats(WIDTH, WIDTH, seed=seed) / 6 for seed, name in enumerate("abc")}
PARAMETERS = len(WEIGHTS) * WIDTH * WIDTH
INPUTS = {"x": floats(8, WIDTH)}
DATA_PARALLEL = {"mesh": {"dp": RANKS}, "shard": {"x": ["dp", "_"]}}
BF16 = FP16 + '{dtype="bfloat16"}'
LOWER = "spmd-propagate,spmd-lower"


def step(optimizer=None, uses="abc", trained="abc"):
    with pir.program_guard(pir.Program(), pir.Program()) as program:
        x = pir.data("x", [8, WIDTH])
        weights = {name: pir.parameter(name, [WIDTH, WIDTH]) for name in WEIGHTS}
        for name in uses:
            x = ops.tanh(x @ weights[name])
        loss = ops.mean(ops.square(x))
        clip = pir.optimizer.ClipGradByGlobalNorm(1.0)
        (optimizer or pir.optimizer.AdamW(0.1, epsilon=0.1, grad_clip=clip)).minimize(loss, parameters=list(trained))
        pir.fetch(loss, "loss")
    return program.module


def assert_trains_alike(outputs, program, tolerance):
    want = run(program, INPUTS, WEIGHTS).outputs
    for name, start in WEIGHTS.items():
        key = f"state/{name}"
        moved = outputs.get(f"{key}@MASTER", outputs.get(key, start)) - start
        assert_close(moved, want.get(key, start) - start, tolerance, name)


def orders(stage):
    """Gradient merge must follow a pass that adds masters. Any other order goes."""
    passes = [BF16, f"{ZERO}{{stage={stage}}}", MERGE]
    return [order for order in itertools.permutations(passes) if order.index(BF16) < order.index(MERGE)]


@pytest.mark.parametrize(("stage", "order"), [(stage, order) for stage in (1, 2, 3) for order in orders(stage)])
def test_state_and_traffic_do_not_depend_on_the_order_of_passes(stage, order):
    program = step()
    lowered = apply(program, ",".join([*order, LOWER]), DATA_PARALLEL)
    between, updating = (run(lowered, INPUTS, WEIGHTS, steps=steps) for steps in (1, 2))
    assert_trains_alike(updating.outputs, program, 0.05)

    held = {1: 2 + 12 / RANKS + 4, 2: 2 + 16 / RANKS, 3: 18 / RANKS}[stage]
    assert updating.ranks[0]["state_bytes"] / PARAMETERS == pytest.approx(held, abs=0.02)
    ring = PARAMETERS * (RANKS - 1) / RANKS
    traffic = [sent(result.ranks[0]) / ring for result in (between, updating)]
    assert traffic == pytest.approx({1: [0, 4 + 2], 2: [2, 2 + 2], 3: [6, 6]}[stage], abs=0.02)


@pytest.mark.parametrize("late", [BF16, AMP, MASTER_GRAD])
def test_a_pass_that_edits_the_update_is_refused_after_gradient_merge(late):
    with pytest.raises(PirkitError, match="must run before auto-parallel-gradient-merge-pass"):
        apply(step(), f"{MERGE},{late}")


@pytest.mark.parametrize("order", list(itertools.permutations([FP16 + "{init_loss_scaling=64.0}", ZERO])))
def test_loss_scaling_leaves_an_optimizer_that_cannot_skip_sharded(order):
    program = step(pir.optimizer.Momentum(0.5))
    result = run(apply(program, ",".join([*order, LOWER]), DATA_PARALLEL), INPUTS, WEIGHTS)
    assert_trains_alike(result.outputs, program, 0.01)
    assert result.ranks[0]["state_bytes"] / PARAMETERS == pytest.approx(2 + 8 / RANKS, abs=0.02)
    assert sent(result.ranks[0]) / PARAMETERS == pytest.approx(4 * (RANKS - 1) / RANKS, abs=0.02)


def test_stage_3_shards_frozen_weights_too():
    program = step(trained="b")
    result = run(apply(program, plan=DATA_PARALLEL | {"passes": {ZERO: {"stage": 3}}}), INPUTS, WEIGHTS)
    assert_trains_alike(result.outputs, program, 1e-4)
    assert result.ranks[0]["state_bytes"] / WIDTH**2 == pytest.approx((4 + 12 + 4) / RANKS, abs=0.02)


@pytest.mark.parametrize("passes", ["{zero}", AMP + '{{dtype="bfloat16"}},{zero}', "{zero},{recompute}"])
def test_stage_3_keeps_no_whole_weight_for_the_backward_pass(passes):
    def working_bytes(uses):
        pipeline = passes.format(zero=ZERO + "{stage=3}", recompute=RECOMPUTE + '{segments="a"}')
        program = step(pir.optimizer.SGD(0.1), uses, trained=uses)
        rank = run(apply(program, f"{pipeline},{LOWER}", DATA_PARALLEL), INPUTS, WEIGHTS).ranks[0]
        return rank["peak_bytes"] - rank["state_bytes"]

    whole_in_16_bits = 2 * WIDTH**2
    assert working_bytes("abc") - working_bytes("ab") < whole_in_16_bits


def test_an_excluded_parameter_keeps_its_master_whole():
    passes = {FP16: {"dtype": "bfloat16"}, ZERO: {"exclude": ["a"]}}
    rank = run(apply(step(), plan=DATA_PARALLEL | {"passes": passes}), INPUTS, WEIGHTS).ranks[0]
    assert rank["state_bytes"] / WIDTH**2 == pytest.approx(14 + 2 * (2 + 12 / RANKS), abs=0.05)


@pytest.mark.parametrize("precision", [AMP, FP16])
def test_a_tied_weight_has_one_merged_gradient_under_its_own_name(precision):
    program = step(uses="abca")
    passes = {precision: {"init_loss_scaling": 64.0}, MASTER_GRAD: {}, MERGE: {}}
    lowered = apply(program, plan=DATA_PARALLEL | {"passes": passes})
    between = run(lowered, INPUTS, WEIGHTS)
    assert [name for name in sorted(between.outputs) if "MERGE" in name] == [f"state/{n}@GRAD@MERGE" for n in "abc"]
    assert sent(between.ranks[0]) < 20
    assert_trains_alike(run(lowered, INPUTS, WEIGHTS, steps=2).outputs, program, 0.01)


def test_a_sum_of_merged_steps_is_unscaled_and_decayed_once():
    passes = {AMP: {"init_loss_scaling": 64.0}, MERGE: {"k_steps": 2, "avg": False}}
    summed = apply(step(pir.optimizer.SGD(0.5, weight_decay=0.02)), plan={"passes": passes})
    at_twice_the_rate = step(pir.optimizer.SGD(1.0, weight_decay=0.01))
    assert_trains_alike(run(summed, INPUTS, WEIGHTS, steps=2).outputs, at_twice_the_rate, 0.01)


@pytest.mark.parametrize("zero", [{}, {ZERO: {"stage": 1}}], ids=["plain", "zero"])
def test_merge_leaves_state_on_its_sub_mesh(zero):
    plan = DATA_PARALLEL | {"mesh": {"pp": 2, "dp": 2}, "submesh": {"[ab]": {"pp": 0}, "c": {"pp": 1}}}
    program = step()
    lowered = apply(program, plan=plan | {"passes": zero | {MERGE: {}}})
    between, updating = (run(lowered, INPUTS, WEIGHTS, steps=steps) for steps in (1, 2))
    assert_trains_alike(updating.outputs, program, 1e-4)
    held = [rank["state_bytes"] / WIDTH**2 for rank in updating.ranks]
    np.testing.assert_allclose(held, np.array([2, 2, 1, 1]) * (12 if zero else 16), atol=0.1)
    activation = INPUTS["x"].nbytes / 2
    assert all(sent(rank, "pp") < activation + 50 for rank in (*between.ranks, *updating.ranks))
    assert all(sent(rank, "dp") < 20 for rank in between.ranks)


def test_a_count_from_activations_divides_merged_gradients_through_an_einsum():
    with pir.program_guard(pir.Program(), pir.Program()) as built:
        x = pir.data("x", [8, WIDTH])
        for name in WEIGHTS:
            x = ops.tanh(ops.einsum([x, pir.parameter(name, [WIDTH, WIDTH])], "ij,jk->ik")[0])
        kept = (x > 0).astype("float32")
        loss = ops.sum(x * kept) / ops.sum(kept)
        pir.optimizer.SGD(0.5).minimize(loss)
        pir.fetch(loss, "loss")
    plan = DATA_PARALLEL | {"mesh": {"pp": 2, "dp": 2}, "pipeline": {"axis": "pp"}, "passes": {ZERO: {}, MERGE: {}}}
    assert_trains_alike(run(apply(built.module, plan=plan), INPUTS, WEIGHTS, steps=2).outputs, built.module, 1e-4)


@pytest.mark.parametrize("annotated", ["", "a", "abc"])
def test_stage_1_follows_the_placements_of_weights_whether_they_are_asked_for_or_propagated(annotated):
    shard = {"a": ["_", "mp"], "b": ["mp", "_"], "c": ["_", "_"]}
    plan = {"mesh": {"dp": 2, "mp": 2}, "shard": {"x": ["dp", "_"], **{name: shard[name] for name in annotated}}}
    program = step()
    result = run(apply(program, f"{ZERO},{LOWER}", plan), INPUTS, WEIGHTS)
    assert_trains_alike(result.outputs, program, 1e-4)
    weights = (2 if annotated else 3) / 3
    assert result.ranks[0]["state_bytes"] / PARAMETERS == pytest.approx(weights * (4 + 8 / 2), abs=0.02)
