"""Products, convolutions, normalisations and losses."""

import numpy as np
from support import floats

from samples import between, ints, sample

IMAGES, LOGITS, LABELS = floats(3, 4, 5, 6), floats(3, 2, 7), ints(3, 2, 1, below=7)
_CHANNELS = floats(4, seed=1), floats(4, seed=2)
_STATISTICS = floats(4), between(0.5, 2, 4)
BOXES = np.array([[0, 0, 5, 4], [1.2, 0.3, 3.7, 2.9], [-3, -1, 9, 8], [2, 2, 2.2, 2.1]], "float32")
_WEIGHT, _GRAD, _MOMENT, _RATE = floats(5, 3), floats(5, 3, seed=1), between(0.1, 1, 5, 3), between(0.1, 0.9, 1)

SAMPLES = {
    "sgd": [sample(_WEIGHT, _RATE, _GRAD)],
    "momentum": [sample(_WEIGHT, _GRAD, _MOMENT, _RATE, mu=0.9)],
    **dict.fromkeys(["adam", "adamw"], [sample(_WEIGHT, _GRAD, _RATE, -_GRAD, _MOMENT, None, _RATE, _RATE / 2)]),
    "matmul": [
        sample(floats(2, 1, 5, 3), floats(2, 4, 3, 7)),
        sample(floats(3, 5), floats(7, 3), transpose_x=True, transpose_y=True),
        sample(floats(2, 5, 3), floats(3)),
    ],
    "bmm": [sample(floats(2, 5, 3), floats(2, 3, 4))],
    "einsum": [
        sample([floats(2, 5, 3), floats(3, 4)], equation="bsd,dk->kb"),
        sample([floats(3, 3, 2)], equation="iij->j"),
    ],
    "linear_v2": [
        sample(floats(2, 5, 3), floats(3, 4), floats(4)),
        sample(floats(5, 3), floats(4, 3), floats(4), transpose_weight=True),
    ],
    "conv2d": [
        sample(IMAGES, floats(7, 4, 3, 2), strides=[2, 1], paddings=[1, 0]),
        sample(floats(3, 5, 7, 4), floats(6, 2, 2, 2), groups=2, data_format="NHWC"),
    ],
    "depthwise_conv2d": [sample(IMAGES, floats(8, 1, 3, 3), groups=4)],
    "conv3d": [sample(floats(3, 2, 4, 4, 4), floats(5, 2, 2, 2, 2))],
    "conv2d_transpose": [
        sample(IMAGES, floats(4, 7, 3, 2), strides=[2, 3], paddings=[1, 0], output_padding=[1, 2], dilations=[2, 1]),
        sample(floats(3, 5, 7, 4), floats(4, 3, 2, 2), groups=2, data_format="NHWC"),
        sample(IMAGES, floats(4, 2, 3, 3), strides=[2, 2], output_size=[12, 13]),
        sample(IMAGES, floats(4, 2, 3, 3), strides=[2, 2], padding_algorithm="SAME"),
    ],
    "pool2d": [
        sample(IMAGES, kernel_size=[2, 3], strides=[2, 1], paddings=[0, 1], pooling_type=kind)
        for kind in ("max", "avg")
    ],
    "roi_align": [
        sample(IMAGES, BOXES, np.array([1, 0, 3], "int32"), pooled_height=2, pooled_width=3, aligned=True),
        sample(IMAGES[:1], BOXES, pooled_height=2, pooled_width=2, spatial_scale=0.5, sampling_ratio=2),
    ],
    "layer_norm": [
        sample(floats(5, 4, 3), floats(12), floats(12, seed=1)),
        sample(floats(2, 3, 5), floats(5), floats(5, seed=1), begin_norm_axis=2),
    ],
    "batch_norm": [
        sample(IMAGES, *_STATISTICS, *_CHANNELS),
        sample(IMAGES, *_STATISTICS, *_CHANNELS, use_global_stats=True),
    ],
    "group_norm": [
        sample(IMAGES, *_CHANNELS, groups=2),
        sample(floats(3, 5, 2, 4), *_CHANNELS, groups=4, data_format="NHWC"),
        sample(floats(2, 3, 5), groups=1),
    ],
    "instance_norm": [sample(IMAGES, *_CHANNELS), sample(floats(4, 3, 5)), sample(IMAGES[:1], *_CHANNELS)],
    "cross_entropy_with_softmax": [
        sample(LOGITS, LABELS, ignore_index=int(LABELS[0, 0, 0])),
        sample(LOGITS, np.full((3, 2, 7), 1 / 3, "float32"), soft_label=True, axis=0),
    ],
    "bce_loss": [sample(between(0.1, 0.9, 5, 3), between(0, 1, 5, 3, seed=1))],
}
