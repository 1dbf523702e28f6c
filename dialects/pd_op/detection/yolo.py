"""YOLOv3's head. For each anchor and cell it predicts a centre, a size, an objectness and the classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped, same, same_dims, shaped
from ...define.kinds import Float, Index, Ints, Tensor
from ...errors import require
from ...types import DYNAMIC, product
from ..common.gradients import gradient
from ..math.special import sigmoid
from .geometry import corners, expect_boxes, overlaps


def _by_cell(x: np.ndarray, anchors: int) -> np.ndarray:
    """[image, anchor, row, column, prediction]"""
    return np.moveaxis(x.reshape(len(x), anchors, x.shape[1] // anchors, *x.shape[2:]), 2, -1)


def _predicted(cells: np.ndarray, anchors: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Centres in cells, and sizes in the anchors' unit."""
    rows, columns = cells.shape[2:4]
    grid = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1).astype(cells.dtype)
    centres = grid + sigmoid(cells[..., :2]) * scale - (scale - 1) / 2
    return centres, np.exp(cells[..., 2:4]) * anchors[:, None, None].astype(cells.dtype)


def _expect_head(x: Shaped, anchors: Sequence[int], count: int, width: int) -> None:
    require(count and len(anchors) % 2 == 0, "anchors must be pairs of a width and a height")
    require(x.ndim == 4 and x.shape[1] in (count * width, DYNAMIC), f"{x} is not images of {count * width} channels")


