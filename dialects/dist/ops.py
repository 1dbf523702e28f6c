"""Annotations, collectives and rank-aware ops.

A collective's kernel gives one rank's result from the operands of its whole group; only an engine can run it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..define.context import current_context
from ..define.definition import Op, op
from ..define.dims import REDUCTIONS, Dims, Shaped, axis_of, replaced, shaped
from ..define.kinds import Ints, Like, Long, Tensor, Texts
from ..errors import PirkitError, require
from ..types import is_float, wide
from .attributes import Group, Placed
from .placement import Mesh, Placement, gathered_size, shard_size

COLLECTIVES: dict[Op, Callable[..., np.ndarray]] = {}
_COMBINE = dict[str, Any](zip(REDUCTIONS, (np.add, np.maximum, np.minimum, np.multiply, np.logical_or, np.logical_and)))


def combine(operands: Sequence[np.ndarray], kind: str) -> np.ndarray:
    """Reduce the ranks' operands. 16-bit floats are widened, and rounded once."""
    shapes = [x.shape for x in operands]
    if len(set(shapes)) > 1:
        raise ValueError(f"the ranks hand in different shapes: {shapes}")
    dtype = operands[0].dtype
    widened = (x.astype(wide(dtype), copy=False) for x in operands)
    return np.asarray(reduce(_COMBINE[kind], widened), dtype)


def identity_of(kind: str, dtype: np.dtype) -> Any:
    """The value that changes nothing in a reduction."""
    if kind not in ("max", "min"):
        return int(kind in ("prod", "all"))
    if dtype.kind == "b":
        return kind == "min"
    low, high = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if kind == "max" else high


def part(x: np.ndarray, dim: int, over: Mesh, coordinates: Mapping[str, int]) -> np.ndarray:
    """The shard of `x` along one dimension that the rank at these coordinates holds."""
    leading = (slice(None),) * axis_of(dim, x.ndim)
    start, stop = over.span(x.shape[dim], coordinates)
    return x[(*leading, slice(start, stop))]


def _unchanged(x: Shaped, placement: Placement) -> Dims:
    require(len(placement.dims) == x.ndim, f"placement {placement} does not fit a tensor of {x.ndim} dimensions")
    return Dims(x.like())


@op(name="dist.shard_tensor", exact=True)
def shard_tensor(x: Tensor, *, placement: Placed) -> Tensor:
    """The value has this placement, and its producers are encouraged to make it so."""
    return x


@op(name="dist.reshard", exact=True)
def reshard(x: Tensor, *, placement: Placed, fresh: bool = False) -> Tensor:
    """Move the value to this placement, from wherever it is. A `fresh` copy is shared with no other reader."""
    return x


for annotation in (shard_tensor, reshard):
    annotation.dims(_unchanged)
    annotation.vjp(lambda out_grad: out_grad)


def _collective(signature: Callable[..., Any]) -> Op:
    """The function takes the whole group's operands as `x`. The kernel context is that of the receiving rank."""
    defined = Op(signature, name=f"dist.{signature.__name__}", exact=True)
    COLLECTIVES[defined] = signature

    def needs_engine(*_: Any, **__: Any) -> None:
        raise PirkitError(f"{defined.name} runs only in a program on a mesh")

    defined.kernel = needs_engine
    return defined


def _gathered(x: Shaped, dim: int, over: Mesh) -> Shaped:
    return x.like(replaced(x.dims, dim, gathered_size(x.shape[dim], over.size)))


def _scattered(x: Shaped, dim: int, over: Mesh) -> Shaped:
    return x.like(replaced(x.dims, dim, shard_size(x.shape[dim], over.size)))


def _reduced(x: Shaped, kind: str) -> Shaped:
    require(kind in REDUCTIONS, f"kind {kind!r} is not one of {', '.join(REDUCTIONS)}")
    return x.like()


@_collective
def all_reduce(x: Tensor, *, over: Group, kind: str = "sum") -> Tensor:
    return combine(x, kind)


@_collective
def all_gather(x: Tensor, *, over: Group, dim: int) -> Tensor:
    return np.concatenate(x, dim)


@_collective
def reduce_scatter(x: Tensor, *, over: Group, dim: int, kind: str = "sum") -> Tensor:
    here = current_context().coordinates
    return combine([part(operand, dim, over, here) for operand in x], kind)


