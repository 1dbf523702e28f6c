"""More random ops, all built on `random.draw`. A dimension along which they draw is never split."""

import math
from collections.abc import Sequence

import numpy as np

from ...define.definition import op, pd
from ...define.dims import Dims, Shaped, same_dims, shaped
from ...define.kinds import DType, Fed, Float, Index, Ints, Like, Long, Longs, Place, Tensor
from ...errors import require
from ...types import DYNAMIC
from ..collectives import NEEDS_PEERS
from ..common.families import with_signature
from ..common.gradients import gradient
from ..tensor.creation import sized
from .draws import Key, draw


@op
def truncated_gaussian_random(
    *,
    shape: Ints,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    a: float = -2.0,
    b: float = 2.0,
    dtype: DType = "float32",
    place: Place = "undefined",
    key: Key = 0,
) -> Tensor:
    """`a` and `b` bound the values themselves."""
    low, high = (math.erf((bound - mean) / (std * math.sqrt(2))) for bound in (a, b))
    normal = math.sqrt(2) * pd.erfinv.kernel(np.asarray(low + (high - low) * draw(shape, key, seed)))
    return np.clip(mean + std * normal, a, b).astype(dtype)


@op
def randint(
    *, low: int, high: int, shape: Fed[Longs], dtype: DType = "int64", place: Place = "undefined", key: Key = 0
) -> Tensor:
    require(low < high, f"there is no integer from {low} up to {high}")
    return (low + np.floor((high - low) * draw(shape, key))).astype(dtype)


@truncated_gaussian_random.dims
@randint.dims
def _(*, shape: Sequence[int], dtype: str) -> Dims:
    return Dims(sized(shape, dtype))


@op
def randperm(*, n: int, dtype: DType = "int64", place: Place = "undefined", key: Key = 0) -> Tensor:
    return np.argsort(draw([n], key)).astype(dtype)


randperm.dims(lambda n, dtype: Dims(sized([n], dtype)))


@op
def multinomial(x: Float, *, num_samples: Fed[int] = 1, replacement: bool = False, key: Key = 0) -> Tensor:
    needed = 1 if replacement else num_samples
    require((x >= 0).all() and ((x > 0).sum(-1) >= needed).all(), f"each row needs {needed} positive weights")
    if not replacement:
        # A race of exponential clocks.
        return np.argsort(np.where(x > 0, -np.log1p(-draw(x.shape, key)) / x, np.inf), -1)[..., :num_samples]
    totals = x.cumsum(-1, np.float64)
    marks = draw((*x.shape[:-1], num_samples), key) * totals[..., -1:]
    return pd.searchsorted.kernel(totals, marks, right=True)


multinomial.dims(lambda x, num_samples: Dims(shaped([*x.shape[:-1], num_samples], "int64")))


@op(overwrites={"out": "x"}, in_place=True)
def exponential(x: Like, *, lam: float = 1.0, key: Key = 0) -> Tensor:
    return (-np.log1p(-draw(x.shape, key)) / lam).astype(x.dtype)


def _random(x: np.ndarray, *, to: int, key: int, **bounds: int) -> np.ndarray:
    return randint.kernel(low=bounds["from"], high=to, shape=x.shape, dtype=x.dtype, key=key)


_BOUNDS = {"from": (Long, 0), "to": (Long, 1)}
random = op(
    with_signature(_random, {"x": Like}, _BOUNDS | {"key": (Key, 0)}),
    name="random",
    overwrites={"out": "x"},
    in_place=True,
)
_random_grad = with_signature(lambda out_grad, **_: np.zeros_like(out_grad), {"out_grad": Like}, _BOUNDS)
random.grad("x")(_random_grad).dims(lambda out_grad: Dims(out_grad.like()))


