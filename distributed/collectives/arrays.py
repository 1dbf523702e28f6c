"""The collectives on NumPy arrays: each checks its arguments, and stores what the runtime's collectives bring."""

import pickle
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ...dialects.define.definition import dist
from ...dialects.dist.ops import combine
from ...dialects.types import is_float, show_shape, wide
from ...runtime.engines.mpi.collectives import Group, Shape, all_reduce_in_place, combine_into, serve
from ..errors import CommunicationError
from .channel import COLLECTIVE, Call, Channel
from .tasks import Task

_name_of = lru_cache(str)
_NOTE_BYTES = 2048
"""A tensor to reduce travels in the notes up to this size, which MPI sends without waiting for the receiver."""
_ARRAYS = (np.ndarray, np.generic)


def readable(caller: str, tensor: Any) -> np.ndarray:
    if not isinstance(tensor, _ARRAYS) or tensor.dtype.hasobject:
        found = "an array of objects" if isinstance(tensor, np.ndarray) else type(tensor).__name__
        raise CommunicationError(f"{caller}: a tensor must be a NumPy array of numbers, not {found}")
    return np.asarray(tensor)


def writable(caller: str, tensor: Any) -> np.ndarray:
    array = readable(caller, tensor)
    is_scalar = array is not tensor and isinstance(tensor, np.generic)
    if is_scalar or not array.flags.writeable:
        found = "a NumPy scalar" if is_scalar else "read-only"
        raise CommunicationError(f"{caller}: the result lands in the tensor, but that is {found}; pass np.array(x)")
    return array


def place_of(caller: str, channel: Channel, rank: Any) -> int:
    if not isinstance(rank, int | np.integer) or rank not in channel.ranks:
        raise CommunicationError(f"{caller}: {rank!r} is not one of the group's global ranks, {channel.ranks}")
    return channel.ranks.index(int(rank))


