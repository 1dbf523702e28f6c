"""Lay the tensors of several collectives out in one message, and take their results out of it."""

import math
from collections.abc import Sequence
from typing import Any

from ...analysis.shapes.shards import replaced, shard_spans
from ...dialects.define.definition import dist, pd
from ...dialects.ir.builder import Symbol
from ...dialects.ir.operation import DefinedOp
from ...dialects.types import DYNAMIC, Meta, meta, meta_of
from ...formats.paddle.rank.collectives import typed
from .split_form import whole_size


def _whole_shape(op: DefinedOp) -> tuple[int, ...]:
    return meta_of(op.results[0] if op.DEFINITION is dist.all_gather else op["x"]).shape


def _cut(op: DefinedOp) -> list[int]:
    """The size of each rank's shard."""
    return [stop - start for start, stop in shard_spans(_whole_shape(op)[op["dim"]], op["over"])]


def _padded_shape(op: DefinedOp, shards: int) -> tuple[int, ...]:
    """Uneven shards travel at the size of the largest."""
    return replaced(_whole_shape(op), op["dim"], max(_cut(op)) * shards)


def packed_type(op: DefinedOp) -> Meta | None:
    """The room that a collective takes in a message, or None if that is known only when the program runs."""
    shape, dtype = _whole_shape(op), meta_of(op["x"]).dtype
    if DYNAMIC in shape:
        return None
    if op.DEFINITION is dist.all_reduce:
        return meta(shape, dtype)
    if op.DEFINITION is dist.all_gather and whole_size(op["x"], op["over"], op["dim"]) != shape[op["dim"]]:
        return None
    return meta(_padded_shape(op, op["over"].size), dtype)


def _front(x: Symbol, dim: int, length: Any, shape: Sequence[int]) -> Symbol:
    return typed(pd.slice, [x], shape, x.dtype, axes=[dim % x.ndim], starts=[0], ends=[length], infer_flags=[-1])


def _padded(op: DefinedOp) -> Symbol:
    x, dim, sizes = Symbol(op["x"]), op["dim"], _cut(op)
    longest = max(sizes)

    def zeros(length: int) -> Symbol:
        return pd.full(shape=replaced(_whole_shape(op), dim, length), value=0, dtype=x.dtype)

    if op.DEFINITION is dist.all_gather:
        if DYNAMIC not in x.shape:
            return x
        return _front(pd.concat([x, zeros(max(longest - min(sizes), 1))], axis=dim), dim, longest, _padded_shape(op, 1))
    if min(sizes) == longest:
        return x
    shards, parts = iter(pd.split(x, sections=[size for size in sizes if size], axis=dim)), list[Symbol]()
    for size in sizes:
        parts += [next(shards)] if size else []
        parts += [zeros(longest - size)] if size < longest else []
    return pd.concat(parts, axis=dim)


def _trimmed(result: Symbol, op: DefinedOp) -> Symbol:
    dim, sizes = op["dim"], _cut(op)
    if min(sizes) == max(sizes):
        return result
    if op.DEFINITION is dist.reduce_scatter:
        return _front(result, dim, dist.span(over=op["over"], size=sum(sizes))[1], meta_of(op.results[0]).shape)
    runs = [(length, is_data) for n in sizes for length, is_data in ((n, True), (max(sizes) - n, False)) if length]
    parts = pd.split(result, sections=[length for length, _ in runs], axis=dim)
    return pd.concat([part for part, (_, is_data) in zip(parts, runs) if is_data], axis=dim)


def _shaped(x: Symbol, shape: Sequence[int]) -> Symbol:
    return x if x.shape == tuple(shape) else pd.reshape(x, shape=shape)


def _outer(shape: Sequence[int], dim: int) -> int:
    return math.prod(shape[: dim % len(shape)])


def _exchanged(x: Symbol, first: int, second: int, shape: Sequence[int]) -> Symbol:
    """Read x as [first, second, rest], and swap the first two."""
    if first > 1 and second > 1:
        x = pd.transpose(_shaped(x, [first, second, math.prod(x.shape) // (first * second)]), perm=[1, 0, 2])
    return _shaped(x, shape)


def _packed(op: DefinedOp) -> Symbol:
    """Flat for an all-reduce. Otherwise, row i is what the group's i-th rank hands in or gets."""
    if op.DEFINITION is dist.all_reduce:
        return _shaped(Symbol(op["x"]), [math.prod(_whole_shape(op))])
    x, rows = _padded(op), op["over"].size if op.DEFINITION is dist.reduce_scatter else 1
    return _exchanged(x, _outer(x.shape, op["dim"]), rows, [rows, math.prod(x.shape) // rows])


def pack(members: Sequence[DefinedOp]) -> Symbol:
    shards = [_packed(op) for op in members]
    return pd.concat(shards, axis=shards[0].ndim - 1)


def unpack(message: Symbol, members: Sequence[DefinedOp]) -> list[Symbol]:
    if members[0].DEFINITION is dist.all_reduce:
        shapes = [_whole_shape(op) for op in members]
        return list(map(_shaped, pd.split(message, sections=list(map(math.prod, shapes))), shapes))
    rows = message.shape[0]
    shapes = [_padded_shape(op, rows) for op in members]
    shards = pd.split(message, sections=[math.prod(shape) // rows for shape in shapes], axis=1)
    return [
        _trimmed(_exchanged(shard, rows, _outer(shape, op["dim"]), shape), op)
        for shard, shape, op in zip(shards, shapes, members)
    ]
