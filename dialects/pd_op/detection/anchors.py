"""Default boxes, and boxes coded as changes to them."""

import math
from collections.abc import Sequence

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped, same, same_dims, same_dtype
from ...define.kinds import Float, Floats, Like, Tensor
from ...errors import require
from .geometry import corners, expect_boxes, moved, sizes_of

_ENCODE, _DECODE = "encode_center_size", "decode_center_size"


def _prior_sizes(
    min_sizes: Sequence[float],
    max_sizes: Sequence[float],
    aspect_ratios: Sequence[float],
    flip: bool,
    is_max_second: bool,
) -> list[tuple[float, float]]:
    """The width and height of each box of a cell."""
    require(len(max_sizes) in (0, len(min_sizes)), "max_sizes must be empty, or as many as min_sizes")
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    found: list[tuple[float, float]] = []
    for index, size in enumerate(min_sizes):
        own = [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios]
        if max_sizes:
            side = math.sqrt(size * max_sizes[index])
            own.insert(1 if is_max_second else len(own), (side, side))
        found += own
    return found


@op(results="out var")
def prior_box(
    input: Like,
    image: Like,
    *,
    min_sizes: Floats,
    max_sizes: Floats = (),
    aspect_ratios: Floats = (),
    variances: Floats = (0.1, 0.1, 0.2, 0.2),
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Tensor, Tensor]:
    """SSD's default boxes for each cell of a feature map, as fractions of the image."""
    rows, columns = input.shape[2:]
    extent = np.array(image.shape[:1:-1])
    steps = np.array([step_w, step_h]) if step_w and step_h else extent / [columns, rows]
    cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1)
    sizes = np.array(_prior_sizes(min_sizes, max_sizes, aspect_ratios, flip, min_max_aspect_ratios_order))
    boxes = corners((cells[:, :, None] + offset) * steps / extent, sizes / extent)
    boxes = (np.clip(boxes, 0, 1) if clip else boxes).astype(input.dtype)
    return boxes, np.full_like(boxes, variances)


@prior_box.dims
def _(
    input: Shaped,
    image: Shaped,
    *,
    min_sizes: Floats,
    max_sizes: Floats,
    aspect_ratios: Floats,
    variances: Floats,
    flip: bool,
) -> Dims:
    require(input.ndim == image.ndim == 4, f"shapes {input} and {image} must have four dimensions")
    require(min_sizes and len(variances) == 4, "it needs min_sizes, and four variances")
    count = len(_prior_sizes(min_sizes, max_sizes, aspect_ratios, flip, False))
    out = input.like([*input.shape[2:], count, 4])
    return Dims(out, out.like(), whole=[*input.dims[2:], *image.dims[2:]])


@op(results="output_box")
def box_coder(
    prior_box: Float,
    prior_box_var: Float | None,
    target_box: Float,
    *,
    code_type: str = _ENCODE,
    box_normalized: bool = True,
    axis: int = 0,
    variance: Floats = (),
) -> Tensor:
    """Each target as a change to each prior, or the boxes that such changes give."""
    pixel = not box_normalized
    spread = np.array(variance or [1] * 4, prior_box.dtype) if prior_box_var is None else prior_box_var
    if code_type == _DECODE:
        if axis == 1:
            prior_box, spread = prior_box[:, None], spread[..., None, :]
        return moved(prior_box, spread * target_box, pixel)
    targets, sizes = target_box[:, None], sizes_of(prior_box, pixel)
    shifts = (targets[..., :2] + targets[..., 2:]) / 2 - (prior_box[:, :2] + sizes / 2)
    return np.concatenate([shifts / sizes, np.log(np.abs(sizes_of(targets, pixel) / sizes))], -1) / spread


@box_coder.dims
def _(prior_box: Shaped, prior_box_var: Shaped | None, target_box: Shaped, *, code_type: str, axis: int) -> Dims:
    require(code_type in (_ENCODE, _DECODE), f"there is no code_type {code_type!r}")
    expect_boxes(prior_box, 2)
    expect_boxes(target_box, 2 if code_type == _ENCODE else 3)
    priors, coordinates = same_dims(prior_box, prior_box_var)
    dims = [target_box.dims[0], priors] if code_type == _ENCODE else list(target_box.dims[:2])
    if code_type == _DECODE:
        require(axis in (0, 1), "axis must be 0 or 1")
        dims[1 - axis] = same(dims[1 - axis], priors)
    return Dims(target_box.like([*dims, 4], same_dtype(prior_box, prior_box_var, target_box)), whole=[coordinates])
