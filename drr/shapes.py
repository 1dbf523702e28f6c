"""Shapes in patterns: `"... k"`, `"b s h*d"`, `"b|1 h|1 s s"`.

A name is one size throughout a pattern, and `...` is one run of sizes. `_` is any size.
"""

import math
import re
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from ..dialects.types import DYNAMIC

_TERM = re.compile(r"\.\.\.|\w+(\*\w+)*(\|1)?")
REST = "..."


def _has_arithmetic(term: str) -> bool:
    return "*" in term or "|" in term


def _factors(term: str) -> list[str]:
    return term.removesuffix("|1").split("*")


def _is_product(size: int, factors: list[int | None]) -> bool:
    """None is a factor that nothing has bound, which may be anything."""
    known = [factor for factor in factors if factor is not None]
    if len(factors) > 1 and DYNAMIC in (*known, size):
        return False
    if len(known) == len(factors):
        return size == math.prod(known)
    return size % (math.prod(known) or 1) == 0


@dataclass(frozen=True)
class ShapeSpec:
    terms: tuple[str, ...]

    @staticmethod
    def parse(text: str) -> "ShapeSpec":
        terms = tuple(text.split())
        if not all(map(_TERM.fullmatch, terms)) or terms.count(REST) > 1:
            raise ValueError(f"{text!r} is not a shape: write names, numbers, products, `n|1` and at most one `...`")
        return ShapeSpec(terms)

    def __str__(self) -> str:
        return f"[{' '.join(self.terms)}]"

    @property
    def names(self) -> list[str]:
        words = [word for term in self.terms for word in re.split(r"[*|]", term)]
        return [word for word in words if word != "_" and not word.isdigit()]

    def aligned(self, shape: tuple[int, ...]) -> list[tuple[str, Any]] | None:
        """Each term with its size, or for `...` its sizes. None if the ranks cannot agree."""
        if REST not in self.terms:
            return list(zip(self.terms, shape)) if len(shape) == len(self.terms) else None
        start = self.terms.index(REST)
        terms_after = len(self.terms) - start - 1
        end = len(shape) - terms_after
        if end < start:
            return None
        return list(zip(self.terms, (*shape[:start], shape[start:end], *shape[end:])))

    @cached_property
    def _named(self) -> Callable[[tuple[int, ...]], list[tuple[str, Any]] | None]:
        """From a shape to its sizes under plain names; None if it cannot fit."""

        @lru_cache(maxsize=1024)
        def named(shape: tuple[int, ...]) -> list[tuple[str, Any]] | None:
            pairs = self.aligned(shape)
            if pairs is None or any(term.isdigit() and size != int(term) for term, size in pairs):
                return None
            return [(term, size) for term, size in pairs if term in self.names]

        return named

    def bind(self, shape: tuple[int, ...], sizes: MutableMapping[Any, Any]) -> bool:
        """Bind and compare the plain names. Products wait for `holds`, when all their names are known."""
        pairs = self._named(shape)
        if pairs is None:
            return False
        # Every name is bound, even after one that differs, so that the explanation can show them all.
        agree = [sizes.setdefault(name, size) == size for name, size in pairs]
        return all(agree)

    @cached_property
    def has_arithmetic(self) -> bool:
        return any(map(_has_arithmetic, self.terms))

    def holds(self, shape: tuple[int, ...], sizes: MutableMapping[Any, Any]) -> bool:
        """Check the terms that `bind` left: products, and sizes that may be 1."""
        for term, size in self.aligned(shape) or ():
            if not _has_arithmetic(term) or (term.endswith("|1") and size == 1):
                continue
            factors = [int(name) if name.isdigit() else sizes.get(name) for name in _factors(term)]
            if not _is_product(size, factors):
                return False
        return True

    def sample(
        self,
        sizes: MutableMapping[Any, Any],
        draw_size: Callable[[Hashable], int],
        draw_rank: Callable[[], int],
        is_one: Callable[[int], bool],
    ) -> tuple[int, ...]:
        """A shape that fits. `sizes` holds the names that have been drawn, and gains the others."""

        def size(name: str, place: int) -> int:
            if name.isdigit():
                return int(name)
            if name == "_":
                return draw_size(place)
            if name not in sizes:
                sizes[name] = draw_size(name)
            return sizes[name]

        shape: list[int] = []
        for place, term in enumerate(self.terms):
            if term == REST:
                if REST not in sizes:
                    sizes[REST] = tuple(draw_size((REST, axis)) for axis in range(draw_rank()))
                shape += sizes[REST]
            elif term.endswith("|1") and is_one(place):
                shape.append(1)
            else:
                shape.append(math.prod(size(name, place) for name in _factors(term)))
        return tuple(shape)
