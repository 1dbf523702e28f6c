"""Optimizers give Paddle's steps, and the passes treat those steps as they treat Paddle's own."""

import tomllib
from collections import Counter

import numpy as np
import pytest
from expressions import initial_state
from pirkit import pir
from pirkit.dialects import PirkitError
from pirkit.pir import optimizer as ours
from pirkit.runtime import run
from support import (
    ROOT,
    Model,
    _execute,
    apply,
    assert_close,
    assert_same,
    count,
    floats,
    in_paddle,
    megatron,
    sent,
)

X, WEIGHTS = floats(8, 6), {"w": floats(6, 5), "b": floats(5), "gain": floats()}
OPTIMIZERS = [
    "SGD(0.1)",
    "SGD(0.1, weight_decay=0.1, grad_clip=ClipGradByNorm(0.1))",
    "Momentum(0.1, 0.8, weight_decay=0.1, use_nesterov=True)",
    "Momentum(0.1, weight_decay=L1Decay(0.1))",
    "Adam(0.1, 0.8, 0.9, weight_decay=L2Decay(0.1), amsgrad=True)",
    "AdamW(0.1, weight_decay=0.2, apply_decay_param_fun=lambda name: name == 'w', grad_clip=ClipGradByGlobalNorm(0.1))",
    "Adamax(0.1, 0.8)",
    "NAdam(0.1)",
    "RAdam(0.1, beta2=0.9)",
    "Lamb(0.1, 0.2, exclude_from_weight_decay_fn=lambda parameter: parameter.name == 'b')",
    "Adagrad(0.1, initial_accumulator_value=0.5)",
    "Adadelta(0.5, rho=0.8)",
    "RMSProp(0.05, momentum=0.5, centered=True)",
]


def loss_of(x, w, b, gain=1.0):
    return ((x @ w + b) * gain).sin().mean()


def step_with(optimizer, weights=WEIGHTS):
    with pir.program_guard(pir.Program()) as program:
        x = pir.data("x", X.shape, weights["w"].dtype)
        loss = loss_of(x, **{name: pir.parameter(name, array) for name, array in weights.items()})
        optimizer.minimize(loss)
        pir.fetch(loss, "loss")
    return program


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("text", OPTIMIZERS)
def test_optimizer_takes_paddles_steps_and_has_its_state(text):
    import paddle

    paddle.enable_static()
    weights, theirs, startup = {"w": WEIGHTS["w"], "b": WEIGHTS["b"]}, paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(theirs, startup), paddle.utils.unique_name.guard():
        made = {name: paddle.static.create_parameter(x.shape, "float32", name) for name, x in weights.items()}
        loss = loss_of(paddle.static.data("x", X.shape), **made)
        eval(text, {**vars(paddle.nn), **vars(paddle.regularizer), **vars(paddle.optimizer)}).minimize(loss)
        paddle._pir_ops.fetch(loss, "loss", 0)
    state = initial_state(startup) | weights
    expected = _execute(theirs, {"x": X}, state, 8)

    program = step_with(eval(text, vars(ours)), weights)
    assert_same(program.state_dict(), state)
    outputs = {"state/learning_rate_0": state["learning_rate_0"]} | run(program, {"x": X}, steps=8).outputs
    assert_same(outputs, expected, 3e-4)
    assert_same(in_paddle(program.module, {"x": X}, program.state_dict(), 8), expected, 3e-4)


def quick_if(words, cases):
    return [pytest.param(case, marks=[] if case.startswith(words) else pytest.mark.sweep) for case in cases]


@pytest.mark.parametrize("text", quick_if(("Momentum", "AdamW", "Adamax", "Lamb"), OPTIMIZERS))
def test_every_optimizer_can_be_sharded_merged_and_pipelined(text):
    program = step_with(eval(text, vars(ours)))
    passes = {"fuse": {}, "auto_parallel_sharding": {"stage": 2}, "auto_parallel_gradient_merge_pass": {"k_steps": 2}}
    plan = {"mesh": {"dp": 2, "pp": 2}, "shard": {"x": ["dp", "_"]}, "pipeline": {"axis": "pp"}, "passes": passes}
    merged = run(apply(program.module, plan=plan), {"x": X}, program.weights, steps=6).state
    for name, want in run(program, {"x": X}, steps=3).state.items():
        assert_close(merged[name], want, 3e-4, name)


