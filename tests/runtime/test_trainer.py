"""A run that stops and resumes is the run that never stopped."""

import numpy as np
import pytest
from pirkit import distributed, pir
from pirkit.dialects import PirkitError
from pirkit.runtime import Trainer, run
from pirkit.tools import compile_program
from support import assert_close, assert_same, command, floats

BF16 = {"auto_parallel_fp16": {"dtype": "bfloat16"}}
FP16 = {"auto_parallel_fp16": {"init_loss_scaling": 8.0, "incr_every_n_steps": 2}}
MERGE = {"auto_parallel_gradient_merge_pass": {"k_steps": 2}}
PIPELINE = {"mesh": {"pp": 2}, "pipeline": {"axis": "pp", "stages": [["a"], ["b"]]}}


def model(dropout=0.25):
    """`a` is read at both ends."""
    with pir.program_guard(pir.Program()) as program:
        a, b = pir.parameter("a", floats(4, 6) / 2), pir.parameter("b", floats(6, 6) / 2)
        x = pir.data("x", [8, 4])
        hidden = pir.ops.tanh(x @ a)
        hidden = pir.ops.dropout(hidden, p=dropout)[0] if dropout else hidden
        loss = (pir.ops.matmul(pir.ops.tanh(hidden @ b), a, transpose_y=True) - x).square().mean()
        pir.optimizer.Adam(0.01, epsilon=1e-3).minimize(loss)
        pir.fetch(loss, "loss")
    return program


def split(ways, passes=()):
    return {"mesh": {"dp": ways}, "shard": {"x": ["dp", "_"]}, "passes": dict(passes)}


def compiled(plan):
    return compile_program(model(), plan).program


def batch(step):
    return {"x": floats(8, 4, seed=step)}


def schedule(step):
    return 0.02 / (1 + step)


def train(trainer, until):
    return [trainer.step(batch(step))["loss"] for step in range(trainer.steps, until)]


def test_a_trainer_is_a_loop_of_runs():
    program, losses = model(), []
    with Trainer(program, learning_rate=schedule) as trainer:
        got, state = train(trainer, 3), trainer.state_dict()
    for step in range(3):
        program.weights["learning_rate_0"] = np.float32(schedule(step))
        result = run(program, batch(step))
        program.weights.update(result.state)
        losses.append(result.outputs["loss"])
    assert got == losses
    assert_same(state, program.state_dict(), 0)


def test_each_call_of_run_draws_the_next_mask(tmp_path):
    program = model()
    whole = run(program, batch(0), steps=3)
    for step in range(3):
        result = run(program, batch(0))
        assert result.outputs["loss"] == whole.outputs["loss"][step]
        program.set_state_dict(result.state)
        distributed.save_group_sharded_model(program, tmp_path, True)
        program = distributed.load_group_sharded_model(model(), tmp_path)
    assert "@STEP" not in run(model(0), batch(0)).state


@pytest.mark.parametrize(
    ("first", "second", "tolerance"),
    [
        (split(2, FP16), split(2, FP16), 0),
        (split(2, BF16 | {"auto_parallel_sharding": {"stage": 3, "axis": "dp"}}),) * 2 + (0,),
        (split(2, MERGE), split(4, MERGE), 1e-5),
        (split(2), PIPELINE | {"passes": {"auto_parallel_sync_shared_params": {}}}, 1e-5),
        (PIPELINE | {"passes": {"auto_parallel_sync_shared_params": {}}}, split(4), 1e-5),
    ],
    ids=["loss scale", "sliced masters", "between merged steps", "into tied copies", "out of tied copies"],
)
@pytest.mark.filterwarnings("error")
def test_resume(first, second, tolerance, tmp_path):
    with Trainer(compiled(first), learning_rate=schedule, seed=-5) as trainer:
        train(trainer, 3)
        trainer.notes["epoch"] = 7
        trainer.save(tmp_path / "at3.npz")
        want, want_state = train(trainer, 6), trainer.state_dict()
    with Trainer(compiled(second).module, tmp_path / "at3.npz", learning_rate=schedule) as trainer:
        assert (trainer.steps, trainer.notes) == (3, {"epoch": 7})
        got, state = train(trainer, 6), trainer.state_dict()
    np.testing.assert_allclose(got, want, rtol=tolerance)
    for name in state.keys() & want_state.keys():
        assert_close(state[name], want_state[name], tolerance, name)


def test_the_command_resumes_in_one_file_with_its_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pir.save(compiled(split(2, FP16)), "step.mlir")
    np.savez("in.npz", **batch(0))
    line = ["pirkit-run", "step.mlir", "--inputs", "in.npz", "--steps"]
    assert command(*line, 4, "--seed", 9, "-o", "whole.npz").returncode == 0
    assert command(*line, 3, "--seed", 9, "-o", "run.npz").returncode == 0
    done = command(*line, 1, "--params", "run.npz", "-o", "run.npz")
    assert (done.returncode, done.stderr) == (0, "")
    whole = dict(np.load("whole.npz"))
    assert_same(dict(np.load("run.npz")), whole | {"loss": whole["loss"][3:]}, 0)


@pytest.mark.parametrize("engine", ["mpi", pytest.param("paddle", marks=pytest.mark.sweep)])
def test_processes_stay_alive_and_read_their_shards(engine, tmp_path):
    plan = split(2, MERGE) | {"shard": {"x": ["dp", "_"], "b": ["_", "dp"]}}
    program = compile_program(model(0.25 * (engine == "mpi")), plan).program
    with Trainer(program, learning_rate=schedule) as trainer:
        train(trainer, 1)
        trainer.save(tmp_path / "at1.npz")
        want, want_state = train(trainer, 4), trainer.state_dict()
    with Trainer(program, tmp_path / "at1.npz", learning_rate=schedule, engine=engine) as trainer:
        with pytest.raises(PirkitError, match="step 1: input 'x' is 3"):
            trainer.step({"x": floats(3)})
        np.testing.assert_allclose(train(trainer, 4), want, rtol=1e-5)
        assert_same(trainer.state_dict(), want_state)
    with pytest.raises(PirkitError, match="the ranks have ended"):
        trainer.step(batch(0))


def test_new_weights_reach_the_ranks_masters():
    with Trainer(compiled(split(2, BF16))) as trainer:
        train(trainer, 1)
        trainer.set_state_dict({"b": floats(6, 6, seed=1)})
        trainer.step(batch(1), learning_rate=0)
        assert_close(trainer.state_dict(["b@MASTER"])["b@MASTER"], floats(6, 6, seed=1), 0)
        with pytest.raises(PirkitError, match="no state 'bb'"):
            trainer.set_state_dict({"bb": floats(6, 6)})
        with pytest.raises(PirkitError, match="learning rate must be"):
            trainer.step(batch(1), learning_rate=float("nan"))


def test_a_parameter_server_job_draws_the_next_mask_too():
    program = compile_program(model(), {"ps": {"trainers": 2, "servers": 1, "mode": "sync"}}).program
    whole = run(program, batch(0), steps=2).outputs["loss"]
    second = run(program, batch(0), run(program, batch(0)).state)
    assert_close(second.outputs["loss"], whole[1], 1e-6)
