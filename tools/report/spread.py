"""What differs between ranks, such as the size of an uneven piece, without a step for each rank.

Ranks fall into a few classes that agree. Work is done once for each class, and the layout of the classes over the mesh
is shared by every value that is cut alike.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...dialects.dist.placement import Mesh
from ...dialects.types import DYNAMIC


@dataclass(frozen=True, eq=False)
class Layout:
    classes: np.ndarray
    """Each rank's class. It has a dimension for each mesh axis, of size 1 where the axis makes no difference."""


class Spread(NamedTuple):
    values: tuple[Any, ...]
    """One for each class."""
    layout: Layout


class Ranks:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._layouts: dict[tuple[tuple[int, ...], bytes], Layout] = {}
        self._alike = self._layout(np.zeros((1,) * len(mesh.names), np.intp))
        self._joined = cache(self._join)

    def _layout(self, classes: np.ndarray) -> Layout:
        return self._layouts.setdefault((classes.shape, classes.tobytes()), Layout(classes))

    def same(self, value: Any) -> Spread:
        return Spread((value,), self._alike)

    def _class_of(self, layout: Layout, coordinates: Mapping[str, int]) -> int:
        sizes = zip(self.mesh.names, layout.classes.shape)
        return layout.classes.item(tuple(coordinates.get(axis, 0) % size for axis, size in sizes))

    def at(self, spread: Spread, coordinates: Mapping[str, int]) -> Any:
        """An axis that is left out is at position 0."""
        return spread.values[0 if spread.layout is self._alike else self._class_of(spread.layout, coordinates)]

    def along(self, spread: Spread, axis: str, coordinates: Mapping[str, int]) -> list[tuple[Any, int]]:
        """The values of the ranks that differ from one only along an axis, each with how many ranks have it."""
        sizes = zip(self.mesh.names, spread.layout.classes.shape)
        line = spread.layout.classes[tuple(slice(None) if a == axis else coordinates.get(a, 0) % n for a, n in sizes)]
        return list(zip(spread.values, (np.bincount(line) * (self.mesh.ways([axis]) // len(line))).tolist()))

    def likeness(self, coordinates: Mapping[str, int]) -> tuple[int, ...]:
        """Equal for ranks that agree on everything so far."""
        return tuple(self._class_of(layout, coordinates) for layout in self._layouts.values())

    def _join(self, layouts: frozenset[Layout]) -> tuple[Layout, dict[Layout, list[int]]]:
        """The classes that agree in all the layouts, and which class of each layout they lie in."""
        grids = np.broadcast_arrays(*(layout.classes for layout in layouts))
        rows, classes = np.unique(np.stack([grid.ravel() for grid in grids], 1), axis=0, return_inverse=True)
        return self._layout(classes.reshape(grids[0].shape)), dict(zip(layouts, rows.T.tolist()))

    def each(self, function: Callable[..., Any], *spreads: Spread) -> Spread:
        layouts = frozenset(spread.layout for spread in spreads)
        if layouts <= {self._alike}:
            return self.same(function(*(spread.values[0] for spread in spreads)))
        layout, picks = self._joined(layouts)
        values = tuple(map(function, *([spread.values[i] for i in picks[spread.layout]] for spread in spreads)))
        return self.same(values[0]) if values.count(values[0]) == len(values) else Spread(values, layout)

    def grid(self, numbers: Spread) -> np.ndarray:
        return np.array(numbers.values, np.int64)[numbers.layout.classes, ...]

    def spread(self, grid: np.ndarray) -> Spread:
        values, classes = np.unique(grid, return_inverse=True)
        if len(values) == 1:
            return self.same(values.item())
        return Spread(tuple(values.tolist()), self._layout(classes.reshape(grid.shape)))

    def cut(self, sizes: np.ndarray, over: Mesh) -> np.ndarray:
        """`Mesh.span`, for all ranks at once."""
        for axis, ways in zip(over.names, over.sizes):
            if ((sizes % ways == 0) | (sizes == DYNAMIC)).all():
                pieces = sizes // ways
            else:
                position = np.arange(ways).reshape([ways if name == axis else 1 for name in self.mesh.names])
                pieces = -(-sizes * (position + 1) // ways) + (-sizes * position // ways)
            sizes = np.where(sizes == DYNAMIC, DYNAMIC, pieces)
        return sizes

    def total(self, sizes: np.ndarray, over: Mesh) -> np.ndarray:
        for index, ways in zip(map(self.mesh.names.index, over.names), over.sizes):
            summed = sizes.sum(index, keepdims=True) * (ways // sizes.shape[index])
            sizes = np.where((sizes == DYNAMIC).any(index, keepdims=True), DYNAMIC, summed)
        return sizes

    def from_rank(self, sizes: np.ndarray, over: Mesh, root: int) -> np.ndarray:
        for axis, position in over.coordinates(root).items():
            sizes = sizes.take([position], self.mesh.names.index(axis), mode="wrap")
        return sizes

    def renamed(self, sizes: np.ndarray, old_names: Mapping[str, str]) -> np.ndarray:
        return sizes.transpose([self.mesh.names.index(old_names.get(axis, axis)) for axis in self.mesh.names])
