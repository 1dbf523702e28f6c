"""The depthwise and the three-dimensional transposed convolution, which compute as `conv2d_transpose` does."""

from typing import Any

from ...define.definition import Op, op
from ...define.kinds import Float, Ints, Tensor
from ..common.gradients import gradient
from .transposed_convolution import conv2d_transpose


@op
def conv3d_transpose(
    x: Float,
    filter: Float,
    *,
    strides: Ints = (1, 1, 1),
    paddings: Ints = (0, 0, 0),
    output_padding: Ints = (),
    output_size: Ints = (),
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    dilations: Ints = (1, 1, 1),
    data_format: str = "NCHW",
) -> Tensor:
    return conv2d_transpose.kernel(**locals())


def _transposed_grad(x: Float, filter: Float, out_grad: Float, **attributes: Any) -> tuple[Tensor, Tensor]:
    assert conv2d_transpose.backward is not None
    return conv2d_transpose.backward.kernel(x, filter, out_grad, **attributes)


for _variant in (conv3d_transpose, Op(conv2d_transpose.kernel, name="depthwise_conv2d_transpose")):
    _variant.dims_function = conv2d_transpose.dims_function
    gradient(_variant, "x filter")(_transposed_grad)
