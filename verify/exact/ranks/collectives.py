"""Collectives change how a term is held, and never the term, but for a factor."""

from collections.abc import Callable, Sequence
from typing import Any

from ....dialects.define.call import Call
from ....dialects.define.dims import axis_of
from ....dialects.define.signature import call_by_name
from ....dialects.types import Meta
from ..algebra.numbers import Number, unknown
from ..algebra.terms import Term
from .mesh import Ranks
from .values import Axes, Fault, Held, Local, listed


def all_reduce(ranks: Ranks, x: Held, axes: Axes, kind: str) -> Held:
    if axes and x.partial - set(axes) and x.kind != kind:
        raise Fault(f"the verifier cannot follow a {kind} of {{0}}, which is {x}")
    for axis in axes:
        x = ranks.as_partial(x, axis, kind)
    partial = x.partial - set(axes)
    return x._replace(partial=partial, kind=x.kind if partial else "sum")


def all_gather(ranks: Ranks, x: Held, axes: Axes, dim: int) -> Held:
    dim = axis_of(dim, len(x.local))
    for axis in reversed(axes):
        own, local = x.axes[dim], x.local[dim]
        if own[-1:] == (axis,):
            ranks.expect_in_order(local)
            x = x.with_dim(dim, ranks.whole(local, [axis]), own[:-1])
        elif x.term.stored[dim] == 1 and not own and not x.uses(axis):
            x = x.with_dim(dim, local * ranks.ways[axis], (), local * ranks.ways[axis])
        else:
            is_stacking = axis in x.partial and local == 1
            raise Fault(f"it gathers dimension {dim} over {listed(axes)}, but {{0}} is {x}", not is_stacking)
    return x


def slice_(ranks: Ranks, x: Held, axes: Axes, dim: int) -> Held:
    dim = axis_of(dim, len(x.local))
    if any(map(x.uses, axes)):
        raise Fault(f"each rank along {listed(axes)} takes its part of {{0}}, which is already {x}", is_certain=True)
    return x.with_dim(dim, ranks.part(x.local[dim], axes), x.axes[dim] + axes)


def reduce_scatter(ranks: Ranks, x: Held, axes: Axes, dim: int, kind: str) -> Held:
    return slice_(ranks, all_reduce(ranks, x, axes, kind), axes, dim)


def _all_to_all(ranks: Ranks, x: Held, axes: Axes, split_dim: int, concat_dim: int) -> Held:
    if (split_dim - concat_dim) % len(x.local) == 0:
        raise Fault("the verifier cannot follow an exchange within one dimension")
    return slice_(ranks, all_gather(ranks, x, axes, concat_dim), axes, split_dim)


def _broadcast(x: Held, axes: Axes) -> Held:
    if any(map(x.uses, axes)):
        raise Fault(f"it copies one rank's share of {{0}}, which is {x}", is_certain=bool(x.partial & set(axes)))
    return x


def _to_partial(x: Held, axes: Axes, kind: str) -> Held:
    if any(map(x.uses, axes)):
        raise Fault(f"only one rank along {listed(axes)} keeps its share of {{0}}, which is {x}", is_certain=True)
    if axes and x.partial and x.kind != kind:
        raise Fault(f"the verifier cannot follow a partial {kind} of {{0}}, which is {x}")
    return x._replace(partial=x.partial | set(axes), kind=kind) if axes else x


def _permute(ranks: Ranks, x: Held, over: Any, to: Sequence[str]) -> Held:
    renamed = dict(zip(over.names, to))
    if ranks.placed(x.term, x.axes).local != x.local:
        raise Fault("the verifier cannot follow an exchange of shards that were merged or cut by their data")
    axes = [tuple(renamed.get(axis, axis) for axis in own) for own in x.axes]
    return ranks.placed(x.term, axes, [(renamed.get(axis, axis), x.kind) for axis in x.partial])


def _transfer(ranks: Ranks, x: Held, axes: Axes, source: int, dim: Sequence[int], kind: str) -> Held:
    """The loader has checked that only ranks which get the value read it."""
    if source < 0:
        return all_gather(ranks, x, axes, dim[0]) if dim else all_reduce(ranks, x, axes, kind)
    return slice_(ranks, _broadcast(x, axes), axes, dim[0]) if dim else _broadcast(x, axes)


COLLECTIVES: dict[str, Callable[..., Held]] = {
    "dist.all_reduce": all_reduce,
    "dist.all_reduce_start": all_reduce,
    "dist.all_gather": all_gather,
    "dist.slice": slice_,
    "dist.reduce_scatter": reduce_scatter,
    "dist.all_to_all": _all_to_all,
    "dist.broadcast": _broadcast,
    "dist.to_partial": _to_partial,
    "dist.permute": _permute,
    "dist.transfer": _transfer,
}


def collective(ranks: Ranks, call: Call, x: Held | Local) -> Held | Local:
    axes = ranks.real(call.attributes["over"].names)
    if isinstance(x, Local):
        return _of_sizes(ranks, call, x.term, axes)
    expect_reducible(call.attributes.get("kind", ""), call.metas[0])
    arguments = {**call.attributes, "ranks": ranks, "x": x, "axes": axes}
    return ranks.settled(call_by_name(COLLECTIVES[call.op.name], arguments))


def expect_reducible(kind: str, tensor: Meta) -> None:
    """These reductions would change a value that only one rank hands in, or add otherwise than numbers do."""
    is_boolean = tensor.dtype.kind == "b"
    if (kind == "sum" and is_boolean) or (kind in ("any", "all") and not is_boolean):
        raise Fault(f"the verifier cannot follow a reduction of {tensor.dtype} by {kind!r}")


def _of_sizes(ranks: Ranks, call: Call, x: Term, axes: Axes) -> Held | Local:
    """The sizes of all shards add up to the whole, or are listed to find where each starts."""
    is_gather = call.op.name == "dist.all_gather"
    if is_gather and not axes:
        return Local(x)
    if is_gather and x.node.is_atom and x.node.head[0] == "sizes":
        _, local, inner = x.node.head
        if x == listed_sizes(ranks, local, inner) and set(axes).isdisjoint(inner):
            return Local(listed_sizes(ranks, local, axes + inner))
    if x.is_uniform and set(x.shape) <= {1} and ranks.is_size(x.scale):
        if is_gather:
            return Local(listed_sizes(ranks, x.scale, axes))
        varying = ranks.varying(x.scale.numerator)
        summed = tuple(axis for axis in varying if axis in axes)
        is_last = varying[len(varying) - len(summed) :] == summed and len(set(varying)) == len(varying)
        if call.op.name.startswith("dist.all_reduce") and call.attributes["kind"] == "sum" and is_last:
            others = ranks.count([axis for axis in axes if axis not in summed])
            total = ranks.terms.constant(ranks.whole(x.scale.numerator, summed) * others, x.shape)
            return ranks.from_formula(total.over(x.scale.denominator))
    raise Fault("the verifier cannot follow a collective of {0}, which depends on the rank's position")


def listed_sizes(ranks: Ranks, local: Number, axes: Axes) -> Term:
    return ranks.terms.atom(("sizes", local, axes), [], [ranks.count(axes)])


def position(ranks: Ranks, axes: Axes) -> Term:
    return ranks.terms.constant(unknown(("position", axes)) if axes else 0)
