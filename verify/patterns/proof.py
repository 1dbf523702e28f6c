"""Look for a counterexample to a pattern, and shrink it until a person can read it."""

import itertools
import random
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ...dialects.errors import PirkitError, PirkitWarning, ShapeError
from ...dialects.types import is_float, to_dtype
from ...dialects.verification import verify
from ...drr.draws import Choices
from ...drr.instances import Instance, sample_instance
from ...drr.language import Pattern
from ...drr.rewriter import apply_patterns
from ...formats.mlir.text import print_mlir
from .data import ORDINARY, OTHER_SIZES, Case, Tensors, cases
from .trial import Trial
from .variants import Variants

_ATTEMPTS_PER_INSTANCE = 40
_ATTEMPTS_PER_VARIANT = 4
_MOST_VARIANTS = 200
_SIZES = ("usual", "usual", "single", "dynamic", "empty", "usual", "dynamic", "single", "usual")
"""The kinds of sizes that instances take in turn. Their number is odd, so that each comes with a backward pass too."""
_FRESH_TRIES = 12
_PATIENCE = 25
"""After so many instances of one kind of sizes were not rewritten, a usual one takes its place."""
_DRAWS_PER_STEP = 4
_MOST_STEPS = 150


class Disproved(PirkitError):
    """A pattern changes a result, or no instance of it could be rewritten."""


class DiffersOnIntegers(PirkitWarning):
    """A pattern that holds for floats also fires on integers, and changes a result there."""


class _NotRewritten(PirkitError):
    pass


@dataclass(frozen=True)
class Proof:
    instances: int
    with_backward: int
    """In how many of them the derived backward half was rewritten too."""


@dataclass(frozen=True)
class _Counterexample:
    choices: Mapping[Hashable, int]
    trial: Trial
    case: Case
    inputs: Tensors
    result: str
    difference: str


class _Search:
    def __init__(self, pattern: Pattern, dtype: str, seed: int) -> None:
        self.pattern = pattern
        self.dtype = dtype
        self.excused = set(pattern.source.differences)
        self.rng = np.random.default_rng(seed)

    def trial(self, choices: Choices, sizes: str, with_backward: bool) -> tuple[Trial, bool]:
        """An instance with its rewrite, and whether that took a backward half."""
        instance = self.instance(choices, sizes, with_backward)
        rewritten = instance.program.clone()
        outcome = apply_patterns(rewritten, [self.pattern], explain=True, fold=False)
        if not outcome.applied:
            raise _NotRewritten(outcome.near_misses[0].cause if outcome.near_misses else "")
        verify(rewritten)
        return Trial(instance, rewritten), bool(outcome.with_backward.total())

    def is_rewritten_alone(self, choices: Choices) -> bool:
        """Whether the instance is rewritten if it has no backward pass."""
        with suppress(_NotRewritten):
            return bool(self.trial(Choices(taken=choices.taken), "usual", with_backward=False))
        return False

    def attempt(self, choices: Choices, trial: Trial, case: Case) -> _Counterexample | None:
        inputs = case.inputs(trial.instance.feeds, self.rng)
        try:
            failure = trial.failure(case, inputs)
        except PirkitError as error:
            if case is ORDINARY:
                raise _NotRewritten(f"the source does not run: {error}") from None
            return None
        if failure and "infinite" in self.excused and trial.leaves_finite_numbers(inputs):
            return None  # the source made an infinity or a NaN itself, as by dividing by a constant 0
        return failure and _Counterexample(choices.taken, trial, case, inputs, *failure)

    def check(self, choices: Choices, trial: Trial, kinds_of_data: Iterable[Case]) -> None:
        other_sizes = OTHER_SIZES if "dynamic" in trial.instance.edges else ()
        for case in (*other_sizes, *kinds_of_data):
            found = self.attempt(choices, trial, case)
            if found is None:
                continue
            found = self.shrunk(found)
            if "integer" not in found.trial.instance.edges or not is_float(to_dtype(self.dtype)):
                raise Disproved(_message(self.pattern, found))
            # The caller asked about floats, but the pattern would fire here too.
            warnings.warn(_message(self.pattern, found), DiffersOnIntegers, stacklevel=4)
            self.excused.add("integer")
            return

    def instance(self, choices: Choices, sizes: str = "usual", with_backward: bool = False) -> Instance:
        try:
            instance = sample_instance(self.pattern, choices, self.dtype, sizes, with_backward)
        except ShapeError as error:
            raise _NotRewritten(str(error)) from None
        if not instance.edges.isdisjoint(self.excused):
            raise _NotRewritten("it is an edge case in which the pattern differs")
        return instance

    def check_variants(self, variants: Variants, count: int) -> None:
        for key, choices in itertools.islice(variants, count * _ATTEMPTS_PER_VARIANT):
            if not count:
                return
            with suppress(_NotRewritten):
                trial, _ = self.trial(choices, "usual", with_backward=False)
                self.check(choices, trial, [ORDINARY])
                count -= 1
                variants.add_base(choices)
                if key not in choices.settings or self.matters(key, choices, trial):
                    variants.settle(key, choices)

    def matters(self, key: Hashable, choices: Choices, trial: Trial) -> bool:
        """Whether the source gives other results with another option. If not, a rewrite that ignores it is right."""
        other = Choices(taken={**choices.taken, key: 0 if choices.taken[key] else 1})
        try:
            return not trial.has_results_of(self.instance(other), self.rng)
        except PirkitError:
            return True

    def shrunk(self, found: _Counterexample) -> _Counterexample:
        """First the program, by a simpler option for one choice at a time, and then its data."""
        with_backward = found.result in found.trial.instance.gradients
        found = self._replayed(found.choices, found.case, with_backward) or found
        steps = itertools.count()
        previous = None
        while found is not previous:
            previous = found
            for key in previous.choices:
                for index in range(min(found.choices.get(key, 0), 4)):
                    if next(steps) > _MOST_STEPS:
                        break
                    if simpler := self._replayed({**found.choices, key: index}, found.case, with_backward):
                        found = simpler
                        break
        return self._with_plain_data(found)

    def _replayed(self, taken: Mapping[Hashable, int], case: Case, with_backward: bool) -> _Counterexample | None:
        choices = Choices(taken=taken)
        with suppress(_NotRewritten):
            trial, _ = self.trial(choices, "usual", with_backward)
            for tried in dict.fromkeys([ORDINARY, case]):
                for _ in range(_DRAWS_PER_STEP):
                    if found := self.attempt(choices, trial, tried):
                        return found
        return None

    def _with_plain_data(self, found: _Counterexample) -> _Counterexample:
        for name, array in found.inputs.items():
            for plain in self._plainer(array) if is_float(array.dtype) and array.dtype.kind != "c" else ():
                inputs = {**found.inputs, name: plain}
                with suppress(PirkitError):
                    if failure := found.trial.failure(found.case, inputs):
                        found = replace(found, inputs=inputs, result=failure[0], difference=failure[1])
                        break
        return found

    def _plainer(self, array: np.ndarray) -> Iterator[np.ndarray]:
        if "tied" in self.excused:
            fewest_digits = 3
        else:
            fewest_digits = 1
            yield np.ones_like(array)
        for digits in range(fewest_digits, 4):
            rounded = [float(f"{number:.{digits}g}") for number in array.astype(np.float64).flat]
            yield np.reshape(rounded, array.shape).astype(array.dtype)


