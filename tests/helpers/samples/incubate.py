"""The fused ops of `paddle.incubate`."""

from support import floats

from samples import sample

X, Y = floats(3, 5, 4), floats(3, 5, 4, seed=1)
SCALE, BIAS, SHIFT = (floats(4, seed=seed) for seed in range(3))
SCORES = floats(2, 3, 5, 5)

SAMPLES = {
    "fused_bias_dropout_residual_layer_norm": [
        sample(X, Y, BIAS, SCALE, SHIFT, dropout_rate=0),
        sample(X, Y, is_test=True, dropout_implementation="upscale_in_train").forward_only(),
    ],
    "fused_bias_residual_layernorm": [sample(X, BIAS, Y, SCALE, SHIFT, residual_alpha=0.5, begin_norm_axis=2)],
    "fused_rms_norm_quant": [
        sample(X, None, None, SCALE, SHIFT, begin_norm_axis=2),
        sample(X, BIAS, Y, SCALE, begin_norm_axis=2).forward_only(),
    ],
    "fast_ln": [sample(X, SCALE, SHIFT)],
    "fast_rms_norm": [sample(X, SCALE)],
    "fused_bias_act": [sample(X, BIAS, act_method=name) for name in ("gelu", "swiglu")],
    "fused_softmax_mask": [sample(SCORES, floats(2, 1, 5, 5))],
    "fused_softmax_mask_upper_triangle": [sample(SCORES)],
}
