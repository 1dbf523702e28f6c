"""The runs of a check: its own data as the program declares it, and in float64 that and harder data."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..analysis.training_step import BAD_STEPS, GOOD_STEPS, LOSS_SCALE
from ..dialects.interface import Interface, Variable
from ..dialects.ps.job import interface_of
from ..dialects.types import DYNAMIC, is_float
from ..runtime.rank import Tensors
from ..runtime.runner import run
from ..runtime.shards import conformed
from .outcomes import STATE, Outcome
from .samples import LEARNING_RATE, is_fraction, is_learning_rate
from .widening import widest

_OTHER_BATCH_SIZES = (5, 3)
_LARGE = 16
"""Enough to pass the usual bounds of activations and clips, and too little to overflow."""
Runner = Callable[[ModuleOp, Mapping[str, np.ndarray], Mapping[str, np.ndarray], int | None, bool], Tensors]
"""From a program, its inputs, its state, the steps and whether it is in float64, to the outputs of `run`."""


@dataclass(frozen=True)
class Trial:
    inputs: Mapping[str, np.ndarray]
    params: Mapping[str, np.ndarray]
    is_wide: bool = False
    condition: str = ""
    """How a message tells it from the check's own data."""
    runner: Runner | None = None
    """Runs in place of the simulator."""

    def run(self, module: ModuleOp, steps: int | None, weights: Mapping[str, np.ndarray] = {}) -> Outcome:
        """`weights` replace the trial's."""
        params = {**self.params, **weights}
        if self.runner:
            outputs = self.runner(module, self.inputs, params, steps, self.is_wide)
        else:
            outputs = run(module, self.inputs, params, steps=steps).outputs
        state = interface_of(module).state
        known = {name: variable for name, variable in state.items() if variable.value_in(params) is not None}
        first = {STATE + name: value for name, value in conformed(known, params, "parameter", "params").items()}
        sources = {STATE + name: STATE + _source(name, state) for name in state}
        return Outcome(outputs, first, sources)

    def run_without_overflow(
        self, module: ModuleOp, steps: int | None, weights: Mapping[str, np.ndarray] = {}
    ) -> tuple["Trial", Outcome]:
        """A step that overflows is skipped, and training goes on at a lower loss scale. So does the check."""
        outcome = self.run(module, steps, weights)
        scale = outcome.first.get(STATE + LOSS_SCALE)
        if scale is None or scale.max() <= 1 or not _has_overflowed(outcome):
            return self, outcome
        lower = replace(self, params={**self.params, LOSS_SCALE: scale / 16})
        return lower.run_without_overflow(module, steps, weights)

    def nudged(self, seed: int, eps: float) -> "Trial":
        inputs, params = _nudged(self.inputs, seed, eps), _nudged(self.params, seed, eps)
        return replace(self, inputs=inputs, params=params)


def _has_overflowed(outcome: Outcome) -> bool:
    scale, bad_steps = STATE + LOSS_SCALE, STATE + BAD_STEPS
    if scale not in outcome.outputs or bad_steps not in outcome.outputs:
        return False
    return bool(outcome.outputs[bad_steps].any() or (outcome.outputs[scale] < outcome.first[scale]).any())


def rescaled_state(before: Outcome, after: Outcome) -> set[str]:
    """The state of loss scaling, if the check had to lower the scale between the two runs."""
    scales = [outcome.first.get(STATE + LOSS_SCALE) for outcome in (before, after)]
    if scales[0] is None or scales[1] is None or np.array_equal(scales[0], scales[1]):
        return set()
    return {STATE + name for name in (LOSS_SCALE, GOOD_STEPS, BAD_STEPS)}


def _source(name: str, state: Mapping[str, Variable]) -> str:
    while name in state and state[name].is_added and state[name].op["initial_from"]:
        name = state[name].op["initial_from"]
    return name


def _nudged(tensors: Mapping[str, np.ndarray], seed: int, eps: float) -> Tensors:
    """Each float moved by a share `eps`. The direction follows from the value, so that ties stay ties."""
    moved = dict(tensors)
    for name, value in tensors.items():
        if is_float(value.dtype):
            wide = value.astype(widest(value.dtype))
            direction = np.sin(np.frexp(np.nan_to_num(np.real(wide)))[0] * (1e6 + 1e3 * seed))
            moved[name] = np.asarray(wide * (1 + eps * np.sign(direction)))
    return moved


def wide_trials(own: Trial, interface: Interface) -> Iterator[Trial]:
    """The first has the check's own data. The program may not accept the others."""
    wide = Trial(own.inputs, _with_learning_rates(own.params, interface), is_wide=True)
    yield wide
    seen = [_shapes(own.inputs)]
    for condition, inputs in _other_sizes(own.inputs, interface):
        if _shapes(inputs) not in seen:
            seen.append(_shapes(inputs))
            yield replace(wide, inputs=inputs, condition=condition)
    if hostile := _hostile(own.inputs, interface):
        yield replace(wide, inputs={**own.inputs, **hostile}, condition="with large, tied and zero inputs")


def _with_learning_rates(params: Mapping[str, np.ndarray], interface: Interface) -> Tensors:
    """A warm-up starts at 0, where every update is right."""
    found = dict(params)
    for name, variable in interface.state.items():
        if name in params and not np.any(params[name]) and is_learning_rate(variable):
            found[name] = np.full_like(params[name], LEARNING_RATE)
    return found


def _shapes(inputs: Mapping[str, np.ndarray]) -> list[tuple[int, ...]]:
    return [value.shape for value in inputs.values()]


def _other_sizes(inputs: Mapping[str, np.ndarray], interface: Interface) -> Iterator[tuple[str, Tensors]]:
    def resized(size: int, only_batch: bool) -> Tensors:
        found = dict(inputs)
        for name, variable in interface.inputs.items():
            for axis, declared in enumerate(variable.meta.shape[:1] if only_batch else variable.meta.shape):
                if declared == DYNAMIC and found[name].size:
                    found[name] = found[name].take(range(size), axis, mode="wrap")
        return found

    yield "with a batch of 1", resized(1, only_batch=True)
    yield "with every dynamic size 1", resized(1, only_batch=False)
    present = {len(value) for value in inputs.values() if value.ndim}
    other = next((size for size in _OTHER_BATCH_SIZES if size not in present), _OTHER_BATCH_SIZES[0])
    yield f"with a batch of {other}", resized(other, only_batch=True)


def _hostile(inputs: Mapping[str, np.ndarray], interface: Interface) -> Tensors:
    """Half of the elements rounded to whole numbers, which makes ties and zeros, and a quarter made large."""
    found: Tensors = {}
    for name, variable in interface.inputs.items():
        value = inputs[name]
        if is_float(value.dtype) and value.size > 1 and not is_fraction(variable):
            draw = np.random.default_rng(zlib.crc32(name.encode())).random(value.shape)
            wide = value.astype(widest(value.dtype))
            found[name] = np.select([draw < 0.5, draw < 0.75], [wide.round(), wide * _LARGE], wide)
    return found
