"""Attention and feed-forward blocks as single ops."""

import math
from typing import Any

from ...define.definition import Op, composite, pd
from ...define.dims import Shaped, same, same_dims
from ...define.kinds import Double, Float, Index, Own, Precise, Tensor
from ...define.targets import HALVES, NO_BFLOAT16, runs_on
from ...errors import require, require_supported
from ..common.bodies import widen
from ..common.derived import derive_grad
from ..random.draws import Key
from .flash_attention import flash_attn, full_mask, require_head_size
from .linear import activate, linear

SWAP_HEADS = (0, 2, 1, 3)
UPSCALE = "upscale_in_train"


def dropout_if_any(
    x: Tensor, p: float, is_test: bool, mode: str, fix_seed: bool, seed: int, key: int
) -> tuple[Tensor, Any]:
    """The result, and the mask if anything is dropped."""
    if p == 0 or (is_test and mode == UPSCALE):
        return x, None
    return pd.dropout(x, p=p, is_test=is_test, mode=mode, fix_seed=fix_seed, seed=seed, key=key)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Grouped-query attention: each key and value head serves several query heads in a row."""
    if x.shape[2] == heads:
        return x
    require(x.shape[2] > 0 and heads > 0 and heads % x.shape[2] == 0, f"{x.shape[2]} heads cannot serve {heads}")
    copies = pd.tile(pd.unsqueeze(x, axis=[3]), repeat_times=[1, 1, 1, heads // x.shape[2], 1])
    return pd.flatten(copies, start_axis=2, stop_axis=3)


@composite(fused=True, results="out softmax_out rng_state")
def fused_dot_product_attention(
    q: Float,
    k: Float,
    v: Float,
    bias: Float | None = None,
    cu_seqlen_q: Index | None = None,
    cu_seqlen_kv: Index | None = None,
    *,
    scaling_factor: Precise,
    dropout_probability: Precise = 0.0,
    is_training: bool = False,
    mask_type_str: str = "none",
    bias_type_str: str = "none",
    key: Key = 0,
    seed: Own[int] = -1,
    dropout_mode: Own[str] = UPSCALE,
) -> tuple[Tensor, Tensor, Tensor]:
    """On [batch, sequence, heads, size]. `softmax_out` is each row's log-sum-exp. A `seed` of -1 is not fixed."""
    require(q.ndim == k.ndim == v.ndim == 4, "q, k and v must have four dimensions")
    require(
        mask_type_str == "none" and cu_seqlen_q is None and cu_seqlen_kv is None, "only an additive bias is supported"
    )
    require(
        bias_type_str == ("none" if bias is None else "post_scale_bias"), f"bias_type_str cannot be {bias_type_str!r}"
    )
    k, v = (pd.transpose(_repeat_heads(x, q.shape[2]), perm=SWAP_HEADS) for x in (k, v))
    scores = pd.matmul(pd.transpose(q, perm=SWAP_HEADS) * scaling_factor, k, transpose_y=True)
    scores = scores if bias is None else scores + bias
    weights, _ = dropout_if_any(
        pd.softmax(scores), dropout_probability, not is_training, dropout_mode, seed >= 0, max(seed, 0), key
    )
    largest = pd.max(widen(scores), axis=[-1], keepdim=True)
    log_sum = largest + pd.log(pd.sum(pd.exp(widen(scores) - largest), axis=[-1], keepdim=True))
    return pd.transpose(pd.matmul(weights, v), perm=SWAP_HEADS), log_sum, pd.full(shape=[2], value=0, dtype="int64")


derive_grad(
    fused_dot_product_attention,
    "q k v bias? cu_seqlen_q? cu_seqlen_kv? out softmax_out rng_state out_grad",
    of="q k v bias",
    omit="is_training",
    is_training=True,
)


_CORE = runs_on(fused_dot_product_attention, gpu=HALVES, cudnn_frontend=True, private="softmax_out rng_state")
_CORE.needs(lambda: "out softmax_out rng_state")
_CORE_GRAD = _CORE.of_grad()
_CORE_GRAD.needs(lambda: "q_grad k_grad v_grad")


