"""The core of attention, softmax(scale * q k^T + mask) v, becomes one op."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.common.bodies import as_dtype, widen
from ...dialects.pd_op.fused.flash_attention import narrow_mask
from ...dialects.pd_op.fused.transformer import SWAP_HEADS, UPSCALE
from ...dialects.types import wide
from ...drr import ANY, Destination, Pattern, Source, Value, attribute, one_of, pattern, tensor
from .base import TransformerFusion
from .masks import MASKED, constant_of, is_causal, keeps_diagonal
from .merged_heads import merged_heads
from .spellings import Attention, Casts, four_dimensional, selected


class _Masks(NamedTuple):
    """All that was done to hide keys. What was not matched is None."""

    first: Symbol | None
    last: Symbol | None
    keep: Symbol | None
    drop: Symbol | None
    fill: float | None
    """What a score becomes where `keep` is false or `drop` is true."""
    later: float | None
    """What is added for later keys by a mask that takes its shape from the scores, and so goes with them."""
    factor: float
    """A scale that comes after the masks."""

    def visible(self) -> Symbol | None:
        return pd.logical_not(self.drop) if self.drop else self.keep


def _only_heads_repeat(single: Symbol | None, repeated: Symbol | None, axis: int) -> bool:
    if not (single and repeated):
        return True
    others = (sizes for i, sizes in enumerate(zip(single.shape, repeated.shape)) if i != axis)
    return single.ndim == repeated.ndim and all(before == after for before, after in others)


class _Core(Attention):
    """With grouped heads, casts, and masks that are added or filled in."""

    def __init__(self, src: Source, is_test: Any) -> None:
        self.casts = Casts(src)
        # The check draws four query heads: with any number, few of its instances would fit together.
        keys = (src.tensor(name, "b t _ _").like("b t 2 d", "b t 4 d") for name in "kv")
        self.rows = (src.tensor("q", "b s h d").like("b s 4 d"), *keys)
        keys = (src.tensor(name, "b _ t _").like("b 2 t d", "b 4 t d") for name in "kv")
        self.heads = (src.tensor("q", "b h s d").like("b 4 s d"), *keys)
        super().__init__(src, self.rows, self.heads, is_test)
        self.result = src.optional(src.transpose(self.out, perm=SWAP_HEADS), self.out)
        self.casts.require_no_narrower_than(self.out)
        src.require(
            "q and k, or their product, in the result's dtype",
            lambda out, product, *given: out.dtype == product.dtype or all(x.dtype == out.dtype for x in given if x),
            *(self.out, self.product, *self.rows[:2], *self.heads[:2]),
        )
        src.differs_on("large", "a masked key gets no weight, however large its score")
        src.differs_on("infinite", "scores that are all -inf give zeros, not NaN, and a mask hides no infinity")

    def converted(self, x: Value) -> Value:
        return self.casts.optional(x)

    def repeated(self, x: Value, axis: int) -> Value:
        """Grouped queries: each head is repeated in place, so g heads become g*r."""
        src = self.src
        sizes, copies = ["b", "t", "_"], ["b", "t", "_"]
        sizes.insert(axis, "h")
        copies[axis:axis] = ["g", "r"]
        single = src.unsqueeze(x, axis=one_of((axis + 1,), (axis - 4,)))
        times, target = (attribute(tuple(2 if i == axis + 1 else same for i in range(5))) for same in (1, -1))
        several = src.either(
            self.converted(src.tile(self.converted(single), repeat_times=times)), src.expand(single, shape=target)
        )
        src.require("only the heads repeated", _only_heads_repeat, single, several, axis + 1)
        several.shaped(" ".join(copies))
        merged = src.either(
            src.reshaped(several, " ".join(sizes)),
            src.flatten(several, start_axis=one_of(axis, axis - 5), stop_axis=one_of(axis + 1, axis - 4)),
            src.repeat_interleave(x, repeats=attribute(2), axis=one_of(axis, axis - 4)),
        )
        return src.optional(merged.shaped(" ".join(sizes)), x)

    def masked(self, scores: Value) -> Value:
        src, shape = self.src, "b|1 4|1 s t"
        first, last = (src.tensor("mask").like(shape, "1") for _ in range(2))
        keep, drop = (src.tensor("mask", dtype="bool").like(shape) for _ in range(2))

        scores = src.optional(self.converted(scores) + first, scores)
        inner, number, given = self.converted(scores), attribute(-1e9, -1e4), src.tensor("fill").like("1")
        fill = src.either(src.full_like(inner, value=number, dtype=ANY), src.constant(number), given)
        dropped = src.either(selected(src, drop, fill, inner), src.masked_fill(inner, drop, fill))
        filled = src.either(selected(src, keep, inner, fill), dropped)
        scores = src.optional(filled, scores)
        inner, later = self.converted(scores), attribute(-1e4)
        like_scores = src.triu(src.full_like(inner, value=later, dtype=ANY), diagonal=1)
        scores = src.optional(inner + src.either(like_scores, last), scores)
        factor = attribute(1.0, 2.0)
        scores = src.optional(src.scale(scores, scale=factor, bias_after_scale=ANY), scores)

        value = src.compute(lambda fill: fill and constant_of(fill), fill)
        later_value = src.compute(lambda mask, value: mask and value, like_scores, later)
        self.masks = src.compute(_Masks, first, last, keep, drop, value, later_value, factor)
        self.factors.append(factor)
        src.require("masks of at most four dimensions", lambda m: all(x.ndim <= 4 for x in m[:4] if x), self.masks)
        src.require("a mask before a last scale", lambda m: m.factor == 1 or m.factor > 1 and any(m[:4]), self.masks)
        src.require(
            f"a constant of {MASKED:g} or less in place of a masked score",
            lambda m: not (m.keep or m.drop) or (m.fill is not None and m.fill <= MASKED),
            self.masks,
        )
        return scores


class _Operands(NamedTuple):
    """As [batch, sequence, heads, size], in the dtype of the result."""

    q: Symbol
    k: Symbol
    v: Symbol
    bias: Symbol | None
    is_causal: bool


def _filled_as_bias(q: Symbol, masks: _Masks) -> tuple[Symbol, Symbol | None]:
    """The query, and an additive mask that does what the first mask and filling in do."""
    visible = masks.visible()
    if visible is None:
        return q, masks.first
    if masks.fill != -math.inf and not keeps_diagonal(visible):
        # A query that sees no key has equal scores, and so has a query of zeros.
        sees_any = pd.any(four_dimensional(visible), axis=[3], keepdim=True)
        q = q * pd.cast(pd.transpose(sees_any, perm=SWAP_HEADS), dtype=q.dtype)
    kept = widen(masks.first) if masks.first else pd.full(shape=(), value=0, dtype=wide(q.dtype))
    return q, pd.where(visible, kept, pd.full(shape=(), value=masks.fill, dtype=kept.dtype))


def _for_later_keys(q: Symbol, k: Symbol, value: float) -> Symbol:
    """[batch, 1, queries, keys]. Its sizes may be dynamic, so they come from q and k."""
    rows, columns = (pd.slice(x, axes=[2, 3], starts=[0, 0], ends=[1, 1]) for x in (q, k))
    rows, columns = pd.transpose(rows, perm=SWAP_HEADS), pd.transpose(columns, perm=[0, 2, 3, 1])
    dtype = wide(q.dtype)
    filled = pd.full_like(rows, value=value, dtype=dtype) + pd.full_like(columns, value=0, dtype=dtype)
    return pd.triu(filled, diagonal=1)


def _total(biases: Sequence[Symbol], factor: float) -> Symbol | None:
    if not biases:
        return None
    widest = max((bias.dtype for bias in biases), key=lambda dtype: dtype.itemsize)
    total = reduce(add, (as_dtype(bias, widest) for bias in biases))
    return four_dimensional(total if factor == 1 else total * factor)


def _operands(
    rows: Sequence[Any], heads: Sequence[Any], masks: _Masks, out: Symbol, ratio: float, finds_causal: bool
) -> _Operands:
    q, k, v = (given or pd.transpose(other, perm=SWAP_HEADS) for given, other in zip(rows, heads))
    q, first = _filled_as_bias(q if ratio == 1 else q * ratio, masks)
    last = masks.last if masks.later is None else _for_later_keys(q, k, masks.later)
    biases = [bias for bias in (first, last) if bias and constant_of(bias) != 0]
    # Beside padding, a finite causal mask still counts for a query that sees no key.
    causal = finds_causal and len(biases) == 1 and is_causal(biases[0])
    q, k, v = (as_dtype(x, out.dtype) for x in (q, k, v))
    return _Operands(q, k, v, None if causal else _total(biases, masks.factor), causal)


def _in_place_of(core: _Core, dst: Destination, fused: Any) -> dict[Value, Any]:
    def laid_out(x: Symbol, is_rows_first: bool) -> Symbol:
        return x if is_rows_first else pd.transpose(x, perm=SWAP_HEADS)

    return {core.result: dst.compute(laid_out, fused, core.result.which)}


def _beyond_usual(scale: float, size: int, out: Symbol) -> float:
    """`flash_attn` divides by the root of the head size. Paddle's text gives that scale to six digits."""
    ratio = scale * math.sqrt(size)
    return 1.0 if math.isclose(ratio, 1, rel_tol=1e-15 if out.dtype == "float64" else 5e-6) else ratio


