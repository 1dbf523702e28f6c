"""The collectives with `use_calc_stream`, and with one tensor in place of a list of its rows' parts.

Each call goes to `values` if it is given IR values, and else to `arrays`. There is one stream, so `use_calc_stream`
changes nothing.
"""

from collections.abc import Sequence
from typing import Any

from .collectives import arrays, values
from .collectives.channel import Channel, Receiving, Sending
from .collectives.groups import Group, channel_for
from .collectives.reductions import ReduceOp, kind_of
from .collectives.tasks import Task
from .errors import CommunicationError

__all__ = [
    "all_gather",
    "all_reduce",
    "alltoall",
    "alltoall_single",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
]


def _channel(caller: str, group: Group | None, sync_op: bool, use_calc_stream: bool) -> Channel | None:
    if use_calc_stream and not sync_op:
        raise CommunicationError(f"{caller}: use_calc_stream needs sync_op=True")
    return channel_for(caller, group)


def all_reduce(
    tensor: Any, op: int = ReduceOp.SUM, group: Group | None = None, sync_op: bool = True, use_calc_stream: bool = False
) -> Task | None:
    """As `distributed.all_reduce`."""
    kind = kind_of("all_reduce", op)
    if values.is_value(tensor):
        return values.all_reduce(group, tensor, kind, sync_op)
    channel = _channel("all_reduce", group, sync_op, use_calc_stream)
    return channel and arrays.all_reduce(channel, tensor, kind, sync_op)


def reduce(
    tensor: Any,
    dst: int = 0,
    op: int = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> Task | None:
    """As `distributed.reduce`."""
    kind = kind_of("reduce", op)
    if values.is_value(tensor):
        return values.reduce(group, tensor, dst, kind)
    channel = _channel("reduce", group, sync_op, use_calc_stream)
    return channel and arrays.reduce(channel, tensor, dst, kind, sync_op)


def broadcast(
    tensor: Any, src: int, group: Group | None = None, sync_op: bool = True, use_calc_stream: bool = False
) -> Task | None:
    """As `distributed.broadcast`."""
    if values.is_value(tensor):
        return values.broadcast(group, tensor, src)
    channel = _channel("broadcast", group, sync_op, use_calc_stream)
    return channel and arrays.broadcast(channel, tensor, src, sync_op)


def all_gather(
    tensor_or_tensor_list: Any,
    tensor: Any,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> Task | None:
    """As `distributed.all_gather`."""
    if values.is_value(tensor):
        return values.all_gather(group, tensor_or_tensor_list, tensor)
    channel = _channel("all_gather", group, sync_op, use_calc_stream)
    return channel and arrays.all_gather(channel, tensor_or_tensor_list, tensor, sync_op)


def gather(
    tensor: Any,
    gather_list: Any = None,
    dst: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> Task | None:
    """As `distributed.gather`."""
    if values.is_value(tensor):
        return values.gather(group, tensor, gather_list, dst)
    channel = _channel("gather", group, sync_op, use_calc_stream)
    return channel and arrays.gather(channel, tensor, gather_list, dst, sync_op)


def scatter(
    tensor: Any,
    tensor_or_tensor_list: Any = None,
    src: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> Task | None:
    """As `distributed.scatter`."""
    if values.is_value(tensor):
        return values.scatter(group, tensor, tensor_or_tensor_list, src)
    channel = _channel("scatter", group, sync_op, use_calc_stream)
    return channel and arrays.scatter(channel, tensor, tensor_or_tensor_list, src, sync_op)


def reduce_scatter(
    tensor: Any,
    tensor_or_tensor_list: Any,
    op: int = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> Task | None:
    """As `distributed.reduce_scatter`."""
    kind = kind_of("reduce_scatter", op)
    if values.is_value(tensor):
        return values.reduce_scatter(group, tensor, tensor_or_tensor_list, kind)
    channel = _channel("reduce_scatter", group, sync_op, use_calc_stream)
    return channel and arrays.reduce_scatter(channel, tensor, tensor_or_tensor_list, kind, sync_op)


def alltoall(
    out_tensor_or_tensor_list: Any,
    in_tensor_or_tensor_list: Any,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> Task | None:
    """As `distributed.alltoall`."""
    out, given = out_tensor_or_tensor_list, in_tensor_or_tensor_list
    if values.is_value(given[0] if isinstance(given, list | tuple) and given else given):
        return values.alltoall(group, "alltoall", out, given)
    channel = _channel("alltoall", group, sync_op, use_calc_stream)
    return channel and arrays.alltoall(channel, "alltoall", out, given, sync_op)


def alltoall_single(
    out_tensor: Any,
    in_tensor: Any,
    out_split_sizes: Sequence[int] | None = None,
    in_split_sizes: Sequence[int] | None = None,
    group: Group | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> Task | None:
    """As in Paddle, the sizes come in the other order than in `distributed.alltoall_single`."""
    caller, sizes = "alltoall_single", (out_split_sizes, in_split_sizes)
    if values.is_value(in_tensor):
        return values.alltoall(group, caller, out_tensor, in_tensor, *sizes)
    channel = _channel(caller, group, sync_op, use_calc_stream)
    return channel and arrays.alltoall(channel, caller, out_tensor, in_tensor, sync_op, *sizes)


def send(
    tensor: Any, dst: int = 0, group: Group | None = None, sync_op: bool = True, use_calc_stream: bool = False
) -> Task | None:
    """As `distributed.send`."""
    values.refuse_transfer("send", tensor)
    if channel := _channel("send", group, sync_op, use_calc_stream):
        return _begun(Sending(channel, arrays.readable("send", tensor), arrays.place_of("send", channel, dst)), sync_op)
    return None


def recv(
    tensor: Any, src: int = 0, group: Group | None = None, sync_op: bool = True, use_calc_stream: bool = False
) -> Task | None:
    """As `distributed.recv`."""
    values.refuse_transfer("recv", tensor)
    if channel := _channel("recv", group, sync_op, use_calc_stream):
        room = arrays.writable("recv", tensor)
        return _begun(Receiving(channel, room, arrays.place_of("recv", channel, src)), sync_op)
    return None


def _begun(task: Task, sync_op: bool) -> Task:
    if sync_op:
        task.wait()
    return task
