"""Checkpoints as people have them, and what is said of one that does not fit."""

import json
import pickle

import numpy as np
import pytest
from pirkit import pir
from pirkit.dialects import PirkitError, PirkitWarning
from pirkit.formats.weights.checkpoint import read_checkpoint
from pirkit.formats.weights.stored import StoredTensor, read_region
from pirkit.formats.weights.tensors import write_npz
from pirkit.runtime import Trainer
from pirkit.tools import compile_program
from sample_files import safetensors
from support import assert_close, command, floats

pytestmark = pytest.mark.filterwarnings("error::pirkit.dialects.PirkitWarning")
X = floats(5, 4)
WEIGHTS = {"0.weight": floats(4, 3), "0.bias": floats(3)}


def linear(names=tuple(WEIGHTS), precision=None):
    with pir.program_guard(pir.Program()) as program:
        w, b = (pir.parameter(name, value) for name, value in zip(names, WEIGHTS.values()))
        loss = (pir.data("x", [5, 4]) @ w + b).square().mean()
        pir.optimizer.Adam(0.5).minimize(loss)
        pir.fetch(loss, "loss")
    passes = f'auto_parallel_fp16{{dtype="{precision}"}}' if precision else []
    return compile_program(program, passes=passes).program.module


def state_from(module, *files):
    with Trainer(module, list(files)) as trainer:
        return trainer.state_dict()


@pytest.fixture
def paddle():
    import paddle

    paddle.disable_static()
    return paddle


@pytest.mark.parametrize("own_names", [False, True], ids=["state_dict's names", "Paddle's names"])
@pytest.mark.parametrize("form", ["beside", "nested", "distcp"])
def test_training_goes_on_as_in_paddle(paddle, form, own_names, tmp_path):
    net, schedule = paddle.nn.Sequential(paddle.nn.Linear(4, 3)), paddle.optimizer.lr.StepDecay(0.1, 2, 0.5)
    optimizer = paddle.optimizer.Adam(schedule, parameters=net.parameters())

    def step():
        net(paddle.to_tensor(X)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()

    step(), step()
    path, both = tmp_path / "m.pdparams", {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
    if form == "beside":
        paddle.save(both["model"], str(path))
        paddle.save(both["optimizer"], str(tmp_path / "m.pdopt"))
    elif form == "nested":
        paddle.save(both | {"epoch": 3}, str(path))
    else:
        del both["optimizer"]["LR_Scheduler"]
        paddle.distributed.save_state_dict(both, str(path := tmp_path / "dist"))
    names = [x.name if own_names else key for key, x in net.state_dict().items()]
    with Trainer(linear(names), path, learning_rate=0.05 if form == "distcp" else None) as trainer:
        assert trainer.notes.get("epoch") == (3 if form == "nested" else None)
        assert trainer.steps == (0 if form == "distcp" else 2)
        trainer.step({"x": X})
        step()
        for got, want in zip(trainer.state_dict(names).values(), net.parameters()):
            assert_close(got, want.numpy(), 1e-5)


def save_in_bfloat16(folder, masters):
    """As Paddle's optimizers do with multi_precision. Its CPU kernels cut a float32 short."""
    own = {"0.weight": "linear_7.w_0", "0.bias": "linear_7.b_0"}
    cut = {name: (x.view(np.uint32) >> 16).astype(np.uint16) for name, x in WEIGHTS.items()}
    (folder / "m.pdparams").write_bytes(pickle.dumps(cut | {"StructuredToParameterName@@": own}))
    optimizer = {f"{own[name]}_fp32_master_0_moment1_0": 2 * x for name, x in WEIGHTS.items()}
    optimizer["master_weights"] = {own[name]: (f"{own[name]}_fp32_master_0", x) for name, x in masters.items()}
    (folder / "m.pdopt").write_bytes(pickle.dumps(optimizer))


@pytest.mark.parametrize("files", [["m.pdparams"], ["m.pdopt", "m.pdparams"], ["m.pdparams", "m.pdopt"]])
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_masters_keep_the_bits_that_the_parameters_lost(tmp_path, precision, files):
    save_in_bfloat16(tmp_path, WEIGHTS)
    state = state_from(linear(precision=precision), *(tmp_path / file for file in files))
    for name, want in WEIGHTS.items():
        np.testing.assert_array_equal(state[name + "@MASTER" * bool(precision)], want)
        np.testing.assert_array_equal(state[f"{name}_moment1_0"], 2 * want)


def test_masters_of_another_step_do_not_win(tmp_path):
    save_in_bfloat16(tmp_path, {name: x + 1 for name, x in WEIGHTS.items()})
    with pytest.warns(PirkitWarning, match="m.pdopt: the parameters are of another step.*linear_7.w_0"):
        state = state_from(linear(precision="bfloat16"), tmp_path / "m.pdparams")
    assert_close(state["0.weight@MASTER"], WEIGHTS["0.weight"], 1e-2)


def save_shards(folder):
    for index, (name, x) in enumerate(WEIGHTS.items()):
        (folder / f"part-{index}.safetensors").write_bytes(safetensors({name: x.astype("bfloat16")}))
    files = {name: f"part-{index}.safetensors" for index, name in enumerate(WEIGHTS)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}), "utf-8-sig")
    return folder


