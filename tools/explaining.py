"""`--explain NAME`: how often a pass or a pattern fired, and what stopped its near matches."""

from collections.abc import Sequence

from xdsl.passes import ModulePass

from ..dialects.errors import PirkitError, suggest
from ..formats.plan import Plan
from ..passes.context import Report
from ..passes.declaration import declaration_of
from ..passes.options import canonical
from ..passes.planning import parts_of
from ..passes.registry import find_pass, new_pass


def expect_to_run(name: str, passes: Sequence[ModulePass], plan: Plan) -> None:
    if name == "fuse" and name in plan.passes:
        return  # a plan runs its parts in its place
    steps = [*passes, *(part for step in passes for part in parts_of(step))]
    known = {canonical(known) for step in steps for known in (step.name, *declaration_of(step).explained_patterns)}
    if canonical(name) not in known:
        raise PirkitError(f"--explain {name}: no such pass or pattern runs{suggest(canonical(name), known)}")


def _of_pass(name: str, passes: Sequence[ModulePass], reports: Sequence[Report]) -> tuple[int, list[str]]:
    step = next((step for step in passes if canonical(step.name) == name), None) or new_pass(name)
    names = {name, *(canonical(part.name) for part in parts_of(step))}
    own = [report for report in reports if canonical(report.name) in names]
    others = [report for report in reports if canonical(report.name) not in names]
    own += [part for report in others for part in report.parts.values() if canonical(part.name) in names]
    # A count such as "linear (backward)" is a part of that of "linear".
    rewrites = sum(times for report in own for what, times in report.applied.items() if "(" not in what)
    return rewrites, [miss for report in own for miss in report.near_misses]


def _of_pattern(name: str, reports: Sequence[Report]) -> tuple[int, list[str]]:
    rewrites = sum(times for report in reports for what, times in report.applied.items() if canonical(what) == name)
    return rewrites, [miss for report in reports for miss in report.near_misses if f": {name}: " in canonical(miss)]


def explanation(name: str, passes: Sequence[ModulePass], reports: Sequence[Report]) -> str:
    if find_pass(name):
        rewrites, misses = _of_pass(canonical(name), passes, reports)
    else:
        rewrites, misses = _of_pattern(canonical(name), reports)
    return "\n".join([*misses, f"{name}: {rewrites} rewrites, {len(misses)} near misses"])
