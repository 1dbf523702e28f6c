"""A linear layer as one op."""

from ...define.definition import composite, pd
from ...define.kinds import Float, Own, Tensor
from ...errors import require
from ...ir.builder import Symbol
from ..common.bodies import sum_over


def activate(x: Tensor, activation: str, approximate: bool) -> Tensor:
    require(activation in ("none", "relu", "gelu"), f"there is no activation {activation!r}")
    return pd.relu(x) if activation == "relu" else pd.gelu(x, approximate=approximate) if activation == "gelu" else x


def activation_gradient(before: Tensor, out_grad: Tensor, activation: str, approximate: bool) -> Tensor:
    """`before` is the activation's operand; for relu, its result serves as well."""
    require(activation in ("none", "relu", "gelu"), f"there is no activation {activation!r}")
    if activation == "gelu":
        return pd.gelu_grad(before, out_grad, approximate=approximate)
    return pd.relu_grad(before, out_grad) if activation == "relu" else out_grad


@composite(fused=True, results="out reserve_space")
def fused_gemm_epilogue(
    x: Float,
    y: Float,
    bias: Float,
    *,
    trans_x: bool = False,
    trans_y: bool = False,
    activation: str = "none",
    approximate: Own[bool] = True,
) -> tuple[Tensor, Tensor | None]:
    """`reserve_space` is what the activation's gradient needs. Paddle's gelu here is the approximate one."""
    require(x.ndim >= 2 and y.ndim == 2 and bias.ndim == 1, "x needs two or more dimensions, y two and bias one")
    linear = pd.matmul(x, y, transpose_x=trans_x, transpose_y=trans_y) + bias
    out = activate(linear, activation, approximate)
    return out, {"none": None, "relu": out, "gelu": linear}[activation]


@fused_gemm_epilogue.grad("x y bias")
def fused_gemm_epilogue_grad(
    x: Float,
    y: Float,
    reserve_space: Float | None,
    out_grad: Float,
    *,
    trans_x: bool = False,
    trans_y: bool = False,
    activation_grad: str = "none",
    approximate: Own[bool] = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """As in Paddle, the activation is the one that made x, and `reserve_space` is that layer's."""
    require(activation_grad == "none" or reserve_space is not None, f"{activation_grad} needs reserve_space")
    x_grad, y_grad = pd.matmul_grad(x, y, out_grad, transpose_x=trans_x, transpose_y=trans_y)
    x_grad = activation_gradient(reserve_space, x_grad, activation_grad.removesuffix("_grad"), approximate)
    return x_grad, y_grad, sum_over(out_grad, range(out_grad.ndim - 1))


@fused_gemm_epilogue.vjp
def _(
    x: Symbol,
    y: Symbol,
    reserve_space: Symbol | None,
    out_grad: Symbol,
    *,
    trans_x: bool,
    trans_y: bool,
    activation: str,
    approximate: bool,
) -> tuple[Symbol, ...]:
    incoming = activation_gradient(reserve_space, out_grad, activation, approximate)
    return fused_gemm_epilogue_grad(x, y, None, incoming, trans_x=trans_x, trans_y=trans_y)
