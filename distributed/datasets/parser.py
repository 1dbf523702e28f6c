"""Paddle's slot format. A line is a sample: for each slot, a count and that many values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...dialects.caching import cached_property
from ...dialects.errors import PirkitError
from .numbers import Words, check_float, read_integer
from .slots import Column, Ragged, Samples, Slot, kinds_of

_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")


class BadLine(PirkitError):
    """Carries the cause, and the line's index in the text. Whoever knows the file adds it."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


@dataclass(frozen=True)
class SlotFormat:
    """`labels` name the one-word fields before the slots, which are skipped."""

    slots: Sequence[Slot]
    labels: Sequence[str] = ()

    def parse(self, text: bytes) -> tuple[Samples, int]:
        """The samples of a text, and the number of its lines."""
        try:
            words = Words(text)
            edges = words.line_edges()
            is_filled = edges[:-1] < edges[1:]
            return self._read(words, edges[:-1][is_filled], edges[1:][is_filled]), len(is_filled)
        except ValueError:
            for index, line in enumerate(text.split(b"\n")):
                if cause := self._fault(line):
                    raise BadLine(index, cause) from None
            raise

    @cached_property
    def _widths(self) -> np.ndarray:
        """The values in each field, or 0 where that differs between lines."""
        return np.array([1] * len(self.labels) + [0 if slot.lod_level else slot.width for slot in self.slots])

    @cached_property
    def _kinds(self) -> list[list[int]]:
        return kinds_of(self.slots)

    def _read(self, words: Words, starts: np.ndarray, ends: np.ndarray) -> Samples:
        """From each line's first word and the word after its last. It only notices that some line is bad."""
        if not len(starts):
            return Samples.none(self.slots)
        heads = self._find_counts(words, starts, ends)[len(self.labels) :]
        columns: list[Column] = []
        for kind in self._kinds:
            slot = self.slots[kind[0]]
            read = words.integers if slot.dtype == "int64" else words.floats
            first = heads[kind].T.ravel() + 1
            if slot.lod_level:
                places = Ragged.ranges(first, heads[1:][kind].T.ravel() - first)
                columns.append(Ragged(read(places.values), places.offsets))
            else:
                values = read(np.add.outer(first, np.arange(slot.width)).ravel())
                columns.append(values.reshape(-1, *slot.sample_shape))
        return Samples(columns, self._kinds)

    def _find_counts(self, words: Words, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Where the counts stand: a row for each field, and a last one for the ends of the lines."""
        widths = self._widths
        _expect(ends - starts >= len(widths) + widths.sum())
        heads = np.empty((len(widths) + 1, len(starts)), np.int64)
        heads[0] = starts
        for width, at, following in zip(widths.tolist(), heads, heads[1:]):
            np.add(at, 1 + width if width else words.field_sizes(at), out=following)
        _expect(heads[-1] == ends)
        fixed = np.flatnonzero(widths)
        _expect(words.field_sizes(heads[fixed]) == 1 + widths[fixed, None])
        return heads

    def _fault(self, line: bytes) -> str | None:
        """What is wrong with one line, if anything."""
        words, at = line.split(), 0
        if not words:
            return None
        fields = [(label, None) for label in self.labels]
        fields += [(f"slot {slot.name!r} ({n} of {len(self.slots)})", slot) for n, slot in enumerate(self.slots, 1)]
        for title, slot in fields:
            try:
                at = _check_field(words, at, slot)
            except ValueError as error:
                return f"{title}: {error}{_hint(line)}"
        if at < len(words):
            return f"{fields[-1][0]}: it is the last in use_var, but {_show(words[at])} follows it{_hint(line)}"
        return None


def _expect(condition: np.ndarray) -> None:
    if not condition.all():
        raise ValueError("a line does not fit the slots")


def _check_field(words: Sequence[bytes], at: int, slot: Slot | None) -> int:
    """Returns where the next field starts."""
    if at == len(words):
        raise ValueError("the line ends before it")
    try:
        count = read_integer(words[at])
    except ValueError:
        count = 0
    if count < 1:
        raise ValueError(f"expected a count above 0, found {_show(words[at])}")
    if not slot and count != 1:
        raise ValueError(f"the count is {count}, but must be 1")
    if slot and not slot.lod_level and count != slot.width:
        hint = "; a slot whose length differs needs lod_level=1" * (slot.width == 1)
        raise ValueError(f"the count is {count}, but shape {list(slot.shape)} takes {slot.width} a sample{hint}")
    values = words[at + 1 : at + 1 + count]
    for word in values:
        try:
            if slot:
                (read_integer if slot.dtype == "int64" else check_float)(word)
            elif _CONTROL.search(word):
                raise ValueError("holds a control character")
        except ValueError as error:
            raise ValueError(f"{_show(word)} {error}") from None
    if len(values) < count:
        raise ValueError(f"the count is {count}, but the line ends after {len(values)} of them")
    return at + 1 + count


def _show(word: bytes) -> str:
    return repr(word[:40].decode(errors="replace") + "..." * (len(word) > 40))


def _hint(line: bytes) -> str:
    if line.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "; this is UTF-16, so save it as UTF-8 or use pipe_command='iconv -f utf-16 -t utf-8'"
    if line.startswith(b"\x1f\x8b"):
        return "; this is gzip data, so end the file's name in .gz or use pipe_command='gzip -dc'"
    if b"\r" in line.strip() and not _CONTROL.search(line):
        return "; a carriage return alone does not end a line"
    return ""
