"""Attention as people write it in Paddle, with Paddle's own backward pass."""

import tempfile

import pytest
from pirkit.formats import load
from pirkit.runtime import Checker, run
from support import apply, assert_same, count, floats, from_paddle

B, S, H, D = 2, 3, 4, 2
E = H * D
SWAP = [0, 2, 1, 3]


def fused(function, pipeline, frozen=(), **inputs):
    """Fuse the function and its gradient, and compare with Paddle."""

    def with_gradients(paddle, **tensors):
        trained = [x for name, x in tensors.items() if name not in frozen]
        for x in trained:
            x.stop_gradient = False
        out = function(paddle, **tensors)
        return [out, *filter(lambda g: g is not None, paddle.static.gradients([paddle.sin(out).sum()], trained))]

    program, expected = from_paddle(with_gradients, **inputs)
    result = apply(program, pipeline)
    assert_same(run(result, inputs).outputs, expected, 1e-4)
    return result


def constant(paddle, value):
    return paddle.full([], value, "float32")


SCORES = {
    "scale on q": lambda p, q, k: p.matmul(q.transpose(SWAP) * 0.3, k.transpose(SWAP), transpose_y=True),
    "scale on q before its transpose": lambda p, q, k: p.matmul((q * 0.3).transpose(SWAP), k.transpose([0, 2, 3, 1])),
    "scale on k": lambda p, q, k: p.matmul(q.transpose(SWAP), k.transpose([0, 2, 3, 1]) / 3),
    "scale on both": lambda p, q, k: p.matmul(q.transpose(SWAP) * 0.5, k.transpose(SWAP) * 0.5, transpose_y=True),
    "two transposes": lambda p, q, k: q.transpose(SWAP) @ k.transpose(SWAP).transpose([0, 1, 3, 2]) * 0.7,
    "divide by a tensor": lambda p, q, k: q.transpose(SWAP) @ k.transpose([0, 2, 3, 1]) / constant(p, 1.7),
    "multiply by a tensor": lambda p, q, k: constant(p, 0.6) * (q.transpose(SWAP) @ k.transpose([0, 2, 3, 1])),
    "work after the transposes": lambda p, q, k: p.matmul(
        p.sin(q.transpose(SWAP)), p.sin(k.transpose(SWAP)), transpose_y=True
    ),
}
QKV = {"q": floats(B, S, H, D), "k": floats(B, 5, H, D, seed=1), "v": floats(B, 5, H, D, seed=2)}


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("spelling", SCORES)
def test_core(spelling, has_mask):
    def attention(paddle, q, k, v, mask):
        scores = SCORES[spelling](paddle, q, k)
        return (paddle.nn.functional.softmax(mask + scores if has_mask else scores) @ v.transpose(SWAP)).transpose(SWAP)

    program = fused(attention, "fuse_dot_product_attention", **QKV, mask=floats(S, 5))
    assert [count(program, op) for op in ("fused_dot_product_attention_grad", "softmax", "scale", "divide")] == [
        1,
        0,
        0,
        0,
    ]


REPEATS = {
    "tile": lambda x: x.unsqueeze(3).tile([1, 1, 1, 2, 1]).reshape([B, 5, H, D]).transpose(SWAP),
    "expand": lambda x: x.transpose(SWAP).unsqueeze(2).expand([B, 2, 2, 5, D]).reshape([B, H, 5, D]),
    "tile of whole groups": lambda x: x.unsqueeze(2).tile([1, 1, 2, 1, 1]).reshape([B, 5, H, D]).transpose(SWAP),
}


@pytest.mark.parametrize("repeat", REPEATS)
def test_grouped_queries(repeat):
    def attention(paddle, q, k, v):
        scores = paddle.matmul(q.transpose(SWAP), REPEATS[repeat](k), transpose_y=True)
        return paddle.nn.functional.softmax(scores) @ REPEATS[repeat](v)

    program = fused(
        attention, "fuse_dot_product_attention", q=QKV["q"], k=floats(B, 5, 2, D), v=floats(B, 5, 2, D, seed=1)
    )
    assert count(program, "fused_dot_product_attention_grad") == 1
    assert count(program, "unsqueeze") == (2 if repeat == "tile of whole groups" else 0)


