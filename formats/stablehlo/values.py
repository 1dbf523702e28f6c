"""The values of one module that all ranks run, although their shapes and their ops may differ.

XLA needs one static shape, so a value is padded to the largest that a rank holds. Ranks that must do different things
take different branches of a switch on the rank, each with its own true shapes.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from ...analysis.shapes.facts import Fact
from ...analysis.shapes.shards import Shape
from ...dialects.dist.placement import MICRO, Mesh
from ...dialects.types import meta
from .arrays import MOST_KNOWN, Untraceable, is_known

_Key = TypeVar("_Key", bound=Hashable)


def fact_of(x: Any) -> Fact:
    is_constant = is_known(x) and x.size <= MOST_KNOWN
    return Fact(meta(x.shape, x.dtype), tuple(x.ravel().tolist()) if is_constant else None)


def constant_of(fact: Fact) -> np.ndarray:
    assert fact.tensor is not None
    return np.array(fact.numbers, fact.tensor.dtype).reshape(fact.shape)


def largest(shapes: Iterable[Shape]) -> Shape:
    return tuple(map(max, zip(*set(shapes), strict=True)))


def resized(x: Any, shape: Shape) -> Any:
    """Cut off or padded at the end of each dimension."""
    if x.shape == shape:
        return x
    kept = x[tuple(map(slice, shape))]
    widths = [(0, wanted - size) for wanted, size in zip(shape, kept.shape)]
    return (np if is_known(x) else jnp).pad(kept, widths) if kept.shape != shape else kept


@dataclass(frozen=True)
class Value:
    facts: Mapping[int, Fact]
    """For each rank that holds it."""
    array: Any = None
    """What lies beyond a rank's shape, or on a rank that does not hold it, means nothing. Constants need no array."""

    @property
    def dtype(self) -> np.dtype:
        tensor = next(iter(self.facts.values())).tensor
        assert tensor is not None
        return tensor.dtype

    @property
    def shape(self) -> Shape:
        return largest(fact.shape for fact in self.facts.values())

    @property
    def is_constant(self) -> bool:
        return all(fact.numbers is not None for fact in self.facts.values())

    def on(self, ranks: Iterable[int]) -> "Value":
        return Value({rank: self.facts[rank] for rank in ranks if rank in self.facts}, self.array)

    def unknown(self) -> dict[int, Fact]:
        """Its facts, but for the numbers."""
        return {rank: Fact(fact.tensor) for rank, fact in self.facts.items()}


def shared_slots(needs: Mapping[_Key, tuple[Hashable, Iterable[int]]]) -> list[list[_Key]]:
    """Given the kind of buffer that each key needs, and on which ranks: keys of one kind on other ranks share one."""
    slots: list[list[_Key]] = []
    open_: dict[Hashable, list[tuple[set[int], list[_Key]]]] = {}
    for key, (kind, ranks) in needs.items():
        candidates = open_.setdefault(kind, [])
        slot = next((slot for slot in candidates if slot[0].isdisjoint(ranks)), None)
        if slot is None:
            slot = (set[int](), list[_Key]())
            candidates.append(slot)
            slots.append(slot[1])
        slot[0].update(ranks)
        slot[1].append(key)
    return slots


