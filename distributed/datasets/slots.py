"""Slots, and samples held in the order of their text until a batch deals them out."""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...dialects.errors import PirkitError

Batch = dict[str, np.ndarray]
OFFSETS_SUFFIX = ".lod"
_DTYPES = {"int64": "int64", "float32": "float32", "fp32": "float32"}


@dataclass(frozen=True)
class Slot:
    """An entry of `use_var`. Dimension 0 is the batch; with `lod_level=1`, samples differ in length."""

    name: str
    shape: Sequence[int | None]
    dtype: Any = "int64"
    lod_level: int = 0

    @cached_property
    def sample_shape(self) -> tuple[int, ...]:
        return tuple(-1 if size is None else size for size in self.shape[1:])

    @cached_property
    def width(self) -> int:
        return math.prod(self.sample_shape)


def slots_of(variables: Iterable[Any]) -> tuple[Slot, ...]:
    if isinstance(variables, str) or hasattr(variables, "dtype") or not isinstance(variables, Iterable):
        raise PirkitError("use_var must be a list of variables")
    slots = tuple(map(_slot_of, variables))
    taken: set[str] = set()
    for name in [slot.name for slot in slots] + [slot.name + OFFSETS_SUFFIX for slot in slots if slot.lod_level]:
        if name in taken:
            raise PirkitError(f"use_var names {name!r} twice")
        taken.add(name)
    return slots


def _slot_of(variable: Any) -> Slot:
    try:
        name, dtype = str(variable.name), variable.dtype
        shape = tuple(-1 if size is None else operator.index(size) for size in variable.shape)
    except (AttributeError, TypeError, ValueError):
        raise PirkitError(f"use_var needs variables with a name, a shape and a dtype, not {variable!r:.80}") from None
    spelling = str(getattr(dtype, "name", getattr(dtype, "__name__", dtype))).rpartition(".")[2].lower()
    if spelling not in _DTYPES:
        raise PirkitError(f"use_var: {name!r} is {spelling}, but a slot is int64 or float32")
    lod_level = 0
    with contextlib.suppress(AttributeError, NotImplementedError):  # PIR's values have no levels
        lod_level = int(variable.lod_level)
    slot = Slot(name, shape, _DTYPES[spelling], lod_level)
    if not shape or min(slot.sample_shape, default=1) < 1:
        raise PirkitError(
            f"use_var: {name!r} has shape {list(shape)}, but a slot needs the batch first and then fixed sizes; "
            f"for samples that differ in length, use Slot({name!r}, [-1, 1], {slot.dtype!r}, lod_level=1)"
        )
    if lod_level and (lod_level != 1 or slot.width != 1):
        raise PirkitError(f"use_var: {name!r} differs in length, so it needs lod_level=1 and shape [-1, 1]")
    return slot


