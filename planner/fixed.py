"""The choices that the user has already made, read from a plan that may lack any part."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..dialects.dist.placement import Placement
from ..dialects.errors import PirkitError
from ..formats.plan import Plan
from ..passes.declaration import Phase, declaration_of
from ..passes.manager import PassManager, in_order
from ..passes.options import canonical
from ..passes.planning import parts_of
from ..passes.registry import new_pass
from ..spmd.annotation.plan import matching
from .ranking.candidate import Axis, Schedule
from .structure.dimensions import Dimensions
from .structure.model import Model

_USUAL = {axis.value: axis for axis in Axis} | {"tp": Axis.TENSOR, "sep": Axis.CONTEXT, "fsdp": Axis.DATA}


class Fixed:
    def __init__(self, plan: Plan) -> None:
        if plan.ps is not None:
            raise PirkitError(f"{plan.file}: [ps] takes the place of a mesh, so there is no plan to search for")
        self.plan = plan
        try:
            self._passes = {name: new_pass(name, options) for name, options in plan.passes.items()}
        except PirkitError as error:
            raise PirkitError(f"{plan.file}: [passes]: {error}") from None
        self.scheduler = next((name for name, step in self._passes.items() if declaration_of(step).cuts_jobs), None)
        """As the plan spells it."""
        self.zero: int | None = getattr(self._pass("auto_parallel_sharding"), "stage", None)
        self.micro_batches: int | None = self._scheduler_options.get("num_micro_batches")
        self.stages: int | None = self._scheduler_options.get("pp_degree")
        self.chunks = len(plan.pipeline.get("stages", ()))
        """On all stages together; 0 leaves them open."""
        if plan.mesh.size > 1 and len(plan.mesh.names) > len(Axis):
            raise PirkitError(f"{plan.file}: [mesh]: the search takes at most {len(Axis)} axes")

    def _pass(self, name: str) -> Any:
        return next((step for step in self._passes.values() if canonical(step.name) == canonical(name)), None)

    def has_pass(self, name: str) -> bool:
        return self._pass(name) is not None

    @property
    def _scheduler_options(self) -> Mapping[str, Any]:
        return self.plan.passes[self.scheduler] if self.scheduler else {}

    @property
    def schedule(self) -> Schedule | None:
        if self.scheduler is None:
            return None
        step = self._passes[self.scheduler]
        return Schedule(step.name.removeprefix("pipeline-scheduler-"), getattr(step, "chunks", 1))

    def rewritten(self, module: ModuleOp) -> ModuleOp:
        """After the passes that come before sharding, such as precision and fusions, which change what ops cost."""
        parts = in_order(part for step in self._passes.values() for part in parts_of(step))
        early = [part for part in parts if declaration_of(part).phase is Phase.GRAPH]
        if early:
            module = module.clone()
            PassManager(early, auto_solve_conflict=False).apply(module)
        return module

    def placements(self, names: Mapping[str, Any]) -> dict[str, Placement]:
        return {name: placement for glob, placement in self.plan.shard.items() for name in matching(glob, names)}

    def axis_names(self, model: Model, dimensions: Dimensions) -> Iterator[dict[Axis, str]]:
        """Each way to put the fixed axes to use. What the plan does with an axis decides, or else its usual name."""
        mesh = self.plan.mesh
        known: dict[Axis, str] = {}
        usual = ((_USUAL[name], name) for name in mesh.names if name in _USUAL)
        for axis, name in (*self._uses(model, dimensions), *usual):
            if name not in known.values():
                known.setdefault(axis, name)
        unknown = [name for name in mesh.names if name not in known.values() and mesh.ways([name]) > 1]
        for axes in itertools.permutations([axis for axis in Axis if axis not in known], len(unknown)):
            names = known | dict(zip(axes, unknown))
            yield {axis: names.get(axis) or _unused(axis.value, mesh.names) for axis in Axis}

    def _uses(self, model: Model, dimensions: Dimensions) -> Iterator[tuple[Axis, str]]:
        if self.plan.pipeline:
            yield Axis.STAGES, self.plan.pipeline["axis"]
        if name := getattr(self._pass("auto_parallel_sharding"), "axis", None):
            yield Axis.DATA, name
        variables = model.variables.inputs | model.variables.state
        for name, placement in sorted(
            self.placements(variables).items(), key=lambda item: item[0] in model.variables.state
        ):
            for found, axes in zip(dimensions.of(variables[name].value), placement.dims):
                if found in dimensions.batch:
                    yield from zip((Axis.DATA, Axis.EXPERTS), axes)
                elif name in model.variables.inputs:
                    yield from zip([Axis.CONTEXT], axes)
                else:
                    yield from zip([Axis.EXPERTS if found in dimensions.experts else Axis.TENSOR], axes)


def _unused(name: str, taken: tuple[str, ...]) -> str:
    return _unused(name + "_", taken) if name in taken else name