@pattern(benefit=2)
def flash_attention(src: Source, dst: Destination, is_test: bool = attribute(False, True)) -> dict[Value, Any]:
    core = _Core(src, is_test)
    drop, size = core.dropout, src.size("d")
    src.require("a static head size", lambda size: size > 0, size)
    src.require(
        "a dropout that upscales in training, with no fixed seed",
        lambda mode, is_fixed: mode == UPSCALE and not is_fixed,
        *(drop.mode, drop.fix_seed),
    )

    ratio = dst.compute(_beyond_usual, core.scale, size, core.out)
    given = dst.compute(_operands, core.rows, core.heads, core.masks, core.out, ratio, finds_causal=True)
    q, k, v, bias, causal = (given[index] for index in range(5))
    rate = dst.compute(lambda rate, is_test: 0.0 if is_test else rate, drop.rate, is_test)
    return _in_place_of(core, dst, dst.flash_attn(q, k, v, None, bias, dropout=rate, causal=causal, key=drop.key)[0])


@pattern
def dot_product_attention(src: Source, dst: Destination, is_test: bool = attribute(False, True)) -> dict[Value, Any]:
    core = _Core(src, is_test)
    drop, is_on = core.dropout, dst.compute(lambda is_test: not is_test, is_test)
    src.require(
        "a dropout that is the identity at test time",
        lambda is_test, mode: not is_test or mode == UPSCALE,
        *(is_test, drop.mode),
    )

    given = dst.compute(_operands, core.rows, core.heads, core.masks, core.out, 1.0, finds_causal=False)
    q, k, v = (given[index] for index in range(3))
    bias = dst.compute(lambda given: given.bias and narrow_mask(given.bias, given.q), given)
    fused, _, _ = dst.fused_dot_product_attention(
        *(q, k, v, bias),
        scaling_factor=core.scale,
        dropout_probability=dst.compute(lambda rate, is_on: rate * is_on, drop.rate, is_on),
        is_training=is_on,
        bias_type_str=dst.compute(lambda bias: "post_scale_bias" if bias else "none", bias),
        key=drop.key,
        seed=dst.compute(lambda is_fixed, seed: seed if is_fixed else -1, drop.fix_seed, drop.seed),
        dropout_mode=drop.mode,
    )
    return _in_place_of(core, dst, fused)


