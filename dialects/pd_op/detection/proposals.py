"""The first stage of a two-stage detector: regions of interest, and the level of the pyramid that each is read from."""

import math

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped, shaped
from ...define.kinds import Float, Index, Tensor
from ...errors import require
from ...types import DYNAMIC
from .geometry import areas, best_first, expect_boxes, images_of, moved, sizes_of, unsuppressed

_LARGEST_DELTAS = (math.inf, math.inf, math.log(1000 / 16), math.log(1000 / 16))
_MAX_LEVELS = 64


@op(results="rpn_rois rpn_roi_probs rpn_rois_num")
def generate_proposals(
    scores: Float,
    bbox_deltas: Float,
    im_shape: Float,
    anchors: Float,
    variances: Float,
    *,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_thresh: float,
    min_size: float,
    eta: float,
    pixel_offset: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """As in Paddle, an image in which nothing is found has one box, of zeros."""
    anchors, variances = anchors.reshape(-1, 4), variances.reshape(-1, 4)

    def propose(scores: np.ndarray, deltas: np.ndarray, extent: np.ndarray) -> np.ndarray:
        """Rows of a box and its score."""
        best = best_first(scores, pre_nms_top_n or -1)
        deltas = np.minimum(variances[best] * deltas[best], _LARGEST_DELTAS).astype(scores.dtype)
        boxes = np.maximum(np.minimum(moved(anchors[best], deltas, pixel_offset), np.tile(extent, 2) - pixel_offset), 0)
        is_large = (sizes_of(boxes, pixel_offset) >= max(min_size, 1)).all(1)
        rows = np.column_stack([boxes, scores[best]])[is_large]
        if not len(rows):
            return np.zeros((1, 5), scores.dtype)
        if nms_thresh <= 0:
            return rows
        kept = unsuppressed(rows[:, :4], nms_thresh, eta, pixel_offset)
        return rows[kept[:post_nms_top_n] if post_nms_top_n > 0 else kept]

    images = [
        propose(np.moveaxis(own, 0, -1).ravel(), np.moveaxis(deltas, 0, -1).reshape(-1, 4), shape[1::-1])
        for own, deltas, shape in zip(scores, bbox_deltas, im_shape, strict=True)
    ]
    rows = np.concatenate([np.zeros((0, 5), scores.dtype), *images])
    return rows[:, :4], rows[:, 4:], np.array(list(map(len, images)), np.int32)


@generate_proposals.dims
def _(scores: Shaped, bbox_deltas: Shaped, im_shape: Shaped) -> Dims:
    fits = scores.ndim == bbox_deltas.ndim == 4 and im_shape.ndim == 2
    require(fits, "scores and bbox_deltas need four dimensions, and im_shape two")
    return Dims(scores.like([DYNAMIC, 4]), scores.like([DYNAMIC, 1]), shaped(scores.shape[:1], "int32"))


@op(results="multi_fpn_rois[] multi_level_rois_num[] restore_index")
def distribute_fpn_proposals(
    fpn_rois: Float,
    rois_num: Index | None = None,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool,
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """`restore_index` is where each box is once the levels are joined."""
    scales = np.sqrt(areas(fpn_rois, pixel_offset))
    levels = np.fmin(np.fmax(np.floor(np.log2(scales / refer_scale + 1e-6) + refer_level), min_level), max_level)
    members = [levels == level for level in range(min_level, max_level + 1)]
    owners, images = images_of(fpn_rois, rois_num), 1 if rois_num is None else len(rois_num)
    counts = [np.bincount(owners[own], minlength=images).astype(np.int32) for own in members]
    places = np.argsort(np.argsort(levels, kind="stable"))
    return [fpn_rois[own] for own in members], counts, places.astype(np.int32)[:, None]


@distribute_fpn_proposals.dims
def _(fpn_rois: Shaped, rois_num: Shaped | None, *, min_level: int, max_level: int) -> Dims:
    expect_boxes(fpn_rois, 2)
    levels = range(min_level, max_level + 1)
    require(0 < len(levels) <= _MAX_LEVELS, f"there must be from 1 to {_MAX_LEVELS} levels")
    boxes = [fpn_rois.like([DYNAMIC, 4]) for _ in levels]
    counts = [shaped(rois_num.shape if rois_num else [1], "int32") for _ in levels]
    return Dims(boxes, counts, shaped([fpn_rois.shape[0], 1], "int32"))
