"""Hand whole tensors out to the ranks, and put their shards together again."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..dialects.dist.ops import combine
from ..dialects.dist.placement import Mesh
from ..dialects.errors import PirkitError, suggest
from ..dialects.interface import Variable, stored_state
from ..dialects.types import as_stored, is_float, show_shape
from .comparison import ROUNDING, difference


class ReplicasDiffer(PirkitError):
    """Ranks that should hold the same shard of a result do not."""


def conformed(
    variables: Mapping[str, Variable], given: Mapping[str, np.ndarray], what: str, source: str
) -> dict[str, np.ndarray]:
    """The tensors that the variables name, checked against their types."""
    tensors: dict[str, np.ndarray] = {}
    for name, variable in variables.items():
        if (value := variable.value_in(given)) is None:
            lacking = next((x for x in stored_state({name: variable}).values() if x.name not in given), variable)
            near = suggest(lacking.name, set(given) - set(variables)).replace("did you mean", "is it")
            raise PirkitError(f"{source}: {what} {lacking.name!r} ({lacking.meta}) is missing{near}")
        tensor = _converted(np.asarray(value), variable.meta.dtype)
        if not variable.meta.admits(tensor.shape, tensor.dtype):
            found = f"{show_shape(tensor.shape)} {tensor.dtype}"
            raise PirkitError(f"{source}: {what} {name!r} is {found}, but the program needs {variable.meta}")
        tensors[name] = tensor
    return tensors


def _converted(tensor: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats are rounded to the program's precision, and integers are resized if they fit."""
    tensor = as_stored(tensor, dtype)
    if is_float(dtype) and is_float(tensor.dtype) and (dtype.kind == "c") == (tensor.dtype.kind == "c"):
        return tensor.astype(dtype, copy=False)
    if dtype.kind in "iu" and tensor.dtype.kind in "iu" and np.array_equal(tensor.astype(dtype), tensor):
        return tensor.astype(dtype, copy=False)
    return tensor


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
    shape = [sum(shards[r].shape[i] for r in mesh.group(lowest, mesh.along(axes))) for i, axes in enumerate(dims)]
    whole, first = np.empty(shape, shards[lowest].dtype), dict[str, int]()
    for rank, shard in shards.items():
        key = (*variable.placement.piece(shape, mesh, rank), ...)
        if whole[key].shape != shard.shape:
            wanted = show_shape(whole[key].shape)
            raise ReplicasDiffer(f"{name}: rank {rank} holds {show_shape(shard.shape)}, but its shard is {wanted}")
        holder = first.setdefault(repr(key), rank)
        if holder == rank:
            whole[key] = shard
        elif difference(shard, shards[holder], ROUNDING):
            raise ReplicasDiffer(f"{name}: ranks {holder} and {rank} should hold the same values, but differ")
    return whole