def _parts(caller: str, given: Any, count: int, sizes: Sequence[int] | None = None) -> list[np.ndarray]:
    """A tensor for each member: a list of them, or the rows of one."""
    if isinstance(given, list | tuple):
        parts = [readable(caller, part) for part in given]
        if len(parts) != count or len({part.dtype for part in parts}) > 1:
            found = ", ".join(str(part.dtype) for part in parts)
            raise CommunicationError(f"{caller}: the list needs {count} tensors of one dtype, but has [{found}]")
        return parts
    whole = readable(caller, given)
    rows = len(whole) if whole.ndim else -1
    cuts = [rows // count] * count if sizes is None or not len(sizes) else list(sizes)
    if len(cuts) != count or min(cuts) < 0 or sum(cuts) != rows:
        asked = f"{count} equal parts" if sizes is None or not len(sizes) else f"{count} parts of sizes {cuts}"
        raise CommunicationError(f"{caller}: cannot cut the rows of a {show_shape(whole.shape)} tensor into {asked}")
    return np.split(whole, np.cumsum(cuts)[:-1])


def _room(caller: str, given: Any, count: int, sizes: Sequence[int] | None = None) -> list[np.ndarray]:
    """Where a tensor from each member lands. An empty list is filled."""
    if isinstance(given, list) and not given:
        return given
    for tensor in given if isinstance(given, list | tuple) else [given]:
        writable(caller, tensor)
    return _parts(caller, given, count, sizes)


def _store(caller: str, room: list[np.ndarray], results: Sequence[np.ndarray]) -> None:
    """Dimensions of size 1 aside, the shapes must agree: a stack of results fills a tensor as their rows do."""
    for target, result in zip(room, results):
        fits = target.squeeze().shape == result.squeeze().shape or target.size == result.size == 0
        if not fits or target.dtype != result.dtype:
            found, given = (f"{show_shape(x.shape)} {x.dtype}" for x in (result, target))
            raise CommunicationError(f"{caller}: a result is {found}, but the tensor for it is {given}")
    if not room:
        room += results
        return
    for target, result in zip(room, results):
        target[...] = result.reshape(target.shape)


@lru_cache(maxsize=256)
def _reduction(caller: str, kind: str, dtype: np.dtype, shape: Shape | None, options: str = "") -> Call:
    if not (is_float(dtype) or (kind != "avg" and dtype.kind in "biu")):
        raise CommunicationError(f"{caller}: cannot take the {kind} of {dtype} tensors")
    return f"{caller}({kind}{options})", str(dtype), shape


def _reduce(channel: Channel, call: Call, x: np.ndarray, kind: str) -> None:
    if kind == "avg":
        total = x.astype(wide(x.dtype), copy=False)
        _reduce(channel, call, total, "sum")
        x[...] = total / len(channel.ranks)
    elif x.nbytes <= _NOTE_BYTES:
        terms = channel.meet(call, bytearray(x.tobytes()), channel.peers, COLLECTIVE)
        for peer in channel.peers:
            terms[peer] = np.ndarray(x.shape, x.dtype, terms[peer])
        terms[channel.rank] = x
        combine_into(x, terms, kind)
    else:
        notes = channel.meet(call, x.shape, channel.peers, COLLECTIVE)
        all_reduce_in_place(x, channel.group(call, notes), kind)


def all_reduce(channel: Channel, tensor: Any, kind: str, sync: bool) -> Task:
    x = writable("all_reduce", tensor)
    call = _reduction("all_reduce", kind, x.dtype, x.shape)
    return channel.start(call, partial(_reduce, channel, call, x, kind), sync)


def reduce(channel: Channel, tensor: Any, dst: int, kind: str, sync: bool) -> Task:
    is_root = place_of("reduce", channel, dst) == channel.rank
    x = writable("reduce", tensor) if is_root else readable("reduce", tensor).copy()
    call = _reduction("reduce", kind, x.dtype, x.shape, f", dst={dst}")
    return channel.start(call, partial(_reduce, channel, call, x, kind), sync)


def broadcast(channel: Channel, tensor: Any, src: int, sync: bool) -> Task:
    root = place_of("broadcast", channel, src)
    x = (readable if root == channel.rank else writable)("broadcast", tensor)

    def move(group: Group) -> None:
        result = serve(dist.broadcast, x, group, {"root": root})
        if root != channel.rank:
            x[...] = result

    return channel.run((f"broadcast(src={src})", _name_of(x.dtype), x.shape), x.shape, move, sync)


def all_gather(channel: Channel, out: Any, tensor: Any, sync: bool) -> Task:
    x, room = readable("all_gather", tensor), _room("all_gather", out, len(channel.ranks))
    call = ("all_gather", _name_of(x.dtype), None)
    return channel.run(call, x.shape, lambda group: _store("all_gather", room, group.gather(x, group.shapes)), sync)


def all_gather_object(channel: Channel, objects: list[Any], own: Any) -> None:
    try:
        x = np.frombuffer(pickle.dumps(own, pickle.HIGHEST_PROTOCOL), np.uint8)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise CommunicationError(f"all_gather_object: the object cannot be pickled: {error}") from None

    def move(group: Group) -> None:
        objects.extend([pickle.loads(part.data) for part in group.gather(x, group.shapes)])

    channel.run(("all_gather_object", "", None), x.shape, move, True)


def _exchange(group: Group, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each member's note lists the shapes that it sends."""
    notes: Sequence[Any] = group.shapes
    return group.exchange(parts, [shapes[group.comm.rank] for shapes in notes])


def alltoall(
    channel: Channel,
    caller: str,
    out: Any,
    given: Any,
    sync: bool,
    out_sizes: Sequence[int] | None = None,
    in_sizes: Sequence[int] | None = None,
) -> Task:
    count = len(channel.ranks)
    parts, room = _parts(caller, given, count, in_sizes), _room(caller, out, count, out_sizes)
    call, note = (caller, _name_of(parts[0].dtype), None), [part.shape for part in parts]
    return channel.run(call, note, lambda group: _store(caller, room, _exchange(group, parts)), sync)


def gather(channel: Channel, tensor: Any, out: Any, dst: int, sync: bool) -> Task:
    x, root, count = readable("gather", tensor), place_of("gather", channel, dst), len(channel.ranks)
    is_root = root == channel.rank
    if is_root and out is None:
        raise CommunicationError(f"gather: the results land in gather_list, so rank {dst} must give one")
    room = _room("gather", out, count) if is_root else []
    parts = [x if member == root else np.empty(0, x.dtype) for member in range(count)]

    def move(group: Group) -> None:
        received = _exchange(group, parts)
        if is_root:
            _store("gather", room, received)

    return channel.run((f"gather(dst={dst})", _name_of(x.dtype), None), [part.shape for part in parts], move, sync)


def scatter(channel: Channel, tensor: Any, given: Any, src: int, sync: bool) -> Task:
    x, root, count = writable("scatter", tensor), place_of("scatter", channel, src), len(channel.ranks)
    parts = _parts("scatter", given, count) if root == channel.rank else [np.empty(0, x.dtype)] * count
    call, note = (f"scatter(src={src})", _name_of(parts[0].dtype), None), [part.shape for part in parts]
    return channel.run(call, note, lambda group: _store("scatter", [x], [_exchange(group, parts)[root]]), sync)


def reduce_scatter(channel: Channel, tensor: Any, given: Any, kind: str, sync: bool) -> Task:
    x, parts = writable("reduce_scatter", tensor), _parts("reduce_scatter", given, len(channel.ranks))
    call = _reduction("reduce_scatter", kind, parts[0].dtype, None)

    def move(group: Group) -> None:
        terms = _exchange(group, parts)
        if len({term.shape for term in terms}) > 1:
            raise CommunicationError(f"reduce_scatter: the ranks hand in the shapes {[term.shape for term in terms]}")
        if kind == "avg":
            total = combine([term.astype(wide(term.dtype), copy=False) for term in terms], "sum")
            return _store("reduce_scatter", [x], [np.asarray(total / len(terms), terms[0].dtype)])
        _store("reduce_scatter", [x], [combine(terms, kind)])

    return channel.run(call, [part.shape for part in parts], move, sync)


def barrier(channel: Channel, name: str = "barrier") -> None:
    channel.run((name, "", None), None, lambda group: None, True)


def wait(channel: Channel, tensor: Any) -> None:
    x = readable("wait", tensor)
    channel.worker.drain()
    for transfer in [transfer for transfer in channel.transfers if np.may_share_memory(transfer.tensor, x)]:
        transfer.wait()
