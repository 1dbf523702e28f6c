"""Bessel functions and the relatives of the gamma function."""

import math

import numpy as np

from ...define.definition import op, pd
from ...define.dims import Dims, broadcast
from ...define.kinds import Float, Tensor
from ..common.families import sum_to, unary
from ..common.formulas import Traced


def _scaled_bessel(order: int, x: np.ndarray) -> np.ndarray:
    """exp(-|x|) I(x), from the power series near zero and the asymptotic one beyond."""
    size = np.abs(x).astype(np.float64)
    near, far = np.minimum(size, 25), np.maximum(size, 25)
    series = term = (near / 2) ** order * np.exp(-near)
    for k in range(1, 50):
        term = term * (near * near / (4 * k * (k + order)))
        series = series + term
    tail = term = 1 / np.sqrt(2 * np.pi * far)
    for k in range(1, 20):
        term = term * (((2 * k - 1) ** 2 - 4 * order) / (8 * k * far))
        tail = tail + term
    return np.where(size < 25, series, tail) * np.sign(x) ** order


def _bessel(order: int, x: np.ndarray) -> np.ndarray:
    return _scaled_bessel(order, x) * np.exp(np.abs(x).astype(np.float64))


def _over(out: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.where(x == 0, 0.5, out / x)


unary("i0", lambda x: _bessel(0, x), lambda x, out_grad: out_grad * _bessel(1, x), floats=True)
unary("i1", lambda x: _bessel(1, x), lambda x, out, out_grad: out_grad * (_bessel(0, x) - _over(out, x)), floats=True)
unary(
    "i0e",
    lambda x: _scaled_bessel(0, x),
    lambda x, out, out_grad: out_grad * (_scaled_bessel(1, x) - np.sign(x) * out),
    floats=True,
)
unary(
    "i1e",
    lambda x: _scaled_bessel(1, x),
    lambda x, out, out_grad: out_grad * (_scaled_bessel(0, x) - np.sign(x) * out - _over(out, x)),
    floats=True,
)

# B(2k) / (2k)!, for the Euler-Maclaurin formula.
_BERNOULLI = (1 / 12, -1 / 720, 1 / 30240, -1 / 1209600, 1 / 47900160, -691 / 1307674368000)


def _polygamma(x: np.ndarray, n: int) -> np.ndarray:
    """From Hurwitz's zeta function: the first terms of its sum, and an estimate of the rest."""
    if isinstance(x, Traced):
        return Traced(pd.polygamma(x.symbol, n=n))  # pyright: ignore[reportReturnType]
    if n == 0:
        return pd.digamma.kernel(x)
    x, total, power = x.astype(np.float64), np.zeros(x.shape), n + 1
    if (x < -1e5).any():
        raise ValueError("polygamma is computed only from -100000 on")
    while (is_small := x < 20 + n).any():
        total, x = total + np.where(is_small, x**-power, 0), x + is_small
    total = total + x**-n / n + x**-power / 2
    for k, factor in enumerate(_BERNOULLI, 1):
        total = total + factor * math.prod(range(power, power + 2 * k - 1)) * x ** (1 - power - 2 * k)
    return (-1) ** power * math.factorial(n) * total


unary("polygamma", _polygamma, lambda x, out_grad, n: out_grad * _polygamma(x, n + 1), floats=True, n=1)
unary("gammaln", lambda x: pd.lgamma.kernel(x), lambda x, out_grad: out_grad * _polygamma(x, 0), floats=True)


def _gamma_density(a: np.ndarray, x: np.ndarray, extra: int) -> np.ndarray:
    """x^(a + extra) exp(-x) / gamma(a)"""
    a, x = a.astype(np.float64), x.astype(np.float64)
    return np.exp(np.where(a + extra == 0, 0, (a + extra) * np.log(x)) - x - pd.lgamma.kernel(a))


@op
def gammaincc(x: Float, y: Float) -> Tensor:
    """The regularised upper incomplete gamma function: a series below the mode, a continued fraction above it."""
    a, z = np.broadcast_arrays(x.astype(np.float64), y.astype(np.float64))
    is_low = z < a + 1
    series = fraction = np.zeros(a.shape)
    for k in range(100 + 10 * int(math.sqrt(np.abs(a[np.isfinite(a)]).max(initial=0))), 0, -1):
        series = z / (a + k) * (1 + series)
        fraction = k * (a - k) / (z + 2 * k + 1 - a + fraction)
    front = _gamma_density(a, z, 0)
    out = np.where(is_low, 1 - front * (1 + series) / a, front / (z + 1 - a + fraction))
    return np.where(z == np.inf, 0, out).astype(x.dtype)


gammaincc.dims(lambda x, y: Dims(x.like(broadcast(x.dims, y.dims))))


@gammaincc.grad("y")
def _(x: Float, y: Float, out_grad: Float) -> Tensor:
    return sum_to(-out_grad * _gamma_density(x, y, -1), y)
