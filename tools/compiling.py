"""The main job, for `pirkit-opt` and for callers: a program and a plan in, a program and its report out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.ir.program import functions
from ..formats.paddle.notes import ExportNote
from ..formats.plan import Plan
from ..passes.base import Report
from ..passes.manager import PassManager, passes_of
from ..spmd.annotation.plan import annotate

if TYPE_CHECKING:
    from .report.document import CostReport


class Compilation:
    """Annotates the module at once, and changes it in place. `passes` of None are the plan's."""

    def __init__(self, module: ModuleOp, plan: Plan, passes: Sequence[ModulePass] | None, is_reported: bool) -> None:
        self.module, self.reports, self.recorder = module, list[Report](), None
        if is_reported:
            from .report.recorder import Recorder

            self.recorder = Recorder(module)
        for function in functions(module):
            annotate(function, plan)
        if self.recorder:
            self.recorder.look_at_plan()
        self.passes = passes_of(plan, module) if passes is None else list(passes)

    def run(self, after_each: Callable[[ModulePass, ModuleOp], None] | None = None, explain: bool = False) -> None:
        def observe(step: ModulePass, module: ModuleOp) -> None:
            if self.recorder:
                self.recorder.look(step.name)
            if after_each:
                after_each(step, module)

        manager = PassManager(self.passes, auto_solve_conflict=False)
        self.reports = manager.apply(self.module, after_each=observe, explain=explain or bool(self.recorder)).reports


def report_on(
    jobs: Sequence[Compilation],
    shapes: Mapping[str, tuple[int, ...]] | None,
    source: str,
    export_notes: Sequence[ExportNote] = (),
) -> CostReport:
    """`shapes` are those of the inputs, which come from `source`. Of several programs, only the passes are reported."""
    from .report.document import CostReport
    from .report.summary import summarise

    recorder = jobs[0].recorder if len(jobs) == 1 else None
    data = summarise(recorder, [report for job in jobs for report in job.reports], shapes, source)
    return CostReport(data | {"export_notes": [note._asdict() for note in export_notes]})
