"""Tensors that travel in one message. A collective of the message is that collective of each of them.

Such a message mixes shards of unlike splits, so no term describes it. It is followed as a list of its pieces instead.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue

from ....analysis.shapes.shards import shard_spans
from ....dialects.define.definition import Op, dist, pd
from ....dialects.dist.placement import Mesh
from ....dialects.errors import ShapeError
from ....dialects.ir.operation import DefinedOp, is_op
from ....dialects.types import DYNAMIC, meta, meta_of
from ..algebra.numbers import is_unknown
from ..algebra.terms import replaced
from ..meanings.sizes import meta_with
from .collectives import all_gather, collective, reduce_scatter
from .local_ops import LocalOps
from .values import Fault, Held, Ids, Local, Lost, Value

Run = tuple[int | None, int]
"""Where it starts in the source, or None for padding; and its length."""
_OWN = -1
"""As a start: all of an uneven shard, and padding after it."""


class Piece(NamedTuple):
    """The elements of a value, in some shape."""

    source: Any
    """`Held` or `Lost`; or a size that is `Local`."""
    shape: tuple[int, ...]
    """Before it was flattened."""
    dim: int = 0
    runs: tuple[Run, ...] = ()
    """What lies along `dim`. None at all means just the source."""
    swapped: tuple[int, int] | None = None
    """It was read as [a, b, the rest], and the first two were swapped."""


Message = list[Piece]


class Buckets:
    def __init__(self, ops: LocalOps, value_of: Callable[[SSAValue], Value]) -> None:
        self._ops, self._ranks = ops, ops.ranks
        self._value_of = value_of
        self.sent: dict[SSAValue, Message | Piece] = {}

    def follow(self, op: DefinedOp) -> dict[SSAValue, Held | Lost]:
        """For an op that starts a message or reads what is `sent`. Gives the results that are tensors again."""
        for result in op.results:  # from another walk of a loop's body
            self.sent.pop(result, None)
        source = self.sent.get(op.operands[0])
        if op.DEFINITION is pd.coalesce_tensor:
            made = self._coalesced(op)
        elif isinstance(source, Piece):
            made = self._moved(op, self.sent.get)
        elif source is not None:
            made = self._of_message(op, source)
        else:
            made = self._collective(op)
        unpacked: dict[SSAValue, Held | Lost] = {}
        for result, found in zip(op.results, made):
            if isinstance(found, Piece) and (isinstance(found.source, Lost) or _is_plain(found, result)):
                unpacked[result] = found.source
            if found is not None and not (isinstance(found, Piece) and _is_plain(found, result)):
                self.sent[result] = found
        return unpacked

    def _coalesced(self, op: DefinedOp) -> Sequence[Message | None]:
        sources = [(self._value_of(value), meta_of(value).shape) for value in op.operands]
        message = [Piece(x, shape) for x, shape in sources if isinstance(x, Held | Lost) and DYNAMIC not in shape]
        return [*[None] * len(message), message] if len(message) == len(sources) else ()

    def _collective(self, op: DefinedOp) -> Sequence[Message]:
        packing = op.operands[0].owner
        while isinstance(packing, DefinedOp) and is_op(packing, pd.depend):
            packing = packing.operands[0].owner
        if not isinstance(packing, DefinedOp) or not is_op(packing, pd.concat):
            return ()
        shape = meta_of(op.operands[0]).shape
        is_flat = is_op(op, dist.all_reduce, dist.all_reduce_start) and len(shape) == 1
        rows = {dist.reduce_scatter: op["over"].size, dist.all_gather: 1}.get(op.DEFINITION)
        is_in_rows = len(shape) == 2 and shape[0] == rows and op["dim"] == 0
        if DYNAMIC in shape or not (is_flat or is_in_rows) or packing["axis"] not in (-1, len(shape) - 1):
            return ()
        message = [self._packed(value) for value in packing.operands]
        sent = [piece and self._sent(op, piece) for piece in message]
        return [[piece for piece in sent if piece]] if all(sent) else ()

    def _packed(self, value: SSAValue) -> Piece | None:
        op, found = value.owner, self._value_of(value)
        if isinstance(op, DefinedOp) and self._is_packing(op) and op.operands[0] not in self.sent:
            for result, piece in zip(op.results, self._moved(op, self._packed)):
                if result is value and piece:
                    return piece
        return Piece(found, meta_of(value).shape) if not isinstance(found, Ids) else None

    def _is_packing(self, op: DefinedOp) -> bool:
        """A model's own reshapes and transposes give values that can be followed, and are left alone."""
        if is_op(op, pd.reshape):
            return _is_read_by(op, pd.concat) or _is_read_by(op, pd.transpose, pd.reshape, pd.concat)
        if is_op(op, pd.transpose):
            return _is_read_by(op, pd.reshape, pd.concat)
        return is_op(op, pd.concat, pd.split, pd.slice)

    def _sent(self, op: DefinedOp, piece: Piece) -> Piece | None:
        source, over = piece.source, op["over"]
        if isinstance(source, Lost):
            return piece
        try:
            if "dim" not in op.call.attributes:
                return piece._replace(source=collective(self._ranks, op.call, source))
            if isinstance(source, Local):
                is_list = len(piece.shape) == 1 and not piece.runs and not piece.swapped
                if not is_list or op.DEFINITION is not dist.all_gather:
                    return None
                return Piece(collective(self._ranks, op.call, source), (piece.shape[0] * over.size,))
            if op.DEFINITION is dist.all_gather:
                return self._gathered(piece, source, over)
            return self._scattered(piece, source, over, op["kind"])
        except Fault as fault:
            return piece._replace(source=Lost(op, Fault(fault.text.format("a tensor in {0}"), fault.is_certain)))

    def _scattered(self, piece: Piece, source: Held, over: Mesh, kind: str) -> Piece | None:
        outer, rows = piece.swapped or (1, over.size)
        dims = [dim for dim, size in enumerate(piece.shape) if math.prod(piece.shape[:dim]) == outer and size > 1]
        if rows != over.size or not dims or piece.shape[dims[0]] % rows:
            return None
        dim, room = dims[0], piece.shape[dims[0]] // rows
        if piece.runs and (piece.dim != dim or piece.runs != _padded_runs(source.local[dim], over, room)):
            return None
        ranks = self._ranks
        made = ranks.settled(reduce_scatter(ranks, source, ranks.real(over.names), dim, kind))
        return Piece(made, replaced(piece.shape, dim, room), dim, ((_OWN, room),) if piece.runs else ())

    def _gathered(self, piece: Piece, source: Held, over: Mesh) -> Piece | None:
        ranks, axes = self._ranks, self._ranks.real(over.names)
        split = [dim for dim, own in enumerate(source.axes) if set(own) & set(axes)]
        dim = piece.dim if piece.runs else next(iter(split), 0)
        if piece.swapped or not piece.shape or piece.runs not in ((), ((_OWN, piece.shape[dim]),)):
            return None
        made, room = ranks.settled(all_gather(ranks, source, axes, dim)), piece.shape[dim]
        runs = _padded_runs(made.local[dim], over, room) if piece.runs else ()
        if runs is None or (piece.runs and ranks.part(made.local[dim], axes) != source.local[dim]):
            return None
        outer = math.prod(piece.shape[:dim])
        swapped = (outer, over.size) if outer > 1 and over.size > 1 else None
        return Piece(made, replaced(piece.shape, dim, room * over.size), dim, runs, swapped)

    def _of_message(self, op: DefinedOp, message: Message) -> Sequence[Message | Piece | None]:
        if is_op(op, dist.wait, pd.depend):
            return [message]
        shape = meta_of(op.operands[0]).shape
        if is_op(op, pd.split) and op["axis"] in (-1, len(shape) - 1):
            counts = [math.prod(meta_of(result).shape) for result in op.results]
            return message if counts == [math.prod(piece.shape) for piece in message] else ()
        return self._piece_by_piece(op, message)

    def _piece_by_piece(self, op: DefinedOp, message: Message) -> Sequence[Message | None]:
        """An op that treats each element alike, on messages that are laid out alike and on single numbers."""
        relation = op.call.relation
        if relation is None or not self._treats_all_alike(op):
            return ()
        columns: list[Sequence[Value]] = []
        for value, factors in zip(op.operands, relation.operands):
            own = self.sent.get(value)
            if isinstance(own, list) and factors == relation.operands[0]:
                if [piece[1:] for piece in own] != [piece[1:] for piece in message]:
                    return ()
                columns.append([piece.source for piece in own])
            elif math.prod(meta_of(value).shape) == 1:
                columns.append([self._value_of(value)] * len(message))
            else:
                return ()
        rows = [self._of_pieces(op, row) for row in zip(*columns)]
        return [
            [piece._replace(source=row[index]) for piece, row in zip(message, rows)]
            if factors == relation.operands[0]
            else None
            for index, factors in enumerate(relation.results)
        ]

    def _treats_all_alike(self, op: DefinedOp) -> bool:
        """A piece has other dimensions than its message, so even one of size 1 must mean nothing to the op."""
        tensors = zip(op.operands, op.call.metas)
        wide = [meta([max(n, 2) for n in x.shape], x.dtype) if value in self.sent else x for value, x in tensors]
        try:
            function = self._ops.meanings.function(op.call.with_metas(tuple(wide)))
        except ShapeError:
            return False
        return function.relation is not None and function.batch_factors.issuperset(function.relation.operands[0])

    def _of_pieces(self, op: DefinedOp, operands: Sequence[Any]) -> Sequence[Any]:
        if lost := next((x for x in operands if isinstance(x, Lost)), None):
            return [lost] * len(op.results)
        metas = tuple(
            meta_with(x.local, like) if isinstance(x, Held) else like for x, like in zip(operands, op.call.metas)
        )
        try:
            return self._ops.apply(op.call.with_metas(metas), operands, ())
        except Fault as fault:
            return [Lost(op, fault)] * len(op.results)

    def _moved(self, op: DefinedOp, piece_of: Callable[[SSAValue], object]) -> Sequence[Piece | None]:
        piece = piece_of(op.operands[0])
        if not isinstance(piece, Piece):
            return ()
        shape = meta_of(op.operands[0]).shape
        if isinstance(piece.source, Lost) or (is_op(op, pd.reshape) and DYNAMIC not in meta_of(op.results[0]).shape):
            is_last = isinstance(piece.source, Lost) or DYNAMIC not in piece.shape
            return [piece] * len(op.results) if is_last and is_op(op, pd.reshape) else ()
        if is_op(op, pd.transpose) and op["perm"] == (1, 0, 2) and piece.swapped in (None, shape[1::-1]):
            return [piece._replace(swapped=None if piece.swapped else (shape[0], shape[1]))]
        if piece.swapped or shape != piece.shape or isinstance(piece.source, Local):
            return ()
        if is_op(op, pd.slice):
            return [self._front(op, piece, piece.source)]
        if not is_op(op, pd.split, pd.concat) or len(op.operands) != op.call.operand_count:
            return ()
        dim = op["axis"] % len(shape)
        if is_op(op, pd.split):
            return _cut(piece, dim, [meta_of(result).shape[dim] for result in op.results])
        return [self._joined(op, piece, dim, piece_of)]

    def _joined(self, op: DefinedOp, first: Piece, dim: int, piece_of: Callable[[SSAValue], object]) -> Piece | None:
        """What the padding holds does not matter, since it never becomes part of a result."""
        runs: list[Run] = []
        for value in op.operands:
            piece, shape = piece_of(value), meta_of(value).shape
            if is_op(value.owner, pd.full):
                runs.append((None, shape[dim]))
            elif isinstance(piece, Piece) and piece.source is first.source and not piece.swapped:
                if shape != piece.shape or (piece.runs and piece.dim != dim):
                    return None
                runs += piece.runs or [(_OWN, 0) if shape[dim] == DYNAMIC else (0, shape[dim])]
            else:
                return None
        if any(start == _OWN for start, _ in runs):
            is_padded = runs[0] == (_OWN, 0) and [start for start, _ in runs[1:]] == [None]
            return Piece(first.source, first.shape, dim, ((_OWN, DYNAMIC),)) if is_padded else None
        return Piece(first.source, meta_of(op.results[0]).shape, dim, _merged(runs) or ((None, 0),))

    def _front(self, op: DefinedOp, piece: Piece, source: Held) -> Piece | None:
        """An uneven shard, padded to a common length or back to its own."""
        is_front = op["axes"] == (piece.dim,) and op["starts"] == (0,) and not op["decrease_axis"]
        if not is_front or [start for start, _ in piece.runs] != [_OWN]:
            return None
        if len(op.operands) == 1:
            room = op["ends"][0]
            if room < self._ranks.largest(source.local[piece.dim]):
                return None
            return Piece(source, replaced(piece.shape, piece.dim, room), piece.dim, ((_OWN, room),))
        end = self._value_of(op.operands[1])
        is_own_size = isinstance(end, Local) and end.term.is_uniform and end.term.scale == source.local[piece.dim]
        return Piece(source, meta_of(op.results[0]).shape) if is_own_size and len(op.operands) == 2 else None


