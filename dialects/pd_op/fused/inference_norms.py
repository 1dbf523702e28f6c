"""The norms and the attention that Paddle's inference passes make, each with the sum or product before it."""

from typing import Any

from ...define.definition import composite, pd
from ...define.kinds import Double, Float, Index, Tensor
from ...define.targets import runs_on
from ...errors import require
from ...types import DYNAMIC, product
from .inference import fc

_SINGLE_AND_HALF = "float16 float32"


@composite(fused=True)
def skip_layernorm(
    x: Float, y: Float, scale: Float, bias: Float, *, epsilon: float = 1e-5, begin_norm_axis: int = 2
) -> Tensor:
    return pd.layer_norm(x + y, scale, bias, epsilon=epsilon, begin_norm_axis=begin_norm_axis)[0]


@runs_on(skip_layernorm, gpu=_SINGLE_AND_HALF).condition
def _(x: Tensor, y: Tensor, *, begin_norm_axis: int) -> None:
    require(x.ndim == 3 and begin_norm_axis in (2, -1), "the kernel normalises the last of three dimensions")
    require(x.shape == y.shape, "the kernel does not broadcast")


@composite(fused=True, results="out mean variance")
def fused_fc_elementwise_layernorm(
    x: Float,
    w: Float,
    y: Float,
    bias0: Float | None = None,
    scale: Float | None = None,
    bias1: Float | None = None,
    *,
    x_num_col_dims: int = 1,
    activation_type: str = "",
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> tuple[Tensor, ...]:
    total = fc(x, w, bias0, in_num_col_dims=x_num_col_dims, activation_type=activation_type) + y
    return pd.layer_norm(total, scale, bias1, epsilon=epsilon, begin_norm_axis=begin_norm_axis)


@composite(fused=True)
def fused_embedding_eltwise_layernorm(
    ids: list[Index], embs: list[Float], bias: Float, scale: Float, *, epsilon: float = 1e-5
) -> Tensor:
    """The norm of the sum of several lookups. Ids are [batch, length], or have a last dimension of 1 as well."""
    require(len(ids) == len(embs) > 0, "it needs a table for each tensor of ids")
    indices = [pd.squeeze(x, axis=[2]) if x.ndim == 3 else x for x in ids]
    total, *others = map(pd.embedding, indices, embs)
    for rows in others:
        total = total + rows
    return pd.layer_norm(total, scale, bias, epsilon=epsilon, begin_norm_axis=total.ndim - 1)[0]


@runs_on(fused_embedding_eltwise_layernorm, gpu=_SINGLE_AND_HALF).condition
def _(ids: list[Tensor]) -> None:
    require(all(x.dtype == "int64" and x.ndim > 1 for x in ids), "the kernel reads a batch of int64 ids")
    require(len({x.shape for x in ids}) == 1, "the kernel does not broadcast")


@composite(fused=True, results="y residual_out mean variance")
def add_group_norm_silu(
    x: Float,
    residual: Float | None = None,
    scale: Float | None = None,
    bias: Float | None = None,
    *,
    epsilon: Double = 1e-5,
    groups: int = -1,
    data_format: str = "NCHW",
    activation: str = "",
) -> tuple[Any, ...]:
    require(activation in ("", "silu"), f"there is no activation {activation!r}")
    total = x if residual is None else x + residual
    out, *statistics = pd.group_norm(total, scale, bias, epsilon=epsilon, groups=groups, data_format=data_format)
    return pd.silu(out) if activation else out, total, *statistics


@composite(fused=True)
def multihead_matmul(
    input: Float,
    w: Float,
    bias: Float,
    bias_qk: Float | None = None,
    *,
    transpose_q: bool = False,
    transpose_k: bool = True,
    transpose_v: bool = False,
    alpha: float = 1.0,
    head_number: int = 1,
) -> Tensor:
    """Self-attention with its three projections: `w` is [width, 3, heads * size]. Paddle ignores the three flags."""
    fits = input.ndim == w.ndim == 3 and w.shape[1] == 3 and DYNAMIC not in w.shape
    require(fits and head_number > 0 and w.shape[2] % head_number == 0, "w must be [width, 3, heads * size]")
    width = w.shape[2]
    packed = pd.matmul(input, pd.reshape(w, shape=[0, 3 * width])) + pd.reshape(bias, shape=[3 * width])
    packed = pd.reshape(packed, shape=[0, 0, 3, head_number, width // head_number])
    q, k, v = pd.unbind(pd.transpose(packed, perm=[2, 0, 3, 1, 4]), axis=0)
    scores = pd.matmul(q, k, transpose_y=True) * alpha
    out = pd.matmul(pd.softmax(scores if bias_qk is None else scores + bias_qk), v)
    return pd.reshape(pd.transpose(out, perm=[0, 2, 1, 3]), shape=[0, 0, width])


@runs_on(multihead_matmul, gpu=_SINGLE_AND_HALF).condition
def _(input: Tensor, w: Tensor, bias_qk: Tensor | None, *, head_number: int) -> None:
    """The kernel tells a mask's form by its number of elements."""
    batch, length, _ = input.shape
    require(w.shape[2] <= 1024 and 0 < length <= 1024, "the kernel takes a width and a known length up to 1024")
    if bias_qk is not None:
        is_whole = bias_qk.shape == (batch, head_number, length, length) and product(bias_qk.shape) != DYNAMIC
        is_per_key = bias_qk.shape == (batch, 1, 1, length) and batch not in (DYNAMIC, length)
        require(is_whole or is_per_key, "the kernel takes a static mask of [b, h, s, s], or [b, 1, 1, s] if b is not s")
