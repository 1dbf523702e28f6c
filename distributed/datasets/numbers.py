"""A text's words as numbers. Arrow converts them; the two checks say what is wrong with a word that it refuses."""

import re
from decimal import Decimal
from typing import Any

import numpy as np

_INTEGER = re.compile(rb"([+-]?)0*(\d{1,20})")
_FLOAT = re.compile(rb"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|(inf|infinity|nan))", re.IGNORECASE)
_FLOAT32_OVERFLOW = 2**128 - 2**103
_MOST_DIGITS = 4
"""A text has room for few counts with more."""
_LONE_READS = 4
"""After so many calls to Arrow for a few counts each, it is cheaper to read all words as short as those in one."""


def read_integer(word: bytes) -> int:
    """Paddle's ids are unsigned, and its tensors signed: an id of 2**63 or more keeps its bits."""
    match = _INTEGER.fullmatch(word)
    if not match and not re.fullmatch(rb"[+-]?\d+", word):
        raise ValueError("is not an integer")
    if not match or not -(2**63) <= (value := int(match[1] + match[2])) < 2**64:
        raise ValueError("does not fit in 64 bits")
    return value - 2**64 if value >= 2**63 else value


def check_float(word: bytes) -> None:
    match = _FLOAT.fullmatch(word)
    if not match:
        raise ValueError("is not a number")
    size = abs(float(word))
    if size == _FLOAT32_OVERFLOW:  # float64 may have rounded it up
        size = Decimal(word.decode()).copy_abs()
    if size >= _FLOAT32_OVERFLOW and not match[1]:
        raise ValueError("is too large for float32")


class Words:
    """The blank-separated words of a text. A word that is not the number asked for raises ValueError."""

    def __init__(self, text: bytes) -> None:
        import pyarrow  # only now: it is slow to import, and every rank imports this module

        self._bytes = np.frombuffer(text, np.uint8)
        is_blank = np.empty(len(text) + 2, bool)
        is_blank[0] = is_blank[-1] = True
        np.less_equal(self._bytes, ord(" "), out=is_blank[1:-1])
        self._edges = np.flatnonzero(is_blank[1:] != is_blank[:-1]).astype(np.int64, copy=False)
        # Words and the gaps between them in turn, so that Arrow reads the text where it lies.
        buffers = [None, pyarrow.py_buffer(self._edges), pyarrow.py_buffer(text)]
        self._spans = pyarrow.Array.from_buffers(pyarrow.large_binary(), max(0, len(self._edges) - 1), buffers)

        # Only the last character of each word is kept, so a word of one digit is one that still starts with a digit.
        last_characters = self._bytes * is_blank[2:].view(np.uint8)
        digits = last_characters[self._edges[::2]] - np.uint8(ord("0"))
        self._field_sizes = ((1 + digits) * ((digits >= 1) & (digits <= 9))).astype(np.uint16)
        """Of each word, if it were a count, or 0 where unknown."""
        self._known_digits, self._lone_reads = 1, 0

    def __len__(self) -> int:
        return len(self._edges) // 2

    def line_edges(self) -> np.ndarray:
        """The index of each line's first word, and at last the number of words."""
        controls = np.flatnonzero(self._bytes < ord(" "))
        kinds = self._bytes[controls]
        if ((kinds < ord("\t")) | (kinds > ord("\r"))).any():
            raise ValueError("a control character")
        inner = np.searchsorted(self._edges, controls[kinds == ord("\n")], "right") // 2
        return np.concatenate([[0], inner, [len(self)]])

    def field_sizes(self, indices: np.ndarray) -> np.ndarray:
        """The words in the fields that start here: a count, and that many values.

        A wrong count may have led past the last word, which then stands in.
        """
        sizes = self._field_sizes.take(indices, mode="clip").astype(np.int64)
        if np.count_nonzero(sizes) < sizes.size:
            is_unknown = sizes == 0
            counts = self.integers(np.minimum(indices[is_unknown], len(self) - 1))
            if counts.min() < 1 or counts.max() > len(self):
                raise ValueError("a wild count")
            sizes[is_unknown] = counts + 1
            self._lone_reads += 1
            digits = min(len(str(counts.max())), _MOST_DIGITS)
            if self._lone_reads >= _LONE_READS and digits > self._known_digits:
                self._read_short_words(digits)
        return sizes

    def _read_short_words(self, digits: int) -> None:
        import pyarrow.compute

        lengths = self._edges[1::2] - self._edges[::2]
        indices = np.flatnonzero((lengths > self._known_digits) & (lengths <= digits))
        words = self._take(indices)
        is_decimal = pyarrow.compute.call_function("ascii_is_decimal", [words.view("large_string")])
        counts = words.filter(is_decimal).cast("uint16").to_numpy()
        self._field_sizes[indices[np.asarray(is_decimal)]] = (1 + counts) * (counts >= 1)
        self._known_digits = digits

    def integers(self, indices: np.ndarray) -> np.ndarray:
        words = self._take(indices)
        characters = np.frombuffer(words.buffers()[2], np.uint8, words.total_values_length)
        if characters.max() > ord("9"):
            raise ValueError("a letter")  # Arrow would read 0x10
        if characters.min() >= ord("0"):
            return words.cast("uint64").to_numpy().view(np.int64)
        first = self._bytes[self._edges[2 * indices]]
        is_unsigned, is_negative = first >= ord("0"), first == ord("-")
        is_other = ~is_unsigned & ~is_negative  # Arrow takes no plus sign
        values = np.empty(len(indices), np.int64)
        values[is_unsigned] = words.filter(is_unsigned).cast("uint64").to_numpy().view(np.int64)
        values[is_negative] = words.filter(is_negative).cast("int64").to_numpy()
        values[is_other] = [read_integer(word) for word in words.filter(is_other).to_pylist()]
        return values

    def floats(self, indices: np.ndarray) -> np.ndarray:
        values = self._take(indices).cast("float32").to_numpy()
        for word in set(self._take(indices[~np.isfinite(values)]).to_pylist()):  # to Arrow, 1e39 is infinity
            check_float(word)
        return values

    def _take(self, indices: np.ndarray) -> Any:
        return self._spans.take(2 * indices)
