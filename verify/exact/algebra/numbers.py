"""Rational numbers, some of which stand for unknowns.

An unknown scalar or size is a random number of 160 bits. Arithmetic on unknowns is then plain arithmetic, and two
different formulas agree only by a chance of about 2**-100. Nothing but + - * / is ever applied to such a number.
"""

import math
import random
from fractions import Fraction
from functools import lru_cache

import numpy as np

Number = int | Fraction
_BITS = 160
_LARGEST_KNOWN = 1 << 135
"""Every float32 is less."""
_SHORT_DECIMAL = 4
_LARGEST_SQUARE = 1 << 16
_LARGEST_HEAD = 1 << 10
_LEAST_SINGLE = 1e-37


def is_unknown(number: Number) -> bool:
    return abs(number.numerator) > _LARGEST_KNOWN or number.denominator > _LARGEST_KNOWN


def unknown(name: object) -> int:
    return random.Random(repr(name)).getrandbits(_BITS) | 1 << _BITS


@lru_cache(maxsize=1 << 12)
def unknown_size(index: int) -> int:
    """A prime, so that a product of sizes shows its factors."""
    candidate = unknown(("size", index)) | 1
    while pow(2, candidate - 1, candidate) != 1:
        candidate += 2
    return candidate


INFINITY, NAN = unknown("inf"), unknown("nan")


def ratio(a: Number, b: Number) -> Number:
    return 1 if a == b else simplest(Fraction(a, b))


def simplest(number: Number) -> Number:
    """Python's integers are much faster than its fractions."""
    return number.numerator if number.denominator == 1 else number


def to_the(number: Number, power: int) -> Number:
    return number if number == 1 or power == 1 else simplest(Fraction(number) ** power)


def exact(value: float | Number, is_double: bool = False) -> Number:
    """The number that a constant of an op stands for. Only ops on float64 see more than its first 24 bits."""
    if not isinstance(value, float):
        return value
    if not math.isfinite(value):
        return NAN if math.isnan(value) else INFINITY * (1 if value > 0 else -1)
    if value.is_integer():
        return int(value)
    if abs(value) < _LEAST_SINGLE or (is_double and value not in (float(np.float32(value)), float(_decimal(value)))):
        return Fraction(repr(value))
    return _meant_by(abs(value), is_double) * (1 if value > 0 else -1)


def _decimal(value: float) -> str:
    return np.format_float_scientific(np.float32(value))


@lru_cache(maxsize=1 << 12)
def _meant_by(value: float, is_double: bool) -> Number:
    """The float32 nearest to 1e-5, to 1/24 or to 1/sqrt(8) is read as that, so that x / 24 equals x * (1/24)."""
    single, decimal = np.float32(value), _decimal(value)
    if len(decimal.partition("e")[0].replace(".", "")) > _SHORT_DECIMAL and value < 1:
        count, square = round(1 / float(single)), round(float(single) ** -2)
        if np.float32(1 / count) == single:
            return Fraction(1, count)
        roots = [square**-0.5]
        if square <= _LARGEST_HEAD and not is_double:
            roots.append(float(f"{roots[0]:.6g}"))  # as Paddle's text spells the scale of attention
        if square < _LARGEST_SQUARE and single in map(np.float32, roots):
            return 1 / Fraction(_decimal(square**0.5))
    return simplest(Fraction(decimal))
