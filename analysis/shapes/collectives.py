"""What collectives do to the size of each dimension, for all ranks of a mesh at once."""

from collections.abc import Sequence

import numpy as np

from ...dialects.define.call import Call
from ...dialects.define.definition import dist
from ...dialects.dist.ops import COLLECTIVES
from ...dialects.dist.placement import Mesh
from ...dialects.dist.submeshes import EVERY, transfer
from ...dialects.errors import ShapeError
from ...dialects.types import DYNAMIC
from .spread import Grid


class Groups:
    """The groups of ranks into which the axes of `over` divide a mesh."""

    def __init__(self, mesh: Mesh, over: Mesh) -> None:
        self.mesh = mesh
        self.over = over
        self.dims = tuple(map(mesh.names.index, over.names))

    def _along(self, dim: int) -> Grid:
        """Each rank's position along one axis."""
        shape = [size if index == dim else 1 for index, size in enumerate(self.mesh.sizes)]
        return np.arange(self.mesh.sizes[dim]).reshape(shape)

    def positions(self) -> Grid:
        """Each rank's position in its group."""
        found = np.zeros((1,) * len(self.mesh.names), np.int64)
        for dim, ways in zip(self.dims, self.over.sizes):
            found = found * ways + self._along(dim)
        return found

    def split(self, sizes: Grid) -> Grid:
        """The length of each rank's `Mesh.span`."""
        for dim, ways in zip(self.dims, self.over.sizes):
            is_dynamic = sizes == DYNAMIC
            if ((sizes % ways == 0) | is_dynamic).all():
                shards = sizes // ways
            else:
                position = self._along(dim)
                start = -(-sizes * position // ways)
                stop = -(-sizes * (position + 1) // ways)
                shards = stop - start
            sizes = np.where(is_dynamic, DYNAMIC, shards)
        return sizes

    def total(self, sizes: Grid) -> Grid:
        for dim, ways in zip(self.dims, self.over.sizes):
            summed = sizes.sum(dim, keepdims=True) * (ways // sizes.shape[dim])
            is_dynamic = (sizes == DYNAMIC).any(dim, keepdims=True)
            sizes = np.where(is_dynamic, DYNAMIC, summed)
        return sizes

    def agreed(self, sizes: Grid) -> Grid:
        """The size that the ranks of a group must share, as far as any of them knows it."""
        largest = sizes.max(self.dims, keepdims=True)
        differs = (sizes != largest) & (sizes != DYNAMIC)
        if differs.any():
            one, other = sizes[differs][0], np.broadcast_to(largest, sizes.shape)[differs][0]
            raise ShapeError(f"the ranks hand in different shapes: a size is {one} on one, and {other} on another")
        return largest

    def of_member(self, sizes: Grid, position: int) -> Grid:
        """For each rank, the size on the rank at `position` of its group."""
        for axis, index in self.over.coordinates(position).items():
            sizes = sizes.take([index], self.mesh.names.index(axis), mode="wrap")
        return sizes

    def permuted(self, sizes: Grid, to: Sequence[str]) -> Grid:
        old_names = dict(zip(to, self.over.names))
        return sizes.transpose([self.mesh.names.index(old_names.get(axis, axis)) for axis in self.mesh.names])

    def exchanged(self, sizes: Grid) -> Grid:
        """An all-to-all within one dimension: each rank joins its own shard of every member's tensor."""
        members = (self.split(self.of_member(sizes, position)) for position in range(self.over.size))
        shards = np.stack(np.broadcast_arrays(*members))
        return np.where((shards == DYNAMIC).any(0), DYNAMIC, shards.sum(0))


def _transferred(call: Call, groups: Groups, shape: Sequence[Grid]) -> list[Grid]:
    source = call.attributes["source"]
    found = list(shape) if source == EVERY else [groups.of_member(size, source) for size in shape]
    for dim in call.attributes["dim"]:
        found[dim] = groups.total(found[dim]) if source == EVERY else groups.split(found[dim])
    return found


def received_shape(call: Call, groups: Groups, shape: Sequence[Grid]) -> list[Grid]:
    """The shape of the result of an op over a group, from that of its operand."""
    op, attributes = call.op, call.attributes
    if op is dist.broadcast:
        return [groups.of_member(size, attributes["root"]) for size in shape]
    if op is dist.permute:
        return [groups.permuted(size, attributes["to"]) for size in shape]
    if op is transfer:
        return _transferred(call, groups, shape)

    split_dim = attributes["dim"] if op in (dist.slice, dist.reduce_scatter) else attributes.get("split_dim")
    joined_dim = attributes["dim"] if op is dist.all_gather else attributes.get("concat_dim")
    found: list[Grid] = []
    for dim, size in enumerate(shape):
        spellings = (dim, dim - len(shape))
        if joined_dim in spellings:
            found.append(groups.exchanged(size) if split_dim in spellings else groups.total(size))
        else:
            shared = groups.agreed(size) if op in COLLECTIVES else size
            found.append(groups.split(shared) if split_dim in spellings else shared)
    return found
