"""Values and ops on a part of the mesh, and the routes between such parts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pirkit.dialects import Mesh, PirkitError, Placement, pd
from pirkit.dialects.define.definition import dist
from pirkit.dialects.dist.meshes import Grid, unify
from pirkit.dialects.dist.submeshes import SubMesh, SubMeshAttr
from pirkit.formats import parse
from pirkit.formats.mlir.text import print_mlir
from pirkit.runtime import run
from support import Model, apply, assert_same, build, count, floats, megatron, sent

SIZES = {"a": 2, "b": 3, "c": 2}


def moved(x, dims, sub_mesh, op=dist.reshard):
    result = op(x, placement=Placement(tuple(map(tuple, dims))))
    result.value.owner.attributes["on"] = SubMeshAttr(SubMesh(sub_mesh.items()))
    return result


@st.composite
def locations(draw):
    """Each axis splits a dimension, has a fixed position, or is idle."""
    dims, sub_mesh = [[], []], {}
    for axis in draw(st.permutations(list(SIZES))):
        role = draw(st.integers(0, 3))
        if role < 2:
            dims[role].append(axis)
        elif role == 2:
            sub_mesh[axis] = draw(st.integers(0, SIZES[axis] - 1))
    return dims, sub_mesh


@settings(max_examples=60, derandomize=True, deadline=None)
@given(locations(), locations(), locations(), st.sampled_from([(), ("x",)]))
def test_any_route_between_sub_meshes_keeps_the_value(first, second, third, dynamic):
    def step(x, w):
        product = moved(x, *first, dist.shard_tensor) @ w
        return pd.tanh(moved(product, *second)), pd.mean(moved(product, *third))

    inputs = {"x": floats(5, 7), "w": floats(7, 4)}
    program = build(step, dynamic, **inputs)
    assert_same(run(apply(program, plan={"mesh": SIZES}), inputs).outputs, run(program, inputs).outputs)


@pytest.mark.parametrize(
    ("source", "target", "total"),
    [
        (([["b"], []], {"a": 0}), ([["b"], []], {"a": 1}), 1),
        (([[], []], {"a": 0, "b": 0}), ([["b"], []], {"a": 1}), 5 / 3),
        (([["b"], []], {"a": 1}), ([[], []], {"a": 1, "b": 2}), 2 / 3),
        (([[], []], {}), ([["b"], []], {"a": 1}), 0),
    ],
    ids=["alike", "scattered", "gathered", "already there"],
)
def test_a_route_sends_no_more_than_it_must(source, target, total):
    x = floats(6, 6)
    program = build(lambda x: moved(moved(x, *source, dist.shard_tensor), *target), x=x)
    ranks = run(apply(program, plan={"mesh": {"a": 2, "b": 3}}), {"x": x}).ranks
    assert sum(map(sent, ranks)) == pytest.approx(total * x.nbytes)


def halves(name, **passes):
    plan = megatron(gated=name.startswith("llama"), dp=1, mp=2, passes=passes)
    plan["mesh"] = {"pp": 2, **plan["mesh"]}
    return plan | {"submesh": {"layers.0.*": {"pp": 0}, "layers.1.*": {"pp": 1}}}


def test_each_half_holds_and_runs_only_its_layers():
    model, plan = Model("llama_adamw"), halves("llama")
    plan["submesh"] = {f"layers.{i}.*.weight": {"pp": i // 2} for i in range(4)} | {"[eh]*d.weight": {"pp": 0}}
    ranks = model.verify(apply(model.load(), plan=plan))
    everywhere = model.verify(apply(model.load(), plan={**plan, "submesh": {}}))
    assert sum(rank["state_bytes"] for rank in ranks) < 0.52 * sum(rank["state_bytes"] for rank in everywhere)
    assert sum(sent(rank, "mp") for rank in ranks) < 0.52 * sum(sent(rank, "mp") for rank in everywhere)
    assert max(sent(rank, "pp") for rank in ranks) < max(sent(rank, "mp") for rank in ranks)


@pytest.mark.parametrize(
    "passes",
    [
        {"fuse": {}, "fuse_all_reduce": {}, "build_cinn": {}},
        {"auto_parallel_recompute": {}, "allreduce_matmul_grad_overlapping": {}},
        {"auto_parallel_sharding": {"stage": 3, "axis": "dp"}, "auto_parallel_data_parallel_optimization": {}},
    ],
    ids=lambda passes: next(iter(passes)),
)
def test_other_passes_keep_sub_meshes_apart(passes):
    model, plan = Model("gpt_adamw"), halves("gpt", **passes)
    plan["mesh"] |= {"dp": 2, "mp": 1} if "auto_parallel_sharding" in passes else {}
    model.verify(apply(model.load(), plan=plan))


def test_control_flow_runs_everywhere():
    model = Model("control_flow")
    lowered = apply(model.load(), plan={"mesh": {"pp": 2}, "submesh": {"*weight": {"pp": 1}}})
    assert count(lowered, "dist.transfer")
    model.verify(lowered)


@pytest.mark.parametrize("engine", ["mpi", pytest.param("paddle", marks=pytest.mark.sweep)])
def test_real_processes(engine):
    def step(x):
        return moved(moved(moved(x, [[], []], {"a": 1}, dist.shard_tensor) * 2.0, [["a"], []], {}), [[], []], {"a": 0})

    x = floats(5, 3)
    lowered = apply(build(step, x=x), plan={"mesh": {"a": 2}})
    assert count(lowered, "dist.transfer") == 2
    np.testing.assert_array_equal(run(lowered, {"x": x}, engine=engine).outputs["out0"], 2 * x)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"submesh": {"x": {"pp": 2}}}, r"\[submesh\] 'x': axis 'pp' of the mesh <pp = 2> has no position 2"),
        ({"submesh": {"x": {"p": 0}}}, "has no axis 'p'"),
        ({"submesh": {"x": 0}}, "expected a quoted glob and positions"),
        ({"submesh": {"x": {"pp": 0}, "*": {"pp": 1}}}, r"'x' places 'x' at <pp = 0>, but '\*' at <pp = 1>"),
        ({"submesh": {"x": {"pp": 0}}, "shard": {"x": ["pp"]}}, "'x' is on <pp = 0>, so it cannot be split over 'pp'"),
    ],
)
def test_an_impossible_sub_mesh_is_named(sections, message):
    with pytest.raises(PirkitError, match=message):
        apply(build(lambda x: pd.tanh(x), x=floats(4)), plan={"mesh": {"pp": 2}, **sections})


def test_a_read_of_what_a_rank_lacks_is_refused():
    plan = {"mesh": {"pp": 2}, "submesh": {"x": {"pp": 0}}}
    text = print_mlir(apply(build(lambda x: pd.tanh(x), x=floats(4)), plan=plan))
    with pytest.raises(PirkitError, match="tanh: it reads operand 0 on every rank, but only <pp = 0> holds it"):
        parse(text.replace("tanh(%0) {on = #dist.on<pp = 0>}", "tanh(%0)"))


def test_process_meshes_become_views_of_one_mesh():
    grids = [Grid(Mesh.of({"mp": 4}), (0, 1, 4, 5)), Grid(Mesh.of({"x": 2, "y": 2}), (2, 3, 6, 7))]
    mesh, views = unify(grids)
    assert str(mesh) == "<x = 2, d0 = 2, y = 2>"
    assert [(view.axes, str(view.on)) for view in views.values()] == [
        ((("x", "y"),), "<d0 = 0>"),
        ((("x",), ("y",)), "<d0 = 1>"),
    ]
