"""Non-maximum suppression. How many boxes are left is known only at run time."""

from collections.abc import Callable, Sequence

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped, same_dtype, shaped
from ...define.kinds import Float, Index, Tensor
from ...errors import require
from ...types import DYNAMIC
from .geometry import best_first, expect_boxes, images_of, overlaps, unsuppressed

Choose = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From the boxes and scores of one class, the indices and the scores of those that stay."""


@op
def nms(x: Float, *, threshold: float = 1.0) -> Tensor:
    """The indices of the boxes that no earlier one suppresses."""
    is_kept = np.ones(len(x), bool)
    for index, box in enumerate(x):
        if is_kept[index]:
            is_kept[index + 1 :] &= ~(overlaps(x[index + 1 :], box) > threshold)
    return np.flatnonzero(is_kept).astype(np.int64)


@nms.dims
def _(x: Shaped) -> Dims:
    expect_boxes(x, 2)
    return Dims(shaped([DYNAMIC], "int64"))


def _candidates(scores: np.ndarray, threshold: float, limit: int) -> np.ndarray:
    above = np.flatnonzero(scores > threshold)
    return above[best_first(scores[above], limit)]


def _detections(
    boxes: np.ndarray, scores: np.ndarray, background: int, choose: Choose
) -> tuple[np.ndarray, np.ndarray]:
    """For one image, from [class, box, 4] and [class, box]: rows of class, score and box, and each one's index."""
    rows, indices = [np.zeros((0, 6), boxes.dtype)], [np.zeros(0, int)]
    for label in range(len(scores)):
        if label != background:
            chosen, new_scores = choose(boxes[label], scores[label])
            rows.append(np.column_stack([np.full_like(new_scores, label), new_scores, boxes[label, chosen]]))
            indices.append(chosen)
    return np.concatenate(rows), np.concatenate(indices)


def _joined(images: Sequence[tuple[np.ndarray, np.ndarray]], dtype: np.dtype) -> tuple[Tensor, Tensor, Tensor]:
    rows = np.concatenate([np.zeros((0, 6), dtype), *(rows for rows, _ in images)])
    indices = np.concatenate([np.zeros(0, int), *(indices for _, indices in images)])
    return rows, indices.astype(np.int32)[:, None], np.array([len(rows) for rows, _ in images], np.int32)


def _for_each_class(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return np.broadcast_to(boxes, (*scores.shape, 4))


@op(results="out index nms_rois_num")
def multiclass_nms3(
    bboxes: Float,
    scores: Float,
    rois_num: Index | None = None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Scores are [image, class, box]. With `rois_num` they may be [box, class], and each class has its own boxes."""

    def choose(boxes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chosen = _candidates(scores, score_threshold, nms_top_k)
        chosen = chosen[unsuppressed(boxes[chosen], nms_threshold, nms_eta, not normalized)]
        chosen = np.sort(chosen) if is_by_class else chosen
        return chosen, scores[chosen]

    def best(boxes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, indices = _detections(boxes, scores, background_label, choose)
        kept = np.sort(best_first(rows[:, 1], keep_top_k))
        return rows[kept], indices[kept]

    is_by_class = scores.ndim == 2
    images: list[tuple[np.ndarray, np.ndarray]] = []
    if is_by_class:
        assert rois_num is not None
        owners = images_of(bboxes, rois_num)
        for image in range(len(rois_num)):
            own = np.flatnonzero(owners == image)
            rows, indices = best(bboxes[own].swapaxes(0, 1), scores[own].T)
            images.append((rows, own[indices] * scores.shape[1] + rows[:, 0].astype(int)))
    else:
        for image, (boxes, own) in enumerate(zip(bboxes, scores, strict=True)):
            rows, indices = best(_for_each_class(boxes, own), own)
            images.append((rows, indices + image * len(boxes)))
    return _joined(images, bboxes.dtype)


def _detection_dims(bboxes: Shaped, scores: Shaped, images: int) -> Dims:
    expect_boxes(bboxes, 3)
    rows = shaped([DYNAMIC, 6], same_dtype(bboxes, scores))
    return Dims(rows, shaped([DYNAMIC, 1], "int32"), shaped([images], "int32"))


@multiclass_nms3.dims
def _(bboxes: Shaped, scores: Shaped, rois_num: Shaped | None) -> Dims:
    require(scores.ndim == 3 or (scores.ndim == 2 and rois_num), "scores need three dimensions, or two and rois_num")
    return _detection_dims(bboxes, scores, rois_num.shape[0] if rois_num and scores.ndim == 2 else scores.shape[0])


@op(results="out index roisnum")
def matrix_nms(
    bboxes: Float,
    scores: Float,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0.0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """A better box lowers the score of one that it overlaps, and less so if it is itself overlapped."""

    def choose(boxes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chosen = _candidates(scores, score_threshold, nms_top_k)
        is_better = np.tri(len(chosen), k=-1, dtype=bool)
        overlap = overlaps(boxes[chosen, None], boxes[chosen], not normalized)
        worst = np.fmax.reduce(overlap, 1, initial=0, where=is_better)
        decay = np.exp((worst**2 - overlap**2) * gaussian_sigma) if use_gaussian else (1 - overlap) / (1 - worst)
        decayed = scores[chosen] * np.fmin.reduce(decay, 1, initial=1, where=is_better)
        return chosen[decayed > post_threshold], decayed[decayed > post_threshold]

    images: list[tuple[np.ndarray, np.ndarray]] = []
    for image, (boxes, own) in enumerate(zip(bboxes, scores, strict=True)):
        rows, indices = _detections(_for_each_class(boxes, own), own, background_label, choose)
        kept = best_first(rows[:, 1], keep_top_k)
        images.append((rows[kept], indices[kept] + image * len(boxes)))
    return _joined(images, bboxes.dtype)


@matrix_nms.dims
def _(bboxes: Shaped, scores: Shaped) -> Dims:
    require(scores.ndim == 3, "scores need three dimensions")
    return _detection_dims(bboxes, scores, scores.shape[0])
