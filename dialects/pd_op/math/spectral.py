"""Complex numbers and Fourier transforms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...define.definition import Op, op, pd
from ...define.dims import Dim, Dims, Shaped, broadcast, same, same_dtype
from ...define.kinds import Float, Like, Long, Longs, Tensor
from ...errors import require
from ...types import DYNAMIC, is_float
from ..common.families import sum_to
from ..common.gradients import gradient


def real_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def complex_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype("complex128" if real_dtype(dtype) == "float64" else "complex64")


@op
def complex_(real: Float, imag: Float) -> Tensor:
    out = np.empty(np.broadcast_shapes(real.shape, imag.shape), complex_dtype(real.dtype))
    out.real, out.imag = real, imag
    return out


complex_.dims(
    lambda real, imag: Dims(real.like(broadcast(real.dims, imag.dims), complex_dtype(same_dtype(real, imag))))
)


@complex_.grad("real imag")
def _(real: Like, imag: Like, out_grad: Float) -> tuple[Tensor, Tensor]:
    return sum_to(out_grad.real, real), sum_to(out_grad.imag, imag)


def _part(name: str, unit: complex) -> None:
    def kernel(x: Float) -> Tensor:
        return getattr(x, name).copy()

    def backward(out_grad: Float) -> Tensor:
        return (out_grad * unit).astype(complex_dtype(out_grad.dtype))

    defined = Op(kernel, name=name)
    defined.dims(lambda x: Dims(x.like(dtype=real_dtype(x.dtype))))
    defined.grad("x")(backward).dims(lambda out_grad: Dims(out_grad.like(dtype=complex_dtype(out_grad.dtype))))


_part("real", 1)
_part("imag", 1j)


def _angle_dtype(dtype: np.dtype) -> np.dtype:
    return real_dtype(dtype) if is_float(dtype) else np.dtype("float32")


@op
def angle(x: Tensor) -> Tensor:
    return (np.angle(x) if x.dtype.kind == "c" else np.where(x != x, x, np.pi * (x < 0))).astype(_angle_dtype(x.dtype))


angle.dims(lambda x: Dims(x.like(dtype=_angle_dtype(x.dtype))))


@angle.grad("x")
def _(x: Float, out_grad: Float) -> Tensor:
    return np.where(x == 0, 0, 1j * out_grad / x.conj()) if x.dtype.kind == "c" else np.zeros_like(x)


@op
def as_real(x: Float) -> Tensor:
    return np.stack([x.real, x.imag], -1)


@op
def as_complex(x: Float) -> Tensor:
    return complex_.kernel(x[..., 0], x[..., 1])


@as_complex.dims
def _(x: Shaped) -> Dims:
    same(x.dims[-1], Dim(2))
    return Dims(x.like(x.dims[:-1], complex_dtype(x.dtype)))


as_real.dims(lambda x: Dims(x.like([*x.dims, 2], real_dtype(x.dtype))))
as_real.vjp(lambda out_grad: pd.as_complex(out_grad))
as_complex.vjp(lambda out_grad: pd.as_real(out_grad))


def _factor(shape: Sequence[int], axes: Sequence[int], normalization: str, forward: bool) -> float:
    power = 0.5 if normalization == "ortho" else float((normalization == "forward") == forward)
    return math.prod(shape[axis] for axis in axes) ** -power


def _sums(x: np.ndarray, axes: Sequence[int], forward: bool) -> np.ndarray:
    """The transform without any factor."""
    return np.fft.fftn(x, axes=axes) if forward else np.fft.ifftn(x, axes=axes, norm="forward")


def _half(x: np.ndarray, axis: int) -> np.ndarray:
    return x.take(np.arange(x.shape[axis] // 2 + 1), axis)


def _transformed(x: Shaped, axes: Sequence[int], normalization: str, last: int, dtype: np.dtype) -> Dims:
    require(normalization in ("forward", "backward", "ortho"), f"there is no normalization {normalization!r}")
    dims: list[Dim | int] = list(x.dims)
    for axis in axes:
        dims[axis] = x.shape[axis]
    dims[axes[-1]] = DYNAMIC if x.shape[axes[-1]] == DYNAMIC else last
    return Dims(x.like(dims, dtype))


@op
def fft_c2c(x: Float, *, axes: Longs, normalization: str, forward: bool) -> Tensor:
    return _sums(x, axes, forward) * _factor(x.shape, axes, normalization, forward)


fft_c2c.dims(lambda x, axes, normalization: _transformed(x, axes, normalization, x.shape[axes[-1]], x.dtype))


@gradient(fft_c2c, "x")
def _(out_grad: Float, *, axes: Sequence[int], normalization: str, forward: bool) -> Tensor:
    return _sums(out_grad, axes, not forward) * _factor(out_grad.shape, axes, normalization, forward)


@op
def fft_r2c(x: Float, *, axes: Longs, normalization: str, forward: bool, onesided: bool) -> Tensor:
    out = fft_c2c.kernel(x, axes=axes, normalization=normalization, forward=forward)
    return _half(out, axes[-1]) if onesided else out


@fft_r2c.dims
def _(x: Shaped, *, axes: Sequence[int], normalization: str, onesided: bool) -> Dims:
    size = x.shape[axes[-1]]
    return _transformed(x, axes, normalization, size // 2 + 1 if onesided else size, complex_dtype(x.dtype))


@gradient(fft_r2c, "x")
def _(x: Like, out_grad: Float, *, axes: Sequence[int], normalization: str, forward: bool) -> Tensor:
    padded = np.pad(out_grad, [(0, whole - kept) for whole, kept in zip(x.shape, out_grad.shape)])
    return np.real(_sums(padded, axes, not forward)) * _factor(x.shape, axes, normalization, forward)


@op
def fft_c2r(x: Float, *, axes: Longs, normalization: str, forward: bool, last_dim_size: Long = 0) -> Tensor:
    sizes = [*(x.shape[axis] for axis in axes[:-1]), last_dim_size or 2 * x.shape[axes[-1]] - 2]
    out = np.fft.irfftn(x.conj() if forward else x, sizes, axes, "forward")
    return out * _factor(out.shape, axes, normalization, forward)


@fft_c2r.dims
def _(x: Shaped, *, axes: Sequence[int], normalization: str, last_dim_size: int) -> Dims:
    return _transformed(x, axes, normalization, last_dim_size or 2 * x.shape[axes[-1]] - 2, real_dtype(x.dtype))


@gradient(fft_c2r, "x")
def fft_c2r_grad(out_grad: Float, *, axes: Sequence[int], normalization: str, forward: bool) -> Tensor:
    out: Any = _half(_sums(out_grad, axes, not forward), axes[-1])
    # An inner frequency stands for its mirror image too.
    np.moveaxis(out, axes[-1], 0)[1 : (out_grad.shape[axes[-1]] + 1) // 2] *= 2
    return out * _factor(out_grad.shape, axes, normalization, forward)


@fft_c2r_grad.dims
def _(out_grad: Shaped, *, axes: Sequence[int], normalization: str) -> Dims:
    size = out_grad.shape[axes[-1]] // 2 + 1
    return _transformed(out_grad, axes, normalization, size, complex_dtype(out_grad.dtype))
