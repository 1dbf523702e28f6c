"""Mixed precision, loss scaling, master gradients and quantization."""

import warnings

import numpy as np
import pytest
from pirkit.dialects import Builder, PirkitError, PirkitWarning, Symbol, pd
from pirkit.dialects.autodiff import backpropagate
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function, new_program
from pirkit.dialects.types import meta_of
from pirkit.formats import load, load_weights, parse, save
from pirkit.runtime import run
from pirkit.verify.checker import Checker, CheckFailed
from sample_programs import sample_program
from samples import all_samples
from small_steps import pipeline as pipeline_plan
from small_steps import sgd_step
from support import Model, apply, assert_close, build, command, count, floats, in_paddle, megatron, paddle_loads, sent
from xdsl.ir import Block

AMP, FP16, QUANT = "auto_parallel_amp", "auto_parallel_fp16", "auto_parallel_quantization"
MASTER, BF16 = "auto_parallel_master_grad_pass", '{dtype="bfloat16"}'
PIPELINES = [AMP, AMP + BF16, FP16, f"{FP16}{BF16},{MASTER}", QUANT]
LLAMA = Model("llama_adamw")


def results(model, program, steps=3):
    return run(
        program, model.inputs(), load_weights(model.weights, program), steps=steps if model.is_training else None
    )


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("name", ["gpt_adamw", "resnet_momentum", "mlp_sgd"])
def test_it_rounds_and_still_trains(name, pipeline):
    model = Model(name)
    program, exact = apply(model.load(), pipeline), np.load(model.folder / "expected.npz")["loss"]
    loss = results(model, program).outputs["loss"]
    assert loss.dtype == exact.dtype and not np.array_equal(loss, exact)
    np.testing.assert_allclose(loss, exact, rtol=0.06)
    paddle_loads(program)


@pytest.mark.parametrize("pipeline", [AMP, FP16 + BF16, QUANT])
@pytest.mark.parametrize("name", ["bert", "control_flow", "mobilenet", "gpt_adamw", "mlp_sgd"])
def test_check_passes(name, pipeline):
    done = command("pirkit-opt", Model(name).folder / "model.json", "-p", f"{pipeline},fuse", "--check")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("pipeline", [AMP, FP16 + BF16, QUANT])
def test_check_passes_on_real_state(pipeline):
    model = Model("gpt_adamw")
    files = ["--inputs", model.folder / "inputs.npz", "--params", model.weights]
    done = command("pirkit-opt", model.folder / "model.json", "-p", pipeline, "--check", *files)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("factor", [0.0, 2.0])
def test_check_catches_a_wrong_update(factor):
    program = Model("mlp_sgd").load()
    checker, wrong = Checker(program), apply(program, AMP + BF16)
    for op in [op for op in wrong.walk() if op.name == "pd_op.sgd"]:
        with Builder(op):
            op.operands[2] = (Symbol(op.operands[2]) * factor).value
    with pytest.raises(CheckFailed, match="changes"):
        checker.check(wrong, AMP, 800.0)


@pytest.mark.parametrize("passes", [[AMP], [FP16, MASTER, "auto_parallel_recompute"], [QUANT]])
def test_with_fusion_on_a_mesh(passes):
    passes = {name: {} for name in passes}
    whole = results(LLAMA, apply(LLAMA.load(), plan={"passes": passes})).outputs
    split = results(LLAMA, apply(LLAMA.load(), plan=megatron(True, passes=passes | {"fuse": {}}))).outputs
    assert whole.keys() == split.keys()
    assert_close(split["loss"], whole["loss"], 3e-3)


def test_master_gradients_travel_in_float32():
    def traffic(*names):
        plan = {"mesh": {"dp": 2}, "shard": {"input_ids": ["dp", "_"]}, "passes": {name: {} for name in names}}
        return sent(results(LLAMA, apply(LLAMA.load(), plan=plan), 1).ranks[0])

    assert traffic(FP16) < 0.55 * traffic() <= traffic() <= traffic(FP16, MASTER)


def test_parameter_bytes_halve_and_old_weights_load(tmp_path):
    model = Model("gpt")
    program = apply(model.load(), FP16)
    sizes = [results(model, p).ranks[0]["state_bytes"] for p in (program, model.load())]
    assert sizes[0] < 0.52 * sizes[1]
    save(program, tmp_path / "half.json", load_weights(model.weights, program))
    again = load(tmp_path / "half.json")
    got = run(again, model.inputs(), load_weights(tmp_path / "half.pdiparams", again)).outputs
    model.compare(got, tolerance=0.02)


