"""Spell `dist` collectives with Paddle's, for one rank.

Paddle's take only shards of one shape that are not empty, and join and cut only dimension 0. Its CPU build has just
all-reduce, all-gather and broadcast, and on one ring a process: it runs every collective on the first ring that it
meets. So there a ring may hold several groups, which then send together.

Each choice here follows from what all ranks of the ring know, so they all make the same calls.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ....analysis.shapes.shards import Shape, permute_source, replaced
from ....dialects.define.definition import Op, active_builder, dist, pd
from ....dialects.dist.ops import identity_of
from ....dialects.dist.placement import Mesh
from ....dialects.errors import require
from ....dialects.ir.builder import Symbol
from ....dialects.pd_op.collectives import REDUCE_TYPES
from ....dialects.pd_op.common.bodies import as_dtype
from ....dialects.types import DYNAMIC, meta, wide
from .positions import Size, position_in, span

_MOST_SLICED_DIMS = 6
"""Paddle's `slice` takes no more."""


@dataclass(frozen=True)
class Group:
    """This rank's view of a collective's group, and of the ring that carries it."""

    over: Mesh
    carrier: Mesh
    coordinates: Callable[[Mesh], Mapping[str, int]]
    """This rank's, along some axes. A program that asks serves only the ranks that share them."""
    here: Callable[[Mesh], Mapping[str, Size]]
    """The same, as values at run time where the program is shared."""
    shapes: Sequence[Shape]
    """What each rank of the ring hands in."""
    ring: Callable[..., int]
    """The ring's id, or, given two positions in it, that of a ring for the pair."""
    on_gpu: bool

    @property
    def position(self) -> int:
        return self.over.rank(self.coordinates(self.over))

    @property
    def across(self) -> Mesh:
        """The axes that tell the ring's groups apart."""
        return self.carrier.along(axis for axis in self.carrier.names if axis not in self.over.names)

    @property
    def groups(self) -> Sequence[tuple[int, ...]]:
        """The members of each of the ring's groups, as positions in the ring."""
        return _groups(self.carrier, self.across, self.over)

    @property
    def members(self) -> tuple[int, ...]:
        """Those of the group that this rank is in."""
        return self.groups[self.across.rank(self.coordinates(self.across))]

    @property
    def is_static(self) -> bool:
        return not any(DYNAMIC in shape for shape in self.shapes)

    @property
    def is_plain(self) -> bool:
        """Whether all ranks of the ring hand in one shape that Paddle can send."""
        return self.is_static and len(set(self.shapes)) == 1 and 0 not in self.shapes[0]

    @property
    def is_ring(self) -> bool:
        return self.groups[0] == tuple(range(len(self.shapes)))


@functools.lru_cache(maxsize=256)
def _groups(carrier: Mesh, across: Mesh, over: Mesh) -> list[tuple[int, ...]]:
    firsts = (dict.fromkeys(over.names, 0) | across.coordinates(index) for index in range(across.size))
    return [carrier.group(carrier.rank(first), over) for first in firsts]


def typed(op: Op, operands: Sequence[Any], sizes: Sequence[Size], element: Any, /, **attributes: Any) -> Symbol:
    """Add an op whose result has the given sizes, which its attributes alone may not show."""
    builder, shape = active_builder.get(), [DYNAMIC if isinstance(size, Symbol) else size for size in sizes]
    assert builder is not None
    return builder.apply(op, operands, attributes, [meta(shape, element).type])[0]


def _element(vector: Symbol, index: int) -> Symbol:
    return pd.slice(vector, axes=[0], starts=[index], ends=[index + 1], decrease_axis=[0])


def sizes_of(x: Symbol) -> list[Size]:
    measured = pd.shape64(x) if DYNAMIC in x.shape else x
    return [_element(measured, dim) if size == DYNAMIC else size for dim, size in enumerate(x.shape)]


def filled(sizes: Sequence[Size], dtype: Any, value: Any = 0) -> Symbol:
    if not any(isinstance(size, Symbol) for size in sizes):
        return pd.full(shape=sizes, value=value, dtype=dtype)
    fill = pd.full(shape=[1], value=value, dtype=dtype)
    return typed(pd.full_with_tensor, [fill], sizes, dtype, shape=sizes, dtype=dtype)


def expect_equal(sizes: Sequence[Size]) -> Symbol:
    """Paddle fails at the op that makes this value, unless the sizes are equal."""
    return pd.stack([filled([size + 1], "int32") for size in sizes])


