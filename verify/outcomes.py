"""What a run did, and when two runs count as having done the same."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..dialects.types import finfo, is_float
from ..runtime.comparison import difference, unit_of
from ..runtime.rank import Tensors

STATE = "state/"
_NOISE_MARGIN = 4
_UPDATE_FACTOR = 4
"""Adam turns a small error in a small gradient into a whole step, so an update gets this many times the tolerance."""
_LARGEST_UPDATE_ERROR = 0.5


@dataclass
class Outcome:
    """All three are keyed as `run` keys its outputs."""

    outputs: Tensors
    first: Tensors
    """All state, as the run began."""
    sources: dict[str, str]
    """For a master or a tied copy, the state that it is a copy of."""

    def final(self, name: str) -> np.ndarray | None:
        return self.outputs.get(name, self.first.get(name))

    def update(self, name: str) -> np.ndarray:
        """Of a fetch, its value."""
        return _wide(self.outputs.get(name, self.first.get(name))) - _wide(self.first.get(name, 0))


class Pair(NamedTuple):
    """A result after a rewrite, and the result before that it must equal."""

    name: str
    reference: str
    before: np.ndarray
    after: np.ndarray
    first: np.ndarray | None
    """None for a fetch."""

    @property
    def is_float_state(self) -> bool:
        return self.first is not None and is_float(self.before.dtype) and self.before.shape == self.after.shape


def paired_results(before: Outcome, after: Outcome) -> tuple[list[Pair], list[str]]:
    """The pairs, and the results that are gone. A new copy of some state is held to that state."""
    pairs: list[Pair] = []
    removed: list[str] = []
    for name in dict.fromkeys([*before.outputs, *after.outputs]):
        reference = name if before.final(name) is not None else after.sources.get(name, name)
        old, new = before.final(reference), after.final(name)
        if new is None:
            new = before.first.get(name)
        if old is not None and new is not None:
            pairs.append(Pair(name, reference, old, new, before.first.get(reference)))
        elif old is not None:
            removed.append(name)
    return pairs, removed


@dataclass
class Noise:
    """How far rounding alone may move each result's update: at most, and in norm."""

    largest: dict[str, float] = field(default_factory=dict)
    norm: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def between(exact: Outcome, disturbed: Iterable[Outcome]) -> "Noise":
        noise = Noise()
        for outcome in disturbed:
            for name, value in exact.outputs.items():
                if is_float(value.dtype) and outcome.outputs[name].shape == value.shape:
                    error = _NOISE_MARGIN * _finite(outcome.update(name) - exact.update(name))
                    noise.largest[name] = max(noise.largest.get(name, 0.0), _largest(error))
                    noise.norm[name] = max(noise.norm.get(name, 0.0), _norm(error))
        return noise


@dataclass(frozen=True)
class Tolerance:
    share: float | None
    """Of a result's largest value. None means what reordering sums may do in the result's own dtype."""
    compares_updates: bool = True
    kinds: Mapping[str, str] | None = None
    """If given, state is measured against all state of its kind: in 16 bits, a gradient that should cancel is noise."""

    def share_for(self, dtype: np.dtype) -> float:
        return unit_of(dtype) if self.share is None else self.share


def first_difference(pairs: Sequence[Pair], tolerance: Tolerance, noise: Noise) -> str | None:
    """The name of a result that differs, and how; or None."""
    for group in _groups(pairs, tolerance.kinds):
        found = _value_difference(group, tolerance, noise)
        if found is None and tolerance.compares_updates and group[0].is_float_state:
            found = _update_difference(group, tolerance, noise)
        if found is not None:
            return found
    return None


def _groups(pairs: Sequence[Pair], kinds: Mapping[str, str] | None) -> list[list[Pair]]:
    groups: dict[object, list[Pair]] = {}
    for pair in pairs:
        if kinds is not None and pair.is_float_state:
            key = (kinds.get(pair.reference, pair.name), pair.after.dtype, pair.name == pair.reference)
        else:
            key = pair.name
        groups.setdefault(key, []).append(pair)
    return list(groups.values())


def _value_difference(group: Sequence[Pair], tolerance: Tolerance, noise: Noise) -> str | None:
    largest = max(_largest(_finite(pair.before)) for pair in group) if is_float(group[0].before.dtype) else 0.0
    for pair in group:
        before, after = pair.before, pair.after
        allowed = max(tolerance.share_for(before.dtype) * largest, noise.largest.get(pair.reference, 0.0))
        if tolerance.kinds is not None and pair.is_float_state:
            before, after = _wide(before), _wide(after)  # a pass that lowers precision may store state otherwise
        if found := difference(after, before, 0, allowed):
            return f"{pair.name}: {found}"
    return None


def _update_difference(group: Sequence[Pair], tolerance: Tolerance, noise: Noise) -> str | None:
    errors = {pair.name: _norm(_finite(_wide(pair.after) - _wide(pair.before))) for pair in group}
    error = _norm(list(errors.values()))
    update = _norm([_norm(_finite(_wide(pair.before) - _wide(pair.first))) for pair in group])
    storing = _norm([float(finfo(pair.after.dtype).eps) * _norm(_finite(pair.before)) for pair in group])
    share = min(_UPDATE_FACTOR * tolerance.share_for(group[0].before.dtype), _LARGEST_UPDATE_ERROR)
    allowed = share * update + 2 * storing + _norm([noise.norm.get(pair.reference, 0.0) for pair in group])
    if error <= allowed:
        return None
    worst = max(errors, key=errors.__getitem__)
    subject = "it" if len(group) == 1 else "state of its kind"
    return f"the update of {worst}: {subject} should move by {update:.3g}, but ends {error:.3g} from there"


def _wide(x: object) -> np.ndarray:
    array = np.asarray(x)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def _finite(x: np.ndarray) -> np.ndarray:
    wide = _wide(x)
    return wide[np.isfinite(wide)]


def _largest(x: np.ndarray) -> float:
    return float(np.abs(x).max(initial=0.0))


def _norm(x: np.ndarray | Sequence[float]) -> float:
    return float(np.linalg.norm(x))
