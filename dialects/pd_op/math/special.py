"""Special functions that NumPy lacks."""

import math

import numpy as np
from numpy.polynomial import Chebyshev, chebyshev

from ...define.definition import pd
from ..common.formulas import traced_as

# erfc(x) = exp(-x^2) g(x), with g smooth in t = 2 / (2 + x). Its series is fitted to the C library's erfc.
_LARGEST = 26.0
_SERIES = Chebyshev.interpolate(
    lambda t: np.array([math.erfc(x) * math.exp(x * x) for x in 2 / t - 2]), 26, domain=[2 / (2 + _LARGEST), 1]
)


@traced_as(lambda x: 1 - pd.erf(x))
def erfc(x: np.ndarray) -> np.ndarray:
    size = np.abs(x.astype(np.float64))
    offset, slope = _SERIES.mapparms()
    terms = _SERIES.coef if x.dtype == np.float64 else _SERIES.coef[:13]
    tail = np.exp(-size * size) * chebyshev.chebval(offset + slope * 2 / (2 + np.minimum(size, _LARGEST)), terms)
    return np.where(x < 0, 2 - tail, tail)


def erf(x: np.ndarray) -> np.ndarray:
    # Near zero, 1 - erfc loses every digit.
    series = x * (2 / math.sqrt(math.pi)) * (1 - x * x / 3 + x**4 / 10 - x**6 / 42)
    return np.where(np.abs(x) < 0.02, series, 1 - erfc(x)).astype(x.dtype)


@traced_as(lambda x: pd.sigmoid(x))
def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def erfinv(x: np.ndarray) -> np.ndarray:
    size = np.abs(x.astype(np.float64))
    # Winitzki's estimate is good to three digits, and each of Halley's steps triples that.
    log = np.log1p(-size * size)
    middle = 2 / (math.pi * 0.147) + log / 2
    root = np.sqrt(np.maximum(np.sqrt(middle * middle - log / 0.147) - middle, 0))
    for _ in range(3):
        error = np.where(size < 0.5, erf(root) - size, (1 - size) - erfc(root))
        root = root - error / (2 / math.sqrt(math.pi) * np.exp(-root * root) + root * error)
    return np.copysign(np.where(size == 1, np.inf, root), x).astype(x.dtype)


# The gamma functions are reflected to positive arguments, and moved up to where Stirling's series is exact.
_STEPS = 12
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}


def _reflected(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A positive argument, and the angle of the reflection formula: exactly 0 at a pole."""
    x = x.astype(np.float64)
    return np.where(x <= 0, 1 - x, x), np.pi * (x - np.round(x))


def lgamma(x: np.ndarray) -> np.ndarray:
    low, angle = _reflected(x)
    z = low + _STEPS
    value = (z - 0.5) * np.log(z) - z + math.log(2 * math.pi) / 2 - sum(np.log(low + i) for i in range(_STEPS))
    value = value + sum(b / (n * (n - 1)) * z ** (1 - n) for n, b in _BERNOULLI.items())
    value = np.where(x <= 0, np.log(np.pi / np.abs(np.sin(angle))) - value, value)
    return np.where(np.isinf(x), np.inf, np.where((x == 1) | (x == 2), 0, value)).astype(x.dtype)


@traced_as(lambda x: pd.digamma(x))
def digamma(x: np.ndarray) -> np.ndarray:
    low, angle = _reflected(x)
    z = low + _STEPS
    value = np.log(z) - 0.5 / z - sum(b / n * z**-n for n, b in _BERNOULLI.items())
    value = value - sum(1 / (low + i) for i in range(_STEPS))
    value = np.where(x <= 0, value - np.pi / np.tan(angle), value)
    return np.where((x < 0) & (angle == 0), np.nan, value).astype(x.dtype)


@traced_as(lambda x: pd.polygamma(x, n=1))
def trigamma(x: np.ndarray) -> np.ndarray:
    low, angle = _reflected(x)
    z = low + _STEPS
    value = 1 / z + 0.5 / (z * z) + sum(b * z ** -(n + 1) for n, b in _BERNOULLI.items())
    value = value + sum((low + i) ** -2 for i in range(_STEPS))
    return np.where(x <= 0, (np.pi / np.sin(angle)) ** 2 - value, value).astype(x.dtype)
