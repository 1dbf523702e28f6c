"""The ops of a parameter-server job.

A look-up and its gradient have kernels, so they also run in one process. The others are served by a job's ranks.
"""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from ..define.definition import Op, op, pd
from ..define.dims import Dims, Shaped, same, shaped
from ..define.kinds import Double, Doubles, DType, Index, IntArray, Like, Long, Longs, Tensor, Texts
from ..errors import PirkitError, require
from .settings import Entry

INITIALIZERS = {"full": ("value",), "uniform": ("min", "max"), "gaussian": ("mean", "std")}
"""The ops whose rows can be made one by one, and the attributes that say how."""


def _needs_job() -> NoReturn:
    raise PirkitError("it runs only in the function of a parameter-server job that it was made for")


def real_ids(ids: np.ndarray, padding_idx: int) -> np.ndarray:
    """Where the ids are not the padding."""
    return np.asarray((ids != padding_idx) | (padding_idx == -1))


def expect_within(ids: np.ndarray, rows: int, table: str) -> None:
    if (outside := ids[(ids < 0) | (ids >= rows)]).size:
        raise PirkitError(f"id {outside.flat[0]} is outside the table {table!r}, which has {rows} rows")


def _lookup(weight: Tensor, ids: list[Index], *, table: str, padding_idx: Longs) -> list[Tensor]:
    """The rows of a table for each tensor of ids. In a job, only the distinct rows come from the servers."""
    for x, padding in zip(ids, padding_idx):
        expect_within(x[real_ids(x, padding)], len(weight), table)
    return [pd.embedding.kernel(x, weight, padding_idx=padding) for x, padding in zip(ids, padding_idx)]


def _push(
    weight: Like,
    ids: list[Index],
    grads: list[Tensor],
    show: Tensor | None = None,
    click: Tensor | None = None,
    *,
    table: str,
    gradient: str,
    padding_idx: Longs,
) -> Tensor:
    """A table's gradient. In a job it has no result: its distinct rows go to the servers' input `gradient`."""
    parts = zip(ids, grads, padding_idx)
    return sum(pd.embedding_grad.kernel(x, weight, grad, padding_idx=padding) for x, grad, padding in parts)


def _kept_whole(weight: Shaped, ids: Sequence[Shaped], padding_idx: Sequence[int]) -> list[Shaped]:
    """The ids can be split if there is one tensor of them. Several might be split in different ways."""
    require(weight.ndim == 2, f"the table has shape {weight}, not two dimensions")
    require(0 < len(ids) == len(padding_idx), "there must be a padding_idx for each tensor of ids")
    return [weight, *ids] if len(ids) > 1 else [weight]


def _lookup_dims(weight: Shaped, ids: list[Shaped], *, padding_idx: Sequence[int]) -> Dims:
    whole = [dim for tensor in _kept_whole(weight, ids, padding_idx) for dim in tensor.dims]
    return Dims([weight.like([*x.dims, weight.dims[1]]) for x in ids], whole=whole)


def _push_dims(weight: Shaped, ids: list[Shaped], grads: list[Shaped], *, padding_idx: Sequence[int]) -> Dims:
    whole = [dim for tensor in _kept_whole(weight, ids, padding_idx) for dim in tensor.dims]
    require(len(grads) == len(ids), "there must be a gradient for each tensor of ids")
    for x, grad in zip(ids, grads):
        require(grad.ndim == x.ndim + 1, f"a gradient of shape {grad} does not fit ids of shape {x}")
        for own, other in zip(grad.dims, [*x.dims, weight.dims[1]]):
            same(other, own)
    return Dims(weight.like(), whole=whole, reduced=[dim for x in ids for dim in x.dims])


def _table_ops(lookup_name: str, push_name: str) -> tuple[Op, Op]:
    lookup = Op(_lookup, name=f"ps.{lookup_name}", results="out[]")
    push = Op(_push, name=f"ps.{push_name}", results="weight_grad", effect=True)
    lookup.dims(_lookup_dims)
    push.dims(_push_dims)
    return lookup, push


