"""When two tensors count as equal."""

from collections.abc import Callable, Mapping

import numpy as np

from ..dialects.types import finfo, is_float, show_shape

ROUNDING = 1.0
"""A tolerance, in units of what reordering sums may do at the tensor's precision."""
_TRIALS, _MARGIN = 3, 4
_UNIT = {"bfloat16": 8e-2, "float16": 1e-2, "float32": 1e-4, "complex64": 1e-4}


def unit_of(dtype: np.dtype) -> float:
    return _UNIT.get(dtype.name, 1e-10)


def difference(got: np.ndarray, want: np.ndarray, tolerance: float, floor: float = 0.0) -> str | None:
    """How they differ, or None. Errors are measured against the largest finite value, or `floor` if that is more."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"it is {show_shape(got.shape)} {got.dtype}, but was {show_shape(want.shape)} {want.dtype}"
    if got.tobytes() == want.tobytes():
        return None
    wrong = got != want
    if is_float(want.dtype):
        allowed = tolerance * unit_of(want.dtype)
        got, want = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (got, want))
        scale = np.abs(want[np.isfinite(want)]).max(initial=0.0)
        with np.errstate(invalid="ignore"):
            wrong &= ~(np.abs(got - want) <= max(allowed * scale, floor)) & ~(np.isnan(got) & np.isnan(want))
    if not wrong.any():
        return None
    at = np.unravel_index(np.argmax(wrong), wrong.shape)
    first = f"at {list(map(int, at))} it is {got[at]:.7g}, but was {want[at]:.7g}"
    return f"{wrong.sum()} of {wrong.size} elements differ; {first}"


def nudged(tensors: Mapping[str, np.ndarray], seed: int) -> dict[str, np.ndarray]:
    """Each float moved by about its last bit."""
    rng = np.random.default_rng(seed)
    return {
        name: np.asarray(x * (1 + float(finfo(x.dtype).eps) * rng.choice([-1.0, 1.0], x.shape))).astype(x.dtype)
        if is_float(x.dtype)
        else x
        for name, x in tensors.items()
    }


def sensitivity(run: Callable[[int], Mapping[str, np.ndarray]], exact: Mapping[str, np.ndarray]) -> dict[str, float]:
    """How far rounding alone may move each result: a few times what `run`, given a seed for `nudged`, moves it.

    A sum that should cancel, or Adam on a gradient near zero, turns the last bit into far more than `ROUNDING`.
    """
    found = dict.fromkeys(exact, 0.0)
    for outputs in map(run, range(_TRIALS)):
        for name, want in exact.items():
            if is_float(want.dtype) and outputs[name].shape == want.shape:
                with np.errstate(invalid="ignore"):
                    change = np.abs(outputs[name].astype(np.complex128) - want.astype(np.complex128))
                found[name] = max(found[name], _MARGIN * change[np.isfinite(change)].max(initial=0.0))
    return found
