"""LU factors of batches of matrices. As in LAPACK, L and U share a matrix, and pivots are row swaps counted from 1."""

import numpy as np

from ...define.definition import op
from ...define.dims import Dim, Dims, Shaped, same
from ...define.kinds import Float, Index, Like, Tensor
from ...errors import require
from ..common.gradients import gradient
from .batches import adjoint, matrix_sizes, solved_grad, square_sizes


def _swap_rows(x: np.ndarray, row: int, others: np.ndarray) -> None:
    at = others[..., None, None]
    moved = np.take_along_axis(x, at, -2)
    np.put_along_axis(x, at, x[..., row : row + 1, :].copy(), -2)
    x[..., row : row + 1, :] = moved


def _permutation(pivots: np.ndarray, rows: int, dtype: np.dtype) -> np.ndarray:
    require(((pivots >= 1) & (pivots <= rows)).all(), f"a pivot is not one of the rows 1 to {rows}")
    swapped = np.broadcast_to(np.eye(rows, dtype=dtype), (*pivots.shape[:-1], rows, rows)).copy()
    for row in range(pivots.shape[-1]):
        _swap_rows(swapped, row, pivots[..., row] - 1)
    return swapped.swapaxes(-1, -2)


def _factors(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows, count = packed.shape[-2], min(packed.shape[-2:])
    return np.tril(packed[..., :count], -1) + np.eye(rows, count, dtype=packed.dtype), np.triu(packed[..., :count, :])


@op(results="out pivots infos")
def lu(x: Float, *, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    out, count = x.copy(), min(x.shape[-2:])
    pivots, infos = np.zeros((*x.shape[:-2], count), np.int32), np.zeros(x.shape[:-2], np.int32)
    for row in range(count):
        column = out[..., row:, row]
        pivots[..., row] = row + 1 + (np.abs(column.real) + np.abs(column.imag)).argmax(-1)
        _swap_rows(out, row, pivots[..., row] - 1)
        head = out[..., row, row]
        infos = np.where((infos == 0) & (head == 0), np.int32(row + 1), infos)
        out[..., row + 1 :, row] /= np.where(head == 0, 1, head)[..., None]
        out[..., row + 1 :, row + 1 :] -= out[..., row + 1 :, row, None] * out[..., None, row, row + 1 :]
    return out, pivots, infos


@lu.dims
def _(x: Shaped, *, pivot: bool) -> Dims:
    require(pivot, "there is no kernel without pivoting")
    batch, rows, columns, fewer = matrix_sizes(x)
    return Dims(x.like([*batch, rows, columns]), x.like([*batch, fewer], "int32"), x.like(batch, "int32"))


@gradient(lu, "x")
def _(x: Like, out: Float, pivots: Index, out_grad: Float) -> Tensor:
    (lower, upper), count = _factors(out), min(out.shape[-2:])
    left, right = adjoint(np.linalg.inv(lower[..., :count, :])), adjoint(np.linalg.inv(upper[..., :count]))
    # What lies beside or below the leading square follows from that square's factors.
    beside, below = left @ out_grad[..., :count, count:], out_grad[..., count:, :count] @ right
    for_lower = np.tril(out_grad[..., :count, :count] - beside @ adjoint(upper[..., count:]), -1)
    for_upper = np.triu(out_grad[..., :count, :count] - adjoint(lower[..., count:, :]) @ below)
    middle = np.tril(adjoint(lower[..., :count, :]) @ for_lower, -1) + np.triu(for_upper @ adjoint(upper[..., :count]))
    found = np.zeros_like(out)
    found[..., :count, :count] = left @ middle @ right
    found[..., :count, count:], found[..., count:, :count] = beside, below
    return _permutation(pivots, out.shape[-2], out.dtype) @ found


def _with_pivots(packed: Shaped, pivots: Shaped) -> list[Dim]:
    batch, _, _, fewer = matrix_sizes(packed)
    return [same(*dims) for dims in zip([*batch, Dim(fewer)], pivots.dims, strict=True)][:-1]


@op(results="pmat l u")
def lu_unpack(x: Float, y: Index, *, unpack_ludata: bool = True, unpack_pivots: bool = True) -> tuple[Tensor, ...]:
    nothing = np.zeros(0, x.dtype)
    factors = _factors(x) if unpack_ludata else (nothing, nothing)
    return _permutation(y, x.shape[-2], x.dtype) if unpack_pivots else nothing, *factors


@lu_unpack.dims
def _(x: Shaped, y: Shaped, *, unpack_ludata: bool, unpack_pivots: bool) -> Dims:
    batch, (_, rows, columns, fewer) = _with_pivots(x, y), matrix_sizes(x)
    results = [(unpack_pivots, rows, rows), (unpack_ludata, rows, fewer), (unpack_ludata, fewer, columns)]
    return Dims(*(x.like([*batch, *sizes] if is_wanted else [0]) for is_wanted, *sizes in results))


@gradient(lu_unpack, "x")
def _(x: Like, y: Like, l: Like, u: Like, pmat: Like, l_grad: Float, u_grad: Float, *, unpack_ludata: bool) -> Tensor:  # noqa: E741
    found, count = np.zeros(x.shape, x.dtype), min(x.shape[-2:])
    if unpack_ludata:
        found[..., :count] = np.tril(l_grad, -1)
        found[..., :count, :] += np.triu(u_grad)
    return found


def _matrix_of(packed: np.ndarray, pivots: np.ndarray, trans: str) -> np.ndarray:
    lower, upper = _factors(packed)
    return _turned(_permutation(pivots, packed.shape[-1], packed.dtype) @ lower @ upper, trans)


def _turned(x: np.ndarray, trans: str) -> np.ndarray:
    return x if trans == "N" else x.swapaxes(-1, -2) if trans == "T" else adjoint(x)


@op
def lu_solve(b: Float, lu: Float, pivots: Index, *, trans: str = "N") -> Tensor:
    return np.linalg.solve(_matrix_of(lu, pivots, trans), b)


@lu_solve.dims
def _(b: Shaped, lu: Shaped, pivots: Shaped, *, trans: str) -> Dims:
    require(trans in ("N", "T", "C"), f"there is no trans {trans!r}")
    size = square_sizes(lu)[1]
    *batch, _ = (same(*dims) for dims in zip([*_with_pivots(lu, pivots), Dim(size)], b.dims[:-1], strict=True))
    return Dims(b.like([*batch, b.shape[-2], b.dims[-1]]), linear=[[b]])


@gradient(lu_solve, "b lu")
def _(b: Like, lu: Float, pivots: Index, out: Float, out_grad: Float, *, trans: str) -> tuple[Tensor, Tensor]:
    for_matrix, for_b = solved_grad(_matrix_of(lu, pivots, trans), out, out_grad)
    for_product = adjoint(_permutation(pivots, lu.shape[-1], lu.dtype)) @ _turned(for_matrix, trans)
    lower, upper = _factors(lu)
    return for_b, np.tril(for_product @ adjoint(upper), -1) + np.triu(adjoint(lower) @ for_product)
