"""Resharding: the cheapest way from one placement and sub-mesh to another.

A route is a shortest path, found with Dijkstra's algorithm. Its nodes are placements on sub-meshes, its edges are the
moves of `moves.py`, and its length is the bytes that a rank sends. That is a fraction of the tensor's size, so one
route serves every tensor.
"""

import heapq
import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ..analysis.cost.sizes import ASSUMED_SIZE, bytes_of
from ..dialects.define.definition import dist
from ..dialects.dist.placement import MICRO, Axes, Mesh, Placement
from ..dialects.dist.submeshes import EVERYWHERE, SubMesh
from ..dialects.types import Meta
from .moves import Move, PricedMove, moves_between_sub_meshes, moves_within_mesh, without_partial

MESSAGE_BYTES = 64
"""What one more message is worth, so that many tiny reductions become one."""


class Route(NamedTuple):
    moves: tuple[Move, ...]
    share: float
    """The bytes that a rank sends on average, as a fraction of the whole tensor's."""
    messages: int


class _Path(NamedTuple):
    """The start of a route. Paths sort by their first four fields."""

    rounded_share: float
    """Rounded, so that equal totals tie however they were added up."""
    messages: int
    steps: int
    serial: int
    share: float
    placement: Placement
    sub_mesh: SubMesh
    moves: tuple[Move, ...]

    def followed_by(self, move: Move, sent: float, serial: int) -> "_Path":
        share = self.share + sent
        rounded = float(f"{share:.12g}")
        messages = self.messages + 1 if sent else self.messages
        return _Path(rounded, messages, self.steps + 1, serial, share, move.result, move.sub_mesh, (*self.moves, move))


def resharding_cost(mesh: Mesh, tensor: Meta, source: Placement, target: Placement, *sub_meshes: SubMesh) -> float:
    """In bytes. `sub_meshes` are those of the source and the target, if there are any."""
    if source == target and not sub_meshes:
        return 0.0
    found = route(mesh, source, target, *sub_meshes)
    return found.share * bytes_of(tensor, ASSUMED_SIZE) + found.messages * MESSAGE_BYTES


@lru_cache(maxsize=1 << 14)
def route(
    mesh: Mesh, source: Placement, target: Placement, start: SubMesh = EVERYWHERE, goal: SubMesh = EVERYWHERE
) -> Route:
    """Among routes of equal bytes, the one with the fewest messages, and then the fewest steps."""
    kind = dict(source.partial).get(MICRO)
    if kind is None or MICRO in dict(target.partial):
        return _shortest_path(mesh, source, target, start, goal)
    # Adding up micro-batches sends nothing, so it comes first.
    accumulated = without_partial(source, (MICRO,))
    accumulation = Move(dist.all_reduce, (MICRO,), (("kind", kind),), accumulated)
    rest = route(mesh, accumulated, target)
    return rest._replace(moves=(accumulation, *rest.moves))


def _shortest_path(mesh: Mesh, source: Placement, target: Placement, start: SubMesh, goal: SubMesh) -> Route:
    # Only the axes and dimensions that one of the two ends uses are tried.
    axes = tuple(axis for axis in mesh.names if axis in source.axes or axis in target.axes)
    dims = [dim for dim, (before, after) in enumerate(zip(source.dims, target.dims)) if before or after]

    def moves_after(path: _Path) -> Iterator[PricedMove]:
        free_axes: Axes = tuple(axis for axis in axes if axis not in path.sub_mesh.axes)
        for cost, move in moves_within_mesh(mesh, path.placement, target, free_axes, dims):
            yield cost, move._replace(sub_mesh=path.sub_mesh) if path.sub_mesh else move
        yield from moves_between_sub_meshes(mesh, path.placement, path.sub_mesh, goal, dims)

    serials = itertools.count()
    frontier = [_Path(0.0, 0, 0, next(serials), 0.0, source, start, ())]
    reached: set[tuple[Placement, SubMesh]] = set()
    while True:
        path = heapq.heappop(frontier)
        here = (path.placement, path.sub_mesh)
        if here == (target, goal):
            return Route(path.moves, path.rounded_share, path.messages)
        if here in reached:
            continue
        reached.add(here)
        shard_share = 1 / mesh.ways((*path.placement.settled.axes, *path.sub_mesh.axes))
        for cost, move in moves_after(path):
            if (move.result, move.sub_mesh) not in reached:
                heapq.heappush(frontier, path.followed_by(move, cost * shard_share, next(serials)))