@op(results="boxes scores")
def yolo_box(
    x: Float,
    img_size: Index,
    *,
    anchors: Ints = (),
    class_num: int = 1,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[Tensor, Tensor]:
    """A box whose confidence is below the threshold is zeros, and so are its scores."""
    count = len(anchors) // 2
    cells = _by_cell(x[:, count * iou_aware :], count)
    confidence = sigmoid(cells[..., 4:5])
    if iou_aware:
        confidence = confidence ** (1 - iou_aware_factor) * sigmoid(x[:, :count, :, :, None]) ** iou_aware_factor
    centres, sizes = _predicted(cells, np.reshape(anchors, (count, 2)), scale_x_y)
    extent = img_size[:, None, None, None, ::-1].astype(x.dtype)
    grid = np.array(x.shape[:1:-1], x.dtype)
    boxes = corners(centres * extent / grid, sizes * extent / (grid * downsample_ratio))
    if clip_bbox:
        boxes = np.concatenate([np.maximum(boxes[..., :2], 0), np.minimum(boxes[..., 2:], extent - 1)], -1)
    is_doubtful, total = confidence < conf_thresh, product(cells.shape[1:4])
    scores = np.where(is_doubtful, 0, confidence * sigmoid(cells[..., 5:]))
    return np.where(is_doubtful, 0, boxes).reshape(len(x), total, 4), scores.reshape(len(x), total, class_num)


@yolo_box.dims
def _(x: Shaped, img_size: Shaped, *, anchors: Sequence[int], class_num: int, iou_aware: bool) -> Dims:
    _expect_head(x, anchors, len(anchors) // 2, 5 + class_num + iou_aware)
    require(img_size.shape[1:] in ((2,), (DYNAMIC,)), f"img_size must be a height and a width an image, not {img_size}")
    images, total = same(x.dims[0], img_size.dims[0]), product([len(anchors) // 2, *x.shape[2:]])
    return Dims(x.like([images, total, 4]), x.like([images, total, class_num]))


def _cross_entropy(logits: np.ndarray, targets: Any) -> np.ndarray:
    return np.logaddexp(0, logits) - logits * targets


def _matches(gt_box: np.ndarray, is_real: np.ndarray, anchors: np.ndarray, anchor_mask: Sequence[int]) -> np.ndarray:
    """For each true box, the position in the mask of the anchor that is most like it in size, or -1."""
    origin = np.zeros(2, gt_box.dtype)
    best = overlaps(corners(origin, gt_box[:, :, None, 2:]), corners(origin, anchors)).argmax(-1)
    positions = np.array([anchor_mask.index(i) if i in anchor_mask else -1 for i in range(len(anchors))], np.int32)
    return np.where(is_real, positions[best], -1)


def _loss(
    x: np.ndarray, gt_box: np.ndarray, gt_label: np.ndarray, gt_score: np.ndarray | None, at: dict[str, Any]
) -> tuple[np.ndarray, ...]:
    """The op's results, and the loss's slope in x."""
    mask, classes = at["anchor_mask"], at["class_num"]
    rows, columns = x.shape[2:]
    cells = _by_cell(x, len(mask))
    # As in Paddle, the number of rows is the unit both ways.
    anchors = (np.reshape(at["anchors"], (-1, 2)) / (at["downsample_ratio"] * rows)).astype(x.dtype)
    centres, sizes = _predicted(cells, anchors[list(mask)], at["scale_x_y"])
    is_real = (gt_box[..., 2] >= 1e-6) & (gt_box[..., 3] >= 1e-6)
    truths = corners(gt_box[..., :2], gt_box[..., 2:])[:, None, None, None]
    overlap = overlaps(corners(centres / rows, sizes)[..., None, :], truths)
    is_ignored = ((overlap > at["ignore_thresh"]) & is_real[:, None, None, None]).any(-1)
    objectness, matches = -is_ignored.astype(x.dtype), _matches(gt_box, is_real, anchors, mask)

    loss, slope = np.zeros(len(x), x.dtype), np.zeros_like(cells)
    smoothing = min(1 / classes, 1 / 40) if at["use_label_smooth"] else 0
    for image, index in np.argwhere(matches >= 0):
        truth, anchor = gt_box[image, index], matches[image, index]
        score = 1 if gt_score is None else gt_score[image, index]
        column, row = (truth[:2] * [columns, rows]).astype(int)
        own, weight = cells[image, anchor, row, column], (2 - truth[2] * truth[3]) * score
        offsets, errors = truth[:2] * rows - [column, row], own[2:4] - np.log(truth[2:] / anchors[mask[anchor]])
        labels = np.where(np.arange(classes) == gt_label[image, index], 1 - smoothing, smoothing)
        loss[image] += weight * (_cross_entropy(own[:2], offsets).sum() + np.abs(errors).sum())
        loss[image] += score * _cross_entropy(own[5:], labels).sum()
        pulls = [
            weight * (sigmoid(own[:2]) - offsets),
            np.where(errors > 0, weight, -weight),
            [0],
            score * (sigmoid(own[5:]) - labels),
        ]
        slope[image, anchor, row, column] += np.concatenate(pulls)
        objectness[image, anchor, row, column] = score

    is_object = objectness > 1e-5
    weights = np.where(is_object, objectness, objectness > -0.5)
    loss += (weights * _cross_entropy(cells[..., 4], is_object)).sum((1, 2, 3))
    slope[..., 4] = weights * (sigmoid(cells[..., 4]) - is_object)
    return loss, objectness, matches, np.moveaxis(slope, -1, 2).reshape(x.shape)


@op(results="loss objectness_mask gt_match_mask")
def yolo_loss(
    x: Float,
    gt_box: Float,
    gt_label: Index,
    gt_score: Float | None = None,
    *,
    anchors: Ints = (),
    anchor_mask: Ints = (),
    class_num: int = 1,
    ignore_thresh: float = 0.7,
    downsample_ratio: int = 32,
    use_label_smooth: bool = True,
    scale_x_y: float = 1.0,
) -> tuple[Tensor, ...]:
    """A true box is its centre and its size, as fractions of the image."""
    return _loss(x, gt_box, gt_label, gt_score, locals())[:3]


@yolo_loss.dims
def _(
    x: Shaped,
    gt_box: Shaped,
    gt_label: Shaped,
    gt_score: Shaped | None,
    *,
    anchors: Ints,
    anchor_mask: Ints,
    class_num: int,
) -> Dims:
    _expect_head(x, anchors, len(anchor_mask), 5 + class_num)
    expect_boxes(gt_box, 3)
    images, truths = same_dims(gt_box.like(gt_box.dims[:2]), gt_label, gt_score)
    images = same(x.dims[0], images)
    objectness = x.like([images, len(anchor_mask), *x.shape[2:]])
    return Dims(x.like([images]), objectness, shaped([images, truths.size], "int32"))


@gradient(yolo_loss, "x gt_box gt_label gt_score")
def yolo_loss_grad(
    x: Float,
    gt_box: Float,
    gt_label: Index,
    gt_score: Float | None,
    objectness_mask: Float,
    gt_match_mask: Index,
    loss_grad: Float,
    **at: Any,
) -> tuple[Tensor, ...]:
    """As in Paddle, the truth has no gradient."""
    slope = _loss(x, gt_box, gt_label, gt_score, at)[3]
    truth = (None if tensor is None else np.zeros_like(tensor) for tensor in (gt_box, gt_label, gt_score))
    return slope * loss_grad[:, None, None, None], *truth
