"""Element-wise functions of one tensor."""

import math

import numpy as np

from ...define.definition import op, pd
from ...define.dims import Dims, Shaped
from ...define.kinds import Double, DType, Fed, Scalar, Tensor
from ...ir.builder import Symbol, producer
from ...types import is_float
from ..common.families import double, unary
from ..common.formulas import Traced
from . import special

unary("square", np.square, lambda x, out_grad: 2 * x * out_grad)
unary("sqrt", np.sqrt, lambda out, out_grad: out_grad * 0.5 / out, floats=True)
unary("rsqrt", lambda x: 1 / np.sqrt(x), lambda out, out_grad: -0.5 * out_grad * out**3, floats=True)
unary("reciprocal", lambda x: 1 / x, lambda out, out_grad: -out_grad * out * out, floats=True)
unary("exp", np.exp, lambda out, out_grad: out_grad * out, floats=True)
unary("log", np.log, lambda x, out_grad: out_grad / x, floats=True)
unary("sin", np.sin, lambda x, out_grad: out_grad * np.cos(x), floats=True)
unary("cos", np.cos, lambda x, out_grad: -out_grad * np.sin(x), floats=True)
unary("tanh", np.tanh, lambda out, out_grad: out_grad * (1 - out * out), floats=True)
unary("erf", special.erf, lambda x, out_grad: out_grad * (2 / math.sqrt(math.pi)) * np.exp(-x * x), floats=True)
unary("logical_not", np.logical_not, dtype="bool")
unary("bitwise_not", np.invert)
unary("tan", np.tan, lambda x, out_grad: out_grad / np.cos(x) ** 2, floats=True)
unary("asin", np.arcsin, lambda x, out_grad: out_grad / np.sqrt(1 - x * x), floats=True)
unary("acos", np.arccos, lambda x, out_grad: -out_grad / np.sqrt(1 - x * x), floats=True)
unary("atan", np.arctan, lambda x, out_grad: out_grad / (1 + x * x), floats=True)
unary("sinh", np.sinh, lambda x, out_grad: out_grad * np.cosh(x), floats=True)
unary("cosh", np.cosh, lambda x, out_grad: out_grad * np.sinh(x), floats=True)
unary("asinh", np.arcsinh, lambda x, out_grad: out_grad / np.sqrt(x * x + 1), floats=True)
unary("acosh", np.arccosh, lambda x, out_grad: out_grad / np.sqrt(x * x - 1), floats=True)
unary("atanh", np.arctanh, lambda x, out_grad: out_grad / (1 - x * x), floats=True)
unary("expm1", np.expm1, lambda out, out_grad: out_grad * (out + 1), floats=True)
unary("log1p", np.log1p, lambda x, out_grad: out_grad / (1 + x), floats=True)
unary("log2", np.log2, lambda x, out_grad: out_grad / (x * math.log(2)), floats=True)
unary("log10", np.log10, lambda x, out_grad: out_grad / (x * math.log(10)), floats=True)
unary("erfinv", special.erfinv, lambda out, out_grad: out_grad * math.sqrt(math.pi / 4) * np.exp(out**2), floats=True)
unary("lgamma", special.lgamma, lambda x, out_grad: out_grad * special.digamma(x), floats=True)
unary("digamma", special.digamma, lambda x, out_grad: out_grad * special.trigamma(x), floats=True)
unary("conj", np.conj).vjp(lambda out_grad: pd.conj(out_grad))


def _logit(x: np.ndarray, eps: float) -> np.ndarray:
    x = np.clip(x, eps, 1 - eps) if eps else x
    return np.log(x / (1 - x))


def _logit_grad(x: np.ndarray, out_grad: np.ndarray, eps: float) -> np.ndarray:
    return np.where((x < eps) | (x > 1 - eps), 0 if eps else np.nan, out_grad / (x * (1 - x)))


unary("logit", _logit, _logit_grad, floats=True, eps=double(1e-6))


def no_gradient(out_grad: Tensor) -> Tensor:
    return np.zeros_like(out_grad)


unary("sign", np.sign).vjp(lambda out_grad: pd.full_like(out_grad, value=0))
unary("floor", np.floor, no_gradient)
unary("ceil", np.ceil, no_gradient)
unary("round", lambda x, decimals: np.round(x, decimals), decimals=0).grad("x")(no_gradient)


