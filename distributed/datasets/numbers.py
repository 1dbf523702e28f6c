"""A text's words as numbers. Arrow converts them; the two checks say what is wrong with a word that it refuses."""

import re
from decimal import Decimal

import numpy as np

_INTEGER = re.compile(rb"([+-]?)0*(\d{1,20})")
_FLOAT = re.compile(rb"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|(inf|infinity|nan))", re.IGNORECASE)
_FLOAT32_OVERFLOW = 2**128 - 2**103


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

        padded = np.frombuffer(b"".join([b" ", text, b"\n"]), np.uint8)
        is_blank = padded <= ord(" ")
        self._bytes = padded[1:]
        edges = np.flatnonzero(is_blank[1:] != is_blank[:-1]).astype(np.int64, copy=False)
        self._starts = edges[::2].copy()
        self._first, self._second = self._bytes.take(self._starts), self._bytes[1:].take(self._starts)
        self._digits = self._first - np.uint8(ord("0"))
        self._digits *= (self._digits <= 9) & (self._second <= ord(" "))
        """The value of each word that is one digit, and 0 for the others."""
        # Words and the gaps between them in turn, so that Arrow reads the text where it lies.
        buffers = [None, pyarrow.py_buffer(edges), pyarrow.py_buffer(self._bytes)]
        self._spans = pyarrow.Array.from_buffers(pyarrow.large_binary(), max(0, len(edges) - 1), buffers)

    def lines(self) -> tuple[np.ndarray, np.ndarray]:
        """For each line that is not blank, the index of its first word and of the word after its last."""
        controls = np.flatnonzero(self._bytes < ord(" "))
        kinds = self._bytes[controls]
        if ((kinds < ord("\t")) | (kinds > ord("\r"))).any():
            raise ValueError("a control character")
        ends = np.searchsorted(self._starts, controls[kinds == ord("\n")])
        starts = np.concatenate([[0], ends[:-1]])
        return starts[starts < ends], ends[starts < ends]

    def counts(self, indices: np.ndarray) -> np.ndarray:
        """As `integers`, but quick where most are one digit."""
        values = self._digits.take(indices).astype(np.int64)
        if np.count_nonzero(values) < len(values):
            others = np.flatnonzero(values == 0)
            values[others] = self.integers(indices[others])
        return values

    def integers(self, indices: np.ndarray) -> np.ndarray:
        first = self._first.take(indices)
        if (self._second.take(indices) > ord("9")).any():
            raise ValueError("a letter")  # Arrow would read 0x10
        is_unsigned = first >= ord("0")
        if is_unsigned.all():
            return self._cast(indices, "uint64").view(np.int64)
        is_negative = first == ord("-")
        is_other = ~is_unsigned & ~is_negative  # Arrow takes no plus sign
        values = np.empty(len(indices), np.int64)
        values[is_unsigned] = self._cast(indices[is_unsigned], "uint64").view(np.int64)
        values[is_negative] = self._cast(indices[is_negative], "int64")
        values[is_other] = [read_integer(word) for word in self._words(indices[is_other])]
        return values

    def floats(self, indices: np.ndarray) -> np.ndarray:
        values = self._cast(indices, "float32")
        for word in set(self._words(indices[~np.isfinite(values)])):  # to Arrow, 1e39 is infinity
            check_float(word)
        return values

    def _cast(self, indices: np.ndarray, dtype: str) -> np.ndarray:
        return self._spans.take(2 * indices).cast(dtype).to_numpy()

    def _words(self, indices: np.ndarray) -> list[bytes]:
        return self._spans.take(2 * indices).to_pylist()
