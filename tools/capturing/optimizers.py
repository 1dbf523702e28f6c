"""Make a forward program the step that one of Paddle's optimizers takes in dynamic mode."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ...dialects.autodiff import NoGradient
from ...dialects.errors import PirkitError
from ...dialects.ir.builder import Symbol
from ...pir import optimizer as ours
from ...pir.objects.graph import Operation, Value
from ...pir.training.backward import append_backward
from .tracing import LOSS, Traced

_KINDS = [name for name in ours.__all__ if name in paddle.optimizer.__all__ and name != "Optimizer"]
_HANDLED_APART = ("learning_rate", "parameters", "weight_decay", "grad_clip")
_NUMBERING = re.compile(r"(_fp32_master_\d+)|_\d+$")


def _kind(optimizer: Any) -> str:
    kind = type(optimizer)
    if kind.__name__ not in _KINDS or kind is not getattr(paddle.optimizer, kind.__name__):
        raise PirkitError(f"capture: cannot capture the optimizer {kind.__name__}; use Paddle's {', '.join(_KINDS)}")
    return kind.__name__


def _clip(clip: Any) -> Any:
    if clip is None:
        return None
    if type(clip) is paddle.nn.ClipGradByValue:
        return ours.ClipGradByValue(clip.max, clip.min)
    if type(clip) in (paddle.nn.ClipGradByGlobalNorm, paddle.nn.ClipGradByNorm):
        return getattr(ours, type(clip).__name__)(clip.clip_norm)
    known = "ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue"
    raise PirkitError(f"capture: cannot capture the clipping {type(clip).__name__}; use Paddle's {known}")


def _setting(optimizer: Any, group: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """A step leaves the last group's settings in the attributes, so they are asked last."""
    attributes = vars(optimizer)
    places = ((group, name), (optimizer._default_dict, name), (attributes, f"_{name}"), (attributes, name))
    found = next((table[key] for table, key in places if key in table), default)
    return float(found) if isinstance(found, paddle.Tensor) else found


def _regularizer(optimizer: Any, group: Mapping[str, Any], parameter: Any) -> Any:
    found = getattr(parameter, "regularizer", None) or optimizer.regularization
    if found is None:
        is_in_kernel = _setting(optimizer, group, "regularization_method") == "l2_decay"
        return ours.L2Decay(_setting(optimizer, group, "regularization_coeff")) if is_in_kernel else None
    if type(found) not in (paddle.regularizer.L1Decay, paddle.regularizer.L2Decay):
        raise PirkitError(f"capture: cannot capture the regularizer {type(found).__name__}; use L1Decay or L2Decay")
    return getattr(ours, type(found).__name__)(found._coeff)


def _for_parameter(optimizer: Any, group: Mapping[str, Any], parameter: Any) -> ours.Optimizer:
    """Our optimizer of the same kind, with what Paddle's would use for this one parameter."""
    kind = getattr(ours, _kind(optimizer))
    options: dict[str, Any] = {}
    for name, declared in inspect.signature(kind).parameters.items():
        if name in _HANDLED_APART:
            continue
        options[name] = _setting(optimizer, group, name, declared.default)
        if callable(options[name]):
            answer = options[name](parameter.name if name == "apply_decay_param_fun" else parameter)
            options[name] = lambda _, answer=answer: answer
    regularizer = _regularizer(optimizer, group, parameter)
    decay = _setting(optimizer, group, "weight_decay") if kind is ours.AdamW else regularizer
    is_taken = "weight_decay" in inspect.signature(kind).parameters
    made = kind(0.0, **options, **({"weight_decay": decay} if is_taken else {}))
    if kind is ours.AdamW or not is_taken:
        made._decay = regularizer
    made._multi_precision = getattr(optimizer, "_multi_precision", False)
    return made


class _Groups(ours.Optimizer):
    """One learning rate for all groups. As in Paddle, each group is clipped by itself."""

    def __init__(self, optimizer: Any, tensors: Mapping[str, Any]) -> None:
        super().__init__(float(optimizer.get_lr()))
        self.optimizer = optimizer
        self.tensors = tensors
        self.group: Mapping[str, Any] = {}
        self.rates: dict[np.dtype, Symbol] = {}

    def apply_group(self, group: Mapping[str, Any], pairs: Sequence[tuple[Value, Value | None]]) -> None:
        self.group = group
        self._clip = _clip(group.get("grad_clip", self.optimizer._grad_clip))
        self.apply_gradients(pairs)

    def _rates(self, builder: Any, dtypes: Sequence[np.dtype]) -> dict[np.dtype, Symbol]:
        if missing := [dtype for dtype in dtypes if dtype not in self.rates]:
            self.rates |= super()._rates(builder, missing)
        return self.rates

    def _update(self, builder: Any, own: Any, gradient: Symbol, rate: Symbol) -> None:
        parameter = self.tensors[own.name]
        ratio = float(getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0))
        scaled = rate if ratio == 1 else rate * ratio
        _for_parameter(self.optimizer, self.group, parameter)._update(builder, own, gradient, scaled)


def _groups(optimizer: Any) -> list[Mapping[str, Any]]:
    groups = optimizer._param_groups
    return groups if groups and isinstance(groups[0], dict) else [{"params": groups}]


def add_training(traced: Traced, optimizer: Any) -> None:
    """Add the backward pass and the updates, for the optimizer's parameters that are not frozen."""
    _kind(optimizer)
    program = traced.program
    variables = program._interface()
    names = {id(tensor): name for name, tensor in traced.tensors.items() if not tensor.stop_gradient}
    groups = [(group, [names[id(p)] for p in group["params"] if id(p) in names]) for group in _groups(optimizer)]
    trained = list(dict.fromkeys(name for _, members in groups for name in members))
    for name in trained:
        if not getattr(traced.tensors[name], "need_clip", True):
            Operation(variables.state[name].op).set_attr("need_clip", False)
    try:
        pairs = dict(zip(trained, append_backward(Value(variables.fetches[LOSS].value), trained)))
    except NoGradient as error:
        raise PirkitError(f"capture: {error}; write it in other ops, or detach() its result") from None
    if all(gradient is None for _, gradient in pairs.values()):
        raise PirkitError("capture: the loss depends on none of the optimizer's parameters that are not frozen")
    updater = _Groups(optimizer, traced.tensors)
    for group, members in groups:
        reached = [pairs[name] for name in dict.fromkeys(members) if pairs[name][1] is not None]
        if reached:
            updater.apply_group(group, reached)


def optimizer_state(traced: Traced, optimizer: Any) -> dict[str, Any]:
    """What the optimizer has gathered or loaded, by the program's names."""
    saved = dict(optimizer.state_dict())
    saved.pop("LR_Scheduler", None)
    masters = saved.pop("master_weights", {})
    places = {tensor.name: name for name, tensor in traced.tensors.items()}
    found = {f"{places[name]}_fp32_master_0": tensor for name, tensor in masters.items() if name in places}
    own = {parameter.name for group in _groups(optimizer) for parameter in group["params"]}
    prefix = f"{optimizer._name}_" if optimizer._name else ""
    for key, tensor in saved.items():
        plain = _NUMBERING.sub("", key)
        owners = (plain[:at] for at in reversed(range(len(plain))) if plain[at] == "_" and plain[:at] in own)
        owner = next(owners, None)
        if owner is None:
            raise PirkitError(f"capture: the optimizer's state {key!r} belongs to none of its parameters")
        if owner in places:
            found[f"{places[owner]}_{plain[len(owner) + 1 :].removeprefix(prefix)}_0"] = tensor
    return found
