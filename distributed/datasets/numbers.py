"""Decimal text to numbers: the usual spellings eight digits at a time in NumPy, the rest one by one."""

import math
import re
from decimal import Decimal

import numpy as np

_INTEGER = re.compile(rb"([+-]?)0*(\d{1,20})")
_FLOAT = re.compile(rb"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|(inf|infinity|nan))", re.IGNORECASE)
_FLOAT32_OVERFLOW = 2**128 - 2**103
_MARGIN = 24
_LAST_BYTES = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(9)], np.uint64)
_POWERS_OF_TEN = np.array([float(10**power) for power in range(21)])
_LARGEST_HEAD, _LARGEST_TAIL = divmod(2**64 - 1, 10**16)


def read_integer(word: bytes) -> int:
    """Paddle's ids are unsigned, and its tensors signed: an id of 2**63 or more keeps its bits."""
    match = _INTEGER.fullmatch(word)
    if not match and not re.fullmatch(rb"[+-]?\d+", word):
        raise ValueError("is not an integer")
    if not match or not -(2**63) <= (value := int(match[1] + match[2])) < 2**64:
        raise ValueError("does not fit in 64 bits")
    return value - 2**64 if value >= 2**63 else value


def read_float(word: bytes) -> float:
    """A float64 that rounds to the float32 nearest to the word."""
    match = _FLOAT.fullmatch(word)
    if not match:
        raise ValueError("is not a number")
    value = float(word)
    if match[1]:
        return value
    # Rounding twice goes wrong only if the first lands on a tie of the second, and a tie has at most 25 bits.
    if value and (math.frexp(value)[0] * 2**25).is_integer():
        if side := int(Decimal(word.decode()).compare(Decimal(value))):
            value = math.nextafter(value, side * math.inf)
    if abs(value) >= _FLOAT32_OVERFLOW:
        raise ValueError("is too large for float32")
    return value


