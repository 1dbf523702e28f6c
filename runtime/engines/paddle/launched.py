"""This process as one rank of a job that `paddle.distributed.launch`, `mpiexec` or `srun` started."""

import importlib.util
import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ....dialects.errors import PirkitError
from ....formats.paddle.job.description import PaddleJob
from ...launcher import Launch
from ..processes import mpi_world
from ..ranks import LaunchedRanks
from .rank import ON_LOOPBACK, Assignment, PaddleRank
from .store import HOST, serving_store_apart

_DEVICE_SETTINGS = (
    "FLAGS_selected_gpus",
    "PADDLE_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)


class JoinedRanks(LaunchedRanks):
    """`job_in` gives the job and its folder. What it enters on the stack lasts until they close."""

    def __init__(self, label: str, launch: Launch, job_in: Callable[[ExitStack], tuple[PaddleJob, Path]]) -> None:
        with ExitStack() as stack:
            job, folder = job_in(stack)
            host, port = _meet(launch, job.mesh.size, stack)
            if _is_loopback(host):
                os.environ.update(ON_LOOPBACK | os.environ)
            device = next((int(text) for key in _DEVICE_SETTINGS if (text := os.environ.get(key, "")).isdecimal()), 0)
            rank = PaddleRank(Assignment(label, folder, job, launch.rank, device, (host, port)))
            rank.all_gather(None)  # or a rank that fails next could leave another waiting in gloo's set-up
            super().__init__(rank, launch.rank, job.mesh.size, rank.all_gather)
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        with self._cleanup:
            super().close()


def _meet(launch: Launch, count: int, stack: ExitStack) -> tuple[str, int]:
    """The address of the store, which rank 0 serves."""
    if address := os.environ.get("PADDLE_MASTER", ""):
        host, _, port = address.rpartition("://")[2].rpartition(":")
        if not host or not port.isdecimal():
            raise PirkitError(f"the environment variable PADDLE_MASTER is {address!r}, but must be HOST:PORT")
        return host, _serve(host, int(port), stack) if launch.rank == 0 else int(port)
    if count == 1:
        return HOST, _serve(HOST, 0, stack)
    world = mpi_world() if importlib.util.find_spec("mpi4py") else None
    if world is None or world.size != count:
        advice = "set PADDLE_MASTER to HOST:PORT, a free port on the machine of rank 0"
        raise PirkitError(f"the ranks cannot find each other through MPI here; {advice}")
    machines = world.allgather(socket.gethostname())
    host = HOST if len(set(machines)) == 1 else machines[0]
    return host, world.bcast(_serve(host, 0, stack) if launch.rank == 0 else None)


def _serve(host: str, port: int, stack: ExitStack) -> int:
    try:
        return stack.enter_context(serving_store_apart(host, port))
    except OSError as error:
        raise PirkitError(f"rank 0 cannot listen on {host}:{port}, where the ranks meet: {error}") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except OSError as error:
        raise PirkitError(f"cannot find {host}, where the ranks meet: {error}") from None