def _window(x: Symbol, dim: int, start: Size, length: Size) -> Symbol:
    if length == 0:
        return filled(replaced(sizes_of(x), dim, 0), x.dtype)
    if length == x.shape[dim]:
        return x
    bounds = {"axes": [dim % x.ndim], "starts": [start], "ends": [start + length], "infer_flags": [-1]}
    return typed(pd.slice, [x], replaced(x.shape, dim, length), x.dtype, **bounds)


def _joined(shards: Sequence[Symbol], dim: int) -> Symbol:
    kept = [shard for shard in shards if shard.shape[dim]] or shards[:1]
    return pd.concat(kept, axis=dim) if len(kept) > 1 else kept[0]


def _swapped(x: Symbol, dim: int) -> Symbol:
    """Exchange dimensions 0 and `dim`."""
    order = list(range(x.ndim))
    order[0], order[dim] = order[dim], 0
    return pd.transpose(x, perm=order) if order[0] else x


def part(x: Symbol, dim: int, over: Mesh, here: Mapping[str, Size]) -> Symbol:
    """A rank's part of a dimension, as `Mesh.span` cuts it."""
    size = sizes_of(x)[dim] if x.shape[dim] == DYNAMIC else x.shape[dim]
    return _window(x, dim, *span(size, over, here))


def _sent(x: Symbol, group: Group, send: Callable[[Symbol], Symbol], is_summed: bool = False) -> Symbol:
    """Apply a collective in a dtype that the target can send. Gloo ends the process on any other."""
    if x.dtype.kind == "c":
        return pd.as_complex(send(pd.as_real(x)))
    wire = x.dtype
    if x.dtype.name == "int16" or (is_summed and x.dtype.kind == "b"):
        wire = "int32"
    elif not group.on_gpu and (is_summed or x.dtype.name == "bfloat16"):
        wire = wide(x.dtype)
    return as_dtype(send(as_dtype(x, wire)), x.dtype)


def _stacked(x: Symbol, group: Group) -> Symbol:
    return _sent(x, group, lambda x: pd.all_gather(x, ring_id=group.ring(), nranks=len(group.shapes)))


def _reshaped(x: Symbol, sizes: Sequence[Size]) -> Symbol:
    """To or from one dimension, where Paddle's reading of a size 0 as "copy" does no harm."""
    return filled(sizes, x.dtype) if 0 in sizes else typed(pd.reshape, [x], sizes, x.dtype, shape=sizes)


def _flat(x: Symbol) -> Symbol:
    if DYNAMIC not in x.shape:
        return _reshaped(x, [math.prod(x.shape)])
    return pd.flatten(x, start_axis=0, stop_axis=x.ndim - 1)


def _measured(x: Symbol, group: Group) -> tuple[list[list[Size]], list[Size], Size]:
    """The sizes and the number of elements on each rank of the ring, and a number that none exceeds."""
    if group.is_static:
        counts = [math.prod(shape) for shape in group.shapes]
        return [list(shape) for shape in group.shapes], counts, max(counts)
    table = _stacked(pd.shape64(x), group)
    sizes = [
        [_element(table, rank * x.ndim + dim) if size == DYNAMIC else size for dim, size in enumerate(shape)]
        for rank, shape in enumerate(group.shapes)
    ]
    counts = pd.prod(pd.reshape(table, shape=[len(sizes), x.ndim]), axis=[1])
    return sizes, [_element(counts, rank) for rank in range(len(sizes))], pd.max(counts) + 1


def _shards(x: Symbol, group: Group) -> list[Symbol]:
    """Every member's tensor, whatever its shape."""
    if group.is_plain and not 1 <= x.ndim <= _MOST_SLICED_DIMS:
        return [_reshaped(shard, x.shape) for shard in _shards(_flat(x), group)]
    if group.is_plain:
        rows, count = _stacked(x, group), x.shape[0]
        # Every group lies in the ring as the first one does, so only its start depends on the rank.
        members = group.groups[0]
        first = position_in(group.carrier, {**group.here(group.across), **group.over.coordinates(0)})
        rows = _window(rows, 0, first * count, (max(members) + 1) * count)
        return [_window(rows, 0, member * count, count) for member in members]
    sizes, counts, room = _measured(x, group)
    if room == 0:
        return [filled(sizes[member], x.dtype) for member in group.members]
    padding = filled([room - counts[group.members[group.position]]], x.dtype)
    rows = _stacked(_joined([_flat(x), padding], 0), group)
    return [_reshaped(_window(rows, 0, room * member, counts[member]), sizes[member]) for member in group.members]