class Words:
    """The blank-separated words of a text. A word that is not the number asked for raises ValueError."""

    def __init__(self, text: bytes) -> None:
        self._text = b"".join([b" " * _MARGIN, text, b"\n"])
        self._bytes = np.frombuffer(self._text, np.uint8)
        # Entry i is the eight bytes from byte i on.
        self._eights = np.ndarray((len(self._text) - 7,), "<u8", self._text, strides=(1,))
        is_blank = self._bytes <= ord(" ")
        edges = np.flatnonzero(is_blank[1:] != is_blank[:-1])
        self._starts, self._ends = edges[::2] + 1, edges[1::2] + 1
        lengths = self._ends - self._starts
        values, is_read = self._eight_digits(self._ends, lengths)
        # Counts are looked up slot after slot, so short numbers are read ahead. Any other word is -1.
        self._short = values.view(np.int64) | (is_read & (lengths <= 8)).view(np.int8) - 1

    def lines(self) -> tuple[np.ndarray, np.ndarray]:
        """For each line that is not blank, the index of its first word and of the word after its last."""
        controls = np.flatnonzero(self._bytes < ord(" "))
        kinds = self._bytes[controls]
        if ((kinds < ord("\t")) | (kinds > ord("\r"))).any():
            raise ValueError("a control character")
        ends = np.searchsorted(self._starts, controls[kinds == ord("\n")])
        starts = np.concatenate([[0], ends[:-1]])
        return starts[starts < ends], ends[starts < ends]

    def integers(self, indices: np.ndarray) -> np.ndarray:
        values = self._short[indices]
        if len(rest := (values < 0).nonzero()[0]):
            values[rest] = self._long_integers(indices[rest])
        return values

    def _long_integers(self, indices: np.ndarray) -> np.ndarray:
        starts, ends = self._starts[indices], self._ends[indices]
        is_negative = self._bytes[starts] == ord("-")
        sizes, is_read = self._digits(starts + is_negative, ends)
        if is_negative.any():
            is_read &= ~is_negative | (ends - starts > 1) & (sizes <= 2**63)
            np.negative(sizes, out=sizes, where=is_negative)
        values, rest = sizes.view(np.int64), np.flatnonzero(~is_read)
        values[rest] = list(map(read_integer, self._cut(starts[rest], ends[rest])))
        return values

    def floats(self, indices: np.ndarray) -> np.ndarray:
        starts, ends = self._starts[indices], self._ends[indices]
        is_negative = self._bytes[starts] == ord("-")
        first = starts + is_negative
        points = self._find(self._bytes == ord("."), first, ends)
        values, is_read = self._decimals(first, points, ends)
        if not is_read.all():
            rest = np.flatnonzero(~is_read)
            values[rest], is_read[rest] = self._scientific(first[rest], points[rest], ends[rest])
        # The sums above are a few last places off, which matters only beside a tie between two float32s.
        is_read &= np.abs((values.view(np.int64) & 2**29 - 1) - 2**28) > 16
        values *= 1 - 2 * is_negative.view(np.int8)
        rest = np.flatnonzero(~is_read)
        values[rest] = list(map(read_float, self._cut(starts[rest], ends[rest])))
        return values.astype(np.float32)

    def _cut(self, starts: np.ndarray, ends: np.ndarray) -> list[bytes]:
        return [self._text[start:end] for start, end in zip(starts.tolist(), ends.tolist())]

    def _find(self, is_wanted: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The first wanted byte of each span, or the span's end."""
        is_wanted[-1] = True
        places = np.flatnonzero(is_wanted)
        return np.minimum(places[np.searchsorted(places, starts)], ends)

    def _decimals(self, starts: np.ndarray, points: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        after = np.minimum(points + 1, ends)
        whole, is_whole = self._digits(starts, points)
        fraction, is_fraction = self._digits(after, ends)
        values = whole + fraction / _POWERS_OF_TEN.take(ends - after, mode="clip")
        return values, is_whole & is_fraction & (points > starts)

    def _scientific(self, starts: np.ndarray, points: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        marks = self._find(self._bytes | 0x20 == ord("e"), starts, ends)
        values, is_read = self._decimals(starts, np.minimum(points, marks), marks)
        after = np.minimum(marks + 1, ends)
        is_negative = self._bytes[after] == ord("-")
        after += is_negative | (self._bytes[after] == ord("+"))
        powers, is_power = self._digits(after, ends)
        # Within 10**±17, no value leaves float32's normal range.
        is_read &= is_power & (after < ends) & (powers <= 17)
        scales = _POWERS_OF_TEN[np.minimum(powers, 17)]
        return np.where(is_negative, values / scales, values * scales), is_read

    def _digits(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each span as a uint64, and whether it is one."""
        lengths = ends - starts
        values, is_read = self._eight_digits(ends, lengths)
        for skipped in (8, 16):
            is_long = lengths > skipped
            count = np.count_nonzero(is_long)
            if not count:
                break
            long = slice(None) if 2 * count > len(lengths) else np.flatnonzero(is_long)  # picking most costs more
            head, is_head = self._eight_digits(ends[long] - skipped, lengths[long] - skipped)
            tail = values[long]
            if skipped == 16:
                is_head &= (head + (tail > _LARGEST_TAIL) <= _LARGEST_HEAD) & (lengths[long] <= 20)
            values[long] = head * 10**skipped + tail
            is_read[long] &= is_head
        return values, is_read

    def _eight_digits(self, ends: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The last eight bytes of each span, at most. Neighbours merge in pairs: digits, then twos, then fours."""
        lanes = self._eights[ends - 8]
        lanes ^= 0x3030303030303030
        lanes &= _LAST_BYTES.take(lengths, mode="clip")
        is_read = ((lanes + 0x7676767676767676) | lanes) & 0x8080808080808080 == 0
        for bits, scale, mask in ((8, 10, 0x00FF00FF00FF00FF), (16, 100, 0x0000FFFF0000FFFF), (32, 10000, None)):
            lanes *= (scale << bits) + 1
            lanes >>= bits
            if mask:
                lanes &= mask
        return lanes, is_read
