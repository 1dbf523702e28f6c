"""Inverses, linear systems and decompositions of batches of matrices. A matrix is never split."""

from typing import Any

import numpy as np

from ..definition import op
from ..dims import Dim, Dims, Shaped, broadcast, same, same_dtype
from ..errors import require
from ..kinds import Float, Like, Tensor
from ..types import DYNAMIC
from ._families import sum_to
from ._gradients import gradient
from .spectral import real_dtype


def _adjoint(x: np.ndarray) -> np.ndarray:
    return x.swapaxes(-1, -2).conj()


def _matrix(x: Shaped) -> tuple[list[Dim], int, int, int]:
    """The batch dims, the rows, the columns, and the fewer of those."""
    require(x.ndim >= 2, f"{x} is not a matrix")
    return list(x.dims[:-2]), x.shape[-2], x.shape[-1], min(x.shape[-2:])


def _square(x: Shaped) -> tuple[list[Dim], int]:
    batch, rows, columns, fewer = _matrix(x)
    require(rows == columns or fewer == DYNAMIC, f"{x} is not square")
    return batch, max(rows, columns)


def _same_shape(x: Shaped) -> Dims:
    return Dims(x.like([*_square(x)[0], *x.shape[-2:]]))


@op
def inverse(x: Float) -> Tensor:
    return np.linalg.inv(x)


inverse.dims(_same_shape)


@inverse.grad("x")
def _(out: Float, out_grad: Float) -> Tensor:
    return -_adjoint(out) @ out_grad @ _adjoint(out)


@op
def det(x: Float) -> Tensor:
    return np.linalg.det(x)


det.dims(lambda x: Dims(x.like(_square(x)[0])))


@det.grad("x")
def _(x: Float, out: Like, out_grad: Float) -> Tensor:
    """The cofactors come from the singular values, so a singular matrix has them too."""
    u, s, vh = np.linalg.svd(x)
    others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return (out_grad * np.linalg.det(u @ vh).conj())[..., None, None] * (u * others[..., None, :]) @ vh


@op
def matrix_power(x: Float, *, n: int) -> Tensor:
    return np.linalg.matrix_power(x, n)


matrix_power.dims(_same_shape)


@gradient(matrix_power, "x")
def _(x: Float, out: Like, out_grad: Float, *, n: int) -> Tensor:
    # The derivative of a power is a corner of the same power of a block matrix.
    blocks = np.block([[_adjoint(x), out_grad], [np.zeros_like(x), _adjoint(x)]])
    return np.linalg.matrix_power(blocks, n)[..., : x.shape[-1], x.shape[-1] :]


@op
def cholesky(x: Float, *, upper: bool = False) -> Tensor:
    return np.linalg.cholesky(x, upper=upper)


cholesky.dims(_same_shape)


@gradient(cholesky, "x")
def _(out: Float, out_grad: Float, *, upper: bool) -> Tensor:
    lower, incoming = (_adjoint(out), _adjoint(out_grad)) if upper else (out, out_grad)
    middle, undone = np.tril(_adjoint(lower) @ incoming), np.linalg.inv(lower)
    return _adjoint(undone) @ (middle + _adjoint(np.tril(middle, -1))) @ undone / 2


def _system(matrix: Shaped, sides: Shaped) -> Dims:
    batch, size = _square(matrix)
    rows, *columns = sides.dims[-2:]
    same(rows, Dim(size))
    out = sides.like([*broadcast(batch, sides.dims[:-2]), rows.size, *columns], same_dtype(matrix, sides))
    return Dims(out, linear=[[sides]])


