"""`flash_attn` over a split sequence, for any number of heads: each rank's queries see the keys one block at a time.

A block is gathered from an equal part of every rank's keys, and is as large as one rank's shard. So the memory is that
of ring attention, the bytes are no more, and a block's gradient goes home in one reduce-scatter.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...dialects.define.definition import dist, pd
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.common.bodies import as_dtype, constant, narrow, widen
from ...dialects.pd_op.math.magnitudes import finite
from ...dialects.types import DYNAMIC
from ..attention import SEQUENCE
from ..partitioners import Shard, Split

_SATURATING = -1e8
"""In float32, scores are lost in a sum with this."""


class _Block(NamedTuple):
    k: Symbol
    v: Symbol
    mask: Any
    """A Symbol, or None."""


def _positions(start: int, stop: int, step: int = 1) -> Symbol:
    return pd.arange(start=start, end=stop, step=step, dtype="int64")


def _blocks(split: Split) -> Iterator[_Block]:
    k: Shard = split["k"]
    group = k.group(SEQUENCE)
    own = k.shape[SEQUENCE]
    count = min(group.size, own)
    for index in range(count):
        start, stop = own * index // count, own * (index + 1) // count
        shard_starts = pd.unsqueeze(_positions(0, own * group.size, own), axis=[1])
        positions = pd.flatten(shard_starts + _positions(start, stop), start_axis=0, stop_axis=1)
        mask = _mask(split, positions)
        parts = [pd.slice(split[name].local, axes=[SEQUENCE], starts=[start], ends=[stop]) for name in "kv"]
        keys, values = (dist.all_gather(part, over=group, dim=SEQUENCE) for part in parts)
        yield _Block(keys, values, mask)


def _mask(split: Split, keys: Symbol) -> Any:
    """For this rank's queries, and the keys at these positions."""
    mask = split["attn_mask"] and split["attn_mask"].local
    if mask is not None and mask.shape[-1:] not in ((), (1,)):
        if mask.shape[-1] == DYNAMIC:  # it may turn out to be 1
            keys_or_first = pd.minimum(keys, split["attn_mask"].size(-1) - 1)
            mask = pd.index_select(mask, keys_or_first, axis=mask.ndim - 1)
        else:
            mask = pd.index_select(mask, keys, axis=mask.ndim - 1)
    if not split["causal"]:
        return mask
    q: Shard = split["q"]
    length = split["k"].whole.shape[SEQUENCE]
    last_seen = dist.slice(_positions(length - q.whole.shape[SEQUENCE], length), over=q.group(SEQUENCE), dim=0)
    is_seen = pd.less_equal(keys, pd.unsqueeze(last_seen, axis=[1]))
    if mask is None:
        return is_seen
    if mask.dtype.kind == "b":
        return pd.logical_and(mask, is_seen)
    return mask + pd.log(as_dtype(is_seen, mask.dtype))


def _bias(mask: Symbol) -> Symbol:
    """A mask as float32 numbers to add, with a dimension for the keys."""
    numbers = as_dtype(mask if mask.ndim else pd.unsqueeze(mask, axis=[0]), "float32")
    return pd.log(numbers) if mask.dtype.kind == "b" else numbers


def _lost_sum(mask: Symbol, keys: int) -> Symbol:
    """For each query, the factor that `exp(softmax_lse)` lacks.

    It is 1, unless the mask is so low at every key that the scores are rounded away: all of its highest then tie.
    """
    bias = _bias(mask)
    highest = pd.max(bias, axis=[-1], keepdim=True)
    ties = pd.sum(as_dtype(pd.equal(bias, highest), "float32"), axis=[-1])
    if bias.shape[-1] == 1:
        ties = ties * keys
    is_saturated = pd.less_than(pd.squeeze(highest, axis=[-1]), constant(_SATURATING, bias))
    return pd.where(is_saturated, ties, pd.full_like(ties, value=1))


