"""A whole job for Paddle. Its files are read back and run on NumPy; test_paddle_jobs.py runs them in Paddle."""

import json

import numpy as np
import pytest
from pirkit.dialects import PirkitError, pd
from pirkit.dialects.errors import ShapeError
from pirkit.dialects.ir.program import main_function
from pirkit.formats import load, load_weights, parse, save
from pirkit.formats.paddle.job.order import Message, expect_no_deadlock
from pirkit.formats.paddle.job.roles import write_job
from pirkit.formats.paddle.rank.inlined import Unit
from pirkit.formats.paddle.write import writer
from pirkit.runtime import run
from pirkit.runtime.engines.written import WrittenRanks
from pirkit.verify.written import run_written
from plan_cases import draw_case, seeds
from support import Model, apply, assert_same, build, command, floats

pytestmark = pytest.mark.filterwarnings("ignore::pirkit.dialects.errors.PirkitWarning")


def pipeline(schedule="1F1B", dp=2, pp=2, **passes):
    passes[f"pipeline_scheduler_{schedule}"] = {"num_micro_batches": 4} | (
        {"vpp_degree": 2} if "VPP" in schedule else {}
    )
    return {"mesh": {"dp": dp, "pp": pp}, "shard": {"x": ["dp", "_"]}, "pipeline": {"axis": "pp"}, "passes": passes}


def on_numpy(program, inputs, weights, target, steps=2):
    job, texts, _ = write_job(main_function(program), target)
    return run_written(
        program, WrittenRanks(job, {file: parse(text) for file, text in texts.items()}), inputs, weights, steps
    )


def emit(folder, name="mlp_adam", plan=None, *options):
    model = Model(name)
    save(
        apply(model.load(), plan=plan or pipeline(auto_parallel_sharding={"stage": 1, "axis": "dp"})),
        folder / "in.mlir",
    )
    return command(
        "pirkit-opt", folder / "in.mlir", "--params", model.weights, "--emit", "paddle", "-o", folder / "job", *options
    )


@pytest.mark.parametrize("schedule", ["FThenB", "1F1B", "Eager1F1B", "VPP", "ZBH1", "ZBVPP"])
def test_every_schedule_runs_with_sends_that_block(schedule):
    model, target = Model("mlp_sgd"), "gpu" if len(schedule) % 2 else "cpu"
    program = apply(model.load(), plan=pipeline(schedule))
    model.compare(on_numpy(program, model.inputs(), dict(np.load(model.weights)), target, steps=3))


@pytest.mark.parametrize("seed", seeds(0, 150))
def test_a_random_plan_is_written_right(seed):
    case = draw_case(seed)
    program, steps = apply(case.program, plan=case.plan), case.steps_per_update
    for target in ("cpu", "gpu"):
        got, want = (
            on_numpy(program, case.inputs, case.weights, target, steps),
            run(program, case.inputs, case.weights, steps=steps).outputs,
        )
        assert got.keys() == want.keys()
        if "dropout" not in str(case):
            assert_same(got, want, 1e-3 if case.dtype == "float32" else 8e-2)


@pytest.mark.parametrize("seed", [90, 146])
def test_a_rare_plan_is_written_right(seed):
    """Fused attention hands on masks that it has not made; a merged update reads another stage's gradient."""
    test_a_random_plan_is_written_right(seed)


def test_a_recomputed_dropout_has_its_mask_and_each_micro_batch_another():
    def model(x, w):
        hidden = pd.dropout(x @ w, key=1)[0]
        return hidden, pd.tanh(hidden @ w)

    x, w = np.ones((8, 32), "float32"), np.eye(32, dtype="float32")
    program = build(lambda x: model(x, pd.parameter(name="w", shape=w.shape, dtype=w.dtype)), x=x)
    masks = on_numpy(apply(program, plan=pipeline("FThenB")), {"x": x}, {"w": w}, "gpu")["out0"]
    assert len({row.tobytes() for row in masks.reshape(16, 32)}) == 16


def test_sends_that_cross_are_found_before_writing():
    first, second = (Unit("stage0-F0", 0), 1), (Unit("stage1-B0", 1), 0)
    forward, backward = Message(first, 1, ("x#",)), Message(second, 0, ("y#",))
    expect_no_deadlock([[first, forward, backward], [second, forward, backward]])
    with pytest.raises(
        ShapeError, match="deadlock: stage 0 at the transfer from stage0-F0 of micro-batch 1 to stage 1"
    ):
        expect_no_deadlock([[first, forward, backward], [second, backward, forward]])


def test_a_job_whose_sends_cross_is_a_deadlock_when_it_is_checked():
    model = Model("mlp_sgd")
    program = apply(model.load(), plan=pipeline(dp=1))
    job, texts, _ = write_job(main_function(program), "gpu")
    steps = job.roles[1].steps
    early = steps.index(("receive-stage0-F0-to1", 1))
    late = steps.index(("send-stage1-B0-to0", 0))
    steps.insert(late, steps.pop(early))
    ranks = WrittenRanks(job, {file: parse(text) for file, text in texts.items()})
    with pytest.raises(PirkitError, match="(?s)deadlock.*rank 0 waits at .*send_v2.*rank 1 waits at .*send_v2"):
        run_written(program, ranks, model.inputs(), dict(np.load(model.weights)), 1)


