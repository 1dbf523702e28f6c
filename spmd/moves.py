"""The steps that resharding is made of: each is one collective, one transfer, or a local op that sends nothing.

A move's cost is what a rank sends, as a multiple of the shard that it holds before the move. Throughout, `at` is the
placement before the move, and `dims` are the dimensions that may be split or gathered. There are a few moves for each
axis and dimension, and none undoes a split that is already where the target has it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..dialects.define.definition import Op, dist
from ..dialects.dist.placement import MICRO, Axes, Mesh, Placement
from ..dialects.dist.submeshes import EVERY, EVERYWHERE, SubMesh, transfer

_JOINING_MICRO_BATCHES = 1e7
"""Micro-batches do not exist together, so joining them is the last resort."""

_Attributes = tuple[tuple[str, Any], ...]


class Move(NamedTuple):
    op: Op | None
    """None where ranks only let go of their copy."""
    axes: Axes
    attributes: _Attributes
    result: Placement
    sub_mesh: SubMesh = EVERYWHERE
    """Of the result."""


PricedMove = tuple[float, Move]


def _with_dim(at: Placement, dim: int, axes: Axes) -> Placement:
    return Placement((*at.dims[:dim], axes, *at.dims[dim + 1 :]), at.partial)


def split_further(at: Placement, dim: int, axes: Axes) -> Placement:
    """With more axes on a dimension, as its minor ones."""
    return _with_dim(at, dim, at.dims[dim] + axes)


def without_partial(at: Placement, axes: Axes) -> Placement:
    """After reducing over these axes."""
    return Placement(at.dims, tuple((axis, kind) for axis, kind in at.partial if axis not in axes))


def common_prefix(first: Axes, second: Axes) -> Axes:
    for index, (one, other) in enumerate(zip(first, second)):
        if one != other:
            return first[:index]
    return first[: len(second)]


def moves_within_mesh(
    mesh: Mesh, at: Placement, target: Placement, axes: Axes, dims: Sequence[int]
) -> Iterator[PricedMove]:
    """The moves over `axes`. Their order breaks ties between routes."""
    idle = [axis for axis in axes if axis not in at.axes and (axis != MICRO or axis in target.axes)]
    yield from _slices(at, idle, dims)
    yield from _to_partials(at, target, idle)
    yield from _reductions(mesh, at, target, dims)
    yield from _gathers(mesh, at, target, dims)
    yield from _permutation(mesh, at, target, axes)


def _slices(at: Placement, idle: Sequence[str], dims: Sequence[int]) -> Iterator[PricedMove]:
    for dim, axis in itertools.product(dims, idle):
        yield 0, Move(dist.slice, (axis,), (("dim", dim),), split_further(at, dim, (axis,)))


def _to_partials(at: Placement, target: Placement, idle: Sequence[str]) -> Iterator[PricedMove]:
    for axis, kind in target.partial:
        if axis in idle and all(kind == other for _, other in at.partial):
            partial = tuple(sorted([*at.partial, (axis, kind)]))
            yield 0, Move(dist.to_partial, (axis,), (("kind", kind),), Placement(at.dims, partial))


def _reductions(mesh: Mesh, at: Placement, target: Placement, dims: Sequence[int]) -> Iterator[PricedMove]:
    """All-reduce and reduce-scatter: over one axis, over those that share their fate in the target, or over all."""
    kinds = {axis: kind for axis, kind in at.partial if axis != MICRO and (axis, kind) not in target.partial}
    if not kinds:
        return
    singles = [(axis,) for axis in kinds]
    scattered_together = [tuple(axis for axis in wanted if axis in kinds) for wanted in target.dims]
    dropped = tuple(axis for axis in kinds if axis not in target.axes)
    for axes in filter(None, dict.fromkeys([*singles, dropped, tuple(kinds), *scattered_together])):
        ranks = mesh.ways(axes)
        kind = ("kind", kinds[axes[0]])
        reduced = without_partial(at, axes)
        yield 2 * (ranks - 1) / ranks, Move(dist.all_reduce, axes, (kind,), reduced)
        for dim in dims:
            scattered = split_further(reduced, dim, axes)
            yield (ranks - 1) / ranks, Move(dist.reduce_scatter, axes, (("dim", dim), kind), scattered)


def _gathers(mesh: Mesh, at: Placement, target: Placement, dims: Sequence[int]) -> Iterator[PricedMove]:
    """All-gather and all-to-all, over the minor axes of a dimension."""
    for dim, own in enumerate(at.dims):
        for kept in range(len(common_prefix(own, target.dims[dim])), len(own)):
            axes = own[kept:]
            penalty = 0.0
            if MICRO in axes:
                if len(axes) > 1:
                    continue
                # No smaller for a smaller shard, or it would pay to scatter first.
                penalty = _JOINING_MICRO_BATCHES * mesh.ways(at.settled.axes)
            ranks = mesh.ways(axes)
            gathered = _with_dim(at, dim, own[:kept])
            yield penalty + ranks - 1, Move(dist.all_gather, axes, (("dim", dim),), gathered)
            for other in dims:
                if other != dim:
                    attributes = (("split_dim", other), ("concat_dim", dim))
                    exchanged = split_further(gathered, other, axes)
                    yield 2 * penalty + (ranks - 1) / ranks, Move(dist.all_to_all, axes, attributes, exchanged)


def _permutation(mesh: Mesh, at: Placement, target: Placement, axes: Axes) -> Iterator[PricedMove]:
    """Axes of equal size trade places, so that each dimension begins with as many of the target's as it can."""
    partial = dict(at.partial)
    movable = [axis for axis in axes if axis not in partial and axis != MICRO]
    renamed: dict[str, str] = {}
    for own, wanted in zip(at.dims, target.dims):
        for old, new in zip(own, wanted):
            if old == new:
                continue
            if old not in movable or new not in movable or mesh.ways([old]) != mesh.ways([new]):
                break
            renamed[old] = new
    if not renamed:
        return
    # An axis whose place is taken gets the place that its chain of renamings leaves free.
    for first in [old for old in renamed if old not in renamed.values()]:
        last = first
        while last in renamed:
            last = renamed[last]
        renamed[last] = first
    old_axes = tuple(axis for axis in movable if axis in renamed)
    new_axes = tuple(renamed[axis] for axis in old_axes)
    dims = tuple(tuple(renamed.get(axis, axis) for axis in own) for own in at.dims)
    yield 1, Move(dist.permute, old_axes, (("to", new_axes),), Placement(dims, at.partial))