def _by_query(x: Symbol, factor: Symbol) -> Symbol:
    """x is like q, and the factor like `softmax_lse`."""
    return x * pd.unsqueeze(pd.transpose(factor, perm=[0, 2, 1]), axis=[3])


def _attend(split: Split, block: _Block) -> tuple[Symbol, ...]:
    """`flash_attn` on one block. A query that sees none of its keys gets an `lse` of -inf, and a finite result."""
    q = split["q"].local
    seed = split["fixed_seed_offset"] and split["fixed_seed_offset"].local
    if block.mask is None:
        return pd.flash_attn(q, block.k, block.v, seed, key=split["key"])
    # Kernels differ in what they make of such a query, so it is shown all the keys.
    bias = _bias(block.mask)
    sees = pd.greater_than(pd.max(bias, axis=[-1], keepdim=True), constant(-math.inf, bias))
    if block.mask.dtype.kind == "b":
        mask = pd.logical_or(block.mask, pd.logical_not(sees))
    else:
        shown = pd.logical_or(sees, pd.full_like(block.mask, value=0, dtype="bool"))
        mask = pd.where(shown, block.mask, pd.full_like(block.mask, value=0))
    out, softmax, lse, seed_offset = pd.flash_attn(q, block.k, block.v, seed, mask, key=split["key"])
    return out, softmax, lse + pd.log(as_dtype(pd.squeeze(sees, axis=[-1]), lse.dtype)), seed_offset


def _forward(split: Split) -> list[Any]:
    """An online softmax: `total` and `weighted` are sums over the blocks so far, divided by `exp(top)`."""
    top: Any = None
    total = weighted = softmax = seed_offset = top
    for block in _blocks(split):
        out, softmax, lse, seed_offset = _attend(split, block)
        new_top = finite(lse) if top is None else pd.maximum(top, lse)
        share = pd.exp(lse - new_top)
        if _has_numbers(split):
            share = share * as_dtype(_lost_sum(block.mask, block.k.shape[SEQUENCE]), share.dtype)
        term = _by_query(widen(out), share)
        if top is not None:
            kept = pd.exp(top - new_top)
            share, term = total * kept + share, _by_query(weighted, kept) + term
        top, total, weighted = new_top, share, term
    out = _by_query(weighted, 1 / pd.maximum(total, constant(1e-30, total)))
    return [narrow(out, split["q"].local), softmax, top + pd.log(total), seed_offset]


def _has_numbers(split: Split) -> bool:
    return split["attn_mask"] is not None and split["attn_mask"].whole.dtype.kind != "b"


def _backward(split: Split) -> list[Any]:
    q = split["q"].local
    saved = [split[name].local for name in ("out", "softmax_lse", "seed_offset")]
    group = split["k"].group(SEQUENCE)
    incoming = split["out_grad"].local
    if _has_numbers(split):
        length = split["k"].whole.shape[SEQUENCE]
        ones = pd.full_like(split["softmax_lse"].local, value=1)
        lost = as_dtype(_lost_sum(_mask(split, _positions(0, length)), length), ones.dtype)
        incoming = narrow(_by_query(widen(incoming), ones / lost), q)
    q_grad: Any = None
    k_grads: list[Symbol] = []
    v_grads: list[Symbol] = []
    for k, v, mask in _blocks(split):
        for_q, for_k, for_v = pd.flash_attn_grad(q, k, v, *saved, mask, incoming, is_block=True)
        q_grad = widen(for_q) if q_grad is None else q_grad + widen(for_q)
        k_grads.append(dist.reduce_scatter(for_k, over=group, dim=SEQUENCE))
        v_grads.append(dist.reduce_scatter(for_v, over=group, dim=SEQUENCE))
    return [narrow(q_grad, q), pd.concat(k_grads, axis=SEQUENCE), pd.concat(v_grads, axis=SEQUENCE)]


def attend_in_blocks(split: Split) -> list[Any]:
    """The partitioner of `flash_attn` and of its grad op."""
    return _forward(split) if split.call.op is pd.flash_attn else _backward(split)
