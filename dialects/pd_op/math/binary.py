"""Element-wise functions of several tensors."""

import functools

import numpy as np

from ...define.definition import op, pd
from ...define.dims import Dims, Shaped, broadcast, same_dims, same_dtype
from ...define.kinds import Like, Mask, Tensor
from ...types import is_float
from ..common.families import binary, sum_to


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Integers round towards zero."""
    return x / y if is_float(x.dtype) else (x - np.fmod(x, y)) // y


def _chosen(first: np.ndarray, tie: np.ndarray, out_grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    share = np.where(tie, 0.5, first).astype(out_grad.dtype)
    return out_grad * share, out_grad * (1 - share)


def _first_if(first: np.ndarray, out_grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.where(first, out_grad, 0), np.where(first, 0, out_grad)


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """An integer to a negative power rounds towards zero."""
    return x**y if is_float(x.dtype) else np.where((y < 0) & (np.abs(x) != 1), 0, x ** np.abs(y))


def _power_grad(x: np.ndarray, y: np.ndarray, out_grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    for_x = np.where(y == 0, 0, out_grad * y * _power(x, y - 1))
    return for_x, np.where((x == 0) & (y >= 0), 0, out_grad * np.log(x) * _power(x, y))


binary("add", np.add, lambda out_grad: (out_grad, out_grad), commutative=True, linear="xy", grad_has_axis=True)
binary("subtract", np.subtract, lambda out_grad: (out_grad, -out_grad), linear="xy", grad_has_axis=True)
binary(
    "multiply",
    np.multiply,
    lambda x, y, out_grad: (out_grad * y, out_grad * x),
    commutative=True,
    linear="x y",
    grad_has_axis=True,
)
binary(
    "divide",
    _divide,
    lambda x, y, out_grad: (out_grad / y, -out_grad * (x / y) / y),
    linear="x",
    saves_out=True,
    grad_has_axis=True,
)
binary("remainder", np.remainder, lambda x, y, out_grad: (out_grad, -out_grad * np.floor_divide(x, y)))
binary(
    "maximum",
    np.maximum,
    lambda x, y, out_grad: _chosen(x > y, x == y, out_grad),
    commutative=True,
    linear="xy",
    commutes="max",
)
binary(
    "minimum",
    np.minimum,
    lambda x, y, out_grad: _chosen(x < y, x == y, out_grad),
    commutative=True,
    linear="xy",
    commutes="min",
)
binary("floor_divide", np.floor_divide)
binary("trunc_divide", lambda x, y: np.trunc(x / y) if is_float(x.dtype) else _divide(x, y))
binary("elementwise_pow", _power, _power_grad)
binary("fmax", np.fmax, lambda x, y, out_grad: _first_if((x >= y) | np.isnan(y), out_grad))
binary("fmin", np.fmin, lambda x, y, out_grad: _first_if((x <= y) | np.isnan(y), out_grad))
binary("heaviside", np.heaviside, lambda x, out_grad: (np.zeros_like(out_grad), np.where(x == 0, out_grad, 0)))
binary("bitwise_and", np.bitwise_and, commutative=True)
binary("bitwise_or", np.bitwise_or, commutative=True)
binary("bitwise_xor", np.bitwise_xor, commutative=True)
binary("equal", np.equal, dtype="bool", commutative=True)
binary("not_equal", np.not_equal, dtype="bool", commutative=True)
binary("less_than", np.less, dtype="bool")
binary("less_equal", np.less_equal, dtype="bool")
binary("greater_than", np.greater, dtype="bool")
binary("greater_equal", np.greater_equal, dtype="bool")
binary("logical_and", np.logical_and, dtype="bool", commutative=True)
binary("logical_or", np.logical_or, dtype="bool", commutative=True)
binary("logical_xor", np.logical_xor, dtype="bool", commutative=True)


@op(overwrites={"out": "x"})
def where(condition: Mask, x: Tensor, y: Tensor) -> Tensor:
    return np.where(condition, x, y)


@where.dims
def _(condition: Shaped, x: Shaped, y: Shaped) -> Dims:
    return Dims(x.like(broadcast(condition.dims, x.dims, y.dims), same_dtype(x, y)), linear=[[x, y]])


@where.body
def _(condition: Mask, x: Tensor, y: Tensor) -> Tensor:
    """On operands of one shape, as Paddle's kernel needs."""
    for other in (x, y):
        condition = pd.logical_or(condition, pd.full_like(other, value=0, dtype="bool"))
    return where(condition, *(pd.expand_as(other, condition, target_shape=condition.shape) for other in (x, y)))


@where.grad("x y")
def where_grad(condition: Mask, x: Like, y: Like, out_grad: Tensor) -> tuple[Tensor, Tensor]:
    return sum_to(np.where(condition, out_grad, 0), x), sum_to(np.where(condition, 0, out_grad), y)


@where_grad.body
def _(condition: Mask, x: Like, y: Like, out_grad: Tensor) -> list[Tensor]:
    # Paddle frees an operand of which this op reads only the shape, even if another operand is the same tensor.
    shape, outline = {"target_shape": out_grad.shape}, pd.full_like(out_grad, value=0)
    parts = where_grad(pd.expand_as(condition, out_grad, **shape), outline, outline, out_grad)
    return [pd.expand_as_grad(like, part, **shape) for like, part in zip((x, y), parts)]


@op
def add_n(inputs: list[Tensor]) -> Tensor:
    return functools.reduce(np.add, inputs)


add_n.dims(lambda inputs: Dims(inputs[0].like(same_dims(*inputs), same_dtype(*inputs)), linear=[inputs]))
add_n.vjp(lambda inputs, out_grad: ([out_grad] * len(inputs),))
add_n.simplify(lambda inputs: inputs[0] if len(inputs) == 1 else None)