def test_ranks_share_programs_and_weights(tmp_path):
    plan = pipeline(auto_parallel_sharding={"stage": 1, "axis": "dp"})
    assert emit(tmp_path, "mlp_adam", plan, "--target", "gpu").returncode == 0
    job, model = json.loads((tmp_path / "job/job.json").read_text()), Model("mlp_adam")
    assert (job["version"], job["world_size"], job["role_of_rank"]) == (1, 4, [0, 1, 0, 1])
    assert all(ring["ring_id"] for role in job["roles"] for ring in role["rings"])
    whole = dict(np.load(model.weights))
    stored = sum(path.stat().st_size for path in (tmp_path / "job/weights").iterdir())
    assert stored < 1.1 * sum(x.nbytes for x in whole.values())
    assert_same(load_weights(tmp_path / "job", load(tmp_path / "job")), whole, 0)
    model.compare(run(tmp_path / "job", model.inputs(), steps=3).outputs)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_only_uneven_shards_part_ranks(target):
    def roles(*shape):
        program = build(lambda x: (pd.sum(pd.tanh(x), axis=[0]), pd.sum(x, axis=[1])), x=floats(*shape))
        lowered = apply(
            program, plan={"mesh": {"a": 4, "b": 2}, "shard": {"x": ["a", "b"], "out0": ["_"], "out1": ["_"]}}
        )
        return write_job(main_function(lowered), target).description.role_of_rank

    assert roles(8, 8) == [0] * 8
    assert roles(16, 1) == ([0, 1] * 4 if target == "gpu" else list(range(8)))


def test_a_new_job_replaces_the_old_one_and_nothing_else(tmp_path):
    assert emit(tmp_path).returncode == 0
    (tmp_path / "job/log").write_text("kept")
    assert emit(tmp_path, "mlp_sgd", {"mesh": {"dp": 2}, "shard": {"x": ["dp", "_"]}}).returncode == 0
    files = sorted(str(path.relative_to(tmp_path / "job")) for path in (tmp_path / "job").rglob("*") if path.is_file())
    assert files == ["job.json", "log", "program.mlir", "programs/0-step.json", "weights/0-0.pdiparams"]
    (tmp_path / "job/job.json").unlink()
    assert "holds other files and no job" in emit(tmp_path).stderr


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda job: (job / "programs/1-stage1-B0.json").unlink(), "1-stage1-B0.json: this file of the job is missing"),
        (lambda job: (job / "weights/0-0.pdiparams").unlink(), "0-0.pdiparams: this file of the job is missing"),
        (lambda job: (job / "job.json").unlink(), "job.json: this file of the job is missing"),
        (lambda job: (job / "program.mlir").write_text("\n" + (job / "program.mlir").read_text()), "has changed since"),
        (lambda job: (job / "job.json").write_text("{"), "job.json: this is not a job"),
        (lambda job: (job / "job.json").write_text('{"format": "pirkit-paddle-job", "version": 2}'), "has version 2"),
    ],
)
def test_a_damaged_job_is_refused_before_any_rank_starts(tmp_path, damage, cause):
    assert emit(tmp_path, "mlp_sgd", pipeline()).returncode == 0
    damage(tmp_path / "job")
    done = command(
        "pirkit-run", tmp_path / "job", "--engine", "paddle", "--inputs", Model("mlp_sgd").folder / "inputs.npz"
    )
    assert done.returncode == 1 and cause in done.stderr


def test_a_launcher_with_other_ranks_is_refused(tmp_path, monkeypatch):
    assert emit(tmp_path, "mlp_sgd", pipeline()).returncode == 0
    monkeypatch.setenv("PADDLE_TRAINER_ID", "1")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    with pytest.raises(PirkitError, match="the launcher started 2 ranks, but the job has 4"):
        run(tmp_path / "job", Model("mlp_sgd").inputs(), engine="paddle")


WRITTEN = {
    "one file": ["-o", "x.json"],
    "one rank": ["--rank", 1, "-o", "x.json"],
    "a job": ["--emit", "paddle", "-o", "x"],
}


@pytest.mark.parametrize("form", WRITTEN)
def test_the_check_runs_what_is_written(tmp_path, monkeypatch, form):
    """A writer that loses a tenth of the learning rate changes no weight by more than 1e-5 of itself."""
    monkeypatch.chdir(tmp_path)

    def step(x):
        w = pd.parameter(name="w", shape=[3], dtype="float32")
        pd.write_back(w - pd.sum(x, axis=[0]) * 1e-5, name="w")
        return pd.tanh(x)

    plan = {} if form == "one file" else {"mesh": {"a": 2}, "shard": {"x": ["a", "_"]}}
    save(apply(build(step, x=floats(4, 3)), plan=plan), "in.mlir")
    spelled = writer.op_text
    with monkeypatch.context() as patch:
        patch.setattr(
            writer,
            "op_text",
            lambda *op: spelled(*op).replace("9.999999747378752e-06", "9e-06").replace("1e-05", "9e-06"),
        )
        done = command("pirkit-opt", "in.mlir", "--check", *WRITTEN[form])
    assert done.returncode == 1 and "writing x" in done.stderr and "changes" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.mlir"]
    assert "read back and run" in command("pirkit-opt", "in.mlir", "--check", *WRITTEN[form]).stderr
