"""Run a program after each pass, and compare every fetch and all state with the run before."""

import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ..dialects.define.definition import pd
from ..dialects.errors import PirkitError
from ..dialects.interface import Variable
from ..dialects.ir.control_flow import IfOp
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.places import place
from ..dialects.ps.job import interface_of
from ..dialects.types import DYNAMIC, is_float, meta_of, product
from ..formats.programs import AnyProgram, module_of, open_program, weights_of
from ..runtime.comparison import ROUNDING, difference, nudged, sensitivity
from ..runtime.rank import Tensors
from ..runtime.runner import run
from .coarse import COARSE, coarse_difference

MAX_SAMPLED_BYTES = 4 << 30
_DYNAMIC_SIZE = 6
_SEE_THROUGH = {"reshape", "unsqueeze", "squeeze", "flatten", "cast", "assign", "slice", "transpose", "shard_tensor"}


class CheckFailed(PirkitError):
    """A pass changed a result."""


class NotChecked(PirkitError):
    """The program cannot be run, so nothing is known. This is never a pass."""


def _roles(value: SSAValue) -> list[tuple[DefinedOp, str]]:
    """The ops that read a value, and as which operand, looking through changes of shape."""
    found: list[tuple[DefinedOp, str]] = []
    waiting = [value]
    while waiting and len(found) < 64:
        for use in waiting.pop().uses:
            op: Operation = use.operation
            if isinstance(op, DefinedOp) and op.DEFINITION.short_name in _SEE_THROUGH:
                waiting.append(op.results[0])
            elif isinstance(op, DefinedOp):
                names = [spec.name for spec, size in zip(op.DEFINITION.operands, op.call.sizes) for _ in range(size)]
                found += [(op, name) for name in names[use.index : use.index + 1]]
    return found


def _index_limit(roles: list[tuple[DefinedOp, str]]) -> int:
    limits: list[int] = []
    for op, role in roles:
        if op.DEFINITION is pd.embedding and role == "x":
            limits.append(meta_of(op["weight"]).shape[0])
        elif op.DEFINITION is pd.cross_entropy_with_softmax and role == "label":
            limits.append(meta_of(op["input"]).shape[op["axis"]])
    return min((limit for limit in limits if limit > 0), default=2)


