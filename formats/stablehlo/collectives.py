"""The `dist` ops. What differs between ranks is worked out here, and looked up by the running rank."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...analysis.shapes.facts import Fact
from ...analysis.shapes.shards import Shape, permute_source, replaced, shard_spans
from ...dialects.define.call import Call
from ...dialects.define.context import KernelContext, enter_context
from ...dialects.define.definition import Op, dist
from ...dialects.define.dims import flatten
from ...dialects.dist.ops import COLLECTIVES, identity_of
from ...dialects.dist.placement import Mesh
from ...dialects.dist.submeshes import EVERY
from ...dialects.types import meta
from .arrays import MOST_KNOWN, Untraceable
from .values import Scope, Value, constant_of, fact_of, largest, resized


def _shaped(shapes: Mapping[int, Shape], array: Any) -> Value:
    facts = {rank: Fact(meta(shape, array.dtype)) for rank, shape in shapes.items()}
    return Value(facts, resized(array, largest(shapes.values())))


def _spans(scope: Scope, x: Value, over: Mesh, dim: int) -> dict[int, tuple[int, int]]:
    return {rank: over.span(x.facts[rank].shape[dim], scope.coordinates(rank)) for rank in scope.ranks}


def _part_shapes(scope: Scope, x: Value, over: Mesh, dim: int) -> dict[int, Shape]:
    spans = _spans(scope, x, over, dim)
    return {rank: replaced(x.facts[rank].shape, dim, stop - start) for rank, (start, stop) in spans.items()}


def _slice(scope: Scope, x: Value, *, over: Mesh, dim: int) -> Value:
    starts = {rank: start for rank, (start, _) in _spans(scope, x, over, dim).items()}
    shapes = _part_shapes(scope, x, over, dim)
    size = largest(shapes.values())[dim]
    whole = scope.array(x, replaced(x.shape, dim, max(x.shape[dim], max(starts.values()) + size)))
    return _shaped(shapes, lax.dynamic_slice_in_dim(whole, scope.own(starts), size, dim % whole.ndim))


def _to_partial(scope: Scope, x: Value, *, over: Mesh, kind: str) -> Value:
    is_first = scope.own({rank: over.rank(scope.coordinates(rank)) == 0 for rank in scope.ranks})
    return Value(x.unknown(), jnp.where(is_first, scope.array(x), np.array(identity_of(kind, x.dtype), x.dtype)))


def _all_reduce(scope: Scope, x: Value, *, over: Mesh, kind: str) -> Value:
    for rank in scope.ranks:
        if len(shapes := {x.facts[member].shape for member in scope.mesh.group(rank, over)}) > 1:
            raise Untraceable(f"the ranks hand in different shapes: {sorted(shapes)}")
    array = scope.array(x)
    if kind in ("any", "all") or x.dtype == bool:
        reduce = lax.pmin if kind in ("all", "min", "prod") else lax.pmax
        total = reduce(array.astype(bool).astype(np.uint8), over.names)
    elif kind == "prod":
        total = lax.all_gather(array, over.names).prod(0)
    else:
        total = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}[kind](jnp.asarray(array), over.names)
    return Value(x.unknown(), total.astype(x.dtype))


def _is_even(x: Value, dim: int, ways: int = 1) -> bool:
    return {fact.shape[dim] for fact in x.facts.values()} == {x.shape[dim]} and x.shape[dim] % ways == 0


def _joined(scope: Scope, stack: Any, shapes: Mapping[int, tuple[Shape, ...]], dim: int) -> Value:
    """Concatenate the padded parts that each rank has received."""

    def join(inner: Scope) -> dict[int, Value]:
        parts = [resized(stack[index], shape) for index, shape in enumerate(shapes[inner.ranks[0]])]
        return {0: inner.value(jnp.concatenate(parts, dim))}

    return scope.switch(scope.classes(shapes.__getitem__), join)[0]


def _parted(scope: Scope, x: Value, over: Mesh, dim: int) -> Any:
    """Each member's part, padded and stacked."""

    def cut(inner: Scope) -> dict[int, Value]:
        whole = inner.array(x)
        spans = shard_spans(whole.shape[dim], over)
        parts = [lax.slice_in_dim(whole, start, stop, axis=dim) for start, stop in spans]
        shape = largest(part.shape for part in parts)
        return {0: inner.value(jnp.stack([resized(part, shape) for part in parts]))}

    return scope.array(scope.switch(scope.classes(lambda rank: x.facts[rank].shape), cut)[0])


def _all_gather(scope: Scope, x: Value, *, over: Mesh, dim: int) -> Value:
    if _is_even(x, dim):
        whole = lax.all_gather(scope.array(x), over.names, axis=dim % len(x.shape), tiled=True)
        return _shaped({rank: replaced(fact.shape, dim, whole.shape[dim]) for rank, fact in x.facts.items()}, whole)
    shapes = {rank: tuple(x.facts[member].shape for member in scope.mesh.group(rank, over)) for rank in scope.ranks}
    return _joined(scope, lax.all_gather(scope.array(x), over.names), shapes, dim)