@_CORE_GRAD.reads
def _(out: Shaped, softmax_out: Shaped, rng_state: Shaped, out_grad: Shaped) -> None:
    batch, queries, heads, _ = same_dims(out, out_grad)
    if softmax_out.ndim == 4:
        for pair in zip(softmax_out.dims, (batch, heads, queries)):
            same(*pair)


@_CORE.condition
def _(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> None:
    require_head_size(q, v)
    if bias is not None:
        is_per_head = bias.ndim == 4 and bias.shape[1] != 1
        fits = bias.ndim == 4 and bias.shape[3] == k.shape[1] and (not is_per_head or bias.shape[2] == q.shape[1])
        require(fits, "the kernel takes a bias for each key, and for each query too if it is for each head")


def _flash(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, rate: float, key: int) -> Tensor | None:
    """None where `flash_attn` has no kernel. It scales by the head size alone, so q takes the rest."""
    size = q.shape[3]
    if q.dtype.name not in HALVES.split() or size <= 0 or size % 8:
        return None
    rest = scale * math.sqrt(size)
    q = q if math.isclose(rest, 1, rel_tol=1e-6) else q * rest
    return flash_attn(q, k, v, None, full_mask(mask, q, k), dropout=rate, key=key)[0]


@_CORE.parts
def _(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    *,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    key: int,
    seed: int,
    dropout_mode: str,
) -> Tensor | None:
    if dropout_probability and (seed >= 0 or dropout_mode != UPSCALE):
        return None
    return _flash(q, k, v, bias, scaling_factor, dropout_probability * is_training, key)


def _norm(x: Tensor, scale: Any, bias: Any, epsilon: float, is_here: bool) -> tuple[Any, Any, Any]:
    return pd.layer_norm(x, scale, bias, epsilon=epsilon, begin_norm_axis=x.ndim - 1) if is_here else (x, None, None)


def plus(x: Tensor, other: Any) -> Tensor:
    return x if other is None else x + other


def _project_qkv(
    x: Tensor, weight: Tensor, bias: Any, heads: int, is_transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Before and after the bias, and as [3, batch, heads, sequence, size]."""
    if is_transposed:
        require(heads > 0 and weight.ndim == 2, "a transposed qkv_weight has two dimensions, and needs num_heads")
        product = pd.matmul(x, weight)
        biased = plus(product, bias)
        packed = pd.reshape(biased, shape=[0, 0, 3, heads, weight.shape[1] // (3 * heads)])
    else:
        product = pd.einsum([x, weight], equation="bse,thde->bsthd")[0]
        packed = biased = plus(product, bias)
    return product, biased, pd.transpose(packed, perm=[2, 0, 3, 1, 4])


@composite(
    fused=True,
    results="ln_mean ln_var ln_out qkv_out qkv_bias_out transpose_out_2 qk_out qktv_out softmax_out "
    "attn_dropout_mask_out attn_dropout_out src_mask_out fmha_out out_linear_out dropout_mask_out ln_mean_2 ln_var_2 "
    "bias_dropout_residual_out cache_kv_out out",
)
def fused_attention(
    x: Float,
    ln_scale: Float | None,
    ln_bias: Float | None,
    qkv_weight: Float,
    qkv_bias: Float | None,
    cache_kv: Float | None,
    src_mask: Float | None,
    out_linear_weight: Float,
    out_linear_bias: Float | None = None,
    ln_scale_2: Float | None = None,
    ln_bias_2: Float | None = None,
    *,
    num_heads: int = -1,
    transpose_qkv_wb: bool = False,
    pre_layer_norm: bool = False,
    epsilon: float = 1e-5,
    attn_dropout_rate: Precise = 0.0,
    is_test: bool = False,
    attn_dropout_fix_seed: bool = False,
    attn_dropout_seed: int = 0,
    attn_dropout_implementation: str = UPSCALE,
    dropout_rate: Precise = 0.0,
    dropout_fix_seed: bool = False,
    dropout_seed: int = 0,
    dropout_implementation: str = UPSCALE,
    ln_epsilon: float = 1e-5,
    add_residual: bool = True,
    ring_id: int = -1,
    attn_key: Key = 0,
    key: Key = 0,
    scale: Own[Double] = 0.0,
) -> tuple[Any, ...]:
    """Self-attention with its norm and residual. A `scale` of 0 is Paddle's: one over the root of the head size."""
    require(x.ndim == 3, "x must have three dimensions")
    require_supported(cache_kv is None and ring_id == -1, "a cache or a ring")
    normed, *first_statistics = _norm(x, ln_scale, ln_bias, epsilon, pre_layer_norm)
    product, biased, packed = _project_qkv(normed, qkv_weight, qkv_bias, num_heads, transpose_qkv_wb)
    q, k, v = pd.unbind(packed)
    scores = pd.matmul(q * (scale or q.shape[-1] ** -0.5), k, transpose_y=True)
    masked = plus(scores, src_mask)
    weights = pd.softmax(masked)
    kept, attn_mask = dropout_if_any(
        weights,
        attn_dropout_rate,
        is_test,
        attn_dropout_implementation,
        attn_dropout_fix_seed,
        attn_dropout_seed,
        attn_key,
    )
    context = pd.matmul(kept, v)
    heads = pd.transpose(context, perm=SWAP_HEADS)
    projected = pd.matmul(pd.flatten(heads, start_axis=2, stop_axis=3), out_linear_weight)
    dropped, mask = dropout_if_any(
        plus(projected, out_linear_bias),
        dropout_rate,
        is_test,
        dropout_implementation,
        dropout_fix_seed,
        dropout_seed,
        key,
    )
    total = plus(dropped, x if add_residual else None)
    out, *second_statistics = _norm(total, ln_scale_2, ln_bias_2, ln_epsilon, not pre_layer_norm)
    return (
        *first_statistics,
        normed if pre_layer_norm else None,
        product,
        None if qkv_bias is None else biased,
        packed,
        scores,
        context,
        weights,
        attn_mask,
        kept,
        None if src_mask is None else masked,
        heads,
        projected,
        mask,
        *second_statistics,
        None if pre_layer_norm else total,
        None,
        out,
    )


derive_grad(
    fused_attention,
    "out_grad x qkv_weight qkv_bias? qkv_bias_out? src_mask? src_mask_out? out_linear_weight out_linear_bias? "
    "ln_scale? ln_bias? ln_scale_2? ln_bias_2? ln_out? ln_mean? ln_var? ln_mean_2? ln_var_2? "
    "bias_dropout_residual_out? qkv_out transpose_out_2 qk_out qktv_out softmax_out attn_dropout_mask_out? "
    "attn_dropout_out fmha_out out_linear_out dropout_mask_out?",
    of="qkv_bias qkv_bias_out src_mask_out out_linear_bias ln_scale ln_bias ln_scale_2 ln_bias_2 x qkv_weight "
    "out_linear_weight ln_out bias_dropout_residual_out qkv_out qktv_out transpose_out_2 qk_out softmax_out "
    "attn_dropout_out fmha_out out_linear_out",
)


def _private(op: Op) -> str:
    return " ".join(spec.name for spec in op.results if spec.name != "out")


_ATTENTION = runs_on(
    fused_attention, gpu=NO_BFLOAT16, wide="ln_scale ln_bias ln_scale_2 ln_bias_2", private=_private(fused_attention)
)
_ATTENTION_GRAD = _ATTENTION.of_grad()
_ATTENTION_GRAD.condition(lambda is_test: require(not is_test, "the grad kernel refuses is_test"))


def _require_residual(*, pre_layer_norm: bool, add_residual: bool) -> None:
    require(pre_layer_norm or add_residual, "the kernel has no norm at the end without a residual")


_ATTENTION.condition(_require_residual)


@_ATTENTION.condition
def _(x: Tensor, qkv_weight: Tensor, out_linear_weight: Tensor) -> None:
    width = x.shape[2]
    fits = math.prod(qkv_weight.shape) == 3 * width * width and out_linear_weight.shape == (width, width)
    require(fits, "the kernel takes heads that together are as wide as x")


@_ATTENTION.needs
def _(qkv_bias: Tensor | None, src_mask: Tensor | None, *, pre_layer_norm: bool, transpose_qkv_wb: bool) -> str:
    names = ["qkv_out transpose_out_2 qk_out qktv_out softmax_out attn_dropout_out fmha_out out_linear_out out"]
    names += ["attn_dropout_mask_out dropout_mask_out"]
    names += ["ln_mean ln_var ln_out" if pre_layer_norm else "ln_mean_2 ln_var_2 bias_dropout_residual_out"]
    names += ["qkv_bias_out"] * (qkv_bias is not None or transpose_qkv_wb)
    names += ["src_mask_out"] * (src_mask is not None)
    return " ".join(names)


@_ATTENTION_GRAD.needs
def _(qkv_bias: Tensor | None, src_mask: Tensor | None, out_linear_bias: Tensor | None, *, pre_layer_norm: bool) -> str:
    names = ["attn_dropout_mask_out dropout_mask_out x_grad qkv_weight_grad out_linear_weight_grad qkv_out_grad"]
    names += ["qktv_out_grad transpose_out_2_grad qk_out_grad softmax_out_grad attn_dropout_out_grad"]
    names += ["fmha_out_grad out_linear_out_grad"]
    names += ["ln_out_grad" if pre_layer_norm else "bias_dropout_residual_out_grad"]
    names += ["qkv_bias_grad qkv_bias_out_grad"] * (qkv_bias is not None)
    names += ["src_mask_out_grad"] * (src_mask is not None)
    names += ["out_linear_bias_grad"] * (out_linear_bias is not None)
    return " ".join(names)


@_ATTENTION.parts
def _(given: Any) -> Tensor | None:
    """Norms, linear layers and `flash_attn`."""
    x, weight, bias, is_pre_norm = given.x, given.qkv_weight, given.qkv_bias, given.pre_layer_norm
    is_usual_dropout = given.attn_dropout_implementation == UPSCALE and not given.attn_dropout_fix_seed
    if given.attn_dropout_rate and not is_usual_dropout:
        return None
    normed = _norm(x, given.ln_scale, given.ln_bias, given.epsilon, is_pre_norm)[0]
    if given.transpose_qkv_wb:
        heads, size = given.num_heads, weight.shape[1] // (3 * given.num_heads)
        product = linear(normed, weight, bias)
    else:
        heads, size = weight.shape[1:3]
        flat_bias = bias and pd.flatten(bias, start_axis=0, stop_axis=2)
        product = linear(normed, pd.flatten(weight, start_axis=0, stop_axis=2), flat_bias, transposed=True)
    if size <= 0:
        return None
    q, k, v = pd.unbind(pd.reshape(product, shape=[0, 0, 3, heads, size]), axis=2)
    rate = given.attn_dropout_rate * (not given.is_test)
    context = _flash(q, k, v, given.src_mask, given.scale or size**-0.5, rate, given.attn_key)
    if context is None:
        return None
    merged = pd.flatten(context, start_axis=2, stop_axis=3)
    dropped, _ = dropout_if_any(
        linear(merged, given.out_linear_weight, given.out_linear_bias),
        given.dropout_rate,
        given.is_test,
        given.dropout_implementation,
        given.dropout_fix_seed,
        given.dropout_seed,
        given.key,
    )
    total = plus(dropped, x if given.add_residual else None)
    return _norm(total, given.ln_scale_2, given.ln_bias_2, given.ln_epsilon, not is_pre_norm)[0]


@composite(
    fused=True,
    results="out dropout1_mask dropout2_mask ln1_mean ln1_variance ln2_mean ln2_variance linear1_out ln1_out "
    "dropout1_out dropout2_out",
)
def fused_feedforward(
    x: Float,
    dropout1_seed: Tensor | None,
    dropout2_seed: Tensor | None,
    linear1_weight: Float,
    linear1_bias: Float | None,
    linear2_weight: Float,
    linear2_bias: Float | None = None,
    ln1_scale: Float | None = None,
    ln1_bias: Float | None = None,
    ln2_scale: Float | None = None,
    ln2_bias: Float | None = None,
    *,
    pre_layer_norm: bool = False,
    ln1_epsilon: float = 1e-5,
    ln2_epsilon: float = 1e-5,
    act_method: str = "gelu",
    dropout1_prob: Precise = 0.0,
    dropout2_prob: Precise = 0.0,
    dropout1_implementation: str = UPSCALE,
    dropout2_implementation: str = UPSCALE,
    is_test: bool = False,
    dropout1_fix_seed: bool = False,
    dropout2_fix_seed: bool = False,
    dropout1_seed_val: int = 0,
    dropout2_seed_val: int = 0,
    add_residual: bool = True,
    ring_id: int = -1,
    first_key: Key = 0,
    key: Key = 0,
    approximate: Own[bool] = False,
) -> tuple[Any, ...]:
    """Two linear layers with their norm and residual. Paddle's gelu here is the exact one."""
    require_supported(dropout1_seed is None and dropout2_seed is None and ring_id == -1, "a seed tensor or a ring")
    normed, *first_statistics = _norm(x, ln1_scale, ln1_bias, ln1_epsilon, pre_layer_norm)
    product = pd.matmul(normed, linear1_weight)
    active = activate(plus(product, linear1_bias), act_method, approximate)
    hidden, first_mask = dropout_if_any(
        active, dropout1_prob, is_test, dropout1_implementation, dropout1_fix_seed, dropout1_seed_val, first_key
    )
    projected = plus(pd.matmul(hidden, linear2_weight), linear2_bias)
    dropped, mask = dropout_if_any(
        projected, dropout2_prob, is_test, dropout2_implementation, dropout2_fix_seed, dropout2_seed_val, key
    )
    total = plus(dropped, x if add_residual else None)
    out, *second_statistics = _norm(total, ln2_scale, ln2_bias, ln2_epsilon, not pre_layer_norm)
    saved = (product, normed if pre_layer_norm else None, hidden, total)
    return out, first_mask, mask, *first_statistics, *second_statistics, *saved


derive_grad(
    fused_feedforward,
    "out_grad x linear1_weight linear1_bias? linear2_weight dropout1_mask? dropout2_mask? linear1_out dropout1_out "
    "dropout2_out? ln1_scale? ln1_bias? ln1_out? ln1_mean? ln1_variance? ln2_scale? ln2_bias? ln2_mean? ln2_variance? "
    "linear2_bias?",
    of="x linear1_weight linear1_bias linear2_weight linear2_bias ln1_scale ln1_bias ln2_scale ln2_bias",
)


_FEEDFORWARD = runs_on(
    fused_feedforward,
    gpu=NO_BFLOAT16,
    wide="ln1_scale ln1_bias ln2_scale ln2_bias",
    private=_private(fused_feedforward),
)
_FEEDFORWARD.condition(_require_residual)
_FEEDFORWARD.condition(lambda act_method: require(act_method != "none", "the kernel needs relu or gelu"))
_FEEDFORWARD_GRAD = _FEEDFORWARD.of_grad()
_FEEDFORWARD_GRAD.needs(lambda: "dropout1_mask dropout2_mask x_grad linear1_weight_grad linear2_weight_grad")


@_FEEDFORWARD_GRAD.reads
def _(linear1_bias: Shaped | None, linear1_out: Shaped, dropout1_out: Shaped) -> None:
    *_, hidden = same_dims(linear1_out, dropout1_out)
    if linear1_bias is not None:
        same(linear1_bias.dims[-1], hidden)


@_FEEDFORWARD.needs
def _(*, pre_layer_norm: bool) -> str:
    of_norm = "ln1_mean ln1_variance ln1_out" if pre_layer_norm else "ln2_mean ln2_variance"
    return f"out dropout1_mask dropout2_mask linear1_out dropout1_out dropout2_out {of_norm}"


@_FEEDFORWARD.parts
def _(given: Any) -> Tensor:
    """Norms and linear layers."""

    def dropout(x: Tensor, which: str, key: int) -> Tensor:
        names = ("prob", "implementation", "fix_seed", "seed_val")
        rate, mode, fix_seed, seed = (getattr(given, f"{which}_{name}") for name in names)
        return dropout_if_any(x, rate, given.is_test, mode, fix_seed, seed, key)[0]

    x, is_pre_norm = given.x, given.pre_layer_norm
    normed = _norm(x, given.ln1_scale, given.ln1_bias, given.ln1_epsilon, is_pre_norm)[0]
    up = linear(normed, given.linear1_weight, given.linear1_bias)
    hidden = dropout(activate(up, given.act_method, given.approximate), "dropout1", given.first_key)
    down = dropout(linear(hidden, given.linear2_weight, given.linear2_bias), "dropout2", given.key)
    total = plus(down, x if given.add_residual else None)
    return _norm(total, given.ln2_scale, given.ln2_bias, given.ln2_epsilon, not is_pre_norm)[0]
