"""The verdict on two programs: equal, differ, or not decided."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.step import merged_steps
from ...dialects.dist.program import mesh_of
from ...dialects.errors import PirkitError, PirkitWarning
from ...dialects.ir.places import place
from ...dialects.ir.program import functions, main_function
from ...dialects.types import meta_of_type
from ...formats.programs import AnyProgram, module_of, open_program
from ..merging import written_on_every_step
from .comparison import Reference, interface_difference
from .diagnosis import diagnose
from .steps import Source

MOST_MERGED_STEPS = 256
_MOST_SAMPLED_ELEMENTS = 1 << 25
_MOST_SAMPLED_RANKS = 64
_DYNAMIC_SIZE = 64

Tensors = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Verdict:
    """`outcome` is "equal", "differ" or "not decided". It is true only if the programs are equal."""

    outcome: Literal["equal", "differ", "not decided"]
    reason: str

    def __bool__(self) -> bool:
        return self.outcome == "equal"

    def __str__(self) -> str:
        return f"{self.outcome}: {self.reason}"


class NotEqual(PirkitError):
    """A pass gave a program that differs, or of which that is not decided. `verdict` says which."""

    def __init__(self, name: str, verdict: Verdict) -> None:
        does_differ = verdict.outcome == "differ"
        what = "the results differ" if does_differ else "it is not decided whether the results are equal"
        super().__init__(f"after {name} {what}: {verdict.reason}")
        self.verdict = verdict
        self.exit_status = 1 if does_differ else 3


class Verifier:
    """Holds programs against one. The inputs and weights serve only to refute what algebra leaves open."""

    def __init__(self, before: AnyProgram, inputs: Tensors | None = None, params: Tensors | None = None) -> None:
        self._before = module_of(open_program(before))
        self._data = inputs, params

    @cached_property
    def _source(self) -> Source:
        return Source.of(main_function(self._before))

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._source)

    def verdict(self, after: AnyProgram) -> Verdict:
        module = module_of(open_program(after))
        for each in (self._before, module):
            if len(functions(each)) > 1:
                reason = "it has several functions, as a parameter server's job has, and the verifier follows one"
                return Verdict("not decided", f"{place(each)}: {reason}")
        source = Source.of(main_function(module))
        if difference := interface_difference(self._source, source):
            return Verdict("differ", difference)
        own, earlier = merged_steps(module), merged_steps(self._before)
        steps = own if earlier == 1 else 1
        if steps > MOST_MERGED_STEPS:
            return Verdict("not decided", f"{place(module)}: it merges more than {MOST_MERGED_STEPS} steps")
        if steps > 1 and (moving := written_on_every_step(self._before)):
            reason = f"{min(moving)} moves on each of the merged steps, and so has no equal in the first program"
            return Verdict("not decided", f"{place(module)}: {reason}")

        reference = self._reference
        program = reference.program_of(source)
        comparison = reference.compare(program, steps)
        if not comparison.differences:
            merged = f", after {steps} merged steps" if steps > 1 else ""
            return Verdict("equal", f"{comparison.count} results are the same for all inputs{merged}")
        finding = diagnose(reference, program, steps, comparison)
        if finding.is_certain:
            return Verdict("differ", finding.text)
        if not finding.may_sample or not _is_small(self._before) or not _is_small(module):
            return Verdict("not decided", finding.text)
        return self._sampled(module, finding.text)

    def _sampled(self, module: ModuleOp, suspicion: str) -> Verdict:
        from ..checker import CheckFailed, NotChecked, check_programs

        try:
            with warnings.catch_warnings(action="ignore", category=PirkitWarning):
                check_programs(self._before, module, *self._data, name="it")
        except CheckFailed as failure:
            return Verdict("differ", f"{suspicion}, and a run shows it: {str(failure).removeprefix('check failed: ')}")
        except NotChecked:
            return Verdict("not decided", suspicion)
        return Verdict("not decided", f"{suspicion}. A run on sampled data finds no difference")

    def verify_pass(self, step: Any, program: AnyProgram) -> None:
        """This is the form that `after_each` takes."""
        if not (verdict := self.verdict(program)):
            raise NotEqual(step.name, verdict)


def verify_programs(before: AnyProgram, after: AnyProgram) -> Verdict:
    """Whether two programs give the same fetches and new state for all inputs, from the programs alone."""
    return Verifier(before).verdict(after)


def _is_small(module: ModuleOp) -> bool:
    tensors = (meta_of_type(result.type) for op in module.walk() for result in op.results)
    elements = sum(math.prod(_DYNAMIC_SIZE if n < 0 else n for n in tensor.shape) for tensor in tensors if tensor)
    return elements <= _MOST_SAMPLED_ELEMENTS and mesh_of(main_function(module)).size <= _MOST_SAMPLED_RANKS
