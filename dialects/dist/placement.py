"""Meshes, placements, and the one function that says which rank holds which elements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..errors import ShapeError, suggest
from ..literals import show_name
from ..types import DYNAMIC

Axes = tuple[str, ...]
MICRO = "micro"
"""The axis along which micro-batches run in sequence. It has no ranks."""
MOST_RANKS = 1 << 20


def shard_size(size: int, ways: int) -> int:
    """Dynamic if it differs between the ranks."""
    return DYNAMIC if size == DYNAMIC or size % ways else size // ways


def gathered_size(size: int, ways: int) -> int:
    return DYNAMIC if size == DYNAMIC else size * ways


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


class Mesh(NamedTuple):
    """Named axes of ranks, the first the slowest. A collective's group is a mesh too."""

    names: Axes = ()
    sizes: tuple[int, ...] = ()

    @staticmethod
    def of(sizes: Mapping[str, int]) -> Mesh:
        for name, size in sizes.items():
            if isinstance(size, bool) or not isinstance(size, int) or size < 1:
                raise ShapeError(f"mesh axis {name} has size {size!r}; it must be a positive whole number")
            if name in ("", "_"):
                raise ShapeError(f"a mesh axis cannot be named {name!r}")
        ranks = math.prod(size for name, size in sizes.items() if name != MICRO)
        if ranks > MOST_RANKS:
            raise ShapeError(f"the mesh has {ranks} ranks; the limit is {MOST_RANKS}")
        return Mesh(tuple(sizes), tuple(sizes.values()))

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    def ways(self, axes: Iterable[str]) -> int:
        count = 1
        for axis in axes:
            count *= self.sizes[self.names.index(axis)]
        return count

    def along(self, axes: Iterable[str]) -> Mesh:
        axes = tuple(axes)
        return Mesh(axes, tuple(self.sizes[self.names.index(axis)] for axis in axes))

    def coordinates(self, rank: int) -> dict[str, int]:
        found: dict[str, int] = {}
        for name, size in zip(reversed(self.names), reversed(self.sizes)):
            rank, found[name] = divmod(rank, size)
        return {name: found[name] for name in self.names}

    def rank(self, coordinates: Mapping[str, int]) -> int:
        rank = 0
        for name, size in zip(self.names, self.sizes):
            rank = rank * size + coordinates[name]
        return rank

    def group(self, rank: int, over: Mesh) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `over`, in its order."""
        here = self.coordinates(rank)
        return tuple(self.rank(here | over.coordinates(i)) for i in range(over.size))

    def span(self, size: int, coordinates: Mapping[str, int]) -> tuple[int, int]:
        """The part of a dimension, split over all of this mesh, that one rank holds.

        Each axis cuts the previous axis's part evenly, so gathering the last axis needs no other rank.
        """
        start = 0
        for name, ways in zip(self.names, self.sizes):
            position = coordinates[name]
            low = _divide_up(size * position, ways)
            high = _divide_up(size * (position + 1), ways)
            start += low
            size = high - low
        return start, start + size

    def __str__(self) -> str:
        axes = [f"{show_name(name)} = {size}" for name, size in zip(self.names, self.sizes)]
        return f"<{', '.join(axes)}>"


class Placement(NamedTuple):
    """Which axes split each dimension, major first, and over which axes the value is partial, with the kind."""

    dims: tuple[Axes, ...]
    partial: tuple[tuple[str, str], ...] = ()

    @staticmethod
    @lru_cache(maxsize=64)
    def replicated(ndim: int) -> Placement:
        return Placement(((),) * ndim)

    @property
    @lru_cache(maxsize=1 << 12)  # noqa: B019  (placements are few and small)
    def axes(self) -> Axes:
        splitting = [axis for axes in self.dims for axis in axes]
        partial = [axis for axis, _ in self.partial]
        return (*splitting, *partial)

    @property
    def is_replicated(self) -> bool:
        return not self.partial and not any(self.dims)

    @property
    def settled(self) -> Placement:
        """The same splits, with nothing left to reduce."""
        return Placement(self.dims) if self.partial else self

    def check(self, mesh: Mesh, ndim: int) -> None:
        _check(self, mesh, ndim)

    def without_trivial_axes(self, mesh: Mesh) -> Placement:
        def matters(axis: str) -> bool:
            return axis == MICRO or mesh.ways([axis]) > 1

        dims = tuple(tuple(filter(matters, axes)) for axes in self.dims)
        return Placement(dims, tuple(entry for entry in self.partial if matters(entry[0])))

    def local_shape(self, shape: Sequence[int], mesh: Mesh) -> tuple[int, ...]:
        """The shape on every rank; a size that differs between ranks is dynamic."""
        return tuple([shard_size(size, mesh.ways(axes)) if axes else size for size, axes in zip(shape, self.dims)])

    def piece(self, shape: Sequence[int], mesh: Mesh, rank: int) -> tuple[slice, ...]:
        """Where a rank's shard lies in the whole tensor."""
        here = mesh.coordinates(rank)
        return tuple(slice(*mesh.along(axes).span(size, here)) for size, axes in zip(shape, self.dims))

    def __str__(self) -> str:
        return _text(self)


@lru_cache(maxsize=1 << 12)
def _text(placement: Placement) -> str:
    def show(axes: Axes) -> str:
        names = ", ".join(map(show_name, axes))
        return f"[{names}]" if len(axes) > 1 else names or "_"

    partial = "".join(f" {kind}({show_name(axis)})" for axis, kind in placement.partial)
    return f"[{', '.join(map(show, placement.dims))}]{partial}"


@lru_cache(maxsize=1 << 12)
def _check(placement: Placement, mesh: Mesh, ndim: int) -> None:
    if len(placement.dims) != ndim:
        raise ShapeError(f"placement {placement} has {len(placement.dims)} entries, but the tensor has {ndim} dimensions")
    if len({kind for _, kind in placement.partial}) > 1:
        raise ShapeError(f"placement {placement} mixes kinds of partial value, whose order would matter")
    axes = placement.axes
    for axis in axes:
        if axis not in mesh.names:
            raise ShapeError(f"the mesh {mesh} has no axis {axis!r}{suggest(axis, mesh.names)}")
        if axes.count(axis) > 1:
            raise ShapeError(f"placement {placement} uses axis {axis!r} twice")


class OpPlacement(NamedTuple):
    """Where an op needs its operands, and where it leaves its results. None stands for what is no tensor."""

    operands: tuple[Placement | None, ...]
    results: tuple[Placement | None, ...]

    def __str__(self) -> str:
        operands, results = (", ".join(str(p or "none") for p in side) for side in self)
        return f"({operands}) -> ({results})"


class Sharded(NamedTuple):
    """How a rank's shard of an input, a state or a result relates to the whole tensor."""

    shape: tuple[int, ...]
    placement: Placement

    def __str__(self) -> str:
        return f"{list(self.shape)}, {self.placement}"