def sample(port: Variable, is_state: bool, seed: int) -> np.ndarray:
    """Seeded values that the program's ops accept, of a size that neither vanishes nor overflows with depth."""
    rng = np.random.default_rng([seed, zlib.crc32(port.name.encode())])
    shape, roles = [_DYNAMIC_SIZE if size == DYNAMIC else size for size in port.meta.shape], _roles(port.value)
    names = " ".join(role for _, role in roles)
    if not is_float(port.meta.dtype):
        values = rng.integers(_index_limit(roles), size=shape) if product(shape) > 1 else np.ones(shape)
    elif "learning_rate" in names:
        values = np.full(shape, 0.01)
    elif any(word in names for word in ("_pow", "moment2", "var", "label")):
        values = rng.uniform(0.2, 0.9, shape)
    elif is_state and len(shape) < 2:
        values = rng.uniform(0.3, 1.0, shape)
    else:
        fan_in = 1 if not is_state else product(shape[1:]) if len(shape) > 3 else shape[-2]
        values = rng.standard_normal(shape, np.float32) / max(fan_in, 1) ** 0.5
    return np.asarray(values).astype(port.meta.dtype)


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
        program, own = module_of(program), weights_of(program)
        ports = interface_of(program)
        if params is not None or (own and all(name in own or port.is_added for name, port in ports.state.items())):
            params = {**own, **(params or {})}
        self.steps = 2 if ports.writes else None
        if not ports.fetches and not ports.writes:
            raise NotChecked(f"{place(program)}: not checked: the program fetches nothing and writes no state")
        metas = [port.meta for port in (ports.inputs | ports.state).values()]
        size = sum(product(_DYNAMIC_SIZE if n == DYNAMIC else n for n in m.shape) * m.dtype.itemsize for m in metas)
        if size > MAX_SAMPLED_BYTES and (inputs is None or params is None):
            raise NotChecked(f"{place(program)}: not checked: its inputs and state take {size >> 20} MiB")
        self.inputs = (
            {name: sample(port, False, seed) for name, port in ports.inputs.items()} if inputs is None else inputs
        )
        self.params = (
            {name: sample(port, True, seed) for name, port in ports.state.items() if not port.is_added} | dict(own)
            if params is None
            else params
        )
        self._original, self._repeats, self._ignored = program.clone(), 1, set[str]()
        self._coarsest = ROUNDING
        """Once a pass has lowered the precision, every later reordering rounds as coarsely."""
        try:
            self.expected = self._run(program)
        except PirkitError as error:
            raise NotChecked(f"not checked: the program does not run before any pass: {error}") from error
        for name, value in self.expected.items():
            if is_float(value.dtype) and value.size and np.isnan(value).all() and (inputs is None or params is None):
                raise NotChecked(
                    f"{place(program)}: not checked: seeded inputs make {name} NaN; give --inputs and --params"
                )

    def _run(self, program: ModuleOp) -> Tensors:
        return run(program, self.inputs, self.params, steps=self.steps and self.steps * self._repeats).outputs

    def check_pass(self, step: Any, program: AnyProgram) -> None:
        """Hold a pass to what it declares. This is the form that `after_each` takes."""
        program = module_of(program)
        if (merged := getattr(step, "steps_per_update", 1)) != 1:
            self._expect_merged_steps(program, step.name, merged)
        try:
            self.check(program, step.name, getattr(step, "tolerance", ROUNDING), getattr(step, "prunes_results", False))
        except CheckFailed as failure:
            has_run = failure.__cause__ is None
            if has_run and hasattr(step, "why_unequal") and (reason := step.why_unequal(program)):
                raise NotChecked(f"not checked: results differ after {step.name}, as they may: {reason}") from None
            raise

    def _expect_merged_steps(self, program: ModuleOp, after: str, count: int | None) -> None:
        """Steps on one batch, merged, are one step. State that moves on every step is no longer comparable."""
        draws = (op for op in program.walk() if isinstance(op, DefinedOp) and op.DEFINITION is pd.dropout)
        if count is None or self.steps is None or any(not op["is_test"] for op in draws):
            raise NotChecked(f"not checked: {after} has no equal here, with a sum of gradients or with dropout")
        writes = interface_of(program).writes
        self._ignored |= {f"state/{name}" for name, port in writes.items() if not isinstance(port.value.owner, IfOp)}
        self._repeats *= count
        self.expected = {
            name: value if name.startswith("state/") else np.repeat(value, count, 0)
            for name, value in self.expected.items()
        }

    def check(self, program: AnyProgram, after: str, tolerance: float = ROUNDING, may_prune: bool = False) -> None:
        """Raises `CheckFailed`, naming the pass and the first fetch or state that differs."""
        program = module_of(program)
        try:
            got = self._run(program)
        except PirkitError as error:
            raise CheckFailed(f"check failed: after {after} the program does not run: {error}") from error
        self._coarsest, pairs = max(self._coarsest, tolerance), dict[str, tuple[np.ndarray, np.ndarray]]()
        for name in [*self.expected, *(name for name in got if name.removeprefix("state/") in self.params)]:
            if name in self._ignored:
                continue
            unwritten = self.params.get(name.removeprefix("state/")) if name.startswith("state/") else None
            want, have = self.expected.get(name, unwritten), got.get(name, unwritten)
            if want is None or have is None:
                if may_prune:
                    continue
                raise CheckFailed(f"check failed: {after} removes {name}")
            if tolerance and self._coarsest >= COARSE:
                pairs[name] = have, want
            elif difference(have, want, tolerance):
                floor = self._noise.get(name, 0.0) if tolerance else 0.0
                if found := difference(have, want, tolerance, floor):
                    raise CheckFailed(f"check failed: {after} changes {name}: {found}")
        if pairs and (found := self._coarse_difference(program, pairs)):
            raise CheckFailed(f"check failed: {after} changes {found}")
        self.expected = got

    def _coarse_difference(self, program: ModuleOp, pairs: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> str | None:
        """State is of one kind if optimizers read it as the same operand. Added state goes by its name's suffix."""
        original, initial, kinds = interface_of(self._original).state, Tensors(), dict[str, str]()
        for name, port in interface_of(program).state.items():
            if (value := port.value_in(self.params)) is not None:
                roles = [role for op, role in _roles(original.get(name, port).value) if op.DEFINITION.in_place]
                initial[f"state/{name}"] = value
                kinds[f"state/{name}"] = min(roles, default=name.rpartition("@")[2]) + "@" * port.is_added
        got, want = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
        return coarse_difference(got, want, initial, kinds, self._coarsest)

    @cached_property
    def _noise(self) -> dict[str, float]:
        def rerun(seed: int) -> Tensors:
            return run(self._original, nudged(self.inputs, seed), nudged(self.params, seed), steps=self.steps).outputs

        return sensitivity(rerun, run(self._original, self.inputs, self.params, steps=self.steps).outputs)
