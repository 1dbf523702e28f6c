"""Optimizer sharding in one call, and checkpoints that load on any mesh."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pirkit.distributed as dist
import pytest
from pirkit import pir
from pirkit.dialects.errors import PirkitError, PirkitWarning
from pirkit.formats import load_weights
from pirkit.runtime import run
from pirkit.tools import compile_program
from support import Model, assert_close, assert_same, floats

INPUTS = {"x": floats(6, 8), "y": floats(6, 4)}


def training(seed=0, width=12):
    with pir.program_guard(pir.Program()) as program:
        program.random_seed = seed
        h = pir.ops.tanh(pir.data("x", [6, 8]) @ pir.parameter("w1", [8, width]))
        error = h @ pir.parameter("w2", [width, 4]) * pir.state("gain", [], initializer=1) - pir.data("y", [6, 4])
        pir.fetch(loss := pir.ops.mean(error * error), "loss")
        optimizer = pir.optimizer.AdamW(0.05)
        optimizer.minimize(loss)
    return program, optimizer


def sharded(level, ranks, seed=0):
    program, optimizer = training(seed)
    group = dist.ProcessMesh(range(ranks), ["dp"]).get_group()
    assert dist.group_sharded_parallel(program, optimizer, level, group=group) == (program, optimizer, None)
    return compile_program(program).program, optimizer


def train(program, steps, inputs=INPUTS):
    result = run(program, inputs, steps=steps)
    program.set_state_dict({name[6:]: x for name, x in result.outputs.items() if name.startswith("state/")})
    return result


@pytest.mark.parametrize(("level", "copies"), [("os", 1 + 2 / 4), ("os_g", 1 + 2 / 4), ("p_g_os", 3 / 4)])
def test_each_level_slices_its_state(level, copies):
    result = train(sharded(level, 4)[0], 2)
    assert_same(result.outputs, train(training()[0], 2).outputs)
    assert [rank["state_bytes"] for rank in result.ranks] == [copies * 4 * 12 * (8 + 4) + 4 * 6] * 4


def test_dp_group_splits_the_batch_but_not_the_state():
    mesh, (program, optimizer) = dist.ProcessMesh([[0, 1], [2, 3], [4, 5]], ["replica", "slice"]), training()
    with pytest.raises(PirkitError, match="both lie along 'slice'"):
        dist.group_sharded_parallel(program, None, "os", group=mesh.get_group("slice"), dp_group=mesh.get_group())
    groups = {"group": mesh.get_group("slice"), "dp_group": mesh.get_group("replica")}
    dist.group_sharded_parallel(program, optimizer, "p_g_os", **groups)
    result = train(compile_program(program).program, 2)
    assert_same(result.outputs, train(training()[0], 2).outputs)
    assert {rank["state_bytes"] for rank in result.ranks} == {3 * 4 * 12 * (8 + 4) // 2 + 4 * 6}
    assert any("replica" in entry["axes"] for entry in result.ranks[0]["collectives"])


@pytest.mark.parametrize("spelling", ["name", "value", "layer"])
def test_exclude_layer_keeps_a_parameter_whole(spelling):
    program, group = training()[0], dist.ProcessMesh([0, 1], ["dp"]).get_group()
    products = [op for op in program.global_block().ops if op.name() == "pd_op.matmul"]
    products[0].set_attr("struct_name", "/Head/Linear/")
    products[1].set_attr("struct_name", "/Net/Head_1/")
    entry = {"name": "w2", "value": program.get_parameter_value_by_name("w2"), "layer": "Head"}[spelling]
    with pytest.raises(PirkitError, match="takes layers' class names and parameters"):
        dist.group_sharded_parallel(program, None, "p_g_os", group=group, exclude_layer=[id(program)])
    with pytest.warns(PirkitWarning, match="no parameter is named 'GroupNorm'"):
        dist.group_sharded_parallel(program, None, "p_g_os", group=group, exclude_layer=[entry, "GroupNorm"])
    result = train(compile_program(program).program, 2)
    assert_same(result.outputs, train(training()[0], 2).outputs)
    assert {rank["state_bytes"] for rank in result.ranks} == {3 * 4 * 12 * (8 // 2 + 4) + 4 * 6}


def test_state_is_sliced_within_each_layers_own_mesh():
    grid = dist.ProcessMesh([[0, 1], [2, 3]], ["pp", "dp"])
    with pir.program_guard(pir.Program()) as program:
        h = dist.shard_tensor(pir.data("x", [6, 8]), grid[0], [dist.Shard(0)])
        for mesh in (grid[0], grid[1]):
            w = dist.shard_tensor(pir.parameter(None, [8, 8]), mesh, [dist.Replicate()])
            h = pir.ops.tanh(dist.reshard(h, mesh, [dist.Shard(0)]) @ w)
        pir.optimizer.Adam(0.1).minimize(pir.ops.mean(h))
    want = run(program, INPUTS, steps=2).outputs
    dist.group_sharded_parallel(program, None, "p_g_os")
    result = run(compile_program(program).program, INPUTS, steps=2)
    assert_same(result.outputs, want)
    assert all(0 <= rank["state_bytes"] - 3 * 4 * 64 // 2 <= 20 for rank in result.ranks)


def test_training_continues_unchanged_on_another_mesh(tmp_path):
    want = train(training()[0], 5).outputs
    first, optimizer = sharded("p_g_os", 3)
    train(first, 2)
    dist.save_group_sharded_model(first, tmp_path / "a b", optimizer)
    assert sorted(path.name for path in (tmp_path / "a b").iterdir()) == ["model.pdmodel", "model.pdopt"]

    second, optimizer = training(seed=1)
    mesh = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
    dist.shard_tensor(second.get_parameter_value_by_name("w1"), mesh, [dist.Replicate(), dist.Shard(1)])
    dist.group_sharded_parallel(second, optimizer, "os_g")
    second = compile_program(second).program
    dist.load_group_sharded_model(second, tmp_path / "a b")
    assert_same(train(second, 3).outputs, want | {"loss": want["loss"][2:]})
    assert_same(
        run(second.module, INPUTS, load_weights(tmp_path / "a b/model.pdmodel", second.module), steps=3).outputs,
        want | {"loss": want["loss"][2:]},
    )


@pytest.mark.sweep
def test_a_step_that_paddle_saved_continues_in_a_pipeline(tmp_path):
    model = Model("llama_adamw")
    first, second = (pir.load(model.folder / "model.json", model.weights) for _ in range(2))
    want = run(first, model.inputs(), steps=2).outputs
    with dist.ProcessMesh([0, 1], ["dp"]):
        dist.group_sharded_parallel(first, None, "p_g_os")
    first = compile_program(first).program
    train(first, 1, model.inputs())
    dist.save_group_sharded_model(first, tmp_path, optimizer=True)
    second = compile_program(second, model.folder / "plan_3d.toml").program
    dist.load_group_sharded_model(second, tmp_path)
    for name, got in run(second, model.inputs()).outputs.items():
        assert_close(got, want[name] if name.startswith("state/") else want[name][1], 3e-4, name)


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_save_that_is_cut_short_leaves_one_whole_checkpoint(tmp_path, monkeypatch, renames):
    (program, optimizer), states, replace, done = training(), [], Path.replace, []

    def cut_short(source, target):
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(replace(source, target))

    dist.save_group_sharded_model(program, tmp_path, optimizer)
    states.append(program.state_dict())
    train(program, 1)
    states.append(program.state_dict())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", cut_short)
        dist.save_group_sharded_model(program, tmp_path, optimizer)
    train(program, 1)
    dist.load_group_sharded_model(program, tmp_path)
    assert_same(program.state_dict(), states[renames == 2], 0)
    dist.save_group_sharded_model(program, tmp_path, optimizer)
    assert len(list(tmp_path.iterdir())) == 2


def test_without_the_optimizer_its_state_starts_afresh(tmp_path):
    program, optimizer = training()
    fresh = program.state_dict()
    train(program, 1)
    dist.save_group_sharded_model(program, tmp_path, optimizer)
    program.weights["gain"] = np.array(2, "float32")
    kept = {name: program.weights[name] for name in ("w1", "w2", "gain")}
    dist.save_group_sharded_model(program, tmp_path)
    train(program, 1)
    dist.load_group_sharded_model(program, tmp_path)
    assert_same(program.state_dict(), fresh | kept, 0)
    assert not (tmp_path / "model.pdopt").exists()


@pytest.mark.sweep
def test_paddle_reads_it_and_bfloat16_survives(tmp_path):
    import paddle

    with pir.program_guard(pir.Program()) as program:
        pir.parameter("w", half := floats(2, 3).astype(ml_dtypes.bfloat16))
    dist.save_group_sharded_model(program, tmp_path)
    program.weights.clear()
    dist.load_group_sharded_model(program, tmp_path)
    assert_close(program.weights["w"], half, 0)
    assert_close(paddle.load(str(tmp_path / "model.pdmodel"), return_numpy=True)["w"], half.view(np.uint16))


def test_bad_checkpoints_change_nothing(tmp_path):
    program, optimizer = training()
    dist.save_group_sharded_model(program, tmp_path, optimizer)
    model, wider = (tmp_path / "model.pdmodel").read_bytes(), training(1, width=16)[0]
    before = wider.state_dict()
    with pytest.raises(PirkitError, match="is a file, not a folder"):
        dist.save_group_sharded_model(program, tmp_path / "model.pdopt")
    for cause, file, data in (
        ("but the program needs", "model.pdmodel", model),
        ("of another checkpoint", "model.pdopt", pickle.dumps({})),
        ("model.pdmodel: this is not a whole", "model.pdmodel", model[:99]),
        ("version other than 1", "model.pdmodel", pickle.dumps({"PirkitCheckpoint@@": np.uint8([2])})),
        ("has no 'gain'", "model.pdmodel", pickle.dumps({"PirkitCheckpoint@@": np.uint8([1])})),
    ):
        (tmp_path / file).write_bytes(data)
        with pytest.raises(PirkitError, match=cause):
            dist.load_group_sharded_model(wider, tmp_path)
    assert_same(wider.state_dict(), before, 0)


def test_refusals_of_sharding():
    program, optimizer = training()
    for cause, model, level, group in (
        ("level must be", program, "zero", None),
        ("minimize", pir.Program(), "os", None),
        ("one dimension", program, "os", dist.ProcessMesh([[0, 1], [2, 3]]).get_group()),
    ):
        with pytest.raises(PirkitError, match=cause):
            dist.group_sharded_parallel(model, optimizer, level, group=group)
