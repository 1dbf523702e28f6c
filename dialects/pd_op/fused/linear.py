"""A linear layer as one op."""

from typing import Any

from ...define.definition import composite, pd
from ...define.kinds import Float, Own, Tensor
from ...define.targets import ALL_FLOATS, runs_on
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
    before = pd.matmul(x, y, transpose_x=trans_x, transpose_y=trans_y) + bias
    out = activate(before, activation, approximate)
    return out, {"none": None, "relu": out, "gelu": before}[activation]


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


_KERNEL = runs_on(fused_gemm_epilogue, gpu=ALL_FLOATS, optional="reserve_space")
_GRAD_KERNEL = _KERNEL.of_grad()
_GELU_WIDTH = 8
"""cuBLASLt saves gelu's operand only in rows of a multiple of this."""


@_KERNEL.condition
def _(y: Tensor, *, trans_y: bool, activation: str, read_results: Any) -> None:
    if "reserve_space" in read_results:
        require(activation != "relu", "for relu the kernel saves a mask of bits, not numbers")
        width = y.shape[0 if trans_y else 1]
        require(
            width % _GELU_WIDTH == 0, f"the kernel saves gelu's operand only for a width that {_GELU_WIDTH} divides"
        )


@_KERNEL.respell
def _(x: Tensor, y: Tensor, bias: Tensor, *, trans_x: bool, trans_y: bool, activation: str, approximate: bool) -> Any:
    options = {"trans_x": trans_x, "trans_y": trans_y}
    if activation == "gelu":
        before, _ = fused_gemm_epilogue(x, y, bias, **options)
        return pd.gelu(before, approximate=approximate), before
    out, _ = fused_gemm_epilogue(x, y, bias, **options, activation=activation)
    return out, out


@_GRAD_KERNEL.condition
def _(x: Tensor, *, activation_grad: str) -> None:
    require(activation_grad != "relu_grad", "for relu the kernel reads a mask of bits, not numbers")
    fits = activation_grad == "none" or x.shape[-1] % _GELU_WIDTH == 0
    require(fits, f"the kernel reads gelu's operand only for a width that {_GELU_WIDTH} divides")


@_GRAD_KERNEL.respell
def _(
    x: Tensor,
    y: Tensor,
    reserve_space: Tensor,
    out_grad: Tensor,
    *,
    trans_x: bool,
    trans_y: bool,
    activation_grad: str,
    approximate: bool,
) -> Any:
    x_grad, *rest = fused_gemm_epilogue_grad(x, y, None, out_grad, trans_x=trans_x, trans_y=trans_y)
    return activation_gradient(reserve_space, x_grad, activation_grad.removesuffix("_grad"), approximate), *rest


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
    """As one op where there is a bias."""
    if bias is None:
        return pd.matmul(x, weight, transpose_y=transposed)
    return fused_gemm_epilogue(x, weight, bias, trans_y=transposed)[0]