def save_distcp(paddle, folder):
    """The weight in two blocks of columns, of which ZeRO has flattened the second and cut it in two."""
    from paddle.distributed.flex_checkpoint.dcp.metadata import LocalTensorIndex, LocalTensorMetadata, Metadata

    w = WEIGHTS["0.weight"].astype("bfloat16").view(np.uint16)
    parts = [((0, 0), (4, 1), None, w[:, :1])]
    parts += [((0, 1), (4, 2), span, w[:, 1:].reshape(-1)[slice(*span)]) for span in [(0, 3), (3, 8)]]
    metadata = Metadata({"0.weight": []}, {}, {})
    for rank, (offset, shape, span, shard) in enumerate(parts):
        local = LocalTensorMetadata(offset, shape, "bfloat16", (4, 3), bool(span), span)
        metadata.state_dict_metadata["0.weight"].append(local)
        metadata.storage_metadata[LocalTensorIndex("0.weight", offset, bool(span), span)] = f"{rank}_0.distcp"
        paddle.save({"0.weight": paddle.to_tensor(shard)}, str(folder / f"{rank}_0.distcp"))
    paddle.save(metadata, str(folder / "0.metadata"))
    return folder / "1_0.distcp"


@pytest.mark.parametrize("form", ["npz", "index", "distcp"])
def test_a_shard_is_read_by_itself(paddle, form, tmp_path):
    whole = WEIGHTS["0.weight"].astype("bfloat16")
    (tmp_path / "npz").write_bytes(write_npz({"0.weight": whole}))
    path = (
        tmp_path / form
        if form == "npz"
        else save_shards(tmp_path)
        if form == "index"
        else save_distcp(paddle, tmp_path)
    )
    stored = pickle.loads(pickle.dumps(read_checkpoint(linear(), [path]).tensors["0.weight"]))
    assert isinstance(stored, StoredTensor)
    if form == "distcp":
        (tmp_path / "2_0.distcp").rename(tmp_path / "away")
        assert read_region(stored, (slice(1, 3), slice(0, 1))).tobytes() == whole[1:3, :1].tobytes()
        (tmp_path / "away").rename(tmp_path / "2_0.distcp")
    for region in [(slice(0, 4), slice(0, 3)), (slice(1, 3), slice(0, 2)), (slice(4, 4), slice(0, 3))]:
        got = read_region(stored, region)
        assert (got.shape, got.dtype, got.tobytes()) == (whole[region].shape, whole.dtype, whole[region].tobytes())


def test_a_missing_part_is_named(paddle, tmp_path):
    (save_shards(tmp_path) / "part-1.safetensors").unlink()
    with pytest.raises(PirkitError, match="'part-1.safetensors', which holds '0.bias', is missing"):
        state_from(linear(), tmp_path)
    save_distcp(paddle, tmp_path).unlink()
    with pytest.raises(PirkitError, match="1_0.distcp: .* missing; it holds part of '0.weight'"):
        state_from(linear(), tmp_path)


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        (WEIGHTS | {"0.weight": floats(3, 4)}, 1, "w: parameter '0.weight' is 3x4 float32, but the program needs"),
        ({"0.weight": floats(4, 3), "0.bais": floats(3)}, 1, "'0.bias' (tensor<3xf32>) is missing; is it '0.bais'"),
        ({"first": WEIGHTS, "second": WEIGHTS}, 1, "both 'first/0.weight' and 'second/0.weight'"),
        ({"ema": WEIGHTS, "model": WEIGHTS}, 0, "warning: w: the program has no state for 'ema/0.weight'"),
        ({"model": WEIGHTS, "epoch": 3}, 0, "warning: w: the program has no use for 'epoch'"),
    ],
)
def test_nothing_is_dropped_in_silence(content, status, message, tmp_path, monkeypatch, recwarn):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w").write_bytes(pickle.dumps(content))
    pir.save(linear(), "step.mlir")
    (tmp_path / "step.pdiparams").unlink()
    np.savez("in.npz", x=X)
    done = command("pirkit-run", "step.mlir", "--inputs", "in.npz", "--params", "w")
    assert done.returncode == status and message in done.stderr, done.stderr


def test_a_foreign_or_damaged_checkpoint_is_refused(tmp_path):
    with pytest.raises(PirkitError, match="none of its tensors, such as 'other'"):
        state_from(linear(), WEIGHTS, {"other": floats(2)})
    data = write_npz(WEIGHTS).replace(WEIGHTS["0.bias"].tobytes(), bytes(12))
    (tmp_path / "w.npz").write_bytes(data)
    with pytest.raises(PirkitError, match="w.npz: cannot read '0.bias'"):
        state_from(linear(), tmp_path / "w.npz")
