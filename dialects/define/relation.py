"""An op's dimension relation for given operands and attributes, as plain data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ..caching import CACHE_SIZE
from ..types import Meta, meta
from .dims import Dim, Dims, Shaped, flatten


class Factor(NamedTuple):
    """What splitting a set of joined dimensions takes; `Dims` explains the words."""

    whole: bool
    divides: int
    aware: bool
    cooperative: bool
    assumed: bool

    @staticmethod
    def of(root: Dim) -> "Factor":
        return _factor(frozenset(root.marks), root.divides)

    @property
    def marks(self) -> list[str]:
        return [mark for mark in ("whole", "aware", "cooperative", "assumed") if getattr(self, mark)]


@lru_cache(maxsize=CACHE_SIZE)
def _factor(marks: frozenset[str], divides: int) -> Factor:
    cooperative = "cooperative" in marks
    whole = "whole" in marks or divides == 1
    return Factor(whole, divides, cooperative or "aware" in marks, cooperative, "assumed" in marks)


SPLITTABLE = Factor(whole=False, divides=0, aware=False, cooperative=False, assumed=False)


@dataclass(eq=False, slots=True)
class Relation:
    """Operands and results are flat. Each is a factor's index for every dimension; an absent result is None.

    It is shared, so nothing may edit it.
    """

    factors: tuple[Factor, ...]
    operands: tuple[tuple[int, ...], ...]
    results: tuple[tuple[int, ...] | None, ...]
    operand_metas: tuple[Meta, ...]
    result_metas: tuple[Meta | None, ...]
    result_sizes: tuple[int, ...]
    pending: tuple[tuple[tuple[int, str], ...], ...]
    """For each result, the factors whose split leaves it partial, with the kind of reduction."""
    linear: tuple[tuple[int, ...], ...]
    commutes: tuple[str, ...]
    shape_only: frozenset[int]

    def with_metas(self, operands: tuple[Meta, ...], results: tuple[Meta | None, ...]) -> "Relation":
        return Relation(
            self.factors,
            self.operands,
            self.results,
            operands,
            results,
            self.result_sizes,
            self.pending,
            self.linear,
            self.commutes,
            self.shape_only,
        )


def keep_unexplained_whole(operands: Iterable[Shaped], dims: Dims, shape_only: Iterable[Shaped] = ()) -> None:
    """A factor that the op consumes or creates, without saying how, cannot be split."""
    operands = list(operands)
    ignored = set(shape_only)
    read = {dim.factor for tensor in operands if tensor not in ignored for dim in tensor.dims}
    given = {dim.factor for tensor in operands for dim in tensor.dims}
    made = {dim.factor for tensor in flatten(dims.results) if tensor for dim in tensor.dims}
    consumed = read - made
    created = made - given
    for factor in consumed | created:
        if not factor.marks & {"free", "aware", "cooperative"}:
            factor.mark("whole")


def keep_inseparable_whole(tensor: Shaped) -> None:
    """A single element cannot be split, and one mesh axis cannot split two dimensions of one tensor."""
    factors = [dim.factor for dim in tensor.dims]
    for dim, factor in zip(tensor.dims, factors):
        if dim.size in (0, 1) or factors.count(factor) > 1:
            dim.mark("whole")


def freeze(operands: Sequence[Shaped], dims: Dims, shape_only: frozenset[int]) -> Relation:
    """Number the factors in the order in which they first appear."""
    results: list[Shaped | None] = list(flatten(dims.results))
    index: dict[Dim, int] = {}

    def factors_of(tensor: Shaped) -> tuple[int, ...]:
        keep_inseparable_whole(tensor)
        return tuple([index.setdefault(dim.factor, len(index)) for dim in tensor.dims])

    def pending_of(result: Shaped | None) -> tuple[tuple[int, str], ...]:
        if result is None or not dims.pending[result]:
            return ()
        own = {dim.factor for dim in result.dims}
        kinds = {dim.factor: kind for dim, kind in dims.pending[result]}
        return tuple((index[factor], kind) for factor, kind in kinds.items() if factor in index and factor not in own)

    operand_factors = tuple(map(factors_of, operands))
    result_factors = tuple(result and factors_of(result) for result in results)
    position = {tensor: i for i, tensor in enumerate(operands)}
    return Relation(
        factors=tuple(map(Factor.of, index)),
        operands=operand_factors,
        results=result_factors,
        operand_metas=tuple(meta(tensor.shape, tensor.dtype) for tensor in operands),
        result_metas=tuple(result and meta(result.shape, result.dtype) for result in results),
        result_sizes=tuple(len(item) if isinstance(item, list | tuple) else 1 for item in dims.results),
        pending=tuple(map(pending_of, results)),
        linear=tuple(tuple(position[tensor] for tensor in group) for group in dims.linear),
        commutes=dims.commutes,
        shape_only=shape_only,
    )
