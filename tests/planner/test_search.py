"""The plans that are found: they fit, compute the same, keep what is fixed, and follow the cluster."""

import json
import math
import tomllib

import pytest
from pirkit import pir
from pirkit.dialects import PirkitError, PirkitWarning
from pirkit.pir import ops
from pirkit.planner import NoPlanFits, find_plan
from pirkit.tools import compile_program
from pirkit.verify import verify_programs
from support import Model, command


def cluster(devices, gib=80, nodes=1, network=200):
    figures = {"device": "A100-80GB", "memory_gib": gib, "node_gbytes_per_s": network}
    return figures | {"devices_per_node": devices, "nodes": nodes}


def step(batch=16, sequence=1024, hidden=4096, layers=2, experts=0, trains=True):
    """A transformer at real sizes, whose parameters are numbered in no order."""
    numbers = (number * 37 % 101 for number in range(1, 101))

    def weight(*shape):
        return ops.parameter(f"p{next(numbers)}", shape, "bfloat16")

    def feed_forward(x):
        if not experts:
            return ops.relu(x @ weight(hidden, 4 * hidden)) @ weight(4 * hidden, hidden)
        routes = pir.data(f"routes{next(numbers)}", [batch, sequence, experts], "bfloat16")
        tokens = routes.matmul(x, transpose_x=True).transpose([1, 0, 2])
        mixed = ops.relu(tokens @ weight(experts, hidden, 4 * hidden)) @ weight(experts, 4 * hidden, hidden)
        return routes @ mixed.transpose([1, 0, 2])

    with pir.program_guard(pir.Program()) as program:
        x = pir.data("x", [batch, sequence, hidden], "bfloat16")
        for _ in range(layers):
            y = ops.rms_norm(x, weight(hidden))[0]
            q, k, v = ((y @ weight(hidden, hidden)).reshape([0, 0, 32, hidden // 32]) for _ in "qkv")
            x = x + ops.flash_attn(q, k, v, causal=True)[0].reshape([0, 0, hidden]) @ weight(hidden, hidden)
            x = x + feed_forward(x)
        loss = x.astype("float32").square().mean()
        if trains:
            pir.optimizer.AdamW(1e-4, multi_precision=True).apply_gradients(pir.append_backward(loss))
        pir.fetch(loss, "loss")
    return program


def sections_of(found):
    return tomllib.loads(found.text)


def compiled(program, found, where):
    """The figures that the search gives are those of the report."""
    result, report = compile_program(program, found.plan, cluster=where, inputs=found.inputs or None)
    assert report["totals"]["fits"]
    assert report["totals"]["step_seconds"] == pytest.approx(found.step_seconds)
    assert report["totals"]["peak_bytes"] <= found.device_bytes <= where["memory_gib"] * 2**30
    return result


def test_with_memory_to_spare_the_batch_is_split():
    plan = sections_of(find_plan(step(batch=64), cluster(4), top=1))
    assert plan["mesh"] == {"dp": 4} and plan["shard"] == {"x": ["dp", "_", "_"]}
    assert "auto_parallel_recompute" not in plan["passes"]


def test_one_sample_is_split_within_and_the_plan_is_equal():
    program, where = step(batch=1, sequence=8192), cluster(4)
    found = find_plan(program, where, top=1)
    assert math.prod(sections_of(found)["mesh"].values()) == 4
    assert verify_programs(program, compiled(program, found, where))


def test_a_slow_network_is_crossed_by_the_pipeline():
    program, where = step(), cluster(2, nodes=2, network=12)
    found = find_plan(program, where, top=1)
    assert list(sections_of(found)["mesh"].items())[0] == ("pp", 2)
    plain = {"mesh": {"dp": 4}, "shard": {"x": ["dp", "_", "_"]}}
    assert found.step_seconds < compile_program(program, plain, cluster=where)[1]["totals"]["step_seconds"] * 0.8
    assert verify_programs(program, compiled(program, found, where))


def test_stacked_experts_get_an_axis():
    program, where = step(layers=1, experts=8), cluster(4)
    found = find_plan(program, where, top=1)
    assert ["ep", "_", "_"] in sections_of(found)["shard"].values()
    compiled(program, found, where)


def test_a_program_that_does_not_train_is_split_to_fit():
    program, where = step(batch=2, sequence=128, trains=False), cluster(4, gib=0.3)
    found = find_plan(program, where, top=1)
    assert "auto_parallel_sharding" not in sections_of(found).get("passes", {})
    assert verify_programs(program, compiled(program, found, where))


@pytest.mark.parametrize(
    ("name", "kib"),
    [
        ("resnet_momentum", 160),
        *(pytest.param(name, 360, marks=pytest.mark.sweep) for name in ("llama_adamw", "gpt_adamw")),
    ],
)
def test_a_tight_plan_gives_paddles_results_within_its_limit(name, kib):
    model, where = Model(name), cluster(4, gib=kib / 2**20)
    found = find_plan(model.load(), where, top=1)
    ranks = model.verify(compiled(model.load(), found, where))
    assert max(rank["peak_bytes"] for rank in ranks) <= kib * 1024


def test_fixed_choices_are_kept_and_the_rest_is_found():
    fixed = {
        "mesh": {"rows": 2},
        "shard": {"p74": ["_", "rows"]},
        "passes": {"pipeline-scheduler-FThenB": {}, "auto_parallel_sharding": {"stage": 3}},
    }
    program, where = step(layers=1), cluster(4)
    found = find_plan(program, where, fixed=fixed, top=1)
    plan = sections_of(found)
    assert plan["mesh"]["rows"] == 2 and math.prod(plan["mesh"].values()) == 4
    assert plan["shard"]["p74"] == ["_", "rows"] and ["rows", "_"] in plan["shard"].values()
    assert plan["passes"]["auto_parallel_sharding"]["stage"] == 3
    assert [name for name in plan["passes"] if "scheduler" in name] == ["pipeline-scheduler-FThenB"]
    compiled(program, found, where)


def test_a_fixed_context_axis_splits_the_sequence():
    plan = sections_of(find_plan(step(layers=1), cluster(2), fixed={"mesh": {"cp": 2}}, top=1))
    assert plan["shard"] == {"x": ["_", "cp", "_"]}


def test_a_batch_that_the_ranks_do_not_divide_is_named():
    found = find_plan(step(batch=7, layers=1), cluster(4), fixed={"mesh": {"dp": 4}}, top=1)
    assert "batch of 7, which is 1 short of 8" in str(found)


def test_dynamic_sizes_are_given_or_assumed_aloud():
    program = Model("mlp").load()
    with pytest.warns(PirkitWarning, match="takes 'x' as 64x"):
        find_plan(program, cluster(2), top=1)
    width = Model("mlp").inputs()["x"].shape[1]
    assert sections_of(find_plan(program, cluster(2), inputs={"x": (1 << 22, width)}, top=1))["mesh"] == {"dp": 2}


def test_when_nothing_fits_the_shortfall_is_true():
    program = step(batch=2, layers=1)
    with pytest.raises(NoPlanFits, match=r"(?s)memory is short by .* What would help: devices of") as raised:
        find_plan(program, cluster(2, gib=1), top=1)
    enough = (2**30 + raised.value.short_bytes) / 2**30 * 1.05
    assert find_plan(program, cluster(2, gib=enough), top=1).device_bytes > 2**30


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"mesh": {"dp": 8}}, "needs 8 devices"),
        ({"mesh": {"mp": 2}, "shard": {"q7": ["mp"]}}, "matches no input"),
        ({"passes": {"fusee": {}}}, "did you mean 'fuse'"),
        (
            {"mesh": {"pp": 4}, "passes": {"pipeline_scheduler_1F1B": {"num_micro_batches": 2}}},
            "a micro-batch for each",
        ),
    ],
)
def test_bad_fixed_choices_are_refused(fixed, message):
    with pytest.raises(PirkitError, match=message):
        find_plan(step(layers=1), cluster(4), fixed=fixed)


