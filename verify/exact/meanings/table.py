"""The ops that are more than a name to the verifier. Each has a term, or is restated in other ops."""

from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])

MOVES: dict[str, Callable[..., Any]] = {}
"""These hold for every dtype. A function gets what its parameters name, and gives None for a case that it leaves."""
ARITHMETIC: dict[str, Callable[..., Any]] = {}
"""These hold for real floats, and those in `ON_INTEGERS` for int32 and int64 too."""
ON_INTEGERS = {"add", "add_n", "subtract", "multiply", "scale", "sum", "cumsum"}
RESTATED: dict[str, Callable[..., Any]] = {}
"""Bodies. Where one calls the op that it restates, that call is an atom."""


def defining(table: dict[str, Callable[..., Any]], names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register
