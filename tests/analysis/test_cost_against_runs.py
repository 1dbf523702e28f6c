"""The costs that are worked out from shapes alone, against what a run measures."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pirkit.analysis.cost.program import ProgramCost
from pirkit.analysis.cost.sizes import bytes_of
from pirkit.dialects import Placement, pd
from pirkit.dialects.define.definition import dist
from pirkit.dialects.dist.submeshes import SubMesh, SubMeshAttr
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.formats import load_weights
from pirkit.runtime import run
from pirkit.tools import compile_program
from support import FOLDERS, Model, build, command, floats, megatron, sent

pytestmark = pytest.mark.filterwarnings("ignore::pirkit.dialects.PirkitWarning")


def measured(rank):
    return Counter((c["kind"], tuple(c["axes"]), c["group_size"], c["bytes"]) for c in rank["collectives"])


def assert_holds(report, ranks):
    assert not report["unknown"]
    for own in report["ranks"]:
        real, listed = ranks[own["rank"]], Counter()
        for c in (c for c in report["collectives"] if c["rank"] == own["rank"]):
            listed[c["kind"], tuple(c["axes"]), c["group_size"], c["bytes"]] += c["times"]
        assert +listed == measured(real)
        assert (own["sent"], own["state_bytes"]) == (round(sent(real)), real["state_bytes"])
        assert own["peak_bytes"] == pytest.approx(real["peak_bytes"], rel=0.05)
        assert max(own["memory_curve"]) == pytest.approx(own["peak_bytes"], rel=0.05)
    assert report["totals"]["peak_bytes"] == pytest.approx(max(rank["peak_bytes"] for rank in ranks), rel=0.05)


def assert_every_rank_holds(program, inputs, ranks):
    """Not only those that the report picks."""
    costs = ProgramCost(main_function(program), {name: x.shape for name, x in inputs.items()})
    for number, real in enumerate(ranks):
        cost, listed = costs.of(costs.mesh.coordinates(number)), Counter()
        for m in cost.trace.messages:
            listed[m.kind, m.axes, m.group_size, bytes_of(m.tensor)] += m.times
        assert +listed == measured(real)
        assert cost.peak_bytes == pytest.approx(real["peak_bytes"], rel=0.05)


def plan_for(model, mesh, passes):
    """The batch over dp, and rows and columns of the matrices in turn over mp."""
    state = interface(main_function(model.load())).state
    matrices = {n: p.meta.ndim for n, p in state.items() if p.meta.ndim > 1 and p.op.name == "pd_op.parameter"}
    shard = {name: ["dp"] + ["_"] * (x.ndim - 1) for name, x in model.inputs().items()}
    for index, (name, ndim) in enumerate(matrices.items() if "mp" in mesh else ()):
        shard[name] = ["mp" if dim == index % 2 else "_" for dim in range(ndim)]
    return {"mesh": mesh, "shard": shard, "passes": passes} | ({"pipeline": {"axis": "pp"}} if "pp" in mesh else {})


def zero(stage):
    return {"auto_parallel_sharding": {"stage": stage, "axis": "dp"}}


def schedule(name, count):
    return {f"pipeline_scheduler_{name}": {"num_micro_batches": count}}


BUCKETS, RECOMPUTE = {"auto_parallel_data_parallel_optimization": {}}, {"auto_parallel_recompute": {}}
ANY_MODEL = {
    "data": ({"dp": 2}, {}),
    "fused": ({"dp": 2}, {"fuse": {}, "fuse_all_reduce": {}, "build_cinn": {}}),
    "tensor": ({"dp": 1, "mp": 2}, {}),
    "uneven": ({"dp": 3, "mp": 3}, {}),
    "empty": ({"dp": 11}, {}),
    "amp": ({"dp": 2}, {"auto_parallel_amp": {}}),
    "gpipe": ({"dp": 2, "pp": 2}, schedule("FThenB", 2)),
    "uneven-1f1b": ({"dp": 2, "pp": 2}, schedule("1F1B", 3)),
}
TRAINING = {
    "zero1": ({"dp": 3, "mp": 2}, zero(1) | BUCKETS),
    "zero2": ({"dp": 2}, zero(2) | {"auto_parallel_fp16": {}}),
    "zero3": ({"dp": 3}, zero(3) | BUCKETS),
    "recompute": ({"dp": 2}, RECOMPUTE),
    "merge": ({"dp": 2}, {"auto_parallel_gradient_merge_pass": {"k_steps": 2}}),
    "zero-bubble": ({"dp": 2, "pp": 2}, schedule("ZBH1", 4) | zero(2) | {"fuse": {}, "fuse_all_reduce": {}}),
    "interleaved": ({"dp": 2, "pp": 2}, schedule("VPP", 4) | zero(3) | RECOMPUTE),
}
PLANS = ANY_MODEL | TRAINING
QUICK = {
    "mlp": ["uneven", "uneven-1f1b"],
    "mlp_uneven": ["empty", "gpipe"],
    "mlp_sgd": ["amp", "merge", "recompute", "zero2"],
    "mlp_adam": ["zero1", "zero3", "zero-bubble", "interleaved"],
    **{name: ["fused"] for name in ("bert", "resnet", "mobilenet", "ctr_adam")},
    **{name: ["tensor"] for name in ("gpt", "moe", "ctr")},
    "resnet_momentum": ["data"],
}


def cases():
    for name in (name for name in FOLDERS if name != "control_flow"):
        for label, (mesh, _) in (PLANS if Model(name).is_training else ANY_MODEL).items():
            if "pp" not in mesh or name not in ("moe", "resnet_momentum"):  # these need the whole batch at once
                yield pytest.param(name, label, marks=() if label in QUICK.get(name, ()) else pytest.mark.sweep)


def check_model(model, plan, steps=None):
    program, report = compile_program(model.load(), plan, inputs=model.inputs())
    ranks = run(program, model.inputs(), load_weights(model.weights, program), steps=steps).ranks
    assert_holds(report, ranks)
    assert_every_rank_holds(program, model.inputs(), ranks)
    assert report["totals"]["sent"] == round(max(map(sent, ranks)))


@pytest.mark.parametrize(("name", "label"), list(cases()))
def test_figures_equal_a_run(name, label):
    model = Model(name)
    check_model(model, plan_for(model, *PLANS[label]), steps=2 if label == "merge" else None)


def test_the_commands_agree_on_a_program_that_is_already_lowered(tmp_path):
    folder = Model("llama_adamw").folder
    lowered, first, second, stats = (tmp_path / name for name in ("out.mlir", "a.json", "b.json", "stats.json"))
    assert not command("pirkit-opt", folder, "--plan", folder / "plan_3d.toml", "--report", first, "-o", lowered).stderr
    assert not command("pirkit-opt", lowered, "--report", second).stderr
    tensors = ["--inputs", folder / "inputs.npz", "--params", folder / "state.npz"]
    assert not command("pirkit-run", lowered, *tensors, "--stats", stats).stderr
    first, second, stats = (json.loads(path.read_text()) for path in (first, second, stats))
    assert_holds(first, stats["ranks"])
    assert first["totals"] == second["totals"] and "already lowered" in second["notes"][0] and not first["notes"]


def test_layers_on_sub_meshes():
    plan = megatron(dp=1) | {"submesh": {"layers.0.*": {"pp": 0}, "layers.1.*": {"pp": 2}}}
    check_model(Model("gpt"), plan | {"mesh": {"pp": 4, **plan["mesh"]}})


SIZES = {"a": 2, "b": 3, "c": 2}


@st.composite
def sites(draw):
    """Each axis splits a dimension, has a fixed position, or is idle."""
    roles = {axis: draw(st.sampled_from([0, 1, "on", None])) for axis in draw(st.permutations(list(SIZES)))}
    home = {axis: draw(st.integers(0, SIZES[axis] - 1)) for axis, role in roles.items() if role == "on"}
    return Placement(tuple(tuple(a for a in roles if roles[a] == dim) for dim in (0, 1))), SubMesh(home.items())


@settings(max_examples=40)
@given(st.lists(sites(), min_size=3, max_size=3), st.sampled_from([(), ("x",)]), st.integers(2, 9))
def test_any_route_between_uneven_placements(stops, dynamic, rows):
    def step(x):
        for op, (placement, home) in zip((dist.shard_tensor, dist.reshard, dist.reshard), stops):
            x = op(x, placement=placement)
            x.value.owner.attributes.update({"on": SubMeshAttr(home)} if home else {})
            x = pd.tanh(x)
        return pd.mean(x)

    inputs = {"x": floats(rows, 7)}
    program, report = compile_program(build(step, dynamic, **inputs), {"mesh": SIZES}, inputs=inputs)
    ranks = run(program, inputs).ranks
    assert_holds(report, ranks)
    assert_every_rank_holds(program, inputs, ranks)


@pytest.mark.parametrize(
    ("step", "shapes", "multiply_adds"),
    [
        (lambda x, w: pd.relu(pd.matmul(x, w, transpose_x=True)), [(2, 5, 3), (5, 7)], 2 * 3 * 5 * 7),
        (lambda x, w: pd.conv2d(x, w, groups=2), [(2, 4, 5, 5), (6, 2, 3, 3)], 2 * 6 * 3 * 3 * 2 * 9),
        (lambda x, w: pd.conv2d_transpose(x, w), [(2, 4, 5, 5), (4, 3, 2, 2)], 2 * 4 * 25 * 3 * 4),
        (lambda x, w: pd.einsum([x, w], equation="bij,jk->bik")[0], [(2, 3, 5), (5, 7)], 2 * 3 * 5 * 7),
        (lambda x, w: pd.flash_attn(x, w, w)[0], [(2, 6, 4, 8), (2, 5, 2, 8)], 2 * (2 * 4 * 6 * 5 * 8)),
        (lambda x, w: pd.matmul_grad(x, w, x @ w), [(3, 5), (5, 7)], 3 * (3 * 5 * 7)),
        (lambda x, w: pd.matmul_grad(x, w, x @ w)[1], [(3, 5), (5, 7)], 2 * (3 * 5 * 7)),
    ],
)
def test_flops(step, shapes, multiply_adds):
    inputs = {name: np.zeros(shape, "float32") for name, shape in zip("xw", shapes)}
    assert compile_program(build(step, **inputs)).report["totals"]["flops"] == 2 * multiply_adds


def test_fusion_keeps_flops_and_data_parallelism_divides_them():
    model = Model("mlp_adam")
    plans = ({}, {"passes": {"fuse": {}}}, plan_for(model, {"dp": 2}, {}))
    whole, fused, halved = (compile_program(model.load(), plan).report["totals"]["flops"] for plan in plans)
    assert whole == fused == 2 * halved > 0


def test_the_bubble_counts_a_slow_stage():
    def bubbles(widths):
        def step(x):
            for index, width in enumerate(widths):
                x = x @ pd.parameter(name=f"w{index}", shape=[x.shape[1], width], dtype="float32")
            return x

        stages = {"axis": "pp", "stages": [["w0"], ["w1"]]}
        plan = {"mesh": {"pp": 2}, "pipeline": stages, "passes": schedule("FThenB", 4)}
        pipeline = compile_program(build(step, x=floats(4, 8)), plan).report["pipeline"]
        return pipeline["bubble"], pipeline["bubble_if_balanced"]

    assert bubbles([8, 8]) == pytest.approx((1 / 5, 1 / 5))
    assert bubbles([8, 24]) == pytest.approx((1 - 16 / (2 * 13), 1 / 5))


def test_a_huge_uneven_mesh_needs_no_step_for_each_rank():
    plan = {"mesh": {"a": 4099, "b": 255}, "shard": {"x": ["a", "_"]}}
    program = build(lambda x: pd.cumsum(pd.tanh(x), axis=0), ["x"], x=floats(2, 3))
    (gather,) = compile_program(program, plan, inputs={"x": (10_000, 3)}).report["collectives"]
    assert (gather["bytes"], gather["group_size"]) == (3 * 3 * 4, 4099)
