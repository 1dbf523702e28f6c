"""A self-attention block, with its projections, norm and residual, becomes one op."""

import math
from dataclasses import dataclass
from typing import Any

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.fused.transformer import SWAP_HEADS
from ...drr import Destination, Pattern, Source, Value, attribute, one_of, pattern, tensor
from .base import TransformerFusion
from .spellings import Attention, dropout, four_dimensional, layer_norm, linear, one_dtype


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


def _block(is_pre_norm: bool, least_bits: int = 16) -> Pattern:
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
        src.require(f"{least_bits} bits or more", lambda x: 8 * x.dtype.itemsize >= least_bits, x)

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
            dst.compute(four_dimensional, core.mask),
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
class FusedAttentionPass(TransformerFusion):
    """Fuse a self-attention block: norm, projections, attention and residual."""

    name = "fused-attention"
    priority = 50
    patterns = (_block(True), _block(False))


@dataclass(frozen=True)
class FusedAttentionBesideFlashPass(FusedAttentionPass):
    """As `fuse` runs it: in 16 bits `flash_attn` is better, since it keeps no scores and has a bfloat16 kernel."""

    patterns = (_block(True, least_bits=32), _block(False, least_bits=32))
