"""Arithmetic on the shapes of shards."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ...dialects.dist.placement import Mesh

Shape = tuple[int, ...]


def replaced(sizes: Sequence[Any], dim: int, size: Any) -> Shape:
    return tuple(size if index == dim % len(sizes) else old for index, old in enumerate(sizes))


@lru_cache(maxsize=1 << 8)
def shard_sizes(size: int, over: Mesh) -> tuple[int, ...]:
    """How much of a static dimension each rank of a group holds."""
    spans = (over.span(size, over.coordinates(position)) for position in range(over.size))
    return tuple(stop - start for start, stop in spans)


def permute_source(over: Mesh, to: Sequence[str], position: int) -> int:
    """The position whose shard `dist.permute` brings to `position`."""
    here = over.coordinates(position)
    return over.rank({old: here[new] for old, new in zip(over.names, to)})
