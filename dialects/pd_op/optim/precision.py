"""Loss scaling and linear quantization."""

from typing import Any

import numpy as np

from ...define.definition import composite, op, pd
from ...define.dims import Dims, Shaped, axis_of, same, shaped
from ...define.kinds import Fed, Float, Index, Mask, Tensor
from ...errors import require
from ..common.bodies import as_dtype, with_axes

MOVING_RATE = 0.9


@op(results="out[] found_infinite", overwrites={"out": "x"}, in_place=True)
def check_finite_and_unscale(x: list[Float], scale: Float) -> tuple[list[Tensor], Tensor]:
    """Each tensor over the scale, and whether any element is not finite. If so, the tensors are of no use."""
    inverse = 1 / scale.reshape(())
    return [(item * inverse).astype(item.dtype) for item in x], np.array([not all(np.isfinite(t).all() for t in x)])


@check_finite_and_unscale.dims
def _(x: list[Shaped]) -> Dims:
    dims = [dim for item in x for dim in item.dims]
    # A mesh axis can split only one of the dimensions that a result reduces, so several tensors are needed whole.
    whole = dims if len(x) > 1 else ()
    return Dims([item.like() for item in x], shaped([1], "bool"), reduced=dims, whole=whole, reduction="any")


@op(
    results="out[] loss_scaling out_good_steps out_bad_steps",
    overwrites={
        "out": "x",
        "loss_scaling": "prev_loss_scaling",
        "out_good_steps": "in_good_steps",
        "out_bad_steps": "in_bad_steps",
    },
    in_place=True,
)
def update_loss_scaling(
    x: list[Float],
    found_infinite: Mask,
    prev_loss_scaling: Float,
    in_good_steps: Index,
    in_bad_steps: Index,
    *,
    incr_every_n_steps: int,
    decr_every_n_nan_or_inf: int,
    incr_ratio: float,
    decr_ratio: float,
    stop_update: Fed[bool] = False,
) -> tuple[Any, ...]:
    """The scale grows after a run of good steps and shrinks, to no less than 1, after a run of bad ones."""
    is_bad, scale = found_infinite.item(), prev_loss_scaling
    out = [np.zeros_like(item) if is_bad else item for item in x]
    if stop_update:
        return out, scale, in_good_steps, in_bad_steps
    good, bad = (in_good_steps + 1) * (not is_bad), (in_bad_steps + 1) * is_bad
    if is_bad and bad.item() == decr_every_n_nan_or_inf:
        scale, bad = np.maximum(scale * decr_ratio, 1), bad * 0
    elif not is_bad and good.item() == incr_every_n_steps:
        scale, good = np.where(np.isfinite(scale * incr_ratio), scale * incr_ratio, scale), good * 0
    return out, scale, good, bad


@update_loss_scaling.dims
def _(x: list[Shaped], prev_loss_scaling: Shaped, in_good_steps: Shaped, in_bad_steps: Shaped) -> Dims:
    return Dims([item.like() for item in x], prev_loss_scaling.like(), in_good_steps.like(), in_bad_steps.like())


def _along(scale: np.ndarray, x: np.ndarray, axis: int) -> np.ndarray:
    return scale.reshape([-1 if index == axis else 1 for index in range(x.ndim)])


_RESULTS = "y out_state out_accum out_scale"


@op(results=_RESULTS)
def quantize_linear(
    x: Float,
    scale: Float,
    zero_point: Tensor | None = None,
    in_accum: Float | None = None,
    in_state: Float | None = None,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmin: int = -128,
    qmax: int = 127,
    round_type: int = 0,
    is_test: bool = True,
    only_observer: bool = False,
) -> tuple[Tensor, ...]:
    """Whole numbers, held as floats, such that `scale` becomes `qmax`. As in Paddle, `zero_point` is not read.

    A negative `quant_axis` means one scale. Unless `is_test`, the scale is measured: a moving average, or by channel.
    """
    if not is_test and quant_axis >= 0:
        scale = np.abs(x).max(tuple(set(range(x.ndim)) - {quant_axis}), initial=0)
    elif not is_test and in_accum is not None and in_state is not None:
        weight, total = MOVING_RATE * in_state + 1, MOVING_RATE * in_accum + np.abs(x).max(initial=0)
        in_state, in_accum, scale = weight, total, (total / weight).reshape(scale.shape)
    limit = _along(scale, x, quant_axis)
    steps = x * (qmax / np.where(limit <= 1e-30, limit + 1e-6, limit))
    if round_type == 0:
        y = np.clip(np.rint(steps), qmin, qmax)
    else:
        y = np.copysign(np.floor(np.minimum(np.abs(steps), qmax) + 0.5), steps)
    return x if only_observer else y.astype(x.dtype), in_state, in_accum, scale


@composite(results=_RESULTS)
def dequantize_linear(
    x: Tensor,
    scale: Float,
    zero_point: Tensor | None = None,
    in_accum: Float | None = None,
    in_state: Float | None = None,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmin: int = -128,
    qmax: int = 127,
    round_type: int = 0,
    is_test: bool = True,
    only_observer: bool = False,
) -> tuple[Tensor, ...]:
    y = as_dtype(x, scale.dtype)
    step = with_axes(scale, range(1, x.ndim - quant_axis)) if quant_axis >= 0 else pd.reshape(scale, shape=[])
    return y if only_observer else y * step / qmax, in_state, in_accum, scale


def _scaled(x: Shaped, scale: Shaped, others: list[Shaped | None], axis: int, dtype: np.dtype) -> list[Shaped | None]:
    if axis >= 0:
        require(scale.ndim == 1, f"scale needs one element for each channel, not {scale}")
        same(x.dims[axis_of(axis, x.ndim)], scale.dims[0])
    else:
        require(all(size == 1 for size in scale.shape), f"scale must be one number, not {scale}")
    return [x.like(dtype=dtype), *(tensor and tensor.like() for tensor in others), scale.like()]


@quantize_linear.dims
def _(
    x: Shaped, scale: Shaped, in_accum: Shaped | None, in_state: Shaped | None, *, quant_axis: int, is_test: bool
) -> Dims:
    require(is_test or quant_axis >= 0 or (in_accum and in_state), "a moving average needs in_accum and in_state")
    measured = [dim for axis, dim in enumerate(x.dims) if axis != quant_axis and not is_test]
    return Dims(*_scaled(x, scale, [in_state, in_accum], quant_axis, x.dtype), whole=measured)


@dequantize_linear.dims
def _(x: Shaped, scale: Shaped, in_accum: Shaped | None, in_state: Shaped | None, *, quant_axis: int) -> Dims:
    return Dims(*_scaled(x, scale, [in_state, in_accum], quant_axis, scale.dtype))