@pytest.mark.parametrize(("options", "copies"), [("", 4), ('{level="o3"}', 0), ("{use_optimizer_fp16=true}", 0)])
def test_master_weights(options, copies):
    state = interface(main_function(apply(Model("mlp_sgd").load(), FP16 + options))).state
    assert min(sum(name.endswith("@MASTER") for name in state), 4) == copies


def linear_step(optimizer):
    block, state = Block(), {"w": floats(4, 2), "rate": np.float32([0.1])}

    def held(name, value):
        state[name] = np.asarray(value, "float32")
        return pd.data(name=name, shape=state[name].shape, dtype="float32", persistable=True)

    with Builder(block) as builder:
        x, w = pd.data(name="x", shape=[4, 4], dtype="float32"), pd.parameter(name="w", shape=[4, 2], dtype="float32")
        loss = pd.mean(x @ w)
        (g,) = backpropagate(list(builder.ops), {loss.value: pd.full_like(loss, value=1).value}, [w.value])
        rate, ones = held("rate", [0.1]), np.ones((4, 2))
        if optimizer == "sgd":
            new = {"w": pd.sgd(w, rate, g)[0]}
        elif optimizer == "momentum":
            new = dict(zip("wv", pd.momentum(w, g, held("v", ones), rate, mu=0.9)))
        elif optimizer == "adamax":
            power = held("p", [0.9])
            new = dict(zip("wmv", pd.adamax(w, g, rate, held("m", ones), held("v", ones), power)), p=power * 0.9)
        else:
            made = pd.adamw(w, g, rate, held("m", ones), held("v", ones), None, held("p", [0.9]), held("q", [0.99]))
            new = dict(zip("wmvpq", filter(None, made)))
        for name, value in new.items():
            pd.write_back(value, name=name)
    return new_program(block), state


@pytest.mark.parametrize("name", [AMP, FP16])
@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adamax", "adamw"])
def test_trap_16_one_overflow_skips_the_step_everywhere(optimizer, name):
    """Only the rank that holds the last row of the weight sees the overflow. Running compares all replicas."""
    (program, state), x = linear_step(optimizer), floats(4, 4)
    options = {"init_loss_scaling": 64, "decr_ratio": 0.5, "incr_every_n_steps": 2}
    lowered = apply(program, plan={"mesh": {"mp": 2}, "shard": {"w": ["mp", "_"]}, "passes": {name: options}})
    good, want = run(lowered, {"x": x}, state, steps=2).outputs, run(program, {"x": x}, state, steps=2).outputs
    assert good["state/loss_scaling"] == 128
    for key in want:
        assert_close(good[key].astype("float32"), want[key], 2e-3, key)
    x[0, 3] = 6e4
    bad = run(lowered, {"x": x}, state, steps=2).outputs
    assert bad["state/loss_scaling"] == 32
    for key in want:
        np.testing.assert_array_equal(bad[key], state[key.removeprefix("state/")].astype(bad[key].dtype))


@pytest.mark.parametrize("optimizer", ["momentum", "adamw"])
@pytest.mark.parametrize("first", [1.0, np.inf])
def test_paddle_scales_and_skips_alike(optimizer, first):
    """Paddle's CPU build has no float16 product, so that op is kept in float32."""
    (program, state), x = linear_step(optimizer), floats(4, 4)
    x[0, 0] = first
    with Builder(main_function(program).body.block.last_op):
        pd.fetch(interface(main_function(program)).inputs["x"].value, name="seen")
    scaled = apply(program, AMP + '{custom_black_list="matmul" incr_every_n_steps=2}')
    state = {name: port.value_in(state) for name, port in interface(main_function(scaled)).state.items()}
    got = in_paddle(scaled, {"x": x}, state, steps=3)
    for key, want in run(scaled, {"x": x}, state, steps=3).outputs.items():
        assert_close(got[key], want, name=key)


def test_a_large_mask_stays_float32():
    x, mask = floats(3, 3), np.ones((3, 3), "float32")
    program = build(lambda x, mask: pd.softmax(x @ x + mask * -1e9), x=x, mask=mask)
    assert np.isfinite(run(apply(program, FP16), {"x": x, "mask": mask}).outputs["out0"]).all()


