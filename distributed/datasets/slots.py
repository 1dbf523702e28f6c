"""Slots, and samples held column by column."""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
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
        """Row i counts up from `starts[i]`."""
        offsets = offsets_of(lengths)
        values = np.repeat(starts - offsets[:-1], lengths)
        values += np.arange(len(values))
        return Ragged(values, offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | np.ndarray) -> "Ragged":
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : stop + 1]
            return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])
        starts = self.offsets[rows]
        places = Ragged.ranges(starts, self.offsets[rows + 1] - starts)
        return Ragged(self.values[places.values], places.offsets)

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


def _join(columns: Sequence[Any]) -> Column:
    if not isinstance(columns[0], Ragged):
        return np.concatenate(columns)
    lengths = np.concatenate([column.offsets[1:] - column.offsets[:-1] for column in columns])
    return Ragged(np.concatenate([column.values for column in columns]), offsets_of(lengths))


@dataclass(frozen=True, eq=False)
class Samples:
    """A column for each slot, with a row for each sample."""

    columns: Sequence[Column]

    @staticmethod
    def none(slots: Sequence[Slot]) -> "Samples":
        return Samples(
            [
                Ragged(np.zeros(0, slot.dtype), np.zeros(1, np.int64))
                if slot.lod_level
                else np.zeros((0, *slot.sample_shape), slot.dtype)
                for slot in slots
            ]
        )

    @staticmethod
    def join(parts: Sequence["Samples"]) -> "Samples":
        if len(parts) == 1:
            return parts[0]
        return Samples([_join(columns) for columns in zip(*(part.columns for part in parts), strict=True)])

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, rows: slice | np.ndarray) -> "Samples":
        return Samples([column[rows] for column in self.columns])

    def batch(self, slots: Sequence[Slot]) -> Batch:
        """The arrays are copies, which the caller may change."""
        batch: Batch = {}
        for slot, column in zip(slots, self.columns):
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
            yield Samples.join([*waiting, part[start : start + missing]])
            start, waiting, missing = start + missing, [], size
        if start < end:
            waiting.append(part[start:])
            missing -= end - start
    if waiting:
        yield Samples.join(waiting)
