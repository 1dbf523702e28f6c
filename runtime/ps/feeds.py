"""Where a trainer's batches come from."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...dialects.dist.placement import Mesh
from ...dialects.errors import PirkitError
from ...dialects.interface import Variable
from ...dialects.types import DYNAMIC, meta, product
from ..rank import Tensors
from ..shards import conformed, shards_for


@dataclass(frozen=True)
class Feed:
    """A dataset, whose `batches(trainer, trainers)` is one trainer's share; or whole batches, which are split."""

    source: Any
    epochs: int = 1

    @property
    def is_dataset(self) -> bool:
        return hasattr(self.source, "batches")


class Reader:
    """One trainer's batches. A program with a static batch gets a dataset's samples regrouped to its share of it."""

    def __init__(self, feed: Feed, variables: Mapping[str, Variable], mesh: Mesh, index: int) -> None:
        self.feed, self.variables, self.mesh, self.index = feed, variables, mesh, index
        self.left_out = 0
        self.own: dict[str, Variable] = {}
        for name, variable in variables.items() if feed.is_dataset else ():
            shape = variable.meta.shape
            if not shape or (mesh.size > 1 and not variable.placement.dims[0]):
                raise PirkitError(f"a dataset gives each trainer its own samples, but the input {name!r} is not split")
            size = shape[0] if shape[0] == DYNAMIC else len(range(*mesh.span(shape[0], mesh.coordinates(index))))
            self.own[name] = variable._replace(meta=meta((size, *shape[1:]), variable.meta.dtype))
        self.size = max((variable.meta.shape[0] for variable in self.own.values()), default=DYNAMIC)
        if self.size == 0:
            raise PirkitError("the program's batch has fewer samples than there are trainers")

    def epoch(self) -> Iterator[Tensors]:
        if not self.feed.is_dataset:
            for number, batch in enumerate(self.feed.source):
                if not isinstance(batch, Mapping):
                    raise PirkitError(f"batch {number} is a {type(batch).__name__}, not a dict of arrays by name")
                yield shards_for(
                    self.index, self.mesh, self.variables, conformed(self.variables, batch, "input", f"batch {number}")
                )
            return
        batches = self.feed.source.batches(self.index, self.mesh.size)
        with contextlib.closing(batches) if hasattr(batches, "close") else contextlib.nullcontext():
            shaped = map(self._shaped, batches)
            for batch in shaped if self.size == DYNAMIC else self._regrouped(shaped):
                yield conformed(self.own, batch, "input", "the dataset")

    def _shaped(self, batch: Mapping[str, np.ndarray]) -> Tensors:
        """A slot is a row of values, whatever the input's shape."""
        found = dict(batch)
        for name, variable in self.own.items():
            if name not in found:
                conformed({name: variable}, found, "input", "the dataset")
            if (x := found[name]).ndim and product(x.shape[1:]) == product(variable.meta.shape[1:]):
                found[name] = x.reshape(len(x), *variable.meta.shape[1:])
        if len({x.shape[:1] for name, x in found.items() if name in self.own}) > 1:
            raise PirkitError("the dataset: its slots differ in their number of rows; give each a fixed length")
        return {name: found[name] for name in self.own}

    def _regrouped(self, batches: Iterable[Tensors]) -> Iterator[Tensors]:
        rest: Tensors = {}
        for batch in batches:
            rest = {name: np.concatenate([rest[name], x]) for name, x in batch.items()} if samples_in(rest) else batch
            while samples_in(rest) >= self.size:
                yield {name: x[: self.size] for name, x in rest.items()}
                rest = {name: x[self.size :] for name, x in rest.items()}
        self.left_out += samples_in(rest)

    def no_samples(self) -> Tensors:
        return {name: np.zeros([max(n, 0) for n in x.meta.shape], x.meta.dtype) for name, x in self.own.items()}


def samples_in(batch: Tensors) -> int:
    return len(next(iter(batch.values()), ()))
