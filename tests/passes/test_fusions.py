"""The fusion passes on saved models, and the cases in which a careless fusion changes a result."""

import numpy as np
import pytest
from pirkit.dialects import pd
from pirkit.formats import load_weights, parse
from pirkit.passes import FusedAttentionPass
from pirkit.passes.fusion.everything import FUSIONS
from pirkit.runtime import Checker, prove, run
from support import (
    FOLDERS,
    Model,
    apply,
    assert_close,
    assert_same,
    build,
    count,
    floats,
    from_paddle,
    in_paddle,
    megatron,
    paddle_loads,
)

PATTERNS = {pattern.name: pattern for fusion in (*FUSIONS, FusedAttentionPass()) for pattern in fusion.patterns}


SWEEP = [pytest.param(dtype, 40, marks=pytest.mark.sweep) for dtype in ("float32", "float64", "float16", "bfloat16")]


@pytest.mark.parametrize(("dtype", "instances"), [("float32", 7), *SWEEP])
@pytest.mark.parametrize("name", PATTERNS)
def test_pattern_is_proved(name, dtype, instances):
    proof = prove(PATTERNS[name], instances=instances, dtype=dtype)
    assert proof.instances == instances
    assert bool(proof.with_backward) == PATTERNS[name].derives_backward


FIRES = [
    ("fuse_elewise_add_act", "resnet", {"fused_elemwise_add_activation": 3}),
    ("fuse_elewise_add_act", "resnet_momentum", {"fused_elemwise_add_activation_grad": 3}),
    ("fuse_bn_act", "resnet_momentum", {"fused_batch_norm_act": 7, "fused_batch_norm_act_grad": 7}),
    ("fuse_bn_add_act", "resnet_momentum", {"fused_bn_add_activation": 3, "fused_bn_add_activation_grad": 3}),
    ("fuse_resunit", "resnet_momentum", {"fused_dconv_drelu_dbn": 8, "batch_norm": 1, "relu": 1}),
    ("fuse_relu_depthwise_conv", "mobilenet", {"relu": 4}),
    ("fuse_dot_product_attention", "bert", {"fused_dot_product_attention": 2, "softmax": 0}),
    ("fuse_dot_product_attention", "llama_adamw", {"fused_dot_product_attention_grad": 4, "tile": 0, "transpose": 0}),
    ("fused_attention", "bert", {"fused_attention": 2}),
    ("fused_attention", "gpt_adamw", {"fused_attention": 4, "fused_attention_grad": 4}),
    ("fused_feedforward", "gpt_adamw", {"fused_feedforward": 4, "fused_feedforward_grad": 4}),
    ("fuse_gemm_epilogue", "control_flow", {"fused_gemm_epilogue": 4}),
    ("fuse_adamw", "llama_adamw", {"fused_adam": 2, "adamw": 0}),
    ("fuse_optimizer", "mlp_sgd", {"sgd": 1}),
    ("fuse_optimizer", "mlp_adam", {"merged_adam": 1, "adam": 0}),
    ("fuse_optimizer", "resnet_momentum", {"merged_momentum": 1, "momentum": 0}),
]
RUN_BY_PADDLE = {"fuse_elewise_add_act", "fuse_relu_depthwise_conv", "fuse_adamw", "fuse_optimizer"}


def verify_in_paddle(model, program):
    state = load_weights(model.weights, program)
    model.compare(in_paddle(program, model.inputs(), state, steps=3 if model.is_training else None))


@pytest.mark.parametrize(("fusion", "name", "counts"), FIRES, ids=[f"{fusion}-{name}" for fusion, name, _ in FIRES])
def test_fusion_fires_and_paddle_accepts_it(fusion, name, counts):
    model = Model(name)
    fused = apply(model.load(), fusion)
    assert {op: count(fused, op) for op in counts} == counts
    model.verify(fused)
    # Paddle's executor fails on merged_momentum_, even when Paddle itself builds it.
    if fusion in RUN_BY_PADDLE and "merged_momentum" not in counts:
        verify_in_paddle(model, fused)
    else:
        assert paddle_loads(fused).num_ops() > 0


