"""Random ops. An element's draw depends on the op's key, the step and the element's position in the whole tensor.

So recomputing or sharding an op leaves its numbers unchanged. They are not Paddle's numbers.
"""

from collections.abc import Sequence

import numpy as np

from ...define.context import current_context
from ...define.definition import composite, op, pd
from ...define.dims import Dims, Shaped, same_dims, same_dtype, shaped
from ...define.kinds import Double, DType, Fed, Float, Long, Longs, Own, Place, Tensor
from ...define.targets import ALL_FLOATS, runs_on
from ...errors import require
from ..common.bodies import as_dtype, element_of
from ..math.special import lgamma
from ..math.unary import no_gradient
from ..tensor.creation import sized

Key = Own[Long]
Offset = Own[Fed[Longs]]
"""Where this rank's shard starts in the whole tensor; empty for the origin."""
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(state: np.ndarray, word: np.ndarray | int) -> np.ndarray:
    """One round of SplitMix64 on the state plus a word."""
    z = state + (np.atleast_1d(word).astype(np.uint64) + np.uint64(1)) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def draw(shape: Sequence[int], key: int, seed: int = 0, offset: Sequence[int] = (), stream: int = 0) -> np.ndarray:
    """Uniform float64 in [0, 1). As in Paddle, a seed other than 0 gives the same numbers at every step."""
    return _drawn((stream, seed) if seed else (stream, 0, key, *current_context().moment), shape, offset)


def _drawn(words: Sequence[int], shape: Sequence[int], offset: Sequence[int]) -> np.ndarray:
    state = np.zeros(1, np.uint64)
    for word in words:
        state = _mix(state, word)
    state = state.reshape(())
    for size, start in zip(shape, offset or [0] * len(shape)):
        state = _mix(state[..., None], start + np.arange(size))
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


@op
def bernoulli(x: Float, *, key: Key = 0, offset: Offset = ()) -> Tensor:
    if not np.all((x >= 0) & (x <= 1)):
        raise ValueError("a probability is outside 0 to 1")
    return np.asarray(draw(x.shape, key, 0, offset) < x).astype(x.dtype)


_NEARLY_NORMAL = 1e5


@op
def poisson(x: Float, *, key: Key = 0, offset: Offset = ()) -> Tensor:
    """The distribution function is inverted, from eight deviations below the mean. Large rates draw a normal."""
    if not np.all(x >= 0):
        raise ValueError("a rate is negative")
    rate, left = np.minimum(x.astype(np.float64), _NEARLY_NORMAL), draw(x.shape, key, 0, offset)
    normal = np.sqrt(-2 * np.log1p(-left)) * np.cos(2 * np.pi * draw(x.shape, key, 0, offset, stream=1))
    count = np.floor(np.maximum(rate - 8 * np.sqrt(rate), 0))
    chance = np.exp(count * np.log(np.maximum(rate, 1)) - rate - lgamma(count + 1))
    while (goes_on := (left >= chance) & (chance > 1e-30)).any():
        count, left = count + goes_on, np.where(goes_on, left - chance, -1)
        chance = chance * rate / np.maximum(count, 1)
    return np.where(x > _NEARLY_NORMAL, np.round(x + np.sqrt(x) * normal), count).astype(x.dtype)


poisson.grad("x")(no_gradient).dims(lambda out_grad: Dims(out_grad.like()))


@bernoulli.dims
@poisson.dims
def _(x: Shaped) -> Dims:
    return Dims(x.like(), aware=x.dims)


_SEEDS = {"shape": (1,), "dtype": "float64", "min": 1.0, "max": 2.0**30}


def step_seed(key: int) -> Tensor:
    """A new seed at every step. Given it as `seed_tensor`, dropout draws what it draws from this key."""
    return pd.cast(uniform(**_SEEDS, key=key), dtype="int32")


def packed_seed(seed: Tensor) -> Tensor:
    """Paddle's `seed_offset`: all that a grad op needs to draw the same mask again."""
    return pd.concat([as_dtype(seed, "int64"), pd.full(shape=[1], value=0, dtype="int64")])


def unpacked_seed(seed_offset: Tensor) -> Tensor:
    return as_dtype(element_of(seed_offset, 0), "int32")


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
    given = (
        seed_tensor if seed_tensor is not None else np.asarray(seed) if fix_seed else uniform.kernel(**_SEEDS, key=key)
    )
    fixed = given.astype(np.int64).item() % 2**32 + 1
    mask = np.ones(x.shape, np.uint8) if is_test else np.asarray(_drawn((0, fixed), x.shape, offset) >= p, np.uint8)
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


@dropout_grad.vjp
def _(mask: Tensor, x_grad_grad: Tensor, *, p: float, is_test: bool, mode: str) -> tuple[None, Tensor]:
    return None, dropout_grad(mask, x_grad_grad, p=p, is_test=is_test, mode=mode)


@dropout_grad.dims
def _(mask: Shaped, out_grad: Shaped) -> Dims:
    return Dims(out_grad.like(same_dims(mask, out_grad)))


@composite(fused=True, results="out seed_offset")
def fused_dropout_add(
    x: Float,
    y: Float,
    seed_tensor: Tensor | None = None,
    *,
    p: float = 0.5,
    is_test: bool = False,
    mode: str = "upscale_in_train",
    seed: int = 0,
    fix_seed: bool = False,
    key: Key = 0,
) -> tuple[Tensor, Tensor]:
    """`dropout(x) + y`, with the mask that `dropout` draws from the same key."""
    if seed_tensor is None:
        seed_tensor = pd.full(shape=[1], value=seed, dtype="int32") if fix_seed else step_seed(key)
    seed_tensor = as_dtype(pd.reshape(seed_tensor, shape=[1]), "int32")
    return dropout(x, seed_tensor, p=p, is_test=is_test, mode=mode)[0] + y, packed_seed(seed_tensor)


@fused_dropout_add.dims
def _(x: Shaped, y: Shaped, *, is_test: bool) -> Dims:
    out = x.like(same_dims(x, y), same_dtype(x, y))
    return Dims(out, shaped([2], "int64"), aware=() if is_test else out.dims)


@fused_dropout_add.grad("x y")
def _(
    seed_offset: Tensor,
    out_grad: Float,
    *,
    p: float = 0.5,
    is_test: bool = False,
    mode: str = "upscale_in_train",
    fix_seed: bool = False,
) -> tuple[Tensor, Tensor]:
    return dropout(out_grad, unpacked_seed(seed_offset), p=p, is_test=is_test, mode=mode)[0], out_grad


_DROPOUT_ADD = runs_on(fused_dropout_add, gpu=ALL_FLOATS, private="seed_offset")
_DROPOUT_ADD.needs(lambda: "out seed_offset")
_DROPOUT_ADD.of_grad().needs(lambda: "x_grad y_grad")
