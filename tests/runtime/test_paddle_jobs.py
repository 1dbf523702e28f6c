"""Jobs on Paddle's executor and gloo, in ranks that pirkit starts and in those of a launcher."""

import subprocess
import sys

import numpy as np
import pytest
from pirkit.formats import save
from pirkit.runtime import Trainer, run
from pirkit.runtime.engines.processes import LOOPBACK, local_launcher
from plan_cases import draw_case
from processes import free_port
from support import ENV, Model, apply, assert_same, command

MODEL = Model("mlp_adam")


def emitted(folder, schedule="1F1B", dp=1, target="cpu"):
    plan = {"mesh": {"dp": dp, "pp": 2}, "shard": {"x": ["dp", "_"]}}
    chunks = {"vpp_degree": 2} if "VPP" in schedule else {}
    plan["pipeline"] = {"axis": "pp"}
    plan["passes"] = {"fuse": {}, f"pipeline_scheduler_{schedule}": {"num_micro_batches": 4} | chunks}
    plan["passes"] |= {"auto_parallel_sharding": {"stage": 1, "axis": "dp"}} if dp > 1 else {}
    save(apply(MODEL.load(), plan=plan), folder / "in.mlir")
    options = ["--params", MODEL.weights, "--emit", "paddle", "--target", target, "-o", folder / "job"]
    assert command("pirkit-opt", folder / "in.mlir", *options).returncode == 0
    return folder / "job"


def run_command(job):
    options = [
        "--engine",
        "paddle",
        "--inputs",
        MODEL.folder / "inputs.npz",
        "--steps",
        3,
        "-o",
        job.parent / "out.npz",
    ]
    return list(map(str, ["pirkit-run", job, *options]))


def as_slurm_tasks(commands):
    """Gives each one's status and errors."""
    shared = ENV | {"SLURM_STEP_NUM_TASKS": str(len(commands)), "PADDLE_MASTER": f"127.0.0.1:{free_port()}"}
    ranks = [
        subprocess.Popen(line, env=shared | {"SLURM_PROCID": str(rank)}, stderr=subprocess.PIPE, text=True)
        for rank, line in enumerate(commands)
    ]
    try:
        return [(rank.communicate(timeout=240)[1], rank.returncode)[::-1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_launched_ranks_run_a_pipeline_and_the_first_writes(tmp_path):
    assert [status for status, _ in as_slurm_tasks([run_command(emitted(tmp_path))] * 2)] == [0, 0]
    MODEL.compare(dict(np.load(tmp_path / "out.npz")))


@pytest.mark.sweep
@pytest.mark.parametrize("schedule", ["FThenB", "1F1B", "Eager1F1B", "VPP", "ZBH1", "ZBVPP"])
def test_every_schedule_gives_paddles_one_process_results(tmp_path, schedule):
    job = emitted(tmp_path, schedule, dp=1 + (schedule == "1F1B"))
    MODEL.compare(run(job, MODEL.inputs(), steps=3, engine="paddle").outputs)


@pytest.mark.sweep
@pytest.mark.parametrize("launcher", ["paddle", "mpiexec"])
def test_a_real_launcher_runs_the_job(tmp_path, launcher):
    options = ["--ips", "127.0.0.1", "--host", "127.0.0.1", "--start_port", str(free_port()), "--nproc_per_node", "2"]
    paddles = [sys.executable, "-m", "paddle.distributed.launch", *options, "--log_dir", str(tmp_path / "log")]
    line = [*(paddles if launcher == "paddle" else local_launcher(2)), *run_command(emitted(tmp_path))]
    subprocess.run(line, env=ENV | LOOPBACK, check=True, timeout=240)
    MODEL.compare(dict(np.load(tmp_path / "out.npz")))


@pytest.mark.sweep
def test_a_rank_that_cannot_read_its_weights_stops_the_other(tmp_path):
    job = emitted(tmp_path)
    (job / "weights/0-0.pdiparams").write_bytes(b"\0" * 10)
    (first, said), (second, also) = as_slurm_tasks([run_command(job)] * 2)
    assert first == second == 1 and "Traceback" not in said + also
    assert "0-0.pdiparams: cannot read" in said + also and "another rank has stopped" in said + also


@pytest.mark.sweep
def test_a_trainer_steps_saves_and_resumes_on_a_job(tmp_path):
    job = emitted(tmp_path)
    with Trainer(job, engine="paddle") as trainer:
        losses = [trainer.step(MODEL.inputs())["loss"] for _ in range(2)]
        trainer.save(tmp_path / "saved.npz")
    with Trainer(job, tmp_path / "saved.npz", engine="paddle") as trainer:
        losses.append(trainer.step(MODEL.inputs())["loss"])
    np.testing.assert_allclose(losses, np.load(MODEL.folder / "expected.npz")["loss"], rtol=1e-4)


@pytest.mark.sweep
def test_a_job_for_gpus_says_so_where_there_is_none(tmp_path):
    done = command(*run_command(emitted(tmp_path, target="gpu")))
    assert done.returncode == 1 and "the job is for GPUs, but this Paddle sees none" in done.stderr


def is_small(case):
    """Paddle's CPU build has few 16-bit kernels, and draws other random numbers."""
    return case.dtype == "float32" and np.prod(list(case.plan["mesh"].values())) <= 4 and "dropout" not in str(case)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(60))
def test_a_random_plan_runs_in_paddle(seed):
    if not is_small(case := draw_case(seed)):
        pytest.skip("it needs many ranks, 16 bits or random numbers")
    program, steps = apply(case.program, plan=case.plan), case.steps_per_update
    got, want = (
        run(program, case.inputs, case.weights, steps=steps, engine=engine).outputs for engine in ("paddle", "sim")
    )
    assert_same(got, want, 1e-3)
