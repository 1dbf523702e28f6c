"""Shapes in patterns: `"... k"`, `"b s h*d"`, `"b|1 h|1 s s"`.

A name is one size throughout a pattern, and `...` is one run of sizes. `_` is any size.
"""

import math
import random
import re
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from ..dialects.types import DYNAMIC

_TERM = re.compile(r"\.\.\.|\w+(\*\w+)*(\|1)?")
REST = "..."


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
        return [name for term in self.terms for name in re.split(r"[*|]", term) if name != "_" and not name.isdigit()]

    def aligned(self, shape: tuple[int, ...]) -> list[tuple[str, Any]] | None:
        if REST not in self.terms:
            return list(zip(self.terms, shape)) if len(shape) == len(self.terms) else None
        before = self.terms.index(REST)
        end = len(shape) - (len(self.terms) - before - 1)
        return list(zip(self.terms, (*shape[:before], shape[before:end], *shape[end:]))) if end >= before else None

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
        return pairs is not None and all([sizes.setdefault(term, size) == size for term, size in pairs])

    @cached_property
    def has_arithmetic(self) -> bool:
        return any("*" in term or "|" in term for term in self.terms)

    def holds(self, shape: tuple[int, ...], sizes: MutableMapping[Any, Any]) -> bool:
        for term, size in self.aligned(shape) or ():
            if ("*" in term or "|" in term) and not (term.endswith("|1") and size == 1):
                factors = [
                    int(name) if name.isdigit() else sizes.get(name) for name in term.removesuffix("|1").split("*")
                ]
                known = [factor for factor in factors if factor is not None]
                if DYNAMIC in (*known, size) and len(factors) > 1:
                    return False
                if math.prod(known) != size if len(known) == len(factors) else size % (math.prod(known) or 1):
                    return False
        return True

    def sample(self, sizes: MutableMapping[str, Any], draw: random.Random) -> tuple[int, ...]:
        def size(name: str) -> int:
            if name.isdigit():
                return int(name)
            return draw.randint(2, 4) if name == "_" else sizes.setdefault(name, draw.randint(2, 4))

        shape: list[int] = []
        for term in self.terms:
            if term == REST:
                shape += sizes.setdefault(REST, tuple(draw.randint(2, 3) for _ in range(draw.randint(1, 2))))
            elif term.endswith("|1") and draw.random() < 0.5:
                shape.append(1)
            else:
                shape.append(math.prod(map(size, term.removesuffix("|1").split("*"))))
        return tuple(shape)
