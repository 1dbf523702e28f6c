"""Optimizers, with the arguments and the state of those in `paddle.optimizer`. `minimize(loss)` adds their ops."""

from collections.abc import Callable, Mapping
from typing import Any

from ..dialects.define.definition import pd
from ..dialects.ir.builder import Symbol
from .objects.graph import Value
from .training.clipping import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue, L1Decay, L2Decay
from .training.updates import Accumulator, Clip, Decay, Optimizer, Parameters, Rate, require

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "L1Decay",
    "L2Decay",
    "Lamb",
    "Momentum",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSProp",
]

_MOMENTS = {name: Accumulator(name) for name in ("moment1", "moment2")}


def _betas(beta1: float, beta2: float, epsilon: float) -> dict[str, Any]:
    betas = {"beta1": require("beta1", beta1, 0, 1), "beta2": require("beta2", beta2, 0, 1)}
    return {**betas, "epsilon": require("epsilon", epsilon, 0)}


def _powers(**betas: float) -> dict[str, Accumulator]:
    return {f"{name}_pow": Accumulator(f"{name}_pow_acc", beta, is_scalar=True) for name, beta in betas.items()}


class SGD(Optimizer):
    """Step against the gradient."""

    op = pd.sgd


class Momentum(Optimizer):
    """Step along a decaying sum of the gradients."""

    op, accumulators = pd.momentum, {"velocity": Accumulator("velocity")}

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        momentum: float = 0.9,
        parameters: Parameters = None,
        use_nesterov: bool = False,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, multi_precision)
        self.settings = {"mu": require("momentum", momentum, 0), "use_nesterov": use_nesterov}
        self.settings["rescale_grad"] = rescale_grad
        if isinstance(self._decay, L2Decay):
            self.settings |= {"regularization_method": "l2_decay", "regularization_coeff": self._decay.coeff}
            self._decay = None


class Adam(Optimizer):
    """Step along the gradient's running mean, divided by the root of its running mean square."""

    op = pd.adam

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        *,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, multi_precision)
        self.settings = {**_betas(beta1, beta2, epsilon), "lazy_mode": lazy_mode, "amsgrad": amsgrad}
        largest = {"moment2_max": Accumulator("moment2_max")} if amsgrad else {}
        self.accumulators = _MOMENTS | largest | _powers(beta1=beta1, beta2=beta2)


class AdamW(Adam):
    """Adam, with a weight decay that bypasses the moments. It applies where `apply_decay_param_fun(name)` is true."""

    op = pd.adamw

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: float = 0.01,
        *,
        lr_ratio: Callable[[Value], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Clip = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
    ) -> None:
        options = {"lazy_mode": lazy_mode, "multi_precision": multi_precision, "amsgrad": amsgrad}
        super().__init__(learning_rate, beta1, beta2, epsilon, parameters, None, grad_clip, **options)
        self.settings["coeff"] = require("weight_decay", weight_decay, 0)
        self._ratio, self._decays = lr_ratio or (lambda _: 1.0), apply_decay_param_fun or (lambda _: True)

    def _attributes(self, parameter: Value) -> dict[str, Any]:
        return self.settings | {"lr_ratio": self._ratio(parameter), "with_decay": bool(self._decays(parameter.name))}


class Adamax(Optimizer):
    """Adam, with a decaying maximum in place of the mean square."""

    op = pd.adamax

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip)
        self.settings = _betas(beta1, beta2, epsilon)
        self.accumulators = {name: Accumulator(name) for name in ("moment", "inf_norm")} | _powers(beta1=beta1)

    def _other_updates(self, operands: Mapping[str, Symbol]) -> dict[str, Symbol]:
        return {"beta1_pow": operands["beta1_pow"] * self.settings["beta1"]}


class NAdam(Optimizer):
    """Adam with Nesterov's momentum."""

    op = pd.nadam
    accumulators = _MOMENTS | {name: Accumulator(name, 1) for name in ("momentum_decay_pow", "beta2_pow", "mu_product")}

    def __init__(
        self,
        learning_rate: Rate = 0.002,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        momentum_decay: float = 0.004,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip)
        self.settings = _betas(beta1, beta2, epsilon) | {"momentum_decay": require("momentum_decay", momentum_decay, 0)}


class RAdam(Optimizer):
    """Adam that trusts its mean square only once it has seen enough steps."""

    op = pd.radam
    accumulators = _MOMENTS | {name: Accumulator(name, 1) for name in ("beta1_pow", "beta2_pow", "rho")}

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip)
        self.settings = _betas(beta1, beta2, epsilon)


class Lamb(Optimizer):
    """Adam whose step for each parameter is scaled to that parameter's norm."""

    op = pd.lamb

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameters: Parameters = None,
        grad_clip: Clip = None,
        exclude_from_weight_decay_fn: Callable[[Value], bool] | None = None,
        multi_precision: bool = False,
        always_adapt: bool = False,
    ) -> None:
        super().__init__(learning_rate, parameters, None, grad_clip, multi_precision)
        self.settings = _betas(beta1, beta2, epsilon) | {"always_adapt": always_adapt}
        self.settings["weight_decay"] = require("lamb_weight_decay", lamb_weight_decay, 0)
        self.accumulators = _MOMENTS | _powers(beta1=beta1, beta2=beta2)
        self._is_excluded = exclude_from_weight_decay_fn or (lambda _: False)

    def _attributes(self, parameter: Value) -> dict[str, Any]:
        return self.settings | ({"weight_decay": 0.0} if self._is_excluded(parameter) else {})


class Adagrad(Optimizer):
    """Divide each step by the root of the sum of all squared gradients."""

    op = pd.adagrad

    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        *,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip)
        self.settings = {"epsilon": require("epsilon", epsilon, 0)}
        initial = require("initial_accumulator_value", initial_accumulator_value, 0)
        self.accumulators = {"moment": Accumulator("moment", initial)}


class Adadelta(Optimizer):
    """Scale each step by the ratio of the running sizes of the steps and the gradients."""

    op = pd.adadelta
    accumulators = {name: Accumulator(f"_{name}") for name in ("avg_squared_grad", "avg_squared_update")}

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip)
        self.settings = {"epsilon": require("epsilon", epsilon, 0), "rho": require("rho", rho, 0, 1)}


class RMSProp(Optimizer):
    """Divide each step by the root of the gradient's running mean square."""

    op = pd.rmsprop
    accumulators = {"moment": Accumulator("momentum")} | {n: Accumulator(n) for n in ("mean_square", "mean_grad")}

    def __init__(
        self,
        learning_rate: Rate,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip)
        self.settings = {"decay": require("rho", rho, 0, 1), "epsilon": require("epsilon", epsilon, 0)}
        self.settings |= {"momentum": require("momentum", momentum, 0), "centered": centered}
