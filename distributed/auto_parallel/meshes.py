"""Process meshes, and how a tensor is placed along each of their dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...dialects.dist.meshes import Grid
from ...dialects.dist.placement import MICRO, Mesh
from ...dialects.errors import ShapeError, require, suggest
from ..collectives.groups import Group, get_rank, mesh_group

_entered: ContextVar[tuple[ProcessMesh, ...]] = ContextVar("process_meshes", default=())


class ProcessMesh:
    """Ranks in an array with named dimensions. Within `with mesh:` it is the mesh of calls that name none."""

    def __init__(
        self,
        mesh: ArrayLike | None = None,
        dim_names: Sequence[str] | None = None,
        shape: Sequence[int] | None = None,
        process_ids: Sequence[int] | None = None,
    ) -> None:
        try:
            ranks = np.array(mesh) if mesh is not None else np.reshape(np.array(process_ids), shape or -1)
        except ValueError:
            raise ShapeError("ProcessMesh: the ranks do not form an array of one shape") from None
        is_valid = ranks.dtype.kind in "iu" and ranks.ndim and 0 < ranks.size == len(np.unique(ranks[ranks >= 0]))
        require(is_valid, f"ProcessMesh: {str(ranks.tolist()):.80} is not an array of different ranks")
        names = [f"d{dim}" for dim in range(ranks.ndim)] if dim_names is None else dim_names
        fits = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        require(
            fits and len(set(names)) == len(names) == ranks.ndim,
            f"ProcessMesh: {names!r} must name {ranks.ndim} dimensions",
        )
        require(MICRO not in names, f"ProcessMesh: the name {MICRO!r} is kept for micro-batches")
        self.mesh, self.dim_names, self.shape, self.ndim = ranks, list(names), list(ranks.shape), ranks.ndim
        self.process_ids: list[int] = ranks.reshape(-1).tolist()
        self._grid = Grid(Mesh.of(dict(zip(names, ranks.shape))), tuple(self.process_ids))

    def _dim(self, dim: str | int) -> int:
        if isinstance(dim, int) and -self.ndim <= dim < self.ndim:
            return dim % self.ndim
        require(dim in self.dim_names, f"{self} has no dimension {dim!r}{suggest(str(dim), self.dim_names)}")
        return self.dim_names.index(str(dim))

    def get_dim_size(self, dim: str | int | None) -> int:
        return 1 if dim is None else self.shape[self._dim(dim)]

    def get_rank_by_dim_and_process_id(self, dim: str | int | None, process_id: int) -> int:
        """A rank's position along a dimension, or -1 if it is not in the mesh."""
        if process_id not in self.process_ids:
            return -1
        return 0 if dim is None else int(np.argwhere(self.mesh == process_id)[0, self._dim(dim)])

    def get_mesh_with_dim(self, dim_name: str, index: int | None = None) -> ProcessMesh:
        """The mesh with that dimension first; with `index`, the ranks at that position along it."""
        dim = self._dim(dim_name)
        names = [self.dim_names[dim], *self.dim_names[:dim], *self.dim_names[dim + 1 :]]
        moved = ProcessMesh(np.moveaxis(self.mesh, dim, 0), names)
        return moved if index is None else moved[index]

    def get_submesh_with_dim(self, dim_name: str) -> ProcessMesh | None:
        """The ranks that differ from this one only along a dimension. None if this one is not in the mesh."""
        return ProcessMesh(self._members([dim_name]), [dim_name]) if get_rank() in self.process_ids else None

    def _members(self, names: Sequence[str]) -> list[int]:
        mesh, processes = self._grid
        over = mesh.along(self.dim_names[self._dim(name)] for name in names)
        place = processes.index(get_rank()) if get_rank() in processes else 0
        return [processes[member] for member in mesh.group(place, over)]

    def get_group(self, dim_name: str | None = None) -> Group:
        """This rank's group along a dimension, by default along all. In a program it stands for every such group."""
        names = self.dim_names if dim_name is None else [self.dim_names[self._dim(dim_name)]]
        return mesh_group(self._members(names), self._grid, self._grid.mesh.along(names))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.get_submesh_with_dim(index)
        entries = index if isinstance(index, tuple) else (index,)
        names = [name for dim, name in enumerate(self.dim_names) if dim >= len(entries) or type(entries[dim]) is slice]
        return ProcessMesh(np.atleast_1d(self.mesh[index]), names or None)

    def __enter__(self) -> ProcessMesh:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and (self.shape, self.process_ids) == (other.shape, other.process_ids)

    def __hash__(self) -> int:
        return hash(self._grid.processes)

    def __repr__(self) -> str:
        return f"ProcessMesh({str(self.mesh.tolist()):.80}, {self.dim_names})"


def entered_mesh() -> ProcessMesh | None:
    return (_entered.get() or [None])[-1]


class ReduceType(IntEnum):
    """How the ranks' terms of a `Partial` tensor make the whole."""

    kRedSum = 0
    kRedMax = 1
    kRedMin = 2
    kRedProd = 3
    kRedAny = 5
    kRedAll = 6


class Placement:
    """How a tensor lies along one dimension of a mesh."""

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicated(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self) -> bool:
        return isinstance(self, Partial)


@dataclass(frozen=True)
class Shard(Placement):
    """Each rank holds a part of the tensor's dimension `dim`."""

    dim: int

    def get_dim(self) -> int:
        return self.dim


@dataclass(frozen=True)
class Replicate(Placement):
    """Each rank holds the same."""


@dataclass(frozen=True)
class Partial(Placement):
    """Each rank holds a term, and the tensor is their sum or other reduction."""

    kind: ReduceType = ReduceType.kRedSum

    def reduce_type(self) -> ReduceType:
        return self.kind


def read_placements(mesh: ProcessMesh, placements: Any, ndim: int) -> tuple[list[list[int]], list[tuple[int, str]]]:
    """The mesh's dimensions that split each of the tensor's, and those along which it is partial, with the kind."""
    require(isinstance(mesh, ProcessMesh), f"expected a ProcessMesh, got {type(mesh).__name__}")
    is_list = isinstance(placements, list | tuple) and all(isinstance(entry, Placement) for entry in placements)
    require(is_list, f"expected a list of Shard, Replicate and Partial, got {placements!r}")
    require(len(placements) <= mesh.ndim, f"there are {len(placements)} placements for the dimensions of {mesh}")
    splits, partial = [list[int]() for _ in range(ndim)], list[tuple[int, str]]()
    for dim, entry in enumerate(placements):
        if isinstance(entry, Shard):
            fits = isinstance(entry.dim, int | np.integer) and -ndim <= entry.dim < ndim
            require(fits, f"{entry} does not fit a tensor of {ndim} dimensions")
            splits[entry.dim].append(dim)
        elif isinstance(entry, Partial):
            require(isinstance(entry.kind, ReduceType), f"Partial takes a ReduceType, not {entry.kind!r}")
            partial.append((dim, entry.kind.name.removeprefix("kRed").lower()))
    require(len({kind for _, kind in partial}) < 2, f"{placements} mixes kinds of Partial, whose order would matter")
    return splits, partial