def starts_message(op: DefinedOp) -> bool:
    return "over" in op.call.attributes or op.DEFINITION is pd.coalesce_tensor


def _is_read_by(op: Operation, *chain: Op) -> bool:
    """Whether its only reader is the first of these ops, whose only reader is the second, and so on."""
    for wanted in chain:
        reader = op.results[0].get_user_of_unique_use()
        if reader is None or not is_op(reader, wanted):
            return False
        op = reader
    return True


def _is_plain(piece: Piece, value: SSAValue) -> bool:
    if isinstance(piece.source, Lost) or piece.swapped or meta_of(value).shape != piece.shape:
        return False
    return not piece.runs or piece.runs == ((0, piece.source.local[piece.dim]),)


def _padded_runs(size: int, over: Mesh, room: int) -> tuple[Run, ...] | None:
    """Each rank's shard of a size, padded to `room`."""
    if is_unknown(size):
        return None
    spans = shard_spans(size, over)
    runs: list[Run] = [run for start, stop in spans for run in ((start, stop - start), (None, room - stop + start))]
    return _merged(runs) if all(length >= 0 for _, length in runs) else None


def _merged(runs: Sequence[Run]) -> tuple[Run, ...]:
    found: list[Run] = []
    for start, length in runs:
        if found and start == (None if found[-1][0] is None else found[-1][0] + found[-1][1]):
            found[-1] = (found[-1][0], found[-1][1] + length)
        elif length:
            found.append((start, length))
    return tuple(found)


def _cut(piece: Piece, dim: int, lengths: Sequence[int]) -> Sequence[Piece]:
    runs = piece.runs or ((0, piece.shape[dim]),)
    if (piece.runs and piece.dim != dim) or runs[0][0] == _OWN or DYNAMIC in lengths:
        return ()
    parts: list[Piece] = []
    for low, length in zip(accumulate(lengths, initial=0), lengths):
        own: list[Run] = []
        for (start, size), at in zip(runs, accumulate((size for _, size in runs), initial=0)):
            begin, end = max(at, low), min(at + size, low + length)
            own += [(None if start is None else start + begin - at, end - begin)] if begin < end else []
        parts.append(Piece(piece.source, replaced(piece.shape, dim, length), dim, tuple(own) or ((None, 0),)))
    return parts
