"""One instance of a pattern, before and after its rewrite, and whether the two agree on given data."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...analysis.liveness import Lifetimes
from ...dialects.define.context import KernelContext
from ...dialects.errors import PirkitError
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.program import main_function
from ...dialects.types import DYNAMIC, finfo, is_float
from ...drr.instances import Instance
from ...runtime.comparison import ROUNDING, difference, unit_of
from ...runtime.interpreter import Interpreter
from .data import ORDINARY, Case, Tensors, constants_in

Nudge = Callable[[np.ndarray, Sequence[np.ndarray]], np.ndarray]
"""From a result, and the operands that it was computed from."""
_NOISY_RUNS = 8
_MARGIN = 4
_GRADIENT_DECADES = 12
"""A gradient is a longer product, whose overflow on data beyond so many powers of 10 depends on its order."""
_EXACT_BITS = 4
"""A number with no more significant bits than this, such as 0, 1 or 2.5, is taken to have no rounding error."""


def _is_real(array: np.ndarray | None) -> bool:
    return array is not None and is_float(array.dtype) and array.dtype.kind != "c"


def _is_out_of_range(array: np.ndarray) -> bool:
    size = np.abs(array)
    return bool((np.isinf(size) | (size > 0) & (size < finfo(array.dtype).tiny)).any())


class _Run(Interpreter):
    """Notes whether an op overflows or gives subnormal numbers, and may nudge the results of each."""

    def __init__(self, program: ModuleOp, inputs: Tensors, nudge: Nudge | None = None) -> None:
        block = main_function(program).body.block
        super().__init__(Lifetimes(block), KernelContext(), inputs, {})
        self.nudge = nudge
        self.has_left_range = False
        with np.errstate(all="ignore"):
            for request in self.run(block):
                raise PirkitError(f"{request.op.name} needs other ranks")

    def compute(self, op: DefinedOp, operands: list[np.ndarray]) -> Sequence[np.ndarray | None]:
        results = super().compute(op, operands)
        if operands and not self.has_left_range:
            self.has_left_range = any(_is_out_of_range(x) for x in results if x is not None and _is_real(x))
        if self.nudge is None:
            return results
        return [self.nudge(x, operands) if x is not None and _is_real(x) else x for x in results]


class _SourceRun(_Run):
    """A dynamic size that an op pairs with another size is taken to equal it, and not to be a 1 that broadcasts."""

    def compute(self, op: DefinedOp, operands: list[np.ndarray]) -> Sequence[np.ndarray | None]:
        relation = op.call.relation
        dims = [
            dim
            for factors, tensor, x in zip(relation.operands if relation else (), op.call.metas, operands)
            for dim in zip(factors, tensor.shape, x.shape)
        ]
        ones = {factor for factor, declared, size in dims if declared == DYNAMIC and size == 1}
        if any(factor in ones and size != 1 for factor, _, size in dims):
            raise PirkitError(f"{op.name} broadcasts a dynamic size")
        return super().compute(op, operands)


class Trial:
    def __init__(self, instance: Instance, rewritten: ModuleOp) -> None:
        self.instance = instance
        self.rewritten = rewritten

    @cached_property
    def constants(self) -> list[float]:
        return constants_in(self.instance.program, self.rewritten)

    def results(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        return _Run(self.instance.program, inputs).fetched, _Run(self.rewritten, inputs).fetched

    def has_results_of(self, other: Instance, rng: np.random.Generator) -> bool:
        """Whether another source gives the same results as this one, on ordinary data."""
        inputs = ORDINARY.inputs(other.feeds | self.instance.feeds, rng)
        ours, theirs = (_Run(instance.program, inputs).fetched for instance in (self.instance, other))
        return all(name in theirs and ours[name].tobytes() == theirs[name].tobytes() for name in ours)

    def leaves_finite_numbers(self, inputs: Tensors) -> bool:
        """Whether an op of the source gives an infinity or a NaN."""
        are_finite: list[bool] = []

        def note(result: np.ndarray, operands: Sequence[np.ndarray]) -> np.ndarray:
            are_finite.append(not operands or bool(np.isfinite(result).all()))
            return result

        _Run(self.instance.program, inputs, note)
        return not all(are_finite)

    def failure(self, case: Case, inputs: Tensors) -> tuple[str, str] | None:
        """The first result that differs by more than rounding explains, and how. Raises if the source cannot run."""
        source = _SourceRun(self.instance.program, inputs)
        is_extreme = case.edge in ("large", "tiny")
        if is_extreme and source.has_left_range:
            return None  # a rewrite may do better than its source
        try:
            after = _Run(self.rewritten, inputs).fetched
        except PirkitError as error:
            return next(iter(source.fetched)), f"the rewritten program does not run: {error}"

        for name, want in source.fetched.items():
            is_gradient = name in self.instance.gradients
            if is_gradient and (case.edge == "infinite" or abs(np.log10(case.size)) > _GRADIENT_DECADES):
                continue
            got = after[name]
            if _is_real(want) and (got.shape, got.dtype) == (want.shape, want.dtype):
                lost = np.isnan(want) if is_extreme or is_gradient else np.isnan(want) & np.isinf(got)
                got = np.where(lost | (np.isinf(want) & np.isnan(got)), want, got)
            # A result that should be exactly zero may be noise of the size of the inputs.
            floor = unit_of(want.dtype) * min(case.size, 1.0)
            if not difference(got, want, ROUNDING, floor):
                continue
            noise = self._noise(name, inputs, is_extreme)
            if np.isfinite(noise) and (found := difference(got, want, ROUNDING, max(floor, noise))):
                return name, found
        return None

    def _noise(self, name: str, inputs: Tensors, is_extreme: bool) -> float:
        """How far rounding alone moves a result. It is infinite if an index or a truth value flips.

        On extreme data only the source's rounding counts, for losing digits there is the fault that is looked for.
        A gradient may jump at a kink, such as a relu's 0, so for one even exact numbers are nudged.
        """
        is_gradient = name in self.instance.gradients
        programs = [self.instance.program]
        if is_gradient or not is_extreme:
            programs.append(self.rewritten)
        largest = 0.0
        for program in programs:
            exact = _Run(program, inputs).fetched[name]
            for seed in range(_NOISY_RUNS):
                moved = _Run(program, inputs, self._nudge(seed, is_gradient)).fetched[name]
                if moved.shape != exact.shape or (not is_float(exact.dtype) and (moved != exact).any()):
                    return np.inf
                with np.errstate(all="ignore"):
                    change = np.abs(moved.astype(np.complex128) - exact.astype(np.complex128))
                largest = max(largest, change[np.isfinite(change)].max(initial=0.0))
        return _MARGIN * largest

    def _is_exact(self, array: np.ndarray) -> np.ndarray:
        wide = array.astype(np.float64)
        is_short = np.frexp(wide)[0] * 2**_EXACT_BITS % 1 == 0
        return is_short | np.isin(wide, np.asarray(self.constants).astype(array.dtype).astype(np.float64))

    def _nudge(self, seed: int, moves_all: bool) -> Nudge:
        """Moves each number by about its last bit. Ties and an op's constants stay, unless it `moves_all`."""
        rng = np.random.default_rng(seed)

        def nudge(array: np.ndarray, operands: Sequence[np.ndarray]) -> np.ndarray:
            limits, wide = finfo(array.dtype), array.astype(np.float64)
            sizes = np.abs(wide)
            if moves_all:
                sizes = np.where(wide == 0, min(sizes.max(initial=0.0), 1.0) or 1.0, sizes)
            step = float(limits.eps) * sizes + float(limits.smallest_subnormal)
            moved = (wide + step * rng.choice([-1.0, 1.0], array.shape)).astype(array.dtype)
            stays = ~np.isfinite(wide)
            if not moves_all:
                is_exact = self._is_exact(array)
                for operand in filter(_is_real, operands):
                    is_given_exactly = self._is_exact(operand)
                    is_exact = is_exact & (is_given_exactly if operand.shape == array.shape else is_given_exactly.all())
                stays |= is_exact
            return np.where(stays, array, moved)

        return nudge