def _shown(array: np.ndarray) -> str:
    return " ".join(np.array2string(array, separator=", ", threshold=64, formatter={"float_kind": str}).split())


def _message(pattern: Pattern, found: _Counterexample) -> str:
    trial, name = found.trial, found.result
    program = print_mlir(trial.instance.program).rstrip()
    edge = found.case.edge or min(trial.instance.edges, default=None)
    lines = [f"pattern {pattern.name} changes {name} on {found.case.words}: {found.difference}", program]
    lines += [f"{feed} = {_shown(array)}" for feed, array in found.inputs.items()]
    with suppress(PirkitError):
        before, after = trial.results(found.inputs)
        lines += [f"{name} before: {_shown(before[name])}", f"{name} after:  {_shown(after[name])}"]
    if edge:
        lines.append(f'If that is meant, say so in the pattern: src.differs_on("{edge}", "why").')
    return "\n".join(lines)


def prove(pattern: Pattern, *, instances: int = 20, seed: int = 0, dtype: str = "float32") -> Proof:
    """Try a pattern on ordinary and hostile data, sizes and attributes. Every other instance has a backward pass.

    Raises `Disproved`, with a small counterexample, if the sides differ. It samples, so a pass is no proof.
    """
    search, draw = _Search(pattern, dtype, seed), random.Random(seed)
    kinds = [kind for kind in _SIZES if kind not in search.excused]
    checked: list[Choices] = []
    with_backward = misses = 0
    takes_backward = True
    obstacle = ""
    for _ in range(instances * _ATTEMPTS_PER_INSTANCE):
        # Few instances of a large pattern fit together by chance, but many of those near one that did.
        near = draw.choice(checked).taken if checked and misses >= _FRESH_TRIES else {}
        choices, turn = Choices(draw, near), len(checked)
        sizes = kinds[turn % len(kinds)] if misses < _PATIENCE else "usual"
        try:
            trial, has_backward = search.trial(choices, sizes, with_backward=turn % 2 == 1 and takes_backward)
            search.check(choices, trial, cases(trial.constants, dtype, turn, search.excused))
        except _NotRewritten as reason:
            obstacle = obstacle or str(reason)
            misses += 1
            if takes_backward and not with_backward and turn % 2 == 1 and misses > 3 * _PATIENCE:
                takes_backward = not search.is_rewritten_alone(choices)  # as when a new op has no gradient
            continue
        checked.append(choices)
        with_backward += has_backward
        misses = 0
        if len(checked) == instances:
            break
    if not checked:
        raise Disproved(f"pattern {pattern.name} is not checked: none of its instances was rewritten ({obstacle})")
    # Choices act in pairs, so their variants grow with the square.
    search.check_variants(Variants(checked, draw), min(len(checked) ** 2 // 3, _MOST_VARIANTS))
    return Proof(len(checked), with_backward)
