"""Norms of `paddle.incubate.nn`, most with a bias and a residual added first."""

from typing import Any

from ...define.definition import composite, pd
from ...define.kinds import Float, Precise, Tensor
from ...define.targets import HALVES, NO_BFLOAT16, runs_on
from ...errors import require_supported
from ..common.bodies import narrow, sum_over, widen, with_axes
from ..common.derived import derive_grad
from ..nn.normalization import normalized_grad
from ..random.draws import Key
from .inference import as_vector
from .transformer import dropout_if_any, plus


@composite(fused=True, results="y bias_dropout_residual_out dropout_mask_out ln_mean ln_variance")
def fused_bias_dropout_residual_layer_norm(
    x: Float,
    residual: Float,
    bias: Float | None = None,
    ln_scale: Float | None = None,
    ln_bias: Float | None = None,
    *,
    dropout_rate: Precise = 0.5,
    is_test: bool = False,
    dropout_fix_seed: bool = False,
    dropout_seed: int = 0,
    dropout_implementation: str = "downgrade_in_infer",
    ln_epsilon: float = 1e-5,
    key: Key = 0,
) -> tuple[Any, ...]:
    dropped, mask = dropout_if_any(
        plus(x, bias), dropout_rate, is_test, dropout_implementation, dropout_fix_seed, dropout_seed, key
    )
    total = dropped + residual
    y, mean, variance = pd.layer_norm(total, ln_scale, ln_bias, epsilon=ln_epsilon, begin_norm_axis=x.ndim - 1)
    return y, total, mask, mean, variance


derive_grad(
    fused_bias_dropout_residual_layer_norm,
    "x residual bias? ln_scale? ln_bias? ln_mean ln_variance bias_dropout_residual_out dropout_mask_out? y_grad",
    of="x residual bias ln_scale ln_bias",
)
_SAVED = "bias_dropout_residual_out dropout_mask_out ln_mean ln_variance"
_DROPOUT_NORM = runs_on(
    fused_bias_dropout_residual_layer_norm, gpu=NO_BFLOAT16, wide="ln_scale ln_bias", private=_SAVED
)
_DROPOUT_NORM.needs(lambda: f"y {_SAVED}")
_DROPOUT_NORM.of_grad().needs(lambda: "dropout_mask_out x_grad residual_grad")


def _summed(x: Tensor, bias: Tensor | None, residual: Tensor | None, alpha: float, quant_scale: float) -> Tensor:
    require_supported(quant_scale <= 0, "a quantised result")
    require_supported(bias is None or residual is not None, "a bias without a residual")
    return x if residual is None else plus(x + (residual if alpha == 1 else residual * alpha), bias)


@composite(fused=True, results="out residual_out mean variance")
def fused_bias_residual_layernorm(
    x: Float,
    bias: Float | None = None,
    residual: Float | None = None,
    norm_weight: Float | None = None,
    norm_bias: Float | None = None,
    *,
    epsilon: float = 1e-5,
    residual_alpha: float = 1.0,
    begin_norm_axis: int = 1,
    quant_scale: float = -1.0,
    quant_round_type: int = 0,
    quant_max_bound: float = 0.0,
    quant_min_bound: float = 0.0,
) -> tuple[Any, ...]:
    """With neither a weight nor a bias for the norm, there is no norm."""
    total = _summed(x, bias, residual, residual_alpha, quant_scale)
    out, mean, variance = pd.layer_norm(total, norm_weight, norm_bias, epsilon=epsilon, begin_norm_axis=begin_norm_axis)
    is_normalised = norm_weight is not None or norm_bias is not None
    return out if is_normalised else total, total, as_vector(mean), as_vector(variance)


runs_on(fused_bias_residual_layernorm, gpu=f"{HALVES} float32", wide="norm_weight norm_bias").needs(
    lambda: "out residual_out mean variance"
)


@composite(fused=True, results="out residual_out inv_var")
def fused_rms_norm_quant(
    x: Float,
    bias: Float | None,
    residual: Float | None,
    norm_weight: Float,
    norm_bias: Float | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
    quant_scale: float = -1.0,
    quant_round_type: int = 0,
    quant_max_bound: float = 0.0,
    quant_min_bound: float = 0.0,
) -> tuple[Any, ...]:
    """What older releases of Paddle call `rms_norm`. `residual_out` is the sum."""
    total = _summed(x, bias, residual, 1, quant_scale)
    require_supported(begin_norm_axis in (-1, x.ndim - 1), "a norm over several dimensions")
    out, inverse = pd.rms_norm(total, norm_weight, normalized_shape=norm_weight.shape, epsilon=epsilon)
    return plus(out, norm_bias), total, inverse


@fused_rms_norm_quant.grad("x norm_weight norm_bias")
def _(
    x: Float,
    bias: Float | None,
    residual: Float | None,
    norm_weight: Float,
    norm_bias: Float | None,
    inv_var: Float,
    out_grad: Float,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
    quant_scale: float = -1.0,
) -> tuple[Any, ...]:
    require_supported(
        bias is None and residual is None and quant_scale <= 0, "a bias, a residual or a quantised result"
    )
    gradients = pd.rms_norm_grad(x, norm_weight, inv_var, out_grad, normalized_shape=norm_weight.shape, epsilon=epsilon)
    return *gradients, None if norm_bias is None else sum_over(out_grad, range(x.ndim - 1))


_RMS_NORM = runs_on(fused_rms_norm_quant, gpu=f"{HALVES} float32", wide="inv_var")
_RMS_NORM.needs(lambda: "out residual_out inv_var")
_RMS_NORM.of_grad().needs(lambda: "x_grad norm_weight_grad")


@composite(fused=True, results="y mean invvar")
def fast_ln(x: Float, scale: Float, bias: Float, *, epsilon: float = 1e-5) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, variance = pd.layer_norm(x, scale, bias, epsilon=epsilon, begin_norm_axis=x.ndim - 1)
    return y, mean, pd.rsqrt(variance + epsilon)


@fast_ln.grad("x scale bias")
def _(
    x: Float, scale: Float, mean: Float, invvar: Float, y_grad: Float, *, epsilon: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    last, rows = [x.ndim - 1], range(x.ndim - 1)
    incoming, inverse = widen(y_grad), with_axes(invvar, last)
    normalized = (widen(x) - with_axes(mean, last)) * inverse
    for_x = normalized_grad(normalized, incoming * widen(scale), last) * inverse
    return (
        narrow(for_x, x),
        narrow(sum_over(incoming * normalized, rows), scale),
        narrow(sum_over(incoming, rows), scale),
    )


@composite(fused=True, results="y invvar")
def fast_rms_norm(x: Float, scale: Float, *, epsilon: float = 1e-5) -> tuple[Tensor, Tensor]:
    return pd.rms_norm(x, scale, normalized_shape=scale.shape, epsilon=epsilon)


@fast_rms_norm.grad("x scale")
def _(x: Float, scale: Float, invvar: Float, y_grad: Float, *, epsilon: float = 1e-5) -> tuple[Tensor, Tensor]:
    return pd.rms_norm_grad(x, scale, invvar, y_grad, normalized_shape=scale.shape, epsilon=epsilon)