def moves_between_sub_meshes(
    mesh: Mesh, at: Placement, start: SubMesh, goal: SubMesh, dims: Sequence[int]
) -> Iterator[PricedMove]:
    """The moves that bring a value one axis nearer to the sub-mesh `goal`. Their cost is the holders' average."""
    for axis in sorted({axis for axis, _ in start ^ goal}):
        source = dict(start).get(axis, EVERY)
        target = dict(goal).get(axis, EVERY)
        nearer = start.at(axis, target)
        if source == EVERY and axis not in at.axes:
            yield 0, Move(None, (axis,), (), at, nearer)
            continue
        ends = (("source", source), ("target", target))
        for cost, result, attributes in _transfers(at, axis, mesh.ways([axis]), source, target, dims):
            yield cost, Move(transfer, (axis,), ends + attributes, result, nearer)


def _transfers(
    at: Placement, axis: str, ranks: int, source: int, target: int, dims: Sequence[int]
) -> Iterator[tuple[float, Placement, _Attributes]]:
    """The ways to send along an axis, from one position or from all: each with its cost, result and attributes."""
    all_but_own = (ranks - 1) / ranks
    if source != EVERY and target != EVERY:  # send
        yield 1, at, ()
    elif source != EVERY:  # broadcast, or scatter
        yield ranks - 1, at, ()
        for dim in dims:
            yield all_but_own, split_further(at, dim, (axis,)), (("dim", (dim,)),)
    elif kind := dict(at.partial).get(axis):  # reduce
        yield all_but_own, without_partial(at, (axis,)), (("kind", kind),)
    else:  # gather
        for dim in dims:
            if at.dims[dim][-1:] == (axis,):
                yield all_but_own, _with_dim(at, dim, at.dims[dim][:-1]), (("dim", (dim,)),)
