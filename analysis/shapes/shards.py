"""Arithmetic on the shapes of shards."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ...dialects.dist.placement import Mesh

Shape = tuple[int, ...]


def replaced(sizes: Sequence[Any], dim: int, size: Any) -> Shape:
    return tuple(size if index == dim % len(sizes) else old for index, old in enumerate(sizes))


@lru_cache(maxsize=1 << 8)
def shard_spans(size: int, over: Mesh) -> tuple[tuple[int, int], ...]:
    """The start and stop of what each rank of a group holds of a static dimension."""
    return tuple(over.span(size, over.coordinates(position)) for position in range(over.size))


def permute_source(over: Mesh, to: Sequence[str], position: int) -> int:
    """The position whose shard `dist.permute` brings to `position`."""
    here = over.coordinates(position)
    return over.rank({old: here[new] for old, new in zip(over.names, to)})
