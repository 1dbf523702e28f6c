"""Random ops. An element's draw depends on the op's key, the step and the element's position in the whole tensor.

So recomputing or sharding an op leaves its numbers unchanged. They are not Paddle's numbers.
"""

from collections.abc import Sequence

import numpy as np

from ..definition import op
from ..dims import Dims, Shaped, same_dims
from ..errors import require
from ..kinds import Double, DType, Fed, Float, Long, Longs, Own, Place, Tensor
from ..site import current_site
from .creation import sized

Key = Own[Long]
Offset = Own[Fed[Longs]]
"""Where this rank's piece starts in the whole tensor; empty for the origin."""
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(state: np.ndarray, word: np.ndarray | int) -> np.ndarray:
    """One round of SplitMix64 on the state plus a word."""
    z = state + (np.atleast_1d(word).astype(np.uint64) + np.uint64(1)) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def draw(shape: Sequence[int], key: int, seed: int = 0, offset: Sequence[int] = (), stream: int = 0) -> np.ndarray:
    """Uniform float64 in [0, 1). As in Paddle, a seed other than 0 gives the same numbers at every step."""
    state = np.zeros(1, np.uint64)
    for word in (stream, *((seed,) if seed else (0, key, *current_site().moment))):
        state = _mix(state, word)
    state = state.reshape(())
    for size, start in zip(shape, offset or [0] * len(shape)):
        state = _mix(state[..., None], np.arange(start, start + size))
    return (state >> np.uint64(11)) * 2.0**-53


@op
def uniform(
    *,
    shape: Fed[Longs],
    dtype: DType = "float32",
    min: Fed[Double] = 0.0,
    max: Fed[Double] = 1.0,
    seed: int = 0,
    place: Place = "undefined",
    key: Key = 0,
) -> Tensor:
    return np.asarray(min + (max - min) * draw(shape, key, seed)).astype(dtype)


@op
def gaussian(
    *,
    shape: Fed[Longs],
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    dtype: DType = "float32",
    place: Place = "undefined",
    key: Key = 0,
) -> Tensor:
    radius = np.sqrt(-2 * np.log1p(-draw(shape, key, seed)))
    return np.asarray(mean + std * radius * np.cos(2 * np.pi * draw(shape, key, seed, stream=1))).astype(dtype)


@uniform.dims
@gaussian.dims
def _(*, shape: Sequence[int], dtype: str) -> Dims:
    return Dims(sized(shape, dtype))


def _dropped(x: np.ndarray, mask: np.ndarray, p: float, is_test: bool, mode: str) -> np.ndarray:
    upscale = mode == "upscale_in_train"
    if is_test:
        return x if upscale else x * (1 - p)
    return np.where(mask, x / (1 - p) if upscale and p < 1 else x, 0)


@op(results="out mask")
def dropout(
    x: Float,
    seed_tensor: Tensor | None = None,
    *,
    p: Fed[Double] = 0.5,
    is_test: bool = False,
    mode: str = "downgrade_in_infer",
    seed: int = 0,
    fix_seed: bool = False,
    key: Key = 0,
    offset: Offset = (),
) -> tuple[Tensor, Tensor]:
    fixed = int(seed_tensor.item()) + 1 if seed_tensor is not None else (seed + 1) * fix_seed
    mask = np.ones(x.shape, np.uint8) if is_test else np.asarray(draw(x.shape, key, fixed, offset) >= p, np.uint8)
    return _dropped(x, mask, p, is_test, mode), mask


@dropout.dims
def _(x: Shaped, *, is_test: bool, mode: str) -> Dims:
    require(mode in ("upscale_in_train", "downgrade_in_infer", "downscale_in_infer"), f"there is no mode {mode!r}")
    return Dims(x.like(), x.like(dtype="uint8"), aware=() if is_test else x.dims)


@dropout.grad("x")
def dropout_grad(
    mask: Tensor, out_grad: Float, *, p: Fed[Double] = 0.5, is_test: bool = False, mode: str = "downgrade_in_infer"
) -> Tensor:
    return _dropped(out_grad, mask, p, is_test, mode)


@dropout_grad.dims
def _(mask: Shaped, out_grad: Shaped) -> Dims:
    return Dims(out_grad.like(same_dims(mask, out_grad)))