def all_gather(x: Symbol, group: Group, dim: int) -> Symbol:
    if group.is_plain and group.is_ring:
        return _swapped(_stacked(_swapped(x, dim), group), dim)
    return _joined(_shards(x, group), dim)


def _reduced(x: Symbol, group: Group, kind: str) -> Symbol:
    def reduce(x: Symbol) -> Symbol:
        return pd.all_reduce(x, ring_id=group.ring(), reduce_type=REDUCE_TYPES[kind])

    if group.is_plain and len(group.groups) == 1:
        return reduce(x)
    # Each group has a stretch of one buffer, and leaves the others' unchanged.
    if group.is_plain:
        count, index = math.prod(x.shape), position_in(group.across, group.here(group.across))
        others = filled([(group.across.size - 1) * count], x.dtype, identity_of(kind, x.dtype))
        padded = _joined([others, _flat(x), others], 0)
        total = reduce(_window(padded, 0, (group.across.size - 1 - index) * count, group.across.size * count))
        return _reshaped(_window(total, 0, index * count, count), x.shape)
    sizes, counts, room = _measured(x, group)
    if room == 0:
        return x
    lengths, index = [counts[members[0]] for members in group.groups], group.groups.index(group.members)
    before, after = sum(lengths[:index]), sum(lengths[index + 1 :]) + (not group.is_static)
    left, right = (filled([length], x.dtype, identity_of(kind, x.dtype)) for length in (before, after))
    own = _flat(x) if group.is_static else _reshaped(_flat(x), [lengths[index]])
    total = reduce(_joined([left, own, right], 0))
    return _reshaped(_window(total, 0, before, lengths[index]), sizes[group.members[0]])


def all_reduce(x: Symbol, group: Group, kind: str) -> Symbol:
    operand = x
    if kind in ("any", "all") or x.dtype.kind == "b":
        kind, operand = "max" if kind in ("any", "sum", "max") else "min", as_dtype(x, "bool")
    if operand.dtype.kind == "c":
        require(kind in ("sum", "prod"), f"complex numbers have no {kind}")
        return functools.reduce(pd.add if kind == "sum" else pd.multiply, _shards(x, group))
    return as_dtype(_sent(operand, group, lambda x: _reduced(x, group, kind), is_summed=True), x.dtype)


def _cuts_evenly(group: Group, dim: int) -> bool:
    return group.on_gpu and group.is_plain and group.shapes[0][dim] % group.over.size == 0


def reduce_scatter(x: Symbol, group: Group, dim: int, kind: str) -> Symbol:
    def scatter(x: Symbol) -> Symbol:
        return pd.reduce_scatter(x, ring_id=group.ring(), nranks=group.over.size)

    if kind == "sum" and _cuts_evenly(group, dim):
        return _swapped(_sent(_swapped(x, dim), group, scatter, is_summed=True), dim)
    return part(all_reduce(x, group, kind), dim, group.over, group.here(group.over))


def all_to_all(x: Symbol, group: Group, split_dim: int, concat_dim: int) -> Symbol:
    if _cuts_evenly(group, split_dim):
        rows = _sent(_swapped(x, split_dim), group, lambda x: pd.all_to_all(x, ring_id=group.ring()))
        return _joined(pd.split_with_num(_swapped(rows, split_dim), num=group.over.size, axis=split_dim), concat_dim)
    here = group.here(group.over)
    return _joined([part(shard, split_dim, group.over, here) for shard in _shards(x, group)], concat_dim)


def _handed_over(x: Symbol, group: Group, source: int, ring: Callable[[], int], root: int) -> Symbol:
    """The tensor of the member `source`, which is at position `root` of the ring."""
    shape = group.shapes[group.members[source]]
    buffer = x if group.is_plain or source == group.position else filled(shape, x.dtype)
    return buffer if 0 in shape else _sent(buffer, group, lambda x: pd.broadcast(x, ring_id=ring(), root=root))


def broadcast(x: Symbol, group: Group, root: int) -> Symbol:
    if group.is_static and len(group.groups) == 1:
        return _handed_over(x, group, root, group.ring, group.members[root])
    return _shards(x, group)[root]


def permute(x: Symbol, group: Group, to: Sequence[str]) -> Symbol:
    if not (group.on_gpu and group.is_static):
        return _shards(x, group)[permute_source(group.over, to, group.position)]
    # A broadcast in each pair. All members take the pairs in one order, so none waits in a circle.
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
