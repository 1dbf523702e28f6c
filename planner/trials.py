"""Compile a candidate for real, and choose the next one in the light of what that showed."""

import tomllib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..analysis.cost.cluster import Cluster
from ..analysis.cost.prediction import predict
from ..analysis.cost.program import ProgramCost
from ..analysis.shapes.shards import Shape
from ..dialects.errors import PirkitError
from ..dialects.ir.program import main_function
from ..formats.plan import Plan
from ..passes.planning import apply_plan
from .ranking.candidate import Axis, Candidate, Estimate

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

    def run(self, module: ModuleOp, file: str, cluster: Cluster, shapes: Mapping[str, Shape]) -> None:
        copy = module.clone()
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
        self.parts = min((rank.seconds for rank in prediction.ranks), key=lambda seconds: seconds["idle"])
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
    """An estimate is corrected by how far off it was for the most similar candidate that has been compiled."""

    def __init__(self, estimates: Sequence[tuple[Candidate, Estimate]], cluster: Cluster) -> None:
        self._cluster = cluster
        numbers: dict[object, int] = {False: 0, "": 0, None: 0}
        rows = [_features(candidate).values() for candidate, _ in estimates]
        self._features = np.array([[numbers.setdefault(value, len(numbers)) for value in row] for row in rows])
        figures = np.array([(each.seconds, each.state_bytes, each.other_bytes) for _, each in estimates])
        self._seconds, self._state, self._other = figures.T
        # Of candidates that are as good, the plainer one wins.
        self._handicap = 1 + 1e-3 * np.count_nonzero(self._features, axis=1)
        self.seconds = self._seconds.copy()
        self.bytes = self._state + self._other + cluster.reserve_bytes
        self._likeness = np.full(len(estimates), -1)
        self._is_open = np.ones(len(estimates), bool)
        self._has_compiled = np.zeros(self._features.shape[1], bool)

    def next(self) -> int | None:
        """The fastest that should fit, or else the smallest."""
        if not self._is_open.any():
            return None
        fits = self._is_open & (self.bytes <= self._cluster.memory_bytes)
        if fits.any():
            return int(np.where(fits, self.seconds * self._handicap, np.inf).argmin())
        return int(np.where(self._is_open, self.bytes, np.inf).argmin())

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
        reserve = self._cluster.reserve_bytes
        state_ratio = trial.state_bytes / (self._state[index] or 1)
        other_ratio = (trial.bytes - reserve - trial.state_bytes) / (self._other[index] or 1)
        self.bytes[nearest] = (self._state * state_ratio + self._other * other_ratio + reserve)[nearest]
        self.seconds[nearest] = self._seconds[nearest] * trial.seconds / (self._seconds[index] or 1)
        if trial.fits:
            self._is_open &= ~(same[:, -1] & (self.seconds > trial.seconds * _CLEAR_GAIN))
