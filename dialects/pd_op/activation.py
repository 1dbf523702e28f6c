"""Activations."""

import math

import numpy as np

from ..definition import composite, pd
from ..dims import Dims, Shaped, axis_of
from ..kinds import Float, Tensor
from ._bodies import narrow, widen
from ._families import unary
from ._special import erfc, sigmoid

_CUBIC, _ROOT = 0.044715, math.sqrt(2 / math.pi)


def _gelu_gate(x: np.ndarray, approximate: bool) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(_ROOT * (x + _CUBIC * x * x * x)) if approximate else 0.5 * erfc(-x / math.sqrt(2))


def _gelu_grad(x: np.ndarray, out_grad: np.ndarray, approximate: bool) -> np.ndarray:
    gate = _gelu_gate(x, approximate)
    slope = 2 * gate * (1 - gate) * (1 + 3 * _CUBIC * x * x) if approximate else 0.5 * np.exp(-0.5 * x * x)
    return out_grad * (gate + x * _ROOT * slope)


unary("relu", lambda x: np.maximum(x, 0), lambda out, out_grad: np.where(out > 0, out_grad, 0))
unary("relu6", lambda x: np.clip(x, 0, 6), lambda out, out_grad: np.where((out > 0) & (out < 6), out_grad, 0))
unary("sigmoid", sigmoid, lambda out, out_grad: out_grad * out * (1 - out), floats=True)
unary("silu", lambda x: x * sigmoid(x), lambda x, out, out_grad: out_grad * (sigmoid(x) * (1 - out) + out))
unary("gelu", lambda x, approximate: x * _gelu_gate(x, approximate), _gelu_grad, approximate=False)
unary(
    "hardswish",
    lambda x: x * np.clip(x + 3, 0, 6) / 6,
    lambda x, out_grad: out_grad * np.where(x <= -3, 0, np.where(x < 3, x / 3 + 0.5, 1)),
)
unary(
    "hardsigmoid",
    lambda x, slope, offset: np.clip(x * slope + offset, 0, 1),
    lambda out, out_grad, slope: np.where((out > 0) & (out < 1), out_grad * slope, 0),
    slope=0.2,
    offset=0.5,
)


def shifted(x: Tensor, axis: int) -> Tensor:
    """Less its maximum, so that exponentials cannot overflow."""
    x = widen(x)
    return x - pd.max(x, axis=[axis], keepdim=True)


@composite
def softmax(x: Float, *, axis: int = -1) -> Tensor:
    weights = pd.exp(shifted(x, axis))
    return narrow(weights / pd.sum(weights, axis=[axis], keepdim=True), x)


@softmax.grad("x")
def _(out: Float, out_grad: Float, *, axis: int = -1) -> Tensor:
    return out * (out_grad - pd.sum(out * out_grad, axis=[axis], keepdim=True))


@composite
def log_softmax(x: Float, *, axis: int = -1) -> Tensor:
    logits = shifted(x, axis)
    return narrow(logits - pd.log(pd.sum(pd.exp(logits), axis=[axis], keepdim=True)), x)


@log_softmax.grad("x")
def _(out: Float, out_grad: Float, *, axis: int = -1) -> Tensor:
    return out_grad - pd.exp(out) * pd.sum(out_grad, axis=[axis], keepdim=True)


@softmax.dims
@log_softmax.dims
def _(x: Shaped, *, axis: int) -> Dims:
    axis = axis_of(axis, x.ndim)
    return Dims(x.like(), cooperative=x.dims[axis : axis + 1])