def _solved_grad(matrix: np.ndarray, out: np.ndarray, out_grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the matrix and of the right-hand sides, before broadcasting is undone."""
    for_sides = np.linalg.solve(_adjoint(matrix), out_grad)
    return -for_sides @ _adjoint(out), for_sides


@op
def solve(x: Float, y: Float) -> Tensor:
    return np.linalg.solve(x, y)


solve.dims(lambda x, y: _system(x, y))


@solve.grad("x y")
def _(x: Float, y: Like, out: Float, out_grad: Float) -> tuple[Tensor, Tensor]:
    if y.ndim == 1:
        for_x, for_y = _solved_grad(x, out[..., None], out_grad[..., None])
        return sum_to(for_x, x), sum_to(for_y[..., 0], y)
    for_x, for_y = _solved_grad(x, out, out_grad)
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


triangular_solve.dims(lambda x, y: _system(x, y))


@gradient(triangular_solve, "x y")
def _(x: Float, y: Like, out: Float, out_grad: Float, **at: bool) -> tuple[Tensor, Tensor]:
    for_x, for_y = _solved_grad(_triangular(x, **at), out, out_grad)
    for_x = _triangle(for_x.swapaxes(-1, -2) if at["transpose"] else for_x, at["upper"], at["unitriangular"])
    return sum_to(for_x, x), sum_to(for_y, y)


def _factored(factor: np.ndarray, upper: bool) -> np.ndarray:
    factor = _triangle(factor, upper)
    return _adjoint(factor) @ factor if upper else factor @ _adjoint(factor)


@op
def cholesky_solve(x: Float, y: Float, *, upper: bool = False) -> Tensor:
    return np.linalg.solve(_factored(y, upper), x)


cholesky_solve.dims(lambda x, y: _system(y, x))


@gradient(cholesky_solve, "x y")
def _(x: Like, y: Float, out: Float, out_grad: Float, *, upper: bool) -> tuple[Tensor, Tensor]:
    for_matrix, for_x = _solved_grad(_factored(y, upper), out, out_grad)
    both, factor = for_matrix + _adjoint(for_matrix), _triangle(y, upper)
    return sum_to(for_x, x), sum_to(_triangle(factor @ both if upper else both @ factor, upper), y)


def _inverse_gaps(values: np.ndarray) -> np.ndarray:
    """1 / (values[j] - values[i]), and 0 on the diagonal."""
    return np.where(np.eye(values.shape[-1], dtype=bool), 0, 1 / (values[..., None, :] - values[..., None]))


def _eigen_dims(x: Shaped) -> Dims:
    batch, size = _square(x)
    return Dims(x.like([*batch, size], real_dtype(x.dtype)), x.like([*batch, size, size]))


@op(results="out_w out_v")
def eigh(x: Float, *, UPLO: str = "L") -> tuple[Tensor, Tensor]:
    return np.linalg.eigh(x, "U" if UPLO == "U" else "L")


@op(results="eigenvalues eigenvectors")
def eigvalsh(x: Float, *, uplo: str = "L", is_test: bool = False) -> tuple[Tensor, Tensor]:
    return eigh.kernel(x, UPLO=uplo)


eigh.dims(_eigen_dims)
eigvalsh.dims(_eigen_dims)


@eigh.grad("x")
def eigh_grad(out_w: Float, out_v: Float, out_w_grad: Float, out_v_grad: Float) -> Tensor:
    turn = _adjoint(out_v) @ out_v_grad
    middle = (turn - _adjoint(turn)) / 2 * _inverse_gaps(out_w)
    return (out_v @ middle + out_v * out_w_grad[..., None, :]) @ _adjoint(out_v)


@gradient(eigvalsh, "x")
def eigvalsh_grad(eigenvectors: Float, eigenvalues_grad: Float) -> Tensor:
    return (eigenvectors * eigenvalues_grad[..., None, :]) @ _adjoint(eigenvectors)


def _same_batch(matrix: Shaped, *others: Shaped) -> Dims:
    for dims in zip(matrix.dims[:-2], *(other.dims for other in others)):
        same(*dims)
    return _same_shape(matrix)


eigh_grad.dims(lambda out_w, out_v, out_w_grad, out_v_grad: _same_batch(out_v, out_w, out_w_grad, out_v_grad))
eigvalsh_grad.dims(lambda eigenvectors, eigenvalues_grad: _same_batch(eigenvectors, eigenvalues_grad))


@op(results="u s vh")
def svd(x: Float, *, full_matrices: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    return np.linalg.svd(x, full_matrices)


@svd.dims
def _(x: Shaped, *, full_matrices: bool) -> Dims:
    batch, rows, columns, fewer = _matrix(x)
    left, right = (rows, columns) if full_matrices else (fewer, fewer)
    values = x.like([*batch, fewer], real_dtype(x.dtype))
    return Dims(x.like([*batch, rows, left]), values, x.like([*batch, right, columns]))


def _expect_real(x: np.ndarray) -> None:
    require(x.dtype.kind != "c", "this gradient is defined here only for real matrices")


@gradient(svd, "x")
def _(
    x: Like, u: Float, vh: Float, s: Float, u_grad: Float | None, vh_grad: Float | None, s_grad: Float | None
) -> Tensor:
    _expect_real(x)
    count, row = s.shape[-1], s[..., None, :]
    u, v, gaps = u[..., :count], _adjoint(vh)[..., :count], _inverse_gaps(s * s)

    def through(basis: np.ndarray, incoming: Any) -> np.ndarray:
        incoming = incoming[..., :count]
        turn = _adjoint(basis) @ incoming
        outside = (incoming - basis @ turn) / row if basis.shape[-2] > count else 0
        return basis @ (gaps * (turn - _adjoint(turn)) * row) + outside

    left = (0 * u if s_grad is None else u * s_grad[..., None, :]) + (0 if u_grad is None else through(u, u_grad))
    return left @ _adjoint(v) + (0 if vh_grad is None else u @ _adjoint(through(v, _adjoint(vh_grad))))


@op(results="s")
def svdvals(x: Float) -> Tensor:
    return np.linalg.svdvals(x)


svdvals.dims(lambda x: Dims(x.like([*x.dims[:-2], _matrix(x)[3]], real_dtype(x.dtype))))


@svdvals.grad("x")
def _(x: Float, s_grad: Float) -> Tensor:
    u, _, vh = np.linalg.svd(x, full_matrices=False)
    return (u * s_grad[..., None, :]) @ vh


@op(results="q r")
def qr(x: Float, *, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    q, r = np.linalg.qr(x, "complete" if mode == "complete" else "reduced")
    return np.zeros(0, x.dtype) if mode == "r" else q, r


@qr.dims
def _(x: Shaped, *, mode: str) -> Dims:
    require(mode in ("reduced", "complete", "r"), f"there is no mode {mode!r}")
    batch, rows, columns, fewer = _matrix(x)
    inner = rows if mode == "complete" else fewer
    return Dims(x.like([0] if mode == "r" else [*batch, rows, inner]), x.like([*batch, inner, columns]))


@gradient(qr, "x")
def _(x: Float, q: Float, r: Float, q_grad: Float, r_grad: Float, *, mode: str) -> Tensor:
    _expect_real(x)
    count = min(x.shape[-2:])
    require(mode != "r" and q.shape[-1] == count, f"mode {mode!r} has no gradient for this shape")
    # The columns beyond a square are q's transpose times those of x.
    q_grad = q_grad + x[..., count:] @ _adjoint(r_grad[..., count:])
    middle = np.tril(r[..., :count] @ _adjoint(r_grad[..., :count]) - _adjoint(q_grad) @ q)
    pull = q_grad + q @ (middle + _adjoint(np.tril(middle, -1)))
    return np.concatenate([_adjoint(np.linalg.solve(r[..., :count], _adjoint(pull))), q @ r_grad[..., count:]], -1)


@op
def matrix_rank(x: Float, *, tol: float = 0.0, use_default_tol: bool = True, hermitian: bool = False) -> Tensor:
    values = np.abs(np.linalg.eigvalsh(x)) if hermitian else np.linalg.svdvals(x)
    default = values.max(-1, keepdims=True, initial=0) * max(x.shape[-2:]) * np.finfo(values.dtype).eps
    return (values > (default if use_default_tol else tol)).sum(-1)


matrix_rank.dims(lambda x: Dims(x.like(_matrix(x)[0], "int64")))
