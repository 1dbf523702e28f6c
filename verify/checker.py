"""Run a program after each pass, and compare every fetch and the update of all state with the run before."""

import contextlib
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..analysis.cost.step import merged_steps
from ..dialects.dist.program import mesh_of
from ..dialects.errors import PirkitError, PirkitWarning
from ..dialects.interface import Interface, stored_state
from ..dialects.ir.places import place
from ..dialects.ir.program import functions
from ..dialects.ps.job import interface_of
from ..dialects.types import finfo, is_float
from ..formats.limits import memory_bytes, show_bytes
from ..formats.mlir.text import print_mlir
from ..formats.programs import AnyProgram, module_of, open_program, weights_of, weights_with
from ..runtime.comparison import ROUNDING, unit_of
from ..runtime.interpreter import CannotRun
from ..runtime.live import MAX_RANKS
from ..runtime.rank import Tensors
from ..runtime.shards import conformed
from .merging import has_dropout, repeated, written_on_every_step
from .outcomes import Noise, Outcome, Tolerance, first_difference, paired_results
from .precision import COARSE, kinds_of_state, makes_choices, tolerance_of
from .samples import DYNAMIC_SIZES, sample, sampled_shape
from .trials import Runner, Trial, rescaled_state, wide_trials
from .widening import in_float64, with_single_rounding

MAX_SAMPLED_BYTES = 4 << 30
MAX_STEPS = 256
_SINGLE = np.dtype("float32")
_WIDE_SHARE = 1e-6
"""Attributes are float32 even in a float64 program, so two spellings of a constant differ by about 1e-7."""
_WIDE_COPIES = 12
"""Runs in float64 hold about half this many copies of the state, and may take half of the machine's memory."""
_NOISE_RUNS = 3


class CheckFailed(PirkitError):
    """A pass changed a result."""


class NotChecked(PirkitError):
    """The program cannot be run, so nothing is known. This is never a pass."""


@dataclass
class _Form:
    """The program at one point of the pipeline."""

    module: ModuleOp

    @cached_property
    def text(self) -> str:
        return print_mlir(self.module)

    @cached_property
    def widened(self) -> ModuleOp:
        return in_float64(self.module)

    def module_for(self, trial: Trial) -> ModuleOp:
        return self.widened if trial.is_wide else self.module


@dataclass(frozen=True)
class Promise:
    """What a rewrite says of its results; `passes.Pass` explains the fields."""

    name: str
    tolerance: float = ROUNDING
    only_rounds: bool = False
    prunes_results: bool = False
    steps_per_update: int | None = 1

    @property
    def approximates(self) -> bool:
        return self.tolerance > ROUNDING and not self.only_rounds


