"""XLA against Paddle's saved results and against the simulator: models, meshes, passes and bad input."""

import re
import subprocess
import sys
from functools import reduce

import numpy as np
import pytest
from pirkit.dialects import PirkitError, Placement, pd
from pirkit.dialects.define.definition import dist
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.formats import load, load_weights, save
from pirkit.runtime import Trainer, prove, run
from pirkit.runtime.engines.processes import LOOPBACK
from pirkit.spmd.dynamic import selections
from samples import ints
from small_steps import pipeline, sgd_step
from support import ENV, FOLDERS, ROOT, Model, apply, assert_same, build, command, count, floats, megatron

pytest.importorskip("jax")
sweep = pytest.mark.sweep
LOOPS = sorted((ROOT / "tests/formats/loops").glob("*.json"))

WEIGHTS = {"table": floats(7, 4), "up": floats(4, 6), "down": floats(6, 4) / 3, "head": floats(4, 5)}
SHARD = {"ids": ["dp", "_"], "up": ["_", "mp"], "down": ["mp", "_"], "table": ["mp", "_"], "head": ["_", "mp"]}


def loss_of(ids, label, table, up, down, head, dropout=0.0):
    x = pd.embedding(ids, table)
    hidden = pd.tanh(x @ up)
    if dropout:
        hidden = pd.dropout(hidden, p=dropout, mode="upscale_in_train", key=5)[0]
    return pd.mean(pd.cross_entropy_with_softmax((x + hidden @ down) @ head, pd.unsqueeze(label, axis=[-1]))[1])


def batch(size):
    return {"ids": ints(size, 3, below=7), "label": ints(size, 3, below=5)}


def step(size=4, dropout=0.0, **options):
    return sgd_step(lambda **tensors: loss_of(**tensors, dropout=dropout), batch(size), WEIGHTS, **options)


def assert_as_simulated(program, inputs, params={}, tolerance=1e-4, **options):  # noqa: B006
    got = run(program, inputs, params, engine="xla", **options)
    assert_same(got.outputs, run(program, inputs, params, **options).outputs, tolerance)
    return got


@pytest.mark.parametrize("name", [x if x in ("mlp", "control_flow") else pytest.param(x, marks=sweep) for x in FOLDERS])
def test_models_give_paddles_results(name):
    model = Model(name)
    model.verify(model.load(), engine="xla")
    if (model.folder / "inputs2.npz").exists():
        model.verify(model.load(), "2", engine="xla")


def test_uneven_shards_of_a_dynamic_batch_draw_the_simulators_dropout():
    program = apply(step(dropout=0.4, any_batch=True), plan={"mesh": {"dp": 2, "mp": 2}, "shard": SHARD})
    losses = assert_as_simulated(program, batch(3), WEIGHTS, steps=2, seed=2**63 + 1).outputs["loss"]
    assert losses[0] != run(program, batch(3), WEIGHTS).outputs["loss"]


@sweep
@pytest.mark.parametrize(("sizes", "shape"), [((2, 2), (4, 8)), ((2, 2), (3, 5)), ((2, 3), (5, 2))])
def test_every_move_between_placements(sizes, shape):
    placements = [(("a",), ("b",)), (("b",), ("a",)), (("b", "a"), ()), ((), ("b", "a")), ((), ()), (("a", "b"), ())]

    def moves(x):
        reduced = [getattr(pd, kind)(x, axis=[0]) for kind in ("sum", "max", "prod")]
        results = [dist.reshard(y, placement=Placement((("a", "b"),))) for y in reduced]
        results.append(pd.any(pd.cast(pd.relu(x), dtype="bool"), axis=[0]))
        for dims in placements[1:]:
            x = dist.reshard(x, placement=Placement(dims))
            results.append(x)
        return results

    inputs = {"x": floats(*shape)}
    program = apply(build(moves, **inputs), plan={"mesh": dict(zip("ab", sizes)), "shard": {"x": ["a", "b"]}})
    assert count(program, "dist.all_to_all") and (count(program, "dist.permute") or sizes != (2, 2))
    assert_as_simulated(program, inputs)


