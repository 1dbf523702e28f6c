"""Fused ops, in each form that takes another way through the op's body."""

import numpy as np
from support import floats

from samples import between, sample

_ADD = "elementwise_add"


def _each(make, seed=0):
    """One tensor for each of three parameters."""
    return [make(*shape, seed=seed) for shape in ((5, 4), (7,), (3, 6))]


def _positive(*shape, seed=0):
    return between(0.2, 0.9, *shape, seed=seed)


_PARAMS, _GRADS, _MOMENTS, _SQUARES = _each(floats), _each(floats, 1), _each(floats, 2), _each(_positive)
_RATES = [_positive(seed=seed) for seed in range(3)]
_POWERS = [[_positive(1, seed=seed + i) for i in range(3)] for seed in (0, 3)]
_HALVES = [[x.astype("float16") for x in tensors] for tensors in (_PARAMS, _GRADS)]

_OPTIMIZERS = {
    "fused_adam": [
        sample(_PARAMS, _GRADS, _RATES[0], _MOMENTS, _SQUARES, None, *_POWERS, use_adamw=True, weight_decay=0.1),
        sample(
            *(*_HALVES, _RATES[0], _MOMENTS, _SQUARES, _each(_positive, 1), *_POWERS, _PARAMS, np.array([False])),
            multi_precision=True,
            amsgrad=True,
        ),
    ],
    "merged_adam": [
        sample(_PARAMS, _GRADS, rates, _MOMENTS, _SQUARES, None, *_POWERS) for rates in (_RATES, _RATES[:1])
    ],
    "merged_momentum": [
        sample(_PARAMS, _GRADS, _MOMENTS, _RATES[:1], mu=0.9, use_nesterov=True),
        sample(
            *(_PARAMS, _GRADS, _MOMENTS, _RATES),
            mu=0.5,
            regularization_method=["l2_decay", "", "l2_decay"],
            regularization_coeff=[0.1, 0.0, 0.3],
        ),
    ],
    "coalesce_tensor": [sample(_PARAMS, dtype="float32", copy_data=True, use_align=False)],
}


def _vectors(size, count, seed=0):
    return [_positive(size, seed=seed + i) for i in range(count)]


_X, _OUT = floats(3, 5, 6), [floats(8, 6) / 3, floats(6)]
_UP, _DOWN = [floats(6, 7) / 3, floats(7)], [floats(7, 6) / 3, floats(6)]

_TRANSFORMERS = {
    "fused_dot_product_attention": [
        sample(floats(3, 5, 4, 2), floats(3, 7, 4, 2), floats(3, 7, 4, 6), scaling_factor=0.5),
        sample(
            *(floats(3, 5, 4, 6), floats(3, 7, 2, 6), floats(3, 7, 2, 6, seed=1), floats(3, 1, 5, 7)),
            scaling_factor=0.3,
            bias_type_str="post_scale_bias",
            dropout_probability=0.3,
            is_training=True,
        ),
    ],
    "fused_attention": [
        sample(
            *(_X, *_vectors(6, 2), floats(3, 4, 2, 6) / 3, floats(3, 4, 2), None, floats(3, 1, 5, 5), *_OUT),
            pre_layer_norm=True,
            attn_dropout_rate=0.3,
            dropout_rate=0.2,
            key=1,
        ),
        sample(
            *(_X, None, None, floats(6, 24) / 3, floats(24), None, None, *_OUT, *_vectors(6, 2)),
            num_heads=4,
            transpose_qkv_wb=True,
        ),
    ],
    "fused_feedforward": [
        sample(
            *(_X, None, None, *_UP, *_DOWN, *_vectors(6, 2)),
            pre_layer_norm=True,
            dropout1_prob=0.3,
            dropout2_prob=0.2,
            key=1,
        ),
        sample(_X, None, None, *_UP, *_DOWN, None, None, *_vectors(6, 2), act_method="relu"),
        sample(_X, None, None, _UP[0], None, _DOWN[0], pre_layer_norm=True, add_residual=False),
    ],
    "fused_elemwise_add_activation": [
        sample(floats(5, 3, 4), floats(3, 4), functor_list=["relu", _ADD]),
        sample(floats(5, 4), floats(5, 4, seed=1), functor_list=[_ADD, "scale"], scale=0.3),
        sample(floats(5, 3, 4), floats(3, 4), functor_list=[_ADD, "relu"]),
        sample(floats(5, 1), floats(1, 4), functor_list=[_ADD, "tanh"], general=True),
    ],
}


def _image(layout, channels=4, seed=0):
    return floats(*((3, 5, 6, channels) if layout == "NHWC" else (3, channels, 5, 6)), seed=seed)


def _convolutions(layout):
    x, z, dy, w = _image(layout), _image(layout, seed=1), _image(layout, 7), floats(7, 4, 3, 3) / 6
    form, affine = {"data_format": layout}, [floats(4), floats(4, seed=1)]
    window = {"paddings": [1, 1], **form}
    first, second, active = [*_vectors(4, 4), x], [*_vectors(4, 4, seed=4), z], np.maximum(x + z, 0)
    return {
        "fused_batch_norm_act": [sample(x, *_vectors(4, 4), **form)],
        "fused_bn_add_activation": [sample(x, z, *_vectors(4, 4), **form)],
        "fused_scale_bias_add_relu": [
            sample(x, *affine, z, **form),
            sample(x, *affine, z, *_vectors(4, 2), fuse_dual=True, **form),
        ],
        "fused_scale_bias_relu_conv_bn": [
            sample(x, w, None, None, *_vectors(7, 4), **window),
            sample(x, w, *affine, *_vectors(7, 4), fuse_prologue=True, **window),
        ],
        "fused_dconv_drelu_dbn": [
            sample(dy, w, None, None, *affine, None, *first, **window),
            sample(dy, w, -z, z, None, None, active, *first, fuse_shortcut=True, fuse_add=True, **window),
            sample(dy, w, None, None, None, None, active, *first, *second, fuse_dual=True, **window),
        ],
    }


_LAST, _FIRST = _convolutions("NHWC"), _convolutions("NCHW")
SAMPLES = _OPTIMIZERS | _TRANSFORMERS | {name: _LAST[name] + _FIRST[name][-1:] for name in _LAST}

EXEMPT = dict.fromkeys(
    ["all_gather", "all_reduce", "all_to_all", "broadcast", "recv_v2", "reduce_scatter", "send_v2"],
    "Paddle's collective, which stands only in one rank's program, so never split again",
)
