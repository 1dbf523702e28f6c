"""Optimizers. Paddle has them only in place; here they give new values, which the program writes back."""

from typing import Any

import numpy as np

from ...define.definition import op
from ...define.dims import Dims, Shaped, same_dims
from ...define.kinds import Double, Fed, Float, Long, Mask, Tensor
from ...errors import require


def overwriting(operands: str) -> dict[str, Any]:
    """The options of an op whose results are its operands' new values."""
    names = [name.removesuffix("[]") for name in operands.split()]
    results = " ".join(f"{name}_out{full[len(name) :]}" for name, full in zip(names, operands.split()))
    return {"results": results, "overwrites": {f"{name}_out": name for name in names}, "in_place": True}


def _updated(*tensors: Shaped | None) -> list[Shaped | None]:
    return [tensor and tensor.like() for tensor in tensors]


def stepped(param: np.ndarray, master: np.ndarray | None, precise: bool, change: Any) -> tuple[Tensor, Tensor]:
    """The new parameter and its new float32 master copy."""
    new = change(master if precise and master is not None else param).astype(param.dtype, copy=False)
    return new, new if precise and master is not None else master


@op(**overwriting("param master_param"))
def sgd(
    param: Float, learning_rate: Float, grad: Float, master_param: Float | None = None, *, multi_precision: bool = False
) -> tuple[Tensor, Tensor]:
    return stepped(param, master_param, multi_precision, lambda old: old - learning_rate.reshape(()) * grad)


@sgd.dims
def _(param: Shaped, grad: Shaped, master_param: Shaped | None) -> Dims:
    same_dims(param, grad, master_param)
    return Dims(*_updated(param, master_param))


@op(**overwriting("param velocity master_param"))
def momentum(
    param: Float,
    grad: Float,
    velocity: Float,
    learning_rate: Float,
    master_param: Float | None = None,
    *,
    mu: float,
    use_nesterov: bool = False,
    regularization_method: str = "",
    regularization_coeff: float = 0.0,
    multi_precision: bool = False,
    rescale_grad: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    grad = grad * rescale_grad
    if regularization_method == "l2_decay":
        grad = grad + regularization_coeff * (master_param if multi_precision and master_param is not None else param)
    velocity = mu * velocity + grad
    step = learning_rate.reshape(()) * (grad + mu * velocity if use_nesterov else velocity)
    new, master = stepped(param, master_param, multi_precision, lambda old: old - step)
    return new, velocity, master


@momentum.dims
def _(param: Shaped, grad: Shaped, velocity: Shaped, master_param: Shaped | None) -> Dims:
    same_dims(param, grad, velocity, master_param)
    return Dims(*_updated(param, velocity, master_param))


_ADAM_STATE = "param moment1 moment2 moment2_max beta1_pow beta2_pow master_param"


@op(**overwriting(_ADAM_STATE))
def adamw(
    param: Float,
    grad: Float,
    learning_rate: Float,
    moment1: Float,
    moment2: Float,
    moment2_max: Float | None,
    beta1_pow: Float,
    beta2_pow: Float,
    master_param: Float | None = None,
    skip_update: Mask | None = None,
    *,
    beta1: Fed[Double] = 0.9,
    beta2: Fed[Double] = 0.999,
    epsilon: Fed[Double] = 1e-8,
    lr_ratio: float = 1.0,
    coeff: float = 0.01,
    with_decay: bool = False,
    lazy_mode: bool = False,
    min_row_size_to_use_multithread: Long = 1000,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
) -> tuple[Tensor, ...]:
    if skip_update is not None and skip_update.item():
        return param, moment1, moment2, moment2_max, beta1_pow, beta2_pow, master_param
    rate = learning_rate.item() * lr_ratio
    moment1 = beta1 * moment1 + (1 - beta1) * grad
    moment2 = beta2 * moment2 + (1 - beta2) * grad * grad
    if amsgrad and moment2_max is not None:
        moment2_max = np.maximum(moment2_max, moment2)
    deviation = np.sqrt((moment2_max if amsgrad and moment2_max is not None else moment2) / (1 - beta2_pow.item()))
    step = rate * (moment1 / (1 - beta1_pow.item())) / (deviation + epsilon)
    kept = 1 - rate * coeff * with_decay
    new, master = stepped(param, master_param, multi_precision, lambda old: old * kept - step)
    if not use_global_beta_pow:
        beta1_pow, beta2_pow = beta1_pow * beta1, beta2_pow * beta2
    return new, moment1, moment2, moment2_max, beta1_pow, beta2_pow, master


@op(**overwriting(_ADAM_STATE))
def adam(
    param: Float,
    grad: Float,
    learning_rate: Float,
    moment1: Float,
    moment2: Float,
    moment2_max: Float | None,
    beta1_pow: Float,
    beta2_pow: Float,
    master_param: Float | None = None,
    skip_update: Mask | None = None,
    *,
    beta1: Fed[Double] = 0.9,
    beta2: Fed[Double] = 0.999,
    epsilon: Fed[Double] = 1e-8,
    lazy_mode: bool = False,
    min_row_size_to_use_multithread: Long = 1000,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
) -> tuple[Tensor, ...]:
    return adamw.kernel(**locals())


@adam.dims
@adamw.dims
def _(
    param: Shaped,
    grad: Shaped,
    moment1: Shaped,
    moment2: Shaped,
    moment2_max: Shaped | None,
    beta1_pow: Shaped,
    beta2_pow: Shaped,
    master_param: Shaped | None,
    *,
    amsgrad: bool,
) -> Dims:
    require(moment2_max or not amsgrad, "amsgrad needs moment2_max")
    same_dims(param, grad, moment1, moment2, moment2_max, master_param)
    return Dims(*_updated(param, moment1, moment2, moment2_max, beta1_pow, beta2_pow, master_param))
