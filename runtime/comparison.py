"""When two tensors count as equal."""

import numpy as np

from ..dialects.types import is_float, show_shape

ROUNDING = 1.0
"""A tolerance, in units of what reordering sums may do at the tensor's precision."""
_UNIT = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 1e-4, "complex64": 1e-4}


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
