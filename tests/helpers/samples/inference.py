"""The ops of Paddle's inference passes, which have no gradient."""

from support import floats

from samples import ints, sample

TOKENS, OTHERS, SCALE, BIAS = floats(3, 5, 4), floats(3, 5, 4, seed=1), floats(4), floats(4, seed=1)
IMAGE, FILTER = floats(3, 2, 5, 6), floats(4, 2, 3, 3)

_SAMPLES = {
    "fc": [
        sample(TOKENS, floats(4, 6), floats(6), in_num_col_dims=2, activation_type="relu"),
        sample(TOKENS, floats(20, 6)),
    ],
    "gemm_epilogue": [sample(floats(5, 4), floats(4, 6), floats(6), activation_type="gelu")],
    "fused_conv2d_add_act": [
        sample(IMAGE, FILTER, floats(1, 4, 1, 1), floats(3, 4, 3, 4)),
        sample(IMAGE, FILTER, BIAS, activation="identity", split_channels=[1, 3]),
    ],
    "fusion_transpose_flatten_concat": [
        sample([IMAGE, floats(3, 2, 2, 4)], trans_axis=[0, 2, 3, 1], flatten_axis=1, concat_axis=1)
    ],
    "skip_layernorm": [sample(TOKENS, OTHERS, SCALE, BIAS)],
    "fused_fc_elementwise_layernorm": [
        sample(floats(3, 5, 6), floats(6, 4), TOKENS, BIAS, SCALE, BIAS, x_num_col_dims=2, begin_norm_axis=2)
    ],
    "fused_embedding_eltwise_layernorm": [
        sample([ints(3, 5, below=7), ints(3, 5, below=2)], [floats(7, 4), floats(2, 4)], BIAS, SCALE)
    ],
    "fused_bias_residual_layernorm": [sample(TOKENS, BIAS, OTHERS, SCALE, BIAS, begin_norm_axis=2, residual_alpha=0.5)],
    "fused_rms_norm_quant": [sample(TOKENS, None, OTHERS, SCALE, begin_norm_axis=2)],
    "add_group_norm_silu": [sample(floats(3, 4, 5, 2), floats(3, 4, 5, 2, seed=1), SCALE, BIAS, groups=2)],
    "multihead_matmul": [sample(TOKENS, floats(4, 3, 6), floats(3, 6), floats(3, 1, 1, 5), alpha=0.5, head_number=2)],
}
SAMPLES = {name: [call.forward_only() for call in calls] for name, calls in _SAMPLES.items()}