@op
def trunc(input: Tensor) -> Tensor:
    return np.trunc(input).astype(input.dtype, copy=False)


trunc.dims(lambda input: Dims(input.like()))
trunc.grad("input")(no_gradient)


@op
def abs_(x: Tensor) -> Tensor:
    return np.abs(x)


abs_.dims(lambda x: Dims(x.like(dtype=np.abs(np.zeros((), x.dtype)).dtype)))


@abs_.grad("x")
def abs_grad(x: Tensor, out_grad: Tensor) -> Tensor:
    return np.where(x == 0, 0, out_grad * np.sign(x))  # also under a root, whose slope at 0 is infinite


abs_grad.vjp(lambda x, x_grad_grad: (None, abs_grad(x, x_grad_grad)))


@op
def assign(x: Tensor) -> Tensor:
    return x


assign.dims(lambda x: Dims(x.like(), linear=[[x]]))
assign.vjp(lambda out_grad: out_grad)
assign.simplify(lambda x: x)


@op(exact=True)
def cast(x: Tensor, *, dtype: DType) -> Tensor:
    return x.astype(dtype)


@cast.dims
def _(x: Shaped, *, dtype: str) -> Dims:
    """A wider float rounds nothing, so the terms of a sum may be cast one by one."""
    result = x.like(dtype=dtype)
    widens = is_float(x.dtype) and is_float(result.dtype) and result.dtype.itemsize > x.dtype.itemsize
    return Dims(result, linear=[[x]] if widens else [])


cast.vjp(lambda x, out_grad: pd.cast(out_grad, dtype=x.dtype))
cast.simplify(lambda x, dtype: x if x.dtype == dtype else None)


@op
def scale(x: Tensor, *, scale: Fed[Double] = 1.0, bias: Scalar = 0.0, bias_after_scale: bool = True) -> Tensor:
    factor, shift = (np.asarray(value).astype(x.dtype) for value in (scale, bias))
    if not bias:
        return x * factor
    return x * factor + shift if bias_after_scale else (x + shift) * factor


scale.dims(lambda x, bias: Dims(x.like(), linear=[] if bias else [[x]]))
scale.vjp(lambda out_grad, scale: pd.scale(out_grad, scale=scale))


@scale.simplify
def _(x: Symbol, *, scale: float, bias: float, bias_after_scale: bool) -> Symbol | None:
    if scale == 1 and bias == 0:
        return x
    inner = producer(x, pd.scale)
    if inner and inner["bias"] == 0 and scale == 1 and is_float(x.dtype) and x.dtype.itemsize > 2:
        return pd.scale(inner["x"], scale=inner["scale"], bias=bias)
    return None


@op
def pow_(x: Tensor, *, y: Double = 1.0) -> Tensor:
    return (x ** (y if is_float(x.dtype) or y < 0 or not y.is_integer() else int(y))).astype(x.dtype, copy=False)


@pow_.grad("x")
def pow_grad(x: Tensor, out_grad: Tensor, *, y: Double = 1.0) -> Tensor:
    return out_grad * y * x ** (y - 1) if y else np.zeros_like(out_grad)


pow_grad.traced_function = lambda x, out_grad, y: pow_grad.kernel(Traced(x), Traced(out_grad), y=y).symbol


@op
def clip(x: Tensor, *, min: Fed[Double], max: Fed[Double]) -> Tensor:
    if is_float(x.dtype):
        return np.clip(x, min, max)
    limits = np.iinfo(x.dtype)
    low, high = (int(sorted((limits.min, bound, limits.max))[1]) for bound in (min, max))
    return np.clip(x, low, high)


@clip.grad("x")
def clip_grad(x: Tensor, out_grad: Tensor, *, min: Fed[Double], max: Fed[Double]) -> Tensor:
    return np.where((x >= min) & (x <= max), out_grad, 0)


clip_grad.vjp(lambda x, x_grad_grad, min, max: (None, clip_grad(x, x_grad_grad, min=min, max=max)))


@pow_.dims
@clip.dims
def _(x: Shaped) -> Dims:
    return Dims(x.like())
