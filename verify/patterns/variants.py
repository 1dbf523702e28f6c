"""Instances near those that were rewritten, so that each option of each choice is tried where it changes a result."""

import random
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from ...drr.draws import Choices
from ...drr.instances import ONE_SIZE, OPEN_SIZES

_TRIES = 8
"""Of one option, in one round."""
_COST_OF_SUCCESS = 2
"""In turns. A choice that has yet to show an effect gets more of them."""
_CHANGES = 0.5
"""How many other choices a variant draws again, on average."""


class Variants:
    """An endless series of a choice's key, and choices that differ from a base in that one and in few others.

    A round gives each option until it is settled, or has had its tries. Each variant that is rewritten is a base for
    later ones, so rare options come together.
    """

    def __init__(self, bases: Iterable[Choices], draw: random.Random) -> None:
        self._draw = draw
        self._bases: dict[Hashable, list[Choices]] = {}
        self._tries_left: dict[Hashable, dict[int, int]] = {}
        self._turns: Counter[Hashable] = Counter()
        for base in bases:
            self.add_base(base)

    def add_base(self, base: Choices) -> None:
        for key, count in base.counts.items():
            if count > 1 and key not in self._bases:
                self._tries_left[key] = dict.fromkeys(range(count), _TRIES)
            self._bases.setdefault(key, []).append(base)

    def settle(self, key: Hashable, variant: Choices) -> None:
        self._tries_left[key].pop(variant.taken.get(key, -1), None)
        self._turns[key] += _COST_OF_SUCCESS

    def __iter__(self) -> Iterator[tuple[Hashable, Choices]]:
        while True:
            waiting = [key for key, tries in self._tries_left.items() if tries]
            if waiting:
                yield from self._variants(min(waiting, key=self._turns.__getitem__))
            else:
                self._start_round()

    def _start_round(self) -> None:
        for key in self._tries_left:
            count = max(base.counts[key] for base in self._bases[key])
            self._tries_left[key] = dict.fromkeys(range(count), _TRIES)

    def _variants(self, key: Hashable) -> Iterator[tuple[Hashable, Choices]]:
        """One variant. If that is not rewritten, its shapes may be the reason, so the same with equal or open sizes."""
        base, tries = self._draw.choice(self._bases[key]), self._tries_left[key]
        others = [index for index in tries if index != base.taken[key]]
        index = self._draw.choice(others or list(tries))
        self._turns[key] += 1
        tries[index] -= 1
        if not tries[index]:
            del tries[index]
        redrawn = _CHANGES / len(base.taken)
        plain = {ONE_SIZE: 0, OPEN_SIZES: 0}
        relaxed = [plain | {choice: self._draw.randrange(1, base.counts[choice])} for choice in plain]
        for sizes in (plain, *self._draw.sample(relaxed, len(relaxed))):
            variant = Choices(self._draw, base.taken, {**sizes, key: index}, redrawn)
            yield key, variant
            if self._bases[ONE_SIZE][-1] is variant:
                return
