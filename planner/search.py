"""The search: find the structure, rank the candidates, and compile the best few. Start here."""

import os
import textwrap
import tomllib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from ..analysis.cost.cluster import Cluster
from ..analysis.cost.sizes import ASSUMED_SIZE
from ..analysis.shapes.shards import Shape
from ..dialects.collector import collector_paused
from ..dialects.dist.program import is_local, mesh_of
from ..dialects.errors import PirkitError, PirkitWarning
from ..dialects.interface import interface
from ..dialects.ir.places import place
from ..dialects.ir.program import copy_of, main_function
from ..dialects.types import DYNAMIC, show_shape
from ..formats.cluster import ClusterLike, load_cluster
from ..formats.files import write_files
from ..formats.plan import Plan, load_plan
from ..formats.programs import AnyProgram, module_of
from ..spmd.annotation.plan import annotate
from . import explaining
from .fixed import Fixed
from .ranking.candidate import Candidate, Estimate
from .ranking.estimator import Estimator
from .ranking.profiles import Profiler
from .ranking.ranking import Ranking
from .ranking.space import Space
from .structure.blocks import find_blocks
from .structure.dimensions import Dimensions
from .structure.model import Model
from .structure.recompute import RecomputeChoices
from .trials import Chooser, Trial
from .writing import Writer

_SPARE_OPS, _MOST_SPARE_TRIALS = 8000, 8
"""Beyond the plans that are asked for, more are compiled while they promise a gain and stay within these."""
_MOST_MISSES = 12
"""Of plans that are compiled while none has fitted."""
_HOPELESS = 1.25
"""Corrected memory, as a multiple of the limit."""


class NoPlanFits(PirkitError):
    """Even the smallest plan needs `short_bytes` more than a device has."""

    def __init__(self, message: str, short_bytes: int = 0) -> None:
        super().__init__(message)
        self.short_bytes = short_bytes


