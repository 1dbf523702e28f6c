"""MPI ranks agree on each collective before any data moves, and find out together when they never will.

A rank sends each member of its group a note that names the op and its tensor's shape. Notes between two ranks arrive
in order, so the n-th ones belong together. A rank that waits long, or has finished, tells rank 0, which judges.
"""

import os
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..sim import Deadlock
from . import messages

_NOTE, _STANDING, _END, _PARCEL = 1, 2, 3, 4
_PATIENCE_SECONDS = 0.25
_EAGER_POLLS = 200


class Standing(NamedTuple):
    """Where a rank is. One that has finished has no group."""

    notes_sent: Mapping[int, int]
    group: Sequence[int] = ()
    key: str = ""
    description: str = ""
    parcels_sent: Mapping[int, int] = {}
    parcels_taken: int | None = None
    """If it waits for a parcel: how many it has had from the one member of its group, or from all if that is
    the rank itself."""


def is_stuck(standings: Mapping[int, Standing]) -> bool:
    """Whether no rank can leave where it is. Old news does no harm: some rank would have had to move first."""

    def has_come(peer: int, rank: int) -> bool:
        theirs, own = standings[peer], standings[rank]
        if own.parcels_taken is not None:
            senders = standings.values() if peer == rank else [theirs]
            return sum(each.parcels_sent.get(rank, 0) for each in senders) > own.parcels_taken
        lead = theirs.notes_sent.get(rank, 0) - own.notes_sent[peer]
        return lead > 0 or (
            lead == 0 and (theirs.parcels_taken is not None or rank not in theirs.group or theirs.key == own.key)
        )

    waiting = [rank for rank, standing in standings.items() if standing.group]
    return bool(waiting) and not any(all(has_come(peer, rank) for peer in standings[rank].group) for rank in waiting)


def wait_until(is_done: Callable[[], Any]) -> None:
    """MPI's own waiting spins, which starves the others where ranks outnumber cores."""
    polls = 0
    while not is_done():
        polls += 1
        if polls < _EAGER_POLLS:
            os.sched_yield()
        else:
            time.sleep(min(polls * 1e-6, 2e-3))


class Meetings:
    def __init__(self, world: Any) -> None:
        self.comm, self.rank = world.Dup(), world.rank
        self.sent = Counter[int]()
        self.sending: list[Any] = []
        self.standings: dict[int, Standing] = {}
        self.parcels_sent, self.parcels_taken = Counter[int](), Counter[int]()
        self.parcels: dict[tuple[int, Any], Any] = {}
        self.mail = deque[tuple[int, Any]]()
        """Parcels without a key, with their senders, as they came."""

    def post(self, peer: int, key: Any, value: Any) -> None:
        self.parcels_sent[peer] += 1
        data = np.frombuffer(pickle.dumps((self.rank, key, value), pickle.HIGHEST_PROTOCOL), np.uint8)
        self._keep(self.comm.Isend(messages.message(data), peer, _PARCEL))

    def _take_parcel(self, peer: int | None) -> tuple[int, Any, Any] | None:
        """The sender, key and value of one that has come. Unlike a note, it may be of any size."""
        from mpi4py import MPI

        status = MPI.Status()
        found = self.comm.Improbe(MPI.ANY_SOURCE if peer is None else peer, _PARCEL, status)
        if not found:
            return None
        data = np.empty(status.Get_elements(MPI.BYTE), np.uint8)
        found.Recv(messages.message(data))
        return pickle.loads(data.data)

    def collect(self, peer: int, key: Any, description: str) -> Any:
        """What the peer posted under this key. Others that arrive first are kept."""
        self._await_parcel(peer, lambda: (peer, key) in self.parcels, description)
        return self.parcels.pop((peer, key))

    def collect_mail(self, peer: int | None, description: str) -> tuple[int, Any]:
        """The sender and the oldest parcel without a key, from the peer or from anyone."""

        def senders() -> list[bool]:
            return [peer in (None, sender) for sender, _ in self.mail]

        self._await_parcel(peer, lambda: any(senders()), description)
        found = self.mail[index := senders().index(True)]
        del self.mail[index]
        return found

    def _await_parcel(self, peer: int | None, is_here: Callable[[], bool], description: str) -> None:
        start, told = time.monotonic(), None

        def has_arrived() -> bool:
            nonlocal told
            while not is_here() and (parcel := self._take_parcel(peer)):
                sender, key, value = parcel
                self.parcels_taken[sender] += 1
                if key is None:
                    self.mail.append((sender, value))
                else:
                    self.parcels[sender, key] = value
            if is_here():
                return True
            taken = self.parcels_taken.total() if peer is None else self.parcels_taken[peer]
            if told != taken and time.monotonic() - start > _PATIENCE_SECONDS:
                told = taken
                self._send(self._standing([self.rank if peer is None else peer], "", description, told), 0, _STANDING)
            if told is not None and self.rank == 0:
                self._judge()
            return False

        wait_until(has_arrived)

    def _standing(
        self, group: Sequence[int] = (), key: str = "", description: str = "", taken: int | None = None
    ) -> Standing:
        return Standing(dict(self.sent), group, key, description, dict(self.parcels_sent), taken)

    def meet(self, group: Sequence[int], key: str, note: Any, describe: Callable[[], str]) -> list[Any]:
        """Every member's note, once all of them wait with the same key."""
        notes, start, has_told = {self.rank: (key, note)}, time.monotonic(), False
        self.sent.update(group)
        for peer in group:
            if peer != self.rank:
                self._send((key, note), peer, _NOTE)

        def have_met() -> bool:
            nonlocal has_told
            for peer in group:
                if peer not in notes and (message := self.comm.improbe(peer, _NOTE)):
                    notes[peer] = message.recv()
            if len(notes) == len(group) and all(other == key for other, _ in notes.values()):
                return True
            if not has_told and time.monotonic() - start > _PATIENCE_SECONDS:
                has_told = True
                self._send(self._standing(group, key, describe()), 0, _STANDING)
            if has_told and self.rank == 0:
                self._judge()
            return False

        wait_until(have_met)
        return [notes[peer][1] for peer in group]

    def finish(self) -> None:
        """Returns once all ranks have finished."""
        self._send(self._standing(), 0, _STANDING)
        if self.rank == 0:
            wait_until(self._judge)
            for peer in range(self.comm.size):
                self._send(None, peer, _END)
        wait_until(lambda: self.comm.iprobe(0, _END))
        self.comm.recv(source=0, tag=_END)
        wait_until(lambda: all(request.Test() for request in self.sending))
        self.comm.Free()

    def _send(self, value: Any, peer: int, tag: int) -> None:
        self._keep(self.comm.isend((self.rank, value) if tag == _STANDING else value, peer, tag))

    def _keep(self, request: Any) -> None:
        if len(self.sending) > 4 * self.comm.size:
            self.sending = [earlier for earlier in self.sending if not earlier.Test()]
        self.sending.append(request)

    def _judge(self) -> bool:
        """Whether all ranks have finished. Raises `Deadlock` if they never will."""
        is_news = False
        while message := self.comm.improbe(tag=_STANDING):
            rank, standing = message.recv()
            self.standings[rank], is_news = standing, True
        if not is_news or len(self.standings) < self.comm.size:
            return False
        waiting = {rank: standing.description for rank, standing in self.standings.items() if standing.group}
        if is_stuck(self.standings):
            raise Deadlock(waiting, self.comm.size)
        return not waiting