@pytest.mark.parametrize("mesh", [{}, {"mesh": {"pp": 2}, "pipeline": {"axis": "pp"}}])
def test_a_schedule_in_the_program_counts_updates_and_not_merged_steps(mesh):
    with pir.program_guard(pir.Program()) as program:
        updates, steps = pir.state("updates", []), pir.state("steps", [])
        pir.ops.write_back(steps + 1, name="steps")
        pir.ops.write_back(following := updates + 1, name="updates")
        parameters = {name: pir.parameter(name, array) for name, array in WEIGHTS.items()}
        ours.SGD(0.5 / following).minimize(loss := loss_of(pir.data("x", X.shape), **parameters))
        pir.fetch(loss)
    merged = apply(program.module, plan={**mesh, "passes": {"auto_parallel_gradient_merge_pass": {"k_steps": 2}}})
    state = run(merged, {"x": X}, program.weights, steps=6).state
    assert (state["updates"], state["steps"]) == (3, 6)
    assert_close(state["w"], run(program, {"x": X}, steps=3).state["w"])


def adamw(clip=None):
    def decays(name):
        return "norm" not in name and "bias" not in name

    return ours.AdamW(0.01, 0.9, 0.95, 1e-5, weight_decay=0.1, apply_decay_param_fun=decays, grad_clip=clip)


RETRAINED = {
    "mlp_sgd": lambda: ours.SGD(0.03),
    "ctr_adam": lambda: ours.Adam(0.01, epsilon=1e-6),
    "resnet_momentum": lambda: ours.Momentum(0.05, 0.9, weight_decay=0.01),
    "gpt_adamw": adamw,
    "llama_adamw": lambda: adamw(ours.ClipGradByGlobalNorm(0.5)),
}


def retrained(name):
    """A training step that Paddle saved, with its backward pass and its optimizer replaced by ours."""
    program = pir.Program.from_module(Model(name).load())
    for op in reversed(program.global_block().ops):
        source = op.operand_source(0).get_defining_op() if op.name() == "pd_op.write_back" else None
        is_update = source is not None and "batch_norm" not in source.name()
        if is_update or (op.num_results() and all(result.use_empty() for result in op.results())):
            op.erase()
    assert not [op for op in program.global_block() if op.name().endswith("_grad")]
    RETRAINED[name]().minimize(program.get_output_value_by_name("loss"))
    return program.module


def kinds(program):
    return Counter(op.name for op in program.walk() if op.name.endswith("_grad") or "fused" in op.name)


@pytest.mark.parametrize("name", quick_if(("mlp", "ctr", "llama"), RETRAINED))
def test_a_step_is_paddles_in_its_grad_ops_fusions_and_results(name):
    model, program = Model(name), retrained(name)
    assert kinds(program) == kinds(model.load())
    fused = apply(program, "fuse")
    assert kinds(fused) == kinds(apply(model.load(), "fuse"))
    model.verify(fused)


def plan_3d():
    return tomllib.loads((ROOT / "examples/llama_adamw/plan_3d.toml").read_text())


ZERO = {"auto_parallel_sharding": {"stage": 3}, "auto_parallel_grad_clip": {}, "fuse_all_reduce": {}}
ZERO_BUBBLE = {"mesh": {"pp": 2}, "pipeline": {"axis": "pp"}, "passes": {"pipeline_scheduler_ZBH1": {}}}


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("gpt_adamw", lambda: megatron(passes=ZERO)),
        pytest.param("gpt_adamw", lambda: ZERO_BUBBLE, marks=pytest.mark.sweep),
        pytest.param("llama_adamw", lambda: megatron(gated=True, passes=ZERO), marks=pytest.mark.sweep),
        pytest.param("llama_adamw", plan_3d, marks=pytest.mark.sweep),
    ],
)
def test_a_plan_costs_what_it_costs_on_paddles_step(name, plan):
    model = Model(name)
    ranks, theirs = (model.verify(apply(program, plan=plan())) for program in (retrained(name), model.load()))
    for rank, other in zip(ranks, theirs, strict=True):
        assert rank.get("jobs") == other.get("jobs")
        assert (sent(rank), rank["state_bytes"]) == pytest.approx((sent(other), other["state_bytes"]), rel=0.01)
        assert rank["peak_bytes"] <= 1.05 * other["peak_bytes"]


