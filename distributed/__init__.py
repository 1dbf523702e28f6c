"""Collectives, launching and datasets, in the spelling of `paddle.distributed`."""

from . import cloud_utils, stream
from .communication import (
    P2POp,
    all_gather,
    all_gather_object,
    all_reduce,
    alltoall,
    alltoall_single,
    barrier,
    batch_isend_irecv,
    broadcast,
    irecv,
    isend,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
    wait,
)
from .datasets import BoxPSDataset, InMemoryDataset, QueueDataset, Slot
from .environment import ParallelEnv, ParallelMode
from .errors import CollectiveTimeout, CommunicationError, RankFailed
from .gloo import gloo_barrier, gloo_init_parallel_env, gloo_release
from .groups import (
    Group,
    destroy_process_group,
    get_backend,
    get_group,
    get_rank,
    get_world_size,
    init_parallel_env,
    is_initialized,
    new_group,
)
from .launch import launch
from .reductions import ReduceOp
from .spawning import spawn

__all__ = [
    "BoxPSDataset",
    "CollectiveTimeout",
    "CommunicationError",
    "Group",
    "InMemoryDataset",
    "P2POp",
    "ParallelEnv",
    "ParallelMode",
    "QueueDataset",
    "RankFailed",
    "ReduceOp",
    "Slot",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "alltoall",
    "alltoall_single",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "cloud_utils",
    "destroy_process_group",
    "get_backend",
    "get_group",
    "get_rank",
    "get_world_size",
    "gloo_barrier",
    "gloo_init_parallel_env",
    "gloo_release",
    "init_parallel_env",
    "irecv",
    "is_initialized",
    "isend",
    "launch",
    "new_group",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
    "spawn",
    "stream",
    "wait",
]
