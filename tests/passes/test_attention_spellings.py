"""The parts of a decoder as people write them in Paddle, with Paddle's own backward pass."""

import tempfile

import numpy as np
import pytest
from pirkit.formats import load
from pirkit.runtime import Checker, run
from support import apply, assert_same, count, floats, from_paddle

B, S, H, D = 2, 3, 4, 2
E = H * D
SWAP = [0, 2, 1, 3]
FLASH = "fuse_dot_product_attention{flash=true}"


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
    "interleave": lambda x: x.transpose(SWAP).repeat_interleave(2, 1),
    "flatten": lambda x: x[:, :, :, None].expand([-1, -1, -1, 2, -1]).flatten(2, 3).transpose(SWAP),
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
    assert count(program, "repeat_interleave") == 0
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
    for pipeline, dropouts in (("fuse", 0), ("fuse_dot_product_attention", 3), (FLASH, 3), ("fuse,unfuse,dce", 4)):
        result = apply(program, pipeline)
        assert (count(result, "dropout"), count(result, "dropout_grad")) == (dropouts, dropouts)
        checker.check(result, pipeline)
    shard = {"mesh": {"a": 2, "b": 3}, "shard": {"x": ["a", "b", "_"]}, "passes": {"fuse": {}}}
    checker.check(apply(program, plan=shard), "sharding")


def only(program, name):
    (op,) = (op for op in program.walk() if op.name == f"pd_op.{name}")
    return op


def lower(paddle, diagonal=0):
    return paddle.tril(paddle.ones([S, S], "bool"), diagonal)


def distance_mask(paddle, compare):
    at = paddle.arange(S)
    return paddle.where(compare(at[:, None], at[None]), 0.0, -1e9).astype("float32")


LEAST = float(np.finfo("float32").min)
MASKS = {
    "triu": (True, lambda p, x, keep: x + p.triu(p.full([S, S], -np.inf), 1)),
    "one minus tril": (True, lambda p, x, keep: x + (1 - lower(p).astype("float32")) * -1e4),
    "positions": (True, lambda p, x, keep: x + distance_mask(p, lambda i, j: j < i + 1)),
    "where": (True, lambda p, x, keep: p.where(lower(p), x, p.full_like(x, LEAST))),
    "masked_fill": (True, lambda p, x, keep: x.masked_fill(~lower(p), -np.inf)),
    "corner of a larger one": (True, lambda p, x, keep: x + p.triu(p.full([8, 8], -1e9), 1)[:S, :S]),
    "one key ahead": (False, lambda p, x, keep: p.where(lower(p, 1), x, -1e9)),
    "no diagonal": (False, lambda p, x, keep: p.where(lower(p, -1), x, -1e9)),
    "later keys": (False, lambda p, x, keep: x + distance_mask(p, lambda i, j: j >= i)),
    "transposed": (False, lambda p, x, keep: x + p.triu(p.full([S, S], -1e9), 1).T),
    "window": (False, lambda p, x, keep: p.where(lower(p) & ~lower(p, -2), x, -1e9)),
    "one row for all": (False, lambda p, x, keep: x + p.triu(p.full([S, S], -1e9), 1)[:1]),
    "mild penalty": (False, lambda p, x, keep: x + p.triu(p.full([S, S], -2.0), 1)),
    "padding added": (False, lambda p, x, keep: x + p.where(keep & lower(p), 0.0, LEAST).astype("float32")),
    "padding filled": (False, lambda p, x, keep: x.masked_fill(~(keep & lower(p)), -1e4)),
    "both kinds": (False, lambda p, x, keep: p.where(lower(p), x, -1e9) + (keep[1].astype("float32") - 1) * 1e9),
    "scale after the mask": (False, lambda p, x, keep: (x + p.triu(p.full([S, S], -0.1), 1)) * 4),
}
SELF = {name: floats(B, S, H, D, seed=seed) for seed, name in enumerate("qkv")}
PADDED = np.array([[False, True, True], [True, True, False]]).reshape(B, 1, 1, S)
"""The first query of the first row sees no key."""


def masked_attention(mask):
    def attention(paddle, q, k, v, keep):
        weights = paddle.nn.functional.softmax(
            mask(paddle, SCORES["two transposes"](paddle, q, k), keep), -1, "float32"
        )
        return weights.astype("float32") @ v.transpose(SWAP)

    return attention


@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask):
    is_causal, function = MASKS[mask]
    program = fused(masked_attention(function), "fuse", frozen=["keep"], **SELF, keep=PADDED)
    op = only(program, "flash_attn_grad")
    assert (op["causal"], op["attn_mask"] is None, count(program, "softmax")) == (is_causal, is_causal, 0)


def test_paddles_own_function():
    def attention(paddle, q, k, v):
        return paddle.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    shared = {name: SELF[name][:, :, :2].copy() for name in "kv"}
    op = only(fused(attention, "fuse", q=SELF["q"], **shared), "flash_attn_grad")
    assert op["causal"] and op["k"].type.get_shape()[2] == 2


def test_a_score_that_is_replaced_by_a_small_number_is_no_mask():
    attention = masked_attention(lambda p, x, keep: x.masked_fill(~keep, -1.0))
    assert count(fused(attention, "fuse", frozen=["keep"], **SELF, keep=PADDED), "softmax") == 1


def test_einsum_and_a_dead_reader():
    def attention(paddle, q, k, v):
        weights = paddle.nn.functional.softmax(paddle.einsum("bqhd,bkhd->bhqk", q, k) / D**0.5)
        weights.max()
        return paddle.einsum("bhqk,bkhd->bqhd", weights, v)

    program = fused(attention, "fuse", **QKV)
    assert [count(program, op) for op in ("flash_attn_grad", "einsum", "transpose", "scale")] == [1, 0, 0, 0]


