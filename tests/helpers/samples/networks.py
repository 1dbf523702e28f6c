"""Layers for images and sequences, their losses, and the adaptive optimizers."""

import numpy as np
from support import floats

from samples import between, ints, sample

IMAGE, VOLUME, M = floats(3, 4, 6, 4), floats(3, 2, 4, 3, 5), floats(5, 3)
PATCHES = {"kernel_sizes": [2, 2], "strides": [2, 1], "paddings": [0, 0, 0, 0], "dilations": [1, 1]}
POOL = {"ksize": [2, 2], "strides": [2, 2]}
RATE, POWER, SQUARES = np.array([0.1], "float32"), np.array([0.5], "float32"), between(2, 3, 5, 3)
GRAD, MOMENT = floats(5, 3, seed=1), floats(5, 3, seed=2) / 4
LENGTHS = np.array([4, 2, 3, 4, 3])


def recurrent(mode, gates, lengths=None, **attributes):
    matrices = [floats(2 * gates, size, seed=seed) for seed, size in enumerate([3, 2, 3, 2, 4, 2, 4, 2])]
    weights = matrices + [floats(2 * gates, seed=seed) for seed in range(8)]
    states = [floats(4, 5, 2, seed=seed) for seed in range(1 + (mode == "LSTM"))]
    sizes = {"is_bidirec": True, "input_size": 3, "hidden_size": 2, "num_layers": 2}
    return sample(floats(6, 5, 3), states, weights, lengths, np.zeros(0, "uint8"), mode=mode, **sizes, **attributes)


def places(*shape):
    """Distinct flat positions in each image."""
    return np.argsort(floats(*shape[:2], np.prod(shape[2:]))).reshape(shape).astype("int32") * 2


SAMPLES = {
    "pixel_shuffle": [sample(floats(3, 8, 2, 5), upscale_factor=2)],
    "pixel_unshuffle": [sample(floats(3, 4, 6, 2), downscale_factor=2, data_format="NHWC")],
    "channel_shuffle": [sample(IMAGE, groups=2)],
    "temporal_shift": [sample(floats(6, 4, 3, 2), seg_num=3)],
    "unfold": [sample(IMAGE, **PATCHES)],
    "fold": [sample(floats(3, 8, 9), output_sizes=[6, 4], **PATCHES)],
    "maxout": [sample(IMAGE, groups=2), sample(IMAGE, groups=2, axis=-1)],
    "pad3d": [sample(VOLUME, paddings=[1, 2, 0, 0, 2, 0], mode=mode, pad_value=2) for mode in ("constant", "reflect")],
    "nearest_interp": [sample(IMAGE, out_h=4, out_w=7), sample(IMAGE, np.array([3, 5], "int32"))],
    "linear_interp": [sample(floats(3, 5, 4), out_w=7, data_format="NWC")],
    "bilinear_interp": [sample(IMAGE, scale=[1.5, 2], align_corners=False)],
    "bicubic_interp": [sample(IMAGE, None, None, np.array([1.5], "float32"))],
    "trilinear_interp": [sample(VOLUME, out_d=2, out_h=5, out_w=3, data_format="NCDHW")],
    "interp_antialias": [sample(IMAGE, out_h=3, out_w=2, align_corners=False)],
    "affine_grid": [sample(floats(5, 2, 3), output_shape=[5, 1, 4, 6])],
    "grid_sample": [sample(IMAGE, floats(3, 5, 7, 2))],
    "pool3d": [sample(VOLUME, kernel_size=[2, 2, 3], pooling_type=kind) for kind in ("max", "avg")],
    "lp_pool2d": [sample(IMAGE, kernel_size=[2, 3])],
    "max_pool2d_with_index": [sample(IMAGE, kernel_size=[2, 3])],
    "max_pool3d_with_index": [sample(VOLUME, kernel_size=[2, 2, 3], adaptive=True)],
    "fractional_max_pool2d": [sample(IMAGE, output_size=[4, 3])],
    "fractional_max_pool3d": [sample(VOLUME, output_size=[3, 2, 3], random_u=0.3)],
    "unpool": [sample(IMAGE, places(*IMAGE.shape), padding=[0, 0], output_size=[12, 8], **POOL)],
    "unpool3d": [sample(VOLUME, places(*VOLUME.shape), ksize=[2, 2, 2], output_size=[8, 6, 10])],
    "conv3d_transpose": [sample(VOLUME, floats(2, 3, 2, 2, 2), strides=[1, 2, 1])],
    "depthwise_conv2d_transpose": [sample(IMAGE, floats(4, 1, 2, 3), groups=4)],
    "prelu": [
        sample(IMAGE, floats(1)),
        sample(IMAGE, floats(4), mode="channel", data_format="NHWC"),
        sample(IMAGE, floats(1, 4, 6, 4), mode="element"),
    ],
    "rrelu": [sample(M), sample(M, is_test=True)],
    "rnn": [recurrent("LSTM", 4, LENGTHS), recurrent("GRU", 3, dropout_prob=0.3), recurrent("RNN_TANH", 1)],
    "nll_loss": [
        sample(floats(5, 3, 4), ints(5, 4, below=3), between(1, 2, 3), ignore_index=1, reduction=reduction)
        for reduction in ("mean", "sum", "none")
    ],
    "kldiv_loss": [sample(M, between(0, 1, 5, 3), reduction=reduction) for reduction in ("mean", "batchmean", "none")],
    "sigmoid_cross_entropy_with_logits": [sample(M, np.round(GRAD), SQUARES, normalize=True, ignore_index=1)],
    "huber_loss": [sample(M, GRAD, delta=0.7)],
    "log_loss": [sample(between(0.1, 0.9, 5, 1), between(0, 1, 5, 1))],
    "identity_loss": [sample(M, reduction=reduction) for reduction in range(3)],
    "hsigmoid_loss": [sample(M, ints(5, 1, below=7), floats(6, 3), floats(6, 1), num_classes=7)],
    "warpctc": [sample(floats(4, 5, 3), ints(5, 2, below=2) + 1, LENGTHS, LENGTHS // 2, norm_by_times=True)],
    "warprnnt": [sample(floats(5, 4, 3, 6), ints(5, 2, below=5) + 1, LENGTHS, LENGTHS // 2)],
    "adagrad": [sample(M, GRAD, SQUARES, RATE)],
    "adadelta": [sample(M, GRAD, SQUARES, SQUARES / 2, RATE)],
    "adamax": [sample(M, GRAD, RATE, MOMENT, SQUARES, POWER)],
    "rmsprop": [sample(M, SQUARES, GRAD, MOMENT, RATE, MOMENT / 2, centered=True, momentum=0.5)],
    "nadam": [sample(M, GRAD, RATE, *[SQUARES / 4] * 3, MOMENT, SQUARES)],
    "radam": [sample(M, GRAD, RATE, POWER, POWER, POWER, MOMENT, SQUARES)],
    "asgd": [sample(M, GRAD, RATE, MOMENT, SQUARES, POWER)],
    "rprop": [sample(M, GRAD, MOMENT, SQUARES, None, np.array([1, 3], "float32"), np.array([0.5, 1.2], "float32"))],
    "lamb": [sample(M, GRAD, RATE, MOMENT, SQUARES, POWER, POWER, None, np.array([False]), weight_decay=0.1)],
}
