"""One rank's program for Paddle. The files are read back and run on NumPy; test_engines.py runs them in Paddle."""

import json

import numpy as np
import pytest
from pirkit.dialects import PirkitError, pd
from pirkit.dialects.define.definition import dist
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.formats import load, load_weights, save
from pirkit.runtime import run
from rank_programs import AB, A, B, Local, every_collective, on_each_rank, run_exported
from support import Model, apply, assert_close, build, command, count, floats, megatron

GRID = {"a": 2, "b": 2}


def assert_exports_right(program, folder, inputs, state={}, target="cpu", tolerance=3e-4, shared=(True, False)):  # noqa: B006
    wanted = on_each_rank("sim", program, inputs, state)
    exported = [run_exported(program, folder, inputs, state, target, is_shared) for is_shared in shared]
    for got, want in zip(sum(exported, []), wanted * len(shared), strict=True):
        for name, value in (want.fetches[0] | want.written).items():
            assert_close(got[name], value, tolerance, name)


@pytest.mark.parametrize(
    ("target", "is_shared"),
    [
        ("gpu", True),
        *(pytest.param(*case, marks=pytest.mark.sweep) for case in [("cpu", True), ("cpu", False), ("gpu", False)]),
    ],
)
def test_every_collective_keeps_its_meaning(tmp_path, target, is_shared):
    program, inputs = every_collective()
    assert_exports_right(program, tmp_path, inputs, target=target, tolerance=0, shared=[is_shared])
    own = load(tmp_path / "1.json")
    assert (count(own, "reduce_scatter") > 0, count(own, "all_to_all") > 0) == (target == "gpu",) * 2


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("mlp_uneven", {"mesh": {"a": 2, "b": 3}, "shard": {"x": ["a", "b"]}}),
        ("control_flow", {"mesh": GRID, "shard": {"x": ["a", "b"]}}),
        # Unfused, batch norm has an empty placeholder, which is no empty shard.
        ("resnet_momentum", {"mesh": {"a": 2}, "shard": {"layers.0.a.bn.bias": ["a"]}, "passes": {"fuse": {}}}),
    ],
)
def test_a_lowered_model_keeps_its_results(tmp_path, name, plan):
    model = Model(name)
    program = model.load()
    assert_exports_right(apply(program, plan=plan), tmp_path, model.inputs(), load_weights(model.weights, program))


def test_uneven_and_empty_pieces_get_static_shapes(tmp_path):
    x, w = floats(5, 2), floats(2, 3)
    program = build(lambda x, w: pd.reshape(pd.tanh(x @ w), shape=[5, 3, 1]), x=x, w=w)
    lowered = apply(program, plan={"mesh": {"a": 2, "b": 3}, "shard": {"x": ["a", "b"]}})
    assert_exports_right(lowered, tmp_path, {"x": x, "w": w})
    programs = [main_function(load(tmp_path / f"{rank}.json")) for rank in range(6)]
    assert [interface(own).inputs["x"].meta.shape for own in programs] == [
        (3, 1),
        (3, 1),
        (3, 0),
        (2, 1),
        (2, 1),
        (2, 0),
    ]
    assert not any("?" in str(value.type) for own in programs for op in own.walk() for value in op.results)


def test_the_command_writes_program_weights_and_groups(tmp_path):
    model, lowered = Model("gpt"), tmp_path / "all.mlir"
    save(apply(model.load(), plan=megatron()), lowered)
    done = command("pirkit-opt", lowered, "--params", model.weights, "--rank", 3, "-o", tmp_path / "r.json")
    assert done.returncode == 0, done.stderr
    groups, own = json.loads((tmp_path / "r.groups.json").read_text()), load(tmp_path / "r.json")
    assert (groups["version"], groups["rank"], groups["world_size"]) == (1, 3, 4)
    assert [(group["axes"], group["ranks"]) for group in groups["groups"]] == [(["mp"], [2, 3])]
    assert {op["ring_id"] for op in own.walk() if op.name == "pd_op.all_reduce"} == {groups["groups"][0]["ring_id"]}
    cut = {"shape": [8, 16], "dtype": "int64", "split": [["dp"], []], "piece": [[4, 8], [0, 16]]}
    assert groups["inputs"] == {"input_ids": cut}
    whole, shards = load_weights(model.weights, model.load()), load_weights(tmp_path / "r.pdiparams", own)
    for name, cut in groups["state"].items():
        np.testing.assert_array_equal(shards[name], whole[name][tuple(slice(*span) for span in cut["piece"])])
    assert shards["layers.0.q.weight"].shape == (32, 16)
    with pytest.raises(PirkitError, match="one rank's program"):
        run(own, {"input_ids": model.inputs()["input_ids"][4:]}, shards)


