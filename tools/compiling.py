"""The main job, which `pirkit-opt` and `compile_program` share: annotate, run the passes, check and record each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..formats.paddle.notes import ExportNote
from ..formats.plan import Plan
from ..formats.programs import OpenProgram, module_of, module_to_edit
from ..passes.context import Report
from ..passes.manager import AfterEach
from ..passes.planning import prepare_plan

# A job without a check or a report starts without their code.
if TYPE_CHECKING:
    from ..analysis.cost.cluster import Cluster
    from ..verify.checker import Checker
    from ..verify.exact.verifier import Verifier
    from .report.document import CostReport
    from .report.recorder import Recorder

Arrays = Mapping[str, np.ndarray]


class Compilation:
    """Annotates the program at once; `run` then rewrites it in place. `passes` of None are the plan's.

    `progress` is entered around each slow step, with its description.
    """

    def __init__(
        self,
        program: OpenProgram,
        plan: Plan,
        passes: Sequence[ModulePass] | None,
        is_reported: bool,
        progress: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.program = program
        module = module_to_edit(program)
        self.progress = progress
        self.checker: Checker | None = None
        self.verifier: Verifier | None = None
        self.recorder: Recorder | None = None
        if is_reported:
            from .report import recorder

            self.recorder = recorder.Recorder(module)
        self.manager = prepare_plan(module, plan, passes)
        if self.recorder:
            self.recorder.look_at_plan()

    @property
    def reports(self) -> list[Report]:
        return self.manager.context.reports

    def check_with(self, inputs: Arrays | None, weights: Arrays | None) -> None:
        """Run the program as it is now, and have `run` compare it with the program after each pass."""
        from ..verify.checker import Checker

        with self.progress("running the original"):
            self.checker = Checker(self.program, inputs, weights)

    def verify_each(self) -> None:
        """Have `run` show that the program after each pass equals the one that it is now."""
        from ..verify.exact.verifier import Verifier

        self.verifier = Verifier(module_of(self.program).clone())

    def run(
        self, after_each: AfterEach | None = None, explain: bool = False, passed: Callable[[], None] | None = None
    ) -> None:
        """`after_each` is called before a pass is checked, and `passed` after that."""

        def observe(step: ModulePass, module: ModuleOp) -> None:
            if self.recorder:
                self.recorder.look(step.name)
            if after_each:
                after_each(step, module)
            if self.verifier:
                with self.progress(f"verifying {step.name}"):
                    self.verifier.verify_pass(step, module)
            if self.checker:
                with self.progress(f"checking {step.name}"):
                    self.checker.check_pass(step, module)
            if passed:
                passed()

        self.manager.apply(self.program, after_each=observe, explain=explain or bool(self.recorder))


def report_on(
    compilations: Sequence[Compilation],
    shapes: Mapping[str, tuple[int, ...]] | None,
    source: str,
    export_notes: Sequence[ExportNote] = (),
    cluster: Cluster | None = None,
) -> CostReport:
    """`shapes` are those of the inputs, which come from `source`. Of several programs, only the passes are reported."""
    from .report.document import CostReport
    from .report.summary import summarise

    recorder = compilations[0].recorder if len(compilations) == 1 else None
    reports = [report for compilation in compilations for report in compilation.reports]
    data = summarise(recorder, reports, shapes, source, cluster)
    return CostReport(data | {"export_notes": [note._asdict() for note in export_notes]})