def test_softmax_on_another_axis_is_left_alone():
    def attention(paddle, q, k, v):
        return paddle.nn.functional.softmax(SCORES["scale on q"](paddle, q, k), 0) @ v.transpose(SWAP)

    assert count(fused(attention, "fuse", **QKV), "softmax") == 1


def heads(x):
    return x.reshape([0, 0, H, D]).transpose(SWAP)


PROJECTIONS = {
    "separate": lambda p, x, w, b: [
        heads(x @ (w[:, i * E : i * E + E] * 1.0) + b[i * E : i * E + E]) for i in range(3)
    ],
    "no key bias": lambda p, x, w, b: [
        heads(x @ w[:, :E] + b[:E]),
        heads(x @ w[:, E : 2 * E]),
        heads(x @ w[:, 2 * E :]),
    ],
    "split": lambda p, x, w, b: map(heads, p.split(x @ w + b, 3, -1)),
    "sections": lambda p, x, w, b: map(heads, p.split(x @ w, [E, E, E], 2)),
    "by head": lambda p, x, w, b: p.split((x @ w + b).reshape([0, 0, H, 3 * D]).transpose(SWAP), 3, -1),
    "by head, split first": lambda p, x, w, b: [
        t.transpose(SWAP) for t in p.split((x @ w + b).reshape([0, 0, -1, 3 * D]), 3, -1)
    ],
    "indexed": lambda p, x, w, b: (lambda t: (t[0], t[1], t[2]))(
        (x @ w + b).reshape([B, S, 3, H, D]).transpose([2, 0, 3, 1, 4])
    ),
    "unbound": lambda p, x, w, b: [t.transpose(SWAP) for t in (x @ w + b).reshape([B, S, 3, H, D]).unbind(2)],
}


@pytest.mark.parametrize(("norm", "scale"), [("pre", D**-0.5), ("post", 0.3)])
@pytest.mark.parametrize("projection", PROJECTIONS)
def test_block(projection, norm, scale):
    def block(paddle, x, w, b, out_w, gain, mask):
        functional = paddle.nn.functional
        q, k, v = PROJECTIONS[projection](paddle, functional.layer_norm(x, [E], gain) if norm == "pre" else x, w, b)
        weights = functional.softmax(paddle.matmul(q, k, transpose_y=True) * scale + mask)
        total = x + (weights @ v).transpose(SWAP).reshape([0, 0, E]) @ out_w
        return total if norm == "pre" else functional.layer_norm(total, [E], gain)

    inputs = {
        "x": floats(B, S, E),
        "w": floats(E, 3 * E) / 3,
        "b": floats(3 * E),
        "out_w": floats(E, E),
        "gain": floats(E),
    }
    program = fused(block, "fused_attention", frozen=["mask"], **inputs, mask=floats(B, 1, S, S))
    assert [count(program, op) for op in ("fused_attention", "fused_attention_grad", "matmul", "matmul_grad")] == [
        1,
        1,
        0,
        0,
    ]


@pytest.mark.parametrize("normalize_before", [False, True])
def test_training_dropout_keeps_its_masks(normalize_before):
    """Our random numbers are not Paddle's, so the comparison is with the unfused program."""
    import paddle

    paddle.enable_static()
    main = paddle.static.Program()
    with paddle.static.program_guard(main, paddle.static.Program()):
        layer = paddle.nn.TransformerEncoderLayer(E, H, 16, dropout=0.3, normalize_before=normalize_before)
        loss = paddle.sin(layer(paddle.static.data("x", [B, S, E]))).mean()
        paddle.optimizer.SGD(0.1).minimize(loss)
        paddle._pir_ops.fetch(loss, "loss", 0)
    with tempfile.TemporaryDirectory() as folder:
        paddle.base.core.serialize_pir_program(main, f"{folder}/model.json")
        program = load(f"{folder}/model.json")
    checker = Checker(program)
    for pipeline, dropouts in (("fuse", 0), ("fuse_dot_product_attention", 3), ("fuse,unfuse,dce", 4)):
        result = apply(program, pipeline)
        assert (count(result, "dropout"), count(result, "dropout_grad")) == (dropouts, dropouts)
        checker.check(result, pipeline)
    shard = {"mesh": {"a": 2, "b": 3}, "shard": {"x": ["a", "b", "_"]}, "passes": {"fuse": {}}}
    checker.check(apply(program, plan=shard), "sharding")
