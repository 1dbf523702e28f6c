"""What the ops on batches of matrices share."""

import numpy as np

from ...define.dims import Dim, Dims, Shaped, broadcast, same, same_dtype
from ...errors import require
from ...types import DYNAMIC


def adjoint(x: np.ndarray) -> np.ndarray:
    return x.swapaxes(-1, -2).conj()


def matrix_sizes(x: Shaped) -> tuple[list[Dim], int, int, int]:
    """The batch dims, the rows, the columns, and the fewer of those."""
    require(x.ndim >= 2, f"{x} is not a matrix")
    return list(x.dims[:-2]), x.shape[-2], x.shape[-1], min(x.shape[-2:])


def square_sizes(x: Shaped) -> tuple[list[Dim], int]:
    batch, rows, columns, fewer = matrix_sizes(x)
    require(rows == columns or fewer == DYNAMIC, f"{x} is not square")
    return batch, max(rows, columns)


def same_square(x: Shaped) -> Dims:
    return Dims(x.like([*square_sizes(x)[0], *x.shape[-2:]]))


def system_dims(matrix: Shaped, sides: Shaped) -> Dims:
    batch, size = square_sizes(matrix)
    rows, *columns = sides.dims[-2:]
    same(rows, Dim(size))
    out = sides.like([*broadcast(batch, sides.dims[:-2]), rows.size, *columns], same_dtype(matrix, sides))
    return Dims(out, linear=[[sides]])


def solved_grad(matrix: np.ndarray, out: np.ndarray, out_grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the matrix and of the right-hand sides, before broadcasting is undone."""
    for_sides = np.linalg.solve(adjoint(matrix), out_grad)
    return -for_sides @ adjoint(out), for_sides


def inverse_gaps(values: np.ndarray) -> np.ndarray:
    """1 / (values[j] - values[i]), and 0 on the diagonal."""
    return np.where(np.eye(values.shape[-1], dtype=bool), 0, 1 / (values[..., None, :] - values[..., None]))
