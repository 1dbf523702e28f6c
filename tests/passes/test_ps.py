"""What the parameter-server passes emit runs, and in sync it equals one process."""

import json
import re

import numpy as np
import pytest
from pirkit import pir
from pirkit.dialects import Builder, PirkitError, PirkitWarning, pd
from pirkit.dialects.ir.program import main_function, new_program
from pirkit.distributed import train_from_dataset
from pirkit.formats import Plan, load_weights, save
from pirkit.passes import PassContext, PassManager, apply_plan, new_pass
from pirkit.passes.registry import BUILT_IN
from pirkit.pir import ops, optimizer
from pirkit.runtime import run
from ps_models import click_model, clicks, in_one_process, job, slow
from support import Model, apply, assert_close, assert_same, command, count
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block

CTR = Model("ctr_adam")
PASSES = [name for name, place in BUILT_IN.items() if place.startswith("ps.")]
BY_NORM = optimizer.ClipGradByGlobalNorm(0.05)
OPTIMIZERS = {
    "sgd": lambda: optimizer.SGD(0.1, grad_clip=optimizer.ClipGradByValue(0.01)),
    "sgd with decay": lambda: optimizer.SGD(0.1, weight_decay=0.1, grad_clip=optimizer.ClipGradByNorm(0.05)),
    "momentum": lambda: optimizer.Momentum(0.1),
    "adagrad": lambda: optimizer.Adagrad(0.1, epsilon=1e-3, grad_clip=BY_NORM),
    "adam": lambda: optimizer.Adam(0.05, epsilon=1e-4, grad_clip=BY_NORM),
    "adamw": lambda: optimizer.AdamW(0.05, epsilon=1e-4),
    "adamax": lambda: optimizer.Adamax(0.05, epsilon=1e-4),
    "lamb": lambda: optimizer.Lamb(0.05, epsilon=1e-4),
}


def assert_equals_one_process(model, trained, batches, **options):
    losses, state = in_one_process(model, batches)
    result = train_from_dataset(trained, batches, model.weights, **options)
    assert_close(result.history["loss"], losses, 1e-4)
    assert_same(result.state, state, 1e-4)
    return result


def roles(ranks):
    return [rank["role"] for rank in ranks]


@pytest.mark.parametrize(("trainers", "servers"), [(3, 2), *slow((2, 1), (1, 3))])
def test_sync_gives_paddles_results(trainers, servers):
    ranks = CTR.verify(job(CTR.load(), trainers=trainers, servers=servers))
    assert roles(ranks) == ["trainer"] * trainers + ["server"] * servers
    assert [rank["state_bytes"] for rank in ranks[:trainers]] == [0] * trainers
    whole = sum(x.nbytes for x in np.load(CTR.weights).values())
    assert all(rank["state_bytes"] < 1.1 * whole / servers for rank in ranks[trainers:])


def test_there_are_eighteen_passes():
    assert len(PASSES) == 18


@pytest.mark.parametrize("name", [name for name in PASSES if "geo" not in name])
def test_each_pass_alone_leaves_a_program_that_gives_the_same_results(name):
    model, batch = click_model(OPTIMIZERS["adam"]), clicks(5)
    rewritten = apply(model.module, f"{name}{{trainers=2 servers=2}}")
    assert_same(run(rewritten, batch, model.weights, steps=2).outputs, run(model, batch, steps=2).outputs, 1e-4)


@pytest.mark.parametrize(
    "name", ["sgd", "adam", *slow("adagrad", "sgd with decay", "momentum", "adamw", "adamax", "lamb")]
)
def test_any_optimizer_on_batches_of_any_size(name):
    model = click_model(OPTIMIZERS[name])
    trained = job(model, trainers=3, servers=2 + len(name) % 2)
    assert count(trained, "ps.distributed_lookup_table") == count(trained, "ps.distributed_push_sparse") == 1
    assert [op["lazy"] for op in trained.walk() if op.name == "ps.sparse_table"] == [name in ("sgd", "adagrad")]
    assert_equals_one_process(model, trained, [clicks(size, size) for size in (7, 2, 1, 6)])


@pytest.mark.parametrize("name", ["mlp_adam", *slow("gpt_adamw", "resnet_momentum")])
def test_other_models(name):
    assert roles(Model(name).verify(job(Model(name).load(), trainers=3))) == ["trainer"] * 3 + ["server"] * 2


def test_a_model_for_inference_reads_its_tables_from_the_servers():
    ranks = Model("ctr").verify(job(Model("ctr").load()))
    assert sum(rank["state_bytes"] for rank in ranks[2:]) == 4 * (256 * 8 + 256 + 64 * 8)


