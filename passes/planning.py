"""From a plan to the passes that carry it out."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.collector import collector_paused
from ..dialects.dist.program import is_local, mesh_of
from ..dialects.errors import PirkitError
from ..dialects.ir.program import functions
from ..formats.plan import Plan
from ..formats.programs import AnyProgram, module_to_edit, open_program
from ..spmd.annotation.plan import annotate
from .base import Pass
from .context import Reports
from .declaration import declaration_of
from .manager import AfterEach, PassManager, in_order
from .options import canonical
from .registry import new_pass


def parts_of(step: ModulePass) -> Sequence[ModulePass]:
    return step.parts() if isinstance(step, Pass) else [step]


def _listed_passes(plan: Plan) -> list[ModulePass]:
    try:
        return [new_pass(name, options) for name, options in plan.passes.items()]
    except PirkitError as error:
        raise PirkitError(f"{plan.file}: [passes]: {error}") from None


def _scheduler_name(plan: Plan, passes: Sequence[ModulePass]) -> str | None:
    names = [step.name for step in passes if declaration_of(step).cuts_jobs]
    if len(names) > 1:
        raise PirkitError(f"{plan.file}: [passes]: {' and '.join(names)} cannot be used together")
    if names and plan.ps is not None:
        raise PirkitError(f"{plan.file}: [ps] and {names[0]} cannot be used together")
    return names[0] if names else None


def passes_of(plan: Plan, module: ModuleOp) -> list[ModulePass]:
    """The plan's passes, and propagation and lowering if there is a mesh, in the order in which they run."""
    passes = _listed_passes(plan)
    listed = {canonical(step.name) for step in passes}
    scheduler = _scheduler_name(plan, passes)
    if plan.ps is not None:
        from .ps.sequence import job_passes  # only a parameter-server job pays for the import

        passes += map(new_pass, job_passes(plan.ps, module, listed))
    if plan.pipeline and not scheduler:
        stages = plan.mesh.ways([plan.pipeline["axis"]])
        passes.append(new_pass("pipeline-scheduler-1F1B", {"num_micro_batches": stages}))
    whole = [function for function in functions(module) if not is_local(function)]
    lowers = any(scheduler or mesh_of(function).names for function in whole)
    if lowers:
        implied = ["spmd-propagate", "spmd-lower", *["regather-activations"] * bool(plan.activations)]
        passes += [new_pass(name) for name in implied if name not in listed]
    parts = [part for step in passes for part in parts_of(step)]
    return in_order(part for part in parts if lowers or not declaration_of(part).is_repeat)


def prepare_plan(module: ModuleOp, plan: Plan, passes: Sequence[ModulePass] | None = None) -> PassManager:
    """Annotate the module as the plan says. Gives a manager of the plan's passes, or of `passes` in their place."""
    for function in functions(module):
        annotate(function, plan)
    if passes is None:
        passes = passes_of(plan, module)
    return PassManager(passes, auto_solve_conflict=False)


@collector_paused()
def apply_plan(program: AnyProgram, plan: Plan, *, after_each: AfterEach | None = None) -> Reports:
    """Annotate a program as the plan says, and run the plan's passes, propagation and lowering on it."""
    program = open_program(program)
    manager = prepare_plan(module_to_edit(program), plan)
    return Reports(manager.apply(program, after_each=after_each))
