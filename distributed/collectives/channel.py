"""A group's communicator, with the checks that MPI leaves out.

Before any data moves, each member sends the others a note that names its call and its tensor. So calls that do not
belong together are an error, and a time-out knows who is missing. A rank's last note says that it has left.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np

from ...dialects.dist.placement import Mesh
from ...dialects.types import show_shape
from ...runtime.engines.mpi import collectives as mpi_collectives
from ...runtime.engines.mpi.collectives import Shape
from ...runtime.engines.mpi.meetings import wait_until
from ...runtime.engines.mpi.messages import message as mpi_message
from ..errors import CollectiveTimeout, CommunicationError
from .tasks import Task, Worker, seconds_of

COLLECTIVE, NEW_GROUP, _LABEL, _DATA = 1, 2, 3, 4
"""The tags of messages. The runtime's collectives use 0."""
_NOTES = (COLLECTIVE, NEW_GROUP, _LABEL)
_LABEL_BYTES = 1024
_DONE = Task()
_FIRST_POLLS = range(8)
"""Ranks that are in step meet within these, sooner than a wait with a deadline could be set up."""

Call = tuple[str, str, Shape | None]
"""What the members must agree on: the call, and where they matter its tensor's dtype and shape."""


def show_call(call: Call) -> str:
    name, dtype, shape = call
    return f"{name} of {'' if shape is None else show_shape(shape) + ' '}{dtype}" if dtype else name


def show_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


class Channel:
    """Members are known by their place in `ranks`; errors give their global rank."""

    def __init__(self, comm: Any, ranks: Sequence[int], seconds: float) -> None:
        self.comm, self.ranks, self.seconds = comm, list(ranks), seconds
        self.rank: int = comm.rank
        self.over = Mesh(("group",), (len(ranks),))
        self.peers = [place for place in range(len(ranks)) if place != self.rank]
        self.worker = Worker()
        self.transfers: dict[Transfer, None] = {}
        self.left: set[tuple[int, int]] = set()
        """The peers whose last note of a kind has come, with the kind."""
        self.is_closed = False
        self._sending = {kind: deque[Any]() for kind in _NOTES}
        """By kind, since the worker posts notes while the rank itself posts labels."""
        self._timed_out = ""

    def run(self, call: Call, note: Any, move: Callable[[mpi_collectives.Group], None], sync: bool) -> Task:
        """Once the members agree on the call, `move` gets the group with each one's note as its `shapes`."""

        def work() -> None:
            move(self.group(call, self.meet(call, note, self.peers, COLLECTIVE)))

        return self.start(call, work, sync)

    def start(self, call: Call, work: Callable[[], None], sync: bool) -> Task:
        """Do the work after that of all earlier calls."""
        if not sync:
            return self.worker.start(self.describe(call), work)
        self.worker.drain()
        work()
        return _DONE

    def group(self, call: Call, notes: Sequence[Any]) -> mpi_collectives.Group:
        return mpi_collectives.Group(self.comm, self.over, notes, lambda is_done: self.wait(is_done, call))

    def meet(self, call: Call, note: Any, peers: list[int], kind: int) -> list[Any]:
        """Every member's note, once those of `peers` have come and name the same call."""
        self.expect_in_step(call)
        for peer in peers:
            self.post((call, note), peer, kind)
        notes, missing, others = [note] * len(self.ranks), peers.copy(), {}
        for _ in _FIRST_POLLS:
            if self._hear(call, kind, missing, notes, others):
                break
        else:
            self.wait(partial(self._hear, call, kind, missing, notes, others), call, missing)
        if others:
            other = f"rank {self.ranks[min(others)]} calls {show_call(others[min(others)])}"
            raise CommunicationError(f"{self.describe(call)}: {other}")
        return notes

    def _hear(self, call: Call, kind: int, missing: list[int], notes: list[Any], others: dict[int, Call]) -> bool:
        """Take the notes that have come, and keep in `others` the calls that differ. Gives whether all have come."""
        for peer in missing.copy():
            if message := self.comm.improbe(peer, kind):
                if (heard := message.recv()) is not None:
                    theirs, notes[peer] = heard
                    if theirs != call:
                        others[peer] = theirs
                    missing.remove(peer)
                    continue
                self.left.add((peer, kind))
            if self.left and (peer, kind) in self.left:
                raise self.abandoned(call, peer)
        return not missing

    def expect_in_step(self, call: Call) -> None:
        """What comes late for a call that timed out would be taken for the next call's."""
        if self._timed_out:
            raise CommunicationError(f"{self.describe(call)}: the group is out of step since {self._timed_out}")

    def post(self, note: Any, peer: int, kind: int) -> None:
        sending = self._sending[kind]
        sending.append(self.comm.isend(note, peer, kind))
        while sending and sending[0].Test():
            sending.popleft()

    def wait(self, is_done: Callable[[], Any], call: Call, missing: Sequence[int] = ()) -> None:
        if is_done():
            return
        deadline = time.monotonic() + self.seconds
        wait_until(lambda: is_done() or (time.monotonic() > deadline and self._give_up(call, missing)))

    def _give_up(self, call: Call, missing: Sequence[int]) -> None:
        self._timed_out = f"{call[0]} timed out"
        raise self.timeout(call, self.seconds, missing)

    def describe(self, call: Call) -> str:
        return f"{show_call(call)} on rank {self.ranks[self.rank]} of the group {self.ranks}"

    def timeout(self, call: Call, seconds: float, missing: Sequence[int]) -> CollectiveTimeout:
        cause = f", waiting for {show_ranks([self.ranks[peer] for peer in missing])}" if missing else ""
        return CollectiveTimeout(f"{self.describe(call)} timed out after {seconds:g} s{cause}")

    def abandoned(self, call: Call, peer: int) -> CommunicationError:
        cause = f"rank {self.ranks[peer]} has finished, or has destroyed the group"
        return CommunicationError(f"{self.describe(call)} can never complete: {cause}")

    def close(self) -> None:
        """Tell the others that no more calls will come."""
        if not self.is_closed:
            self.worker.stop()
            self.is_closed = True
            for peer in range(len(self.ranks)):
                for kind in _NOTES:
                    self.post(None, peer, kind)

    def release(self) -> bool:
        """Free the communicator if all members have closed it, and say whether they have."""
        for transfer in list(self.transfers):
            with contextlib.suppress(*[CommunicationError] * bool(self._timed_out)):  # that was raised already
                transfer.is_completed()
        receiving = {transfer.peer for transfer in self.transfers if isinstance(transfer, Receiving)}
        awaited = {(peer, kind) for peer in range(len(self.ranks)) for kind in _NOTES} - self.left
        for peer, kind in awaited - {(peer, _LABEL) for peer in receiving}:
            if message := self.comm.improbe(peer, kind):
                if (note := message.recv()) is None:
                    self.left.add((peer, kind))
                elif kind == _LABEL:
                    sent = f"rank {self.ranks[peer]} sent {note[1]} {note[0]} elements"
                    raise CommunicationError(f"{sent} that rank {self.ranks[self.rank]} never received")
        if awaited or self.transfers or not all(request.Test() for own in self._sending.values() for request in own):
            return False
        self.comm.Free()
        return True


