"""Ops that pick elements by index or mask, and ops that compute indices."""

from collections.abc import Sequence

import numpy as np

from ...define.definition import op, pd
from ...define.dims import Dim, Dims, Shaped, broadcast, replaced, same, same_dims, same_dtype, shaped
from ...define.kinds import DType, Fed, Index, Like, Long, Longs, Mask, Tensor
from ...errors import require
from ...types import DYNAMIC, product
from ..common.gradients import carried_back, copying_gradient, gradient


def within(index: np.ndarray, size: int) -> np.ndarray:
    """NumPy would count a negative index from the end, where Paddle refuses it."""
    outside = (index < 0) | (index >= size)
    if outside.any():
        raise ValueError(f"index {index[outside].flat[0]} is outside a dimension of size {size}")
    return index


@op(exact=True)
def index_sample(x: Tensor, index: Index) -> Tensor:
    return np.take_along_axis(x, within(index, x.shape[1]), 1)


@index_sample.dims
def _(x: Shaped, index: Shaped) -> Dims:
    require(x.ndim == index.ndim == 2, f"shapes {x} and {index} must have two dimensions")
    return Dims(x.like([same(x.dims[0], index.dims[0]), index.dims[1]]), linear=[[x]])


@index_sample.grad("x")
def _(x: Like, index: Index, out_grad: Tensor) -> Tensor:
    return carried_back(lambda numbers: index_sample.kernel(numbers, index), x.shape, out_grad)


@op(exact=True)
def masked_select(x: Tensor, mask: Mask) -> Tensor:
    x, mask = np.broadcast_arrays(x, mask)
    return x[mask]


@masked_select.dims
def _(x: Shaped, mask: Shaped) -> Dims:
    broadcast(x.dims, mask.dims)
    return Dims(x.like([DYNAMIC]), linear=[[x]])


@masked_select.grad("x")
def _(x: Like, mask: Mask, out_grad: Tensor) -> Tensor:
    return carried_back(lambda numbers: masked_select.kernel(numbers, mask), x.shape, out_grad)


@op(exact=True)
def multiplex(inputs: list[Tensor], index: Index) -> Tensor:
    """Row r comes from `inputs[index[r]]`."""
    return np.stack(inputs)[within(index[:, 0], len(inputs)), np.arange(len(index))]


@multiplex.dims
def _(inputs: list[Shaped], index: Shaped) -> Dims:
    dims = same_dims(*inputs)
    same_dims(index, index.like([dims[0], 1]))
    return Dims(shaped(dims, same_dtype(*inputs)), linear=[inputs])


@multiplex.grad("inputs")
def _(inputs: list[Like], index: Index, out_grad: Tensor) -> list[Tensor]:
    chosen = index.reshape(len(index), *[1] * (out_grad.ndim - 1))
    return [np.where(chosen == number, out_grad, 0) for number in range(len(inputs))]


@op(exact=True)
def repeat_interleave(x: Tensor, *, repeats: int, axis: int, output_size: Long = -1) -> Tensor:
    return x.repeat(repeats, axis)


@repeat_interleave.dims
def _(x: Shaped, *, repeats: int, axis: int) -> Dims:
    require(repeats >= 0, f"cannot repeat {repeats} times")
    source, longer = x.dims[axis], Dim(product([x.shape[axis], repeats]))
    if source.size > 0 and repeats:
        source.join(longer, source.size)
    return Dims(x.like(replaced(x.dims, axis, longer)), linear=[[x]])


copying_gradient(repeat_interleave)


@op(exact=True)
def repeat_interleave_with_tensor_index(x: Tensor, repeats: Index, *, axis: int, output_size: Long = -1) -> Tensor:
    return x.repeat(repeats, axis)


repeat_interleave_with_tensor_index.dims(lambda x, axis: Dims(x.like(replaced(x.dims, axis, DYNAMIC)), linear=[[x]]))


@gradient(repeat_interleave_with_tensor_index, "x")
def _(x: Like, repeats: Index, out_grad: Tensor, *, axis: int) -> Tensor:
    return carried_back(lambda numbers: numbers.repeat(repeats, axis), x.shape, out_grad)


@op(exact=True)
def crop(x: Tensor, *, shape: Fed[Longs], offsets: Fed[Longs] = ()) -> Tensor:
    """A size of -1 reaches to the end."""
    key: list[slice] = []
    for whole, size, start in zip(x.shape, shape, offsets or [0] * x.ndim, strict=True):
        require(0 <= start <= whole - max(size, 0), f"cannot take {size} elements from {start} on, out of {whole}")
        key.append(slice(start, None if size == -1 else start + size))
    return x[tuple(key)].copy()


