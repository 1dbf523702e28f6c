"""Collectives, launching and datasets, in the spelling of `paddle.distributed`."""

from . import cloud_utils, stream
from .auto_parallel.annotating import reshard, shard_op, shard_tensor
from .auto_parallel.checkpoints import load_group_sharded_model, save_group_sharded_model
from .auto_parallel.layers import split
from .auto_parallel.meshes import Partial, Placement, ProcessMesh, ReduceType, Replicate, Shard
from .auto_parallel.sharding import group_sharded_parallel
from .collectives.communication import (
    P2POp,
    all_gather,
    all_gather_object,
    all_reduce,
    alltoall,
    alltoall_single,
    barrier,
    batch_isend_irecv,
    broadcast,
    gather,
    irecv,
    isend,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
    wait,
)
from .collectives.gloo import gloo_barrier, gloo_init_parallel_env, gloo_release
from .collectives.groups import (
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
from .collectives.reductions import ReduceOp
from .collectives.values import dtensor_from_local, dtensor_to_local
from .datasets.datasets import BoxPSDataset, InMemoryDataset, QueueDataset, Slot
from .environment import ParallelEnv, ParallelMode
from .errors import CollectiveTimeout, CommunicationError, RankFailed
from .launch import launch
from .ps.entries import CountFilterEntry, ProbabilityEntry, ShowClickEntry
from .ps.training import Training, load_checkpoint, train_from_dataset
from .spawning import spawn

__all__ = [
    "BoxPSDataset",
    "CollectiveTimeout",
    "CommunicationError",
    "CountFilterEntry",
    "Group",
    "InMemoryDataset",
    "P2POp",
    "ParallelEnv",
    "ParallelMode",
    "Partial",
    "Placement",
    "ProcessMesh",
    "ProbabilityEntry",
    "QueueDataset",
    "RankFailed",
    "ReduceOp",
    "ReduceType",
    "Replicate",
    "Shard",
    "ShowClickEntry",
    "Slot",
    "Training",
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
    "dtensor_from_local",
    "dtensor_to_local",
    "gather",
    "get_backend",
    "get_group",
    "get_rank",
    "get_world_size",
    "gloo_barrier",
    "gloo_init_parallel_env",
    "gloo_release",
    "group_sharded_parallel",
    "init_parallel_env",
    "irecv",
    "is_initialized",
    "isend",
    "launch",
    "load_group_sharded_model",
    "load_checkpoint",
    "new_group",
    "recv",
    "reduce",
    "reduce_scatter",
    "reshard",
    "save_group_sharded_model",
    "scatter",
    "send",
    "shard_op",
    "shard_tensor",
    "spawn",
    "split",
    "stream",
    "train_from_dataset",
    "wait",
]