def test_a_table_with_another_reader_stays_dense():
    with pir.program_guard(pir.Program()) as model:
        table = pir.parameter("table", [41, 4])
        scores = ops.embedding(pir.data("ids", [-1, 3], "int64"), table).matmul(table, transpose_y=True)
        optimizer.SGD(0.1).minimize(loss := (scores * scores).mean())
        pir.fetch(loss, "loss")
    assert count(job(model), "ps.distributed_lookup_table") == 0
    assert_equals_one_process(model, job(model), [clicks(5)] * 2)
    with pytest.raises(PirkitError, match="'table' stays dense.*matmul"):
        job(model, tables={"table": {"on_first_use": True}})


def test_ids_that_are_constant_or_come_from_the_table_itself():
    with pir.program_guard(pir.Program()) as model:
        table = pir.parameter("table", [41, 4])
        first = ops.embedding(pir.data("ids", [-1, 3], "int64"), table) + ops.embedding(pir.constant([5, 6, 6]), table)
        second = ops.embedding(ops.argmax(first, axis=2), table)
        optimizer.SGD(0.1).minimize(loss := (first * second).mean())
        pir.fetch(loss, "loss")
    assert count(job(model), "ps.distributed_lookup_table") == 2
    assert_equals_one_process(model, job(model), [clicks(5), clicks(4, 1)])


def test_dropout_draws_as_in_one_process():
    model = click_model(hidden=lambda x: ops.dropout(x, p=0.5)[0])
    want = run(model, clicks(7), steps=3, seed=4).outputs
    assert_same(run(job(model), clicks(7), model.weights, steps=3, seed=4).outputs, want)
    assert np.isfinite(run(job(model, mode="async"), clicks(7), model.weights, steps=3).outputs["loss"]).all()


@pytest.mark.parametrize("passes", slow({"fuse": {}}, {"auto_parallel_recompute": {}}, {"build_cinn": {}}))
def test_other_passes_join_the_plan(passes):
    CTR.verify(job(CTR.load(), passes))


