"""Order passes, and run them."""

import time
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr
from xdsl.passes import ModulePass

from ..dialects.dist.program import is_local, mesh_of
from ..dialects.errors import PirkitError
from ..dialects.interface import SAVED_STATE, interface
from ..dialects.ir.program import functions
from ..dialects.verification import verify
from ..formats.mlir.text import new_context
from ..formats.plan import Plan
from ..formats.programs import AnyProgram, OpenProgram, module_of, module_to_edit, open_program
from ..spmd.annotation.plan import annotate
from .base import Pass, Phase, Report
from .registry import canonical, new_pass


class PassContext:
    """The passes that have run, their reports, and attributes that callers share."""

    def __init__(self) -> None:
        self.passes: list[ModulePass] = []
        self.reports: list[Report] = []
        self.programs: list[OpenProgram] = []
        """The main programs that were last rewritten. One that was given as a path is found only here."""
        self._attributes: dict[str, Any] = {}

    @property
    def program(self) -> OpenProgram:
        """The first of `programs`."""
        return self.programs[0]

    def set_attr(self, key: str, value: Any) -> None:
        self._attributes[key] = value

    def get_attr(self, key: str, default: Any = None) -> Any:
        return self._attributes.get(key, default)


class Reports(list[Report]):
    """Each pass's report, and the `program` that the passes rewrote."""

    def __init__(self, context: PassContext) -> None:
        super().__init__(context.reports)
        self.program = context.program


def _listed(programs: Any) -> Sequence[Any]:
    return programs if isinstance(programs, Sequence) and not isinstance(programs, str) else [programs]


def _slot(step: ModulePass) -> tuple[int, int]:
    return (step.phase, step.priority) if isinstance(step, Pass) else (Phase.GRAPH, 0)


def _check_conflicts(passes: Sequence[ModulePass]) -> None:
    for step in passes:
        barred = set(map(canonical, step.conflicts)) if isinstance(step, Pass) else set()
        if other := next((other for other in passes if other is not step and canonical(other.name) in barred), None):
            raise PirkitError(f"passes {step.name} and {other.name} cannot be used together")


def run_pass(step: ModulePass, module: ModuleOp, context: Context, explain: bool = False) -> Report:
    report = Report(step.name, explain)
    # Our own passes record a change of state themselves; a weights file holds no names, so it must be remembered.
    before = {} if isinstance(step, Pass) else {f: list(interface(f).state) for f in functions(module)}
    start = time.perf_counter()
    if isinstance(step, Pass):
        step.run_on(module, report)
        if not report.applied:
            report.notes.append("nothing to do")
    else:
        step.apply(context, module)
    report.seconds = time.perf_counter() - start
    if not type(step).__module__.startswith(f"{__package__}."):
        try:
            verify(module)
        except PirkitError as error:
            raise PirkitError(f"pass {step.name} left an invalid program: {error}") from None
    for function, names in before.items():
        if function.parent is not None and set(interface(function).state) != set(names):
            function.attributes.setdefault(SAVED_STATE, ArrayAttr(map(StringAttr, names)))
    return report


class PassManager:
    """With `auto_solve_conflict`, passes run by phase and priority; without it, as given. None is ever dropped."""

    def __init__(
        self, passes: Sequence[ModulePass], context: PassContext | None = None, auto_solve_conflict: bool = True
    ) -> None:
        self.context = context or PassContext()
        self.passes = sorted(passes, key=_slot) if auto_solve_conflict else list(passes)
        _check_conflicts([*self.context.passes, *self.passes])

    @property
    def names(self) -> list[str]:
        """In the order of running, and in Paddle's spelling."""
        return [step.name.replace("-", "_") for step in self.passes]

    def apply(
        self,
        main_programs: AnyProgram | Sequence[AnyProgram],
        startup_programs: Any = None,
        *,
        after_each: Callable[[ModulePass, ModuleOp], None] | None = None,
        explain: bool = False,
    ) -> PassContext:
        """Startup programs are left alone: state that a pass adds carries its own value, and a parameter-server job
        takes a copy."""
        self.context.programs = [open_program(program) for program in _listed(main_programs)]
        modules = [module_to_edit(program) for program in self.context.programs]
        context = new_context()
        startups = _listed(startup_programs)
        for step in self.passes:
            for module, startup in zip(modules, chain(startups, repeat(None))):
                if take := getattr(step, "take_surroundings", None):
                    take(module, None if startup is None else module_of(startup), self.context.get_attr("ps_mode"))
                self.context.reports.append(run_pass(step, module, context, explain))
                for key, value in step.published(module).items() if isinstance(step, Pass) else ():
                    self.context.set_attr(key, value)
                if after_each is not None:
                    after_each(step, module)
            self.context.passes.append(step)
        for module in modules if self.passes else ():
            verify(module)
        return self.context


def passes_of(plan: Plan, module: ModuleOp) -> list[ModulePass]:
    """The plan's passes, and propagation and lowering if there is a mesh, in the order in which they run."""
    try:
        passes = [new_pass(name, options) for name, options in plan.passes.items()]
    except PirkitError as error:
        raise PirkitError(f"{plan.file}: [passes]: {error}") from None
    schedulers = [step.name for step in passes if isinstance(step, Pass) and step.cuts_jobs]
    if len(schedulers) > 1:
        raise PirkitError(f"{plan.file}: [passes]: {' and '.join(schedulers)} cannot be used together")
    if plan.ps is not None:
        from .ps.sequence import job_passes

        if schedulers:
            raise PirkitError(f"{plan.file}: [ps] and {schedulers[0]} cannot be used together")
        passes += map(new_pass, job_passes(plan.ps, module, {canonical(step.name) for step in passes}))
    if plan.pipeline and not schedulers:
        passes.append(
            new_pass("pipeline-scheduler-1F1B", {"num_micro_batches": plan.mesh.ways([plan.pipeline["axis"]])})
        )
    lowers = any((schedulers or mesh_of(function).names) and not is_local(function) for function in functions(module))
    if lowers:
        listed = {canonical(step.name) for step in passes}
        passes += [new_pass(name) for name in ("spmd-propagate", "spmd-lower") if name not in listed]
    parts = (part for step in passes for part in (step.parts() if isinstance(step, Pass) else [step]))
    return sorted((part for part in parts if lowers or not getattr(part, "is_repeat", False)), key=_slot)


def apply_plan(
    program: AnyProgram, plan: Plan, *, after_each: Callable[[ModulePass, ModuleOp], None] | None = None
) -> Reports:
    """Annotate a program as the plan says, and run the plan's passes, propagation and lowering on it."""
    program = open_program(program)
    module = module_to_edit(program)
    for function in functions(module):
        annotate(function, plan)
    manager = PassManager(passes_of(plan, module), auto_solve_conflict=False)
    return Reports(manager.apply(program, after_each=after_each))
