"""Attention and feed-forward blocks as single ops."""

from typing import Any

from ...define.definition import composite, pd
from ...define.kinds import Double, Float, Index, Own, Precise, Tensor
from ...errors import require
from ..common.bodies import widen
from ..common.derived import derive_grad
from ..random.draws import Key
from .linear import activate

SWAP_HEADS = (0, 2, 1, 3)
UPSCALE = "upscale_in_train"


def _dropout(x: Tensor, p: float, is_test: bool, mode: str, fix_seed: bool, seed: int, key: int) -> tuple[Tensor, Any]:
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
    weights, _ = _dropout(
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


def _norm(x: Tensor, scale: Any, bias: Any, epsilon: float, is_here: bool) -> tuple[Any, Any, Any]:
    return pd.layer_norm(x, scale, bias, epsilon=epsilon, begin_norm_axis=x.ndim - 1) if is_here else (x, None, None)


def _plus(x: Tensor, other: Any) -> Tensor:
    return x if other is None else x + other


def _project_qkv(
    x: Tensor, weight: Tensor, bias: Any, heads: int, is_transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Before and after the bias, and as [3, batch, heads, sequence, size]."""
    if is_transposed:
        require(heads > 0 and weight.ndim == 2, "a transposed qkv_weight has two dimensions, and needs num_heads")
        product = pd.matmul(x, weight)
        biased = _plus(product, bias)
        packed = pd.reshape(biased, shape=[0, 0, 3, heads, weight.shape[1] // (3 * heads)])
    else:
        product = pd.einsum([x, weight], equation="bse,thde->bsthd")[0]
        packed = biased = _plus(product, bias)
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
    require(x.ndim == 3 and cache_kv is None and ring_id == -1, "x has three dimensions; no cache or ring is supported")
    normed, *first_statistics = _norm(x, ln_scale, ln_bias, epsilon, pre_layer_norm)
    product, biased, packed = _project_qkv(normed, qkv_weight, qkv_bias, num_heads, transpose_qkv_wb)
    q, k, v = pd.unbind(packed)
    scores = pd.matmul(q * (scale or q.shape[-1] ** -0.5), k, transpose_y=True)
    masked = _plus(scores, src_mask)
    weights = pd.softmax(masked)
    kept, attn_mask = _dropout(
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
    dropped, mask = _dropout(
        _plus(projected, out_linear_bias),
        dropout_rate,
        is_test,
        dropout_implementation,
        dropout_fix_seed,
        dropout_seed,
        key,
    )
    total = _plus(dropped, x if add_residual else None)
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
    require(dropout1_seed is None and dropout2_seed is None and ring_id == -1, "no seed tensor or ring is supported")
    normed, *first_statistics = _norm(x, ln1_scale, ln1_bias, ln1_epsilon, pre_layer_norm)
    product = pd.matmul(normed, linear1_weight)
    active = activate(_plus(product, linear1_bias), act_method, approximate)
    hidden, first_mask = _dropout(
        active, dropout1_prob, is_test, dropout1_implementation, dropout1_fix_seed, dropout1_seed_val, first_key
    )
    projected = _plus(pd.matmul(hidden, linear2_weight), linear2_bias)
    dropped, mask = _dropout(
        projected, dropout2_prob, is_test, dropout2_implementation, dropout2_fix_seed, dropout2_seed_val, key
    )
    total = _plus(dropped, x if add_residual else None)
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
