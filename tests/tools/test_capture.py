"""`capture`, against the same layers and optimizers in dynamic mode."""

import json
import subprocess
import sys

import numpy as np
import pytest
from pirkit import pir
from pirkit.formats import load, load_weights
from pirkit.runtime import run
from support import RANK_ENV, assert_close, in_paddle

USUAL = ["AdamW", "Momentum"]
OTHERS = ["SGD", "Lamb", "RMSProp", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam"]


def captured(folder, optimizers):
    """Paddle's tracer can crash in a process that has run other programs."""
    command = [sys.executable, "-m", "captured_layers", folder, *optimizers]
    done = subprocess.run(command, env=RANK_ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return captured(tmp_path_factory.mktemp("captured"), USUAL)


def opened(folder, name):
    program = load(folder / name / "model.json")
    return program, dict(np.load(folder / "inputs.npz")), load_weights(folder / name / "state.npz", program)


def assert_trains_alike(folder, name, runner=lambda *given: run(*given, steps=2).outputs):
    program, inputs, state = opened(folder, name)
    got = {f"state/{key}": value for key, value in state.items()} | runner(program, inputs, state)
    for key, want in np.load(folder / name / "expected.npz").items():
        assert_close(got[key], want, name=f"{name}: {key}")


@pytest.mark.parametrize("name", [*USUAL, "loaded"])
def test_it_goes_on_as_the_optimizer_does(folder, name):
    assert_trains_alike(folder, name)


@pytest.mark.sweep
def test_every_optimizer(tmp_path):
    captured(tmp_path, OTHERS)
    for name in OTHERS:
        assert_trains_alike(tmp_path, name)


def test_paddle_runs_the_step(folder):
    assert_trains_alike(folder, "AdamW", lambda *given: in_paddle(*given, steps=2))


def test_inference_takes_any_batch_and_names_its_results(folder):
    program, inputs, state = opened(folder, "inference")
    assert_close(run(program, {"ids": inputs["ids"]}, state).outputs["logits"], np.load(folder / "logits.npy"))


def test_dropout_draws_a_new_mask_at_each_step(folder):
    assert len(set(run(*opened(folder, "dropout"), steps=3).outputs["loss"].tolist())) == 3


def test_a_16_bit_layer_trains_its_masters(folder):
    """A step of 1e-4 is too small for most bfloat16 numbers."""
    program, inputs, state = opened(folder, "bfloat16")
    weight, master = state["embed.weight"], state["embed.weight_fp32_master_0"]
    assert (weight.dtype.name, master.dtype.name) == ("bfloat16", "float32")
    np.testing.assert_array_equal(master, weight.astype("float32"))
    moved = run(program, inputs, state).outputs["state/embed.weight_fp32_master_0"] - master
    np.testing.assert_allclose(abs(moved), 1e-4, rtol=0.05)


def test_a_lazy_layer_needs_no_weights(folder):
    shapes = {each.name: each.shape for each in pir.load(folder / "lazy/model.json").global_block().all_parameters()}
    assert shapes["middle.0.weight"] == [4, 2**30]
    assert not (folder / "lazy/state.npz").exists()
    assert "initial" in (folder / "lazy/model.mlir").read_text()
    assert np.load(folder / "lazy/buffers.npz")["shift"].tolist() == [0, 1, 2, 3]


REFUSALS = {
    "numpy": "layer middle.0 (ThroughNumpy)",
    "pylayer": "/OwnGradient/",
    "optimizer": "the optimizer OwnOptimizer",
    "argument": "'labels'",
    "no loss": "must return the loss",
    "other parameters": "none of the optimizer's parameters",
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_cannot_be_captured_is_named(folder, case):
    assert REFUSALS[case] in json.loads((folder / "refusals.json").read_text())[case]
    assert not (folder / "refused").exists()
