"""What differs between ranks, such as the size of an uneven shard, without a step for each rank.

Ranks fall into a few classes that agree. Work is done once for each class, and the layout of the classes over the mesh
is shared by every value that is split alike.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...dialects.dist.placement import Mesh

Grid = np.ndarray
"""An integer for each rank. It has a dimension for each mesh axis, of size 1 where the axis makes no difference."""


@dataclass(frozen=True, eq=False)
class Layout:
    classes: Grid
    """Each rank's class."""


class Spread(NamedTuple):
    values: tuple[Any, ...]
    """One for each class."""
    layout: Layout


class RankClasses:
    """Makes and reads the spreads of one mesh. In coordinates, an axis that is left out is at position 0."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._layouts: dict[tuple[tuple[int, ...], bytes], Layout] = {}
        self._one_class = self._layout(np.zeros((1,) * len(mesh.names), np.intp))
        self._joined = cache(self._join)

    def _layout(self, classes: Grid) -> Layout:
        return self._layouts.setdefault((classes.shape, classes.tobytes()), Layout(classes))

    def _index(self, layout: Layout, coordinates: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(coordinates.get(axis, 0) % size for axis, size in zip(self.mesh.names, layout.classes.shape))

    def _class_of(self, layout: Layout, coordinates: Mapping[str, int]) -> int:
        return layout.classes.item(self._index(layout, coordinates))

    def same(self, value: Any) -> Spread:
        return Spread((value,), self._one_class)

    def at(self, spread: Spread, coordinates: Mapping[str, int]) -> Any:
        if spread.layout is self._one_class:
            return spread.values[0]
        return spread.values[self._class_of(spread.layout, coordinates)]

    def along(self, spread: Spread, axis: str, coordinates: Mapping[str, int]) -> list[tuple[Any, int]]:
        """The values of the ranks that differ from one only along an axis, each with how many ranks have it."""
        index: list[int | slice] = list(self._index(spread.layout, coordinates))
        index[self.mesh.names.index(axis)] = slice(None)
        line = spread.layout.classes[tuple(index)]
        counts = np.bincount(line) * (self.mesh.ways([axis]) // len(line))
        return list(zip(spread.values, counts.tolist()))

    def likeness(self, coordinates: Mapping[str, int]) -> tuple[int, ...]:
        """Equal for ranks that agree on everything so far."""
        return tuple(self._class_of(layout, coordinates) for layout in self._layouts.values())

    def varying_axes(self, spread: Spread) -> list[str]:
        """The axes along which ranks may differ in it."""
        if spread.layout is self._one_class:
            return []
        return [axis for axis, size in zip(self.mesh.names, spread.layout.classes.shape) if size > 1]

    def _join(self, layouts: frozenset[Layout]) -> tuple[Layout, dict[Layout, list[int]]]:
        """The classes that agree in all the layouts, and which class of each layout they lie in."""
        grids = np.broadcast_arrays(*(layout.classes for layout in layouts))
        row_of_rank = np.stack([grid.ravel() for grid in grids], axis=1)
        rows, classes = np.unique(row_of_rank, axis=0, return_inverse=True)
        return self._layout(classes.reshape(grids[0].shape)), dict(zip(layouts, rows.T.tolist()))

    def each(self, function: Callable[..., Any], *spreads: Spread) -> Spread:
        """Apply a function to every rank's values."""
        layouts = frozenset(spread.layout for spread in spreads)
        if layouts <= {self._one_class}:
            return self.same(function(*(spread.values[0] for spread in spreads)))
        layout, classes_in = self._joined(layouts)
        columns = [[spread.values[index] for index in classes_in[spread.layout]] for spread in spreads]
        values = tuple(map(function, *columns))
        if values.count(values[0]) == len(values):
            return self.same(values[0])
        return Spread(values, layout)

    def grid(self, numbers: Spread) -> Grid:
        return np.array(numbers.values, np.int64)[numbers.layout.classes, ...]

    def spread(self, grid: Grid) -> Spread:
        values, classes = np.unique(grid, return_inverse=True)
        if len(values) == 1:
            return self.same(values.item())
        return Spread(tuple(values.tolist()), self._layout(classes.reshape(grid.shape)))
