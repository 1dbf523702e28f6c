"""Activations of `paddle.incubate` that add a bias or a mask first."""

import math

from ...define.definition import composite, pd
from ...define.kinds import Float, Tensor
from ...define.targets import HALVES, runs_on
from ...errors import require_supported
from ..common.bodies import as_dtype, constant, positions
from .transformer import plus

_PLAIN = {"gelu": "gelu", "relu": "relu"}
_GATED = {"geglu": "gelu", "swiglu": "silu"}


@composite(fused=True)
def fused_bias_act(
    x: Tensor,
    bias: Float | None = None,
    dequant_scales: Float | None = None,
    shift: Float | None = None,
    smooth: Float | None = None,
    *,
    act_method: str = "gelu",
    compute_dtype: str = "default",
    quant_scale: float = -1.0,
    quant_round_type: int = 0,
    quant_max_bound: float = 0.0,
    quant_min_bound: float = 0.0,
) -> Tensor:
    """A gated activation takes the first half of the last dimension, and multiplies it by the second."""
    is_plain = dequant_scales is None and shift is None and smooth is None and quant_scale <= 0
    require_supported(is_plain, "quantisation")
    require_supported(act_method in _PLAIN | _GATED, f"act_method {act_method!r}")
    biased = plus(x, bias)
    if act_method in _PLAIN:
        return getattr(pd, _PLAIN[act_method])(biased)
    gate, value = pd.split_with_num(biased, num=2, axis=x.ndim - 1)
    return getattr(pd, _GATED[act_method])(gate) * value


runs_on(fused_bias_act, gpu=f"{HALVES} float32")


@composite(fused=True)
def fused_softmax_mask(x: Float, mask: Float) -> Tensor:
    return pd.softmax(x + as_dtype(mask, x.dtype))


@fused_softmax_mask.grad("x")
def _(out: Float, out_grad: Float) -> Tensor:
    return pd.softmax_grad(out, out_grad)


@composite(fused=True, results="Out")
def fused_softmax_mask_upper_triangle(X: Float) -> Tensor:
    """A causal softmax: each row sees the columns up to its own."""
    return pd.softmax(pd.where(pd.greater_than(positions(X, -1), positions(X, -2)), constant(-math.inf, X), X))


@fused_softmax_mask_upper_triangle.grad("X")
def _(Out: Float, Out_grad: Float) -> Tensor:
    return pd.softmax_grad(Out, Out_grad)