@pytest.mark.parametrize("pipeline", [AMP + BF16, FP16 + BF16, FP16])
def test_rotary_angles_stay_float32(pipeline):
    def model(positions, x):
        frequencies = pd.unsqueeze(pd.parameter(name="frequencies", shape=[4], dtype="float32"), axis=[0])
        angles = pd.cast(positions, dtype="float32") @ frequencies
        return (x @ x) * pd.cos(angles)

    inputs = {"positions": np.int64([[257], [1001], [4099], [30001]]), "x": np.eye(4, dtype="float32")[::-1].copy()}
    state = {"frequencies": np.float32([1, 0.3137, 0.1013, 0.0311])}
    program = apply(build(model, **inputs), pipeline)
    want = np.eye(4) * np.cos(inputs["positions"] * state["frequencies"])
    assert_close(run(program, inputs, state).outputs["out0"], want.astype("float32"), 0.01)
    assert sorted(meta_of(op.results[0]).dtype.itemsize for op in program.walk() if op.name == "pd_op.matmul") == [2, 4]


@pytest.mark.parametrize("count_of", [pd.sum, lambda mask: pd.cast(pd.sum(mask, dtype="int64"), dtype="float32")])
def test_a_count_stays_float32(count_of):
    """70,000 is beyond float16."""
    inputs = {"x": np.float32([[128]]), "mask": np.ones(70_000, "float32")}
    program = apply(build(lambda x, mask: (x @ x) / count_of(mask), **inputs), FP16)
    assert run(program, inputs).outputs["out0"] == pytest.approx(128**2 / 70_000)


def test_layers_before_a_sine_still_run_in_16_bits():
    def model(x):
        for _ in range(4):
            x = x + pd.sin((x @ x) * 3.0)
        return x

    program = apply(build(model, x=floats(2, 2)), FP16)
    sizes = {name: [] for name in ("pd_op.matmul", "pd_op.scale")}
    for op in program.walk():
        sizes.get(op.name, []).extend(meta_of(value).dtype.itemsize for value in op.results)
    assert sizes == {"pd_op.matmul": [4, 2, 2, 2], "pd_op.scale": [4, 4, 4, 4]}


def test_a_loss_made_by_an_if_is_scaled():
    """A gradient of 1e-8 is 0 in float16."""
    import paddle

    paddle.enable_static()
    main = paddle.static.Program()
    with paddle.static.program_guard(main, paddle.static.Program()):
        x, w = paddle.static.data("x", [1, 1]), paddle.create_parameter([1, 1], "float32", name="w")
        total = (x @ w).sum()
        loss = paddle.static.nn.cond(total > 1, lambda: total * 2, lambda: total * 1e-8)
        paddle.optimizer.SGD(1.0).minimize(loss)
    program = apply(parse(str(main)), AMP)
    (rate,) = (name for name in interface(main_function(program)).state if name.startswith("learning_rate"))
    state = {"w": np.zeros((1, 1), "float32"), rate: np.float32(1)}
    assert run(program, {"x": np.ones((1, 1), "float32")}, state).outputs["state/w"] == pytest.approx(-1e-8, rel=0.01)


def test_a_long_sum_over_micro_batches_in_16_bits_is_warned_of():
    inputs, weights = {"x": np.ones((1024, 1), "float32")}, {"w": np.zeros((1, 1), "float32")}
    program = sgd_step(lambda x, w: pd.mean(x @ w), inputs, weights)
    passes, split = {FP16: {"dtype": "bfloat16"}}, {"mesh": {"dp": 2, "pp": 1}, "shard": {"x": ["dp", "_"]}}
    with pytest.warns(PirkitWarning, match="512 micro-batches are added up in bfloat16"):
        apply(program, plan=pipeline_plan("1F1B", 1, 512, passes) | split)
    with warnings.catch_warnings(action="error"):
        widened = apply(program, plan=pipeline_plan("1F1B", 1, 512, passes | {MASTER: {}}) | split)
    assert run(widened, inputs, weights).outputs["state/w@MASTER"] == -1


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_move_at_most_half_a_step(bits):
    w, eye = floats(6, 3), np.eye(6, dtype="float32")
    program = build(lambda x: x @ pd.parameter(name="w", shape=w.shape, dtype="float32"), x=eye)
    got = run(apply(program, f"{QUANT}{{weight_bits={bits}}}"), {"x": eye}, {"w": w}).outputs["out0"]
    assert 0 < (np.abs(got - w) / (np.abs(w).max(0) / (2 ** (bits - 1) - 1))).max() <= 0.501


