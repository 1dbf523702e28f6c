"""What each stage holds, computes and sends."""

import itertools

import pytest
from pirkit.analysis.cost.program import ProgramCost
from pirkit.analysis.cost.timeline import balanced_durations, play
from pirkit.dialects import pd
from pirkit.dialects.ir.program import main_function
from pirkit.passes import new_pass
from pirkit.runtime import run
from small_steps import pipeline, sgd_step
from support import apply, assert_close, assert_same, floats, sent

BF16 = {"auto_parallel_fp16": {"dtype": "bfloat16"}}
COPIES = {"auto_parallel_sync_shared_params": {}}
DATA_PARALLEL = {"shard": {"x": ["dp", "_"]}}


def zero(stage):
    return {"auto_parallel_sharding": {"stage": stage, "axis": "dp"}}


def residual_net(layers, rows=16, width=16, clip=None, any_batch=False):
    def loss(x, **weights):
        for weight in weights.values():
            x = x + pd.tanh(x * pd.rsqrt(pd.mean(pd.square(x), axis=[-1], keepdim=True)) @ weight)
        return pd.mean(pd.square(x))

    inputs, weights = {"x": floats(rows, width)}, {f"w{i}": floats(width, width, seed=i) / 8 for i in range(layers)}
    return sgd_step(loss, inputs, weights, clip, any_batch), inputs, weights


def stage_costs(program, **shapes):
    costs = ProgramCost(main_function(program), shapes)
    return [costs.of(coordinates) for coordinates in costs.representatives()]


def sent_to_stages(cost):
    return sum(message.sent * message.times for message in cost.trace.messages if "pp" in message.axes)


@pytest.mark.parametrize("stage", [1, 3])
def test_masters_stay_with_their_weights(stage):
    program, _, _ = residual_net(4, clip=1)
    plan = pipeline("1F1B", 4, 4, BF16 | zero(stage)) | DATA_PARALLEL | {"mesh": {"dp": 2, "pp": 4}}
    held = [cost.state_bytes for cost in stage_costs(apply(program, plan=plan))]
    assert len(set(held)) == 1 and held[0] >= 3 * 16 * 16


@pytest.mark.parametrize(
    ("segments", "any_batch"),
    [(["w[01]", "w[23]", "w[45]"], False), (["w[012]", "w[345]"], False), (["w[012]", "w[345]"], True)],
    ids=["aligned", "parted", "any_batch"],
)
def test_each_stage_recomputes_its_own_layers(segments, any_batch):
    """Only one activation and its gradient cross each boundary."""
    program, inputs, weights = residual_net(6, any_batch=any_batch)
    lowered = apply(program, plan=pipeline("1F1B", 3, 4, {"auto_parallel_recompute": {"segments": segments}}))
    costs = stage_costs(lowered, x=inputs["x"].shape)
    product = 2 * 16**3
    assert all(6 * product <= cost.trace.flops <= 8 * product for cost in costs)
    assert [sent_to_stages(cost) / inputs["x"].nbytes for cost in costs] == [1, 2, 1]
    assert_same(run(lowered, inputs, weights).outputs, run(program, inputs, weights).outputs)


def test_a_large_table_counts_towards_its_stages_share():
    def loss(ids, table, **weights):
        x = pd.embedding(ids, table)
        for weight in weights.values():
            x = pd.tanh(x @ weight)
        return pd.mean(x)

    weights = {"table": floats(8 * 8, 8)} | {f"w{i}": floats(8, 8) for i in range(24)}
    program = sgd_step(loss, {"ids": floats(4).astype("int64")}, weights)
    costs = stage_costs(apply(program, plan=pipeline("1F1B", 2, 2)))
    for shares in ([cost.state_bytes for cost in costs], [cost.trace.flops for cost in costs]):
        assert max(shares) <= 1.2 * sum(shares) / 2


def test_accumulation_holds_one_copy_of_the_gradients():
    program, inputs, weights = residual_net(8, rows=4, width=64, clip=1)
    lowered = apply(program, plan=pipeline("FThenB", 1, 2) | DATA_PARALLEL | {"mesh": {"dp": 2, "pp": 1}})
    (cost,), rank = stage_costs(lowered), run(lowered, inputs, weights).ranks[0]
    assert cost.peak_bytes == pytest.approx(rank["peak_bytes"], rel=0.01)
    assert rank["peak_bytes"] - rank["state_bytes"] <= 1.3 * sum(weight.nbytes for weight in weights.values())


