"""Ops that Paddle's CPU build cannot run, and edge cases, against formulas."""

import math

import numpy as np
import pytest
from pirkit.dialects import PirkitError, pd
from pirkit.runtime import run
from samples import between, ints
from support import apply, assert_close, build, floats, in_paddle

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


@pytest.mark.parametrize("key_heads", [1, 2, 4])
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention(key_heads, causal):
    q, k, v, mask = floats(2, 3, 4, 6), floats(2, 5, key_heads, 6), floats(2, 5, key_heads, 7), floats(2, 1, 3, 5)
    scores = np.einsum("bqhd,bkhd->bhqk", q, k.repeat(4 // key_heads, 2)) / np.float32(math.sqrt(6)) + mask
    scores = np.where(np.tri(3, 5, 2, bool) | (not causal), scores, -np.inf)
    out, _, lse, _ = pd.flash_attn(q, k, v, None, mask, causal=causal)
    assert_close(out, np.einsum("bhqk,bkhd->bqhd", np.exp(log_softmax(scores)), v.repeat(4 // key_heads, 2)))
    assert_close(lse, np.log(np.exp(scores).sum(-1)))


def test_a_query_that_sees_no_key_gives_zeros():
    out = pd.flash_attn(floats(1, 3, 1, 2), floats(1, 1, 1, 2), np.ones((1, 1, 1, 2), "float32"), causal=True)[0]
    assert_close(out[0, :, 0, 0], np.float32([0, 0, 1]))


def test_attentions_gradient_draws_the_same_dropout():
    q, v, incoming = floats(2, 5, 3, 4), floats(2, 5, 3, 4, seed=1), floats(2, 5, 3, 4, seed=2)
    out, weights, lse, seed = pd.flash_attn(q, q, v, dropout=0.5, return_softmax=True, key=3)
    assert 0.3 < (weights == 0).mean() < 0.7
    for_v = pd.flash_attn_grad(q, q, v, out, lse, seed, None, incoming, dropout=0.5)[2]
    assert_close(for_v, np.einsum("bhqk,bqhd->bkhd", weights, incoming))


def test_rotary_embedding_multiplies_by_a_complex_phase():
    q, angles = floats(2, 5, 3, 8), np.arange(5)[:, None] * 100.0 ** -(np.arange(4) / 4)
    phase = np.exp(1j * angles)[:, None].astype("complex64")
    assert_close(pd.fused_rotary_position_embedding(q, rotary_emb_base=100)[0], (q.view("complex64") * phase).view("f"))
    ids, doubled = ints(2, 5, below=5), np.tile(angles, 2).astype("float32")
    turned = (q[..., :4] + 1j * q[..., 4:]) * phase[ids]
    got = pd.fused_rotary_position_embedding(
        q, None, None, np.sin(doubled), np.cos(doubled), ids, use_neox_rotary_style=False
    )
    assert_close(got[0], np.concatenate([turned.real, turned.imag], -1))


def test_rms_norm():
    x, scale = floats(2, 3, 5), floats(5)
    inverse = 1 / np.sqrt((x * x).mean(-1) + np.float32(0.1))
    for y, invvar in pd.rms_norm(x, scale, epsilon=0.1), pd.fused_rms_norm_ext(x, scale, epsilon=0.1):
        assert_close(y, x * inverse[..., None] * scale)
        assert_close(invvar, inverse)


def test_parameter_gradients_accumulate_in_float32():
    x, dout, weight, bias = floats(2, 5, 3, dtype="float16"), floats(2, 5, 4, dtype="float16"), floats(3, 4), floats(4)
    got = pd.fused_linear_param_grad_add(x, dout, weight, bias)
    assert_close(got[0], weight + np.einsum("abk,abn->kn", x.astype("f"), dout.astype("f")))
    assert_close(got[1], bias + dout.astype("f").sum((0, 1)))


def test_cross_entropies_over_the_whole_vocabulary():
    logits, labels, weights = floats(4, 7), ints(4, 3, below=7), between(0, 1, 4, 3)
    losses = -np.take_along_axis(log_softmax(logits), labels, 1) * (labels != labels[0, 0])
    ignored = int(labels[0, 0])
    assert_close(pd.c_softmax_with_cross_entropy(logits, labels[:, :1], ignore_index=ignored)[1], losses[:, :1])
    softmax, loss = pd.c_softmax_with_multi_label_cross_entropy(logits, labels, weights, ignore_index=ignored)
    assert_close(softmax, np.exp(log_softmax(logits)))
    assert_close(loss, (losses * weights).sum(1, keepdims=True))


def test_one_ranks_cross_entropy_is_not_run_alone():
    inputs = {"x": floats(4, 7), "label": ints(4, 1, below=7)}
    program = build(lambda x, label: pd.c_softmax_with_cross_entropy(x, label, nranks=2), **inputs)
    with pytest.raises(PirkitError, match="2 ranks on ring 0"):
        run(program, inputs)


def test_dispatch_matches_paddles_reference():
    import paddle
    from paddle.incubate.nn.functional.moe_gate_dispatch import math_moe_gate_dispatch

    x, gates = floats(7, 5), between(0.1, 1, 7, 3)
    paddle.disable_static()
    want = math_moe_gate_dispatch(paddle.to_tensor(x), paddle.to_tensor(gates), None, 2, 7, True)
    for ours, theirs in zip(pd.moe_gate_dispatch(x, gates, k=2, capacity=7), want, strict=True):
        assert_close(ours, theirs.numpy().astype(ours.dtype))


@pytest.mark.parametrize("use_pad", [True, False])
def test_combining_undoes_dispatch_for_the_tokens_that_fit(use_pad):
    x, gates = floats(7, 5), between(0.1, 1, 7, 3)
    y, weights, rows, ends, experts = pd.moe_gate_dispatch(x, gates, k=2, capacity=3, use_pad=use_pad)
    assert np.bincount(experts[weights > 0]).tolist() == np.minimum(np.diff(ends, prepend=0), 3).tolist()
    assert (weights == 0).any()
    assert_close(pd.moe_combine(y, weights, rows.T), x * weights.sum(1, keepdims=True))


def dropout_add_and_gradient(x, y):
    out, seed_offset = pd.fused_dropout_add(x, y, p=0.25, key=5)
    return out, pd.fused_dropout_add_grad(seed_offset, x, p=0.25)[0]


def test_fused_dropout_keeps_its_mask():
    inputs = {"x": floats(20, 30), "y": floats(20, 30, seed=1)}
    program = build(dropout_add_and_gradient, **inputs)
    plain = build(lambda x, y: pd.dropout(x, p=0.25, mode="upscale_in_train", key=5)[0], **inputs)
    ours = run(program, inputs, steps=2).outputs
    assert_close(ours["out1"], run(plain, inputs, steps=2).outputs["out0"])
    for outputs in ours, in_paddle(apply(program, "unfuse"), inputs, steps=2):
        assert_close(outputs["out0"], outputs["out1"] + inputs["y"])
        assert 0.2 < (outputs["out1"] == 0).mean() < 0.3 and not np.array_equal(*outputs["out1"])


@pytest.mark.parametrize("rate", [0, 0.3, 7, 900, 1e7])
def test_poisson_has_its_rate_for_mean_and_variance(rate):
    counts = pd.poisson(np.full(20_000, rate, "float64"), key=1)
    assert counts.mean() == pytest.approx(rate, abs=4 * math.sqrt(rate / counts.size))
    assert counts.var() == pytest.approx(rate, rel=0.06)


def test_bernoulli():
    chances = np.float32([0, 0.3, 1])
    assert pd.bernoulli(np.tile(chances, (20_000, 1))).mean(0) == pytest.approx(chances, abs=0.015)
    with pytest.raises(ValueError, match="outside 0 to 1"):
        pd.bernoulli(chances + 1)


def test_special_functions_are_exact_in_float64():
    x = np.concatenate([np.linspace(-7.3, 40, 101), [1e-9, 1e9]])
    assert pd.lgamma(x) == pytest.approx(list(map(math.lgamma, x)), rel=1e-12, abs=1e-13)
    assert pd.digamma(np.array([1.0, -0.5])) == pytest.approx(
        [-np.euler_gamma, 2 - np.euler_gamma - math.log(4)], 1e-12
    )
    assert pd.digamma_grad(np.array([1.0, -0.5]), np.ones(2)) == pytest.approx([np.pi**2 / 6, np.pi**2 / 2 + 4], 1e-12)
    assert pd.lgamma(np.array([0.0, -3.0])).tolist() == [math.inf] * 2
    y = np.array([0, 1e-12, 1e-4, -0.3, 0.9, 1 - 1e-12])
    assert list(map(math.erf, pd.erfinv(y))) == pytest.approx(y, rel=1e-12, abs=0)
    assert pd.erfinv(np.array([-1.0, 1.0])).tolist() == [-math.inf, math.inf]


def test_gradients_at_zeros_are_finite():
    x, ones = np.float32([[0, 2, 3], [0, 0, 5], [0, 0, 0]]), np.ones(3, "float32")
    assert pd.prod_grad(x, pd.prod(x, axis=[1]), ones, axis=[1]).tolist() == [[6, 0, 0], [0, 0, 0], [0, 0, 0]]
    assert pd.p_norm_grad(x, pd.p_norm(x), ones)[1:].tolist() == [[0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("name", ["argmax", "argmin", "logsumexp"])
def test_a_split_axis_with_infinities_and_nans(name):
    x = np.float32([[1, np.nan, 3, np.nan], [-np.inf] * 4, [0, np.inf, np.inf, -np.inf], [2, 5, 2, 5]])
    program = build(lambda x: getattr(pd, name)(x, axis=[1] if name == "logsumexp" else 1), x=x)
    with np.errstate(all="ignore"):
        want = np.logaddexp.reduce(x, 1) if name == "logsumexp" else getattr(np, name)(x, 1)
    for form in program, apply(program, plan={"mesh": {"a": 3}, "shard": {"x": ["_", "a"]}}):
        assert_close(run(form, {"x": x}).outputs["out0"], want)


def test_gradient_of_eig_matches_differences():
    """Paddle's own gives a complex tensor where it declares a real one."""

    def loss(x):
        values, vectors = pd.eig(x)
        return np.sin(values.real).sum() + np.cos(values.imag).sum() + np.square(np.square(np.abs(vectors))).sum()

    x, step = floats(3, 4, 4, dtype="float64"), floats(3, 4, 4, seed=1, dtype="float64") * 1e-6
    values, vectors = pd.eig(x)
    incoming = np.cos(values.real) - 1j * np.sin(values.imag), 4 * np.square(np.abs(vectors)) * vectors
    slope = (pd.eig_grad(values, vectors, *incoming) * step).sum()
    assert slope == pytest.approx((loss(x + step) - loss(x - step)) / 2, rel=1e-4)
    with pytest.raises(PirkitError, match="only for real matrices"):
        pd.eig_grad(*pd.eig(x + 1j * x[::-1]), *incoming)


def test_gradient_of_a_complex_determinants_sign_matches_differences():
    x, step = (floats(2, 3, 3, seed=i, dtype="float64") + 1j * floats(2, 3, 3, seed=i + 2) for i in (0, 1))
    weights = np.array([[1 + 2j, -1j], [0.5, 2]])
    up, down = ((pd.slogdet(x + way * step) * weights.conj()).real.sum() for way in (1e-6, -1e-6))
    slope = (pd.slogdet_grad(x, pd.slogdet(x), weights).conj() * step).real.sum()
    assert slope == pytest.approx((up - down) / 2e-6, rel=1e-4)
