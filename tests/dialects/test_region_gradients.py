"""Training through `if` and `while`. Paddle can only print such a program; `differential/` compares its results."""

import numpy as np
import pytest
from expressions import built, case_of
from pirkit.dialects import PirkitError
from pirkit.formats import parse
from pirkit.runtime import run
from support import apply, assert_close, assert_same, count, floats

LOOP = "repeat(k[1], lambda h: paddle.tanh(h * n).sum(1, keepdim=True) * h, m)"
MODELS = {
    "loop": "lambda h: nn.Linear(6, 4)(repeat(3, nn.Linear(6, 6), nn.Linear(6, 6)(h))[0])",
    "branch": "lambda h, f=nn.Linear(6, 6): cond(k[0] > 0, lambda: paddle.tanh(f(h)), lambda: h * 2)",
}
SPLIT = {"mesh": {"dp": 3}, "shard": {"m": ["dp", "_"]}}
PLANS = [
    {"passes": {"fuse": {}, "canonicalize": {}, "cse": {}, "dce": {}}},
    {"passes": {"auto_parallel_recompute": {}, "build_cinn": {}}},
    SPLIT | {"passes": {"auto_parallel_sharding": {"stage": 3, "axis": "dp"}}},
    SPLIT | {"passes": {"fuse_all_reduce": {}, "fuse_optimizer": {}}},
]


@pytest.fixture(scope="module")
def text():
    return str(built(LOOP)[0])


@pytest.mark.parametrize("times", [0, 1, 4])
def test_gradient_of_a_loop_matches_differences(text, times):
    program = parse(text.replace("f32", "f64").replace("float32", "float64"))
    inputs = {
        "m": floats(4, 6, dtype="float64"),
        "n": floats(4, 6, seed=1, dtype="float64") / 4,
        "k": np.full(4, times),
    }
    got, step = run(program, inputs).outputs, floats(4, 6, seed=2, dtype="float64") * 1e-7
    for name in "mn":
        up, down = (np.sin(run(program, inputs | {name: inputs[name] + way}).outputs["out0"]) for way in (step, -step))
        assert (up - down).sum() / 2 == pytest.approx((got[f"grad/{name}"] * step).sum(), rel=1e-4, abs=1e-14)


def test_only_what_the_gradient_reads_is_kept(text):
    lists = [op for op in parse(text).walk() if getattr(op, "paddle_name", "") == "pd_op.create_array"]
    # h, the tanh, its sum, and a mark for each iteration
    assert len(lists) == 4 and count(parse(text), "while") == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"cf.tuple_push" (%inlet_0, %arg_0,', '"cf.tuple_push" (%inlet_0,', "one push and one pop, of as many values"),
        ('"cf.tuple_push" (%inlet_0, %arg_0,', '"cf.tuple_push" (%inlet_0, %stack_0,', "a stack is used as a value"),
        ("(%stack_0, %inlet_0, %outlet_0) =", "(%stack_0, %inlet_0, %outlet_0, %more) =", "expected a dense tensor"),
    ],
)
def test_damaged_stack_is_refused(text, old, new, message):
    assert old in text
    with pytest.raises(PirkitError, match=rf"^printed.pir:\d+:.*{message}"):
        parse(text.replace(old, new), "printed.pir")


def test_gradient_of_a_nested_loop_is_refused():
    nested = str(built("repeat(2, lambda h: repeat(3, paddle.tanh, h)[0], m)")[0])
    with pytest.raises(PirkitError, match="the gradient of a loop within a region"):
        parse(nested)


@pytest.mark.sweep
@pytest.mark.parametrize("model", MODELS)
def test_passes_keep_the_training_or_refuse_it(model):
    case = case_of(f"train(m, optim.Momentum(0.01), {MODELS[model]})")
    losses = case.expected["out0"]
    assert losses[-1] < losses[0]

    def trained(plan, steps=case.steps):
        return run(apply(case.program, plan=plan), case.inputs, case.parameters, steps=steps).outputs["out0"]

    for plan in PLANS:
        assert_close(trained(plan), losses)
    assert_close(
        trained({"passes": {"auto_parallel_gradient_merge_pass": {"k_steps": 2}}}, 2 * case.steps)[::2], losses
    )
    stages = {"mesh": {"pp": 2}, "pipeline": {"axis": "pp"}}
    with pytest.raises(PirkitError, match="array_write_: it needs values of several micro-batches"):
        trained(stages | {"passes": {"pipeline_scheduler_1F1B": {"num_micro_batches": 2}}})


@pytest.mark.parametrize("plan", [None, SPLIT])
def test_xla_takes_the_gradient_of_either_branch(plan):
    pytest.importorskip("jax")
    case = case_of(f"train(m, optim.Momentum(0.01), {MODELS['branch']})")
    program = apply(case.program, plan=plan) if plan else case.program
    for k in (0, 1):
        inputs = case.inputs | {"k": np.full_like(case.inputs["k"], k)}
        assert_same(*(run(program, inputs, case.state, engine=engine).outputs for engine in ("xla", "sim")), 1e-5)
