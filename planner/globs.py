"""A few globs that match exactly the wanted names. Names only shorten a plan; they decide nothing."""

import glob
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from ..spmd.annotation.plan import matching

_TOKEN = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)
_ONE_CHARACTER = re.compile(r"\d|(?<![a-zA-Z])[a-zA-Z](?![a-zA-Z])")
_MOST_NUMBERS = 3


def _generalisations(name: str) -> Iterator[str]:
    """With `*` for some of its numbers, and then also for its end."""
    tokens = [glob.escape(token) for token in _TOKEN.findall(name)]
    numbers = [index for index, token in enumerate(tokens) if token.isdigit()][:_MOST_NUMBERS]
    for count in range(len(numbers) + 1):
        for starred in itertools.combinations(numbers, count):
            yield "".join("*" if index in starred else token for index, token in enumerate(tokens))
    for end in range(len(tokens) - 1, 0, -1):
        if tokens[end - 1] in "._/":
            yield "".join(tokens[:end]) + "*"


def _bracket(characters: Sequence[str]) -> str:
    first, last = characters[0], characters[-1]
    is_range = len(characters) > 2 and first.isdigit() and ord(last) - ord(first) == len(characters) - 1
    return f"[{first}-{last}]" if is_range else f"[{''.join(characters)}]"


def _merged(globs: list[str]) -> list[str]:
    """Globs that differ in one digit or lone letter become one, as `layers.[0-5].*` or `*.[kqv].weight`."""
    characters = defaultdict[tuple[str, str], list[str]](list)
    for pattern in (pattern for pattern in globs if "[" not in pattern):
        for found in _ONE_CHARACTER.finditer(pattern):
            characters[pattern[: found.start()], pattern[found.end() :]].append(found[0])
    replacement: dict[str, str] = {}
    # Of equal merges the later digit wins, so that numbers stay in their order.
    for (head, tail), own in sorted(characters.items(), key=lambda item: (-len(item[1]), len(item[0][1]))):
        free = sorted(character for character in own if head + character + tail not in replacement)
        if len(free) > 1:
            replacement |= {head + character + tail: head + _bracket(free) + tail for character in free}
    return list(dict.fromkeys(replacement.get(pattern, pattern) for pattern in globs))


class Globs:
    """Over the names that a section of a plan can match."""

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        self.matches = cache(lambda pattern: frozenset(matching(pattern, names)))

    def cover(self, wanted: Sequence[str]) -> list[str]:
        allowed = set(wanted)
        covered: set[str] = set()
        found: list[str] = []
        for name in wanted:
            if name not in covered:
                found.append(self._widest(name, allowed))
                covered |= self.matches(found[-1])
        return _merged(found)

    def _widest(self, name: str, allowed: set[str]) -> str:
        exact = (pattern for pattern in _generalisations(name) if self.matches(pattern) <= allowed)
        return max(exact, key=lambda pattern: len(self.matches(pattern)))