@crop.dims
def _(x: Shaped, *, shape: Sequence[int], offsets: Sequence[int]) -> Dims:
    spans = zip(x.dims, shape, offsets or [0] * x.ndim, strict=True)
    dims = [
        size if size != -1 else dim if not start else DYNAMIC if dim.size == DYNAMIC else dim.size - start
        for dim, size, start in spans
    ]
    return Dims(x.like(dims), linear=[[x]])


@gradient(crop, "x", only="offsets", exact=True)
def crop_grad(x: Like, out_grad: Tensor, *, offsets: Sequence[int]) -> Tensor:
    spans = zip(x.shape, out_grad.shape, offsets or [0] * x.ndim, strict=True)
    return np.pad(out_grad, [(start, whole - start - size) for whole, size, start in spans])


@crop_grad.dims
def _(x: Shaped, out_grad: Shaped) -> Dims:
    kept = [same(a, b) for a, b in zip(x.dims, out_grad.dims, strict=True) if a.size == b.size != DYNAMIC]
    return Dims(x.like(), whole=[dim for dim in x.dims if dim not in kept], linear=[[out_grad]])


@op
def embedding_with_scaled_gradient(x: Index, weight: Tensor, *, padding_idx: Long = -1) -> Tensor:
    """An embedding whose gradient for a row is divided by how often the row is used."""
    return pd.embedding.kernel(x, weight, padding_idx=padding_idx)


embedding_with_scaled_gradient.dims(lambda x, weight: Dims(weight.like([*x.dims, weight.dims[1]]), linear=[[weight]]))


@gradient(embedding_with_scaled_gradient, "weight")
def scaled_embedding_grad(x: Index, weight: Like, out_grad: Tensor, *, padding_idx: int) -> Tensor:
    total = pd.embedding_grad.kernel(x, weight, out_grad, padding_idx=padding_idx)
    return total / np.maximum(np.bincount(x[x != padding_idx], minlength=len(weight)), 1).astype(total.dtype)[:, None]


@scaled_embedding_grad.dims
def _(x: Shaped, weight: Shaped, out_grad: Shaped) -> Dims:
    same_dims(out_grad, weight.like([*x.dims, weight.dims[1]]))
    return Dims(weight.like(), whole=weight.dims[:1], linear=[[out_grad]])


@op
def searchsorted(sorted_sequence: Tensor, values: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    out = np.zeros(values.shape, np.int32 if out_int32 else np.int64)
    for row in np.ndindex(sorted_sequence.shape[:-1]):
        out[row] = np.searchsorted(sorted_sequence[row], values[row], "right" if right else "left")
    return out


@searchsorted.dims
def _(sorted_sequence: Shaped, values: Shaped, *, out_int32: bool) -> Dims:
    if sorted_sequence.ndim != 1:
        same_dims(sorted_sequence.like(sorted_sequence.dims[:-1]), values.like(values.dims[:-1]))
    return Dims(values.like(dtype="int32" if out_int32 else "int64"))


@op
def gather_tree(ids: Index, parents: Index) -> Tensor:
    """Follow each beam back from the last step. The dimensions are time, batch and beam."""
    out, beams = np.zeros_like(ids), np.broadcast_to(np.arange(ids.shape[2]), ids.shape[1:])
    for step in reversed(range(len(ids))):
        out[step] = np.take_along_axis(ids[step], within(beams, ids.shape[2]), 1)
        beams = np.take_along_axis(parents[step], beams, 1)
    return out


@gather_tree.dims
def _(ids: Shaped, parents: Shaped) -> Dims:
    time, _, beam = same_dims(ids, parents)
    return Dims(ids.like(), whole=[time, beam])


@op
def sequence_mask(x: Tensor, *, max_len: Fed[int] = -1, out_dtype: DType = "int64") -> Tensor:
    return (np.arange(max_len if max_len >= 0 else x.max(initial=0)) < x[..., None]).astype(out_dtype)


@sequence_mask.dims
def _(x: Shaped, *, max_len: int, out_dtype: str) -> Dims:
    return Dims(x.like([*x.dims, max(max_len, DYNAMIC)], out_dtype), whole=x.dims if max_len < 0 else ())


@op
def shard_index(input: Index, *, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1) -> Tensor:
    shard, position = np.divmod(within(input, index_num), -(-index_num // nshards))
    return np.where(shard == shard_id, position, ignore_value).astype(input.dtype)


shard_index.dims(lambda input: Dims(input.like()))
