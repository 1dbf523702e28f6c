"""Run a program after each pass, and compare every fetch and all state with the run before."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..dialects.define.definition import pd
from ..dialects.errors import PirkitError
from ..dialects.interface import Interface
from ..dialects.ir.control_flow import IfOp
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.places import place
from ..dialects.ps.job import interface_of
from ..dialects.types import is_float, product
from ..formats.programs import AnyProgram, module_of, open_program, weights_of
from ..runtime.comparison import ROUNDING, difference, nudged, sensitivity
from ..runtime.rank import Tensors
from ..runtime.runner import run
from .coarse import COARSE, coarse_difference
from .samples import readers_of, sample, sampled_shape

MAX_SAMPLED_BYTES = 4 << 30
_STATE = "state/"


class CheckFailed(PirkitError):
    """A pass changed a result."""


class NotChecked(PirkitError):
    """The program cannot be run, so nothing is known. This is never a pass."""


class _Pair(NamedTuple):
    """One result of two runs. None means that the run does not give it."""

    name: str
    before: np.ndarray | None
    after: np.ndarray | None


def _expect_small(module: ModuleOp, interface: Interface) -> None:
    variables = (interface.inputs | interface.state).values()
    size = sum(product(sampled_shape(variable)) * variable.meta.dtype.itemsize for variable in variables)
    if size > MAX_SAMPLED_BYTES:
        raise NotChecked(f"{place(module)}: not checked: its inputs and state take {size >> 20} MiB")


def _expect_numbers(module: ModuleOp, results: Tensors) -> None:
    for name, value in results.items():
        if is_float(value.dtype) and value.size and np.isnan(value).all():
            raise NotChecked(f"{place(module)}: not checked: seeded inputs make {name} NaN; give --inputs and --params")


def _has_dropout(module: ModuleOp) -> bool:
    return any(isinstance(op, DefinedOp) and op.DEFINITION is pd.dropout and not op["is_test"] for op in module.walk())


class Checker:
    """Runs a program, and compares the results of each later form of it with those before.

    Tensors that are not given are drawn from the seed. A program that writes state runs for two steps.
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
        module, weights = module_of(program), weights_of(program)
        interface = interface_of(module)
        if not interface.fetches and not interface.writes:
            raise NotChecked(f"{place(module)}: not checked: the program fetches nothing and writes no state")

        stored = {name: variable for name, variable in interface.state.items() if not variable.is_added}
        missing = {} if params is not None else {name: stored[name] for name in stored if name not in weights}
        is_seeded = inputs is None or bool(missing)
        if is_seeded:
            _expect_small(module, interface)
        if inputs is None:
            inputs = {name: sample(variable, False, seed) for name, variable in interface.inputs.items()}
        self.inputs = inputs
        self.params = {name: sample(variable, True, seed) for name, variable in missing.items()}
        self.params |= {**weights, **(params or {})}
        self.steps = 2 if interface.writes else None

        self._original = module.clone()
        self._steps_per_update = 1
        self._ignored: set[str] = set()
        self._coarsest = ROUNDING
        """Once a pass has lowered the precision, every later reordering rounds as coarsely."""
        try:
            self.expected = self._run(module)
        except PirkitError as error:
            raise NotChecked(f"not checked: the program does not run before any pass: {error}") from error
        if is_seeded:
            _expect_numbers(module, self.expected)

    def check_pass(self, step: Any, program: AnyProgram) -> None:
        """Hold a pass to what it declares. This is the form that `after_each` takes."""
        module = module_of(program)
        # xDSL's own passes declare nothing.
        steps_per_update = getattr(step, "steps_per_update", 1)
        tolerance = getattr(step, "tolerance", ROUNDING)
        may_prune = getattr(step, "prunes_results", False)
        if steps_per_update != 1:
            self._expect_merged_steps(module, step.name, steps_per_update)
        try:
            self.check(module, step.name, tolerance, may_prune)
        except CheckFailed as failure:
            has_run = failure.__cause__ is None
            if has_run and hasattr(step, "why_unequal") and (reason := step.why_unequal(module)):
                raise NotChecked(f"not checked: results differ after {step.name}, as they may: {reason}") from None
            raise

    def check(self, program: AnyProgram, after: str, tolerance: float = ROUNDING, may_prune: bool = False) -> None:
        """Raises `CheckFailed`, naming the pass and the first fetch or state that differs."""
        module = module_of(program)
        try:
            results = self._run(module)
        except PirkitError as error:
            raise CheckFailed(f"check failed: after {after} the program does not run: {error}") from error

        old, new = Tensors(), Tensors()
        for pair in self._paired(results):
            if pair.before is not None and pair.after is not None:
                old[pair.name], new[pair.name] = pair.before, pair.after
            elif not may_prune:
                raise CheckFailed(f"check failed: {after} removes {pair.name}")

        self._coarsest = max(self._coarsest, tolerance)
        if tolerance and self._coarsest >= COARSE:
            found = self._coarse_difference(module, new, old)
        else:
            found = self._difference(new, old, tolerance)
        if found:
            raise CheckFailed(f"check failed: {after} changes {found}")
        self.expected = results

    def _run(self, module: ModuleOp) -> Tensors:
        steps = self.steps and self.steps * self._steps_per_update
        return run(module, self.inputs, self.params, steps=steps).outputs

    def _paired(self, results: Tensors) -> Iterator[_Pair]:
        """State that one of the runs does not write keeps its first value."""
        given = {_STATE + name: value for name, value in self.params.items()}
        names = dict.fromkeys([*self.expected, *(name for name in results if name in given)])
        for name in names:
            if name not in self._ignored:
                yield _Pair(name, self.expected.get(name, given.get(name)), results.get(name, given.get(name)))

    def _expect_merged_steps(self, module: ModuleOp, after: str, count: int | None) -> None:
        """Steps on one batch, merged, are one step. State that moves on every step is no longer comparable."""
        if count is None or self.steps is None or _has_dropout(module):
            raise NotChecked(f"not checked: {after} has no equal here, with a sum of gradients or with dropout")
        for name, write in interface_of(module).writes.items():
            if not isinstance(write.value.owner, IfOp):
                self._ignored.add(_STATE + name)
        self._steps_per_update *= count
        for name, value in self.expected.items():
            if not name.startswith(_STATE):
                self.expected[name] = np.repeat(value, count, 0)

    def _difference(self, new: Tensors, old: Tensors, tolerance: float) -> str | None:
        for name in old:
            found = difference(new[name], old[name], tolerance)
            if found and tolerance:
                found = difference(new[name], old[name], tolerance, floor=self._noise.get(name, 0.0))
            if found:
                return f"{name}: {found}"
        return None

    def _coarse_difference(self, module: ModuleOp, new: Tensors, old: Tensors) -> str | None:
        """State is of one kind if optimizers read it as the same operand. Added state goes by its name's suffix."""
        original = interface_of(self._original).state
        initial, kinds = Tensors(), dict[str, str]()
        for name, variable in interface_of(module).state.items():
            value = variable.value_in(self.params)
            if value is None:
                continue
            readers = readers_of(original.get(name, variable).value)
            operands = [operand for op, operand in readers if op.DEFINITION.in_place]
            kind = min(operands, default=name.rpartition("@")[2])
            initial[_STATE + name] = value
            kinds[_STATE + name] = f"{kind}@" if variable.is_added else kind
        return coarse_difference(new, old, initial, kinds, self._coarsest)

    @cached_property
    def _noise(self) -> dict[str, float]:
        def rerun(seed: int) -> Tensors:
            return run(self._original, nudged(self.inputs, seed), nudged(self.params, seed), steps=self.steps).outputs

        return sensitivity(rerun, run(self._original, self.inputs, self.params, steps=self.steps).outputs)
