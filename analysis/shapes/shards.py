"""Arithmetic on the shapes of shards."""

from collections.abc import Sequence
from typing import Any

from ...dialects.dist.placement import Mesh
from ...dialects.types import DYNAMIC

Shape = tuple[int, ...]


def replaced(sizes: Sequence[Any], dim: int, size: Any) -> Shape:
    return tuple(size if index == dim % len(sizes) else old for index, old in enumerate(sizes))


def shard_size(size: int, over: Mesh, position: int) -> int:
    """How much of a dimension the rank at `position` of a group holds."""
    if size == DYNAMIC:
        return DYNAMIC
    start, stop = over.span(size, over.coordinates(position))
    return stop - start


def permute_source(over: Mesh, to: Sequence[str], position: int) -> int:
    """The position whose shard `dist.permute` brings to `position`."""
    here = over.coordinates(position)
    return over.rank({old: here[new] for old, new in zip(over.names, to)})