ZERO = {"auto_parallel_sharding": {"stage": 3, "axis": "dp"}}
ON_TWO = {"mesh": {"dp": 2, "mp": 2}, "shard": SHARD}
PLANS = {
    "pipeline": pipeline("1F1B", 2, 2),
    "sub-meshes": {"mesh": {"pp": 2}, "submesh": {"table": {"pp": 0}, "up": {"pp": 0}, "head": {"pp": 1}}},
    "empty shards": {"mesh": {"dp": 5, "mp": 1}, "shard": SHARD, "passes": ZERO},
    "two axes on one dimension": {"mesh": {"a": 2, "b": 3}, "shard": {"ids": [["b", "a"], "_"], "up": ["a", "b"]}},
    "zero": ON_TWO | {"passes": ZERO | {"fuse_all_reduce": {}}},
    "merge": ON_TWO | {"passes": {"auto_parallel_gradient_merge_pass": {"k_steps": 2}}},
    "uneven micro-batches": pipeline("FThenB", 3, 3) | {"mesh": {"pp": 3, "dp": 2}, "shard": {"ids": ["dp", "_"]}},
    "zero bubble": pipeline("ZBH1", 2, 4, ZERO) | {"mesh": {"dp": 2, "pp": 2, "mp": 2}, "shard": SHARD},
    "interleaved": pipeline("VPP", 2, 2),
    "sharded sub-meshes": {
        "mesh": {"dp": 3, "pp": 2},
        "shard": {"ids": ["dp", "_"], "down": ["pp", "_"]},
        "submesh": {"table": {"pp": 0}, "up": {"pp": 1}, "head": {"pp": 1, "dp": 2}},
    },
    "clusters": ON_TWO | {"passes": {"build_cinn": {}}},
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[sweep] * (i > 1)) for i, x in enumerate(PLANS)])
def test_plans_give_the_simulators_results(name):
    assert_as_simulated(apply(step(dropout=0.2, clip=0.5), plan=PLANS[name]), batch(4), WEIGHTS, steps=3)


@sweep
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision(dtype):
    model = Model("mlp_adam")
    plan = {"mesh": {"dp": 2}, "shard": {"x": ["dp", "_"]}, "passes": {"auto_parallel_fp16": {"dtype": dtype}}}
    program = apply(model.load(), plan=plan)
    weights = load_weights(model.weights, program)
    got, want = (run(program, model.inputs(), weights, steps=3, engine=engine).outputs for engine in ("xla", "sim"))
    np.testing.assert_allclose(got["loss"].astype(float), want["loss"].astype(float), rtol=1e-2)
    assert {name: x.dtype for name, x in got.items()} == {name: x.dtype for name, x in want.items()}


@sweep
def test_the_whole_recipe():
    model = Model("llama_adamw")
    passes = {"fuse": {}, "auto_parallel_recompute": {}, "pipeline_scheduler_1F1B": {"num_micro_batches": 2}} | ZERO
    plan = megatron(gated=True, passes=passes, pipeline={"axis": "pp"}) | {"mesh": {"pp": 2, "dp": 2, "mp": 2}}
    model.verify(apply(model.load(), plan=plan), engine="xla")


def test_a_trainer_keeps_its_state_and_compiles_for_each_batch():
    program, given = step(any_batch=True), {name: x.copy() for name, x in WEIGHTS.items()}
    results = []
    for engine in ("xla", "sim"):
        with Trainer(program, given, engine=engine) as trainer:
            losses = {f"loss{index}": trainer.step(batch(size))["loss"] for index, size in enumerate((2, 5, 2))}
            results.append(losses | dict(trainer.state_dict()))
    assert_same(*results, 1e-4)
    assert_same(given, WEIGHTS, 0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ids, table: pd.embedding(ids, table), "pd_op.embedding: id is outside the table of 7 rows"),
        (lambda ids, table: pd.gather(table, ids), "pd_op.gather: an index is outside a dimension of size 7"),
    ],
)
def test_an_index_out_of_range_is_an_error(function, message):
    inputs = {"ids": np.array([1, 7]), "table": floats(7, 4)}
    with pytest.raises(PirkitError, match=message):
        run(build(function, **inputs), inputs, engine="xla")


@pytest.mark.parametrize(
    "select", [pd.masked_select, lambda x, mask: pd.gather_nd(x, pd.nonzero(pd.any(mask, axis=[1])))]
)
def test_the_mean_of_selected_losses(select):
    def loss(x, w):
        return pd.mean(select(pd.square(x @ w), pd.greater_than(x, pd.full(shape=[], value=1))))

    inputs, weights = {"x": floats(8, 4)}, {"w": floats(4, 4)}
    assert_as_simulated(sgd_step(loss, inputs, weights), inputs, weights)


@pytest.mark.parametrize("rule", [selections.reduce_selected, selections.reduce_selected_rows])
def test_sums_under_a_mask_are_those_of_the_selection(rule):
    assert prove(rule, instances=7).with_backward


def test_recompute_is_not_undone():
    weights, inputs = {f"w{index}": floats(8, 8, seed=index) / 3 for index in range(4)}, {"x": floats(4096, 8)}

    def deep(x, **weights):
        for weight in weights.values():
            x = pd.tanh(pd.tanh(pd.tanh(x @ weight) @ weight) @ weight)
        return pd.mean(x)

    kept = sgd_step(deep, inputs, weights)
    recomputing = apply(kept, plan={"passes": {"auto_parallel_recompute": {"segments": list(weights)}}})
    peaks = [assert_as_simulated(program, inputs, weights).ranks[0]["peak_bytes"] for program in (kept, recomputing)]
    assert peaks[1] < 0.8 * peaks[0]