def cluster_file(path, **table):
    path.write_text("[cluster]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items()))
    return path


def test_the_command_writes_a_plan_and_its_report(tmp_path):
    model, plan, report = Model("mlp_adam"), tmp_path / "plan.toml", tmp_path / "report.json"
    where = cluster_file(tmp_path / "cluster.toml", **cluster(2))
    done = command("pirkit-plan", model.folder, "--cluster", where, "-o", plan, "--top", 2, "--report", report)
    assert done.returncode == 0 and "compiling #2" in done.stderr
    assert "Predicted" in done.stdout and "slower: " in done.stdout and "others, by estimate" in done.stdout
    assert json.loads(report.read_text())["totals"]["fits"]
    assert command("pirkit-opt", model.folder, "--plan", plan, "--check").returncode == 0
    assert command("pirkit-plan", model.folder, "--cluster", where, "--top", 2).stdout == plan.read_text()


@pytest.mark.parametrize(
    ("table", "message"), [(cluster(2, gib=1e-6), "memory is short by"), ({"device": "Z80"}, "H100-80GB")]
)
def test_the_command_fails_without_a_file(tmp_path, table, message):
    where = cluster_file(tmp_path / "cluster.toml", **table)
    done = command("pirkit-plan", Model("mlp_adam").folder, "--cluster", where, "-o", tmp_path / "plan.toml")
    assert done.returncode == 1 and message in done.stderr
    assert not (tmp_path / "plan.toml").exists()
