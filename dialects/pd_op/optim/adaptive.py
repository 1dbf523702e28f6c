"""The optimizers other than SGD, momentum and Adam."""

from typing import Any

import numpy as np

from ...define.definition import Op, composite, op, pd
from ...define.dims import Dims, Shaped, same_dims
from ...define.kinds import Float, Mask, Tensor
from ...define.signature import parameter_names
from ...types import product
from ..common.bodies import narrow, widen
from ..common.families import with_signature
from .optimizers import overwriting, stepped


def _renamed(**overwrites: str) -> dict[str, Any]:
    """As `overwriting`, where Paddle's results are not named after their operands."""
    return {"results": " ".join(overwrites), "overwrites": overwrites, "in_place": True}


def _element_by_element(defined: Op) -> Op:
    """Every operand is shaped like the parameter, or is a setting that all elements share."""
    names = parameter_names(defined.kernel)[: len(defined.operands)]

    def dims(**operands: Shaped | None) -> Dims:
        settings = ("learning_rate_range", "etas")
        same_dims(*(x for name, x in operands.items() if x and product(x.shape) != 1 and name not in settings))
        return Dims(*((old := operands[name]) and old.like() for name in defined.overwrites.values()))

    defined.dims(with_signature(dims, dict.fromkeys(names, Tensor), {}))
    return defined


def _scalar(x: np.ndarray) -> np.ndarray:
    return x.reshape(()) if x.size == 1 else x


def _less(param: np.ndarray, master: np.ndarray | None, precise: bool, step: np.ndarray) -> tuple[Tensor, Tensor]:
    return stepped(param, master, precise, lambda old: (old - step).reshape(old.shape))


@_element_by_element
@op(**overwriting("param moment master_param"))
def adagrad(
    param: Float,
    grad: Float,
    moment: Float,
    learning_rate: Float,
    master_param: Float | None = None,
    *,
    epsilon: float = 1e-6,
    multi_precision: bool = False,
) -> tuple[Tensor, ...]:
    moment = moment + grad * grad
    new, master = _less(param, master_param, multi_precision, learning_rate * grad / (np.sqrt(moment) + epsilon))
    return new, moment, master


@_element_by_element
@op(
    **_renamed(
        param_out="param",
        moment_out="avg_squared_grad",
        inf_norm_out="avg_squared_update",
        master_param_out="master_param",
    )
)
def adadelta(
    param: Float,
    grad: Float,
    avg_squared_grad: Float,
    avg_squared_update: Float,
    learning_rate: Float,
    master_param: Float | None = None,
    *,
    rho: float = 0.95,
    epsilon: float = 1e-6,
    multi_precision: bool = False,
) -> tuple[Tensor, ...]:
    squared = rho * avg_squared_grad + (1 - rho) * grad * grad
    step = np.sqrt((avg_squared_update + epsilon) / (squared + epsilon)) * grad
    new, master = _less(param, master_param, multi_precision, learning_rate * step)
    return new, squared, rho * avg_squared_update + (1 - rho) * step * step, master


@_element_by_element
@op(**overwriting("param moment inf_norm master_param"))
def adamax(
    param: Float,
    grad: Float,
    learning_rate: Float,
    moment: Float,
    inf_norm: Float,
    beta1_pow: Float,
    master_param: Float | None = None,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    multi_precision: bool = False,
) -> tuple[Tensor, ...]:
    moment, inf_norm = beta1 * moment + (1 - beta1) * grad, np.maximum(np.abs(grad), beta2 * inf_norm + epsilon)
    new, master = _less(param, master_param, multi_precision, learning_rate / (1 - beta1_pow) * moment / inf_norm)
    return new, moment, inf_norm, master


@_element_by_element
@op(
    **_renamed(
        param_out="param",
        moment_out="moment",
        mean_square_out="mean_square",
        mean_grad_out="mean_grad",
        master_param_outs="master_param",
    )
)
def rmsprop(
    param: Float,
    mean_square: Float,
    grad: Float,
    moment: Float,
    learning_rate: Float,
    mean_grad: Float | None = None,
    master_param: Float | None = None,
    *,
    epsilon: float = 1e-10,
    decay: float = 0.9,
    momentum: float = 0.0,
    centered: bool = False,
    multi_precision: bool = False,
) -> tuple[Tensor, ...]:
    variance = mean_square = decay * mean_square + (1 - decay) * grad * grad
    if centered and mean_grad is not None:
        mean_grad = mean = decay * mean_grad + (1 - decay) * grad
        variance = mean_square - mean * mean
    moment = momentum * moment + _scalar(learning_rate) * grad / np.sqrt(variance + epsilon)
    new, master = _less(param, master_param, multi_precision, moment)
    return new, moment, mean_square, mean_grad, master


