"""MPI's start and end in this process."""

import atexit
import faulthandler
import os
import sys
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

from ...runtime.engines.mpi.meetings import wait_until
from ...runtime.engines.processes import LOOPBACK, mpi_world, require_module
from ...runtime.launcher import launched_rank, launched_size
from ..environment import ParallelEnv, number_in
from ..errors import CollectiveTimeout
from .channel import Channel

_channels: list[Channel] = []


@cache
def world() -> Any:
    """MPI's world, started on first use."""
    require_module("mpi", "mpi4py")
    import mpi4py

    is_ours, finalize = "mpi4py.MPI" not in sys.modules, mpi4py.rc.finalize
    is_local = launched_rank() is None or _is_on_one_node()
    added = {key: value for key, value in LOOPBACK.items() if is_local and key not in os.environ}
    is_watched = is_ours and (launched_size() or 1) > 1
    os.environ.update(added)
    mpi4py.rc.finalize = False
    if is_watched:  # MPI's start waits for every rank, and lets no Python code run meanwhile
        faulthandler.dump_traceback_later(max(ParallelEnv().pg_timeout / 1000, 60), exit=True, file=2)
    try:
        found = mpi_world()
    finally:
        mpi4py.rc.finalize = finalize
        for key in added:
            del os.environ[key]
        if is_watched:
            faulthandler.cancel_dump_traceback_later()
    atexit.register(_end, is_ours, getattr(sys, "last_value", None))
    return found


def _is_on_one_node() -> bool:
    for setting in ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if setting in os.environ:
            return number_in(setting, 0) == launched_size()
    return "MPI_APPNUM" in os.environ  # the mark of mpiexec.gforker, which knows one machine only


def open_channel(comm: Any, ranks: Sequence[int], seconds: float) -> Channel:
    _release_closed()
    _channels.append(Channel(comm, ranks, seconds))
    return _channels[-1]


def whole_channel(caller: str, seconds: float) -> Channel:
    """A new channel between all ranks."""
    comm, request = world().Idup()
    deadline = time.monotonic() + seconds
    wait_until(lambda: request.Test() or time.monotonic() > deadline)
    if not request.Test():
        cause = f"timed out after {seconds:g} s: some rank has not called it"
        raise CollectiveTimeout(f"{caller} on rank {world().rank} {cause}")
    return open_channel(comm, range(comm.size), seconds)


def _release_closed() -> bool:
    for channel in _channels.copy():
        if channel.is_closed and channel.release():
            _channels.remove(channel)
    return not _channels


def finish() -> None:
    """Leave every group, and wait until the other members have. One that still needs this rank gets an error."""
    for channel in _channels:
        channel.close()
    wait_until(_release_closed)


def _end(is_ours: bool, earlier_error: BaseException | None) -> None:
    """A rank that failed must not wait for the others: it leaves MPI unfinished, and the launcher ends the job."""
    from mpi4py import MPI
    from mpi4py.run import set_abort_status

    if MPI.Is_finalized():
        return
    if getattr(sys, "last_value", None) is not earlier_error:
        return None if is_ours else set_abort_status(1)
    try:
        finish()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(1)  # an exit handler has no other way to change the status
    if is_ours:
        MPI.Finalize()
