"""Eigenvalues, singular values and QR factors of batches of matrices. A matrix is never split."""

from typing import Any

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped, same
from ...define.kinds import Float, Like, Tensor
from ...errors import require
from ..common.gradients import gradient
from ..math.spectral import complex_dtype, real_dtype
from .batches import adjoint, inverse_gaps, matrix_sizes, same_square, square_sizes


def _eigen_dims(x: Shaped) -> Dims:
    batch, size = square_sizes(x)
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
    turn = adjoint(out_v) @ out_v_grad
    middle = (turn - adjoint(turn)) / 2 * inverse_gaps(out_w)
    return (out_v @ middle + out_v * out_w_grad[..., None, :]) @ adjoint(out_v)


@gradient(eigvalsh, "x")
def eigvalsh_grad(eigenvectors: Float, eigenvalues_grad: Float) -> Tensor:
    return (eigenvectors * eigenvalues_grad[..., None, :]) @ adjoint(eigenvectors)


def _same_batch(matrix: Shaped, *others: Shaped) -> Dims:
    for dims in zip(matrix.dims[:-2], *(other.dims for other in others)):
        same(*dims)
    return same_square(matrix)


eigh_grad.dims(lambda out_w, out_v, out_w_grad, out_v_grad: _same_batch(out_v, out_w, out_w_grad, out_v_grad))
eigvalsh_grad.dims(lambda eigenvectors, eigenvalues_grad: _same_batch(eigenvectors, eigenvalues_grad))


@op(results="out_w out_v")
def eig(x: Float) -> tuple[Tensor, Tensor]:
    values, vectors = np.linalg.eig(x)
    return values.astype(complex_dtype(x.dtype)), vectors.astype(complex_dtype(x.dtype))


@eig.dims
def _(x: Shaped) -> Dims:
    (batch, size), dtype = square_sizes(x), complex_dtype(x.dtype)
    return Dims(x.like([*batch, size], dtype), x.like([*batch, size, size], dtype))


@eig.grad("x")
def eig_grad(out_w: Float, out_v: Float, out_w_grad: Float, out_v_grad: Float) -> Tensor:
    """Paddle's op is not told whether the matrix was real, and declares a real gradient."""
    matrix = (out_v * out_w[..., None, :]) @ np.linalg.inv(out_v)
    is_real = np.abs(matrix.imag).sum((-1, -2)) <= 1e-3 * np.abs(matrix).sum((-1, -2))
    require(is_real.all(), "this gradient is defined here only for real matrices with distinct eigenvalues")
    turn = adjoint(out_v) @ out_v_grad
    turn = turn - adjoint(out_v) @ out_v * turn.diagonal(0, -1, -2).real[..., None, :]
    middle = turn * inverse_gaps(out_w).conj() + np.eye(out_w.shape[-1], dtype=bool) * out_w_grad[..., None, :]
    return np.linalg.solve(adjoint(out_v), middle @ adjoint(out_v)).real


@eig_grad.dims
def _(out_w: Shaped, out_v: Shaped, out_w_grad: Shaped, out_v_grad: Shaped) -> Dims:
    _same_batch(out_v, out_w, out_w_grad, out_v_grad)
    return same_square(out_v.like(dtype=real_dtype(out_v.dtype)))


@op
def eigvals(x: Float) -> Tensor:
    return np.linalg.eigvals(x).astype(complex_dtype(x.dtype))


eigvals.dims(lambda x: Dims(x.like([*x.dims[:-2], square_sizes(x)[1]], complex_dtype(x.dtype))))


@op(results="u s vh")
def svd(x: Float, *, full_matrices: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    return np.linalg.svd(x, full_matrices)


@svd.dims
def _(x: Shaped, *, full_matrices: bool) -> Dims:
    batch, rows, columns, fewer = matrix_sizes(x)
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
    u, v, gaps = u[..., :count], adjoint(vh)[..., :count], inverse_gaps(s * s)

    def through(basis: np.ndarray, incoming: Any) -> np.ndarray:
        incoming = incoming[..., :count]
        turn = adjoint(basis) @ incoming
        outside = (incoming - basis @ turn) / row if basis.shape[-2] > count else 0
        return basis @ (gaps * (turn - adjoint(turn)) * row) + outside

    left = (0 * u if s_grad is None else u * s_grad[..., None, :]) + (0 if u_grad is None else through(u, u_grad))
    return left @ adjoint(v) + (0 if vh_grad is None else u @ adjoint(through(v, adjoint(vh_grad))))


@op(results="s")
def svdvals(x: Float) -> Tensor:
    return np.linalg.svdvals(x)


svdvals.dims(lambda x: Dims(x.like([*x.dims[:-2], matrix_sizes(x)[3]], real_dtype(x.dtype))))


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
    batch, rows, columns, fewer = matrix_sizes(x)
    inner = rows if mode == "complete" else fewer
    return Dims(x.like([0] if mode == "r" else [*batch, rows, inner]), x.like([*batch, inner, columns]))


@gradient(qr, "x")
def _(x: Float, q: Float, r: Float, q_grad: Float, r_grad: Float, *, mode: str) -> Tensor:
    _expect_real(x)
    count = min(x.shape[-2:])
    require(mode != "r" and q.shape[-1] == count, f"mode {mode!r} has no gradient for this shape")
    # The columns beyond a square are q's transpose times those of x.
    q_grad = q_grad + x[..., count:] @ adjoint(r_grad[..., count:])
    middle = np.tril(r[..., :count] @ adjoint(r_grad[..., :count]) - adjoint(q_grad) @ q)
    pull = q_grad + q @ (middle + adjoint(np.tril(middle, -1)))
    return np.concatenate([adjoint(np.linalg.solve(r[..., :count], adjoint(pull))), q @ r_grad[..., count:]], -1)