@pytest.mark.parametrize("pipeline", ["auto_parallel_amp", "auto_parallel_fp16,auto_parallel_master_grad_pass"])
def test_mixed_precision_finds_the_loss_and_the_updates(pipeline):
    program = step_with(ours.Momentum(0.1, grad_clip=ours.ClipGradByGlobalNorm(1)))
    lowered = apply(program.module, pipeline)
    assert count(lowered, "check_finite_and_unscale") == len(WEIGHTS)
    got, want = (run(module, {"x": X}, program.weights, steps=2).outputs["loss"] for module in (lowered, program))
    assert_close(got, want, 0.02)


def test_16_bit_parameters_have_float32_masters():
    halves = {name: x.astype("float16") for name, x in WEIGHTS.items()}
    clip = ours.ClipGradByGlobalNorm(1)
    program = step_with(ours.Adam(1e-5, multi_precision=True, grad_clip=clip), halves)
    state = run(program, {"x": X}, steps=5).state
    moved = np.abs(state["w_fp32_master_0"] - halves["w"])
    assert state["w_moment1_0"].dtype == "float32" and np.median(moved) == pytest.approx(5e-5, rel=0.1)
    np.testing.assert_array_equal(state["w"], state["w_fp32_master_0"].astype("float16"))


def test_the_rate_can_be_set_or_fed_and_training_goes_on_from_the_state():
    optimizer = ours.Adam(0.1)
    program = step_with(optimizer)
    program.weights.update(run(program, {"x": X}, steps=2).state)
    optimizer.set_lr(0.02)
    with pir.program_guard(pir.Program()) as fed:
        parameters = {name: pir.parameter(name, array) for name, array in WEIGHTS.items()}
        ours.Adam(pir.data("rate", [])).minimize(loss_of(pir.data("x", X.shape), **parameters))
    for rate in (0.1, 0.1, 0.02):
        fed.weights.update(last := run(fed, {"x": X, "rate": np.float32(rate)}).state)
    assert optimizer.get_lr() == 0.02
    assert_same(run(program, {"x": X}).state, last)


def test_clipping_by_value_spares_a_parameter_that_asks_for_it_and_only_listed_ones_move():
    with pir.program_guard(pir.Program()) as program:
        a, b, c = (
            pir.core.create_parameter("float32", [2], name, initializer=0, need_clip=name != "b") for name in "abc"
        )
        loss = ((a + b + c) * pir.constant([3.0, -0.5])).sum()
        updates, pairs = ours.SGD(1, ["a", b], grad_clip=ours.ClipGradByValue(1)).minimize(loss)
    assert [op.name() for op in updates] == ["pd_op.sgd_"] * 2 and len(pairs) == 2
    assert {name: x.tolist() for name, x in run(program).state.items()} == {"a": [-1, 0.5], "b": [-3, 0.5]}


def test_the_step_in_the_manual_learns():
    page, names = (ROOT / "docs/training.md").read_text(), {}
    exec(page.split("```python\n")[1].split("```")[0], names)
    assert_close(names["program"].weights["w"], np.float32([[1], [2], [3]]), 0.05)


def test_misuse_is_refused_and_changes_nothing():
    program = step_with(ours.SGD())
    loss, x = program.get_output_value_by_name("loss"), program.get_input_value_by_name("x")
    w, b = map(program.get_parameter_value_by_name, "wb")
    before = str(program)
    for call, says in [
        (lambda: ours.Adam().minimize(loss), "already updates 'w'"),
        (lambda: ours.SGD().minimize(loss, parameters=["x"]), "no parameter has a gradient"),
        (lambda: ours.SGD().apply_gradients([(x, x)]), "is not a parameter"),
        (lambda: ours.SGD().apply_gradients([(w, b)]), "'w' is tensor<6x5xf32>, but its gradient is tensor<5xf32>"),
        (lambda: ours.SGD(x).apply_gradients([(w, w)]), "rate must be one number"),
        (lambda: ours.Adam(beta1=1), "beta1 must be .* less than 1"),
        (lambda: ours.SGD("fast"), "learning_rate must be a number"),
        (lambda: ours.SGD(grad_clip=1.0), "grad_clip must be"),
        (lambda: ours.ClipGradByGlobalNorm(0), "must be positive"),
    ]:
        with pytest.raises(PirkitError, match=rf"{__file__}:\d+: .*{says}"):
            call()
        assert str(program) == before
