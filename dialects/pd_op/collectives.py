"""Paddle's collectives, as they appear in one rank's exported program. A `ring_id` names a process group.

They count as effects, because the other ranks wait for them even where this rank has no use for the result.
"""

from typing import NoReturn

from ..define.definition import op
from ..define.dims import Dims, Shaped, shaped
from ..define.kinds import DType, Ints, Tensor
from ..errors import PirkitError, require
from ..types import DYNAMIC

REDUCE_TYPES = {"sum": 0, "max": 1, "min": 2, "prod": 3}
NEEDS_PEERS = "this is one rank's program, and the op needs the other ranks; run the program that it was made from"


def _needs_peers() -> NoReturn:
    raise PirkitError(NEEDS_PEERS)


@op(effect=True)
def all_reduce(x: Tensor, *, ring_id: int = 0, reduce_type: int = 0) -> Tensor:
    _needs_peers()


@op(effect=True)
def all_gather(x: Tensor, *, ring_id: int = 0, nranks: int = 0) -> Tensor:
    """Joins shards of one shape along dimension 0."""
    _needs_peers()


@op(effect=True)
def broadcast(x: Tensor, *, ring_id: int = 0, root: int = 0) -> Tensor:
    _needs_peers()


@op(effect=True)
def reduce_scatter(x: Tensor, *, ring_id: int = 0, nranks: int = 1) -> Tensor:
    """Sums, and keeps one equal part of dimension 0."""
    _needs_peers()


@op(effect=True)
def all_to_all(x: Tensor, *, ring_id: int = 0) -> Tensor:
    """Exchanges equal parts of dimension 0."""
    _needs_peers()


@op(results="", effect=True)
def send_v2(
    x: Tensor, *, ring_id: int = 0, peer: int = 0, use_calc_stream: bool = False, dynamic_shape: bool = False
) -> None:
    """`peer` is a position in the ring. With `dynamic_shape`, the shape is sent first."""
    _needs_peers()


@op(effect=True)
def recv_v2(
    *,
    out_shape: Ints = (),
    dtype: DType = "float32",
    peer: int = 0,
    ring_id: int = 0,
    use_calc_stream: bool = False,
    dynamic_shape: bool = False,
) -> Tensor:
    _needs_peers()


RING_OPS = (all_reduce, all_gather, broadcast, reduce_scatter, all_to_all, send_v2, recv_v2)

send_v2.dims(lambda: Dims())
recv_v2.dims(lambda out_shape, dtype: Dims(shaped(out_shape, dtype)))


@all_reduce.dims
@broadcast.dims
@all_to_all.dims
def _(x: Shaped) -> Dims:
    return Dims(x.like(x.shape))


@all_gather.dims
def _(x: Shaped, *, nranks: int) -> Dims:
    require(nranks > 0, f"cannot gather from {nranks} ranks")
    rows, *rest = x.shape or (1,)
    return Dims(x.like([DYNAMIC if rows == DYNAMIC else rows * nranks, *rest]))


@reduce_scatter.dims
def _(x: Shaped, *, nranks: int) -> Dims:
    rows, *rest = x.shape
    require(nranks > 0 and (rows == DYNAMIC or rows % nranks == 0), f"cannot cut {rows} rows into {nranks} equal parts")
    return Dims(x.like([DYNAMIC if rows == DYNAMIC else rows // nranks, *rest]))
