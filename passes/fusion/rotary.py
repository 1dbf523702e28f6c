"""A rotary position embedding that is spelled out becomes one op."""

from dataclasses import dataclass
from typing import Any

from ...dialects.define.definition import pd
from ...dialects.ir.builder import Symbol, producer
from ...dialects.pd_op.common.bodies import as_dtype
from ...dialects.pd_op.fused.transformer import SWAP_HEADS
from ...drr import ANY, Destination, Pattern, Source, Value, attribute, one_of, pattern, tensor
from .base import TransformerFusion
from .spellings import Casts, four_dimensional

_END = 2**31 - 1


def _takes(part: Symbol | None, x: Symbol, start: tuple[int], end: tuple[int], step: int, wanted: slice) -> bool:
    indices = range(x.shape[-1])
    return part is None or indices[start[0] : end[0] : step] == indices[wanted]


def _pairs(src: Source, x: Value, are_neighbours: bool) -> tuple[Value, Value]:
    """The first and the second element of each pair."""
    parts = []
    for index in range(2):
        axes = one_of((3,), (-1,))
        if are_neighbours:
            start, end, step, wanted = attribute((index,)), attribute((_END,)), 2, slice(index, None, 2)
            part = src.strided_slice(x, axes=axes, starts=start, ends=end, strides=[2])
        else:
            start, end, step = attribute((2 * index,)), attribute((_END if index else 2,)), 1
            wanted = src.compute(lambda x, i: slice(i * x.shape[3] // 2, (i + 1) * x.shape[3] // 2), x, index)
            part = src.slice(x, axes=axes, starts=start, ends=end)
        src.require("slices that part the head in two", _takes, part, x, start, end, step, wanted)
        parts.append(part)
    if are_neighbours:
        return parts[0], parts[1]
    even = src.split_with_num(x, num=2, axis=one_of(3, -1))
    sections = attribute((2, 2))
    listed = src.split(x, sections=sections, axis=one_of(3, -1))
    halves = listed[0]
    src.require(
        "two halves", lambda x, part, n: not part or (len(n), 2 * part.shape[3]) == (2, x.shape[3]), x, halves, sections
    )
    first, second = src.together(sliced=parts, even=[even[0], even[1]], listed=[halves, listed[1]])
    return first, second


def _joined(src: Source, first: Value, second: Value, are_neighbours: bool) -> Value:
    if not are_neighbours:
        return src.concat([first, second], axis=one_of(3, -1))
    stacked = src.stack([first, second], axis=one_of(4, -1))
    flat = src.flatten(stacked, start_axis=one_of(3, -2), stop_axis=one_of(4, -1))
    return src.either(src.reshaped(stacked, "b s h 2*p"), flat)


def _rows_axis(x: Symbol, sin: Symbol, cos: Symbol, width: int) -> int | None:
    """Where x has its sequence: the heads are the dimension that the tables do not have."""
    if sin.shape != cos.shape or not 2 <= sin.ndim <= 4 or sin.shape[-1] != width:
        return None
    batch, *middle, _ = (1,) * (4 - sin.ndim) + sin.shape
    if batch not in (1, x.shape[0]):
        return None
    return 1 if middle == [x.shape[1], 1] else 2 if middle == [1, x.shape[2]] else None


def _looked_up(table: Symbol) -> tuple[Symbol, Symbol] | None:
    """The rows and the positions, if the table is `rows[positions]` with a dimension for the heads."""
    with_heads = producer(table, pd.unsqueeze)
    lookup = with_heads and producer(with_heads["x"], pd.gather_nd)
    index = lookup and producer(lookup["index"], pd.unsqueeze)
    if not (lookup and index) or index["axis"] not in ((2,), (-1,)):
        return None
    rows, positions = lookup["x"], index["x"]
    return (rows, positions) if rows.ndim == positions.ndim == 2 and positions.dtype == "int64" else None


def _rotated(x: Symbol, tables: list[Symbol], is_halved: bool, are_neighbours: bool, out: Symbol) -> Symbol:
    def swapped(x: Symbol) -> Symbol:
        return x if axis == 1 else pd.transpose(x, perm=SWAP_HEADS)

    def for_both_of_a_pair(table: Symbol) -> Symbol:
        if are_neighbours:
            return pd.repeat_interleave(table, repeats=2, axis=table.ndim - 1)
        return pd.concat([table, table], axis=-1)

    axis = _rows_axis(x, tables[0], tables[1], tables[0].shape[-1])
    sines, cosines = map(_looked_up, tables)
    if sines and cosines and sines[1].value is cosines[1].value and sines[0].shape == cosines[0].shape:
        tables, positions = [sines[0], cosines[0]], sines[1]
    else:
        tables, positions = [swapped(four_dimensional(table)) for table in tables], None
    if is_halved:
        tables = list(map(for_both_of_a_pair, tables))
    sin, cos = (as_dtype(table, out.dtype) for table in tables)
    turned, _, _ = pd.fused_rotary_position_embedding(
        swapped(as_dtype(x, out.dtype)), None, None, sin, cos, positions, use_neox_rotary_style=are_neighbours
    )
    return swapped(turned)


def _rotary(are_neighbours: bool, is_halved: bool) -> Pattern:
    """`is_halved`: the tables have one element for each pair, and the two of a pair are worked out apart."""

    @pattern(name=f"rotary_{'neighbours' if are_neighbours else 'halves'}{'_apart' * is_halved}")
    def rotary(src: Source, dst: Destination, x: Value = tensor("b s h d")) -> dict[Value, Any]:
        pairs = "p" if are_neighbours else "2"
        x.like(f"b s h 2*{pairs}")
        sin, cos = (src.tensor(name).like(f"1 s 1 {'' if is_halved else '2*'}{pairs}") for name in ("sin", "cos"))
        first, second = _pairs(src, x, are_neighbours)
        casts = Casts(src)
        if is_halved:
            out = _joined(src, first * cos - second * sin, second * cos + first * sin, are_neighbours)
        else:
            turned = _joined(src, src.scale(second, scale=-1.0, bias_after_scale=ANY), first, are_neighbours)
            out = casts.optional(x) * cos + casts.optional(turned) * sin

        src.require("an even, static head size", lambda x: x.shape[3] > 0 and x.shape[3] % 2 == 0, x)
        src.require("a result of the shape of x", lambda x, out: x.shape == out.shape, x, out)
        src.require(
            "sines and cosines for each position, which all heads share",
            lambda x, sin, cos: _rows_axis(x, sin, cos, x.shape[3] // (1 + is_halved)),
            *(x, sin, cos),
        )
        casts.require_no_narrower_than(out)
        return {out: dst.compute(_rotated, x, [sin, cos], is_halved, are_neighbours, out)}

    return rotary


@dataclass(frozen=True)
class FuseRotaryEmbeddingPass(TransformerFusion):
    """Fuse a rotary position embedding."""

    name = "fuse-rotary-embedding"
    priority = 45
    patterns = tuple(
        _rotary(are_neighbours, is_halved) for are_neighbours in (False, True) for is_halved in (False, True)
    )
