"""Recompute frees memory and changes no bit."""

import numpy as np
import pytest
from pirkit.dialects import Builder, PirkitError, pd
from pirkit.dialects.autodiff import backpropagate
from pirkit.dialects.define.kinds import INT32
from pirkit.dialects.ir.program import new_program
from pirkit.runtime import run
from support import Model, apply, assert_same, count, floats, in_paddle, megatron, sent
from xdsl.ir import Block

LLAMA, NAME = Model("llama_adamw"), "auto_parallel_recompute"


def working(rank):
    return rank["peak_bytes"] - rank["state_bytes"]


def clones(program, name=None):
    return [op for op in program.walk() if "bwd_recompute_id" in op.attributes and name in (None, op.name)]


def with_options(program, **options):
    return apply(program, plan={"passes": {NAME: options}})


@pytest.mark.parametrize(
    "pipeline", [NAME, f"{NAME}_pir,cse,canonicalize,dce", f"fuse,{NAME}", f"fuse,{NAME},unfuse,cse"]
)
def test_memory_is_freed(pipeline):
    (before,), (after,) = LLAMA.verify(LLAMA.load()), LLAMA.verify(apply(LLAMA.load(), pipeline))
    assert working(after) < 0.45 * working(before)


@pytest.mark.parametrize("name", ["gpt_adamw", "resnet_momentum"])
def test_fused_models_train_as_before(name):
    model = Model(name)
    program = apply(model.load(), plan={"passes": {NAME: {}, "fuse": {}}})
    assert clones(program)
    assert working(model.verify(program)[0]) < working(model.verify(apply(model.load(), "fuse"))[0])


def test_megatron_sends_no_more():
    plain, again = (LLAMA.verify(apply(LLAMA.load(), plan=megatron(True, passes=p)))[0] for p in ({}, {NAME: {}}))
    assert sent(again) == sent(plain) and working(again) < 0.45 * working(plain)


def noisy_step():
    """Batch norm and dropout in one marked segment. The forward mask and the gradient are fetched."""
    block = Block()
    with Builder(block) as builder:
        x = pd.data(name="x", shape=[16, 4], dtype="float32")
        w, mean, variance = (pd.parameter(name=name, shape=[4], dtype="float32") for name in "wmv")
        start = len(builder.ops)
        normal, *statistics = pd.batch_norm(x, mean, variance, w, w)
        out = pd.tanh(pd.dropout(normal, key=7)[0])
        for op in builder.ops[start:]:
            op.attributes["fwd_recompute_id"] = INT32.encode(3)
        loss = pd.sum(out * out)
        (gradient,) = backpropagate(list(builder.ops), {loss.value: pd.full_like(loss, value=1).value}, [w.value])
        pd.fetch(gradient, name="gradient")
        for name, value in zip("mv", statistics):
            pd.write_back(value, name=name)
    return (
        new_program(block),
        {"x": floats(16, 4)},
        {"w": floats(4), "m": floats(4, seed=1), "v": np.ones(4, "float32")},
    )


def test_trap_12_same_mask_and_statistics_once():
    program, inputs, state = noisy_step()
    again = apply(program, NAME)
    assert count(again, "dropout") == count(again, "batch_norm") == 2
    got, want = (run(p, inputs, state, steps=3).outputs for p in (again, program))
    assert all(np.array_equal(got[name], want[name]) for name in want)
    once = 0.9 * state["m"] + 0.1 * inputs["x"].mean(0)
    np.testing.assert_allclose(run(again, inputs, state).outputs["state/m"], once, rtol=1e-5)
    np.testing.assert_allclose(in_paddle(again, inputs, state)["state/m"], once, rtol=1e-5)


@pytest.mark.parametrize("name", ["llama_adamw", "resnet_momentum"])
def test_paddle_runs_it(name):
    model = Model(name)
    model.compare(in_paddle(apply(model.load(), NAME), model.inputs(), dict(np.load(model.weights)), steps=3))


def test_segments_by_glob():
    program = with_options(LLAMA.load(), segments=["layers.0.*", "layers.2.*"])
    layers = {op.attributes["struct_name"].data.split("/")[2] for op in clones(program)}
    assert layers == {"LlamaBlock", "LlamaBlock_2"}
    LLAMA.verify(program)


def test_segments_can_be_left_alone():
    segments = [f"layers.{index}.*" for index in range(4)]
    program = with_options(LLAMA.load(), segments=segments, sr=1, no_recompute_segments=[2])
    assert {op.attributes["bwd_recompute_id"].value.data for op in clones(program)} == {1, 3}


@pytest.mark.parametrize(("pattern", "kept"), [({"num": 2}, 2), ({"suf_ops": ["silu"]}, 1), ({"num": -1}, 8)])
def test_refined_patterns_keep_ops(pattern, kept):
    options = {"segments": ["layers.1.*"], "refined_ops_patterns": [{"main_ops": ["matmul"], **pattern}]}
    program = with_options(LLAMA.load(), **options)
    assert len(clones(program, "pd_op.matmul")) == 8 - kept
    LLAMA.verify(program)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segments": ["layer.0.*"]}, "matches no parameter"),
        ({"segments": ["layers.*", "layers.1.*"]}, "overlap"),
        ({"no_recompute_segments": [99]}, "segment 99"),
        ({"sr": -1}, "negative"),
        ({"refined_ops_patterns": [{"main_ops": ["matmull"]}]}, "there is no op 'matmull'"),
        ({"refined_ops_patterns": [{"main_ops": ["conv2d"]}]}, "no segment has the chain"),
        ({"refined_ops_patterns": [{"main": ["matmul"]}]}, "main_ops"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(PirkitError, match=message):
        with_options(LLAMA.load(), **options)


def test_unsuitable_programs_are_refused():
    with pytest.raises(PirkitError, match="no backward pass"):
        apply(Model("mlp").load(), NAME)
    with pytest.raises(PirkitError, match="already recomputes"):
        apply(LLAMA.load(), f"{NAME},{NAME}")


def test_results_keep_their_bits():
    model = Model("resnet_momentum")
    state = dict(np.load(model.weights))
    got, want = (run(p, model.inputs(), state, steps=2).outputs for p in (apply(model.load(), NAME), model.load()))
    assert_same(got, want, 0)


def test_a_maximum_is_taken_again_of_a_recomputed_operand():
    """Here the stem's batch norm is split, and its clone is not; the pool's gradient would find no winner."""
    model = Model("resnet_momentum")
    plan = {"mesh": {"p": 3}, "shard": {"stem.bn.weight": ["p"]}, "passes": {"auto_parallel_recompute": {}}}
    plan["submesh"] = {"layers.0.c.conv.weight": {"p": 0}, "layers.0.b.bn._variance": {}}
    lowered = apply(model.load(), plan=plan)
    gradient = next(op for op in lowered.walk() if op.name == "pd_op.pool2d_grad" and op["pooling_type"] == "max")
    assert gradient["out"].owner["x"] is gradient["x"]
    model.verify(lowered)
