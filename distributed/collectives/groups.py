"""The job's ranks, and groups of them."""

import itertools
import operator
import warnings
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

from ...dialects.dist.meshes import Grid
from ...dialects.dist.placement import Mesh
from ...dialects.errors import PirkitWarning
from ...runtime.launcher import launched_rank
from ..environment import ParallelEnv
from ..errors import CommunicationError
from . import session
from .channel import NEW_GROUP, Channel
from .tasks import seconds_of

_BACKENDS = (None, "mpi", "auto", "gloo", "nccl")
"""Paddle's names are accepted, so that its scripts run. The data always goes over MPI."""


class Group:
    """Some of the job's ranks. `rank` is this one's place among them, and -1 if it is no member."""

    backend = "MPI"

    def __init__(
        self, id: int, ranks: Sequence[int], channel: Channel | None = None, axes: tuple[Grid, Mesh] | None = None
    ) -> None:
        self.id, self.ranks, self.nranks = id, list(ranks), len(ranks)
        self.name = f"_default_pg{id or ''}"
        self.rank = self.ranks.index(get_rank()) if get_rank() in self.ranks else -1
        self.world_size = self.nranks if self.is_member() else -1
        self.channel = channel
        self.axes = axes
        """If it is a group of a `ProcessMesh`: that mesh, and the part of it along which the members lie."""

    def is_member(self) -> bool:
        return self.rank >= 0

    def get_group_rank(self, rank: int) -> int:
        return self.ranks.index(rank) if self.is_member() and rank in self.ranks else -1

    def get_global_rank(self, rank: int) -> int:
        return self.ranks[rank] if self.is_member() else -1

    def __repr__(self) -> str:
        return f"Group(id={self.id}, ranks={self.ranks}, rank={self.rank})"


_groups: dict[int, Group] = {}
_ids = itertools.count(1)


def is_initialized() -> bool:
    """Whether this rank has joined its job."""
    return 0 in _groups


def init_parallel_env(nccl_config: Any = None) -> Group:
    """Join the other ranks that `spawn`, `launch` or `mpiexec` started. Without them, this is a job of one rank.

    `nccl_config` tunes NCCL, and has no meaning over MPI.
    """
    if not is_initialized():
        environment = ParallelEnv()
        if launched_rank() is None and environment.world_size > 1:
            raise CommunicationError(
                f"init_parallel_env: PADDLE_TRAINERS_NUM is {environment.world_size}, but no MPI launcher started this "
                "process; use spawn, python -m pirkit.distributed.launch or mpiexec"
            )
        world = session.world()
        if world.size < environment.world_size:
            cause = f"{environment.world_size} ranks were started, but MPI sees {world.size}"
            raise CommunicationError(f"init_parallel_env: {cause}; the launcher must be that of mpi4py's MPI")
        channel = session.whole_channel("init_parallel_env", environment.pg_timeout / 1000)
        _groups[0] = Group(0, channel.ranks, channel)
    return _groups[0]


def get_rank(group: Group | None = None) -> int:
    """This rank's place in the group, by default in the whole job."""
    if group is not None:
        return group.rank
    return _groups[0].rank if is_initialized() else ParallelEnv().rank


def get_world_size(group: Group | None = None) -> int:
    """The number of ranks in the group, by default in the whole job."""
    if group is not None:
        return group.world_size
    return _groups[0].nranks if is_initialized() else ParallelEnv().world_size


def group_for(caller: str, group: Group | None) -> Group:
    """The group that a call on arrays means."""
    if not is_initialized():
        raise CommunicationError(f"{caller}: call init_parallel_env() first")
    if group is None:
        return _groups[0]
    if not isinstance(group, Group):
        raise CommunicationError(f"{caller}: group must be a Group from new_group, not {group!r}")
    if _groups.get(group.id) is not group:
        cause = "was destroyed" if group.id >= 0 else "was made before init_parallel_env(), or for a larger job"
        raise CommunicationError(f"{caller}: {group} {cause}")
    return group


def channel_for(caller: str, group: Group | None) -> Channel | None:
    """None, with a warning, on a rank that is no member."""
    group = group_for(caller, group)
    if group.channel is None:
        message = f"{caller} does nothing on rank {get_rank()}, which is not in the group {group.ranks}"
        warnings.warn(message, PirkitWarning, stacklevel=2)
    return group.channel


def new_group(
    ranks: Iterable[int] | None = None,
    backend: str | None = None,
    timeout: timedelta | float | None = None,
    nccl_comm_init_option: int = 0,
    nccl_config: Any = None,
) -> Group:
    """The ranks are sorted. Each member must call this; `timeout` is by default that of the whole job.

    The last two arguments tune NCCL, and have no meaning over MPI.
    """
    whole = group_for("new_group", None)
    try:
        members = whole.ranks if ranks is None else sorted(map(operator.index, ranks))
    except TypeError:
        raise CommunicationError(f"new_group: ranks must be a list of whole numbers, not {ranks!r}") from None
    if not members or len(set(members)) < len(members) or not set(members) <= set(whole.ranks):
        raise CommunicationError(f"new_group: {members} must be different ranks from 0 to {whole.nranks - 1}")
    if backend not in _BACKENDS:
        raise CommunicationError(f"new_group: there is no backend {backend!r}; the data goes over 'mpi'")
    if timeout is not None and not seconds_of(timeout) > 0:
        raise CommunicationError(f"new_group: the timeout must be positive, not {timeout}")
    return _ordered_group(members, timeout)


def _ordered_group(members: list[int], timeout: timedelta | float | None = None) -> Group:
    parent, channel = _groups[0].channel, None
    if parent and parent.rank in members:
        peers = [rank for rank in members if rank != parent.rank]
        parent.meet((f"new_group({members})", "", None), None, peers, NEW_GROUP)
        comm = parent.comm.Create_group(parent.comm.group.Incl(members))
        channel = session.open_channel(comm, members, parent.seconds if timeout is None else seconds_of(timeout))
    group = Group(next(_ids), members, channel)
    _groups[group.id] = group
    return group


def mesh_group(members: list[int], grid: Grid, over: Mesh) -> Group:
    """Before `init_parallel_env`, or if the job lacks some of its ranks, it serves only to build programs."""
    if not is_initialized() or max(grid.processes) >= get_world_size():
        return Group(-1, members, axes=(grid, over))
    group = next((group for group in _groups.values() if group.axes == (grid, over)), None) or _ordered_group(members)
    group.axes = grid, over
    return group


def get_group(id: int = 0) -> Group | None:
    """The group with this id; 0 is the whole job."""
    if id not in _groups:
        warnings.warn(f"there is no group {id}", PirkitWarning, stacklevel=2)
    return _groups.get(id)


def get_backend(group: Group | None = None) -> str:
    """The name of what carries the group's messages."""
    return group_for("get_backend", group).backend


def destroy_process_group(group: Group | None = None) -> None:
    """Destroying the whole job's group, which is the default, destroys every group."""
    group = group_for("destroy_process_group", group)
    for ended in [group] if group.id else list(_groups.values()):
        del _groups[ended.id]
        if ended.channel:
            ended.channel.close()
