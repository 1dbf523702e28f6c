"""Activations."""

import math

import numpy as np

from ...define.definition import Op, composite, pd
from ...define.dims import Dims, Shaped, axis_of, replaced, same_dims, same_dtype
from ...define.kinds import Float, Tensor
from ...define.targets import ALL_FLOATS, SINGLE_AND_DOUBLE, runs_on
from ...errors import require
from ...types import DYNAMIC
from ..common.bodies import narrow, widen
from ..common.families import double, unary, with_signature
from ..math.special import erfc, sigmoid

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
unary("silu", lambda x: x * sigmoid(x), lambda x, out, out_grad: out_grad * ((s := sigmoid(x)) + out * (1 - s)))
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
unary("swish", lambda x: x * sigmoid(x), lambda x, out_grad: out_grad * sigmoid(x) * (1 + x * sigmoid(-x)))
unary("logsigmoid", lambda x: -np.logaddexp(0, -x), lambda x, out_grad: out_grad * sigmoid(-x), floats=True)
unary("softsign", lambda x: x / (1 + np.abs(x)), lambda x, out_grad: out_grad / (1 + np.abs(x)) ** 2)
unary("tanh_shrink", lambda x: x - np.tanh(x), lambda x, out_grad: out_grad * np.tanh(x) ** 2)
unary(
    "leaky_relu",
    lambda x, negative_slope: np.where(x > 0, x, x * negative_slope),
    lambda x, out_grad, negative_slope: np.where(x >= 0, out_grad, out_grad * negative_slope),
    negative_slope=double(0.02),
)
unary(
    "elu",
    lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    lambda x, out, out_grad, alpha: np.where(x > 0, out_grad, out_grad * (out + alpha)),
    alpha=1.0,
)
unary(
    "celu",
    lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x / alpha)),
    lambda x, out_grad, alpha: np.where(x > 0, out_grad, out_grad * np.exp(x / alpha)),
    alpha=1.0,
)
unary(
    "selu",
    lambda x, scale, alpha: scale * np.where(x > 0, x, alpha * np.expm1(x)),
    lambda out, out_grad, scale, alpha: out_grad * np.where(out > 0, scale, out + scale * alpha),
    scale=1.0507009873554805,
    alpha=1.6732632423543772,
)
unary(
    "hardtanh",
    lambda x, t_min, t_max: np.clip(x, t_min, t_max),
    lambda x, out_grad, t_min, t_max: np.where((x > t_min) & (x < t_max), out_grad, 0),
    t_min=0.0,
    t_max=24.0,
)
unary(
    "hardshrink",
    lambda x, threshold: np.where(np.abs(x) < threshold, 0, x),
    lambda x, out_grad, threshold: np.where(np.abs(x) >= threshold, out_grad, 0),
    threshold=0.5,
)
unary(
    "softshrink",
    lambda x, threshold: x - np.clip(x, -threshold, threshold),
    lambda x, out_grad, threshold: np.where(np.abs(x) > threshold, out_grad, 0),
    threshold=0.5,
)
unary(
    "thresholded_relu",
    lambda x, threshold, value: np.where(x > threshold, x, value),
    lambda x, out_grad, threshold: np.where(x > threshold, out_grad, 0),
    threshold=1.0,
    value=0.0,
)
unary(
    "stanh",
    lambda x, scale_a, scale_b: scale_b * np.tanh(scale_a * x),
    lambda x, out_grad, scale_a, scale_b: out_grad * scale_a * scale_b * (1 - np.tanh(scale_a * x) ** 2),
    scale_a=0.67,
    scale_b=1.7159,
)


def _softplus(x: np.ndarray, beta: float, threshold: float) -> np.ndarray:
    return np.where(x * beta > threshold, x, np.logaddexp(0, x * beta) / beta)


def _softplus_grad(x: np.ndarray, out_grad: np.ndarray, beta: float, threshold: float) -> np.ndarray:
    return np.where(x * beta > threshold, out_grad, out_grad * sigmoid(x * beta))


unary("softplus", _softplus, _softplus_grad, beta=double(1.0), threshold=double(20.0))


def _mish(x: np.ndarray, **attributes: float) -> np.ndarray:
    return x * np.tanh(_softplus(x, 1.0, attributes["lambda"]))


def _mish_grad(x: np.ndarray, out_grad: np.ndarray, **attributes: float) -> np.ndarray:
    soft = _softplus(x, 1.0, attributes["lambda"])
    return out_grad * (np.tanh(soft) - x * (1 - np.tanh(soft) ** 2) * np.expm1(-soft))


mish = Op(with_signature(_mish, {"x": Float}, {"lambda": 20.0}), name="mish")
mish.dims(lambda x: Dims(x.like()))
mish.grad("x")(with_signature(_mish_grad, {"x": Float, "out_grad": Float}, {"lambda": 20.0}))


@composite(fused=True)
def swiglu(x: Float, y: Float | None = None) -> Tensor:
    """Without y, the two halves of x's last dimension are the operands."""
    gate, value = pd.split_with_num(x, num=2, axis=x.ndim - 1) if y is None else (x, y)
    return pd.silu(gate) * value


@swiglu.dims
def _(x: Shaped, y: Shaped | None) -> Dims:
    if y is not None:
        return Dims(x.like(same_dims(x, y), same_dtype(x, y)), linear=[[y]])
    width = x.shape[-1]
    require(width == DYNAMIC or width % 2 == 0, f"a dimension of {width} has no two halves")
    return Dims(x.like(replaced(x.dims, -1, width if width == DYNAMIC else width // 2)))


@swiglu.grad("x y")
def _(x: Float, y: Float | None, out_grad: Float) -> tuple[Tensor, Tensor | None]:
    gate, value = pd.split_with_num(x, num=2, axis=x.ndim - 1) if y is None else (x, y)
    activated = pd.silu(gate)
    gradients = pd.silu_grad(gate, activated, out_grad * value), out_grad * activated
    return (pd.concat(list(gradients), axis=-1), None) if y is None else gradients


runs_on(swiglu, cpu=SINGLE_AND_DOUBLE, gpu=ALL_FLOATS).of_grad()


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
