"""Pipelines, optimizer sharding and gradient merge: each delivers its effect, and together they train as one rank."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pirkit.dialects import PirkitError, pd
from pirkit.dialects.dist.pipeline import Pipeline
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.formats import parse
from pirkit.formats.mlir.text import print_mlir
from pirkit.passes import Action, PassManager, PipelinePass, new_pass
from pirkit.runtime import run
from small_steps import pipeline, sgd_step
from support import ROOT, Model, apply, assert_close, build, command, floats, sent

SCHEDULERS = ["FThenB", "1F1B", "Eager1F1B", "VPP", "ZBH1", "ZBVPP"]
LLAMA = Model("llama_adamw")


def vector(*values):
    return np.array(values, "float32")


@pytest.mark.parametrize(("scheduler", "ticks"), list(zip(SCHEDULERS, [33, 33, 33, 28.5, 27, 25.5])))
def test_timeline_and_activations_in_flight(scheduler, ticks):
    program = Model("mlp_sgd").load()
    step = new_pass(f"pipeline_scheduler_{scheduler}", {"num_micro_batches": 8, "pp_degree": 4})
    report = PassManager([step]).apply(program).reports[0]
    assert report.notes[-1].startswith(f"{ticks} ticks")
    jobs = Model("mlp_sgd").verify(program)[0]["jobs"]
    in_flight = max(itertools.accumulate({"F": 1, "B": -1, "W": 0}[job[0]] for job in jobs))
    assert in_flight == {"FThenB": 8, "1F1B": 4, "Eager1F1B": 7, "VPP": 11, "ZBH1": 4, "ZBVPP": 8}[scheduler]


def test_zero_bubble_defers_the_weights_gradients():
    program = apply(Model("mlp_sgd").load(), plan=pipeline("ZBH1", 2, 2))
    for job in Pipeline.of(main_function(program)).jobs:
        used = {
            result.index for op in job.walk() if op.name == "pd_op.matmul_grad" for result in op.results if result.uses
        }
        assert used == {"B": {0}, "W": {1}}.get(job.kind, set())


@pytest.mark.parametrize("count", [2, 3, 5])
def test_interleaving_takes_any_number_of_micro_batches(count):
    Model("mlp_adam").verify(apply(Model("mlp_adam").load(), plan=pipeline("VPP", 2, count)))


@pytest.mark.parametrize("name", ["gpt", "bert", "mlp", "mlp_uneven", "resnet", "ctr_adam"])
def test_other_models(name):
    Model(name).verify(apply(Model(name).load(), plan=pipeline("1F1B", 2, 3)))


def test_listed_stages_hold_their_own_parameters():
    plan = pipeline("1F1B", 2, 2, stages=[["layers.0.up.*"], ["layers.0.down.*", "layers.1.*", "head.*"]])
    ranks = Model("mlp_sgd").verify(apply(Model("mlp_sgd").load(), plan=plan))
    assert ranks[0]["state_bytes"] == 4 * (32 * 64 + 64 + 1)


def test_the_norm_is_taken_over_all_stages():
    inputs, weights = {"x": np.array([[3], [3]], "float32")}, {"a": vector(4 / 3), "b": vector(1)}
    program = sgd_step(lambda x, a, b: pd.mean(x * a * b), inputs, weights, clip=1)
    got = run(apply(program, plan=pipeline("1F1B", 2, 2, stages=[["a"], ["b"]])), inputs, weights).outputs
    assert_close(weights["a"] - got["state/a"], vector(3 * 0.2))
    assert_close(weights["b"] - got["state/b"], vector(4 * 0.2))


@pytest.mark.parametrize("passes", [{}, {"auto_parallel_sync_shared_params": {}}], ids=["sent", "copied"])
def test_a_tied_weight_steps_by_both_gradients(passes):
    inputs, weights = {"x": np.ones((2, 1), "float32")}, {"tied": vector(5), "gain": vector(1)}
    program = sgd_step(lambda x, tied, gain: pd.mean(x * tied * gain + (x * gain) * tied * 2), inputs, weights)
    lowered = apply(program, plan=pipeline("1F1B", 2, 2, passes, stages=[["tied"], ["gain"]]))
    got = run(lowered, inputs, weights).outputs
    assert got["state/tied"].tolist() == [2] and ("state/shared_tied" in got) == bool(passes)
    if passes:
        assert got["state/shared_tied"].tolist() == [2]
        for state in interface(main_function(lowered)).state.values():
            stages = {use.operation.parent_op().stage for use in state.value.uses}
            assert len(stages) == 1, f"{state.name} is sent"


def test_one_micro_batch_runs_or_says_why_not():
    model = Model("mlp_sgd")
    model.verify(apply(model.load(), plan=pipeline("FThenB", 2, 1)))
    with pytest.raises(PirkitError, match="num_micro_batches is 1, but 2 stages need at least 2"):
        apply(model.load(), plan=pipeline("1F1B", 2, 1))


@pytest.mark.parametrize(
    ("name", "plan", "message"),
    [
        ("resnet_momentum", pipeline("1F1B", 2, 2), r"pd_op.batch_norm in .*local_statistics"),
        ("moe", pipeline("1F1B", 2, 2), r"pd_op.cumsum.*whole batch"),
        ("mlp_sgd", pipeline("1F1B", 2, 2, stages=[["layers.0.*"], ["layers.1.*"]]), r"misses parameter 'head"),
        ("mlp_sgd", pipeline("1F1B", 2, 2, batch_dims={"lable": 0}), r"did you mean 'label'"),
        ("mlp_sgd", pipeline("1F1B", 2, 2, {"pipeline_scheduler_VPP": {}}), r"cannot be used together"),
        ("mlp", {"mesh": {"dp": 2}, "passes": {"auto_parallel_sharding": {}}}, r"no optimizer"),
        ("mlp", {"passes": {"auto_parallel_gradient_merge_pass": {}}}, r"no optimizer"),
        ("mlp_sgd", {"mesh": {"dp": 4}, "passes": {"auto_parallel_sharding": {"degree": 3}}}, r"degree 3"),
    ],
)
def test_refusal_names_the_cause(name, plan, message):
    with pytest.raises(PirkitError, match=message):
        apply(Model(name).load(), plan=plan)


def test_local_statistics_equal_separate_steps_averaged():
    inputs, weights = {"x": floats(8, 3)}, {"a": floats(3), "b": floats(3, seed=1)}

    def loss(x, a, b):
        ones = pd.full(shape=[3], value=1)
        return pd.mean(pd.sin(pd.batch_norm(pd.tanh(x * a), ones, ones, b, b)[0]))

    plan = pipeline("FThenB", 2, 2)
    plan["passes"]["pipeline_scheduler_FThenB"]["local_statistics"] = True
    got = run(apply(sgd_step(loss, inputs, weights), plan=plan), inputs, weights).outputs
    halves = [run(sgd_step(loss, {"x": x}, weights), {"x": x}, weights).outputs for x in np.split(inputs["x"], 2)]
    for name in got:
        assert_close(got[name], (halves[0][name] + halves[1][name]) / 2, name=name)


def test_a_new_schedule_is_a_few_lines_and_is_checked_for_deadlock():
    @dataclass(frozen=True)
    class Backwards(PipelinePass):
        name = "backwards"
        forward_first: bool = True

        def actions(self, stage, stages):
            kinds = "FB" if self.forward_first or stage else "BF"
            return [Action(kind, index) for kind in kinds for index in reversed(range(self.num_micro_batches))]

    program = Model("mlp_sgd").load()
    PassManager([Backwards(2, pp_degree=2)]).apply(program)
    assert Model("mlp_sgd").verify(program)[0]["jobs"] == ["F1", "F0", "B1", "B0"]
    with pytest.raises(PirkitError, match="deadlocks: stage 0 waits at B1, stage 1 waits at F1"):
        PassManager([Backwards(2, pp_degree=2, forward_first=False)]).apply(Model("mlp_sgd").load())
    with pytest.raises(PirkitError, match="once for each micro-batch"):
        parse(print_mlir(program).replace("F1 F0", "F1 F1", 1))


@pytest.mark.parametrize(("stage", "copies", "traffic"), [(1, 1.5, 1), (2, 1.5, 1), (3, 0.75, 1.5)])
def test_sharding_divides_the_state(stage, copies, traffic):
    plan = {
        "mesh": {"dp": 4},
        "shard": {"input_ids": ["dp", "_"]},
        "passes": {"auto_parallel_sharding": {"stage": stage}},
    }
    rank, parameters = LLAMA.verify(apply(LLAMA.load(), plan=plan))[0], 164_992
    assert rank["state_bytes"] <= 1.01 * copies * parameters
    assert sent(rank) <= 1.01 * traffic * 1.5 * parameters


def test_sharding_over_part_of_an_axis():
    model = Model("mlp_adam")
    plan = {"mesh": {"dp": 4}, "shard": {"x": ["dp", "_"]}, "passes": {"auto_parallel_sharding": {"degree": 2}}}
    assert model.verify(apply(model.load(), plan=plan))[0]["state_bytes"] <= 1.01 * 2 * 34_592


def test_merged_gradients_are_clipped_once_and_start_again_from_zero():
    inputs, weights = {"x": np.full((2, 1), 0.8, "float32")}, {"w": vector(0)}
    program = sgd_step(lambda x, w: pd.mean(x * w), inputs, weights, clip=1)
    plan = {
        "mesh": {"dp": 2},
        "shard": {"x": ["dp", "_"]},
        "passes": {"auto_parallel_gradient_merge_pass": {"k_steps": 2}},
    }
    results = [run(apply(program, plan=plan), inputs, weights, steps=steps) for steps in (1, 2, 3, 4)]
    assert_close(np.concatenate([r.outputs["state/w"] for r in results]), vector(0, -0.8, -0.8, -1.6))
    assert_close(np.concatenate([r.outputs["state/w@GRAD@MERGE"] for r in results]), vector(0.8, 0, 0.8, 0))
    assert [len(result.ranks[0]["collectives"]) for result in results] == [1, 2, 1, 2]


def test_the_example_plan_passes_its_check_and_runs_under_mpi(tmp_path):
    folder, lowered = ROOT / "examples/llama_adamw", tmp_path / "out.mlir"
    done = command("pirkit-opt", folder / "model.json", "--plan", folder / "plan_3d.toml", "-o", lowered)
    assert done.returncode == 0, done.stderr
    assert len(LLAMA.verify(parse(lowered.read_text()), engine="mpi")) == 8


def test_check_follows_merged_steps_through_a_pipeline(tmp_path):
    plan = tmp_path / "plan.toml"
    plan.write_text("[mesh]\npp = 2\n[pipeline]\n[passes]\nauto_parallel_gradient_merge_pass = { k_steps = 3 }\n")
    done = command("pirkit-opt", Model("mlp_adam").folder / "model.json", "--plan", plan, "--check")
    assert done.returncode == 0 and "check passed" in done.stderr, done.stderr


@functools.cache
def small_llama():
    import importlib.util

    from pirkit.runtime import Checker

    spec = importlib.util.spec_from_file_location("llama", ROOT / "benchmarks/llama.py")
    llama = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(llama)
    program = llama.llama_step(2, batch=12, sequence=3, hidden=8, heads=4, kv_heads=2, inner=6, vocabulary=10)
    return program, llama.MEGATRON, Checker(program)


@st.composite
def plans(draw):
    mesh = {"dp": draw(st.sampled_from([1, 2, 3])), "mp": draw(st.sampled_from([1, 2]))}
    optional = {
        "fuse": st.just({}),
        "fuse_all_reduce": st.just({}),
        "allreduce_matmul_grad_overlapping": st.just({}),
        "auto_parallel_recompute": st.just({}),
        "auto_parallel_supplement_explicit_dependencies": st.just({}),
        "auto_parallel_sharding": st.fixed_dictionaries({"stage": st.integers(1, 3), "axis": st.just("dp")}),
        "auto_parallel_gradient_merge_pass": st.just({"k_steps": 2}),
    }
    passes = {name: draw(options) for name, options in optional.items() if draw(st.booleans())}
    if scheduler := draw(st.sampled_from([*SCHEDULERS, None])):
        mesh["pp"], passes[f"pipeline_scheduler_{scheduler}"] = 2, {"num_micro_batches": 3}
    return {"mesh": mesh, "passes": passes}


@pytest.mark.sweep
@settings(max_examples=14)
@given(plans())
def test_any_combination_trains_as_one_rank_does(plan):
    program, shard, checker = small_llama()
    merged = 1 + ("auto_parallel_gradient_merge_pass" in plan["passes"])
    got = run(apply(program, plan=plan | {"shard": shard}), checker.inputs, checker.params, steps=2 * merged).outputs
    for name, want in checker.expected.items():
        assert_close(got[name][::merged] if name == "loss" else got[name], want, 2e-4, name)


def test_a_step_that_fetches_nothing_is_cut_too():
    inputs, weights = {"x": floats(4, 3)}, {"a": floats(3, 5), "b": floats(5, 2)}
    program = sgd_step(lambda x, a, b: pd.mean(pd.tanh(pd.tanh(x @ a) @ b)), inputs, weights)
    fetch = interface(main_function(program)).fetches["loss"].op
    fetch.parent.erase_op(fetch)
    result = run(apply(program, plan=pipeline("1F1B", 2, 2)), inputs, weights)
    assert [rank["jobs"] for rank in result.ranks] == [["F0", "F1", "B0", "B1"], ["F0", "B0", "F1", "B1"]]
    for name, want in run(program, inputs, weights).outputs.items():
        assert_close(result.outputs[name], want)


def test_a_loops_counter_is_fetched_once():
    model = Model("control_flow")
    model.verify(apply(model.load(), plan=pipeline("FThenB", 2, 2)))


def test_a_fetch_that_is_a_partial_sum_is_finished_before_it_is_joined():
    def forward(x):
        up, down = (pd.parameter(name=name, shape=w.shape, dtype=w.dtype) for name, w in weights.items())
        return pd.relu(x @ up) @ down

    inputs, weights = {"x": floats(4, 8)}, {"up": floats(8, 16), "down": floats(16, 8)}
    program = build(forward, **inputs)
    plan = pipeline("FThenB", 2, 2) | {"mesh": {"pp": 2, "mp": 2}, "shard": {"up": ["_", "mp"]}}
    got, want = (run(each, inputs, weights).outputs["out0"] for each in (apply(program, plan=plan), program))
    assert_close(got, want)


def test_a_residual_sums_gradient_crosses_a_stage_once():
    def loss(x, a, b, c):
        x = pd.tanh(x @ a)
        return pd.mean(pd.tanh((x + pd.tanh(x @ b)) @ c))

    inputs, weights = {"x": floats(4, 6)}, {name: floats(6, 6, seed=i) for i, name in enumerate("abc")}
    program = sgd_step(loss, inputs, weights)
    result = run(apply(program, plan=pipeline("1F1B", 2, 2, stages=[["a", "b"], ["c"]])), inputs, weights)
    assert [sent(rank) for rank in result.ranks] == [inputs["x"].nbytes] * 2
    assert_close(result.outputs["state/a"], run(program, inputs, weights).outputs["state/a"])
