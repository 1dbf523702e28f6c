"""Ops that Paddle's CPU build cannot run."""

import numpy as np
from support import floats

from samples import between, bools, ints, sample

Q, K, V = floats(3, 5, 4, 6), floats(3, 7, 4, 6, seed=1), floats(3, 7, 4, 6, seed=2)
LOGITS, LABELS = floats(3, 2, 7), ints(3, 2, 5, below=7)
SIN, COS = floats(5, 6), floats(5, 6, seed=1)
TOKENS, GATES = floats(7, 5), between(0.1, 1, 7, 3)

SAMPLES = {
    "rms_norm": [sample(floats(2, 3, 5), floats(5)), sample(floats(2, 3, 5), normalized_shape=[3, 5])],
    "fused_rms_norm_ext": [sample(floats(2, 3, 5), floats(5))],
    "flash_attn": [
        sample(Q, K, V, None, floats(3, 1, 5, 7), return_softmax=True),
        sample(Q, K[:, :, :2], V[:, :, :2], causal=True),
        sample(Q, K[:, :, :1], V[:, :, :1], None, bools(5, 7) | np.eye(5, 7, dtype=bool)),
    ],
    "fused_rotary_position_embedding": [
        sample(Q, Q[:, :, :2], -Q),
        sample(Q, None, None, SIN, COS, use_neox_rotary_style=False),
        sample(Q, -Q, None, SIN[None, :, None], COS[None, :, None], ints(5, 3, below=5), time_major=True),
        sample(Q.swapaxes(0, 1), None, None, SIN[None, :, None], COS[None, :, None], time_major=True),
    ],
    "fused_linear_param_grad_add": [
        sample(floats(2, 5, 3), floats(2, 5, 4)),
        sample(floats(5, 3), floats(5, 4), floats(3, 4), floats(4)),
        sample(floats(2, 5, 3), floats(2, 5, 4), floats(3, 4), has_bias=False),
    ],
    "fused_gemm_epilogue": [
        sample(floats(2, 5, 3), floats(3, 4), floats(4), activation="gelu"),
        sample(floats(3, 5), floats(4, 3), floats(4), trans_x=True, trans_y=True),
    ],
    "c_softmax_with_cross_entropy": [sample(LOGITS, LABELS[..., :1], ignore_index=int(LABELS[0, 0, 0]))],
    "c_softmax_with_multi_label_cross_entropy": [
        sample(LOGITS, LABELS, between(0, 1, 3, 2, 5), ignore_index=2, sum_multi_label_loss=is_summed)
        for is_summed in (True, False)
    ],
    "moe_gate_dispatch": [
        sample(TOKENS, GATES, floats(3) / 4, k=2, capacity=4),
        sample(TOKENS, GATES, k=2, capacity=4, use_pad=False).forward_only(),
    ],
    "moe_combine": [sample(floats(6, 5), floats(7, 2), ints(7, 2, below=6, dtype="int32"))],
}
