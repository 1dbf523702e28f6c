"""Check a pattern by itself: rewrite seeded instances of its source graph, and run both sides."""

import random
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ..dialects.errors import PirkitError, ShapeError
from ..dialects.verification import verify
from ..drr.instances import Instance, sample_instance
from ..drr.language import Pattern
from ..drr.rewriter import apply_patterns
from ..formats.mlir.text import print_mlir
from ..runtime.comparison import ROUNDING, difference, nudged, sensitivity, unit_of
from ..runtime.runner import run

_ATTEMPTS_PER_INSTANCE = 40


class Disproved(PirkitError):
    """A pattern changes a result, or no instance of it could be rewritten."""


@dataclass(frozen=True)
class Proof:
    instances: int
    with_backward: int
    """In how many of them the derived backward half was rewritten too."""


def _compare(pattern: Pattern, instance: Instance, rewritten: ModuleOp) -> None:
    before, after = (run(program, instance.inputs).outputs for program in (instance.program, rewritten))
    if any(difference(after[name], want, ROUNDING) for name, want in before.items()):
        noise = sensitivity(lambda seed: run(instance.program, nudged(instance.inputs, seed)).outputs, before)
        for name, want in before.items():
            # The inputs are of size 1, so a result that should be exactly zero may be noise of that size.
            if found := difference(after[name], want, ROUNDING, floor=max(noise[name], unit_of(want.dtype))):
                raise Disproved(f"pattern {pattern.name} changes {name}: {found}\n{print_mlir(instance.program)}")


def prove(pattern: Pattern, *, instances: int = 20, seed: int = 0, dtype: str = "float32") -> Proof:
    """Every other instance has a backward pass. Raises `Disproved`, showing the instance, if the sides differ."""
    draw, proved, with_backward, obstacle = random.Random(seed), 0, 0, ""
    for _ in range(instances * _ATTEMPTS_PER_INSTANCE):
        try:
            instance = sample_instance(pattern, draw, dtype, with_backward=proved % 2 == 1)
        except ShapeError as error:
            obstacle = obstacle or str(error)
            continue
        rewritten = instance.program.clone()
        outcome = apply_patterns(rewritten, [pattern], explain=True)
        if not outcome.applied:
            obstacle = outcome.near_misses[0].cause if outcome.near_misses else obstacle
            continue
        verify(rewritten)
        _compare(pattern, instance, rewritten)
        proved, with_backward = proved + 1, with_backward + bool(outcome.with_backward.total())
        if proved == instances:
            break
    if not proved:
        raise Disproved(f"pattern {pattern.name} is not checked: none of its instances was rewritten ({obstacle})")
    return Proof(proved, with_backward)
