"""Table look-ups."""

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped
from ...define.kinds import Index, Like, Long, Tensor
from ...errors import require


def _rows_at(weight: np.ndarray, ids: np.ndarray, valid: np.ndarray) -> np.ndarray:
    out = np.zeros((*ids.shape, weight.shape[1]), weight.dtype)
    out[valid] = weight[ids[valid]]
    return out


def _rows_added(weight: np.ndarray, ids: np.ndarray, valid: np.ndarray, out_grad: np.ndarray) -> np.ndarray:
    weight_grad = np.zeros(weight.shape, out_grad.dtype)
    np.add.at(weight_grad, ids[valid], out_grad[valid])
    return weight_grad


def _real_ids(x: np.ndarray, weight: np.ndarray, padding_idx: int) -> np.ndarray:
    valid = np.asarray((x != padding_idx) | (padding_idx == -1))
    outside = valid & ((x < 0) | (x >= len(weight)))
    if outside.any():
        raise ValueError(f"id {x[outside].flat[0]} is outside the table of {len(weight)} rows")
    return valid


def _looked_up(x: Shaped, weight: Shaped) -> Shaped:
    require(weight.ndim == 2, f"the table has shape {weight}, not two dimensions")
    return weight.like([*x.dims, weight.dims[1]])


@op
def embedding(x: Index, weight: Tensor, *, padding_idx: Long = -1, sparse: bool = False) -> Tensor:
    return _rows_at(weight, x, _real_ids(x, weight, padding_idx))


@embedding.dims
def _table_dims(x: Shaped, weight: Shaped) -> Dims:
    out, rows = _looked_up(x, weight), weight.dims[:1]
    return Dims(out, reduced=rows, aware=rows, whole=[dim for dim in rows if dim.size < 0])


@embedding.grad("weight")
def _(x: Index, weight: Like, out_grad: Tensor, *, padding_idx: Long = -1) -> Tensor:
    return _rows_added(weight, x, _real_ids(x, weight, padding_idx), out_grad)


def _owned(ids: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.asarray((ids >= 0) & (ids < len(weight)))


@op
def c_embedding(weight: Tensor, x: Index, *, start_index: Long = 0, vocab_size: Long = -1) -> Tensor:
    """A look-up in the rows from `start_index` on; any other id gives zeros."""
    ids = np.asarray(x - start_index)
    return _rows_at(weight, ids, _owned(ids, weight))


c_embedding.dims(_table_dims)


@c_embedding.grad("weight")
def _(weight: Like, x: Index, out_grad: Tensor, *, start_index: Long = 0) -> Tensor:
    ids = np.asarray(x - start_index)
    return _rows_added(weight, ids, _owned(ids, weight), out_grad)