@_collective
def all_to_all(x: Tensor, *, over: Group, split_dim: int, concat_dim: int) -> Tensor:
    here = current_context().coordinates
    return np.concatenate([part(operand, split_dim, over, here) for operand in x], concat_dim)


@_collective
def broadcast(x: Tensor, *, over: Group, root: int = 0) -> Tensor:
    return x[root]


@_collective
def permute(x: Tensor, *, over: Group, to: Texts) -> Tensor:
    """Rename axes: what was split over the i-th axis of `over` ends up split over `to[i]`."""
    here = current_context().coordinates
    return x[over.rank({old: here[new] for old, new in zip(over.names, to)})]


all_reduce.dims(lambda x, kind: Dims(_reduced(x, kind)))
all_gather.dims(lambda x, over, dim: Dims(_gathered(x, dim, over)))
reduce_scatter.dims(lambda x, over, dim, kind: Dims(_scattered(_reduced(x, kind), dim, over)))


@all_to_all.dims
def _(x: Shaped, *, over: Mesh, split_dim: int, concat_dim: int) -> Dims:
    return Dims(_gathered(_scattered(x, split_dim, over), concat_dim, over))


@broadcast.dims
def _(x: Shaped, *, over: Mesh, root: int) -> Dims:
    require(0 <= root < over.size, f"root {root} is not in a group of {over.size}")
    return Dims(x.like())


@permute.dims
def _(x: Shaped, *, over: Mesh, to: Sequence[str]) -> Dims:
    fits = sorted(to) == sorted(over.names) and over.along(to).sizes == over.sizes
    require(fits, f"{list(to)} does not exchange axes of equal size in {over}")
    return Dims(x.like())


@_collective
def all_reduce_start(x: Tensor, *, over: Group, kind: str = "sum") -> Tensor:
    """Begin an all-reduce, and go on. Only `dist.wait` may read the result."""
    return combine(x, kind)


@op(name="dist.wait", exact=True)
def wait(x: Tensor) -> Tensor:
    """The result of a started collective, once it has arrived."""
    return x


all_reduce_start.dims(lambda x, kind: Dims(_reduced(x, kind)))
all_reduce_start.body(lambda x, over, kind: all_reduce(x, over=over, kind=kind))
wait.dims(lambda x: Dims(x.like()))
wait.body(lambda x: x)


@op(name="dist.slice", exact=True)
def slice_(x: Tensor, *, over: Group, dim: int) -> Tensor:
    """Keep this rank's part of a dimension. Nothing is sent."""
    return part(x, dim, over, current_context().coordinates).copy()


@op(name="dist.to_partial", exact=True)
def to_partial(x: Tensor, *, over: Group, kind: str = "sum") -> Tensor:
    """Turn a replicated value into a partial one: the group's first rank keeps it. Nothing is sent."""
    if over.rank(current_context().coordinates) == 0:
        return x
    return np.full_like(x, identity_of(kind, x.dtype))


@op(name="dist.axis_index")
def axis_index(*, over: Group) -> Tensor:
    """This rank's position in its group."""
    return np.int64(over.rank(current_context().coordinates))


@op(name="dist.span", results="start size")
def span(*, over: Group, size: Long) -> tuple[Tensor, Tensor]:
    """Where this rank's part of a dimension of the given size starts, and how long it is."""
    start, stop = over.span(size, current_context().coordinates)
    return np.int64(start), np.int64(stop - start)


@op(name="dist.expect_equal_sizes", results="", effect=True, exact=True)
def expect_equal_sizes(x: list[Like], *, dims: Ints) -> None:
    """Sharding took these dynamic sizes to be equal. If one is a broadcast 1, stop rather than be wrong."""
    if len({tensor.shape[dim] for tensor, dim in zip(x, dims)}) > 1:
        raise PirkitError(
            "a dynamic dimension that is split is broadcast here; give it a static size, or keep it whole"
        )


slice_.dims(lambda x, over, dim: Dims(_scattered(x, dim, over)))
to_partial.dims(lambda x, kind: Dims(_reduced(x, kind)))
axis_index.dims(lambda: Dims(shaped([], "int64")))
span.dims(lambda: Dims(shaped([], "int64"), shaped([], "int64")))
expect_equal_sizes.dims(lambda: Dims())
