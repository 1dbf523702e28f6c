"""Spell `dist` collectives with Paddle's, for one rank.

Paddle's join and cut only equal pieces along dimension 0, and its CPU build has just all-reduce, all-gather and
broadcast. Each choice here follows from what all ranks of the group know, so they all make the same calls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..dialects.builder import Symbol
from ..dialects.definition import OPS, Op, active_builder, dist, pd
from ..dialects.dims import replaced
from ..dialects.dist.placement import Mesh
from ..dialects.errors import require
from ..dialects.pd_op._bodies import as_dtype
from ..dialects.pd_op.collectives import REDUCE_TYPES
from ..dialects.types import DYNAMIC, meta, wide
from .rank_facts import Shape, common_shape, permute_source

Size = Any
"""A number, or a scalar that is computed at run time."""


@dataclass(frozen=True)
class Group:
    """This rank's view of a collective's group."""

    over: Mesh
    position: int
    shapes: Sequence[Shape]
    """What each member hands in."""
    ring: Callable[..., int]
    """The id of the whole group's ring, or, given two positions, of that pair's."""
    on_gpu: bool


def typed(op: Op, operands: Sequence[Any], sizes: Sequence[Size], element: Any, /, **attributes: Any) -> Symbol:
    """Add an op whose result has the given sizes, which its attributes alone may not show."""
    builder, shape = active_builder.get(), [DYNAMIC if isinstance(size, Symbol) else size for size in sizes]
    assert builder is not None
    return builder.apply(op, operands, attributes, [meta(shape, element).type])[0]


def integer(size: Size) -> Symbol:
    return size if isinstance(size, Symbol) else pd.full(shape=(), value=size, dtype="int64")


def _element(vector: Symbol, index: int) -> Symbol:
    return pd.slice(vector, axes=[0], starts=[index], ends=[index + 1], decrease_axis=[0])


def sizes_of(x: Symbol, known: Shape | None = None) -> list[Size]:
    shape = x.shape if known is None else list(map(max, x.shape, known))
    measured = pd.shape64(x) if DYNAMIC in shape else x
    return [_element(measured, dim) if size == DYNAMIC else size for dim, size in enumerate(shape)]


def zeros(sizes: Sequence[Size], dtype: Any) -> Symbol:
    if not any(isinstance(size, Symbol) for size in sizes):
        return pd.full(shape=sizes, value=0, dtype=dtype)
    return typed(
        pd.full_with_tensor, [pd.full(shape=[1], value=0, dtype=dtype)], sizes, dtype, shape=sizes, dtype=dtype
    )


def _window(x: Symbol, dim: int, start: Size, length: Size) -> Symbol:
    if length == 0:
        return zeros(replaced(sizes_of(x), dim, 0), x.dtype)
    if length == x.shape[dim]:
        return x
    bounds = {"axes": [dim % x.ndim], "starts": [start], "ends": [start + length], "infer_flags": [-1]}
    return typed(pd.slice, [x], replaced(x.shape, dim, length), x.dtype, **bounds)


def _joined(pieces: Sequence[Symbol], dim: int) -> Symbol:
    filled = [piece for piece in pieces if piece.shape[dim]] or pieces[:1]
    return pd.concat(filled, axis=dim) if len(filled) > 1 else filled[0]


def _swapped(x: Symbol, dim: int) -> Symbol:
    """Exchange dimensions 0 and `dim`."""
    order = list(range(x.ndim))
    order[0], order[dim] = order[dim], 0
    return pd.transpose(x, perm=order) if order[0] else x


def part(x: Symbol, dim: int, over: Mesh, position: int) -> Symbol:
    """A rank's part of a dimension, as `Mesh.span` cuts it."""
    here = over.coordinates(position)
    if x.shape[dim] != DYNAMIC:
        start, stop = over.span(x.shape[dim], here)
        return _window(x, dim, start, stop - start)
    start, size = 0, sizes_of(x)[dim]
    for name, ways in zip(over.names, over.sizes):
        scaled = (pd.cast(size * i + (ways - 1), dtype="float64") for i in (here[name], here[name] + 1))
        low, high = (pd.cast(value / ways, dtype="int64") for value in scaled)
        start, size = low + start, high - low
    return _window(x, dim, start, size)


def _sent(x: Symbol, group: Group, send: Callable[[Symbol], Symbol], is_summed: bool = False) -> Symbol:
    """Apply a collective in a dtype that the target can send. Gloo ends the process on any other."""
    if x.dtype.kind == "c":
        require("pd_op.as_real" in OPS, "Paddle cannot send complex numbers")
        return pd.as_complex(send(pd.as_real(x)))
    wire = x.dtype
    if x.dtype.name == "int16" or (is_summed and x.dtype.kind == "b"):
        wire = "int32"
    elif not group.on_gpu and (is_summed or x.dtype.name == "bfloat16"):
        wire = wide(x.dtype)
    return as_dtype(send(as_dtype(x, wire)), x.dtype)


def _stacked(x: Symbol, group: Group) -> Symbol:
    return _sent(x, group, lambda x: pd.all_gather(x, ring_id=group.ring(), nranks=group.over.size))