def kinds_of(slots: Sequence[Slot]) -> list[list[int]]:
    """The indices of the slots, grouped by all but their names."""
    kinds: dict[object, list[int]] = {}
    for index, slot in enumerate(slots):
        kinds.setdefault((slot.sample_shape, slot.dtype, slot.lod_level), []).append(index)
    return list(kinds.values())


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of different lengths: row i is `values[offsets[i]:offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @staticmethod
    def ranges(starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        """Row i counts up from `starts[i]`. No row is empty."""
        offsets = offsets_of(lengths)
        steps = np.ones(offsets[-1], np.int64)
        steps[:1] = starts[:1]
        steps[offsets[1:-1]] = starts[1:] - starts[:-1] - lengths[:-1] + 1
        return Ragged(np.cumsum(steps, out=steps), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> "Ragged":
        offsets = self.offsets[rows.start : rows.stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, rows: np.ndarray) -> "Ragged":
        starts = self.offsets.take(rows)
        places = Ragged.ranges(starts, self.offsets[1:].take(rows) - starts)
        return Ragged(self.values.take(places.values), places.offsets)

    def split(self, parts: int) -> list["Ragged"]:
        """In parts with as many rows each."""
        rows = len(self) // parts
        offsets = np.lib.stride_tricks.sliding_window_view(self.offsets, rows + 1)[::rows]
        values = (self.values[start:stop] for start, stop in itertools.pairwise(self.offsets[::rows].tolist()))
        return list(map(Ragged, values, offsets - offsets[:, :1]))

    def without_zeros(self) -> "Ragged":
        """As Paddle holds a slot in memory: floats below 1e-6 count as zero, and an emptied row is one 0."""
        is_zero = self.values == 0 if self.values.dtype.kind == "i" else np.abs(self.values) < np.float64(1e-6)
        if not is_zero.any():
            return self
        kept = ~is_zero
        emptied = np.diff(offsets_of(kept)[self.offsets]) == 0
        kept[self.offsets[:-1][emptied]] = True
        return Ragged(np.where(is_zero, 0, self.values)[kept], offsets_of(kept)[self.offsets])


Column = np.ndarray | Ragged


def _take(column: Column, rows: np.ndarray) -> Column:
    return column.take(rows) if isinstance(column, Ragged) else column.take(rows, axis=0)


def _join(columns: Sequence[Any]) -> Column:
    if not isinstance(columns[0], Ragged):
        return np.concatenate(columns)
    bases = itertools.accumulate((len(column.values) for column in columns), initial=0)
    offsets = np.concatenate([[0], *(column.offsets[1:] + base for column, base in zip(columns, bases))])
    return Ragged(np.concatenate([column.values for column in columns]), offsets)


def _rows(samples: np.ndarray, kind: Sequence[int]) -> np.ndarray:
    """Where these samples lie in a kind's column: a row for each of its slots."""
    return np.add.outer(np.arange(len(kind)), samples * len(kind))


@dataclass(frozen=True, eq=False)
class Samples:
    """A column for each kind of slot. With k slots in a kind, rows i * k to (i + 1) * k are sample i's."""

    columns: Sequence[Column]
    kinds: Sequence[Sequence[int]]

    @staticmethod
    def none(slots: Sequence[Slot]) -> "Samples":
        kinds = kinds_of(slots)
        columns = [
            Ragged(np.zeros(0, slot.dtype), np.zeros(1, np.int64))
            if slot.lod_level
            else np.zeros((0, *slot.sample_shape), slot.dtype)
            for slot in (slots[kind[0]] for kind in kinds)
        ]
        return Samples(columns, kinds)

    @staticmethod
    def from_slots(slots: Sequence[Slot], by_slot: Sequence[Column]) -> "Samples":
        """From a column for each slot."""
        kinds, columns = kinds_of(slots), list[Column]()
        for kind in kinds:
            joined = _join([by_slot[index] for index in kind])
            by_sample = np.arange(len(joined)).reshape(len(kind), -1).T
            columns.append(_take(joined, by_sample.ravel()))
        return Samples(columns, kinds)

    @staticmethod
    def join(parts: Sequence["Samples"]) -> "Samples":
        if len(parts) == 1:
            return parts[0]
        columns = [_join(columns) for columns in zip(*(part.columns for part in parts), strict=True)]
        return Samples(columns, parts[0].kinds)

    def __len__(self) -> int:
        return len(self.columns[0]) // len(self.kinds[0])

    def between(self, start: int, stop: int) -> "Samples":
        columns = [column[start * len(kind) : stop * len(kind)] for kind, column in zip(self.kinds, self.columns)]
        return Samples(columns, self.kinds)

    def take(self, samples: np.ndarray) -> "Samples":
        columns = [_take(column, _rows(samples, kind).T.ravel()) for kind, column in zip(self.kinds, self.columns)]
        return Samples(columns, self.kinds)

    def without_zeros(self) -> "Samples":
        return Samples([c.without_zeros() if isinstance(c, Ragged) else c for c in self.columns], self.kinds)

    def with_mixed(self, slots: Sequence[Slot], mixed: Mapping[int, Column]) -> "Samples":
        """Batches take these slots from these columns, which follow the others and replace any that did before."""
        kinds = kinds_of(slots)
        return Samples([*self.columns[: len(kinds)], *mixed.values()], [*kinds, *([index] for index in mixed)])

    def of_slot(self, index: int, samples: np.ndarray) -> Column:
        kind, column = next((kind, column) for kind, column in zip(self.kinds, self.columns) if index in kind)
        return _take(column, samples * len(kind) + kind.index(index))

    def batch(self, slots: Sequence[Slot], samples: np.ndarray) -> Batch:
        """A slot that is in two columns comes from the later."""
        dealt: dict[int, Column] = {}
        for kind, column in zip(self.kinds, self.columns):
            rows = _rows(samples, kind)
            parts = column.take(rows.ravel()).split(len(kind)) if isinstance(column, Ragged) else column.take(rows, 0)
            dealt.update(zip(kind, parts))
        batch: Batch = {}
        for index, slot in enumerate(slots):  # copies, so that keeping one array does not keep the others
            column = dealt[index]
            if isinstance(column, Ragged):
                batch[slot.name] = column.values[:, None].copy()
                batch[slot.name + OFFSETS_SUFFIX] = column.offsets.copy()
            else:
                batch[slot.name] = column.copy()
        return batch


def regroup(parts: Iterable[Samples], size: int) -> Iterator[Samples]:
    """The same samples, `size` at a time. The last group may be smaller."""
    waiting, missing = list[Samples](), size
    for part in parts:
        start, end = 0, len(part)
        while end - start >= missing:
            yield Samples.join([*waiting, part.between(start, start + missing)])
            start, waiting, missing = start + missing, [], size
        if start < end:
            waiting.append(part.between(start, end))
            missing -= end - start
    if waiting:
        yield Samples.join(waiting)
