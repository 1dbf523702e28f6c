"""Hand whole tensors out to the ranks, and put their shards together again."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..dialects.dist.ops import combine
from ..dialects.dist.placement import Mesh
from ..dialects.errors import PirkitError, suggest
from ..dialects.interface import Variable, stored_state
from ..dialects.types import DYNAMIC, Meta, as_stored, is_float, show_shape
from ..formats.weights.stored import Region, StoredTensor, Whole, elementwise, read_region, shape_of
from .comparison import ROUNDING, difference


class ReplicasDiffer(PirkitError):
    """Ranks that should hold the same shard of a result do not."""


def conformed(
    variables: Mapping[str, Variable], given: Mapping[str, Any], what: str, source: str
) -> dict[str, np.ndarray]:
    """The tensors that the variables name, checked against their types."""
    return {name: _conformed(variable, variables, given, what, source) for name, variable in variables.items()}


def _conformed(
    variable: Variable, variables: Mapping[str, Variable], given: Mapping[str, Any], what: str, source: str
) -> np.ndarray:
    if (value := variable.value_in(given)) is None:
        lacking = next((x for x in stored_state({variable.name: variable}).values() if x.name not in given), variable)
        near = suggest(lacking.name, set(given) - set(variables)).replace("did you mean", "is it")
        raise PirkitError(f"{source}: {what} {lacking.name!r} ({lacking.meta}) is missing{near}")
    tensor = _converted(np.asarray(value), variable.meta.dtype)
    if not variable.meta.admits(tensor.shape, tensor.dtype):
        found = f"{show_shape(tensor.shape)} {tensor.dtype}"
        raise PirkitError(f"{source}: {what} {variable.name!r} is {found}, but the program needs {variable.meta}")
    return tensor


def _converted(tensor: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats are rounded to the program's precision, and integers are resized if they fit."""
    tensor = as_stored(tensor, dtype)
    if is_float(dtype) and is_float(tensor.dtype) and (dtype.kind == "c") == (tensor.dtype.kind == "c"):
        return tensor.astype(dtype, copy=False)
    if dtype.kind in "iu" and tensor.dtype.kind in "iu" and np.array_equal(tensor.astype(dtype), tensor):
        return tensor.astype(dtype, copy=False)
    return tensor


def _filled(number: float, dtype: np.dtype, region: Region) -> np.ndarray:
    return np.full(shape_of(region), np.array(number).astype(dtype))


def first_state(variables: Mapping[str, Variable], given: Mapping[str, Whole], source: str) -> dict[str, Whole]:
    """As `conformed`, but what is still in a file, or is filled with one number, takes no memory yet."""
    # An added state's error would hide that its source is missing.
    ordered = sorted(variables.values(), key=lambda variable: variable.is_added)
    found: dict[str, Whole] = {}
    for variable in ordered:
        wanted, origin = variable.meta, _origin(variable, variables, given)
        stored = given.get(origin.name)
        if stored is None and origin.is_added and origin.op["initial"] and wanted.is_static:
            fill = partial(_filled, origin.op["initial"][0], wanted.dtype)
            found[variable.name] = StoredTensor(wanted.shape, wanted.dtype, fill)
        elif isinstance(stored, StoredTensor) and _is_convertible(stored, wanted):
            found[variable.name] = elementwise(partial(_converted, dtype=wanted.dtype), wanted.dtype, stored)
        else:
            found[variable.name] = _conformed(variable, variables, given, "parameter", source)
    return found


def _origin(variable: Variable, variables: Mapping[str, Variable], given: Container[str]) -> Variable:
    """The state whose value it starts with: itself, or what it is a copy of."""
    for _ in variables:  # a circle of copies ends too
        if variable.name in given or not variable.is_added or variable.op["initial_from"] not in variables:
            break
        variable = variables[variable.op["initial_from"]]
    return variable


def _is_convertible(stored: StoredTensor, wanted: Meta) -> bool:
    """Whether it fits, whatever its elements are."""
    converted = _converted(np.empty(0, stored.dtype), wanted.dtype)
    return wanted.admits(stored.shape, converted.dtype) and (stored.dtype == wanted.dtype or is_float(wanted.dtype))


@dataclass(frozen=True, eq=False)
class _StoredShard:
    """A rank reads it, by `np.asarray`."""

    whole: StoredTensor
    region: Region

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(read_region(self.whole, self.region), dtype)


def handed_out(variables: Mapping[str, Variable], mesh: Mesh, state: Mapping[str, Whole]) -> list[dict[str, ArrayLike]]:
    """Each rank's shards of some state."""
    shards: list[dict[str, ArrayLike]] = [{} for _ in range(mesh.size)]
    for name, whole in state.items():
        variable = variables[name]
        for rank in range(mesh.size):
            if not variable.is_on(mesh, rank):
                continue
            if not isinstance(whole, StoredTensor):
                shards[rank][name] = variable.shard_of(whole, mesh, rank)
                continue
            filler = variable.filler_on(mesh, rank)
            own = whole if filler is None else replace(whole, reader=partial(_filled, filler, whole.dtype))
            shards[rank][name] = _StoredShard(own, variable.placement.piece(whole.shape, mesh, rank))
    return shards


def shards_for(
    rank: int, mesh: Mesh, variables: Mapping[str, Variable], whole: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    return {
        name: variable.shard_of(whole[name], mesh, rank)
        for name, variable in variables.items()
        if variable.is_on(mesh, rank)
    }


def assemble(name: str, variable: Variable, mesh: Mesh, held: Sequence[Mapping[str, np.ndarray]]) -> np.ndarray:
    """The whole tensor, from what each rank holds. Every replica of each shard must agree."""
    shards = {rank: own[variable.name] for rank, own in enumerate(held) if variable.name in own}
    if len(shards) == 1:
        return next(iter(shards.values()))
    dims, partial = variable.placement
    if partial:
        over = mesh.along(axis for axis, _ in partial)
        shards = {rank: combine([shards[r] for r in mesh.group(rank, over)], partial[0][1]) for rank in shards}
    lowest = min(shards)
    lengths = [[shards[r].shape[i] for r in mesh.group(lowest, mesh.along(axes))] for i, axes in enumerate(dims)]
    shape = list(map(sum, lengths))
    whole, first = np.empty(shape, shards[lowest].dtype), dict[str, int]()
    for rank, shard in shards.items():
        spans = list(variable.placement.piece(shape, mesh, rank))
        for dim, axes in enumerate(dims):
            if variable.meta.shape[dim] == DYNAMIC:  # a size that is merged from the batch is cut between its samples
                position = mesh.along(axes).rank(mesh.coordinates(rank))
                spans[dim] = slice(sum(lengths[dim][:position]), sum(lengths[dim][: position + 1]))
        key = (*spans, ...)
        if whole[key].shape != shard.shape:
            wanted = show_shape(whole[key].shape)
            raise ReplicasDiffer(f"{name}: rank {rank} holds {show_shape(shard.shape)}, but its shard is {wanted}")
        holder = first.setdefault(repr(key), rank)
        if holder == rank:
            whole[key] = shard
        elif difference(shard, shards[holder], ROUNDING):
            raise ReplicasDiffer(f"{name}: ranks {holder} and {rank} should hold the same values, but differ")
    return whole
