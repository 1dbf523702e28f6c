"""What Paddle's own inference passes leave opens, gives the results of the program before, and goes back to Paddle."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from pirkit.formats import load, save
from pirkit.runtime import run
from support import _execute, assert_close, count, floats, in_paddle, paddle_loads

TOKENS, IMAGE = floats(2, 5, 8), floats(2, 4, 5, 6)


def linear(x, weight, width):
    return paddle.matmul(x, weight(8, width)) + weight(width)


def norm(x, weight):
    return F.layer_norm(x, 8, weight(8), weight(8))


def convolved(x, weight):
    return F.conv2d(x, weight(4, 4, 3, 3), padding=1) + weight(1, 4, 1, 1)


def attention(x, weight):
    packed = linear(x, weight, 24).reshape([2, 5, 3, 2, 4]).transpose([2, 0, 3, 1, 4])
    q, k, v = packed[0], packed[1], packed[2]
    weights = F.softmax(paddle.scale(paddle.matmul(q, k.transpose([0, 1, 3, 2])), 0.3))
    return paddle.matmul(weights, v).transpose([0, 2, 1, 3]).reshape([2, 5, 8])


def rms_norm(x, weight):
    return paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * x * weight(8)


def rows(x):
    return x.transpose([0, 2, 3, 1]).flatten(1)


CASES = {
    "fc": ("matmul_add_act", TOKENS, lambda x, w: F.relu(linear(x, w, 6))),
    "fused_fc_elementwise_layernorm": (
        "matmul_add_act fc_elementwise_layernorm",
        TOKENS,
        lambda x, w: norm(linear(x, w, 8) + x, w),
    ),
    "fused_conv2d_add_act": ("conv2d_add_act", IMAGE, lambda x, w: F.relu(convolved(x, w))),
    "fused_conv2d_add_act, residual": ("conv2d_add_act", IMAGE, lambda x, w: F.relu(x + convolved(x, w))),
    "fused_conv2d_add_act, identity": ("conv2d_add", IMAGE, convolved),
    "fused_embedding_eltwise_layernorm": (
        "embedding_eltwise_layernorm",
        np.arange(10).reshape(2, 5) % 7,
        lambda x, w: norm(F.embedding(x, w(7, 8)) + F.embedding(x, w(9, 8)), w),
    ),
    "multihead_matmul": ("multihead_matmul", TOKENS, attention),
    "fused_bias_residual_layernorm": ("add_norm", TOKENS, lambda x, w: norm(x + F.tanh(x), w)),
    "fused_rms_norm_quant": ("add_norm", TOKENS, rms_norm),
    "fused_rms_norm_quant, residual": ("add_norm", TOKENS, lambda x, w: rms_norm(x + F.tanh(x), w)),
    "fusion_transpose_flatten_concat": (
        "transpose_flatten_concat",
        IMAGE,
        lambda x, w: paddle.concat([rows(x), rows(F.tanh(x))], 1),
    ),
}


QUICK = ("fc", "fused_conv2d_add_act, residual", "multihead_matmul")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.sweep) for name in CASES]
)
def test_paddles_fusion_opens(name, tmp_path):
    passes, x, model = CASES[name]
    weights = {}

    def weight(*shape):
        key = f"w{len(weights)}"
        weights[key] = floats(*shape, seed=len(weights)) / 2
        return paddle.pir.core.create_parameter("float32", shape, key, initializer=paddle.nn.initializer.Constant())

    paddle.enable_static()
    program = paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()):
        paddle._pir_ops.fetch(model(paddle.static.data("x", x.shape, x.dtype.name), weight), "out", 0)
    expected = _execute(program.clone(), {"x": x}, weights, None)["out"]

    manager = paddle.pir.PassManager(4)
    for step in passes.split():
        manager.add_pass(f"{step}_fuse_pass", {})
    manager.run(program)
    paddle.base.core.serialize_pir_program(program, str(tmp_path / "model.json"))

    opened = load(tmp_path / "model.json")
    assert count(opened, name.partition(",")[0]) == 1, str(program)
    assert_close(run(opened, {"x": x}, weights).outputs["out"], expected)
    save(opened, tmp_path / "cpu.json", target="cpu")
    assert_close(in_paddle(load(tmp_path / "cpu.json"), {"x": x}, weights)["out"], expected)
    assert f"pd_op.{name.partition(',')[0]}" in str(paddle_loads(opened))