class Checker:
    """Runs a program, and compares the results of each later form of it with those before.

    Tensors that are not given are drawn from the seed. A program that writes state runs for two updates.
    A `pir.Program` or a path brings its own weights, which `params` override.
    """

    def __init__(
        self,
        program: AnyProgram,
        inputs: Mapping[str, np.ndarray] | None = None,
        params: Mapping[str, np.ndarray] | None = None,
        seed: int = 0,
    ) -> None:
        program = open_program(program)
        module, weights = module_of(program), weights_with(program, params)
        interface = interface_of(module)
        _expect_checkable(module, interface)

        stored = stored_state(interface.state)
        missing = {} if params is not None else {name: stored[name] for name in stored if name not in weights}
        is_seeded = inputs is None or bool(missing)
        if is_seeded and (size := _bytes_of(interface)) > MAX_SAMPLED_BYTES:
            raise NotChecked(f"{place(module)}: not checked: its inputs and state take {size >> 20} MiB")
        self.params = {name: sample(variable, True, seed) for name, variable in missing.items()}
        self.params |= weights
        self.steps = 2 * merged_steps(module) if interface.writes else None
        if (self.steps or 0) > MAX_STEPS:
            raise NotChecked(f"{place(module)}: not checked: two updates take more than {MAX_STEPS} steps")

        self._form = _Form(module.clone())
        self._kinds = kinds_of_state(module)
        self._coarsest = tolerance_of(module)
        """Once precision is low, every later reordering rounds as coarsely."""
        self._steps_per_update = 1
        self._ignored: set[str] = set()
        self._trials: list[Trial] = []
        self._outcomes: list[Outcome] = []
        self._start(interface, inputs, seed)
        self.inputs = self._trials[0].inputs
        if is_seeded:
            _expect_numbers(module, self.expected)
        self._start_wide(interface)

    @property
    def expected(self) -> Tensors:
        """The latest results on the check's own data."""
        return self._outcomes[0].outputs

    def check_pass(self, step: Any, program: AnyProgram) -> None:
        """Hold a pass to what it declares. This is the form that `after_each` takes."""
        module = module_of(program)
        # xDSL's own passes declare nothing.
        promise = Promise(**{key: getattr(step, key, default) for key, default in vars(Promise("")).items()})
        try:
            self._hold(module, promise)
        except CheckFailed as failure:
            has_run = failure.__cause__ is None
            if has_run and hasattr(step, "why_unequal") and (reason := step.why_unequal(module)):
                raise NotChecked(f"not checked: results differ after {step.name}, as they may: {reason}") from None
            raise

    def check(self, program: AnyProgram, after: str, tolerance: float = ROUNDING, may_prune: bool = False) -> None:
        """Raises `CheckFailed`, naming the pass and the first fetch or state that differs."""
        self._hold(module_of(program), Promise(after, tolerance, prunes_results=may_prune))

    def _check_runner(self, name: str, runner: Runner, is_compared: bool = True) -> None:
        """Hold another way to run the latest form, such as the files that are written from it, to the simulator."""
        promise = Promise(name)
        for trial, before in zip(self._trials, self._outcomes):
            _, after = self._run_after(self._form, replace(trial, runner=runner), promise, {})
            if is_compared:
                self._compare(trial, before, after, promise, self._step_count)

    def _start(self, interface: Interface, given: Mapping[str, np.ndarray] | None, seed: int) -> None:
        """Seeded inputs take the first dynamic sizes that the program accepts."""
        errors: list[PirkitError] = []
        for sizes in DYNAMIC_SIZES if given is None else DYNAMIC_SIZES[:1]:
            inputs = given
            if inputs is None:
                inputs = {name: sample(variable, False, seed, sizes) for name, variable in interface.inputs.items()}
            try:
                trial = Trial(
                    conformed(interface.inputs, inputs, "input", "inputs"), _as_stored(self.params, interface)
                )
                trial, outcome = trial.run_without_overflow(self._form.module, self.steps)
            except PirkitError as error:
                errors.append(error)
                continue
            self._trials, self._outcomes = [trial], [outcome]
            return
        raise NotChecked(f"not checked: the program does not run before any pass: {errors[0]}") from errors[0]

    def _start_wide(self, interface: Interface) -> None:
        obstacle = None
        if (size := _WIDE_COPIES * _bytes_of(interface, itemsize=8)) > memory_bytes():
            obstacle = f"it needs a machine of {show_bytes(size)}"
        for trial in wide_trials(self._trials[0], interface) if obstacle is None else ():
            try:
                outcome = trial.run(self._form.widened, self.steps)
            except PirkitError as error:
                if not trial.condition:
                    obstacle = str(error)
                    break
                continue
            if not trial.condition or _is_finite(outcome.outputs):
                self._trials.append(trial)
                self._outcomes.append(outcome)
        if obstacle is not None:
            message = f"the check does not run in float64, so it may miss an error below rounding: {obstacle}"
            warnings.warn(f"{place(self._form.module)}: {message}", PirkitWarning, stacklevel=3)

    def _hold(self, module: ModuleOp, promise: Promise, weights: Mapping[str, np.ndarray] = {}) -> None:
        form = _Form(module.clone())
        if form.text == self._form.text and not weights:
            return
        _expect_few_ranks(module)
        steps_before = self._step_count
        if promise.steps_per_update != 1:
            self._expect_merged_steps(module, promise)
        self._coarsest = max(self._coarsest, promise.tolerance)

        trials: list[Trial] = []
        outcomes: list[Outcome] = []
        for trial, before in zip(self._trials, self._outcomes):
            trial, after = self._run_after(form, trial, promise, weights)
            trials.append(trial)
            outcomes.append(after)
            if not trial.is_wide and self._may_choose_otherwise(module, promise) and _is_finite(after.outputs):
                continue
            if not (trial.is_wide and promise.approximates):
                self._compare(trial, before, after, promise, steps_before)
        self._form, self._trials, self._outcomes = form, trials, outcomes

    def _may_choose_otherwise(self, module: ModuleOp, promise: Promise) -> bool:
        """In 16 bits a near tie may pick another expert or box, which is no fault. The runs in float64 then decide."""
        is_decided_in_float64 = len(self._trials) > 1 and not promise.approximates
        return self._coarsest >= COARSE and is_decided_in_float64 and makes_choices(module)

    @property
    def _step_count(self) -> int | None:
        return self.steps and self.steps * self._steps_per_update

    def _run_after(
        self, form: _Form, trial: Trial, promise: Promise, weights: Mapping[str, np.ndarray]
    ) -> tuple[Trial, Outcome]:
        try:
            return trial.run_without_overflow(form.module_for(trial), self._step_count, weights)
        except CannotRun as error:
            raise NotChecked(f"not checked: after {promise.name} the program cannot run here: {error}") from error
        except PirkitError as error:
            condition = f" {trial.condition}".rstrip()
            message = f"check failed: after {promise.name} the program does not run{condition}: {error}"
            raise CheckFailed(message) from error

    def _compare(self, trial: Trial, before: Outcome, after: Outcome, promise: Promise, steps: int | None) -> None:
        pairs, removed = paired_results(repeated(before, promise.steps_per_update or 1), after)
        if removed and not promise.prunes_results:
            raise CheckFailed(f"check failed: {promise.name} removes {removed[0]}")
        ignored = self._ignored | rescaled_state(before, after)
        pairs = [pair for pair in pairs if pair.name not in ignored]
        tolerance = self._tolerance(trial, promise)
        found = first_difference(pairs, tolerance, Noise())
        if found and tolerance.share != 0:
            found = first_difference(pairs, tolerance, self._noise(trial, before, steps))
        if found:
            condition = f"{trial.condition}, " if trial.condition else ""
            raise CheckFailed(f"check failed: {condition}{promise.name} changes {found}")

    def _tolerance(self, trial: Trial, promise: Promise) -> Tolerance:
        if trial.is_wide:
            return Tolerance(_WIDE_SHARE)
        if not promise.tolerance:
            return Tolerance(0.0, compares_updates=False)
        if self._coarsest >= COARSE:
            return Tolerance(self._coarsest * unit_of(_SINGLE), kinds=self._kinds)
        share = None if promise.tolerance == ROUNDING else promise.tolerance * unit_of(_SINGLE)
        is_alone = promise.approximates or len(self._trials) == 1
        return Tolerance(share, compares_updates=is_alone)

    def _noise(self, trial: Trial, before: Outcome, steps: int | None) -> Noise:
        """From runs of the earlier form, whose data is disturbed as much as the program's precision allows."""
        module = with_single_rounding(self._form.widened) if trial.is_wide else self._form.module
        eps = float(finfo(_SINGLE).eps)
        if self._coarsest >= COARSE and not trial.is_wide:
            eps = min(self._coarsest * unit_of(_SINGLE) / 10, float(finfo("bfloat16").eps))
        outcomes: list[Outcome] = []
        for seed in range(_NOISE_RUNS):
            with contextlib.suppress(PirkitError):
                outcomes.append(trial.nudged(seed, eps).run(module, steps))
        return Noise.between(before, outcomes)

    def _expect_merged_steps(self, module: ModuleOp, promise: Promise) -> None:
        count = promise.steps_per_update
        if count is None or self.steps is None or has_dropout(module):
            raise NotChecked(f"not checked: {promise.name} has no equal here, with a sum of gradients or with dropout")
        if self.steps * self._steps_per_update * count > MAX_STEPS:
            raise NotChecked(f"not checked: two updates after {promise.name} take more than {MAX_STEPS} steps")
        self._ignored |= written_on_every_step(self._form.module)
        self._steps_per_update *= count


