"""One relation for all the calls that differ only in their sizes.

Most ops only ask whether sizes are equal, or are 0, 1 or dynamic, and hand them on to their results. Such an op's
relation holds for all operands that give the same answers. One that reads a size, as a reshape does, has no template.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..types import Meta, meta
from .dims import Dims, Shaped, flatten, is_watched
from .relation import Relation


def size_pattern(tensors: Sequence[Meta]) -> tuple[tuple[Hashable, ...], list[int]]:
    """The tensors' types with each size above 1 renumbered from 2, and those sizes in the same order."""
    pattern: list[Hashable] = []
    numbers: dict[int, int] = {}
    for tensor in tensors:
        pattern.append(tensor.dtype.type)
        for size in tensor.shape:
            pattern.append(size if size <= 1 else numbers.setdefault(size, len(numbers) + 2))
    return tuple(pattern), list(numbers)


class Template(NamedTuple):
    relation: Relation
    """For the operands that came first."""
    sources: tuple[tuple[int | None, ...], ...]
    """For each dimension of each result, which of the operands' sizes it has. None if it does not depend on them."""

    @staticmethod
    def of(relation: Relation, dims: Dims) -> "Template":
        _, sizes = size_pattern(relation.operand_metas)

        def sources_of(result: Shaped) -> tuple[int | None, ...]:
            return tuple([sizes.index(dim.size) if is_watched(dim) else None for dim in result.dims])

        return Template(relation, tuple([sources_of(result) if result else () for result in flatten(dims.results)]))

    def filled(self, operands: tuple[Meta, ...], sizes: Sequence[int]) -> Relation:
        """For other operands of the same pattern, with their `sizes`."""
        if operands == self.relation.operand_metas:
            return self.relation
        results: list[Meta | None] = []
        for first, sources in zip(self.relation.result_metas, self.sources):
            if first is None:
                results.append(None)
                continue
            shape = [size if source is None else sizes[source] for size, source in zip(first.shape, sources)]
            results.append(meta(shape, first.dtype))
        return self.relation.with_metas(operands, tuple(results))
