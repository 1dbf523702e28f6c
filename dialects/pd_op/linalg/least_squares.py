"""Ranks of matrices, and the solutions of systems that need not have full rank."""

import numpy as np

from ...define.definition import op
from ...define.dims import Dim, Dims, Shaped, broadcast, same, same_dtype
from ...define.kinds import Double, Fed, Float, Tensor
from ...errors import require
from ...types import DYNAMIC
from ..math.spectral import real_dtype
from .batches import adjoint, matrix_sizes


def _rank(x: np.ndarray, hermitian: bool, atol: Tensor, rtol: Tensor) -> np.ndarray:
    """Singular values count above both tolerances. Without `rtol`, it is that of rounding."""
    values = np.abs(np.linalg.eigvalsh(x)) if hermitian else np.linalg.svdvals(x)
    rtol = max(x.shape[-2:]) * np.finfo(values.dtype).eps if rtol is None else rtol
    return (values > np.maximum(atol, rtol * values.max(-1, initial=0))[..., None]).sum(-1)


@op
def matrix_rank(x: Float, *, tol: float = 0.0, use_default_tol: bool = True, hermitian: bool = False) -> Tensor:
    return _rank(x, hermitian, 0, None) if use_default_tol else _rank(x, hermitian, tol, 0)


@op
def matrix_rank_tol(x: Float, atol_tensor: Float, *, use_default_tol: bool = True, hermitian: bool = False) -> Tensor:
    return _rank(x, hermitian, atol_tensor, None if use_default_tol else 0)


@op
def matrix_rank_atol_rtol(x: Float, atol: Float, rtol: Float | None = None, *, hermitian: bool = False) -> Tensor:
    if rtol is None:
        rtol = np.where(atol > 0, 0, max(x.shape[-2:]) * np.finfo(x.dtype).eps)
    return _rank(x, hermitian, atol, rtol)


def _rank_dims(x: Shaped, *tolerances: Shaped | None) -> Dims:
    return Dims(x.like(broadcast(matrix_sizes(x)[0], *(each.dims for each in tolerances if each)), "int64"))


matrix_rank.dims(lambda x: _rank_dims(x))
matrix_rank_tol.dims(lambda x, atol_tensor: _rank_dims(x, atol_tensor))
matrix_rank_atol_rtol.dims(lambda x, atol, rtol: _rank_dims(x, atol, rtol))


@op(results="solution residuals rank singular_values")
def lstsq(x: Float, y: Float, *, rcond: Fed[Double] = 0.0, driver: str = "gels") -> tuple[Tensor, ...]:
    """The solution of least norm. The driver says only whether `rcond` applies, and whether there are residuals."""
    u, values, vh = np.linalg.svd(x, full_matrices=False)
    cutoff = 0 if driver == "gels" else rcond if rcond >= 0 else np.finfo(values.dtype).eps
    counts = values > cutoff * values.max(-1, keepdims=True, initial=0)
    solution = adjoint(vh) @ (np.where(counts, 1 / values, 0)[..., None] * (adjoint(u) @ y))
    residuals = np.square(np.abs(x @ solution - y)).sum(-2)
    if driver == "gelsy" or x.shape[-2] <= x.shape[-1]:
        residuals = np.zeros(0, values.dtype)
    elif driver != "gels" and not counts.all():
        residuals = residuals[..., :0]
    return solution, residuals, counts.sum(-1, np.int32), values


@lstsq.dims
def _(x: Shaped, y: Shaped, *, driver: str) -> Dims:
    require(driver in ("gels", "gelsy", "gelsd", "gelss"), f"there is no driver {driver!r}")
    (batch, rows, columns, fewer), real = matrix_sizes(x), real_dtype(same_dtype(x, y))
    require(driver == "gelsy" or fewer != DYNAMIC, f"the size of the matrices of {x} must be known")
    for dims in zip([*batch, Dim(rows)], y.dims[:-1], strict=True):
        same(*dims)
    # One matrix that lacks rank takes away the residuals of all.
    may_lack = driver in ("gelsd", "gelss") and rows > columns
    residuals = [0] if driver == "gelsy" or rows <= columns else [*batch, DYNAMIC if may_lack else y.dims[-1]]
    return Dims(
        x.like([*batch, columns, y.dims[-1]]),
        x.like(residuals, real),
        x.like(batch, "int32"),
        x.like([*batch, fewer], real),
        whole=[*batch, y.dims[-1]] if may_lack else (),
    )