@pytest.mark.parametrize("name", ["adamw", "adam"])
def test_with_ps_gpu_the_trainers_keep_the_dense_parameters_unless_a_norm_ties_them_to_a_table(name):
    model = click_model(OPTIMIZERS[name])
    trained = job(model, use_ps_gpu=True)
    assert count(trained, "ps.pull_gpups_sparse_grad") == 1
    result = assert_equals_one_process(model, trained, [clicks(5), clicks(6)])
    assert (result.ranks[0]["state_bytes"] > 0) == (name == "adamw")


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({"scheduler": "ExponentialDecay", "gamma": 0.5}, lambda epoch: 0.1 * 0.5**epoch),
        ({"scheduler": "NaturalExpDecay", "gamma": 0.5}, lambda epoch: 0.1 * np.exp(-0.5 * epoch)),
        ({"scheduler": "InverseTimeDecay", "gamma": 0.5, "learning_rate": 0.2}, lambda epoch: 0.2 / (1 + 0.5 * epoch)),
        (
            {"scheduler": "NoamDecay", "d_model": 64, "warmup_steps": 2},
            lambda e: min(max(e, 1) ** -0.5, e / 2**1.5) / 8,
        ),
    ],
)
def test_the_servers_decay_the_rate(options, factor):
    model, state = click_model(), {}
    for step in range(7):
        state = run(model, clicks(4), state | {"learning_rate_0": np.float32(factor(step // 2))}).state
    trained = job(model, {"add_lr_decay_table_pass": {**options, "lr_decay_steps": 2}})
    got = run(trained, clicks(4), model.weights, steps=7).state
    assert got.pop("@LR_DECAY_COUNTER@") == 7
    assert_same(got, state)


def startup_of(model):
    block = Block()
    with Builder(block):
        for key, (name, x) in enumerate(model.weights.items()):
            if name == "table":
                value = pd.gaussian(shape=x.shape, mean=0.1, std=0.2, key=key)
            elif x.ndim == 2:
                value = pd.uniform(shape=x.shape, min=0.1, max=0.3, key=key)
            else:
                value = pd.full(shape=x.shape, value=float(x.flat[0]))
            pd.write_back(value, name=name)
    return new_program(block)


@pytest.mark.parametrize("settings", [{"servers": 3}, {"use_ps_gpu": True}])
def test_the_ranks_start_with_the_values_of_one_process(tmp_path, settings):
    model = click_model(OPTIMIZERS["adamw"])
    save(startup := startup_of(model), tmp_path / "startup.mlir")
    trained = job(model, startup=tmp_path / "startup.mlir", **settings)
    assert count(trained, "ps.init_rows") == 1 and count(trained, "gaussian") == 0
    want = run(model, clicks(6), run(startup, seed=3).state, steps=2).outputs
    assert_same(run(trained, clicks(6), steps=2, seed=3).outputs, want, 1e-4)


@pytest.mark.parametrize("name", ["delete_extra_optimizer", "fake_init_ops", "delete_unused_in_startup"])
def test_the_pass_manager_takes_a_startup_program(name):
    model = click_model(OPTIMIZERS["adamw"])
    startup, trained = startup_of(model), model.module.clone()
    PassManager([new_pass(f"{name}_pass")]).apply([trained], [startup])
    assert_same(run(trained, clicks(6)).outputs, run(model, clicks(6), run(startup).state).outputs, 1e-4)


def test_a_startup_program_alone_is_no_job():
    with pytest.raises(PirkitError, match="give a startup program beside its step"):
        apply(startup_of(click_model()), "fake_init_ops_pass")


def test_the_context_may_give_the_mode():
    model, context = click_model(), PassContext()
    context.set_attr("ps_mode", 1)
    PassManager([new_pass("add_listen_and_serv_pass")], context).apply(model)
    assert [op["distributed_mode"] for op in model.module.walk() if op.name == "ps.listen_and_serv"] == ["async"]


@pytest.mark.parametrize("seed", [0, 1, *slow(*range(2, 24))])
def test_any_ops_on_any_devices_equal_the_unsplit_step(seed):
    model, rng = click_model(OPTIMIZERS["adam"]), np.random.default_rng(seed)
    labelled = model.module.clone()
    for op in main_function(labelled).body.block.ops:
        if op.results and op.operands and rng.random() < (0.3, 0.8)[seed % 3 == 2]:
            op.attributes["op_device"] = StringAttr(f"gpu:{rng.integers(3)}")
    settings = [{}, {"mode": "fl", "servers": 0}, {"mode": "fl"}, {"use_ps_gpu": True}][seed % 4]
    result = assert_equals_one_process(model, job(labelled, **settings), [clicks(5), clicks(1, 1)])
    assert len(result.ranks) > 2 + settings.get("servers", 2)


DEEP = {"/CTR/Linear/": "gpu:1", "/CTR/Linear_1/": "gpu:1"}


@pytest.mark.parametrize(
    ("settings", "others"),
    [
        ({"devices": DEEP}, ["heter_worker"] * 2 + ["server"] * 2),
        ({"devices": DEEP, "mode": "fl", "servers": 0}, ["trainer"] * 2),
        *slow(
            ({"devices": {"embed.*": "gpu:0", "up.*": "gpu:1"}, "servers": 1}, ["heter_worker"] * 4 + ["server"]),
            ({"devices": {"history_embed.weight": "gpu:3"}, "mode": "fl"}, ["trainer"] * 2 + ["server"] * 2),
        ),
    ],
)
@pytest.mark.parametrize("engine", ["sim", *slow("mpi")])
def test_split_steps_run_on_separate_ranks_and_give_paddles_results(settings, others, engine):
    assert roles(CTR.verify(job(CTR.load(), **settings), engine=engine)) == ["trainer"] * 2 + others


def test_only_the_cuts_activations_and_their_gradients_cross_between_the_parties():
    a, b = CTR.verify(job(CTR.load(), devices=DEEP, mode="fl", trainers=1, servers=0))
    sent = [[x["bytes"] for x in rank["collectives"] if x["kind"] == "send" and x["bytes"]] for rank in (a, b)]
    assert sent == [[8 * 48 * 4, 8 * 16 * 4], [8 * 16 * 4, 8 * 48 * 4]]
    own = [x.nbytes for name, x in np.load(CTR.weights).items() if name.startswith(("up.", "down.", "learning"))]
    assert b["state_bytes"] == sum(own)


@pytest.mark.sweep
def test_the_workers_regions_run_in_one_process_until_the_trainer_is_split():
    staged = apply(CTR.load(), "split-heter-worker-ops-pass", {"ps": {"devices": DEEP}})
    assert count(staged, "ps.heter_listen_and_serv") == 2 and len(CTR.verify(staged)) == 1
    assert roles(CTR.verify(apply(staged, "split-trainer-ops-pass"))) == ["trainer", "heter_worker"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mode": "asinc"}, "no mode 'asinc'; did you mean 'async'"),
        ({"trainers": 0}, "trainers must be from 1"),
        ({"servers": "2"}, "servers must be a whole number, not '2'"),
        ({"server": 2}, "no setting 'server'; did you mean 'servers'"),
        ({"tables": {"table": {"entry": "probability_entry:1.5"}}}, "'table': the entry 'probability_entry:1.5'"),
        ({"tables": {"tabel": {}}}, "'tabel' matches no table; did you mean 'table'"),
        ({"tables": {"table": {"entry": "show_click_entry:label:lable"}}}, "counts 'lable', which is no input"),
        ({"devices": {"nothing": "gpu:0"}}, "'nothing' matches no layer path and no parameter"),
        ({"devices": {"up.*": "npu"}, "mode": "fl"}, "its device is 'npu'"),
        ({"whole_inputs": ["lable"]}, "'lable' matches no input"),
        ({"passes": {"add_geo_optimizer_pass": {}}}, "it is for mode geo, not sync"),
        ({"startup": "absent.json"}, "absent.json"),
        ({"passes": {"add_lr_decay_table_pass": {"scheduler": "CosineDecay"}}}, "no scheduler 'CosineDecay'"),
        ({"passes": {"auto_parallel_gradient_merge_pass": {"k_steps": 2}}}, "gradient merge"),
        ({"passes": {"pipeline_scheduler_1F1B": {"num_micro_batches": 2}}}, "cannot be used together"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(PirkitError, match=cause):
        job(click_model(), **settings)


def test_the_heterogeneous_pipeline_says_that_it_has_no_micro_batches():
    plan = Plan.of({"ps": {"devices": DEEP}, "passes": {"set_heter_pipeline_opt_pass": {"num_micro_batches": 2}}})
    with pytest.warns(PirkitWarning, match="run each batch whole"):
        reports = apply_plan(CTR.load(), plan)
    assert "run each batch whole" in reports[-1].notes[-1]


def test_without_devices_the_federated_split_has_nothing_to_do():
    (report,) = PassManager([new_pass("split_fl_ops_pass")]).apply(click_model()).reports
    assert report.notes == ["no op is on gpu:1 or gpu:3, so party B has nothing", "nothing to do"]


def test_a_plan_has_a_job_or_a_mesh():
    with pytest.raises(PirkitError, match=r"cannot have \[mesh\] too"):
        Plan.of({"ps": {}, "mesh": {"dp": 2}})


def test_an_op_across_the_batch_needs_sync():
    model = click_model(hidden=lambda x: ops.cumsum(x, axis=0), batch=6)
    assert_equals_one_process(model, job(model), [clicks(6)])
    with pytest.raises(PirkitError, match="cumsum.*needs mode sync"):
        job(model, mode="async")


@pytest.mark.parametrize(("mode", "says"), [("sync", "check passed"), ("async", "not checked: .*'async'")])
def test_check_passes_or_says_that_it_cannot(tmp_path, mode, says):
    (plan := tmp_path / "plan.toml").write_text(f'[ps]\ntrainers = 2\nservers = 2\nmode = "{mode}"\n')
    save(click_model(OPTIMIZERS["adam"]).module, tmp_path / "model.mlir")
    done = command("pirkit-opt", tmp_path / "model.mlir", "--plan", plan, "--check")
    assert done.returncode == (mode != "sync") and re.search(says, done.stderr)


def test_the_commands_take_a_job(tmp_path):
    model, out = Model("ctr"), tmp_path / "job.mlir"
    save(job(model.load()), out)
    files = ["--inputs", model.folder / "inputs.npz", "--params", model.weights, "--stats", tmp_path / "stats.json"]
    assert command("pirkit-run", out, *files, "-o", tmp_path / "out.npz").returncode == 0
    model.compare(dict(np.load(tmp_path / "out.npz")))
    assert len(json.loads((tmp_path / "stats.json").read_text())["ranks"]) == 4
    assert "embed.weight" in command("pirkit-opt", out, "--describe").stdout
    assert "parameter 'head.bias' (tensor<1xf32>) is missing" in command("pirkit-run", out, *files[:2]).stderr
    assert "not for the paddle engine" in command("pirkit-run", out, *files, "--engine", "paddle").stderr
    done = command("pirkit-opt", out, "--rank", 0, "-o", tmp_path / "job.json")
    assert done.returncode == 1 and "not for Paddle's JSON" in done.stderr and not (tmp_path / "job.json").exists()
    assert load_weights(model.weights, job(model.load())).keys() == load_weights(model.weights, model.load()).keys()