class Transfer(Task):
    """One tensor between two ranks. A label with its dtype and size goes ahead of it."""

    def __init__(self, channel: Channel, name: str, tensor: np.ndarray, peer: int) -> None:
        self.channel, self.tensor, self.peer = channel, tensor, peer
        self.call: Call = (name, str(tensor.dtype), tensor.shape)
        self.label = (self.call[1], tensor.size)
        self._error: CommunicationError | None = None
        channel.expect_in_step(self.call)
        channel.transfers[self] = None

    def advance(self) -> bool:
        raise NotImplementedError

    def is_completed(self) -> bool:
        if self in self.channel.transfers:
            try:
                if not self.advance():
                    return False
            except CommunicationError as error:
                self._error = error
            del self.channel.transfers[self]
        if self._error:
            raise self._error
        return True

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        if not timeout:
            self.channel.wait(self.is_completed, self.call, [self.peer])
            return True
        seconds = seconds_of(timeout)
        deadline = time.monotonic() + seconds
        wait_until(lambda: self.is_completed() or time.monotonic() > deadline)
        if not self.is_completed():
            raise self.channel.timeout(self.call, seconds, [self.peer])
        return True


class Sending(Transfer):
    def __init__(self, channel: Channel, tensor: np.ndarray, peer: int) -> None:
        super().__init__(channel, f"send(dst={channel.ranks[peer]})", tensor, peer)
        channel.post(self.label, peer, _LABEL)
        self._request = channel.comm.Isend(mpi_message(tensor), peer, _DATA)

    def advance(self) -> bool:
        return self._request.Test()


class Receiving(Transfer):
    def __init__(self, channel: Channel, tensor: np.ndarray, peer: int) -> None:
        super().__init__(channel, f"recv(src={channel.ranks[peer]})", tensor, peer)
        self._room = tensor if tensor.flags.c_contiguous else np.empty(tensor.shape, tensor.dtype)
        self._labelling = channel.comm.irecv(_LABEL_BYTES, peer, _LABEL)
        self._request = channel.comm.Irecv(mpi_message(self._room), peer, _DATA)

    def advance(self) -> bool:
        if self._labelling and not self._read_label():
            return False
        if not self._request.Test():
            return False
        if self._room is not self.tensor:
            self.tensor[...] = self._room
        return True

    def _read_label(self) -> bool:
        channel, peer = self.channel, self.peer
        has_left = (peer, _LABEL) in channel.left
        has_come, label = self._labelling.test()
        if label is None and (has_come or has_left):
            channel.left.add((peer, _LABEL))
            for request in filter(None, (self._labelling, self._request)):
                request.Cancel()
                request.Wait()
            raise channel.abandoned(self.call, peer)
        if label is not None and label != self.label:
            with contextlib.suppress(RuntimeError):  # MPI's own error, if the tensor is too long
                channel.wait(self._request.Test, self.call)
            sent = f"rank {channel.ranks[peer]} sent {label[1]} {label[0]} elements"
            raise CommunicationError(f"{channel.describe(self.call)}: {sent}")
        return has_come
