"""Saved Paddle models: read, run, printed, written back and sharded."""

import random

import pytest
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.formats import load, load_weights, parse
from pirkit.formats.mlir.text import print_mlir
from pirkit.runtime import run
from support import FOLDERS, Model, apply, assert_same, count, in_paddle, megatron, sent


@pytest.mark.parametrize("name", FOLDERS)
def test_text_forms_are_stable_and_give_paddles_results(name):
    model = Model(name)
    text = print_mlir(model.load())
    assert print_mlir(parse(text)) == text
    assert print_mlir(parse(print_mlir(parse(text), generic=True))) == text
    model.verify(parse(text))
    if (model.folder / "inputs2.npz").exists():
        model.verify(parse(text), batch="2")


@pytest.mark.parametrize("name", ["control_flow", "moe", "mlp_sgd"])
def test_paddles_printed_text(name):
    Model(name).verify(Model(name).load("model.pir"), tolerance=3e-4)


@pytest.mark.parametrize("name", FOLDERS)
def test_paddle_runs_the_cleaned_program(name):
    model = Model(name)
    program = apply(model.load(), "canonicalize,cse,dce")
    model.verify(program)
    state = load_weights(model.weights, program)
    model.compare(in_paddle(program, model.inputs(), state, steps=3 if model.is_training else None))


def test_startup_program_creates_the_state_that_training_reads():
    model = Model("resnet_momentum")
    startup = load(model.folder / "startup.json")
    created = {name.removeprefix("state/"): value for name, value in run(startup).outputs.items()}
    assert created.keys() == interface(main_function(model.load())).state.keys()
    assert abs(created["stem.conv.weight"].std() - 0.101) < 0.01
    loss = run(model.load(), model.inputs(), created, steps=5).outputs["loss"]
    assert loss[-1] < loss[0]
    assert_same(run(apply(startup, "canonicalize,cse,dce")).outputs, run(startup).outputs)


@pytest.mark.parametrize("passes", [{}, {"fuse_gemm_epilogue": {}}, {"fuse": {}}], ids=["plain", "gemm", "fused"])
@pytest.mark.parametrize("name", ["gpt", "gpt_adamw", "llama_adamw"])
def test_megatron_plan_sends_what_megatron_sends(name, passes):
    model, activation = Model(name), 4 * 16 * 32 * 4
    program = apply(model.load(), plan=megatron(gated="llama" in name, passes=passes))
    rank = model.verify(program)[0]
    assert 0 <= sent(rank, "mp") - 4 * (4 if model.is_training else 2) * activation <= 4
    assert sent(rank, "dp") <= (rank["state_bytes"] / 3 + 8) * model.is_training
    assert {collective["kind"] for collective in rank["collectives"]} == {"all_reduce"}


def test_gemm_epilogue_takes_the_grad_ops_too():
    fused = apply(Model("mlp_sgd").load(), "fuse-gemm-epilogue")
    ops = ("fused_gemm_epilogue", "fused_gemm_epilogue_grad", "matmul", "matmul_grad", "relu_grad", "gelu_grad")
    assert [count(fused, op) for op in ops] == [5, 5, 0, 0, 0, 0]
    Model("mlp_sgd").verify(fused)


def random_plan(program, draw):
    variables = interface(main_function(program))
    shapes = {
        name: variable.meta.shape
        for name, variable in (variables.inputs | variables.state).items()
        if variable.meta.shape
    }
    mesh, shard = dict(zip("ab", draw.choice([(2,), (3,), (2, 2), (2, 3)]))), {}
    for name in [next(iter(shapes)), *draw.sample(sorted(shapes), 4)]:
        shard[name] = [[] for _ in shapes[name]]
        for axis in mesh:
            draw.choice(shard[name]).append(axis)
    return {"mesh": mesh, "shard": shard}


@pytest.mark.parametrize("passes", [{}, {"fuse": {}}], ids=["plain", "fused"])
@pytest.mark.parametrize("name", FOLDERS)
def test_any_plan_gives_paddles_results(name, passes):
    model = Model(name)
    plan = random_plan(model.load(), random.Random(f"{name}{passes}"))
    program = apply(model.load(), plan=plan | {"passes": passes})
    model.verify(program)
    if (model.folder / "inputs2.npz").exists():
        model.verify(program, batch="2")
