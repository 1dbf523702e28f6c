"""The ops of object detectors."""

import numpy as np
from support import floats

from samples import between, ints, sample


def boxes(*shape, seed=0):
    low = between(0, 3, *shape, 2, seed=seed)
    return np.concatenate([low, low + between(1, 4, *shape, 2, seed=seed + 1)], -1)


IMAGES, HEAD, COUNTS = floats(3, 4, 6, 7), floats(3, 14, 2, 2), np.array([2, 0, 3], "int32")
LIMITS = {"score_threshold": 0.2, "nms_top_k": 4, "keep_top_k": 6}
RPN = {"pre_nms_top_n": 9, "post_nms_top_n": 4, "nms_thresh": 0.5, "min_size": 1, "eta": 1}
LEVELS = {"min_level": 1, "max_level": 3, "refer_level": 2, "refer_scale": 2, "pixel_offset": False}
YOLO = {"anchors": [4, 6, 9, 5], "class_num": 2, "downsample_ratio": 4}

SAMPLES = {
    "yolo_box": [sample(HEAD, ints(3, 2, below=9, dtype="int32") + 20, **YOLO)],
    "yolo_loss": [
        sample(HEAD, between(0.1, 0.9, 3, 5, 4), ints(3, 5, below=2, dtype="int32"), anchor_mask=[1, 0], **YOLO)
    ],
    "nms": [sample(boxes(7), threshold=0.3)],
    "multiclass_nms3": [sample(boxes(3, 5), between(0, 1, 3, 4, 5), **LIMITS)],
    "matrix_nms": [sample(boxes(3, 5), between(0, 1, 3, 4, 5), **LIMITS)],
    "prior_box": [sample(HEAD, IMAGES, min_sizes=[2], aspect_ratios=[2])],
    "box_coder": [
        sample(boxes(5), between(1, 2, 5, 4), boxes(3)),
        *(
            sample(boxes(n), None, floats(3, 5, 4), code_type="decode_center_size", axis=axis)
            for axis, n in enumerate((5, 3))
        ),
    ],
    "generate_proposals": [
        sample(floats(3, 1, 6, 7), IMAGES, between(5, 7, 3, 2), boxes(6, 7, 1), between(0, 1, 6, 7, 1, 4), **RPN)
    ],
    "distribute_fpn_proposals": [sample(boxes(5), COUNTS, **LEVELS)],
    "roi_pool": [sample(IMAGES, boxes(5), COUNTS, pooled_height=2, pooled_width=3)],
    "psroi_pool": [sample(IMAGES, boxes(5), COUNTS, pooled_height=2, output_channels=2)],
    "deformable_conv": [
        sample(IMAGES, floats(3, 8, 5, 6), floats(5, 4, 2, 2), floats(3, 4, 5, 6)),
        sample(IMAGES, floats(3, 8, 3, 7), floats(6, 2, 2, 1), strides=[2, 1], groups=2, deformable_groups=2),
    ],
}
