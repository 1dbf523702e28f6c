"""Estimate the candidates, and skip those that a bound shows to have no chance."""

import math
from collections.abc import Iterator, Sequence

from ...dialects.dist.placement import Mesh
from ..structure.recompute import Recompute
from .candidate import Axis, Candidate, Estimate, Sharding, Split
from .estimator import Estimator
from .space import Space

_SLACK = 1.25
"""A split stays if at best it takes this multiple of the fastest candidate that surely fits."""
_SURELY_FITS, _SURELY_NOT = 0.7, 1.5
"""Estimated memory, as a multiple of the limit."""


class Ranking:
    """`recomputes` go from the cheapest to the dearest. `limit` is the bytes that a device has to give."""

    def __init__(self, estimator: Estimator, recomputes: Sequence[Recompute], limit: float) -> None:
        self.estimates: list[tuple[Candidate, Estimate]] = []
        self._estimator = estimator
        self._recomputes = recomputes
        self._limit = limit
        self._to_beat = math.inf

    def add(self, space: Space, batch_size: int) -> None:
        estimator = self._estimator
        alone = estimator.least_seconds(Split(1, 1, 1, Sharding(batch_size)), space.meshes(1, 1, 1, 1, 1)[0])
        splits = [split for split in space.splits() if space.schedules(split)]
        # Many devices and plain splits first: they are likely to be good, and then the bounds cut off more.
        splits.sort(key=lambda split: (-split.devices, split.sharding.context * split.sharding.tensor))
        for split in splits:
            if alone / split.devices < self._to_beat * _SLACK:
                meshes = space.meshes(*map(split.ways, Axis))
                if estimator.least_seconds(split, meshes[0]) < self._to_beat * _SLACK:
                    self._add_split(space, split, meshes)

    def _add_split(self, space: Space, split: Split, meshes: Sequence[Mesh]) -> None:
        estimate, seconds = self._estimator.estimate, self._estimator.seconds
        zeros, schedules = space.zero_stages(split), space.schedules(split)
        lean = Candidate(split, meshes[0], zeros[-1], schedules[0], self._recomputes[0], space.names)
        too_large: list[tuple[Candidate, Estimate]] = []
        for each in (lean._replace(recompute=recompute) for recompute in self._recomputes):
            if (found := estimate(each)).bytes <= self._limit * _SURELY_NOT:
                break
            too_large.append((each, found))
        else:
            self.estimates.append(min(too_large, key=lambda pair: pair[1].bytes))
            return
        for zero in zeros:
            plain = lean._replace(zero=zero)
            # Rounded, so that the usual order wins unless another is really faster.
            orders = [plain._replace(mesh=mesh) for mesh in meshes]
            best = min(orders, key=lambda c: float(f"{seconds(c):.3g}")) if len(orders) > 1 else plain
            for schedule in schedules:
                self.estimates += self._with_recompute(best._replace(schedule=schedule))

    def _with_recompute(self, candidate: Candidate) -> Iterator[tuple[Candidate, Estimate]]:
        for recompute in self._recomputes:
            each = candidate._replace(recompute=recompute)
            estimate = self._estimator.estimate(each)
            yield each, estimate
            if estimate.bytes < self._limit * _SURELY_FITS:
                self._to_beat = min(self._to_beat, estimate.seconds)
                return
            is_too_large = estimate.state_bytes > self._limit and self._to_beat < math.inf
            if is_too_large or estimate.seconds > self._to_beat * _SLACK:
                return