@pytest.mark.parametrize(
    "passes",
    [{}, zero(2), COPIES, COPIES | BF16 | zero(1), COPIES | BF16 | {"auto_parallel_master_grad_pass": {}}],
    ids=["sent", "zero", "copied", "copied_in_16_bits", "summed_in_32_bits"],
)
def test_a_tied_weights_gradient_is_sent_once(passes):
    def loss(x, tied, first, second):
        return pd.mean(pd.square(pd.matmul(pd.tanh(pd.tanh(x @ tied) @ first) @ second, tied, transpose_y=True)))

    inputs = {"x": floats(8, 64)}
    weights = {"tied": floats(64, 4) / 4, "first": floats(4, 4), "second": floats(4, 4, seed=1)}
    program = sgd_step(loss, inputs, weights, clip=1)
    plan = pipeline("1F1B", 2, 4, passes, stages=[["tied", "first"], ["second"]])
    result = run(apply(program, plan=plan | DATA_PARALLEL | {"mesh": {"dp": 2, "pp": 2}}), inputs, weights)
    assert all(sent(rank, "pp") <= 1.15 * weights["tied"].nbytes for rank in result.ranks)
    got = result.outputs.get("state/tied@MASTER", result.outputs["state/tied"])
    want = run(program, inputs, weights).outputs["state/tied"]
    assert_close(got - weights["tied"], want - weights["tied"], 0.05 if BF16.keys() <= passes.keys() else 2e-5)
    if COPIES.keys() <= passes.keys():
        assert (result.outputs["state/shared_tied"] == result.outputs["state/tied"]).all()


def test_sequence_parallelism_applies_to_each_micro_batch():
    def loss(x, **weights):
        for layer in "01":
            x = x + pd.tanh(x @ weights[f"up{layer}"]) @ weights[f"down{layer}"]
        return pd.mean(pd.square(x))

    inputs = {"x": floats(4, 8, 4)}
    weights = {name: floats(4, 4, seed=i) for i, name in enumerate(["up0", "down0", "up1", "down1"])}
    program = sgd_step(loss, inputs, weights)
    shard = {"x": ["dp", "_", "_"], "up*": ["_", "mp"], "down*": ["mp", "_"]}
    plan = {"mesh": {"dp": 2, "pp": 2, "mp": 2}, "shard": shard, "activations": {"down*": ["dp", "mp", "_"]}}
    result = run(apply(program, plan=pipeline("1F1B", 2, 2) | plan), inputs, weights)
    assert all(any(c["kind"] == "reduce_scatter" for c in rank["collectives"]) for rank in result.ranks)
    assert_same(result.outputs, run(program, inputs, weights).outputs)


def test_the_v_schedule_has_the_least_bubble_in_the_memory_of_1f1b():
    program, _, _ = residual_net(8, rows=256)
    bubbles, peaks = {}, {}
    for name in ("1F1B", "VPP", "ZBH1", "ZBVPP"):
        lowered = apply(program, plan=pipeline(name, 4, 8))
        jobs = ProgramCost(main_function(lowered)).pipeline
        bubbles[name] = play(jobs, balanced_durations(jobs)).bubble
        peaks[name] = max(cost.trace.peak for cost in stage_costs(lowered))
    assert bubbles == pytest.approx({"1F1B": 9 / 33, "VPP": 4.5 / 28.5, "ZBH1": 3 / 27, "ZBVPP": 1.5 / 25.5})
    assert peaks["ZBVPP"] <= 1.1 * peaks["1F1B"] < peaks["VPP"]


def test_the_v_schedule_is_complete_and_bounded_at_any_size():
    for stages, rounds, extra in itertools.product((1, 2, 3, 5), (1, 2, 3, 4), (0, 1, 6)):
        options = {"num_micro_batches": stages + extra, "vpp_degree": rounds}
        for actions in new_pass("pipeline_scheduler_ZBVPP", options).schedule(stages).stages:
            assert len(set(actions)) == len(actions) == 3 * rounds * (stages + extra)
            held = itertools.accumulate({"F": 1, "B": 0, "W": -1}[action.kind] for action in actions)
            assert max(held) <= stages * rounds


def test_w_jobs_gather_no_weights():
    program, inputs, weights = residual_net(4)
    gathered = {}
    for name in ("1F1B", "ZBH1"):
        lowered = apply(program, plan=pipeline(name, 2, 2, zero(3)) | DATA_PARALLEL | {"mesh": {"dp": 2, "pp": 2}})
        result = run(lowered, inputs, weights)
        gathered[name] = sum(c["bytes"] for c in result.ranks[1]["collectives"] if c["kind"] == "all_gather")
    assert gathered["ZBH1"] == gathered["1F1B"] > 0
    assert_same(result.outputs, run(program, inputs, weights).outputs)
