"""What the parameter-server passes share."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from xdsl.dialects.builtin import ModuleOp

from ...dialects.dist.program import is_local, mesh_of
from ...dialects.errors import PirkitError, ShapeError
from ...dialects.ir.places import place
from ...dialects.ps import ops as ps
from ...dialects.ps.job import TRAINER, PsJob, ops_of
from ...dialects.ps.settings import MODES, PS, Settings
from ...formats.programs import AnyProgram, module_of
from ..base import Pass, PassType, Phase, Report
from ..context import PassContext
from .devices import label_devices
from .rows import Idle, idle_rows


@dataclass(frozen=True)
class PsPass(Pass):
    """Rewrites a whole job. Its options change the job's settings, until the batch has been split."""

    phase, type = Phase.SHARDING, PassType.PARALLEL_OPT
    default_mode: ClassVar[str] = "sync"
    """For a program that no plan has annotated."""

    trainers: int | None = None
    servers: int | None = None
    mode: str | None = None

    def rewrite(self, job: PsJob, report: Report) -> None:
        """Does nothing if it has been done."""
        raise NotImplementedError

    def take_from_caller(self, module: ModuleOp, startup: AnyProgram | None, context: PassContext) -> None:
        self.take_surroundings(module, None if startup is None else module_of(startup), context.get_attr("ps_mode"))

    def take_surroundings(self, module: ModuleOp, startup: ModuleOp | None, ps_mode: Any) -> None:
        """The startup program, and the mode if the context has Paddle's `ps_mode`."""
        if ps_mode is not None and PS not in (main := PsJob(module).main).attributes:
            try:
                Settings.of({"mode": dict(enumerate(MODES)).get(ps_mode, ps_mode)}).store(main)
            except ShapeError as error:
                raise PirkitError(f"{self.name}: ps_mode {ps_mode!r}: {error}") from None

    def run_on(self, module: ModuleOp, report: Report) -> None:
        job = PsJob(module)
        try:
            self._configure(job)
            self.rewrite(job, report)
        except ShapeError as error:
            raise PirkitError(f"{place(module)}: {self.name}: {error}") from None

    def _configure(self, job: PsJob) -> None:
        main, is_new = job.main, PS not in job.main.attributes
        if mesh_of(main).names not in ((), (TRAINER,)) or (is_new and is_local(main)):
            raise ShapeError("it needs a whole program without a mesh")
        given = {key: value for key in ("trainers", "servers", "mode") if (value := getattr(self, key)) is not None}
        settings = Settings.of({"mode": self.default_mode} | given) if is_new else replace(job.settings, **given)
        if not is_new and settings != job.settings and (is_local(main) or len(job.clients) > 1):
            raise ShapeError("the job is already split, so its trainers, servers and mode cannot change")
        if not is_local(main) and not job.has_roles:
            label_devices(main, settings.devices)
        replace(settings, devices={}).store(main)

    def build_on(self, other: "PsPass", job: PsJob, report: Report) -> None:
        earlier = Report(other.name)
        other.rewrite(job, earlier)
        report.notes += [f"ran {other.name} first"] * bool(earlier.applied) + earlier.notes
        for what, times in earlier.applied.items():
            report.count(what, times)

    def why_unequal(self, module: ModuleOp) -> str | None:
        job = PsJob(module)
        if not is_local(job.main):
            return None
        if not (settings := job.settings).is_synchronous:
            return f'mode {settings.mode!r} does not promise the results of one process; check with mode = "sync"'
        for table in ops_of(job.server, ps.sparse_table):
            if table["on_first_use"]:
                return f"{table['table']!r} holds only the rows that were used, so it has no equal in one process"
            if table["lazy"] and job.server and idle_rows(job.server, table) is not Idle.STILL:
                moved = "one process also moves the others, unless their moments are 0 and nothing decays"
                return f"{table['table']!r} is updated only in the rows of a batch; {moved}"
        return None