@dataclass
class Scope:
    """The ranks that run the code that is being traced."""

    mesh: Mesh
    ranks: Sequence[int]
    rank: Any
    """The running rank's number."""
    fault: Any
    """0, or the number of the first check that has failed."""
    faults: list[str]
    """The text of each check, from number 1 on."""
    moment: tuple[Any, ...]
    """As a kernel's context has it."""
    micro_batch: int = 0

    def coordinates(self, rank: int) -> dict[str, int]:
        return self.mesh.coordinates(rank) | {MICRO: self.micro_batch}

    def classes(self, key: Callable[[int], Hashable]) -> list[list[int]]:
        found: dict[Hashable, list[int]] = {}
        for rank in self.ranks:
            found.setdefault(key(rank), []).append(rank)
        return list(found.values())

    def own(self, table: Mapping[int, Any]) -> Any:
        """The running rank's entry."""
        rows = [np.asarray(row) for row in table.values()]
        if len({row.tobytes() for row in rows}) == 1:
            return rows[0]
        stacked = np.stack([table.get(rank, rows[0]) for rank in range(self.mesh.size)])
        return lax.dynamic_index_in_dim(stacked, self.rank, keepdims=False, allow_negative_indices=False)

    def among(self, ranks: Iterable[int]) -> Any:
        chosen = set(ranks)
        return self.own({rank: rank in chosen for rank in self.ranks})

    def value(self, x: Any) -> Value:
        """Of one shape on all ranks."""
        fact = fact_of(x)
        return Value(dict.fromkeys(self.ranks, fact), None if fact.numbers is not None else jnp.asarray(x))

    def array(self, value: Value, shape: Shape | None = None) -> Any:
        """Padded to `shape`, or else to the largest in this scope."""
        value = value.on(self.ranks)
        shape = value.shape if shape is None else shape
        if not value.is_constant:
            return resized(value.array, shape)
        constants = {fact: resized(constant_of(fact), shape) for fact in set(value.facts.values())}
        return self.own({rank: constants[fact] for rank, fact in value.facts.items()})

    def check(self, is_bad: Any, text: str) -> None:
        self.faults.append(text)
        self.fault = jnp.where(is_bad & (self.fault == 0), np.int32(len(self.faults)), self.fault)

    def switch(
        self, classes: Sequence[Sequence[int]], work: Callable[["Scope"], Mapping[_Key, Value]]
    ) -> dict[_Key, Value]:
        """Each class of ranks does the work by itself. A key that several classes give is one value."""
        if len(classes) == 1:
            return dict(work(self))
        index = self.own({rank: np.int32(number) for number, ranks in enumerate(classes) for rank in ranks})
        return self.branch(index, [(ranks, work) for ranks in classes])

    def branch(
        self, index: Any, arms: Sequence[tuple[Sequence[int], Callable[["Scope"], Mapping[_Key, Value]]]]
    ) -> dict[_Key, Value]:
        """Take one arm, each with the ranks that may take it."""
        traces = [_Arm(replace(self, ranks=ranks), work) for ranks, work in arms]
        facts: dict[_Key, dict[int, Fact]] = {}
        for arm in traces:
            for key, value in arm.values.items():
                _merge(facts.setdefault(key, {}), value.facts)
        values = {key: Value(own) for key, own in facts.items()}
        varying = {key: value for key, value in values.items() if not value.is_constant}
        slots = shared_slots({key: ((value.shape, value.dtype), value.facts) for key, value in varying.items()})
        self.fault, *arrays = lax.switch(index, [partial(arm.replay, slots, varying) for arm in traces])
        for keys, array in zip(slots, arrays):
            values |= {key: Value(facts[key], array) for key in keys}
        return values

    def joined(self, values: Sequence[Value], shape: Shape, dtype: np.dtype) -> Any:
        """One array for values that different ranks hold."""
        if not values:
            return jnp.zeros(shape, dtype)
        array = self.array(values[0], shape)
        for value in values[1:]:
            if value.array is None or any(value.array is not other.array for other in values):
                array = jnp.where(self.among(value.facts), self.array(value, shape), array)
        return jnp.asarray(array)


def _merge(facts: dict[int, Fact], more: Mapping[int, Fact]) -> None:
    for rank, fact in more.items():
        earlier = facts.setdefault(rank, fact)
        if earlier.tensor != fact.tensor:
            raise Untraceable(f"one branch gives {earlier.tensor} and the other {fact.tensor}")
        if earlier != fact:
            facts[rank] = Fact(fact.tensor)


class _Arm:
    """Traced ahead of its switch, because all arms must give the same shapes, and those are not known until then."""

    def __init__(self, scope: Scope, work: Callable[[Scope], Mapping[Any, Value]]) -> None:
        self.scope = scope
        self.values: dict[Any, Value] = {}

        def trace() -> Any:
            own = {key: value.on(scope.ranks) for key, value in work(scope).items()}
            self.values = {key: value for key, value in own.items() if value.facts}
            return scope.fault, [value.array for value in self.values.values()]

        self._jaxpr, shapes = jax.make_jaxpr(trace, return_shape=True)()
        self._structure = jax.tree.structure(shapes)

    def replay(self, slots: Sequence[Sequence[Any]], merged: Mapping[Any, Value]) -> list[Any]:
        fault, arrays = jax.tree.unflatten(self._structure, jaxpr_as_fun(self._jaxpr)())
        values = {key: Value(value.facts, array) for (key, value), array in zip(self.values.items(), arrays)}
        results = [fault]
        for keys in slots:
            like = merged[keys[0]]
            results.append(self.scope.joined([values[key] for key in keys if key in values], like.shape, like.dtype))
        return results
