"""The collectives and transfers. Results land in the arguments; `src`, `dst` and `peer` are global ranks.

Each returns a task, or None on a rank that is not in the group.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import stream
from ..errors import CommunicationError
from . import arrays, values
from .groups import Group, channel_for, group_for
from .reductions import ReduceOp
from .tasks import Task


def all_reduce(tensor: Any, op: int = ReduceOp.SUM, group: Group | None = None, sync_op: bool = True) -> Task | None:
    """Every member's tensor becomes the reduction of them all."""
    return stream.all_reduce(tensor, op, group, sync_op)


def reduce(
    tensor: Any, dst: int, op: int = ReduceOp.SUM, group: Group | None = None, sync_op: bool = True
) -> Task | None:
    """Only the tensor of `dst` changes."""
    return stream.reduce(tensor, dst, op, group, sync_op)


def broadcast(tensor: Any, src: int, group: Group | None = None, sync_op: bool = True) -> Task | None:
    """Every member's tensor becomes that of the global rank `src`."""
    return stream.broadcast(tensor, src, group, sync_op)


def all_gather(tensor_list: list[Any], tensor: Any, group: Group | None = None, sync_op: bool = True) -> Task | None:
    """An empty list gains each member's tensor; the tensors of a full one are overwritten."""
    return stream.all_gather(tensor_list, tensor, group, sync_op)


def all_gather_object(object_list: list[Any], obj: Any, group: Group | None = None) -> None:
    """Appends each member's object, which travels as a pickle."""
    if channel := channel_for("all_gather_object", group):
        arrays.all_gather_object(channel, object_list, obj)


def gather(
    tensor: Any, gather_list: list[Any] | None = None, dst: int = 0, group: Group | None = None, sync_op: bool = True
) -> Task | None:
    """As `all_gather`, but only the global rank `dst` receives, and the others need no list."""
    return stream.gather(tensor, gather_list, dst, group, sync_op)


def scatter(
    tensor: Any,
    tensor_list: Sequence[Any] | None = None,
    src: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task | None:
    """Member i's tensor becomes the i-th of the list of the global rank `src`."""
    return stream.scatter(tensor, tensor_list, src, group, sync_op)


def reduce_scatter(
    tensor: Any, tensor_list: Sequence[Any], op: int = ReduceOp.SUM, group: Group | None = None, sync_op: bool = True
) -> Task | None:
    """Member i's tensor becomes the reduction of every member's i-th tensor."""
    return stream.reduce_scatter(tensor, tensor_list, op, group, sync_op)


def alltoall(
    out_tensor_list: list[Any], in_tensor_list: Sequence[Any], group: Group | None = None, sync_op: bool = True
) -> Task | None:
    """Each member sends its i-th tensor to member i, and receives one from each."""
    return stream.alltoall(out_tensor_list, in_tensor_list, group, sync_op)


def alltoall_single(
    out_tensor: Any,
    in_tensor: Any,
    in_split_sizes: Sequence[int] | None = None,
    out_split_sizes: Sequence[int] | None = None,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task | None:
    """The sizes count rows. By default the parts are equal."""
    return stream.alltoall_single(out_tensor, in_tensor, out_split_sizes, in_split_sizes, group, sync_op)


def barrier(group: Group | None = None) -> None:
    """Wait until every member has called this."""
    if channel := group_for("barrier", group).channel:
        arrays.barrier(channel)


def wait(tensor: Any, group: Group | None = None, use_calc_stream: bool = True) -> None:
    """Waits for the group's started collectives, and for its transfers of this tensor."""
    if values.is_value(tensor):
        values.wait(tensor)
    elif channel := group_for("wait", group).channel:
        arrays.wait(channel, tensor)


def send(tensor: Any, dst: int = 0, group: Group | None = None, sync_op: bool = True) -> Task | None:
    """Send the tensor to the global rank `dst`."""
    return stream.send(tensor, dst, group, sync_op)


def recv(tensor: Any, src: int = 0, group: Group | None = None, sync_op: bool = True) -> Task | None:
    """Receive into the tensor from the global rank `src`."""
    return stream.recv(tensor, src, group, sync_op)


def isend(tensor: Any, dst: int, group: Group | None = None) -> Task | None:
    """Start to send, and give a task with `wait()`."""
    return stream.send(tensor, dst, group, sync_op=False)


def irecv(tensor: Any, src: int | None = None, group: Group | None = None) -> Task | None:
    """Start to receive, and give a task with `wait()`."""
    if src is None:
        raise CommunicationError("irecv: src must name the rank that sends")
    return stream.recv(tensor, src, group, sync_op=False)


@dataclass(eq=False)
class P2POp:
    """One transfer of a batch. `op` is `isend` or `irecv`."""

    op: Callable[..., Task | None]
    tensor: Any
    peer: int
    group: Group | None = None

    def __post_init__(self) -> None:
        if self.op not in (isend, irecv):
            raise CommunicationError(f"P2POp: op must be isend or irecv, not {getattr(self.op, '__name__', self.op)}")


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Task]:
    """Starts all of the transfers, so that their order cannot make the ranks wait for each other."""
    if not isinstance(p2p_op_list, list | tuple) or not all(isinstance(entry, P2POp) for entry in p2p_op_list):
        raise CommunicationError("batch_isend_irecv takes a list of P2POp")
    return [task for entry in p2p_op_list if (task := entry.op(entry.tensor, entry.peer, entry.group))]
