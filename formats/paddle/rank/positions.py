"""A rank's place in the mesh. Where it is a value at run time and no constant, ranks can share one program."""

from collections.abc import Mapping
from typing import Any

from ....dialects.define.definition import pd
from ....dialects.dist.placement import Mesh
from ....dialects.ir.builder import Symbol
from ....dialects.types import DYNAMIC

Size = Any
"""A number, or a scalar that is computed at run time."""


def integer(size: Size) -> Symbol:
    return size if isinstance(size, Symbol) else pd.full(shape=(), value=size, dtype="int64")


def _plus(one: Size, other: Size) -> Size:
    return other if not isinstance(one, Symbol) and one == 0 else one + other


def position_in(over: Mesh, here: Mapping[str, Size]) -> Size:
    """As `Mesh.rank`."""
    position = 0
    for name, ways in zip(over.names, over.sizes):
        position = _plus(position * ways, here[name])
    return position


def span(size: Size, over: Mesh, here: Mapping[str, Size]) -> tuple[Size, Size]:
    """The start and the length of `Mesh.span`. A length that all ranks share stays a number."""
    assert isinstance(size, Symbol) or size != DYNAMIC
    start = 0
    for name, ways in zip(over.names, over.sizes):
        if not isinstance(size, Symbol) and size % ways == 0:
            size //= ways
            low = here[name] * size
        else:
            low, high = (_divided_up(size * index, ways) for index in (here[name], here[name] + 1))
            size = high - low
        start = _plus(start, low)
    return start, size


def _divided_up(size: Size, ways: int) -> Size:
    return pd.floor_divide(size + (ways - 1), integer(ways)) if isinstance(size, Symbol) else -(-size // ways)