def _reduce_scatter(scope: Scope, x: Value, *, over: Mesh, dim: int, kind: str) -> Value:
    if kind != "sum" or x.dtype == bool:
        return _slice(scope, _all_reduce(scope, x, over=over, kind=kind), over=over, dim=dim)
    if _is_even(x, dim, over.size):
        part = lax.psum_scatter(scope.array(x), over.names, scatter_dimension=dim % len(x.shape), tiled=True)
    else:
        part = lax.psum_scatter(_parted(scope, x, over, dim), over.names)
    return _shaped(_part_shapes(scope, x, over, dim), part)


def _all_to_all(scope: Scope, x: Value, *, over: Mesh, split_dim: int, concat_dim: int) -> Value:
    def part_shape(sender: int, receiver: int) -> Shape:
        shape = x.facts[sender].shape
        start, stop = over.span(shape[split_dim], scope.coordinates(receiver))
        return replaced(shape, split_dim, stop - start)

    shapes = {rank: tuple(part_shape(member, rank) for member in scope.mesh.group(rank, over)) for rank in scope.ranks}
    return _joined(scope, lax.all_to_all(_parted(scope, x, over, split_dim), over.names, 0, 0), shapes, concat_dim)


def sent(scope: Scope, x: Value, over: Mesh, sources: Mapping[int, int]) -> Value:
    """Each position of `sources` gets the value from the position that it maps to."""
    facts: dict[int, Fact] = {}
    for rank in scope.ranks:
        source = sources.get(over.rank(scope.coordinates(rank)))
        if source is not None and (sender := scope.mesh.group(rank, over)[source]) in x.facts:
            facts[rank] = x.facts[sender]
    if Value(facts).is_constant:
        return Value(facts)
    array = scope.array(x)
    senders = set(sources.values())
    # Every device must take part in a collective_permute, even if it sends nothing.
    if len(senders) == len(sources) and len(scope.ranks) == scope.mesh.size:
        in_order = scope.mesh.along(axis for axis in scope.mesh.names if axis in over.names)
        pairs = [[in_order.rank(over.coordinates(end)) for end in ends] for ends in zip(sources.values(), sources)]
        return Value(facts, lax.ppermute(array, in_order.names, pairs))
    if len(senders) == 1:
        is_sender = scope.own({rank: over.rank(scope.coordinates(rank)) in senders for rank in scope.ranks})
        return Value(facts, lax.psum(jnp.where(is_sender, array, 0), over.names).astype(x.dtype))
    source = scope.own({rank: sources[over.rank(scope.coordinates(rank))] for rank in facts})
    return Value(facts, lax.all_gather(array, over.names)[source])


def _broadcast(scope: Scope, x: Value, *, over: Mesh, root: int) -> Value:
    return sent(scope, x, over, dict.fromkeys(range(over.size), root))


def _permute(scope: Scope, x: Value, *, over: Mesh, to: Sequence[str]) -> Value:
    return sent(scope, x, over, {position: permute_source(over, to, position) for position in range(over.size)})


def _transfer(scope: Scope, x: Value, *, over: Mesh, source: int, target: int, dim: Sequence[int], kind: str) -> Value:
    if source == EVERY:
        whole = _all_gather(scope, x, over=over, dim=dim[0]) if dim else _all_reduce(scope, x, over=over, kind=kind)
        return whole.on(rank for rank in scope.ranks if over.rank(scope.coordinates(rank)) == target)
    if target != EVERY:
        return sent(scope, x, over, {target: source})
    copy = _broadcast(scope, x, over=over, root=source)
    return _slice(scope, copy, over=over, dim=dim[0]) if dim else copy


LOWERINGS: dict[Op, Callable[..., Value]] = {
    dist.slice: _slice,
    dist.to_partial: _to_partial,
    dist.all_reduce: _all_reduce,
    dist.all_reduce_start: _all_reduce,
    dist.all_gather: _all_gather,
    dist.reduce_scatter: _reduce_scatter,
    dist.all_to_all: _all_to_all,
    dist.broadcast: _broadcast,
    dist.permute: _permute,
    dist.transfer: _transfer,
}


def _folded(scope: Scope, call: Call, operands: Sequence[Value]) -> list[Value]:
    """Sizes stay known: the op's kernel runs here, for each rank."""
    results: list[dict[int, Fact]] = [{} for _ in call.op.results]
    for rank in scope.ranks:
        enter_context(KernelContext(scope.coordinates(rank)))
        if call.op in COLLECTIVES:
            group = scope.mesh.group(rank, call.attributes["over"])
            made = [
                COLLECTIVES[call.op]([constant_of(operands[0].facts[member]) for member in group], **call.attributes)
            ]
        else:
            made = flatten(call.op.run([constant_of(x.facts[rank]) for x in operands], call.attributes))
        for facts, x in zip(results, made):
            facts[rank] = fact_of(np.asarray(x))
    return list(map(Value, results))


def over_group(scope: Scope, call: Call, operands: Sequence[Value]) -> list[Value]:
    """The results of an op that has a group of ranks."""
    operands = [x.on(scope.ranks) for x in operands]
    if not operands:
        return _folded(scope, call, operands)
    (x,) = operands
    is_small = np.prod(x.shape) * call.attributes["over"].size <= MOST_KNOWN or call.op is dist.all_reduce
    if x.is_constant and is_small and call.op is not dist.transfer:
        return _folded(scope, call, operands)
    return [LOWERINGS[call.op](scope, x, **call.attributes)]
