"""Special functions that NumPy lacks."""

import math

import numpy as np
from numpy.polynomial import Chebyshev, chebyshev

# erfc(x) = exp(-x^2) g(x), with g smooth in t = 2 / (2 + x). Its series is fitted to the C library's erfc.
_LARGEST = 26.0
_SERIES = Chebyshev.interpolate(
    lambda t: np.array([math.erfc(x) * math.exp(x * x) for x in 2 / t - 2]), 26, domain=[2 / (2 + _LARGEST), 1]
)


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


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))
