"""Tokens that each rank routes with `nonzero`, as a mixture of experts does.

A rank's coordinates are those rows of the whole result that point into its own shard, less the start of that shard.
So an index op on them reads or writes just the rank's own tokens.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....dialects.define.call import Call
from ....dialects.types import Meta
from ..algebra.numbers import Number, unknown
from ..algebra.terms import Term
from ..meanings.evaluation import Meanings
from .mesh import Ranks
from .values import Axes, Fault, Held, Ids

READS = ("gather", "gather_nd", "index_select")
WRITES = ("scatter", "scatter_nd_add", "index_add", "index_put")
MOVES = ("slice", "stack", "concat", "unbind", "split", "split_with_num", "cast", "transpose", "broadcast_tensors")
_UNFOLLOWED = "the verifier cannot follow this use of coordinates that each rank has found in its own shard"


class Cut(NamedTuple):
    """A dimension that is split."""

    size: int
    local: int
    axes: Axes


class Routing:
    def __init__(self, meanings: Meanings, ranks: Ranks) -> None:
        self.meanings, self.ranks, self.terms = meanings, ranks, meanings.terms
        self._routes: dict[Number, tuple[Cut, Cut]] = {}
        """By the start that is taken from the coordinates: the tokens, and the rows that point at them."""

    def nonzero(self, call: Call, x: Held, declared: Sequence[Meta | None]) -> Ids | None:
        dims = [dim for dim, axes in enumerate(x.axes) if axes]
        if len(dims) != 1 or x.partial:
            return None
        (dim,) = dims
        self.ranks.expect_in_order(x.local[dim])
        (found,) = self.meanings.apply(call, [x.term], declared)
        assert found is not None
        tokens = Cut(x.term.shape[dim], x.local[dim], x.axes[dim])
        rows = Cut(found.shape[0], self.ranks.routed(found.shape[0], tokens.axes, (dim, tokens)), tokens.axes)
        start = unknown(("routed", rows))
        self._routes[start] = tokens, rows
        starts = [self.terms.constant(start if column == dim else 0, [1, 1]) for column in range(len(x.axes))]
        held = Held(found, (rows.local, *found.shape[1:]), (rows.axes, ()))
        return Ids(held, self.terms.concat(starts, 1).stretched(found.shape))

    def moved(self, call: Call, operands: Sequence[Held | Ids], results: Sequence[object]) -> list[Held | Ids]:
        """`results` are those of the op on the whole coordinates. Their starts move with them."""
        starts = [x.start if isinstance(x, Ids) else self.terms.constant(0, x.term.shape) for x in operands]
        is_exact = call.op.short_name != "cast" or call.attributes["dtype"] in ("int32", "int64")
        held = [x for x in results if isinstance(x, Held)]
        if not is_exact or len(operands) != call.operand_count or len(held) < len(results):
            raise Fault(_UNFOLLOWED)
        moved = filter(None, self.meanings.apply(call, starts))
        return [with_start(x, start) for x, start in zip(held, moved, strict=True)]

    def indexed(
        self, call: Call, operands: Sequence[Held | Ids], apply: Callable[[Sequence[Held]], Sequence[object]]
    ) -> list[Held | None]:
        """As if all ranks had all tokens and all rows; and then split as before."""
        name = call.op.short_name.removesuffix("_grad")
        names = [spec.name for spec, size in zip(call.op.operands, call.sizes) for _ in range(size)]
        dim, tokens, rows = self._route(call, name, names, operands)
        whole: list[Held] = []
        for operand, x in zip(names, operands):
            held = x.held if isinstance(x, Ids) else x
            has_tokens = operand == "x" or (operand == "out_grad" and name in WRITES)
            own = dim if has_tokens else next((i for i, n in enumerate(held.local) if n == rows.local), None)
            whole.append(_joined(held, own, tokens if has_tokens else rows))

        results: list[Held | None] = []
        for spec, found in zip(call.op.results, apply(whole)):
            if not isinstance(found, Held):
                raise Fault(_UNFOLLOWED)
            has_tokens = spec.name == "x_grad" or (spec.name == "out" and name in WRITES)
            own = dim if has_tokens else next((i for i, n in enumerate(found.local) if n == rows.size), None)
            if own is None or found.axes[own]:
                raise Fault(_UNFOLLOWED)
            results.append(self.ranks.settled(found.with_dim(own, *(tokens if has_tokens else rows)[1:])))
        return results

    def _route(
        self, call: Call, name: str, names: Sequence[str], operands: Sequence[Held | Ids]
    ) -> tuple[int, Cut, Cut]:
        """The one dimension of x that routed coordinates point into."""
        indices = [x for operand, x in zip(names, operands) if operand in ("index", "indices")]
        starts: list[Number] = []
        for x in indices:
            columns = x.held.term.shape[-1] if isinstance(x, Ids) and "_nd" in name else 1
            start = x.start if isinstance(x, Ids) else self.terms.constant(0)
            if start.node.size not in (1, columns) or start.stored[-1:] not in ((), (start.node.size,)):
                raise Fault(_UNFOLLOWED)
            starts += self.meanings.elements(start.stretched([*start.stored[:-1], columns]))
        dims = [dim for dim, start in enumerate(starts) if start]
        is_only_index = sum(isinstance(x, Ids) for x in operands) == sum(isinstance(x, Ids) for x in indices)
        if len(dims) != 1 or starts[dims[0]] not in self._routes or not is_only_index or len(names) < len(operands):
            raise Fault(_UNFOLLOWED)
        axis = call.attributes.get("axis", 0)
        if axis < 0:
            axis += call.metas[names.index("x")].ndim
        return dims[0] + axis, *self._routes[starts[dims[0]]]


def _joined(x: Held, dim: int | None, cut: Cut) -> Held:
    if dim is None or x.local[dim] != cut.local or (x.term.stored[dim] != 1 and x.axes[dim] != cut.axes):
        raise Fault(_UNFOLLOWED)
    joined = x.with_dim(dim, cut.size, (), cut.size if x.term.stored[dim] == 1 else None)
    if any(map(joined.uses, cut.axes)) or joined.term.shape[dim] != cut.size:
        raise Fault(_UNFOLLOWED)
    return joined


def with_start(held: Held, start: Term) -> Held | Ids:
    if start.shape != held.term.shape or held.partial:
        raise Fault(_UNFOLLOWED)
    return Ids(held, start) if start.scale else held
