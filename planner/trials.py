"""Compile a candidate for real, and choose the next one in the light of what that showed."""

import tomllib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..analysis.cost.clock import IDLE
from ..analysis.cost.cluster import Cluster
from ..analysis.cost.prediction import predict
from ..analysis.cost.program import ProgramCost
from ..analysis.shapes.shards import Shape
from ..dialects.collector import collector_paused
from ..dialects.errors import PirkitError
from ..dialects.ir.program import copy_of, main_function
from ..formats.plan import Plan
from ..passes.planning import apply_plan
from .ranking.candidate import Axis, Candidate, Estimate

_MOST_REFINED = 100
_CLEAR_GAIN = 0.98
"""A near copy of a plan that fits is compiled only if it promises at most this share of its time."""


@dataclass
class Trial:
    candidate: Candidate
    estimate: Estimate
    text: str
    refusal: str = ""
    """Why it did not compile."""
    seconds: float = 0
    bytes: int = 0
    """Of the fullest device, with the reserve; or `peak_bytes`, if that is more."""
    state_bytes: int = 0
    fits: bool = False
    parts: Mapping[str, float] = field(default_factory=dict)
    """Where the time of the busiest rank goes."""
    warnings: Sequence[str] = ()

    @collector_paused()
    def run(self, module: ModuleOp, file: str, cluster: Cluster, shapes: Mapping[str, Shape]) -> None:
        copy = copy_of(module)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                apply_plan(copy, Plan.of(tomllib.loads(self.text), file))
            costs = ProgramCost(main_function(copy), shapes)
            prediction = predict(costs, cluster)
        except PirkitError as error:
            self.refusal = str(error)
            return
        self.warnings = [str(warning.message) for warning in caught]
        self.seconds = prediction.step_seconds
        self.parts = min((rank.seconds for rank in prediction.ranks), key=lambda seconds: seconds[IDLE])
        self.state_bytes = max(prediction.ranks, key=lambda rank: rank.device_bytes).memory["state"]
        self.bytes = prediction.device_bytes
        if prediction.fits:
            self.bytes = max(self.bytes, *(costs.of(rank).peak_bytes for rank in costs.representatives()))
        self.fits = self.bytes <= cluster.memory_bytes


def _features(candidate: Candidate) -> dict[str, object]:
    """Those that a pass may refuse come first, the likeliest of them before the others. A plain choice is false."""
    split, mesh, zero, schedule, recompute, _ = candidate
    return {
        "weight jobs": bool(schedule and schedule.splits_backward),
        "micro-batches": split.micro_batches > 1,
        "pipeline": split.stages > 1,
        "context": split.sharding.context > 1,
        "experts": split.sharding.experts > 1,
        "sequence": split.sharding.splits_sequence,
        "recompute": recompute.description,
        "tensor": split.sharding.tensor > 1,
        "zero": zero,
        "data": split.data > 1,
        "schedule": schedule and schedule.name,
        "sizes": tuple(map(split.ways, Axis)),
        "outline": (mesh, split, schedule and schedule.name),
    }


class Chooser:
    """An estimate is corrected by how far off it was for the most similar candidate that has been compiled.

    `refine` gives a better estimate, which takes the place of the first before a candidate is chosen.
    """

    def __init__(
        self, estimates: list[tuple[Candidate, Estimate]], refine: Callable[[Candidate], Estimate], cluster: Cluster
    ) -> None:
        self._estimates = estimates
        self._refine = refine
        self._cluster = cluster
        numbers: dict[object, int] = {False: 0, "": 0, None: 0}
        rows = (_features(candidate).values() for candidate, _ in estimates)
        self._features = np.array([[numbers.setdefault(value, len(numbers)) for value in row] for row in rows])
        self._figures = np.array([_figures(estimate) for _, estimate in estimates])
        self._corrections = np.ones_like(self._figures)
        # Of candidates that are as good, the plainer one wins.
        self._handicap = 1 + 1e-3 * np.count_nonzero(self._features, axis=1)
        self._likeness = np.full(len(estimates), -1)
        self._is_open = np.ones(len(estimates), bool)
        self._is_refined = np.zeros(len(estimates), bool)
        self._has_compiled = np.zeros(self._features.shape[1], bool)

    @property
    def seconds(self) -> np.ndarray:
        return self._figures[:, 0] * self._corrections[:, 0]

    @property
    def bytes(self) -> np.ndarray:
        _, state, other = (self._figures * self._corrections).T
        return state + other + self._cluster.reserve_bytes

    def next(self) -> int | None:
        if not self._is_open.any():
            return None
        for _ in range(_MOST_REFINED):
            index = self._best_of(self._is_open)
            if self._is_refined[index]:
                return index
            candidate, _ = self._estimates[index]
            self._estimates[index] = (candidate, self._refine(candidate))
            self._figures[index] = _figures(self._estimates[index][1])
            self._is_refined[index] = True
        return self._best_of(self._is_open & self._is_refined)

    def _best_of(self, among: np.ndarray) -> int:
        """The fastest that should fit, or else the smallest."""
        size = self.bytes
        fits = among & (size <= self._cluster.memory_bytes)
        if fits.any():
            return int(np.where(fits, self.seconds * self._handicap, np.inf).argmin())
        return int(np.where(among, size, np.inf).argmin())

    def learn(self, index: int, trial: Trial) -> None:
        same = self._features == self._features[index]
        self._is_open[index] = False
        if trial.refusal:
            # Blame the first of its features that no plan has got through with.
            suspects = np.flatnonzero((self._features[index] != 0) & ~self._has_compiled)
            self._is_open &= ~same[:, suspects[0] if len(suspects) else -1]
            return
        self._has_compiled |= self._features[index] != 0
        likeness = same.sum(axis=1)
        nearest = likeness >= self._likeness
        self._likeness[nearest] = likeness[nearest]
        found = (trial.seconds, trial.state_bytes, trial.bytes - self._cluster.reserve_bytes - trial.state_bytes)
        self._corrections[nearest] = [real / (guess or 1) for real, guess in zip(found, self._figures[index])]
        if trial.fits:
            self._is_open &= ~(same[:, -1] & (self.seconds > trial.seconds * _CLEAR_GAIN))


def _figures(estimate: Estimate) -> tuple[float, float, float]:
    return estimate.seconds, estimate.state_bytes, estimate.other_bytes
