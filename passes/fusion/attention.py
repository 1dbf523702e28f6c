"""Attention: its core as one op, or the whole block with its projections, norm and residual."""

import math
from dataclasses import dataclass
from typing import Any

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.fused.transformer import SWAP_HEADS, UPSCALE
from ...drr import Destination, Pattern, Source, Value, attribute, one_of, pattern, tensor
from .base import GraphFusion
from .spellings import Attention, dropout, layer_norm, linear, one_dtype


def _four_dimensional(mask: Symbol | None) -> Symbol | None:
    return mask if mask is None or mask.ndim == 4 else pd.unsqueeze(mask, axis=range(4 - mask.ndim))


def _rows_first(rows_first: Symbol | None, heads_first: Symbol) -> Symbol:
    return rows_first or pd.transpose(heads_first, perm=SWAP_HEADS)


def _only_heads_repeat(single: Symbol | None, repeated: Symbol | None, axis: int) -> bool:
    return not (single and repeated) or all(
        a == b for i, (a, b) in enumerate(zip(single.shape, repeated.shape)) if i != axis
    )


@pattern
def dot_product_attention(src: Source, dst: Destination, is_test: bool = attribute(False, True)) -> dict[Value, Any]:
    def repeat(x: Value, axis: int) -> Value:
        """Grouped queries: each head is repeated in place, so g heads become g*r."""
        sizes, copies = ["b", "t", "_"], ["b", "t", "_"]
        sizes.insert(axis, "h")
        copies[axis:axis] = ["g", "r"]
        single = src.unsqueeze(x, axis=one_of((axis + 1,), (axis - 4,)))
        times, target = (attribute(tuple(2 if i == axis + 1 else same for i in range(5))) for same in (1, -1))
        repeated = src.either(src.tile(single, repeat_times=times), src.expand(single, shape=target))
        src.require("only the heads repeated", _only_heads_repeat, single, repeated, axis + 1)
        return src.optional(src.reshaped(repeated.shaped(" ".join(copies)), " ".join(sizes)), x)

    rows = (src.tensor("q", "b s h d"), *(src.tensor(name, "b t _ _").like("b t g d", "b t h d") for name in "kv"))
    heads = (src.tensor("q", "b h s d"), *(src.tensor(name, "b _ t _").like("b g t d", "b h t d") for name in "kv"))
    core = Attention(src, rows, heads, is_test, repeat)
    out = src.optional(src.transpose(core.out, perm=SWAP_HEADS), core.out)
    one_dtype(src, *rows, *heads, core.mask)

    drop, is_on = core.dropout, dst.compute(lambda is_test: not is_test, is_test)
    src.require(
        "a dropout that is the identity at test time",
        lambda is_test, mode: not is_test or mode == UPSCALE,
        is_test,
        drop.mode,
    )
    fused, _, _ = dst.fused_dot_product_attention(
        *(dst.compute(_rows_first, *pair) for pair in zip(rows, heads)),
        dst.compute(_four_dimensional, core.mask),
        scaling_factor=core.scale,
        dropout_probability=dst.compute(lambda rate, is_on: rate * is_on, drop.rate, is_on),
        is_training=is_on,
        bias_type_str=dst.compute(lambda mask: "post_scale_bias" if mask else "none", core.mask),
        key=drop.key,
        seed=dst.compute(lambda is_fixed, seed: seed if is_fixed else -1, drop.fix_seed, drop.seed),
        dropout_mode=drop.mode,
    )
    return {
        out: dst.compute(
            lambda x, is_rows_first: x if is_rows_first else pd.transpose(x, perm=SWAP_HEADS), fused, out.which
        )
    }


def _thirds(src: Source, x: Value, axis: int, ndim: int) -> list[Value]:
    axes, sections = one_of(axis, axis - ndim), attribute(*((n, n, n) for n in (2, 3, 4, 6, 8, 9, 12, 16)))
    cuts = src.split_with_num(x, num=3, axis=axes), src.split(x, sections=sections, axis=axes)
    src.require("three parts", lambda sections: len(sections) == 3, sections)
    return list(src.together(even=[cuts[0][i] for i in range(3)], listed=[cuts[1][i] for i in range(3)]))


def _unstacked(src: Source, x: Value, axis: int) -> list[Value]:
    parts = src.unbind(x, axis=axis)
    slices = [src.slice(x, axes=[axis], starts=[i], ends=[i + 1], decrease_axis=[axis]) for i in range(3)]
    return list(src.together(unbound=[parts[i] for i in range(3)], sliced=slices))