@_element_by_element
@op(**overwriting("param momentum_decay_pow beta2_pow mu_product moment1 moment2 master_param"))
def nadam(
    param: Float,
    grad: Float,
    learning_rate: Float,
    momentum_decay_pow: Float,
    beta2_pow: Float,
    mu_product: Float,
    moment1: Float,
    moment2: Float,
    master_param: Float | None = None,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    momentum_decay: float = 0.004,
    multi_precision: bool = False,
) -> tuple[Tensor, ...]:
    decayed, beta2_pow = momentum_decay_pow * 0.96, beta2_pow * beta2
    mu, next_mu = (beta1 * (1 - 0.5 * power**momentum_decay) for power in (decayed, decayed * 0.96))
    mu_product = mu_product * mu
    moment1, moment2 = beta1 * moment1 + (1 - beta1) * grad, beta2 * moment2 + (1 - beta2) * grad * grad
    ahead = next_mu * moment1 / (1 - mu_product * next_mu) + (1 - mu) * grad / (1 - mu_product)
    step = learning_rate * ahead / (np.sqrt(moment2 / (1 - beta2_pow)) + epsilon)
    new, master = _less(param, master_param, multi_precision, step)
    return new, decayed, beta2_pow, mu_product, moment1, moment2, master


@_element_by_element
@op(**overwriting("param beta1_pow beta2_pow rho moment1 moment2 master_param"))
def radam(
    param: Float,
    grad: Float,
    learning_rate: Float,
    beta1_pow: Float,
    beta2_pow: Float,
    rho: Float,
    moment1: Float,
    moment2: Float,
    master_param: Float | None = None,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    multi_precision: bool = False,
) -> tuple[Tensor, ...]:
    beta1_pow, beta2_pow = beta1_pow * beta1, beta2_pow * beta2
    rho = (rho * (beta2 - beta2_pow) + beta2_pow) / (1 - beta2_pow)
    moment1, moment2 = beta1 * moment1 + (1 - beta1) * grad, beta2 * moment2 + (1 - beta2) * grad * grad
    longest = 2 / (1 - beta2) - 1
    length = longest - 2 * rho
    rectifier = np.sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
    factor = np.where(length > 5, rectifier * np.sqrt(1 - beta2_pow) / (np.sqrt(moment2) + epsilon), 1)
    new, master = _less(param, master_param, multi_precision, learning_rate * moment1 / (1 - beta1_pow) * factor)
    return new, beta1_pow, beta2_pow, rho, moment1, moment2, master


@_element_by_element
@op(**overwriting("param d y master_param"))
def asgd(
    param: Float,
    grad: Float,
    learning_rate: Float,
    d: Float,
    y: Float,
    n: Tensor,
    master_param: Float | None = None,
    *,
    multi_precision: bool = False,
) -> tuple[Tensor, ...]:
    d = d - y + grad
    new, master = _less(param, master_param, multi_precision, learning_rate / n.item() * d)
    return new, d, grad, master


@_element_by_element
@op(**overwriting("param prev learning_rate master_param"))
def rprop(
    param: Float,
    grad: Float,
    prev: Float,
    learning_rate: Float,
    master_param: Float | None,
    learning_rate_range: Float,
    etas: Float,
    *,
    multi_precision: bool = False,
) -> tuple[Tensor, ...]:
    agreement = grad * prev
    rate = learning_rate * np.select([agreement < 0, agreement > 0], list(etas.ravel()), 1)
    rate, grad = np.clip(rate, *learning_rate_range.ravel()), np.where(agreement < 0, 0, grad)
    new, master = _less(param, master_param, multi_precision, np.sign(grad) * rate)
    return new, grad, rate, master


@composite(
    **_renamed(
        **{f"{name}_out": name for name in ("param", "moment1", "moment2", "beta1_pow", "beta2_pow")},
        master_param_outs="master_param",
    )
)
def lamb(
    param: Float,
    grad: Float,
    learning_rate: Float,
    moment1: Float,
    moment2: Float,
    beta1_pow: Float,
    beta2_pow: Float,
    master_param: Float | None = None,
    skip_update: Mask | None = None,
    *,
    weight_decay: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-6,
    always_adapt: bool = False,
    multi_precision: bool = False,
) -> tuple[Tensor, ...]:
    """A body, so that the norms of a split parameter are summed over its ranks."""
    rate, power1, power2 = (pd.reshape(widen(x), shape=()) for x in (learning_rate, beta1_pow, beta2_pow))
    has_master = multi_precision and master_param is not None
    old, grad = widen(master_param if has_master else param), widen(grad)
    first, second = widen(moment1) * beta1 + grad * (1 - beta1), widen(moment2) * beta2 + grad * grad * (1 - beta2)
    step = first / (1 - power1) / (pd.sqrt(second / (1 - power2)) + epsilon) + old * weight_decay
    if weight_decay > 0 or always_adapt:
        size, length = (pd.sqrt(pd.sum(x * x)) for x in (old, step))
        is_defined = pd.greater_than(pd.minimum(size, length), pd.full_like(size, value=0))
        rate = pd.where(is_defined, rate * size / length, rate)
    new = old - step * rate

    def unless_skipped(before: Tensor, after: Tensor) -> Tensor:
        after = narrow(after, before)
        return after if skip_update is None else pd.where(pd.reshape(skip_update, shape=()), before, after)

    olds, news = (
        (param, moment1, moment2, beta1_pow, beta2_pow),
        (new, first, second, beta1_pow * beta1, beta2_pow * beta2),
    )
    return *map(unless_skipped, olds, news), unless_skipped(master_param, new) if has_master else master_param
