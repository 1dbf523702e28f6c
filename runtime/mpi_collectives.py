"""The collectives on MPI. Tensors travel as bytes, so any dtype and any size of piece will do.

A reduction scatters the pieces and combines them in the group's order. That sends what a ring would, and gives the
simulator's result to the bit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dialects.definition import Op, dist
from ..dialects.dist.ops import COLLECTIVES, combine, part
from ..dialects.dist.placement import Mesh
from ..formats.rank_facts import permute_source
from .mpi_meetings import wait_until

Shape = tuple[int, ...]


def raw(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def _room(shapes: Sequence[Shape], dtype: np.dtype) -> tuple[list[Any], list[np.ndarray]]:
    """A message to receive, and the tensors that it will hold."""
    counts = [math.prod(shape) for shape in shapes]
    flat = np.empty(sum(counts), dtype)
    pieces = [piece.reshape(shape) for piece, shape in zip(np.split(flat, np.cumsum(counts)[:-1]), shapes)]
    return [raw(flat), [count * dtype.itemsize for count in counts]], pieces


@dataclass(frozen=True)
class Group:
    """A communicator whose ranks are in the order of `over`, and the shape that each of them hands in."""

    comm: Any
    over: Mesh
    shapes: Sequence[Shape]
    wait: Callable[[Callable[[], Any]], None] = wait_until

    def gather(self, x: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        (message, pieces), outgoing = _room(shapes, x.dtype), raw(x)
        self.wait(self.comm.Iallgatherv(outgoing, message).Test)
        return pieces

    def exchange(self, outgoing: Sequence[np.ndarray], shapes: Sequence[Shape]) -> list[np.ndarray]:
        """Send each member a tensor, and get one of the given shape from each."""
        message, pieces = _room(shapes, outgoing[0].dtype)
        packed = np.concatenate([raw(x) for x in outgoing])
        self.wait(self.comm.Ialltoallv([packed, [x.nbytes for x in outgoing]], message).Test)
        return pieces

    def parts(self, x: np.ndarray, dim: int) -> list[np.ndarray]:
        return [part(x, dim, self.over, self.over.coordinates(i)) for i in range(self.over.size)]

    def scatter(self, x: np.ndarray, dim: int) -> list[np.ndarray]:
        """This rank's part of each member's tensor."""
        here = self.over.coordinates(self.comm.rank)
        shapes = [part(np.broadcast_to(False, shape), dim, self.over, here).shape for shape in self.shapes]
        return self.exchange(self.parts(x, dim), shapes)


def _all_reduce(x: np.ndarray, group: Group, kind: str) -> np.ndarray:
    if len(set(group.shapes)) > 1:
        raise ValueError(f"the ranks hand in different shapes: {list(group.shapes)}")
    parts = group.parts(x.reshape(-1), 0)
    own = combine(group.exchange(parts, [parts[group.comm.rank].shape] * len(parts)), kind)
    return np.concatenate(group.gather(own, [piece.shape for piece in parts])).reshape(x.shape)


def all_reduce_in_place(x: np.ndarray, group: Group, kind: str) -> None:
    """MPI's own reduction where it has one that means the same. It needs no copies, but picks its own order."""
    from mpi4py import MPI

    is_number = x.dtype.char in ("bBhHiIlLqQfd" if kind in ("sum", "prod") else "bhilq")  # MPI's max may drop a NaN
    if not (is_number and x.dtype.isnative):
        x[...] = _all_reduce(x, group, kind)
        return
    buffer = x if x.flags.carray else np.array(x, order="C")
    group.wait(group.comm.Iallreduce(MPI.IN_PLACE, buffer, getattr(MPI, kind.upper())).Test)
    if buffer is not x:
        x[...] = buffer


def _all_gather(x: np.ndarray, group: Group, dim: int) -> np.ndarray:
    return np.concatenate(group.gather(x, group.shapes), dim)


def _reduce_scatter(x: np.ndarray, group: Group, dim: int, kind: str) -> np.ndarray:
    return combine(group.scatter(x, dim), kind)


def _all_to_all(x: np.ndarray, group: Group, split_dim: int, concat_dim: int) -> np.ndarray:
    return np.concatenate(group.scatter(x, split_dim), concat_dim)


def _broadcast(x: np.ndarray, group: Group, root: int) -> np.ndarray:
    buffer = np.array(x, order="C") if group.comm.rank == root else np.empty(group.shapes[root], x.dtype)
    group.wait(group.comm.Ibcast(raw(buffer), root).Test)
    return buffer


def _permute(x: np.ndarray, group: Group, to: Sequence[str]) -> np.ndarray:
    sources, own = [permute_source(group.over, to, i) for i in range(group.over.size)], group.comm.rank
    outgoing, buffer = raw(x), np.empty(group.shapes[sources[own]], x.dtype)
    requests = [group.comm.Isend(outgoing, sources.index(own)), group.comm.Irecv(raw(buffer), sources[own])]
    group.wait(lambda: all(request.Test() for request in requests))
    return buffer


SERVICES: dict[Op, Callable[..., np.ndarray]] = {
    dist.all_reduce: _all_reduce,
    dist.all_reduce_start: _all_reduce,
    dist.all_gather: _all_gather,
    dist.reduce_scatter: _reduce_scatter,
    dist.all_to_all: _all_to_all,
    dist.broadcast: _broadcast,
    dist.permute: _permute,
}


def serve(op: Op, x: np.ndarray, group: Group, attributes: dict[str, Any]) -> np.ndarray:
    """A collective that the table lacks gets all pieces, and is computed by its kernel."""
    if op not in SERVICES:
        return np.array(COLLECTIVES[op](group.gather(x, group.shapes), **attributes))
    return SERVICES[op](x, group, **{name: value for name, value in attributes.items() if name != "over"})
