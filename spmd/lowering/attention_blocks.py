"""`flash_attn` over a split sequence, for any number of heads: each rank's queries see the keys one block at a time.

A block is gathered from an equal part of every rank's keys, and is as large as one rank's shard. So the memory is that
of ring attention, the bytes are no more, and a block's gradient goes home in one reduce-scatter.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...dialects.define.definition import dist, pd
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.common.bodies import as_dtype, narrow, widen
from ...dialects.pd_op.math.magnitudes import finite
from ...dialects.types import DYNAMIC
from ..attention import SEQUENCE
from ..partitioners import Shard, Split


class _Block(NamedTuple):
    k: Symbol
    v: Symbol
    mask: Symbol | None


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


def _mask(split: Split, keys: Symbol) -> Symbol | None:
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


def _weighted(out: Symbol, own_lse: Symbol, total_lse: Symbol) -> Symbol:
    """A block's result, times the block's share of the softmax."""
    share = pd.exp(own_lse - finite(total_lse))
    return out * pd.unsqueeze(pd.transpose(share, perm=[0, 2, 1]), axis=[3])


def _forward(split: Split) -> list[Any]:
    q = split["q"].local
    seed = split["fixed_seed_offset"] and split["fixed_seed_offset"].local
    results: list[Any] = []
    for k, v, mask in _blocks(split):
        out, softmax, lse, seed_offset = pd.flash_attn(q, k, v, seed, mask, key=split["key"])
        out = widen(out)
        if results:
            out_before, _, lse_before, _ = results
            total = pd.logsumexp(pd.stack([lse_before, lse]), axis=[0])
            out = _weighted(out_before, lse_before, total) + _weighted(out, lse, total)
            lse = total
        results = [out, softmax, lse, seed_offset]
    return [narrow(results[0], q), *results[1:]]


def _backward(split: Split) -> list[Any]:
    q = split["q"].local
    saved = [split[name].local for name in ("out", "softmax_lse", "seed_offset")]
    group = split["k"].group(SEQUENCE)
    q_grad: Any = None
    k_grads: list[Symbol] = []
    v_grads: list[Symbol] = []
    for k, v, mask in _blocks(split):
        for_q, for_k, for_v = pd.flash_attn_grad(q, k, v, *saved, mask, split["out_grad"].local, is_block=True)
        q_grad = widen(for_q) if q_grad is None else q_grad + widen(for_q)
        k_grads.append(dist.reduce_scatter(for_k, over=group, dim=SEQUENCE))
        v_grads.append(dist.reduce_scatter(for_v, over=group, dim=SEQUENCE))
    return [narrow(q_grad, q), pd.concat(k_grads, axis=SEQUENCE), pd.concat(v_grads, axis=SEQUENCE)]


def attend_in_blocks(split: Split) -> list[Any]:
    """The partitioner of `flash_attn` and of its grad op."""
    return _forward(split) if split.call.op is pd.flash_attn else _backward(split)
