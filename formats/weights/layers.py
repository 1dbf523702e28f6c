"""Lay newer weights over older ones, so that no derived state outlives what it was derived from."""

from collections.abc import Container, Mapping
from functools import partial
from typing import TypeVar, cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...analysis.state import copies
from ...dialects.interface import Variable
from ...dialects.ir.program import main_function
from ...dialects.ps.job import interface_of
from ...dialects.types import as_stored, finfo, is_float
from .stored import StoredTensor, Tensors, Whole, elementwise

_T = TypeVar("_T", bound=Whole)


def layered(module: ModuleOp, *layers: Mapping[str, _T]) -> dict[str, _T]:
    """Later layers win. Folded state goes when a later layer gives one of its sources.

    A master or a tied copy stays where its source is its rounded value, and is otherwise copied anew.
    That goes by value, because a parameter and its master often come from two files, in either order.
    """
    state, weights = interface_of(module).state, dict[str, _T]()
    for layer in layers:
        for name in [name for name in weights if name in state and _reads_any(state[name], layer)]:
            del weights[name]
        weights.update(layer)
    for name, source in copies(main_function(module)).items():
        if name in weights and source in weights:
            weights[name] = cast(_T, refreshed(weights[name], weights[source], state[source].meta.dtype))
        elif source in weights and not state[name].is_added:  # a master that Paddle made
            weights[name] = cast(_T, _as_dtype(weights[source], state[name].meta.dtype))
        elif name in weights:
            weights[source] = cast(_T, _as_dtype(weights[name], state[source].meta.dtype))
    return weights


def _cast(tensor: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return as_stored(tensor, dtype).astype(dtype)


def _as_dtype(tensor: Whole, dtype: np.dtype) -> Whole:
    return elementwise(partial(_cast, dtype=dtype), dtype, tensor)


def with_copies(module: ModuleOp, new: Tensors, held: Container[str]) -> Tensors:
    """For weights that are known to be newer: of a copy that is `held` and its source, the one left out follows."""
    state, copied, new = interface_of(module).state, copies(main_function(module)), dict(new)
    for name, source in copied.items():
        if name in new and source not in new:
            new[source] = new[name].astype(state[source].meta.dtype)
    for name, source in copied.items():
        if source in new and name not in new and name in held:
            alike = (other for other in new if copied.get(other) == source and state[other].meta == state[name].meta)
            new[name] = _cast(new[next(alike, source)], state[name].meta.dtype)
    return new


def refreshed(copy: Whole, source: Whole, source_dtype: np.dtype) -> Whole:
    """The copy, with the source's elements where it is stale. The program holds the source as `source_dtype`."""
    copy, source = (x if isinstance(x, StoredTensor) else np.asarray(x) for x in (copy, source))
    if copy.shape != source.shape or not is_float(copy.dtype):
        return copy
    return elementwise(partial(_refresh, source_dtype=source_dtype), copy.dtype, copy, source)


def _refresh(copy: np.ndarray, source: np.ndarray, source_dtype: np.dtype) -> np.ndarray:
    stale = is_stale(copy, source, source_dtype)
    return np.where(stale, _cast(source, copy.dtype), copy) if stale.any() else copy


@np.errstate(all="ignore")
def is_stale(copy: np.ndarray, source: np.ndarray, source_dtype: np.dtype) -> np.ndarray:
    """For each element, whether the source differs from its copy by more than rounding."""
    source = as_stored(source, np.dtype("float32"))
    if not is_float(copy.dtype) or not is_float(source.dtype):
        return np.zeros(copy.shape, bool)
    differs = np.asarray(copy.astype(source_dtype if is_float(source_dtype) else source.dtype) != source)
    if not differs.any():
        return differs
    # Paddle's CPU kernels cut a float32 short to make a bfloat16, so allow a whole unit in the last place.
    limits = finfo(min(copy.dtype, source.dtype, key=lambda dtype: dtype.itemsize))
    exact, rounded = copy.astype(np.float64), source.astype(np.float64)
    return differs & ~(np.abs(exact - rounded) <= float(limits.eps) * (np.abs(rounded) + float(limits.tiny)))


def _reads_any(variable: Variable, layer: Container[str]) -> bool:
    return any(source.name in layer or _reads_any(source, layer) for source in variable.sources)
