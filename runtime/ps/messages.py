"""What the ranks of a job tell each other, and a rank's end of the line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import func

from ...dialects.define.definition import dist
from ...dialects.ps.job import PARTY_B, SERVER, TRAINER, PsJob, ranks_of
from ..interpreter import Request, Step
from ..rank import Tensors, collective_stats
from ..transfers import Mail


class Rows(NamedTuple):
    """Values for distinct ids, in rising order of id."""

    ids: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Pull:
    """Asks for dense state, or for a table's rows, once `after` of the trainer's pushes have been applied."""

    names: Sequence[str]
    after: int
    table: str = ""
    ids: np.ndarray | None = None


@dataclass
class Push:
    """A rank's part of an update."""

    step: int = 0
    """How many steps the trainer has made."""
    dense: Tensors = field(default_factory=dict)
    sparse: dict[str, Rows] = field(default_factory=dict)
    counts: list[tuple[str, Rows]] = field(default_factory=list)
    """For a table that grows: each id's sightings, shows and clicks."""
    held: Tensors = field(default_factory=dict)
    """The rank's own state, when a checkpoint is due."""


@dataclass(frozen=True)
class Done:
    held: Tensors


@dataclass(frozen=True)
class Order:
    """The first server tells the others whose oldest pushes make the next update, and where to save after it."""

    trainers: Sequence[int]
    save_to: str = ""
    is_last: bool = False


@dataclass(frozen=True)
class Saved:
    folder: str


def _arrays(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, Pull | Push | Done | dict | list | tuple):
        fields = value if isinstance(value, dict | list | tuple) else vars(value)
        for item in fields.values() if isinstance(fields, dict) else fields:
            yield from _arrays(item)


class Role(NamedTuple):
    function: func.FuncOp
    ranks: range

    @property
    def name(self) -> str:
        return self.function.sym_name.data

    @property
    def kind(self) -> str:
        return SERVER if self.name == SERVER else "heter_worker" if self.name.startswith("worker_") else TRAINER


class Cast:
    """Which ranks run which function: the trainers, the other parts of their step, and then the servers."""

    def __init__(self, job: PsJob) -> None:
        self.roles, self.size = list[Role](), 0
        for function in filter(None, (*job.clients, job.server)):
            self.roles.append(Role(function, range(self.size, self.size + ranks_of(function))))
            self.size += ranks_of(function)
        self.clients = [role for role in self.roles if role.kind != SERVER]
        self.trainers = len(self.clients[0].ranks)
        self.servers = self.roles[-1].ranks if job.server else range(0)

    def role(self, rank: int) -> Role:
        return next(role for role in self.roles if rank in role.ranks)

    def title(self, rank: int) -> str:
        role = self.role(rank)
        name = role.kind if role.name in (SERVER, self.roles[0].name) else role.name
        return f"{'party B' if name == PARTY_B else name} {role.ranks.index(rank)} (rank {rank})"


class Line:
    """Sends and receives for one rank, and keeps the record of its step."""

    def __init__(self, cast: Cast, rank: int) -> None:
        self.cast, self.rank, self.role = cast, rank, cast.role(rank)
        self.index = self.role.ranks.index(rank)
        self.record: list[dict[str, Any]] = []

    def _note(self, kind: str, peer: int, body: Any) -> None:
        size = sum(array.nbytes for array in _arrays(body))
        self.record.append({"kind": kind, "axes": [self.cast.role(peer).kind], "group_size": 2, "bytes": size})

    def send(self, peer: int, body: Any) -> Step:
        self._note("send", peer, body)
        yield Mail(peer, body=body)

    def receive(self, peer: int | None, waiting_at: str) -> Step:
        """Gives the sender and what it sent."""
        sender, body = yield Mail(peer, waiting_at)
        self._note("recv", sender, body)
        return sender, body

    def relay(self, step: Step) -> Step:
        """Run a function's step, whose collectives are among the ranks of that function."""
        reply = None
        while True:
            try:
                request = step.send(reply)
            except StopIteration as end:
                return end.value
            if isinstance(request, Request):
                self.record += [collective_stats(request)] if request.op.DEFINITION is not dist.wait else []
                request = replace(request, group=tuple(self.role.ranks))
            reply = yield request

    def stats(self, state_bytes: int, peak_bytes: int) -> dict[str, Any]:
        """Ends the record of a step."""
        record, self.record = self.record, []
        return {"state_bytes": state_bytes, "peak_bytes": peak_bytes, "collectives": record, "role": self.role.kind}
