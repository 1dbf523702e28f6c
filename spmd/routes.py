"""Resharding: the cheapest way from one placement and sub-mesh to another.

A route is a shortest path, found with Dijkstra's algorithm. Its nodes are placements on sub-meshes, its edges are the
moves of `moves.py`, and its length is the bytes that a rank sends. That is a fraction of the tensor's size, so one
route serves every tensor.

The number of placements grows faster than exponentially with the axes that have to move. So while more than a few do,
the route takes the move that looks best, and the search starts where few are left.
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
from .moves import Move, PricedMove, common_prefix, moves_between_sub_meshes, moves_within_mesh, without_partial

MESSAGE_BYTES = 64
"""What one more message is worth, so that many tiny reductions become one."""
_MOST_SEARCHED_AXES = 3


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
        rounded = _rounded(share)
        messages = self.messages + 1 if sent else self.messages
        return _Path(rounded, messages, self.steps + 1, serial, share, move.result, move.sub_mesh, (*self.moves, move))


def _rounded(share: float) -> float:
    return float(f"{share:.12g}")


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


class _Remainder(NamedTuple):
    """What is left to do on the way to a target, by axis."""

    to_reduce: Axes
    to_gather: Axes
    to_add: Axes
    """The splits and the partial axes that are still missing."""

    @staticmethod
    def between(at: Placement, target: Placement) -> "_Remainder":
        in_place = {axis for axes in map(common_prefix, at.dims, target.dims) for axis in axes}
        in_place.update(axis for axis, kind in at.partial if (axis, kind) in target.partial)
        sides = (dict(at.partial), at.settled.axes, target.axes)
        return _Remainder(*(tuple(axis for axis in axes if axis not in in_place) for axes in sides))

    @property
    def axes(self) -> set[str]:
        return {axis for axes in self for axis in axes}

    def plain_cost(self, mesh: Mesh) -> float:
        """Of reducing, gathering and then slicing, as a multiple of the present shard."""
        ranks = mesh.ways(self.to_reduce)
        return 2 * (ranks - 1) / ranks + mesh.ways(self.to_gather) - 1


class _Search:
    def __init__(self, mesh: Mesh, source: Placement, target: Placement, goal: SubMesh) -> None:
        self.mesh = mesh
        self.target = target
        self.goal = goal
        # Only the axes and dimensions that one of the two ends uses are tried.
        self.axes = tuple(axis for axis in mesh.names if axis in source.axes or axis in target.axes)
        self.dims = [dim for dim, (before, after) in enumerate(zip(source.dims, target.dims)) if before or after]
        self.serials = itertools.count(1)

    def shard_share(self, path: _Path) -> float:
        return 1 / self.mesh.ways((*path.placement.settled.axes, *path.sub_mesh.axes))

    def moves_after(self, path: _Path, axes: Axes) -> Iterator[PricedMove]:
        free_axes = tuple(axis for axis in axes if axis not in path.sub_mesh.axes)
        for cost, move in moves_within_mesh(self.mesh, path.placement, self.target, free_axes, self.dims):
            yield cost, move._replace(sub_mesh=path.sub_mesh) if path.sub_mesh else move
        yield from moves_between_sub_meshes(self.mesh, path.placement, path.sub_mesh, self.goal, self.dims)

    def best_step(self, path: _Path) -> _Path:
        """Of the moves that leave less to do, the one that is cheapest if the rest is done plainly."""

        def left_to_do(path: _Path) -> int:
            return sum(map(len, _Remainder.between(path.placement, self.target))) + len(path.sub_mesh ^ self.goal)

        def outlook(path: _Path) -> tuple[float, int]:
            rest = _Remainder.between(path.placement, self.target).plain_cost(self.mesh) * self.shard_share(path)
            return _rounded(path.share + rest), left_to_do(path)

        share = self.shard_share(path)
        options = [path.followed_by(move, cost * share, 0) for cost, move in self.moves_after(path, self.axes)]
        before = left_to_do(path)
        return min((option for option in options if left_to_do(option) < before), key=outlook)

    def finish(self, first: _Path, moving: set[str]) -> _Path:
        axes = tuple(axis for axis in self.axes if axis in moving)
        frontier = [first]
        reached: set[tuple[Placement, SubMesh]] = set()
        while True:
            path = heapq.heappop(frontier)
            here = (path.placement, path.sub_mesh)
            if here == (self.target, self.goal):
                return path
            if here in reached:
                continue
            reached.add(here)
            share = self.shard_share(path)
            for cost, move in self.moves_after(path, axes):
                if (move.result, move.sub_mesh) not in reached:
                    heapq.heappush(frontier, path.followed_by(move, cost * share, next(self.serials)))


def _shortest_path(mesh: Mesh, source: Placement, target: Placement, start: SubMesh, goal: SubMesh) -> Route:
    search = _Search(mesh, source, target, goal)
    path = _Path(0.0, 0, 0, 0, 0.0, source, start, ())
    moving = _Remainder.between(source, target).axes
    while len(moving) > _MOST_SEARCHED_AXES:
        path = search.best_step(path)
        moving = _Remainder.between(path.placement, target).axes
    path = search.finish(path, moving)
    return Route(path.moves, path.rounded_share, path.messages)
