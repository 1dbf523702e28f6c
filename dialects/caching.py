"""Caches that stay bounded, however many programs a process sees."""

import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

_T = TypeVar("_T")

CACHE_SIZE = 1 << 12
"""Entries in one cache. A model's layers repeat, so even a large one has fewer distinct types and calls."""

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:
        """Python 3.11's holds a lock for all instances. Threads would take two of them in either order, and hang."""

        def __init__(self, function: Any) -> None:
            self.function = function
            self.__doc__ = function.__doc__

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.function.__name__, self.function(instance))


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


class ByText(str):
    """A value as a cache key. Its text tells -0.0 from 0.0 and finds a NaN again, which `==` does not."""

    __slots__ = ("value",)
    value: Any


def by_text(value: Any, text: str) -> ByText:
    key = ByText(text)
    key.value = value
    return key
