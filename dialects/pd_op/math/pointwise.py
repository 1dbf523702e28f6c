"""Element-wise tests, comparisons, bit shifts and mixtures."""

from collections.abc import Callable

import numpy as np

from ...define.definition import Op, op
from ...define.dims import Dims, Shaped, broadcast, same, same_dims, same_dtype, shaped
from ...define.kinds import Fed, Float, Index, Like, StrictDouble, Tensor
from ...errors import require
from ..common.families import binary, sum_to, unary
from ..common.gradients import gradient

unary("isnan", np.isnan, dtype="bool")
unary("isinf", np.isinf, dtype="bool")
unary("isfinite", np.isfinite, dtype="bool")
binary("nextafter", np.nextafter)
binary(
    "copysign", np.copysign, lambda x, y, out_grad: (out_grad * np.sign(x) * np.copysign(1, y), np.zeros_like(out_grad))
)


def _angle_dtype(x: Tensor) -> np.dtype:
    return np.dtype("float64") if x.dtype.kind in "iu" else x.dtype


@op
def atan2(x: Tensor, y: Tensor) -> Tensor:
    return np.arctan2(x, y, dtype=_angle_dtype(x))


atan2.dims(lambda x, y: Dims(x.like(broadcast(x.dims, y.dims), _angle_dtype(x))))


@atan2.grad("x y")
def _(x: Float, y: Float, out_grad: Float) -> tuple[Tensor, Tensor]:
    share = out_grad / (x * x + y * y)
    return sum_to(share * y, x), sum_to(-share * x, y)


def _shift(name: str, shift: Callable[..., np.ndarray]) -> None:
    def kernel(x: Index, y: Index, *, is_arithmetic: bool = True) -> Tensor:
        bits = x if is_arithmetic else x.astype(f"u{x.itemsize}")
        return shift(bits, y.astype(bits.dtype)).astype(x.dtype)

    Op(kernel, name=name).dims(lambda x, y: Dims(x.like(broadcast(x.dims, y.dims), same_dtype(x, y))))


_shift("bitwise_left_shift", np.left_shift)
_shift("bitwise_right_shift", np.right_shift)


@op
def isclose(
    x: Tensor, y: Tensor, *, rtol: Fed[StrictDouble] = 1e-5, atol: Fed[StrictDouble] = 1e-8, equal_nan: bool = False
) -> Tensor:
    return np.isclose(x, y, rtol, atol, equal_nan)


@op
def allclose(
    x: Tensor, y: Tensor, *, rtol: Fed[StrictDouble] = 1e-5, atol: Fed[StrictDouble] = 1e-8, equal_nan: bool = False
) -> Tensor:
    return np.isclose(x, y, rtol, atol, equal_nan).all()


isclose.dims(lambda x, y: Dims(shaped(broadcast(x.dims, y.dims), "bool")))
allclose.dims(lambda x, y: Dims(shaped([], "bool"), reduced=broadcast(x.dims, y.dims), reduction="all"))


@op
def equal_all(x: Tensor, y: Tensor) -> Tensor:
    return np.array_equal(x, y)


@equal_all.dims
def _(x: Shaped, y: Shaped) -> Dims:
    is_comparable = x.shape == y.shape and min(x.shape, default=0) >= 0
    return Dims(shaped([], "bool"), reduced=same_dims(x, y) if is_comparable else (), reduction="all")


@op
def lerp(x: Float, y: Float, weight: Float) -> Tensor:
    return np.where(np.abs(weight) < 0.5, x + weight * (y - x), y - (y - x) * (1 - weight))


lerp.dims(lambda x, y, weight: Dims(x.like(broadcast(x.dims, y.dims, weight.dims), same_dtype(x, y, weight))))


@lerp.grad("x y")
def _(x: Like, y: Like, weight: Float, out: Like, out_grad: Float) -> tuple[Tensor, Tensor]:
    return sum_to(out_grad * (1 - weight), x), sum_to(out_grad * weight, y)


def _slopes(x: np.ndarray, alpha: np.ndarray, data_format: str, mode: str) -> np.ndarray:
    if mode == "channel":
        return alpha.reshape(alpha.size, *[1] * (x.ndim - 2) * data_format.startswith("NC"))
    return alpha.reshape(x.shape[1:] if mode == "element" else ())


@op
def prelu(x: Float, alpha: Float, *, data_format: str = "NCHW", mode: str = "all") -> Tensor:
    return np.where(x > 0, x, x * _slopes(x, alpha, data_format, mode))


@prelu.dims
def _(x: Shaped, alpha: Shaped, *, data_format: str, mode: str) -> Dims:
    require(mode in ("all", "channel", "element"), f"there is no mode {mode!r}")
    channels = x.dims[1 if data_format.startswith("NC") else -1] if mode == "channel" else None
    if channels and alpha.ndim == 1:
        same(channels, alpha.dims[0])
        return Dims(x.like())
    return Dims(x.like(), whole=[channels] if channels else x.dims[1:] if mode == "element" else ())


@gradient(prelu, "x alpha")
def _(x: Float, alpha: Float, out_grad: Float, *, data_format: str, mode: str) -> tuple[Tensor, Tensor]:
    slopes = _slopes(x, alpha, data_format, mode)
    for_slopes = sum_to(np.where(x > 0, 0, x * out_grad), slopes)
    return np.where(x > 0, out_grad, out_grad * slopes), for_slopes.reshape(alpha.shape)
