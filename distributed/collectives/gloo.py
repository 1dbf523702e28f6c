"""Paddle's barrier for CPU processes. It goes over MPI if they are the ranks of a job, and else through rank 0."""

import time
from collections.abc import Callable

from ...runtime.launcher import launched_rank
from ..environment import ParallelEnv
from ..errors import CollectiveTimeout, CommunicationError
from ..launch.options import endpoint
from ..rendezvous import Address, Line, arrivals, connect, listen
from . import arrays, session
from .channel import show_ranks

_open: list[tuple[Callable[[], None], Callable[[], None]]] = []
"""How to pass the barrier and how to release it, if there is one."""


class _Star:
    """Rank 0 has a line to each other rank."""

    def __init__(self, rank: int, count: int, address: Address, seconds: float) -> None:
        self.rank, self.seconds, self.lines = rank, seconds, dict[int, Line]()
        if rank:
            self.lines[0] = connect(address, "gloo_init_parallel_env: rank 0", seconds)
            self.lines[0].say(rank=rank, count=count)
            self._hear("gloo_init_parallel_env")
            return
        with listen(address) as server:
            for line, greeting in arrivals(server, seconds):
                peer = greeting.get("rank")
                if greeting.get("count") != count or not isinstance(peer, int) or peer in self.lines:
                    line.say(error=f"gloo_init_parallel_env: rank 0 expects {count} ranks, each with its own rank_id")
                    line.close()
                    continue
                line.name, self.lines[peer] = f"gloo_barrier: rank {peer}", line
                if len(self.lines) == count - 1:
                    return self._say()
        self.release()
        raise self._timeout("gloo_init_parallel_env", [peer for peer in range(1, count) if peer not in self.lines])

    def barrier(self) -> None:
        if self.rank:
            self._say()
        self._hear("gloo_barrier")
        if not self.rank:
            self._say()

    def release(self) -> None:
        for line in self.lines.values():
            line.close()

    def _say(self) -> None:
        for line in self.lines.values():
            line.say()

    def _hear(self, caller: str) -> None:
        deadline = time.monotonic() + self.seconds
        if missing := [peer for peer, line in self.lines.items() if not line.hear(deadline - time.monotonic())]:
            self.release()
            _open.clear()
            raise self._timeout(caller, missing)

    def _timeout(self, caller: str, missing: list[int]) -> CollectiveTimeout:
        cause = f"timed out after {self.seconds:g} s, waiting for {show_ranks(sorted(missing))}"
        return CollectiveTimeout(f"{caller} on rank {self.rank} {cause}")


def gloo_init_parallel_env(rank_id: int, rank_num: int, server_endpoint: str) -> None:
    """Returns once all `rank_num` processes have called it. Outside an MPI job, rank 0 listens at the endpoint."""
    if not (isinstance(rank_id, int) and isinstance(rank_num, int) and 0 <= rank_id < rank_num):
        raise CommunicationError(f"gloo_init_parallel_env: there is no rank {rank_id!r} among {rank_num!r}")
    gloo_release()
    environment = ParallelEnv()
    seconds = environment.pg_timeout / 1000
    if launched_rank() is not None and rank_num == environment.world_size:
        channel = session.whole_channel("gloo_init_parallel_env", seconds)
        _open.append((lambda: arrays.barrier(channel, "gloo_barrier"), channel.close))
    elif rank_num == 1:
        _open.append((lambda: None, lambda: None))
    else:
        star = _Star(rank_id, rank_num, endpoint(server_endpoint), seconds)
        _open.append((star.barrier, star.release))


def gloo_barrier() -> None:
    """Wait for all the ranks that called `gloo_init_parallel_env`."""
    if not _open:
        raise CommunicationError("gloo_barrier: call gloo_init_parallel_env() first")
    _open[0][0]()


def gloo_release() -> None:
    """End what `gloo_init_parallel_env` began."""
    if _open:
        _open.pop()[1]()