@pytest.mark.parametrize(("mask_is_merged", "rate"), [(True, 0), (False, 0), (False, 0.5)])
def test_heads_that_are_merged_into_the_batch(mask_is_merged, rate):
    def attention(paddle, q, k, v, mask):
        q, k, v = (x.transpose(SWAP).reshape([B * H, -1, D]) for x in (q, k, v))
        scores = paddle.bmm(q, k.transpose([0, 2, 1])) * 0.3
        if mask_is_merged:
            scores += mask.reshape([B * H, S, 5])
        else:
            scores = (scores.reshape([B, H, S, 5]) + mask).reshape([B * H, S, 5])
        weights = paddle.nn.functional.dropout(paddle.nn.functional.softmax(scores), rate)
        return paddle.bmm(weights, v).reshape([B, H, S, D])

    inputs = QKV | {"mask": floats(B, H, S, 5)}
    if rate:
        assert count(apply(from_paddle(attention, **inputs)[0], "fuse"), "bmm") == 2
    else:
        program = fused(attention, "fuse", frozen=["mask"], **inputs)
        assert [count(program, op) for op in ("flash_attn_grad", "bmm", "softmax")] == [1, 0, 0]


def test_a_trained_bias_keeps_its_gradient():
    def attention(paddle, q, k, v, bias):
        return masked_attention(lambda p, x, keep: x + bias)(paddle, q, k, v, None)

    assert count(fused(attention, "fuse", **SELF, bias=floats(H, S, S)), "fused_dot_product_attention_grad") == 1


NORMS = {
    "pow": lambda p, x, w: p.rsqrt(x.astype("float32").pow(2).mean(-1, keepdim=True) + 0.1) * x * w,
    "product and quotient": lambda p, x, w: w * (x / p.sqrt(p.mean(x * x, 2, True) + 0.1)),
    "powers": lambda p, x, w: x * ((x**2).mean(-1, True) + 0.1) ** -0.5 * (1 + w),
    "no weight": lambda p, x, w: x * (1 / (x.square().mean(-1, True) + 0.1).sqrt()) + x,
    "not: another axis": lambda p, x, w: x * p.rsqrt(x.square().mean(1, True) + 0.1) * w,
    "not: epsilon outside": lambda p, x, w: x / (x.square().mean(-1, True).sqrt() + 0.1) * w,
    "not: another tensor": lambda p, x, w: p.sin(x) * p.rsqrt(x.square().mean(-1, True) + 0.1) * w,
}


@pytest.mark.parametrize("spelling", NORMS)
def test_rms_norm(spelling):
    program = fused(NORMS[spelling], "fuse", x=floats(B, S, E), w=floats(E))
    is_norm = not spelling.startswith("not")
    assert (count(program, "rms_norm_grad"), count(program, "mean")) == (is_norm, not is_norm)


def by_halves(p, x, sin, cos, halves=lambda x: (x[..., :2], x[..., 2:])):
    first, second = halves(x)
    return x * cos + p.concat([-second, first], -1) * sin


def apart(p, first, second, sin, cos):
    sin, cos = sin[..., :2], cos[..., :2]
    return [first * cos - second * sin, first * sin + second * cos]


def looked_up(p, x, sin, cos):
    at = p.arange(S).flip(0).expand([B, S])
    return by_halves(p, x, *(table.squeeze([0, 2])[at].unsqueeze(2) for table in (sin, cos)))


ROTARIES = {
    "slices": by_halves,
    "chunk": lambda p, *given: by_halves(p, *given, lambda x: x.chunk(2, -1)),
    "sections": lambda p, *given: by_halves(p, *given, lambda x: x.split([2, 2], -1)),
    "heads first": lambda p, x, sin, cos: by_halves(p, x.transpose(SWAP), sin[0, :, 0], cos[0, :, 0]),
    "positions": looked_up,
    "halves apart": lambda p, x, *tables: p.concat(apart(p, *x.chunk(2, -1), *tables), -1),
    "neighbours": lambda p, x, sin, cos: x * cos + p.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin,
    "neighbours apart": lambda p, x, *tables: p.stack(apart(p, x[..., ::2], x[..., 1::2], *tables), -1).flatten(3),
    "not: uneven parts": lambda p, *given: by_halves(p, *given, lambda x: (x[..., :1], x[..., 1:])),
    "not: the other way": lambda p, *given: by_halves(p, *given, lambda x: (x[..., 2:], x[..., :2])),
}


@pytest.mark.parametrize("spelling", ROTARIES)
def test_rotary_embedding(spelling):
    tables = {"sin": floats(1, S, 1, 4), "cos": floats(1, S, 1, 4, seed=1)}

    def rotated(paddle, x, sin, cos):
        return ROTARIES[spelling](paddle, x, sin, cos)

    program = fused(rotated, "fuse", frozen=tables, x=floats(B, S, S, 4), **tables)
    assert count(program, "fused_rotary_position_embedding_grad") == (not spelling.startswith("not"))
    assert count(program, "gather_nd") == 0


def test_swiglu():
    def gated(paddle, a, b):
        silu = paddle.nn.functional.silu
        return silu(a) * b + a * (b * paddle.nn.functional.sigmoid(b)) + silu(b) * a[:, :1]

    program = fused(gated, "fuse_swiglu", a=floats(S, E), b=floats(S, E, seed=1))
    assert (count(program, "swiglu_grad"), count(program, "silu")) == (2, 1)
