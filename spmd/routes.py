"""The cheapest way from one placement and sub-mesh to another: a shortest path over collectives, by bytes sent."""

import heapq
import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from ..dialects.define.definition import Op, dist
from ..dialects.dist.placement import MICRO, Axes, Mesh, Placement
from ..dialects.dist.submeshes import EVERY, EVERYWHERE, SubMesh, transfer
from ..dialects.types import DYNAMIC, Meta

ASSUMED_SIZE = 64
"""What a dynamic size counts as, when costs are compared."""
_MOST_PERMUTED = 5
_IN_SEQUENCE = 1e7
"""Micro-batches do not exist together, so joining them is the last resort."""


class Move(NamedTuple):
    op: Op | None
    """None where ranks only let go of their copy."""
    axes: Axes
    attributes: tuple[tuple[str, Any], ...]
    result: Placement
    home: SubMesh = EVERYWHERE
    """Of the result."""


class Route(NamedTuple):
    moves: tuple[Move, ...]
    share: float
    """The bytes that a rank sends on average, as a fraction of the whole tensor's."""
    messages: int


def whole_bytes(tensor: Meta) -> int:
    return math.prod(ASSUMED_SIZE if size == DYNAMIC else size for size in tensor.shape) * tensor.dtype.itemsize


def _with_dim(dims: tuple[Axes, ...], dim: int, axes: Axes) -> tuple[Axes, ...]:
    return (*dims[:dim], axes, *dims[dim + 1 :])


def _moves(mesh: Mesh, at: Placement, target: Placement, axes: Axes, usable: list[int]) -> Iterator[tuple[float, Move]]:
    """Each move, with what it sends as a multiple of the local tensor."""
    dims, partial = at
    idle = [axis for axis in axes if axis not in at.axes and (axis != MICRO or axis in target.axes)]
    for dim, axis in itertools.product(usable, idle):
        yield (
            0,
            Move(dist.slice, (axis,), (("dim", dim),), Placement(_with_dim(dims, dim, (*dims[dim], axis)), partial)),
        )
    for axis, kind in target.partial:
        if axis in idle and all(kind == other for _, other in partial):
            yield (
                0,
                Move(
                    dist.to_partial,
                    (axis,),
                    (("kind", kind),),
                    Placement(dims, tuple(sorted((*partial, (axis, kind))))),
                ),
            )
    for count in range(1, len(partial) + 1):
        for chosen in itertools.permutations([entry for entry in partial if entry[0] != MICRO], count):
            names, kind = tuple(axis for axis, _ in chosen), ("kind", chosen[0][1])
            n, rest = mesh.ways(names), tuple(entry for entry in partial if entry not in chosen)
            yield 2 * (n - 1) / n, Move(dist.all_reduce, names, (kind,), Placement(dims, rest))
            for dim in usable:
                result = Placement(_with_dim(dims, dim, dims[dim] + names), rest)
                yield (n - 1) / n, Move(dist.reduce_scatter, names, (("dim", dim), kind), result)
    for dim in usable:
        for cut in range(len(dims[dim])):
            names, rest = dims[dim][cut:], _with_dim(dims, dim, dims[dim][:cut])
            if MICRO in names and len(names) > 1:
                continue
            # No smaller for a smaller piece, or it would pay to scatter first.
            n, weight = mesh.ways(names), _IN_SEQUENCE * (MICRO in names) * mesh.ways(at.settled.axes)
            yield weight + n - 1, Move(dist.all_gather, names, (("dim", dim),), Placement(rest, partial))
            for other in (other for other in usable if other != dim):
                result = Placement(_with_dim(rest, other, dims[other] + names), partial)
                yield (
                    2 * weight + (n - 1) / n,
                    Move(dist.all_to_all, names, (("split_dim", other), ("concat_dim", dim)), result),
                )
    movable = [axis for axis in axes if axis not in dict(partial) and axis != MICRO]
    for order in itertools.permutations(movable) if len(movable) <= _MOST_PERMUTED else ():
        renamed = {old: new for old, new in zip(movable, order) if old != new}
        if renamed and mesh.along(renamed).sizes == mesh.along(renamed.values()).sizes:
            result = Placement(tuple(tuple(renamed.get(axis, axis) for axis in names) for names in dims), partial)
            yield 1, Move(dist.permute, tuple(renamed), (("to", tuple(renamed.values())),), result)