USUAL = ("bert", "control_flow", "llama_adamw", "resnet_momentum")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in USUAL else pytest.mark.sweep) for name in FOLDERS]
)
def test_all_fusions_and_clusters_keep_results_and_can_be_undone(name):
    model = Model(name)
    fused = apply(model.load(), "fuse,build_cinn")
    model.verify(fused)
    plain = apply(fused, "unfuse")
    assert not [op.name for op in plain.walk() if "fused" in op.name or "cinn" in op.name]
    verify_in_paddle(model, plain)


def test_fused_attention_keeps_no_scores_for_the_backward_pass():
    model = Model("llama_adamw")
    before, after = (model.verify(apply(model.load(), pipeline))[0] for pipeline in ("", "fuse_dot_product_attention"))
    assert before["peak_bytes"] - after["peak_bytes"] >= 3 * (8 * 8 * 16 * 16 * 4)


DECODER = {"flash_attn": 4, "rms_norm": 9, "fused_rotary_position_embedding": 8, "swiglu": 4}


@pytest.mark.parametrize("lower", ["auto_parallel_amp", "auto_parallel_fp16"])
def test_a_decoder_fuses_through_the_casts_of_mixed_precision(lower):
    model = Model("llama_adamw")
    fused = apply(model.load(), f'{lower}{{dtype="bfloat16"}},fuse')
    assert {op: count(fused, f"{op}_grad") for op in DECODER} == DECODER
    attention = [op for op in fused.walk() if op.name == "pd_op.flash_attn"]
    assert all(op["causal"] and "bf16" in str(op["q"].type) for op in attention)
    losses = run(fused, model.inputs(), load_weights(model.weights, fused), steps=3).outputs["loss"]
    np.testing.assert_allclose(losses, np.load(model.folder / "expected.npz")["loss"], rtol=0.02)


def test_a_decoder_fuses_after_sharding_too():
    model = Model("llama_adamw")
    fused = apply(apply(model.load(), plan=megatron(gated=True)), "fuse")
    assert {op: count(fused, f"{op}_grad") for op in DECODER} == DECODER
    model.verify(fused)


def fused_like_paddle(function, pipeline="fuse", **inputs):
    program, expected = from_paddle(function, **inputs)
    fused = apply(program, pipeline)
    assert_same(run(fused, inputs).outputs, expected)
    return fused


def test_a_scale_keeps_its_bias():
    inputs = {"x": np.array([1, 2], "float32"), "z": np.array([3, 4], "float32")}
    fused = apply(build(lambda x, z: z + pd.scale(x, scale=2, bias=10), **inputs), "fuse")
    assert run(fused, inputs).outputs["out0"].tolist() == [15, 18]


LINEAR = {"x": floats(3, 5), "w": floats(5, 3), "b": floats(3)}


@pytest.mark.parametrize("addend", [lambda p, x, w, b: p.tanh(x @ w * b), lambda p, x, w, b: b.reshape([3, 1])])
def test_only_a_row_vector_is_a_bias(addend):
    fused = fused_like_paddle(lambda p, x, w, b: x @ w + addend(p, x, w, b), **LINEAR)
    assert count(fused, "fused_gemm_epilogue") == 0


def test_a_fetched_product_stays():
    def model(paddle, x, w, b):
        product = x @ w
        return paddle.nn.functional.relu(product + b), product

    assert count(fused_like_paddle(model, **LINEAR), "matmul") == 1


def test_a_write_between_two_matched_ops_is_not_crossed():
    def model(paddle, x, w, b):
        h = paddle.tanh(x)
        product = h @ w
        paddle._C_ops.scale_(h, 3.0, 0.0, True)
        return product + b, h

    fused = fused_like_paddle(model, **LINEAR)
    assert count(fused, "fused_gemm_epilogue") == 1
    assert_close(run(fused, LINEAR).outputs["out0"], np.tanh(LINEAR["x"]) @ LINEAR["w"] + LINEAR["b"])