def check_programs(
    before: AnyProgram,
    after: AnyProgram,
    inputs: Mapping[str, np.ndarray] | None = None,
    params: Mapping[str, np.ndarray] | None = None,
    name: str = "the second program",
) -> int:
    """The check for two programs, where no pass says what to expect. Gives the number of results compared.

    Without `params`, each program runs on its own weights, and the second on the first's where it has none.
    """
    checker = Checker(before, inputs, params)
    after = open_program(after)
    module = module_of(after)
    steps, earlier_steps = merged_steps(module), merged_steps(checker._form.module)
    if steps % earlier_steps:
        raise NotChecked(f"not checked: {name} updates every {steps} steps, and the first every {earlier_steps}")
    promise = Promise(name, tolerance_of(module), only_rounds=True, steps_per_update=steps // earlier_steps)
    own = weights_of(after) if params is None else {}
    differing = {key: value for key, value in own.items() if not _is_rounded(value, checker.params.get(key))}
    checker._hold(module, promise, differing)
    return len(checker.expected)


def _is_rounded(value: np.ndarray, source: np.ndarray | None) -> bool:
    return source is not None and np.array_equal(source.astype(value.dtype), value)


def _as_stored(params: Mapping[str, np.ndarray], interface: Interface) -> Tensors:
    """In the program's dtypes, so that its form in float64 starts from the same numbers."""
    given = {name: variable for name, variable in interface.state.items() if name in params}
    return {**params, **conformed(given, params, "parameter", "params")}


def _bytes_of(interface: Interface, itemsize: int = 0) -> int:
    variables = (interface.inputs | interface.state).values()
    return sum(math.prod(sampled_shape(v)) * (itemsize or v.meta.dtype.itemsize) for v in variables)


def _expect_checkable(module: ModuleOp, interface: Interface) -> None:
    if not interface.fetches and not interface.writes:
        raise NotChecked(f"{place(module)}: not checked: the program fetches nothing and writes no state")
    _expect_few_ranks(module)


def _expect_few_ranks(module: ModuleOp) -> None:
    for function in functions(module):
        if (ranks := mesh_of(function).size) > MAX_RANKS:
            raise NotChecked(f"{place(module)}: not checked: it has {ranks} ranks, and at most {MAX_RANKS} can run")


def _expect_numbers(module: ModuleOp, results: Tensors) -> None:
    for name, value in results.items():
        if is_float(value.dtype) and value.size and np.isnan(value).all():
            raise NotChecked(f"{place(module)}: not checked: seeded inputs make {name} NaN; give --inputs and --params")


def _is_finite(results: Tensors) -> bool:
    return all(np.isfinite(value).all() for value in results.values())