def _is_product_for_each_head(equation: str, x: Symbol, y: Symbol) -> bool:
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3 or not all(term.isalpha() and len(term) == len(set(term)) == 4 for term in terms):
        return False
    left, right, out = map(set, terms)
    sizes = dict(zip(terms[0], x.shape))
    has_no_broadcast = all(sizes.get(letter, size) == size for letter, size in zip(terms[1], y.shape))
    return len(left & right & out) == 2 and len(left & right) == 3 and left ^ right <= out and has_no_broadcast


def _as_matmul(equation: str, x: Symbol, y: Symbol) -> Symbol:
    def arranged(x: Symbol, given: Sequence[str], wanted: Sequence[str]) -> Symbol:
        return x if list(given) == list(wanted) else pd.transpose(x, perm=[given.index(letter) for letter in wanted])

    left, right, out = equation.replace(" ", "").replace("->", ",").split(",")
    batch = [letter for letter in left if letter in right and letter in out]
    (row,), (column,), (summed,) = set(left) - set(right), set(right) - set(left), set(left) - set(out)
    is_transposed = right[-1] == summed
    x = arranged(x, left, [*batch, row, summed])
    y = arranged(y, right, [*batch, column, summed] if is_transposed else [*batch, summed, column])
    return arranged(pd.matmul(x, y, transpose_y=is_transposed), [*batch, row, column], out)


@pattern(benefit=3)
def einsum_for_each_head(
    src: Source,
    dst: Destination,
    x: Value = tensor("_ _ _ _"),
    y: Value = tensor("_ _ _ _"),
    equation: str = attribute("bhqd,bhkd->bhqk", "bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd"),
) -> dict[Value, Any]:
    """It becomes the `matmul` that the patterns of attention know."""
    out, _, _ = src.einsum([x.like("n n n n"), y.like("n n n n")], equation=equation)
    src.require("a matrix product for each of two batch dimensions", _is_product_for_each_head, equation, x, y)
    return {out: dst.compute(_as_matmul, equation, x, y)}


@dataclass(frozen=True)
class FuseDotProductAttentionPass(TransformerFusion):
    """Fuse scaled dot-product attention, so that no scores are kept for the backward pass."""

    name = "fuse-dot-product-attention"
    priority = 65

    flash: bool = False
    """Emit `flash_attn` wherever it can say the same."""

    @property
    def patterns(self) -> Sequence[Pattern]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return (einsum_for_each_head, merged_heads, *[flash_attention] * self.flash, dot_product_attention)
