"""The few lowerings that are written for XLA: where a kernel's way of computing suits NumPy alone.

Most replace a helper that several kernels share, so attributes, layouts and gradients stay with the kernels.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...dialects.define.definition import Op, pd
from ...dialects.pd_op.math import special
from ...dialects.pd_op.nn import embedding
from ...dialects.pd_op.vision import convolution
from ...dialects.pd_op.vision.windows import Taps, Windows, spread_along
from .arrays import Staged, is_known, plain

HELPERS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Each takes and gives JAX's arrays."""
PRIMITIVES: dict[Op, Callable[..., Any]] = {}
"""Each stands for a kernel, and takes what that takes."""
IN_16_BITS = {pd.matmul, pd.matmul_grad, pd.bmm, pd.bmm_grad, pd.conv2d, pd.conv2d_grad, pd.conv3d, pd.conv3d_grad}
"""XLA sums their products in float32 by itself, on the hardware that is made for that."""


def _lowers(original: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    table: Any = PRIMITIVES if isinstance(original, Op) else HELPERS
    return lambda function: table.setdefault(original, function)


@_lowers(convolution.convolve)
def _convolve(x: Any, filter: Any, windows: Windows, groups: int) -> Any:
    pads = []
    for size, width, stride, dilation, (low, _), count in zip(*vars(windows).values()):
        reach = (count - 1) * stride + dilation * (width - 1) + 1
        pads.append((low, reach - low - size))
    return lax.conv_general_dilated(x, filter, windows.strides, pads, None, windows.dilations, None, groups)


@_lowers(convolution.input_gradient)
def _(filter: Any, out_grad: Any, windows: Windows, groups: int) -> Any:
    like = jax.ShapeDtypeStruct((len(out_grad), filter.shape[1] * groups, *windows.sizes), out_grad.dtype)
    return jax.linear_transpose(lambda x: _convolve(x, filter, windows, groups), like)(out_grad)[0]


@_lowers(convolution.filter_gradient)
def _(x: Any, out_grad: Any, windows: Windows, groups: int) -> Any:
    like = jax.ShapeDtypeStruct((out_grad.shape[1], x.shape[1] // groups, *windows.kernel), out_grad.dtype)
    return jax.linear_transpose(lambda filter: _convolve(x, filter, windows, groups), like)(out_grad)[0]


@_lowers(spread_along)
def _(incoming: Any, taps: Taps, axis: int, size: int) -> Any:
    sources, weights = taps
    read = np.nonzero(weights)
    terms = jnp.moveaxis(incoming, axis, -1)[..., read[0]] * weights[read].astype(incoming.dtype)
    total = jnp.zeros((*terms.shape[:-1], size), terms.dtype).at[..., sources[read]].add(terms)
    return jnp.moveaxis(total, -1, axis)


@_lowers(embedding._rows_at)
def _(weight: Any, ids: Any, valid: Any) -> Any:
    if not len(weight):
        return jnp.zeros((*ids.shape, weight.shape[1]), weight.dtype)
    return jnp.where(valid[..., None], jnp.take(weight, ids, 0, mode="clip"), 0)


@_lowers(embedding._rows_added)
def _(weight: Any, ids: Any, valid: Any, out_grad: Any) -> Any:
    return jnp.zeros(weight.shape, out_grad.dtype).at[jnp.where(valid, ids, len(weight))].add(out_grad, mode="drop")


HELPERS[special.erf] = lax.erf
HELPERS[special.erfc] = lax.erfc
PRIMITIVES[pd.erf] = lambda x: lax.erf(jnp.asarray(x.value, x.dtype if x.dtype.kind == "f" else np.float32))
PRIMITIVES[pd.complex] = lambda real, imag: lax.complex(*jnp.broadcast_arrays(real.value, imag.value))
PRIMITIVES[pd.as_complex] = lambda x: PRIMITIVES[pd.complex](x[..., 0], x[..., 1])


@_lowers(pd.check_finite_and_unscale)
def _(x: Sequence[Any], scale: Any) -> Any:
    """The kernel stops at the first tensor that is not finite, which would be a path for each."""
    is_finite = reduce(jnp.logical_and, [jnp.isfinite(item).all() for item in plain(x)], jnp.array(True))
    return [item * (1 / scale.reshape(())) for item in x], ~is_finite.reshape(1)


def _at_indices(x: Any, axes: Sequence[int], dropped: Sequence[int], at: dict[str, Any]) -> tuple[Any, Any, Any]:
    """For `x[i]` with an `i` from data, as in a loop: the corner and the sizes of that part, and `at` within it."""
    corner, sizes, starts, ends = [np.int64(0)] * x.ndim, list(x.shape), list(at["starts"]), list(at["ends"])
    for number, (axis, index) in enumerate(zip(axes, at["starts"])):
        if axis in dropped and isinstance(index, Staged):
            if (index < -x.shape[axis]) | (index >= x.shape[axis]):
                raise ValueError(f"an index is outside a dimension of size {x.shape[axis]}")
            corner[axis], sizes[axis], starts[number], ends[number] = index.value, 1, 0, 1
    return corner, sizes, at | {"starts": starts, "ends": ends}


@_lowers(pd.slice)
def _(input: Any, **at: Any) -> Any:
    corner, sizes, at = _at_indices(input, at["axes"], at["decrease_axis"], at)
    part = input if is_known(corner) else Staged(lax.dynamic_slice(input.value, corner, sizes))
    return pd.slice.kernel(part, **at)


def _assigned(op: Op, x: Any, *values: Any, **at: Any) -> Any:
    corner, sizes, at = _at_indices(x, at["axes"], at["decrease_axes"], at)
    if is_known(corner):
        return op.kernel(x, *values, **at)
    part = op.kernel(Staged(lax.dynamic_slice(x.value, corner, sizes)), *values, **at)
    return lax.dynamic_update_slice(x.value, part.value, corner)


PRIMITIVES |= {op: partial(_assigned, op) for op in (pd.set_value, pd.set_value_with_tensor)}
