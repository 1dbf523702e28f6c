"""Lay newer weights over older ones, so that no derived state outlives what it was derived from."""

from collections.abc import Mapping

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...analysis.state import copies
from ...dialects.interface import Variable
from ...dialects.ir.program import main_function
from ...dialects.ps.job import interface_of
from ...dialects.types import as_stored, finfo, is_float

Weights = Mapping[str, np.ndarray]


def layered(module: ModuleOp, *layers: Weights) -> dict[str, np.ndarray]:
    """Later layers win. Folded state goes when a later layer gives one of its sources.

    A master or a tied copy stays for as long as its source is its rounded value, and is otherwise copied anew.
    That goes by value, because a parameter and its master often come from two files, in either order.
    """
    state, weights = interface_of(module).state, dict[str, np.ndarray]()
    for layer in layers:
        for name in [name for name in weights if name in state and _reads_any(state[name], layer)]:
            del weights[name]
        weights.update(layer)
    for name, source in copies(main_function(module)).items():
        if name in weights and source in weights:
            original = as_stored(weights[source], state[source].meta.dtype)
            if is_stale(np.asarray(weights[name]), original, state[source].meta.dtype):
                weights[name] = original.astype(state[name].meta.dtype)
    return weights


def replaced(module: ModuleOp, weights: Weights, new: Weights) -> dict[str, np.ndarray]:
    """As `layered`, where `new` is known to be newer: of a copy and its source, the one left out follows the other."""
    state, copied, new = interface_of(module).state, copies(main_function(module)), dict(new)
    for name, source in copied.items():
        if name in new and source not in new:
            new[source] = new[name].astype(state[source].meta.dtype)
    for name, source in copied.items():
        if source in new and name not in new and name in weights:
            alike = (other for other in new if copied.get(other) == source and state[other].meta == state[name].meta)
            new[name] = new[next(alike, source)].astype(state[name].meta.dtype)
    return layered(module, weights, new)


def is_stale(copy: np.ndarray, source: np.ndarray, source_dtype: np.dtype) -> bool:
    """Whether the source, which the program holds as `source_dtype`, differs from its copy by more than rounding."""
    if copy.shape != source.shape or not is_float(copy.dtype) or not is_float(source.dtype):
        return False
    with np.errstate(all="ignore"):
        if np.array_equal(copy.astype(source_dtype), source) or np.array_equal(copy, source.astype(copy.dtype)):
            return False
        # Paddle's CPU kernels cut a float32 short to make a bfloat16, so allow a whole unit in the last place.
        limits = finfo(min(copy.dtype, source.dtype, key=lambda dtype: dtype.itemsize))
        exact, rounded = copy.astype(np.float64), source.astype(np.float64)
        return bool((np.abs(exact - rounded) > float(limits.eps) * np.abs(rounded) + float(limits.tiny)).any())


def _reads_any(variable: Variable, layer: Weights) -> bool:
    return any(source.name in layer or _reads_any(source, layer) for source in variable.sources)
