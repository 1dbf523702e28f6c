"""Paddle's process meshes as views of a function's one mesh.

`unify` takes all the process meshes of a program, and gives the mesh of all their processes and a `View` of each.
A view says which axes of the mesh make up each of its dimensions, and where it lies along the other axes. So `[0, 1]`
and `[2, 3]` are the two halves of a 2 x 2 mesh, and `[0, 1, 2, 3]` is one dimension over both its axes.

To annotate a value on a process mesh, give `dist.shard_tensor` or `dist.reshard` the view's `placement`; if there are
several process meshes, also set the op's attribute `ON` to `SubMeshAttr(view.on)`. A further process mesh may change
the mesh and every view.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..errors import require
from .placement import Axes, Mesh, Placement
from .submeshes import SubMesh


class Grid(NamedTuple):
    """A process mesh: its dimensions, and its processes in row-major order."""

    mesh: Mesh
    processes: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.mesh} of processes {str(list(self.processes)):.80}"


class View(NamedTuple):
    axes: tuple[Axes, ...]
    on: SubMesh

    def placement(self, mapping: Iterable[Iterable[int]]) -> Placement:
        """From the process mesh's dimensions that split each dimension of a tensor."""
        return Placement(tuple(tuple(axis for dim in dims for axis in self.axes[dim]) for dims in mapping))


class Run(NamedTuple):
    """Evenly spaced ranks."""

    stride: int
    length: int

    @property
    def extent(self) -> int:
        return self.stride * self.length


Layout = list[list[Run]]
"""The runs of each dimension of a process mesh."""


def _runs(offsets: Sequence[int]) -> list[Run] | None:
    """Nested runs, the slowest first, that start at 0 and give these offsets."""
    found: list[Run] = []
    while len(offsets) > 1:
        stride = offsets[1]
        length = next((i for i, offset in enumerate(offsets) if offset != i * stride), len(offsets))
        if stride < 1 or len(offsets) % length:
            return None
        found.insert(0, Run(stride, length))
        offsets = offsets[::length]
    return found


def _layout(sizes: Sequence[int], ranks: Sequence[int]) -> Layout | None:
    """None unless runs explain every rank."""
    first = ranks[0]
    layout: Layout = []
    for dim, size in enumerate(sizes):
        along_dim = ranks[:: math.prod(sizes[dim + 1 :])][:size]
        runs = _runs([rank - first for rank in along_dim])
        if runs is None:
            return None
        layout.append(runs)
    flat = [run for runs in layout for run in runs]
    if any(first // run.stride % run.length for run in flat):
        return None
    steps = itertools.product(*(range(0, run.extent, run.stride) for run in flat))
    explained = [first + sum(step) for step in steps]
    return layout if explained == list(ranks) else None


def _common_axes(grids: Sequence[Grid], rank_of: Mapping[int, int]) -> tuple[list[Run], dict[Grid, Layout]]:
    """The axes, slowest first, of which the process meshes are made, and the layouts of those that fit them."""
    strides = {1, len(rank_of)}
    layouts: dict[Grid, Layout] = {}
    for grid in grids:
        layout = _layout(grid.mesh.sizes, [rank_of[process] for process in grid.processes])
        if layout is None:
            continue
        finer = strides | {edge for runs in layout for run in runs for edge in (run.stride, run.extent)}
        is_nested = all(high % low == 0 for low, high in itertools.pairwise(sorted(finer)))
        if is_nested and max(finer) == len(rank_of):
            strides = finer
            layouts[grid] = layout
    axes = [Run(low, high // low) for low, high in itertools.pairwise(sorted(strides))]
    return axes[::-1], layouts


def _name_axes(axes: Sequence[Run], layouts: Mapping[Grid, Layout]) -> dict[Run, str]:
    """An axis that is a whole dimension of a process mesh takes that dimension's name."""
    names: dict[Run, str] = {}
    for grid, layout in layouts.items():
        for name, runs in zip(grid.mesh.names, layout):
            if len(runs) == 1 and runs[0] in axes and name not in names.values():
                names.setdefault(runs[0], name)
    numbered = (f"d{number}" for number in itertools.count())
    spare = (name for name in numbered if name not in names.values())
    return {axis: names.get(axis) or next(spare) for axis in axes}


def unify(grids: Sequence[Grid]) -> tuple[Mesh, dict[Grid, View]]:
    """A process mesh has no view if it cuts across the axes of an earlier one, as 3 x 2 does across 2 x 3."""
    grids = list(dict.fromkeys(grids))
    for grid in grids:
        is_whole = len(set(grid.processes)) == len(grid.processes) == grid.mesh.size
        require(is_whole, f"the mesh {grid} does not list one process for each position")
    if len(grids) == 1:
        return grids[0].mesh, {grids[0]: View(tuple((name,) for name in grids[0].mesh.names), SubMesh())}
    everyone = sorted({process for grid in grids for process in grid.processes})
    order = next((grid.processes for grid in grids if len(grid.processes) == len(everyone)), everyone)
    rank_of = {process: rank for rank, process in enumerate(order)}
    axes, layouts = _common_axes(grids, rank_of)
    names = _name_axes(axes, layouts)
    mesh = Mesh.of({names[axis]: axis.length for axis in axes})

    def axes_within(runs: Sequence[Run]) -> Axes:
        return tuple(names[axis] for run in runs for axis in axes if run.stride <= axis.stride < run.extent)

    views: dict[Grid, View] = {}
    for grid, layout in layouts.items():
        dims = tuple(map(axes_within, layout))
        first_process = SubMesh(mesh.coordinates(rank_of[grid.processes[0]]).items())
        views[grid] = View(dims, first_process.without(axis for dim in dims for axis in dim))
    return mesh, views
