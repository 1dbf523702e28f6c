"""Attention as one op. Operands are [batch, sequence, heads, width]; several query heads may share a key head."""

import math
from typing import Any

from ...define.definition import composite, pd
from ...define.dims import Dims, Shaped, broadcast, same, same_dims, same_dtype, shaped
from ...define.kinds import Float, Own, Tensor
from ...define.targets import HALVES, runs_on
from ...errors import require
from ...types import DYNAMIC, finfo, wide
from ..common.bodies import as_dtype, count_of, element_of, narrow, positions, widen
from ..math.magnitudes import finite
from ..random.draws import Key, packed_seed, step_seed, unpacked_seed


def _swapped(x: Tensor) -> Tensor:
    """Between [batch, sequence, heads, width] and [batch, heads, sequence, width]."""
    return pd.transpose(x, perm=[0, 2, 1, 3])


def _copies(x: Tensor, q: Tensor) -> Tensor | None:
    """[batch, key heads, query heads of each, sequence, width], unless broadcasting pairs the heads already."""
    if x.shape[1] in (1, DYNAMIC, q.shape[1]) or q.shape[1] == DYNAMIC:
        return None
    return pd.tile(pd.unsqueeze(x, axis=[2]), repeat_times=[1, 1, q.shape[1] // x.shape[1], 1, 1])


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    copies = _copies(x, q)
    return x if copies is None else pd.flatten(copies, start_axis=1, stop_axis=2)


def _over_shared_heads(gradient: Tensor, x: Tensor, q: Tensor) -> Tensor:
    copies = _copies(x, q)
    return gradient if copies is None else pd.sum(pd.flatten_grad(copies, gradient), axis=[2])


def _scale(q: Tensor) -> float:
    require(q.shape[-1] > 0, "the width of a head must be known")
    return 1 / math.sqrt(q.shape[-1])


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """The causal mask aligns the last query with the last key. A boolean mask is true where a key counts."""
    scores = pd.matmul(q, _for_each_head(k, q), transpose_y=True) * _scale(q)
    if mask is not None:
        bias = as_dtype(mask, scores.dtype)
        scores = scores + (pd.log(bias) if mask.dtype.kind == "b" else bias)
    if causal:
        keys, queries = (positions(scores, axis) - count_of(scores, [axis], "int64") for axis in (3, 2))
        scores = scores + pd.log(pd.cast(pd.less_equal(keys, queries), dtype=scores.dtype))
    return scores


def _weights(scores: Tensor, lse: Tensor, mask: Tensor | None) -> Tensor:
    """A query whose scores are all -inf gets zeros."""
    weights = pd.exp(scores - pd.unsqueeze(finite(lse), axis=[3]))
    if mask is None:
        return weights
    # Where a mask adds -1e9 to a whole row, `lse` has lost the logarithm of the sum to rounding.
    return weights / pd.clip(pd.sum(weights, axis=[3], keepdim=True), min=1e-30, max=1e30)


def _is_of_shard(seed_offset: Tensor | None) -> bool:
    """Lowering adds two numbers to Paddle's two: where the rank's samples and heads start in the whole tensor."""
    return seed_offset is not None and tuple(seed_offset.shape) == (4,)


def _dropped(x: Tensor, seed: Tensor, rate: float, seed_offset: Any) -> Tensor:
    if not rate:
        return x
    starts = [pd.reshape(element_of(seed_offset, index), shape=[]) for index in (2, 3) if _is_of_shard(seed_offset)]
    return pd.dropout(x, seed, p=rate, mode="upscale_in_train", offset=[*starts, 0, 0] if starts else ())[0]


@composite(fused=True, results="out softmax softmax_lse seed_offset")
def flash_attn(
    q: Float,
    k: Float,
    v: Float,
    fixed_seed_offset: Tensor | None = None,
    attn_mask: Tensor | None = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    is_test: bool = False,
    rng_name: str = "",
    key: Key = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`softmax` is empty unless it is asked for."""
    require(q.ndim == k.ndim == v.ndim == 4, "q, k and v must be [batch, sequence, heads, width]")
    queries, keys, values = (_swapped(widen(x)) for x in (q, k, v))
    rate = 0.0 if is_test else dropout
    if fixed_seed_offset is not None:
        seed = unpacked_seed(fixed_seed_offset)
    else:
        seed = step_seed(key) if rate else pd.full(shape=[1], value=0, dtype="int32")
    scores = _scores(queries, keys, attn_mask, causal)
    lse = pd.logsumexp(scores, axis=[3])
    weights = _dropped(_weights(scores, lse, attn_mask), seed, rate, fixed_seed_offset)
    out = narrow(_swapped(pd.matmul(weights, _for_each_head(values, queries))), q)
    softmax = narrow(weights, q) if return_softmax else pd.full(shape=[0], value=0, dtype=q.dtype)
    return out, softmax, lse, packed_seed(seed)


@flash_attn.dims
def _(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    attn_mask: Shaped | None,
    *,
    dropout: float,
    causal: bool,
    return_softmax: bool,
    is_test: bool,
) -> Dims:
    batch, keys, shared = same(q.dims[0], k.dims[0], v.dims[0]), *map(same, k.dims[1:3], v.dims[1:3])
    queries, heads = q.dims[1:3]
    same(q.dims[3], k.dims[3])
    if shared.size != 1:
        if heads.size == shared.size:
            same(heads, shared).mark(*["assumed"] * (heads.size == DYNAMIC))
        else:
            fits = min(heads.size, shared.size) > 0 and heads.size % shared.size == 0
            require(fits, f"the heads of q ({q}) must be a known multiple of those of k ({k})")
            heads.join(shared, shared.size)
    scores = [batch, heads, queries, keys]
    if attn_mask is not None:
        fits = attn_mask.ndim <= 4 and all(
            own.size != 1 or dim.size in (1, DYNAMIC) for own, dim in zip(scores, broadcast(scores, attn_mask.dims))
        )
        require(fits, f"a mask of shape {attn_mask} does not fit the scores")
    return Dims(
        q.like([batch, queries, heads, v.dims[3]], same_dtype(q, k, v)),
        q.like(scores if return_softmax else [0]),
        q.like(scores[:3], wide(q.dtype)),
        shaped([2], "int64"),
        whole=[keys, v.dims[3], *[queries] * causal],
        aware=scores if dropout and not is_test else [],
    )


@flash_attn.grad("q k v")
def flash_attn_grad(
    q: Float,
    k: Float,
    v: Float,
    out: Float,
    softmax_lse: Float,
    seed_offset: Tensor,
    attn_mask: Tensor | None,
    out_grad: Float,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    is_block: Own[bool] = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """With `is_block`, k and v are only some of the keys that `out` and `softmax_lse` are of."""
    queries, keys, values, incoming = (_swapped(widen(x)) for x in (q, k, v, out_grad))
    weights = _weights(_scores(queries, keys, attn_mask, causal), softmax_lse, None if is_block else attn_mask)
    seed = unpacked_seed(seed_offset)
    dropped = _dropped(weights, seed, dropout, seed_offset)
    for_weights, for_v = pd.matmul_grad(dropped, _for_each_head(values, queries), incoming)
    for_weights = _dropped(for_weights, seed, dropout, seed_offset)
    if is_block:
        for_scores = weights * (for_weights - pd.sum(incoming * _swapped(widen(out)), axis=[3], keepdim=True))
    else:
        for_scores = pd.softmax_grad(weights, for_weights, axis=3)
    for_scores = for_scores * _scale(q)
    for_q, for_k = pd.matmul_grad(queries, _for_each_head(keys, queries), for_scores, transpose_y=True)
    for_k, for_v = _over_shared_heads(for_k, keys, queries), _over_shared_heads(for_v, values, queries)
    return narrow(_swapped(for_q), q), narrow(_swapped(for_k), k), narrow(_swapped(for_v), v)


@flash_attn.vjp
def _(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    seed_offset: Tensor,
    attn_mask: Tensor | None,
    out_grad: Tensor,
    *,
    dropout: float,
    causal: bool,
    is_test: bool,
) -> tuple[Tensor, ...]:
    """The grad op has no `is_test`."""
    saved = q, k, v, out, softmax_lse, seed_offset, attn_mask
    return flash_attn_grad(*saved, out_grad, dropout=0.0 if is_test else dropout, causal=causal)


_KERNEL = runs_on(flash_attn, gpu=HALVES, private="softmax softmax_lse seed_offset")
_GRAD_KERNEL = _KERNEL.of_grad()
_KERNEL.needs(lambda: "out softmax_lse seed_offset")
_GRAD_KERNEL.needs(lambda: "q_grad k_grad v_grad")
_GRAD_KERNEL.reads(lambda out, seed_offset, out_grad: same_dims(out, out_grad))


def require_head_size(q: Tensor, v: Tensor) -> None:
    size = q.shape[3]
    require(0 < size <= 256 and size % 8 == 0, "the kernel takes a head size that is a multiple of 8, up to 256")
    require(v.shape[3] == size, "the kernel takes one head size for q, k and v")


@_KERNEL.condition
@_GRAD_KERNEL.condition
def _(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, *, causal: bool) -> None:
    require_head_size(q, v)
    if attn_mask is not None:
        require(not causal, "the kernel takes a mask or is causal, but not both")
        require(_is_full_mask(attn_mask, q, k), "the kernel takes a mask of q's dtype, for each sample and each key")


@_KERNEL.condition
def _(fixed_seed_offset: Tensor | None) -> None:
    require(not _is_of_shard(fixed_seed_offset), "the kernel cannot draw a shard's part of the dropout's mask")


def _is_full_mask(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    if mask.dtype != q.dtype or mask.ndim != 4:
        return False
    return all(own != 1 or size == 1 for own, size in ((mask.shape[0], q.shape[0]), (mask.shape[3], k.shape[1])))


def narrow_mask(mask: Tensor, q: Tensor) -> Tensor:
    """In the dtype of q. The least float32 would round to -inf, and a query that sees no key to NaN."""
    if mask.dtype.kind == "f" and mask.dtype.itemsize > q.dtype.itemsize:
        largest = float(finfo(q.dtype).max)
        mask = pd.clip(mask, min=-largest, max=largest)
    return as_dtype(mask, q.dtype)


def full_mask(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """A mask as the GPU's kernel takes it: numbers to add, [batch, 1 or heads, 1 or queries, keys]."""
    if mask is None or _is_full_mask(mask, q, k):
        return mask
    bias = narrow_mask(mask, q)
    corner = pd.slice(k, axes=[2, 3], starts=[0, 0], ends=[1, 1])
    zeros = pd.transpose(pd.full_like(corner, value=0), perm=[0, 2, 3, 1])
    return (pd.log(bias) if mask.dtype.kind == "b" else bias) + zeros


@_KERNEL.parts
def _(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    fixed_seed_offset: Tensor | None,
    attn_mask: Tensor | None,
    *,
    dropout: float,
    causal: bool,
    is_test: bool,
    rng_name: str,
    key: int,
) -> Any:
    if attn_mask is None or _is_full_mask(attn_mask, q, k) or q.dtype.name not in HALVES.split():
        return None
    options = {"dropout": dropout, "causal": causal, "is_test": is_test, "rng_name": rng_name, "key": key}
    return flash_attn(q, k, v, fixed_seed_offset, full_mask(attn_mask, q, k), **options)[0]
