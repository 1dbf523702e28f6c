"""The collectives on MPI. Tensors travel as bytes, so any dtype and any size of shard will do.

A reduction scatters the shards and combines them in the group's order. That sends what a ring would, and gives the
simulator's result to the bit.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....analysis.shapes.shards import permute_source
from ....dialects.define.definition import Op, dist
from ....dialects.dist.ops import COLLECTIVES, combine, part
from ....dialects.dist.placement import Mesh
from .meetings import wait_until
from .messages import message, slices

Shape = tuple[int, ...]
_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
_NATIVE = "?" + np.typecodes["AllInteger"] + "fdgFDG"
"""The dtypes that are reduced as they are, and not widened first."""
_QUIET = contextvars.Context()
"""In which NumPy warns of no overflow. `np.errstate` would take longer than a small reduction."""
_QUIET.run(np.seterr, all="ignore")
_BURST = 32
"""Polls between two pauses. Each poll moves a few pages through shared memory, so single ones would slow the data."""


class Group(NamedTuple):
    """A communicator whose ranks are in the order of `over`, and the shape that each of them hands in."""

    comm: Any
    over: Mesh
    shapes: Sequence[Shape]
    wait: Callable[[Callable[[], Any]], None] = wait_until

    def gather(self, x: np.ndarray, shapes: Sequence[Shape]) -> list[np.ndarray]:
        return self.exchange([np.asarray(x, order="C")] * len(shapes), shapes)

    def exchange(self, outgoing: Sequence[np.ndarray], shapes: Sequence[Shape]) -> list[np.ndarray]:
        """Send each member a tensor, and get one of the given shape from each."""
        own = outgoing[self.comm.rank]
        rooms = [np.empty(shape, own.dtype) for shape in shapes]
        rooms[self.comm.rank][...] = own
        self.swap(outgoing, rooms)
        return rooms

    def swap(self, outgoing: Sequence[np.ndarray], rooms: Sequence[np.ndarray]) -> None:
        """Send each other member its tensor, and fill its contiguous room with what it sends."""
        comm, requests = self.comm, list[Any]()
        for peer in range(len(rooms)):
            if peer != comm.rank:
                requests += comm.Irecv(message(rooms[peer]), peer, 0), comm.Isend(message(outgoing[peer]), peer, 0)
        if requests:
            self.wait(lambda: any(map(requests[0].Testall, [requests] * _BURST)))

    def parts(self, x: np.ndarray, dim: int) -> list[np.ndarray]:
        return [part(x, dim, self.over, self.over.coordinates(i)) for i in range(self.over.size)]

    def scatter(self, x: np.ndarray, dim: int) -> list[np.ndarray]:
        """This rank's part of each member's tensor."""
        here = self.over.coordinates(self.comm.rank)
        shapes = [part(np.broadcast_to(False, shape), dim, self.over, here).shape for shape in self.shapes]
        return self.exchange(self.parts(x, dim), shapes)


def combine_into(own: np.ndarray, terms: Sequence[np.ndarray], kind: str) -> None:
    """As `combine`, without new memory. `own` may be one of the terms; of more than two, the first is overwritten."""
    quietly = _QUIET.copy().run
    if len(terms) == 1 or kind not in _UFUNCS or own.dtype.char not in _NATIVE:
        own[...] = quietly(combine, terms, kind)
        return
    for term in terms[1:-1]:
        quietly(_UFUNCS[kind], terms[0], term, out=terms[0])
    quietly(_UFUNCS[kind], terms[0], terms[-1], out=own)


def all_reduce_in_place(x: np.ndarray, group: Group, kind: str) -> None:
    """Each member reduces one part and hands it round. The parts travel from and to where they lie."""
    comm, buffer = group.comm, x if x.flags.c_contiguous else np.array(x, order="C")
    rank, count, flat = comm.rank, comm.size, buffer.reshape(-1)
    parts = [flat[len(flat) * i // count : len(flat) * (i + 1) // count] for i in range(count)]
    own = parts[rank]
    terms = [own if i == rank else np.empty_like(own) for i in range(count)]
    group.swap(parts, terms)
    combine_into(own, terms, kind)
    group.swap([own] * count, parts)
    if buffer is not x:
        x[...] = buffer


def _all_reduce(x: np.ndarray, group: Group, kind: str) -> np.ndarray:
    if len(set(group.shapes)) > 1:
        raise ValueError(f"the ranks hand in different shapes: {list(group.shapes)}")
    all_reduce_in_place(result := np.array(x, order="C"), group, kind)
    return result


def _all_gather(x: np.ndarray, group: Group, dim: int) -> np.ndarray:
    return np.concatenate(group.gather(x, group.shapes), dim)


def _reduce_scatter(x: np.ndarray, group: Group, dim: int, kind: str) -> np.ndarray:
    return combine(group.scatter(x, dim), kind)


def _all_to_all(x: np.ndarray, group: Group, split_dim: int, concat_dim: int) -> np.ndarray:
    return np.concatenate(group.scatter(x, split_dim), concat_dim)


def _broadcast(x: np.ndarray, group: Group, root: int) -> np.ndarray:
    buffer = np.array(x, order="C") if group.comm.rank == root else np.empty(group.shapes[root], x.dtype)
    for data in slices(buffer):
        group.wait(group.comm.Ibcast(data, root).Test)
    return buffer


def _permute(x: np.ndarray, group: Group, to: Sequence[str]) -> np.ndarray:
    sources, own = [permute_source(group.over, to, i) for i in range(group.over.size)], group.comm.rank
    outgoing, buffer = message(x), np.empty(group.shapes[sources[own]], x.dtype)
    requests = [group.comm.Isend(outgoing, sources.index(own)), group.comm.Irecv(message(buffer), sources[own])]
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
    """A collective that the table lacks gets all shards, and is computed by its kernel."""
    if op not in SERVICES:
        return np.array(COLLECTIVES[op](group.gather(x, group.shapes), **attributes))
    return SERVICES[op](x, group, **{name: value for name, value in attributes.items() if name != "over"})
