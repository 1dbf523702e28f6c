"""Inverses, determinants and linear systems of batches of matrices. A matrix is never split."""

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped
from ...define.kinds import Float, Like, Tensor
from ..common.families import sum_to
from ..common.gradients import gradient
from ..math.spectral import real_dtype
from .batches import adjoint, same_square, solved_grad, square_sizes, system_dims


@op
def inverse(x: Float) -> Tensor:
    return np.linalg.inv(x)


inverse.dims(same_square)


@inverse.grad("x")
def _(out: Float, out_grad: Float) -> Tensor:
    return -adjoint(out) @ out_grad @ adjoint(out)


@op
def det(x: Float) -> Tensor:
    return np.linalg.det(x)


det.dims(lambda x: Dims(x.like(square_sizes(x)[0])))


@det.grad("x")
def _(x: Float, out: Float, out_grad: Float) -> Tensor:
    """The cofactors come from the singular values, so a singular matrix has them too."""
    u, s, vh = np.linalg.svd(x)
    others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return (out_grad * np.linalg.det(u @ vh).conj())[..., None, None] * (u * others[..., None, :]) @ vh


@op(results="sign logdet")
def slogdet_v2(x: Float) -> tuple[Tensor, Tensor]:
    return np.linalg.slogdet(x)


@slogdet_v2.dims
def _(x: Shaped) -> Dims:
    batch, _ = square_sizes(x)
    return Dims(x.like(batch), x.like(batch, real_dtype(x.dtype)))


@slogdet_v2.grad("x")
def slogdet_v2_grad(x: Float, sign: Float, logdet: Float, sign_grad: Float, logdet_grad: Float) -> Tensor:
    """A real sign is constant; a complex one turns with the determinant."""
    turn = 1j * (sign_grad * sign.conj()).imag if x.dtype.kind == "c" else 0
    return np.asarray(logdet_grad + turn, x.dtype)[..., None, None] * adjoint(np.linalg.inv(x))


@op
def slogdet(x: Float) -> Tensor:
    return np.stack(np.linalg.slogdet(x))


slogdet.dims(lambda x: Dims(x.like([2, *square_sizes(x)[0]])))


@slogdet.grad("x")
def _(x: Float, out: Float, out_grad: Float) -> Tensor:
    return slogdet_v2_grad.kernel(x, *out, out_grad[0], out_grad[1].real)


@op
def matrix_power(x: Float, *, n: int) -> Tensor:
    return np.linalg.matrix_power(x, n)


matrix_power.dims(same_square)


@gradient(matrix_power, "x")
def _(x: Float, out: Float, out_grad: Float, *, n: int) -> Tensor:
    # The derivative of a power is a corner of the same power of a block matrix.
    blocks = np.block([[adjoint(x), out_grad], [np.zeros_like(x), adjoint(x)]])
    return np.linalg.matrix_power(blocks, n)[..., : x.shape[-1], x.shape[-1] :]


@op
def cholesky(x: Float, *, upper: bool = False) -> Tensor:
    return np.linalg.cholesky(x, upper=upper)


cholesky.dims(same_square)


@gradient(cholesky, "x")
def _(out: Float, out_grad: Float, *, upper: bool) -> Tensor:
    lower, incoming = (adjoint(out), adjoint(out_grad)) if upper else (out, out_grad)
    middle, undone = np.tril(adjoint(lower) @ incoming), np.linalg.inv(lower)
    return adjoint(undone) @ (middle + adjoint(np.tril(middle, -1))) @ undone / 2


@op
def solve(x: Float, y: Float) -> Tensor:
    return np.linalg.solve(x, y)


solve.dims(lambda x, y: system_dims(x, y))


@solve.grad("x y")
def _(x: Float, y: Like, out: Float, out_grad: Float) -> tuple[Tensor, Tensor]:
    if y.ndim == 1:
        for_x, for_y = solved_grad(x, out[..., None], out_grad[..., None])
        return sum_to(for_x, x), sum_to(for_y[..., 0], y)
    for_x, for_y = solved_grad(x, out, out_grad)
    return sum_to(for_x, x), sum_to(for_y, y)


def _triangle(x: np.ndarray, upper: bool, strict: bool = False) -> np.ndarray:
    return np.triu(x, strict) if upper else np.tril(x, -strict)


def _triangular(x: np.ndarray, upper: bool, transpose: bool, unitriangular: bool) -> np.ndarray:
    matrix = _triangle(x, upper, unitriangular) + np.eye(x.shape[-1], dtype=x.dtype) * unitriangular
    return matrix.swapaxes(-1, -2) if transpose else matrix


@op
def triangular_solve(
    x: Float, y: Float, *, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Tensor:
    return np.linalg.solve(_triangular(x, upper, transpose, unitriangular), y)


triangular_solve.dims(lambda x, y: system_dims(x, y))


@gradient(triangular_solve, "x y")
def _(x: Float, y: Like, out: Float, out_grad: Float, **at: bool) -> tuple[Tensor, Tensor]:
    for_x, for_y = solved_grad(_triangular(x, **at), out, out_grad)
    for_x = _triangle(for_x.swapaxes(-1, -2) if at["transpose"] else for_x, at["upper"], at["unitriangular"])
    return sum_to(for_x, x), sum_to(for_y, y)


def _factored(factor: np.ndarray, upper: bool) -> np.ndarray:
    factor = _triangle(factor, upper)
    return adjoint(factor) @ factor if upper else factor @ adjoint(factor)


@op
def cholesky_solve(x: Float, y: Float, *, upper: bool = False) -> Tensor:
    return np.linalg.solve(_factored(y, upper), x)


cholesky_solve.dims(lambda x, y: system_dims(y, x))


@gradient(cholesky_solve, "x y")
def _(x: Like, y: Float, out: Float, out_grad: Float, *, upper: bool) -> tuple[Tensor, Tensor]:
    for_matrix, for_x = solved_grad(_factored(y, upper), out, out_grad)
    both, factor = for_matrix + adjoint(for_matrix), _triangle(y, upper)
    return sum_to(for_x, x), sum_to(_triangle(factor @ both if upper else both @ factor, upper), y)