@sweep
def test_fsdp_does_not_keep_whole_parameters():
    weights, inputs = {f"w{index}": floats(256, 256, seed=index) / 16 for index in range(12)}, {"x": floats(4, 256)}
    whole = sgd_step(lambda x, **own: pd.mean(reduce(lambda x, w: pd.tanh(x @ w), own.values(), x)), inputs, weights)
    program = apply(whole, plan={"mesh": {"dp": 4}, "shard": {"x": ["dp", "_"]}, "passes": ZERO})
    peak = assert_as_simulated(program, inputs, weights).ranks[0]["peak_bytes"]
    assert peak < 0.8 * sum(x.nbytes for x in weights.values())


@pytest.mark.parametrize("name", [pytest.param(x.stem, marks=[sweep] * (x.stem != "grows")) for x in LOOPS])
def test_a_loop_is_compiled_for_each_count_that_an_input_gives(name):
    program = load(ROOT / f"tests/formats/loops/{name}.json")
    with Trainer(program, engine="xla") as trainer:
        for turns in (3, 1):
            inputs = {"x": floats(2, 3), "turns": np.array(turns)}
            assert_same(trainer.step(inputs), run(program, inputs).outputs, 1e-4)


@pytest.mark.filterwarnings("ignore:.*splits nothing")
def test_the_module_names_its_arguments_layers_and_groups(tmp_path):
    from jax.interpreters import mlir

    model = Model("mlp_sgd")
    save(apply(model.load(), plan={"mesh": {"dp": 2, "mp": 2}, "shard": {"x": ["dp", "_"]}}), tmp_path / "step.mlir")
    assert command("pirkit-opt", tmp_path / "step.mlir", "--emit", "stablehlo", "-o", tmp_path / "x").returncode == 0
    text = (tmp_path / "x").read_text()
    with mlir.make_ir_context():
        assert mlir.ir.Module.parse(text).operation.verify()
    for expected in ("inputs['x']", "result['fetches']['loss']", "state['head.weight']", "/Linear", "[[0, 2], [1, 3]]"):
        assert expected in text
    written = len(interface(main_function(model.load())).writes)
    assert text.count("jax.buffer_donor") + text.count("tf.aliasing_output") == written
    assert "custom_call" not in text and ".py" not in text


def test_what_cannot_go_is_named_before_anything_is_written(tmp_path, monkeypatch):
    def refusal(program):
        save(program, tmp_path / "p.mlir")
        done = command("pirkit-opt", tmp_path / "p.mlir", "--emit", "stablehlo", "-o", tmp_path / "x")
        assert done.returncode and not (tmp_path / "x").exists()
        return done.stderr

    message = refusal(build(lambda x: pd.nonzero(x), x=floats(3)))
    assert re.search(r"p.mlir:\d+:\d+: pd_op.nonzero: it cannot go to XLA: the shape .* depends on data", message)
    assert "give an example with --inputs" in refusal(step(any_batch=True))
    monkeypatch.setitem(sys.modules, "jax", None)
    assert "pirkit[xla]" in refusal(step())
    with pytest.raises(PirkitError, match=r"pirkit\[xla\]"):
        run(step(), batch(4), WEIGHTS, engine="xla")


@sweep
def test_check_runs_what_is_written_through_xla(tmp_path):
    folder = Model("mlp").folder
    options = ["--inputs", folder / "inputs.npz", "--check", "--emit", "stablehlo", "-o", tmp_path / "x"]
    assert "XLA gives the same results" in command("pirkit-opt", folder, *options).stderr


@sweep
@pytest.mark.parametrize("ranks", [2, 4])
def test_two_processes_under_mpiexec(tmp_path, ranks):
    program = apply(step(dropout=0.2), plan={"mesh": {"dp": ranks // 2, "mp": 2}, "shard": SHARD})
    save(program, tmp_path / "step.mlir")
    np.savez(tmp_path / "inputs.npz", **batch(4))
    np.savez(tmp_path / "state.npz", **WEIGHTS)
    options = "--inputs inputs.npz --params state.npz --steps 2 --engine xla -o out.npz"
    line = [
        "mpiexec.gforker",
        "-n",
        "2",
        sys.executable,
        "-c",
        "from pirkit.tools.entry import run; run()",
        "step.mlir",
    ]
    done = subprocess.run([*line, *options.split()], cwd=tmp_path, env=ENV | LOOPBACK, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    got, want = np.load(tmp_path / "out.npz"), run(program, batch(4), WEIGHTS, steps=2).outputs
    assert_same({name: got[name] for name in want}, want, 1e-4)
