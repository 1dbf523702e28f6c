"""When results count as equal after a pass that lowers precision on purpose.

A gradient that should cancel is then mostly noise, so state is measured against all state of its kind. That alone
would miss a wrong update, which is small beside the weights, so each kind's change is compared as well.
"""

from collections.abc import Mapping

import numpy as np

from ..dialects.types import finfo, is_float
from ..runtime.comparison import difference, unit_of

COARSE = 100.0
"""The least tolerance of a pass that lowers precision."""
_SINGLE = np.dtype("float32")
_CHANGE_FACTOR = 4
"""Adam turns a small error in a small gradient into a whole step, so changes get this many times the tolerance."""


def coarse_difference(
    got: Mapping[str, np.ndarray],
    want: Mapping[str, np.ndarray],
    initial: Mapping[str, np.ndarray],
    kinds: Mapping[str, str],
    tolerance: float,
) -> str | None:
    """The name that differs and how, or None. `initial` and `kinds` are keyed as the results are, for state only."""
    allowed, groups = tolerance * unit_of(_SINGLE), dict[str, list[str]]()
    for name, value in want.items():
        is_state = name in initial and got[name].shape == value.shape == initial[name].shape
        is_state = is_state and is_float(value.dtype) and value.dtype.kind != "c"
        if is_state:
            groups.setdefault(kinds[name], []).append(name)
        elif found := difference(got[name], value, allowed / unit_of(value.dtype)):
            return f"{name}: {found}"
    for names in groups.values():
        new, old, first = ({n: side[n].astype(np.float64) for n in names} for side in (got, want, initial))
        largest = max(np.abs(x[np.isfinite(x)]).max(initial=0.0) for x in old.values())
        for name in names:
            if found := difference(new[name], old[name], 0, allowed * largest):
                return f"{name}: {found}"
        errors = {name: _norm(new[name] - old[name]) for name in names}
        rounding = np.hypot.reduce([float(finfo(got[name].dtype).eps) * _norm(old[name]) for name in names])
        error, change = np.hypot.reduce([*errors.values()]), np.hypot.reduce([_norm(old[n] - first[n]) for n in names])
        if error > min(_CHANGE_FACTOR * allowed, 0.5) * change + 2 * rounding:
            worst = max(errors, key=errors.__getitem__)
            return f"{worst}: state of its kind should move by {change:.3g}, but ends {error:.3g} from there"
    return None


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(x[np.isfinite(x)]))
