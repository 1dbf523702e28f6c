"""Max pooling that tells where each maximum was, and its inverse."""

import math
from collections.abc import Sequence

import numpy as np

from ...define.definition import Op, op
from ...define.dims import Dims, Shaped, same_dims
from ...define.kinds import Fed, Float, Index, Ints, Like, Longs, Tensor
from ...errors import require
from ..common.gradients import carried_back, gradient
from ..random.draws import Key, draw
from ..tensor.selection import within
from .pooling import Ranges, window_counts, window_ranges


def _first_maxima(x: np.ndarray, found: Sequence[Ranges]) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and its flat position in the image."""
    members, out, mask = [ranges.members().T for ranges in found], None, None
    for position in np.ndindex(*map(len, members)):
        index = np.ix_(*(rows[i] for rows, i in zip(members, position)))
        values, places = x[(..., *index)], np.ravel_multi_index(index, x.shape[2:])
        wins = np.ones(values.shape, bool) if out is None else (values > out) | (values != values)
        out, mask = (
            np.where(wins, values, 0 if out is None else out),
            np.where(wins, places, 0 if mask is None else mask),
        )
    return out, np.asarray(mask, np.int32)


def _flat(x: np.ndarray) -> np.ndarray:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


def _masked_grad(x: Like, mask: Index, out_grad: Float) -> Tensor:
    return carried_back(lambda numbers: np.take_along_axis(_flat(numbers), _flat(mask), 2), x.shape, out_grad)


def _with_mask(x: Shaped, counts: Sequence[int]) -> Dims:
    require(x.ndim == len(counts) + 2, f"a window of {len(counts)} dimensions does not fit shape {x}")
    out = x.like([*x.dims[:2], *counts])
    return Dims(out, out.like(dtype="int32"))


_PLAIN = {"padding_algorithm": "EXPLICIT", "exclusive": True, "pooling_type": "max"}


def _indexed_pool(ndim: int) -> None:
    def kernel(
        x: Float,
        *,
        kernel_size: Ints,
        strides: Ints = (1,) * ndim,
        paddings: Ints = (0,) * ndim,
        global_pooling: bool = False,
        adaptive: bool = False,
        ceil_mode: bool = False,
    ) -> tuple[Tensor, Tensor]:
        return _first_maxima(x, window_ranges(x.shape[2:], locals() | _PLAIN))

    defined = Op(kernel, name=f"max_pool{ndim}d_with_index", results="out mask")

    @defined.dims
    def _(
        x: Shaped,
        *,
        kernel_size: Ints,
        strides: Ints,
        paddings: Ints,
        global_pooling: bool,
        adaptive: bool,
        ceil_mode: bool,
    ) -> Dims:
        return _with_mask(x, window_counts(x.shape[2:], **locals() | _PLAIN))

    gradient(defined, "x")(_masked_grad)


def _fractional_ranges(size: int, count: int, width: int, phase: float) -> Ranges:
    """Windows at uneven steps. Without a width they meet. In float32, as in Paddle: rounding moves them."""
    step, u = np.float32(size - width) / np.float32(max(count - (width > 0), 1)), np.float32(phase)
    if not width:
        u *= min((size // count + 2) / step - 1, (size + 1 - size // count) / step - (count - 1))
    edges = ((np.arange(count + 1, dtype=np.float32) + u) * step).astype(int) - int(u * step)
    stops = np.minimum(edges[:-1] + width if width else edges[1:], size)
    return Ranges(edges[:-1], stops, stops - edges[:-1])


def _fractional_pool(ndim: int) -> None:
    def kernel(
        x: Float,
        *,
        output_size: Ints,
        kernel_size: Ints = (0,) * ndim,
        random_u: float = 0.0,
        return_mask: bool = True,
        key: Key = 0,
    ) -> tuple[Tensor, Tensor]:
        phase, spans = random_u or draw((), key).item(), zip(x.shape[2:], output_size, kernel_size, strict=True)
        return _first_maxima(x, [_fractional_ranges(*span, phase) for span in spans])

    defined = Op(kernel, name=f"fractional_max_pool{ndim}d", results="out mask")
    defined.dims(lambda x, output_size: _with_mask(x, output_size))
    gradient(defined, "x")(_masked_grad)


for _ndim in (2, 3):
    _indexed_pool(_ndim)
    _fractional_pool(_ndim)


def _unpooled(x: np.ndarray, indices: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    out = np.zeros((*x.shape[:2], math.prod(sizes)), x.dtype)
    np.put_along_axis(out, within(_flat(indices), math.prod(sizes)), _flat(x), 2)
    return out.reshape(*x.shape[:2], *sizes)


@op(exact=True)
def unpool(
    x: Tensor,
    indices: Index,
    *,
    ksize: Ints,
    strides: Ints,
    padding: Ints,
    output_size: Fed[Longs],
    data_format: str = "NCHW",
) -> Tensor:
    return _unpooled(x, indices, output_size[-2:])


@op(exact=True)
def unpool3d(
    x: Tensor,
    indices: Index,
    *,
    ksize: Ints,
    strides: Ints = (1, 1, 1),
    paddings: Ints = (0, 0, 0),
    output_size: Ints,
    data_format: str = "NCDHW",
) -> Tensor:
    return _unpooled(x, indices, output_size[-3:])


@unpool.dims
@unpool3d.dims
def _(x: Shaped, indices: Shaped, *, output_size: Sequence[int]) -> Dims:
    return Dims(x.like([*same_dims(x, indices)[:2], *output_size[2 - x.ndim :]]), linear=[[x]])


def _unpool_grad(x: Like, indices: Index, out: Like, out_grad: Tensor) -> Tensor:
    return np.take_along_axis(_flat(out_grad), _flat(indices), 2).reshape(x.shape)


gradient(unpool, "x")(_unpool_grad)
gradient(unpool3d, "x")(_unpool_grad)
