"""The products and convolutions that Paddle's inference passes make. None of them has a gradient in Paddle."""

from typing import Any

from ...define.definition import composite, pd
from ...define.kinds import Float, Ints, Tensor
from ...define.targets import NO_BFLOAT16, SINGLE_AND_DOUBLE, runs_on
from ...errors import require
from ...types import DYNAMIC, product

_WEIGHT_PADDING = 4


def activated(x: Tensor, activation: str, slope: float = 0.0) -> Tensor:
    """cuBLASLt's gelu is the approximate one."""
    if activation in ("", "identity"):
        return x
    if activation == "gelu":
        return pd.gelu(x, approximate=True)
    if activation == "leaky_relu":
        return pd.leaky_relu(x, negative_slope=slope)
    functions = {"relu": pd.relu, "relu6": pd.relu6, "sigmoid": pd.sigmoid, "tanh": pd.tanh, "swish": pd.silu}
    require(activation in functions, f"there is no activation {activation!r}")
    return functions[activation](x)


def as_vector(x: Tensor) -> Tensor:
    return x if x.ndim == 1 else pd.reshape(x, shape=[-1])


@composite(fused=True)
def fc(
    input: Float,
    w: Float,
    bias: Float | None = None,
    *,
    in_num_col_dims: int = 1,
    activation_type: str = "",
    padding_weights: bool = False,
) -> Tensor:
    """A linear layer over the dimensions from `in_num_col_dims` on. A padded weight has four more rows and columns."""
    require(w.ndim == 2 and 0 < in_num_col_dims < input.ndim, "w must be a matrix, and input have rows and columns")
    if padding_weights:
        w = pd.slice(w, axes=[0, 1], starts=[0, 0], ends=[-_WEIGHT_PADDING] * 2)
    if in_num_col_dims != input.ndim - 1:
        input = pd.flatten(input, start_axis=in_num_col_dims, stop_axis=-1)
    out = pd.matmul(input, w)
    return activated(out if bias is None else out + as_vector(bias), activation_type)


gemm_epilogue = composite(fc.kernel, name="gemm_epilogue", fused=True)


@runs_on(fc, cpu=SINGLE_AND_DOUBLE, gpu=NO_BFLOAT16).condition
def _(w: Tensor, bias: Tensor | None, *, activation_type: str) -> None:
    require(activation_type in ("", "relu"), "the kernel has no activation but relu")
    require(bias is not None or not activation_type, "the kernel has no relu without a bias")
    require(bias is None or product(bias.shape) == w.shape[1] != DYNAMIC, "the kernel needs a bias for each column")


@composite(fused=True, results="output outputs[]")
def fused_conv2d_add_act(
    input: Float,
    filter: Float,
    bias: Float | None = None,
    residual_data: Float | None = None,
    *,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    dilations: Ints = (1, 1),
    groups: int = 1,
    data_format: str = "NCHW",
    activation: str = "relu",
    split_channels: Ints = (),
    exhaustive_search: bool = False,
    workspace_size_MB: int = 32,
    fuse_alpha: float = 0.0,
) -> tuple[Tensor, list[Tensor]]:
    """With channels last, they are last in the filter too. `outputs` are the parts of `output` along its channels."""
    is_last = data_format == "NHWC"
    window: dict[str, Any] = {"strides": strides, "paddings": paddings, "dilations": dilations, "groups": groups}
    filter = pd.transpose(filter, perm=[0, 3, 1, 2]) if is_last else filter
    out = pd.conv2d(input, filter, **window, padding_algorithm=padding_algorithm, data_format=data_format)
    if bias is not None:
        shape = [1, 1, 1, -1] if is_last else [1, -1, 1, 1]
        is_shaped = bias.ndim == 4 and product(bias.shape) == bias.shape[shape.index(-1)]
        out = out + (bias if is_shaped else pd.reshape(bias, shape=shape))
    out = activated(out if residual_data is None else out + residual_data, activation, fuse_alpha)
    parts = pd.split(out, sections=split_channels, axis=3 if is_last else 1) if split_channels else []
    return out, parts


@runs_on(fused_conv2d_add_act, gpu=NO_BFLOAT16).condition
def _(filter: Tensor, bias: Tensor | None, *, activation: str, data_format: str) -> None:
    """The kernel takes the number of biases from the channel dimension of a 4-D tensor, and else from the first."""
    require(activation in ("relu", "identity"), "cuDNN fuses no activation but relu")
    require(bias is not None and product(bias.shape) == filter.shape[0], "the kernel needs a bias for each channel")
    assert bias is not None
    channel_axis = 0 if bias.ndim != 4 else 3 if data_format == "NHWC" else 1
    require(bias.shape[channel_axis:][:1] == filter.shape[:1], "the kernel looks for the bias along another dimension")


@composite(fused=True)
def fusion_transpose_flatten_concat(
    x: list[Tensor], *, trans_axis: Ints, flatten_axis: int, concat_axis: int
) -> Tensor:
    """Each tensor is transposed, and made a matrix whose columns are the dimensions from `flatten_axis` on."""
    require(0 < flatten_axis < len(trans_axis), "flatten_axis must leave dimensions for rows and for columns")

    def matrix(tensor: Tensor) -> Tensor:
        rows = pd.flatten(pd.transpose(tensor, perm=trans_axis), start_axis=flatten_axis, stop_axis=-1)
        return pd.flatten(rows, start_axis=0, stop_axis=-2)

    return pd.concat([matrix(tensor) for tensor in x], axis=concat_axis)
