"""Simulated ranks: they take turns in one process, and meet only in collectives."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects import func

from ...analysis.liveness import Lifetimes
from ...dialects.define.context import KernelContext, enter_context
from ...dialects.define.definition import dist
from ...dialects.dist.ops import COLLECTIVES
from ...dialects.dist.program import is_local, mesh_of
from ...dialects.errors import PirkitError
from ...dialects.ir.places import describe
from ...dialects.ps.job import ranks_of
from ..interpreter import CannotRun, Request, Step
from ..rank import InterpretedRank, RankResult, Tensors
from ..transfers import Mail, Note, Transfer
from .ranks import Ranks, Shards


class Deadlock(PirkitError):
    """Ranks wait at collectives that the rest of their groups never reach."""

    def __init__(self, waiting: Mapping[int, str], ranks: int) -> None:
        lines = [
            f"\n  rank {r} waits at {waiting[r]}" if r in waiting else f"\n  rank {r} has finished"
            for r in range(ranks)
        ]
        super().__init__("deadlock:" + "".join(lines[:16]) + f"\n  and {ranks - 16} more" * (ranks > 16))
        self.waiting, self.ranks = waiting, ranks

    def __reduce__(self) -> tuple[Any, ...]:
        return Deadlock, (self.waiting, self.ranks)


def waiting_at(request: Request) -> str:
    return f"{describe(request.op)} over {request.op['over']}"


def signature(request: Request) -> str:
    """What the ranks of a group must have in common for their collectives to be one."""
    return f"{request.op.name} {dict(request.op.call.attributes)} {request.tensor.dtype} {request.tensor.ndim}"


def blame(error: PirkitError, rank: int, count: int) -> PirkitError:
    return error if count == 1 or isinstance(error, CannotRun) else PirkitError(f"rank {rank}: {error}")


def group_of(function: func.FuncOp, rank: int, request: Request) -> tuple[int, ...]:
    if not is_local(function) and mesh_of(function).size > 1:
        raise PirkitError(f"{describe(request.op)}: collectives run only in a function that is marked local")
    return request.group or mesh_of(function).group(rank, request.op["over"])


def _agree(a: Request, b: Request) -> bool:
    return a.op is b.op or signature(a) == signature(b)


def _serve(requests: Sequence[Request], position: int) -> np.ndarray:
    op = requests[0].op
    enter_context(KernelContext(op["over"].coordinates(position)))
    try:
        return np.array(COLLECTIVES[op.DEFINITION]([request.tensor for request in requests], **op.call.attributes))
    except ValueError as error:
        raise PirkitError(f"{describe(op)}: {error}") from None


class _Post:
    """Holds what was sent until it is received."""

    def __init__(self) -> None:
        self.letters: dict[tuple[int, int, object], np.ndarray] = {}
        self.receiving: dict[int, Transfer] = {}

    def handle(self, rank: int, transfer: Transfer) -> list[tuple[int, np.ndarray | None]]:
        """The ranks that can go on, with their replies."""
        woken: list[tuple[int, np.ndarray | None]] = []
        if transfer.tensor is None:
            self.receiving[rank] = transfer
        else:
            self.letters[rank, transfer.peer, transfer.key] = transfer.tensor.copy()
            woken.append((rank, None))
        receiver = rank if transfer.tensor is None else transfer.peer
        if (wanted := self.receiving.get(receiver)) and (
            address := (wanted.peer, receiver, wanted.key)
        ) in self.letters:
            del self.receiving[receiver]
            woken.append((receiver, self.letters.pop(address)))
        return woken


class _Mailboxes:
    def __init__(self, count: int) -> None:
        self.boxes = [deque[tuple[int, Any]]() for _ in range(count)]
        self.receiving: dict[int, Mail] = {}

    def handle(self, rank: int, mail: Mail) -> list[tuple[int, Any]]:
        """The ranks that can go on, with their replies."""
        receiver, woken = rank, list[tuple[int, Any]]()
        if mail.body is None or mail.peer is None:
            self.receiving[rank] = mail
        else:
            receiver, woken = mail.peer, [(rank, None)]
            self.boxes[receiver].append((rank, mail.body))
        box, wanted = self.boxes[receiver], self.receiving.get(receiver)
        for index, (sender, body) in enumerate(box if wanted else ()):
            if wanted and wanted.peer in (None, sender):
                del box[index], self.receiving[receiver]
                return [*woken, (receiver, (sender, body))]
        return woken


class SimulatedRanks(Ranks):
    """A call that fails or is interrupted leaves the state as it was."""

    def __init__(self, function: func.FuncOp, load: Sequence[str] = ()) -> None:
        lifetimes = Lifetimes(function.body.block)
        self._function = function
        self._ranks = [InterpretedRank(function, lifetimes, rank) for rank in range(ranks_of(function))]

    def load(self, state: Sequence[Shards]) -> None:
        for rank, own in zip(self._ranks, state, strict=True):
            rank.state = rank.state | {name: np.asarray(shard) for name, shard in own.items()}

    def run(self, inputs: Sequence[Tensors], seed: int, steps: range) -> list[RankResult]:
        before = [rank.state for rank in self._ranks]
        running = [rank.steps(own, seed, steps) for rank, own in zip(self._ranks, inputs, strict=True)]
        try:
            return take_turns(running, self._function)
        except BaseException:
            for rank, state in zip(self._ranks, before):
                rank.state = state
            raise

    def read(self, names: Sequence[str]) -> list[Tensors]:
        return [rank.read(names) for rank in self._ranks]

    def close(self) -> None:
        self._ranks = []


def take_turns(
    ranks: Sequence[Step],
    function: func.FuncOp,
    chance: "np.random.Generator | None" = None,
    on_note: Callable[[Any], None] = lambda note: None,
) -> list[Any]:
    """What each rank returns. With `chance`, that picks the next of the ranks that can go on."""
    count = len(ranks)
    ready: deque[tuple[int, Any]] = deque((rank, None) for rank in range(count))
    waiting: dict[int, Request] = {}
    finished: dict[int, Any] = {}
    post, mailboxes = _Post(), _Mailboxes(count)
    while ready:
        if chance is not None:
            ready.rotate(int(chance.integers(len(ready))))
        rank, reply = ready.popleft()
        try:
            request = ranks[rank].send(reply)
            while isinstance(request, Note):  # it takes no turn, so watching a run does not change it
                on_note(request.value)
                request = next(ranks[rank])
        except StopIteration as end:
            finished[rank] = end.value
            continue
        except PirkitError as error:
            raise blame(error, rank, count) from error.__cause__
        if isinstance(request, Transfer | Mail):
            ready.extend(mailboxes.handle(rank, request) if isinstance(request, Mail) else post.handle(rank, request))
            continue
        if request.op.DEFINITION is dist.wait:  # simulated ranks finish a collective where it starts
            ready.appendleft((rank, request.tensor))
            continue
        waiting[rank] = request
        group = group_of(function, rank, request)
        if all(member in waiting and _agree(waiting[member], request) for member in group):
            requests = [waiting.pop(member) for member in group]
            ready.extend((member, _serve(requests, position)) for position, member in enumerate(group))
    receiving = {rank: each.description for rank, each in (post.receiving | mailboxes.receiving).items()}
    if waiting or receiving:
        raise Deadlock({rank: waiting_at(request) for rank, request in waiting.items()} | receiving, count)
    return [finished[rank] for rank in range(count)]