def _packed_parameters(layout: str, heads: int, size: int, packed: list[Any], separate: list[Any]) -> tuple[Any, Any]:
    """The weight as [3, heads, size, width] and the bias as [3, heads, size]. A split by heads survives this."""
    if layout == "separate":
        weights, biases = zip(*separate)
        present = next(filter(None, biases), None)
        weight = pd.reshape(pd.stack([pd.transpose(w, perm=[1, 0]) for w in weights]), shape=[3, heads, size, -1])
        bias = present and pd.stack([b or pd.full_like(present, value=0) for b in biases])
        return weight, bias and pd.reshape(bias, shape=[3, heads, size])
    weight, bias = packed
    if layout != "by_head":
        return weight, bias
    weight = pd.transpose(pd.reshape(weight, shape=[0, heads, 3, size]), perm=[2, 1, 3, 0])
    return weight, bias and pd.transpose(pd.reshape(bias, shape=[heads, 3, size]), perm=[1, 0, 2])


def _own_scale(scale: float, size: int, x: Symbol) -> float:
    is_usual = math.isclose(scale, size**-0.5, rel_tol=1e-15 if x.dtype == "float64" else 2e-7)
    return 0.0 if is_usual else scale


def _block(is_pre_norm: bool) -> Pattern:
    @pattern(name=f"attention_block_{'pre' if is_pre_norm else 'post'}_norm")
    def block(
        src: Source, dst: Destination, x: Value = tensor("b s e"), is_test: bool = attribute(False, True)
    ) -> dict[Value, Any]:
        norm = layer_norm(src, x) if is_pre_norm else None
        inner = norm[0] if norm else x
        projections = [linear(src, inner, name, "e", "h*d") for name in "qkv"]
        packed, *packed_parameters = linear(src, inner, "qkv", "e", "3*h*d")
        by_head, by_kind = src.reshaped(packed, "b s h 3*d"), src.reshaped(packed, "b s 3 h d")
        rows = src.together(
            separate=[src.reshaped(out, "b s h d") for out, _, _ in projections],
            cut=[src.reshaped(part, "b s h d") for part in _thirds(src, packed, 2, 3)],
            by_kind=_unstacked(src, by_kind, 2),
            by_head=[part.shaped("b s h d") for part in _thirds(src, by_head, 3, 4)],
        )
        heads = src.together(
            by_kind=_unstacked(src, src.transpose(by_kind, perm=(2, 0, 3, 1, 4)), 0),
            by_head=[part.shaped("b h s d") for part in _thirds(src, src.transpose(by_head, perm=SWAP_HEADS), 3, 4)],
        )
        core = Attention(src, rows, heads, is_test, is_self_attention=True)
        merged = src.transpose(core.out, perm=SWAP_HEADS)
        merged = src.either(
            src.reshaped(merged, "b s h*d"), src.flatten(merged, start_axis=one_of(2, -2), stop_axis=one_of(3, -1))
        )
        projected, out_weight, out_bias = linear(src, merged, "out", "h*d", "e")
        dropped, drop = dropout(src, projected, is_test)
        total = src.optional(x + dropped, dropped)
        normed, vectors, epsilon = norm or layer_norm(src, total)
        one_dtype(src, x, core.mask, out_bias, packed_parameters[1], *(bias for _, _, bias in projections))

        layout = dst.compute(lambda q, a, b: a if q else b, rows[0], rows[0].which, heads[0].which)
        h, d = src.size("h"), src.size("d")
        src.require("static heads", lambda *sizes: min(sizes) > 0, h, d)
        parameters = dst.compute(
            _packed_parameters, layout, h, d, packed_parameters, [found[1:] for found in projections]
        )
        first, second = (vectors, [None, None]) if is_pre_norm else ([None, None], vectors)
        fused = dst.fused_attention(
            x,
            *first,
            parameters[0],
            parameters[1],
            None,
            dst.compute(_four_dimensional, core.mask),
            out_weight,
            out_bias,
            *second,
            num_heads=h,
            transpose_qkv_wb=dst.compute(lambda layout: layout in ("cut", "by_kind"), layout),
            pre_layer_norm=is_pre_norm,
            **{"epsilon" if is_pre_norm else "ln_epsilon": epsilon},
            is_test=is_test,
            add_residual=total.which,
            scale=dst.compute(_own_scale, core.scale, d, x),
            **dict(
                zip(
                    (
                        "attn_dropout_rate",
                        "attn_dropout_implementation",
                        "attn_dropout_fix_seed",
                        "attn_dropout_seed",
                        "attn_key",
                    ),
                    core.dropout,
                )
            ),
            **dict(zip(("dropout_rate", "dropout_implementation", "dropout_fix_seed", "dropout_seed", "key"), drop)),
        )
        return {total if is_pre_norm else normed: fused[-1]}

    return block


@dataclass(frozen=True)
class FuseDotProductAttentionPass(GraphFusion):
    """Fuse scaled dot-product attention, so that no scores are kept for the backward pass."""

    name = "fuse-dot-product-attention"
    priority = 65
    patterns = (dot_product_attention,)


@dataclass(frozen=True)
class FusedAttentionPass(GraphFusion):
    """Fuse a self-attention block: norm, projections, attention and residual."""

    name = "fused-attention"
    priority = 50
    patterns = (_block(True), _block(False))