def test_the_batch_size_is_not_baked_in():
    program = build(lambda x, w, b: pd.relu(x @ w + b), dynamic=["x"], **LINEAR | {"x": floats(1, 5)})
    got = run(apply(program, "fuse"), LINEAR).outputs["out0"]
    assert_close(got, np.maximum(LINEAR["x"] @ LINEAR["w"] + LINEAR["b"], 0))


def test_each_gelu_keeps_its_formula_also_in_the_written_file():
    def model(paddle, x, w, b):
        return [paddle.nn.functional.gelu(x @ w + b, approximate) for approximate in (False, True)]

    fused = fused_like_paddle(model, **LINEAR)
    loaded = paddle_loads(fused)
    names = [op.name() for op in loaded.global_block().ops]
    assert count(fused, "fused_gemm_epilogue") == 2
    assert (names.count("pd_op.fused_gemm_epilogue"), names.count("pd_op.gelu")) == (2, 1)


NORM = {"x": floats(4, 3, 2, 3), **{name: abs(floats(3, seed=i)) for i, name in enumerate(("m", "v", "s", "b"))}}


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("is_test", [False, True])
def test_batch_norm_keeps_its_mode_and_its_four_vectors_apart(is_test, layout):
    def model(x, m, v, s, b):
        out, mean, variance, *_ = pd.batch_norm(x, m, v, s, b, is_test=is_test, data_format=layout)
        return pd.relu(out), mean, variance

    program = build(model, **NORM)
    fused = apply(program, "fuse")
    assert count(fused, "fused_batch_norm_act") == (not is_test)
    assert_same(run(fused, NORM).outputs, in_paddle(program, NORM))


def test_updates_with_different_betas_stay_apart():
    def update(name, beta1):
        shapes = {"p": 3, "g": 3, "m": 3, "v": 3, "b1": 1, "b2": 1}
        reads = [
            f'%{name}{k} = pd_op.parameter(name = "{name}{k}", shape = [{n}], dtype = float32) : tensor<{n}xf32>'
            for k, n in shapes.items()
        ]
        operands = f"%{name}p, %{name}g, %lr, %{name}m, %{name}v, none, %{name}b1, %{name}b2"
        types = "tensor<3xf32>, " * 3 + "none, tensor<1xf32>, tensor<1xf32>, none"
        return "\n".join(
            [
                *reads,
                f"%{name}:7 = pd_op.adamw({operands}, beta1 = {beta1}) : {types}",
                f'pd_op.write_back(%{name}#0, name = "{name}p")',
            ]
        )

    rate = '%lr = pd_op.parameter(name = "lr", shape = [], dtype = float32) : tensor<f32>'
    updates = "\n".join([rate, update("a", 0.9), update("b", 0.5), update("c", 0.9)])
    program = parse(f"func.func @main() {{\n{updates}\nfunc.return\n}}")
    fused = apply(program, "fuse")
    assert (count(fused, "fused_adam"), count(fused, "adamw")) == (1, 1)
    Checker(program).check(fused, "fuse")


def test_updates_that_feed_each_other_are_not_merged():
    def model(p, g, rate):
        return pd.sgd(pd.sgd(p, rate, g)[0], rate, g)[0]

    program = build(model, p=floats(3), g=floats(3), rate=floats())
    assert count(apply(program, "fuse_optimizer"), "sgd") == 2


def test_clusters_hold_no_denied_op_and_prune_to_the_fetch_list():
    model = Model("mlp_uneven")
    pruned = apply(model.load(), "build_cinn{deny_ops=gelu,relu feed=x fetch_list=fetch_name_1}")
    inside = {op.name for op in pruned.walk() if op.parent_op() and op.parent_op().name == "cinn_op.group"}
    assert inside == {"pd_op.add", "pd_op.softmax", "pd_op.yield"}
    outputs = run(pruned, model.inputs(), load_weights(model.weights, pruned)).outputs
    assert_same(outputs, {"fetch_name_1": np.load(model.folder / "expected.npz")["fetch_name_1"]})