@pytest.mark.parametrize(
    ("pipeline", "arguments", "cause"),
    [
        ("spmd-propagate", ["-p", "dce", "--rank", 0], "annotated for 2 ranks, but not lowered"),
        ("spmd-propagate", ["-p", "dce"], "annotated for 2 ranks, but not lowered"),
        (None, [], "choose one with --rank"),
        (None, ["--rank", 2], "no rank 2: the program has ranks 0 to 1"),
        (None, ["--rank=-1"], "no rank -1"),
        (None, ["--target", "gpu"], "choose one with --rank"),
    ],
)
def test_a_wrong_request_is_refused(tmp_path, pipeline, arguments, cause):
    plan = {"mesh": {"a": 2}, "shard": {"x": ["a"]}}
    save(apply(build(lambda x: pd.tanh(x), x=floats(4)), pipeline, plan), tmp_path / "in.mlir")
    done = command("pirkit-opt", tmp_path / "in.mlir", *arguments, "-o", tmp_path / "out.json")
    assert done.returncode == 1 and cause in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.mlir"]


@pytest.mark.parametrize("dynamic", [(), ["x"]])
def test_replicas_share_a_dropout_mask_and_pieces_do_not(tmp_path, dynamic):
    x = np.ones((8, 32), "float32")
    program = build(
        lambda x: (pd.dropout(x, key=1)[0], pd.dropout(x, key=2)[0], pd.uniform(shape=[9], key=3)), dynamic, x=x
    )
    ranks = run_exported(apply(program, plan={"mesh": GRID, "shard": {"x": ["a", "_"]}}), tmp_path, {"x": x})
    masks = [own["out0"].tobytes() for own in ranks]
    assert masks[0] == masks[1] != masks[2] == masks[3] != ranks[3]["out1"].tobytes()
    assert len({own["out2"].tobytes() for own in ranks}) == 1


def test_a_recomputed_dropout_keeps_its_mask(tmp_path):
    x = np.ones((8, 32), "float32")
    save(build(lambda x: [pd.dropout(x, key=key)[0] for key in (1, 1, 2)], x=x), tmp_path / "model.json")
    outputs = run(load(tmp_path / "model.json"), {"x": x}).outputs
    assert outputs["out0"].tobytes() == outputs["out1"].tobytes() != outputs["out2"].tobytes()


def test_other_random_ops_cannot_be_split(tmp_path):
    local = Local()
    with local.builder:
        local.fetch(pd.bernoulli(local.input((4, 4), ["a", ""]), key=1))
    with pytest.raises(PirkitError, match="bernoulli.*keep its operands replicated"):
        save(local.program(), tmp_path / "r.json", rank=0)


def test_ranks_of_one_ring_cannot_take_different_branches(tmp_path):
    local = Local()
    with local.builder:
        x = local.input((4, 4), ["a", "b"])
        is_first = pd.equal(dist.axis_index(over=A), pd.full(shape=(), value=0, dtype="int64"))
        result = local.branch(is_first, lambda: [dist.all_reduce(x, over=B)], lambda: [x * 2.0])
        local.fetch(dist.all_reduce(result, over=AB))
    program = local.program()
    assert_exports_right(program, tmp_path, local.inputs, target="gpu")
    with pytest.raises(PirkitError, match="share a ring, but differ in this condition"):
        save(program, tmp_path / "r.json", rank=0)


def test_a_broadcast_dynamic_dimension_stops_the_rank(tmp_path):
    program = build(lambda x, y: x + y, ["x", "y"], x=floats(4, 2), y=floats(4, 2))
    lowered = apply(program, plan={"mesh": {"a": 2}, "shard": {"x": ["a", "_"], "y": ["a", "_"]}})
    assert_exports_right(lowered, tmp_path, {"x": floats(4, 2), "y": floats(4, 2)})
    with pytest.raises(PirkitError, match="stack"):
        run_exported(lowered, tmp_path, {"x": floats(4, 2), "y": floats(2, 2)})


@pytest.mark.parametrize(("ones", "reshapes"), [(0, 0), (4, 0), (5, 3)])
def test_a_gather_within_the_cpus_one_ring_is_flattened_only_where_paddle_cannot_slice(tmp_path, ones, reshapes):
    local = Local()
    with local.builder:
        x = local.input((4, 6, *[1] * ones), ["a", "b", *[""] * ones])
        local.fetch(dist.all_gather(x, over=B, dim=1))
        local.fetch(dist.all_reduce(x, over=AB))
    assert_exports_right(local.program(), tmp_path, local.inputs, tolerance=0, shared=[False])
    own = load(tmp_path / "1.json")
    assert [count(own, name) for name in ("all_gather", "reshape", "concat")] == [1, reshapes, 1]
