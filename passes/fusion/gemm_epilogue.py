"""A linear layer, with its activation, becomes one op forward and one op backward."""

from dataclasses import dataclass
from typing import Any

from ...drr import Destination, Source, Value, attribute, pattern, tensor
from .base import GraphFusion


@pattern
def linear(
    src: Source,
    dst: Destination,
    x: Value = tensor("... _ _"),
    w: Value = tensor("_ _"),
    b: Value = tensor("n"),
    trans_x: bool = attribute(False, True),
    trans_y: bool = attribute(False, True),
    approximate: bool = attribute(True, False),
) -> dict[Value, Any]:
    x, w = x.like("... m k", "m k", "k m"), w.like("k n", "n k")
    before = src.matmul(x, w, transpose_x=trans_x, transpose_y=trans_y).shaped("... _ n") + b
    out = src.either(relu=src.relu(before), gelu=src.gelu(before, approximate=approximate), none=before)
    src.require("one dtype", lambda x, b: x.dtype == b.dtype, x, b)
    src.require("a matrix if x is transposed", lambda x, flipped: x.ndim == 2 or not flipped, x, trans_x)

    fused, _ = dst.fused_gemm_epilogue(
        x, w, b, trans_x=trans_x, trans_y=trans_y, activation=out.which, approximate=approximate
    )
    return {out: fused}


@pattern
def linear_after_activation_grad(
    src: Source,
    dst: Destination,
    x: Value = tensor("... k"),
    w: Value = tensor("k n"),
    saved: Value = tensor("... k"),
    out_grad: Value = tensor("... n"),
    approximate: bool = attribute(True, False),
) -> dict[Value, Any]:
    """The gradient of the activation before a layer joins that layer's."""
    x_grad, w_grad, b_grad = src.fused_gemm_epilogue_grad(x, w, None, out_grad)
    before = src.either(
        relu_grad=src.relu_grad(saved, x_grad), gelu_grad=src.gelu_grad(saved, x_grad, approximate=approximate)
    )

    fused = dst.fused_gemm_epilogue_grad(x, w, saved, out_grad, activation_grad=before.which, approximate=approximate)
    return dict(zip((before, w_grad, b_grad), fused))


@dataclass(frozen=True)
class FuseGemmEpiloguePass(GraphFusion):
    """Fuse a matrix product, its bias and a relu or gelu."""

    name = "fuse-gemm-epilogue"
    priority = 70
    patterns = (linear, linear_after_activation_grad)
