"""What the ops on boxes share. With `pixel`, a box includes its last row and column, so it is 1 larger."""

import numpy as np

from ...define.dims import Shaped
from ...errors import require
from ...types import DYNAMIC


def expect_boxes(boxes: Shaped, ndim: int) -> None:
    fits = boxes.ndim == ndim and boxes.shape[-1] in (4, DYNAMIC)
    require(fits, f"boxes must have {ndim} dimensions, the last of size 4, not shape {boxes}")


def expect_regions(x: Shaped, boxes: Shaped, pooled_height: int, pooled_width: int) -> None:
    expect_boxes(boxes, 2)
    require(x.ndim == 4, f"{x} is not a batch of images")
    require(min(pooled_height, pooled_width) > 0, "the pooled sizes must be positive")


def sizes_of(boxes: np.ndarray, pixel: bool = False) -> np.ndarray:
    """Widths and heights."""
    return boxes[..., 2:] - boxes[..., :2] + pixel


def corners(centres: np.ndarray, sizes: np.ndarray, pixel: bool = False) -> np.ndarray:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2 - pixel], -1)


def moved(boxes: np.ndarray, deltas: np.ndarray, pixel: bool) -> np.ndarray:
    """A delta shifts the centre in units of the size, and gives the logarithm of the change in size."""
    sizes = sizes_of(boxes, pixel)
    centres = boxes[..., :2] + sizes / 2
    return corners(deltas[..., :2] * sizes + centres, np.exp(deltas[..., 2:]) * sizes, pixel)


def areas(boxes: np.ndarray, pixel: bool = False) -> np.ndarray:
    return np.where((sizes_of(boxes) < 0).any(-1), 0, sizes_of(boxes, pixel).prod(-1))


def overlaps(first: np.ndarray, second: np.ndarray, pixel: bool = False) -> np.ndarray:
    """Intersection over union, with broadcasting."""
    low, high = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    is_apart = ((second[..., :2] > first[..., 2:]) | (second[..., 2:] < first[..., :2])).any(-1)
    shared = (high - low + pixel).prod(-1)
    return np.where(is_apart, 0, shared / (areas(first, pixel) + areas(second, pixel) - shared))


def best_first(scores: np.ndarray, limit: int = -1) -> np.ndarray:
    """Indices. Equal scores keep their order, and a negative limit is none."""
    return np.argsort(-scores, kind="stable")[: limit if limit >= 0 else None]


def unsuppressed(boxes: np.ndarray, threshold: float, eta: float, pixel: bool) -> list[int]:
    """Greedy suppression, in the boxes' order. With an `eta` below 1, each box that is kept lowers the threshold."""
    kept: list[int] = []
    closest = np.full(len(boxes), -np.inf, boxes.dtype)
    limit = boxes.dtype.type(threshold)
    for index, box in enumerate(boxes):
        if not closest[index] <= limit:
            continue
        kept.append(index)
        closest = np.maximum(closest, overlaps(boxes, box, pixel))
        if eta < 1 and limit > 0.5:
            limit *= eta
    return kept


def images_of(boxes: np.ndarray, boxes_num: np.ndarray | None, images: int | None = None) -> np.ndarray:
    """The image that each box belongs to. Without `boxes_num` there is one."""
    counts = np.array([len(boxes)]) if boxes_num is None else boxes_num
    images = len(counts) if images is None else images
    if len(counts) != images or counts.sum() != len(boxes):
        raise ValueError(f"boxes_num must share the {len(boxes)} boxes among the {images} images")
    return np.repeat(np.arange(images), counts)
