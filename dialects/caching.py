"""Caches that stay bounded, however many programs a process sees."""

import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakValueDictionary

_T = TypeVar("_T")

CACHE_SIZE = 1 << 12
"""Entries in one cache. A model's layers repeat, so even a large one has fewer distinct types and calls."""


def interned(make: Callable[..., _T]) -> Callable[..., _T]:
    """Equal arguments give the same object for as long as anything holds it, so `is` may compare such objects.

    The most recent ones are held here too, so that they are not made again and again.
    """
    alive = WeakValueDictionary[Hashable, _T]()
    lock = threading.Lock()

    @lru_cache(maxsize=CACHE_SIZE)
    def find(*arguments: Hashable) -> _T:
        found = alive.get(arguments)
        if found is not None:
            return found
        made = make(*arguments)
        with lock:
            return alive.setdefault(arguments, made)

    return find


class ByText:
    """A value as a cache key. Its text tells -0.0 from 0.0 and finds a NaN again, which `==` does not."""

    __slots__ = ("text", "value")

    def __init__(self, value: Any, text: str) -> None:
        self.value = value
        self.text = text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByText) and self.text == other.text
