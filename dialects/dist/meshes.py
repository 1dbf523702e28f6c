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
from collections.abc import Iterable, Sequence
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


Run = tuple[int, int]
"""The stride and the count of evenly spaced ranks."""


def _runs(offsets: Sequence[int]) -> list[Run] | None:
    """Nested runs, the slowest first, that start at 0 and give these offsets."""
    found: list[Run] = []
    while len(offsets) > 1:
        count = next((i for i, offset in enumerate(offsets) if offset != i * offsets[1]), len(offsets))
        if offsets[1] < 1 or len(offsets) % count:
            return None
        found.insert(0, (offsets[1], count))
        offsets = offsets[::count]
    return found


def _layout(sizes: Sequence[int], ranks: Sequence[int]) -> list[list[Run]] | None:
    """The runs of each dimension, if they explain every rank."""
    layout: list[list[Run]] = []
    for dim, size in enumerate(sizes):
        if (runs := _runs([rank - ranks[0] for rank in ranks[:: math.prod(sizes[dim + 1 :])][:size]])) is None:
            return None
        layout.append(runs)
    flat = [run for runs in layout for run in runs]
    steps = itertools.product(*(range(0, stride * count, stride) for stride, count in flat))
    is_aligned = all(ranks[0] // stride % count == 0 for stride, count in flat)
    return layout if is_aligned and [ranks[0] + sum(step) for step in steps] == list(ranks) else None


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
    cuts, layouts = {1, len(order)}, dict[Grid, list[list[Run]]]()
    for grid in grids:
        layout = _layout(grid.mesh.sizes, [rank_of[process] for process in grid.processes])
        more = cuts.union(*({stride, stride * count} for runs in layout or () for stride, count in runs))
        if (
            layout is not None
            and max(more) == len(order)
            and all(b % a == 0 for a, b in itertools.pairwise(sorted(more)))
        ):
            cuts, layouts[grid] = more, layout
    axes = [(low, high // low) for low, high in itertools.pairwise(sorted(cuts))][::-1]
    names: dict[Run, str] = {}
    for grid, layout in layouts.items():
        for name, runs in zip(grid.mesh.names, layout):
            if len(runs) == 1 and runs[0] in axes and name not in names.values():
                names.setdefault(runs[0], name)
    spare = (name for i in itertools.count() if (name := f"d{i}") not in names.values())
    names = {axis: names.get(axis) or next(spare) for axis in axes}
    mesh, views = Mesh.of({names[axis]: axis[1] for axis in axes}), dict[Grid, View]()
    for grid, layout in layouts.items():
        own = tuple(
            tuple(names[axis] for stride, count in runs for axis in axes if stride <= axis[0] < stride * count)
            for runs in layout
        )
        first = SubMesh(mesh.coordinates(rank_of[grid.processes[0]]).items())
        views[grid] = View(own, first.without(axis for entry in own for axis in entry))
    return mesh, views