def _crossings(
    mesh: Mesh, at: Placement, home: SubMesh, goal: SubMesh, usable: list[int]
) -> Iterator[tuple[float, Move]]:
    """The moves that bring a value nearer to another sub-mesh, with what its holders send on average."""
    dims, partial = at
    for axis in sorted({axis for axis, _ in home ^ goal}):
        n, source, target = mesh.ways([axis]), dict(home).get(axis, EVERY), dict(goal).get(axis, EVERY)
        options: list[tuple[float, Placement, dict[str, Any]]] = []
        if source != EVERY and target != EVERY:
            options.append((1, at, {}))
        elif source != EVERY:
            options.append((n - 1, at, {}))
            scattered = ((dim, _with_dim(dims, dim, (*dims[dim], axis))) for dim in usable)
            options += [((n - 1) / n, Placement(split, partial), {"dim": (dim,)}) for dim, split in scattered]
        elif axis not in at.axes:
            yield 0, Move(None, (axis,), (), at, home.at(axis, target))
        elif kind := dict(partial).get(axis):
            options.append(((n - 1) / n, Placement(dims, tuple(e for e in partial if e[0] != axis)), {"kind": kind}))
        else:
            gathered = ((dim, _with_dim(dims, dim, dims[dim][:-1])) for dim in usable if dims[dim][-1:] == (axis,))
            options += [((n - 1) / n, Placement(rest, partial), {"dim": (dim,)}) for dim, rest in gathered]
        for cost, result, more in options:
            attributes = (("source", source), ("target", target), *more.items())
            yield cost, Move(transfer, (axis,), attributes, result, home.at(axis, target))


@lru_cache(maxsize=1 << 14)
def route(
    mesh: Mesh, source: Placement, target: Placement, start: SubMesh = EVERYWHERE, goal: SubMesh = EVERYWHERE
) -> Route:
    """Among routes of equal bytes, the one with the fewest messages, and then the fewest steps."""
    if (kind := dict(source.partial).get(MICRO)) and MICRO not in dict(target.partial):
        # Adding up micro-batches sends nothing, so it comes first.
        added = Placement(source.dims, tuple(entry for entry in source.partial if entry[0] != MICRO))
        rest = route(mesh, added, target)
        return rest._replace(moves=(Move(dist.all_reduce, (MICRO,), (("kind", kind),), added), *rest.moves))
    axes = tuple(axis for axis in mesh.names if axis in source.axes or axis in target.axes)
    usable = [dim for dim, (a, b) in enumerate(zip(source.dims, target.dims)) if a or b]
    order = itertools.count()
    frontier: list[Any] = [(0.0, 0, 0, next(order), 0.0, source, start, ())]
    reached: set[tuple[Placement, SubMesh]] = set()
    while True:
        rounded, messages, steps, _, share, at, home, moves = heapq.heappop(frontier)
        if at == target and home == goal:
            return Route(moves, rounded, messages)
        if (at, home) in reached:
            continue
        reached.add((at, home))
        local = 1 / mesh.ways((*at.settled.axes, *home.axes))
        within = _moves(mesh, at, target, tuple(axis for axis in axes if axis not in home.axes), usable)
        options = [(cost, move._replace(home=home) if home else move) for cost, move in within]
        for cost, move in (*options, *_crossings(mesh, at, home, goal, usable)):
            if (move.result, move.home) not in reached:
                total = share + cost * local
                # Rounded, so that equal totals tie however they were added up.
                rank = (float(f"{total:.12g}"), messages + (cost > 0), steps + 1, next(order))
                heapq.heappush(frontier, (*rank, total, move.result, move.home, (*moves, move)))
