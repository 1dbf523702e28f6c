"""Transposed convolution: the gradient of a convolution with respect to its input."""

from collections.abc import Sequence
from typing import Any

from ...define.definition import op
from ...define.dims import Dim, Dims, Shaped, same, same_dtype
from ...define.kinds import Fed, Float, Ints, Longs, Tensor
from ...define.signature import parameter_names
from ...errors import require
from ...types import DYNAMIC, product
from .convolution import convolve, filter_gradient, input_gradient
from .windows import Windows, arranged, channels_back, channels_first, parts


def _transposed_windows(
    sizes: Sequence[int],
    kernel: Sequence[int],
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    output_padding: Sequence[int],
    output_size: Sequence[int],
    padding_algorithm: str,
    dilations: Sequence[int],
) -> Windows:
    """The windows of the convolution that is transposed: it maps the result's sizes to the given ones."""
    # Only SAME reads the sizes, and the other algorithms must not ask that a window fits them.
    seen = sizes if padding_algorithm == "SAME" else [DYNAMIC] * len(sizes)
    ahead = Windows.of(seen, kernel, strides, paddings, padding_algorithm, dilations)
    require({len(output_padding), len(output_size)} <= {0, len(sizes)}, f"the result has {len(sizes)} spatial sizes")
    made: list[int] = []
    for i, (size, width) in enumerate(zip(sizes, kernel)):
        least = (size - 1) * strides[i] + ahead.dilations[i] * (width - 1) + 1 - sum(ahead.pads[i])
        wanted = output_size[i] if output_size else least + (output_padding[i] if output_padding else 0)
        if DYNAMIC in (size, width):
            wanted = wanted if output_size else DYNAMIC
        else:
            fits = max(least, 1) <= wanted < least + max(strides[i], ahead.dilations[i])
            require(fits, f"a dimension of {size} cannot become one of {wanted}")
        made.append(wanted)
    return Windows(made, kernel, strides, ahead.dilations, ahead.pads, sizes)


@op
def conv2d_transpose(
    x: Float,
    filter: Float,
    *,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    output_padding: Ints = (),
    output_size: Fed[Longs] = (),
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    dilations: Ints = (1, 1),
    data_format: str = "NCHW",
) -> Tensor:
    x = channels_first(x, data_format)
    windows = _transposed_windows(x.shape[2:], filter.shape[2:], **_geometry(locals()))
    return channels_back(input_gradient(filter, x, windows, groups), data_format)


def _geometry(values: dict[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in parameter_names(_transposed_windows)[2:]}


@conv2d_transpose.dims
def _(
    x: Shaped,
    filter: Shaped,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    output_padding: Sequence[int],
    output_size: Sequence[int],
    padding_algorithm: str,
    groups: int,
    dilations: Sequence[int],
    data_format: str,
) -> Dims:
    require(x.ndim == filter.ndim == len(strides) + 2, f"input {x} and filter {filter} do not fit the strides")
    batch, channels, space = parts(x.dims, data_format)
    windows = _transposed_windows([dim.size for dim in space], filter.shape[2:], **_geometry(locals()))
    taken, made = same(channels, filter.dims[0]), filter.dims[1]
    require(groups > 0 and max(taken.size, 0) % groups == 0, f"filter {filter} does not have {groups} groups")
    if groups > 1:
        made = Dim(product([made.size, groups]))
        made.join(taken, groups)
    out = x.like(arranged(batch, made, windows.sizes, data_format), same_dtype(x, filter))
    return Dims(out, reduced=[taken], aware=[made] if groups > 1 else [], linear=[[x], [filter]])


@conv2d_transpose.grad("x filter")
def _(
    x: Float,
    filter: Float,
    out_grad: Float,
    *,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    output_padding: Ints = (),
    output_size: Fed[Longs] = (),
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    dilations: Ints = (1, 1),
    data_format: str = "NCHW",
) -> tuple[Tensor, Tensor]:
    x, incoming = channels_first(x, data_format), channels_first(out_grad, data_format)
    windows = _transposed_windows(x.shape[2:], filter.shape[2:], **_geometry(locals()))
    for_x = channels_back(convolve(incoming, filter, windows, groups), data_format)
    return for_x, filter_gradient(incoming, x, windows, groups)