def _pieces(x: Symbol, group: Group, dim: int) -> list[Symbol]:
    """Every member's tensor. They may differ along `dim`, so each is padded to the longest."""
    lengths: list[Size] = [shape[dim] for shape in group.shapes]
    common = common_shape(group.shapes, dim)
    sizes = sizes_of(x, tuple(replaced(common, dim, lengths[group.position])))
    if DYNAMIC in lengths:
        measured = _stacked(pd.unsqueeze(integer(sizes[dim]), axis=[0]), group)
        lengths, longest = [_element(measured, i) for i in range(len(lengths))], pd.max(measured)
    else:
        longest = max(lengths)
    if 0 in common:
        return [zeros(replaced(sizes, dim, length), x.dtype) for length in lengths]
    padded = _joined([x, zeros(replaced(sizes, dim, longest - lengths[group.position]), x.dtype)], dim)
    rows = _stacked(_swapped(padded, dim), group)
    return [_swapped(_window(rows, 0, longest * i, length), dim) for i, length in enumerate(lengths)]


def all_gather(x: Symbol, group: Group, dim: int) -> Symbol:
    lengths = {shape[dim] for shape in group.shapes}
    if len(lengths) == 1 and DYNAMIC not in lengths and 0 not in common_shape(group.shapes, dim):
        return _swapped(_stacked(_swapped(x, dim), group), dim)
    return _joined(_pieces(x, group, dim), dim)


def all_reduce(x: Symbol, group: Group, kind: str) -> Symbol:
    if 0 in common_shape(group.shapes):
        return x
    if kind in ("any", "all") or x.dtype.kind == "b":
        kind, operand = "max" if kind in ("any", "sum", "max") else "min", as_dtype(x, "bool")
    else:
        require(x.dtype.kind != "c" or kind == "sum", f"Paddle cannot take the {kind} of complex numbers over ranks")
        operand = x
    total = _sent(
        operand, group, lambda x: pd.all_reduce(x, ring_id=group.ring(), reduce_type=REDUCE_TYPES[kind]), True
    )
    return as_dtype(total, x.dtype)


def _cuts_evenly(group: Group, dim: int) -> bool:
    shape = group.shapes[0]
    return len(set(group.shapes)) == 1 and 0 not in shape and shape[dim] > 0 and shape[dim] % group.over.size == 0


def reduce_scatter(x: Symbol, group: Group, dim: int, kind: str) -> Symbol:
    if not (group.on_gpu and kind == "sum" and _cuts_evenly(group, dim)):
        return part(all_reduce(x, group, kind), dim, group.over, group.position)
    ring, count = group.ring(), group.over.size
    return _swapped(
        _sent(_swapped(x, dim), group, lambda x: pd.reduce_scatter(x, ring_id=ring, nranks=count), True), dim
    )


def all_to_all(x: Symbol, group: Group, split_dim: int, concat_dim: int) -> Symbol:
    over = group.over
    if group.on_gpu and _cuts_evenly(group, split_dim) and x.shape[concat_dim] != DYNAMIC:
        rows = _sent(_swapped(x, split_dim), group, lambda x: pd.all_to_all(x, ring_id=group.ring()))
        return _joined(pd.split_with_num(_swapped(rows, split_dim), num=over.size, axis=split_dim), concat_dim)
    if (split_dim - concat_dim) % x.ndim:
        return part(all_gather(x, group, concat_dim), split_dim, over, group.position)
    return _joined(
        [part(piece, split_dim, over, group.position) for piece in _pieces(x, group, concat_dim)], concat_dim
    )


def _handed_over(x: Symbol, group: Group, source: int, ring: Callable[[], int], root: int) -> Symbol:
    """The tensor of the member `source`, which is at position `root` of the ring."""
    sizes: list[Size] = list(group.shapes[source])
    if DYNAMIC in sizes:
        measured = pd.broadcast(pd.shape64(x), ring_id=ring(), root=root)
        sizes = [_element(measured, dim) if size == DYNAMIC else size for dim, size in enumerate(sizes)]
    buffer = x if source == group.position else zeros(sizes, x.dtype)
    return buffer if 0 in sizes else _sent(buffer, group, lambda x: pd.broadcast(x, ring_id=ring(), root=root))


def broadcast(x: Symbol, group: Group, root: int) -> Symbol:
    return _handed_over(x, group, root, group.ring, root)


def permute(x: Symbol, group: Group, to: Sequence[str]) -> Symbol:
    """A broadcast in each pair. All members take the pairs in one order, so none waits in a circle."""
    received = x
    for target in range(group.over.size):
        source = permute_source(group.over, to, target)
        if source != target and group.position in (source, target):
            moved = _handed_over(x, group, source, lambda pair=(source, target): group.ring(*pair), 0)
            received = moved if target == group.position else received
    return received


SPELLINGS: dict[Op, Callable[..., Symbol]] = {
    dist.all_reduce: all_reduce,
    dist.all_gather: all_gather,
    dist.reduce_scatter: reduce_scatter,
    dist.all_to_all: all_to_all,
    dist.broadcast: broadcast,
    dist.permute: permute,
}