@dataclass(frozen=True)
class FoundPlan:
    """The fastest plan found that fits, with its predicted figures. `print` it for the runners-up."""

    text: str = field(repr=False)
    """Its TOML file."""
    step_seconds: float
    device_bytes: int
    """What the fullest device holds."""
    summary: str = field(repr=False)
    inputs: Mapping[str, Shape] = field(repr=False)
    """The shapes of the dynamic inputs, for which the figures hold."""

    @property
    def plan(self) -> Plan:
        """As `compile_program` takes it."""
        return Plan.of(tomllib.loads(self.text))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `text`."""
        write_files({Path(path): self.text.encode()})

    def __str__(self) -> str:
        return self.summary


def find_plan(
    program: AnyProgram,
    cluster: ClusterLike,
    *,
    fixed: Plan | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    inputs: Mapping[str, np.ndarray | tuple[int, ...]] | None = None,
    top: int = 3,
    progress: Callable[[str], object] = lambda line: None,
) -> FoundPlan:
    """Search for the fastest plan that fits a cluster, or raise `NoPlanFits`. The program stays as it is.

    cluster   its file, or a dict of its table
    fixed     the choices that are already made: a `Plan`, a dict of its sections, or its file
    inputs    arrays or shapes by name, for dynamic sizes
    top       how many plans to compile and compare
    progress  is given a line as each step begins
    """
    if not isinstance(top, int) or top < 1:
        raise PirkitError(f"top is {top!r}, but must be a whole number above 0")
    cluster = load_cluster(cluster)
    if not isinstance(fixed, Plan):
        fixed = load_plan(fixed) if isinstance(fixed, str | os.PathLike) else Plan.of(fixed or {}, "fixed")
    return _Search(module_of(program), cluster, Fixed(fixed), inputs or {}, progress).run(top)


def _input_shapes(function: func.FuncOp, given: Mapping[str, Any]) -> dict[str, Shape]:
    found: dict[str, Shape] = {}
    for name, variable in interface(function).inputs.items():
        tensor = variable.meta
        if name in given:
            shape = given[name] if isinstance(given[name], tuple) else np.shape(given[name])
            if not tensor.admits(shape, tensor.dtype):
                raise PirkitError(f"input {name!r} is {show_shape(shape)}, but the program needs {tensor}")
        else:
            shape = tuple(ASSUMED_SIZE if size == DYNAMIC else size for size in tensor.shape)
        if not tensor.is_static:
            found[name] = shape
    if assumed := [f"{name!r} as {show_shape(shape)}" for name, shape in found.items() if name not in given]:
        message = f"sizes are dynamic, so the plan takes {', '.join(assumed)}; give --inputs for the true ones"
        warnings.warn(message, PirkitWarning, stacklevel=2)
    return found


def _check(module: ModuleOp, cluster: Cluster, fixed: Plan) -> None:
    function = main_function(module)
    if is_local(function) or mesh_of(function).names:
        raise PirkitError(f"{place(function)}: the program already has a mesh; the search needs the whole model")
    cluster.expect_room_for(fixed.mesh)
    if fixed.shard or fixed.activations or fixed.submesh:
        annotate(copy_of(module), fixed)


class _Search:
    @collector_paused()
    def __init__(
        self,
        module: ModuleOp,
        cluster: Cluster,
        fixed: Fixed,
        inputs: Mapping[str, Any],
        progress: Callable[[str], object],
    ) -> None:
        _check(module, cluster, fixed.plan)
        self._module = module
        self._cluster = cluster
        self._fixed = fixed
        self._progress = progress
        self._shapes = _input_shapes(main_function(module), inputs)
        progress("reading the model's structure")
        self._model = Model(main_function(fixed.rewritten(module)), self._shapes)
        self._dimensions = Dimensions(self._model)
        self._blocks = find_blocks(self._model)
        choices = RecomputeChoices(self._model, self._blocks)
        self._recomputes = choices.all()
        self._estimator = Estimator(Profiler(self._model, self._dimensions, cluster), self._blocks, choices.none)
        original = main_function(module)
        self._writer = Writer(original, self._model, self._dimensions, self._blocks, self._estimator, fixed)

    def run(self, top: int) -> FoundPlan:
        estimates = self._rank()
        chooser = Chooser(estimates, self._estimator.played, self._cluster)
        trials = self._compile_best(estimates, chooser, top)
        ranked = sorted(trials.values(), key=lambda t: (bool(t.refusal), not t.fits, t.seconds if t.fits else t.bytes))
        best = ranked[0]
        context = (self._model, self._dimensions, self._cluster, self._fixed)
        if best.refusal:
            raise PirkitError(f"no plan compiles: {best.refusal}")
        if not best.fits:
            raise NoPlanFits(explaining.shortfall(best, *context), best.bytes - self._cluster.memory_bytes)

        for message in best.warnings:
            warnings.warn(message, PirkitWarning, stacklevel=2)
        shown = [trial for place, trial in enumerate(ranked) if place < top or not trial.fits][: 2 * top]
        lines = list(explaining.table(shown, self._cluster))
        fits = chooser.bytes <= self._cluster.memory_bytes
        if rest := [(estimate, fits[at]) for at, (_, estimate) in enumerate(estimates) if at not in trials]:
            lines.append(explaining.the_rest(rest, best.estimate))
        notes = list(explaining.notes(best, *context))
        figures = f"{explaining.in_seconds(best.seconds)} a step, and {explaining.in_bytes(best.bytes)} on a device"
        header = [f"Found by pirkit-plan for {explaining.devices_of(self._cluster)}. Predicted: {figures}.", *notes]
        comments = "".join(f"# {line}\n" for paragraph in header for line in textwrap.wrap(paragraph, 118))
        return FoundPlan(f"{comments}\n{best.text}", best.seconds, best.bytes, "\n".join(lines + notes), self._shapes)

    @collector_paused()
    def _rank(self) -> list[tuple[Candidate, Estimate]]:
        model, dimensions, blocks, cluster = self._model, self._dimensions, self._blocks, self._cluster
        repeated = sum(block.is_repeated for block in blocks)
        self._progress(f"ranking plans for {len(blocks)} blocks ({repeated} repeated), batch {dimensions.batch_size}")
        ranking = Ranking(self._estimator, self._recomputes, cluster.memory_bytes - cluster.reserve_bytes)
        for names in self._fixed.axis_names(model, dimensions):
            ranking.add(Space(model, dimensions, blocks, cluster, self._fixed, names), dimensions.batch_size)
        if not ranking.estimates:
            raise PirkitError(
                f"{self._fixed.plan.file}: no plan has these choices. A pipeline needs a block for each chunk and, "
                f"but for FThenB, a micro-batch for each stage; the model has {len(blocks)} blocks and a batch of "
                f"{dimensions.batch_size}"
            )
        return ranking.estimates

    def _compile_best(
        self, estimates: Sequence[tuple[Candidate, Estimate]], chooser: Chooser, top: int
    ) -> dict[int, Trial]:
        trials: dict[int, Trial] = {}
        while (index := chooser.next()) is not None:
            if not self._is_worth_compiling(chooser.seconds[index], chooser.bytes[index], list(trials.values()), top):
                break
            candidate, estimate = estimates[index]
            self._progress(
                f"compiling #{len(trials) + 1} of {len(estimates):,} candidates: {explaining.outline(candidate)}"
            )
            trial = trials[index] = Trial(candidate, estimate, self._writer.text(candidate))
            trial.run(self._module, self._fixed.plan.file, self._cluster, self._shapes)
            chooser.learn(index, trial)
        return trials

    def _is_worth_compiling(self, seconds: float, size: float, trials: Sequence[Trial], top: int) -> bool:
        fitting = [trial.seconds for trial in trials if trial.fits]
        limit = self._cluster.memory_bytes
        spare = min(max(_SPARE_OPS // len(self._model.roles), 1), _MOST_SPARE_TRIALS)
        if not fitting:
            has_tried = sum(not trial.refusal for trial in trials) >= spare
            return len(trials) < _MOST_MISSES and not (has_tried and size > limit * _HOPELESS)
        is_wanted = len(trials) < top or (len(trials) < top + spare and seconds < 0.99 * min(fitting))
        return is_wanted and size <= limit
