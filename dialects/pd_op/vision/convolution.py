"""Convolutions."""

import inspect
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...define.definition import Op, pd
from ...define.dims import Dim, Dims, Shaped, same, same_dtype
from ...define.kinds import Float, Ints, Own, Tensor
from ...errors import require
from ...types import DYNAMIC
from .windows import Windows, arranged, channels_back, channels_first, parts


def _columns(x: np.ndarray, windows: Windows, groups: int) -> np.ndarray:
    """[batch, group, channels of the group x window, positions]"""
    padded = windows.padded(x)
    columns = np.stack([padded[tap] for tap in windows.taps()], 2)
    return columns.reshape(len(x), groups, x.shape[1] // groups * columns.shape[2], math.prod(windows.counts))


def _grouped(x: np.ndarray, groups: int, axis: int) -> np.ndarray:
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, math.prod(x.shape[axis + 1 :]))


def convolve(x: np.ndarray, filter: np.ndarray, windows: Windows, groups: int) -> np.ndarray:
    return (_grouped(filter, groups, 0) @ _columns(x, windows, groups)).reshape(len(x), len(filter), *windows.counts)


def input_gradient(filter: np.ndarray, out_grad: np.ndarray, windows: Windows, groups: int) -> np.ndarray:
    shape = (len(out_grad), filter.shape[1] * groups)
    columns = _grouped(filter, groups, 0).swapaxes(1, 2) @ _grouped(out_grad, groups, 1)
    columns = columns.reshape(*shape, math.prod(windows.kernel), *windows.counts)
    padded = windows.padded(np.zeros((*shape, *windows.sizes), out_grad.dtype))
    for i, tap in enumerate(windows.taps()):
        padded[tap] += columns[:, :, i]
    return windows.cropped(padded)


def filter_gradient(x: np.ndarray, out_grad: np.ndarray, windows: Windows, groups: int) -> np.ndarray:
    total = (_grouped(out_grad, groups, 1) @ _columns(x, windows, groups).swapaxes(2, 3)).sum(0)
    return total.reshape(out_grad.shape[1], x.shape[1] // groups, *windows.kernel)


def _conv_dims(
    input: Shaped,
    filter: Shaped,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    padding_algorithm: str,
    dilations: Sequence[int],
    groups: int,
    data_format: str,
) -> Dims:
    require(input.ndim == filter.ndim == len(strides) + 2, f"input {input} and filter {filter} do not fit the strides")
    batch, channels, space = parts(input.dims, data_format)
    made, taken = filter.dims[:2]
    windows = Windows.of([dim.size for dim in space], filter.shape[2:], strides, paddings, padding_algorithm, dilations)
    out = input.like(arranged(batch, made, windows.counts, data_format), same_dtype(input, filter))
    if groups == 1:
        return Dims(out, reduced=[same(channels, taken)], linear=[[input], [filter]])
    fits = groups > 0 and (DYNAMIC in filter.shape or made.size % groups == 0)
    require(fits, f"filter {filter} does not have {groups} groups")
    same(channels, Dim(DYNAMIC if taken.size == DYNAMIC else taken.size * groups))
    made.join(channels, groups)
    return Dims(out, aware=[made], linear=[[input], [filter]])


def convolution(name: str, ndim: int) -> Op:
    ones, layout = (1,) * ndim, "NC" + "DHW"[-ndim:]

    def forward(
        input: Float,
        filter: Float,
        *,
        strides: Ints = ones,
        paddings: Ints = (0,) * ndim,
        padding_algorithm: str = "EXPLICIT",
        dilations: Ints = ones,
        groups: int = 1,
        data_format: str = layout,
    ) -> Tensor:
        x = channels_first(input, data_format)
        windows = Windows.of(x.shape[2:], filter.shape[2:], strides, paddings, padding_algorithm, dilations)
        return channels_back(convolve(x, filter, windows, groups), data_format)

    defined = Op(forward, name=name)
    defined.dims(_conv_dims)

    @defined.grad("input filter")
    def _(
        input: Float,
        filter: Float,
        out_grad: Float,
        *,
        strides: Ints = ones,
        paddings: Ints = (0,) * ndim,
        padding_algorithm: str = "EXPLICIT",
        dilations: Ints = ones,
        groups: int = 1,
        data_format: str = layout,
    ) -> tuple[Tensor, Tensor]:
        x, incoming = channels_first(input, data_format), channels_first(out_grad, data_format)
        windows = Windows.of(x.shape[2:], filter.shape[2:], strides, paddings, padding_algorithm, dilations)
        for_input = channels_back(input_gradient(filter, incoming, windows, groups), data_format)
        return for_input, filter_gradient(x, incoming, windows, groups)

    return defined


_RELU_FIRST = "fuse_relu_before_depthwise_conv"


def _depthwise(plain: Op) -> Op:
    """`plain` with one more attribute, which Paddle lacks: apply a relu to the input first."""
    assert plain.backward is not None
    plain_grad = plain.backward

    def with_flag(like: Op, function: Any) -> Any:
        flag = inspect.Parameter(_RELU_FIRST, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Own[bool])
        function.__signature__ = inspect.Signature([*inspect.signature(like.kernel).parameters.values(), flag])
        return function

    def forward(convolve: Any, input: Tensor, filter: Tensor, **window: Any) -> Tensor:
        return convolve(pd.relu(input) if window.pop(_RELU_FIRST) else input, filter, **window)

    def backward(gradients: Any, input: Tensor, filter: Tensor, out_grad: Tensor, **window: Any) -> Any:
        if not window.pop(_RELU_FIRST):
            return gradients(input, filter, out_grad, **window)
        active = pd.relu(input)
        for_active, for_filter = gradients(active, filter, out_grad, **window)
        return pd.relu_grad(active, for_active), for_filter

    def dims(input: Shaped, filter: Shaped, **window: Any) -> Dims:
        is_linear = not window.pop(_RELU_FIRST)
        found = _conv_dims(input, filter, **window)
        found.linear = found.linear if is_linear else [[filter]]
        return found

    defined = Op(with_flag(plain, partial(forward, plain)), name=f"depthwise_{plain.short_name}")
    defined.dims(with_flag(plain, dims))
    defined.body(partial(forward, defined))
    grad = defined.grad("input filter")(with_flag(plain_grad, partial(backward, plain_grad)))
    grad.body(partial(backward, grad))
    return defined


CONVOLUTIONS = (convolution("conv2d", 2), _depthwise(pd.conv2d), convolution("conv3d", 3))