distributed_lookup_table, distributed_push_sparse = _table_ops("distributed_lookup_table", "distributed_push_sparse")
pull_gpups_sparse, pull_gpups_sparse_grad = _table_ops("pull_gpups_sparse", "pull_gpups_sparse_grad")
LOOKUPS = (distributed_lookup_table, pull_gpups_sparse)
PUSHES = (distributed_push_sparse, pull_gpups_sparse_grad)


@op(name="ps.fake_init")
def fake_init(*, table: str, shape: IntArray, dtype: DType) -> Tensor:
    """A table that the servers hold: its shape, and no storage."""
    _needs_job()


fake_init.dims(lambda shape, dtype: Dims(shaped(shape, dtype)))


@op(name="ps.recv", results="out[]", effect=True)
def recv(*, names: Texts) -> list[Tensor]:
    """The servers' present values of dense state."""
    _needs_job()


@op(name="ps.send", results="", effect=True)
def send(x: list[Tensor], *, names: Texts) -> None:
    """Give the servers this trainer's part of their inputs. It leaves when the step ends."""
    _needs_job()


@send.dims
def _(x: list[Shaped], *, names: Sequence[str]) -> Dims:
    require(len(x) == len(names), "there must be a name for each tensor")
    return Dims()


@op(name="ps.send_barrier", results="", effect=True)
def send_barrier(*, staleness: int = 0) -> None:
    """What this trainer reads next holds the updates of all its steps but the last `staleness`."""
    _needs_job()


send_barrier.dims(lambda: Dims())


@op(name="ps.send_deltas", results="", effect=True)
def send_deltas(*, every: int, deltas: Texts, values: Texts) -> None:
    """Run @local_optimizer on a copy of the servers' state. After `every` steps, send how the state in `deltas` has
    moved and what the state in `values` is now, and drop the copy."""
    _needs_job()


@send_deltas.dims
def _(*, every: int) -> Dims:
    require(every > 0, "every must be positive")
    return Dims()


@op(name="ps.listen_and_serv", results="out[]", effect=True)
def listen_and_serv(
    *,
    names: Texts,
    split: Texts = (),
    fanin: int,
    distributed_mode: str,
    max_merge_var_num: int = 0,
    send_queue_size: int = 0,
) -> list[Tensor]:
    """Answer `fanin` trainers until an update is due, and give what they sent for it: of those in `split`, this
    server's part. A transport setting that is 0 has not been made, and counts as 1."""
    _needs_job()


@op(name="ps.sparse_table", results="", effect=True)
def sparse_table(
    *,
    table: str,
    rows: Long,
    state: Texts,
    inputs: Texts,
    lazy: bool = False,
    on_first_use: bool = False,
    entry: str = "",
    initial_range: Double = 0.01,
) -> None:
    """The function's `state` and `inputs` of these names are rows of a table: all that this server holds, or if
    `lazy`, those that were pushed. Row `id` is on server `id % servers`."""
    _needs_job()


@sparse_table.dims
def _(*, table: str, state: Sequence[str], entry: str) -> Dims:
    require(table in state, "the table must be among its state")
    Entry.parse(entry)
    return Dims()


@op(name="ps.init_rows", results="", effect=True)
def init_rows(*, state: str, initializer: str, numbers: Doubles, key: Long = 0, seed: int = 0) -> None:
    """How a server makes any row of a state: with the values that the `initializer` op gives it in the whole."""
    _needs_job()


@init_rows.dims
def _(*, initializer: str, numbers: Sequence[float]) -> Dims:
    require(initializer in INITIALIZERS, f"the initializer must be one of {', '.join(INITIALIZERS)}")
    require(len(numbers) == len(INITIALIZERS[initializer]), f"{initializer} needs {INITIALIZERS[initializer]}")
    return Dims()


@op(name="ps.send_and_recv", results="out[]", effect=True)
def send_and_recv(x: list[Tensor], *, peer: str, sends: Texts = (), receives: Texts = ()) -> list[Tensor]:
    """Send named values to the rank that runs the function `peer` for the same trainer, then wait for others."""
    _needs_job()