@op(results="remapped_label sampled_local_class_center")
def class_center_sample(
    label: Index,
    *,
    num_classes: int,
    num_samples: int,
    ring_id: int = 0,
    rank: int = 0,
    nranks: int = 1,
    fix_seed: bool = False,
    seed: int = 0,
    key: Key = 0,
) -> tuple[Tensor, Tensor]:
    """The labels' classes in order, then others at random until there are `num_samples`."""
    require(nranks == 1, NEEDS_PEERS)
    require(((label >= 0) & (label < num_classes)).all(), f"a label is outside the {num_classes} classes")
    present, remapped = np.unique(label, return_inverse=True)
    shuffled = np.argsort(draw([num_classes], key, seed % 2**32 + 1 if fix_seed else 0))
    others = shuffled[~np.isin(shuffled, present)][: max(num_samples - len(present), 0)]
    return remapped.astype(label.dtype), np.concatenate([present, others]).astype(label.dtype)


@class_center_sample.dims
def _(label: Shaped, *, num_classes: int, num_samples: int) -> Dims:
    require(label.ndim == 1, f"the labels must be a vector, not {label}")
    require(0 < num_samples <= num_classes, f"cannot take {num_samples} of {num_classes} classes")
    return Dims(label.like(), label.like([DYNAMIC]), whole=label.dims)


def _generator(key: int) -> np.random.Generator:
    """For distributions that take a varying count of numbers for each element."""
    return np.random.default_rng(int(draw((), key) * 2**53))


@op
def standard_gamma(x: Float, *, key: Key = 0) -> Tensor:
    return np.asarray(_generator(key).standard_gamma(x), x.dtype)


@op
def dirichlet(alpha: Float, *, key: Key = 0) -> Tensor:
    shares = np.maximum(_generator(key).standard_gamma(alpha), np.finfo(np.float64).tiny)
    return (shares / shares.sum(-1, keepdims=True)).astype(alpha.dtype)


@op
def binomial(count: Tensor, prob: Float, *, key: Key = 0) -> Tensor:
    return np.asarray(_generator(key).binomial(count.astype(np.int64), prob), np.int64)


@exponential.dims
@random.dims
@standard_gamma.dims
def _(x: Shaped) -> Dims:
    return Dims(x.like(), whole=x.dims)


dirichlet.dims(lambda alpha: Dims(alpha.like(), whole=alpha.dims))
binomial.dims(lambda count, prob: Dims(count.like(dtype="int64"), whole=same_dims(count, prob)))


@op
def gumbel_softmax(x: Float, *, temperature: float = 1.0, hard: bool = False, axis: int = -1, key: Key = 0) -> Tensor:
    noise = -np.log(-np.log(np.maximum(draw(x.shape, key), 1e-300)))
    out = pd.softmax.kernel(np.asarray((x + noise) / temperature), axis=axis)
    return (out == out.max(axis if x.ndim else None, keepdims=True) if hard else out).astype(x.dtype)


gumbel_softmax.dims(lambda x: Dims(x.like(), whole=x.dims))


@gradient(gumbel_softmax, "x", only="axis")
def _(out: Float, out_grad: Float, *, axis: int) -> Tensor:
    return pd.softmax_grad.kernel(out, out_grad, axis=axis)


@op(results="out noise")
def rrelu(
    x: Float, *, lower: float = 1 / 8, upper: float = 1 / 3, is_test: bool = False, key: Key = 0
) -> tuple[Tensor, Tensor]:
    noise = np.where(x < 0, lower + (upper - lower) * (0.5 if is_test else draw(x.shape, key)), 1).astype(x.dtype)
    return x * noise, noise


rrelu.dims(lambda x, is_test: Dims(x.like(), x.like(), whole=() if is_test else x.dims))


@rrelu.grad("x")
def rrelu_grad(x: Float, noise: Float, out_grad: Float) -> Tensor:
    return out_grad * noise


rrelu_grad.dims(lambda x, noise, out_grad: Dims(x.like(same_dims(x, noise, out_grad)), linear=[[out_grad]]))
