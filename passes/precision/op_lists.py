"""Which ops run in 16 bits."""

from collections.abc import Iterable

from ...dialects.errors import PirkitError
from ..training.segments import op_name


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


WHITE = _names("""
    addmm baddbmm bmm conv2d conv2d_transpose conv3d conv3d_transpose depthwise_conv2d einsum flash_attn
    fused_attention fused_dot_product_attention fused_feedforward fused_gemm_epilogue fused_rotary_position_embedding
    linear_v2 matmul max_pool2d_with_index mv
""")
"""Always in 16 bits."""

BLACK = _names("""
    acos asin atanh bce_loss bicubic_interp bilinear_interp c_softmax_with_cross_entropy
    c_softmax_with_multi_label_cross_entropy cosh cross_entropy_with_softmax cumprod cumsum dequantize_linear dist
    elementwise_pow erfinv exp expm1 frobenius_norm fused_rms_norm_ext group_norm hsigmoid_loss huber_loss
    instance_norm kldiv_loss layer_norm linear_interp log log10 log1p log2 log_loss log_softmax logcumsumexp logsumexp
    mean mean_all nearest_interp nll_loss p_norm pow prod quantize_linear reciprocal renorm rms_norm rsqrt scatter
    sigmoid_cross_entropy_with_logits sinh softmax softplus square squared_l2_norm sum tan tanh_shrink
    trilinear_interp warpctc warprnnt
""")
"""Always in float32."""

GRAY = _names("""
    add add_n assign batch_norm concat divide dropout expand flatten fused_batch_norm_act fused_bn_add_activation
    fused_dropout_add fused_elemwise_add_activation gather gelu leaky_relu maximum minimum multiply pool2d pool3d relu
    relu6 reshape scale sigmoid sign silu slice split split_with_num squeeze stack subtract swiglu tanh tile transpose
    unsqueeze unstack
""")
"""In the precision of their operands."""

ATTENTION = _names("flash_attn fused_attention fused_dot_product_attention")

NORMALIZATIONS = _names("""
    batch_norm fused_batch_norm_act fused_bn_add_activation group_norm instance_norm layer_norm
""")
STATISTICS = frozenset({"mean", "variance", "scale", "bias"})
"""The operands that a normalization takes in float32, whatever its own precision."""


class AMPLists:
    """The ops that run in 16 bits (white), in float32 (black) or as their operands do (gray), after a user's changes.

    The arguments are the options `custom_white_list` and so on of `AMPPass`.
    """

    def __init__(
        self,
        white_list: Iterable[str] | None = None,
        black_list: Iterable[str] | None = None,
        black_varnames: Iterable[str] | None = None,
        dtype: str = "float16",
        *,
        name: str = "AMPLists",
    ) -> None:
        white, black = (
            {op_name(op, f"{name}: {option}").partition(".")[2] for op in given or ()}
            for option, given in (("custom_white_list", white_list), ("custom_black_list", black_list))
        )
        if both := white & black:
            raise PirkitError(f"{name}: {min(both)} is in both custom_white_list and custom_black_list")
        self.white_list, self.black_list, self.gray_list = (
            WHITE - black | white,
            BLACK - white | black,
            GRAY - white - black,
        )
        self.black_varnames, self.dtype = frozenset(black_varnames or ()), dtype