def test_paddle_trains_the_quantized_program():
    model = Model("mlp_sgd")
    program, weights = apply(model.load(), QUANT), dict(np.load(model.weights))
    state = {name: port.value_in(weights) for name, port in interface(main_function(program)).state.items()}
    got = in_paddle(program, model.inputs(), state, steps=3)
    for name, want in results(model, program).outputs.items():
        assert_close(got[name], want, 5e-3, name)


@pytest.mark.parametrize("name", ["pd_op.quantize_linear", "pd_op.dequantize_linear"])
@pytest.mark.parametrize("index", range(4))
def test_kernels_agree_with_paddle(name, index):
    call = all_samples("precision")[name][index]
    built = sample_program(name, call)
    for op in [op for op in built.program.walk() if op.name == "pd_op.fetch"][1:]:
        op.parent.erase_op(op)
    assert_close(in_paddle(built.program, built.inputs)["out0"], run(built.program, built.inputs).outputs["out0"])


def test_layers_can_be_left_alone():
    counts = [count(apply(LLAMA.load(), QUANT + o), "quantize_linear") for o in ("", '{not_quant_pattern="head"}')]
    assert counts[0] - counts[1] == 2


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (AMP + '{dtype="int8"}', "float16 or bfloat16"),
        (AMP + "{decr_ratio=2}", "between 0 and 1"),
        (AMP + '{custom_white_list="matmull"}', "there is no op 'matmull'"),
        (AMP + '{custom_white_list="exp" custom_black_list="exp"}', "in both"),
        (AMP + '{custom_black_varnames="nothing*"}', "matches no input"),
        (FP16 + '{level="o1"}', "o2 or o3"),
        (FP16 + "{use_fp16_guard=true}", "no op is under a guard"),
        (f"{AMP},{FP16}", "cannot be used together"),
        (MASTER, "no optimizer"),
        (QUANT + "{weight_bits=1}", "from 2 to 16"),
        (QUANT + '{not_quant_pattern="nothing"}', "matches no layer"),
    ],
)
def test_refusals(pipeline, message):
    with pytest.raises(PirkitError, match=message):
        apply(Model("mlp").load(), pipeline)


def clipped_step(dtype, outside_gradient=False):
    block = Block()
    with Builder(block) as builder:
        x, w = pd.data(name="x", shape=[4, 4], dtype=dtype), pd.parameter(name="w", shape=[4, 4], dtype=dtype)
        loss, other = pd.mean(x @ w), pd.tanh(w)
        seeds = {loss.value: pd.full_like(loss, value=1).value} | ({other.value: x.value} if outside_gradient else {})
        g = Symbol(backpropagate(list(builder.ops), seeds, [w.value])[0])
        norm = pd.sqrt(pd.sum(g * g))
        pd.fetch(norm, name="norm")
        pd.write_back(pd.sgd(w, pd.full(shape=[1], value=0.5), g / norm)[0], name="w")
    return new_program(block)


def test_master_gradients_of_a_16_bit_program_are_clipped_in_float32():
    """The squares of these gradients overflow float16."""
    inputs, state = {"x": np.full((4, 4), 2000, "float16")}, {"w": np.zeros((4, 4), "float16")}
    assert np.isinf(run(clipped_step("float16"), inputs, state).outputs["norm"])
    got = run(apply(clipped_step("float16"), MASTER), inputs, state).outputs
    assert got["norm"] == 2000 and got["norm"].dtype == "float16" and (got["state/w"] == -0.125).all()


def test_a_gradient_from_outside_cannot_be_scaled():
    with pytest.raises(PirkitError, match="does not come from the loss"):
        apply(clipped_step("float32", outside_gradient=True), AMP)


def test_quantization_under_a_pipeline_needs_local_statistics():
    def plan(**options):
        passes = {QUANT: {}, "pipeline_scheduler_1F1B": {"num_micro_batches": 2, **options}}
        return {"mesh": {"pp": 2}, "pipeline": {"axis": "pp"}, "passes": passes}

    with pytest.raises(PirkitError, match="local_statistics"):
        apply(LLAMA.load(), plan=plan())
    loss = results(LLAMA, apply(LLAMA.load(), plan=plan(local_statistics=True))).outputs["loss"]
    assert_close(loss, np.load(LLAMA.folder / "expected.npz")["loss"], 0.02)
