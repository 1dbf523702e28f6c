"""Check a pipelined program before it runs: its form, and that its schedule is complete and cannot deadlock."""

from collections import Counter
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation

from ..define.definition import dist, pd
from ..define.kinds import INT64, TEXT, ListKind, checked, python_value
from ..errors import ShapeError
from ..ir.dataflow import outer_reads
from ..ir.operation import DefinedOp, is_op
from .jobs import MICRO_BATCHES, SCHEDULE, SCHEDULED, JobOp, Schedule, holders, job_needs, settings_of
from .placement import MICRO, Mesh


@dataclass(frozen=True)
class Pipeline:
    axis: str
    micro_batches: int
    schedule: Schedule
    jobs: list[JobOp]

    @staticmethod
    def of(function: func.FuncOp) -> "Pipeline":
        count = checked(INT64, MICRO_BATCHES, python_value(function.attributes.get(MICRO_BATCHES)))
        lines = checked(ListKind(TEXT), SCHEDULE, python_value(function.attributes[SCHEDULE]))
        jobs = [op for op in function.body.block.ops if isinstance(op, JobOp)]
        return Pipeline(settings_of(function).get("axis", ""), count, Schedule.parse(lines), jobs)

    def check(self, function: func.FuncOp, mesh: Mesh) -> None:
        if self.axis not in mesh.names or mesh.ways([self.axis]) != len(self.schedule.stages):
            raise ShapeError(
                f"the schedule has {len(self.schedule.stages)} stages, which axis {self.axis!r} of {mesh} lacks"
            )
        stages = range(len(self.schedule.stages))
        wanted = Counter((job.stage, job.kind, job.chunk) for job in self.jobs if job.kind in SCHEDULED)
        listed = Counter((s, a.kind, a.chunk, a.micro_batch) for s in stages for a in self.schedule.stages[s])
        is_complete = (
            len(listed) == len(wanted) * self.micro_batches
            and max((*wanted.values(), *listed.values()), default=0) == 1
        )
        if not is_complete or any(key[:3] not in wanted or key[3] >= self.micro_batches for key in listed):
            raise ShapeError("the schedule must run each F, B and W job once for each micro-batch")
        self.schedule.timeline(job_needs(self.jobs), dict.fromkeys(SCHEDULED, 1))
        scheduled = [index for index, job in enumerate(self.jobs) if job.kind in SCHEDULED]
        if scheduled[-1] - scheduled[0] >= len(scheduled):
            raise ShapeError("P and O jobs must come before or after all the scheduled ones")
        for op in list(function.body.block.ops)[:-1]:
            if any(stage not in stages for stage in ([op.stage] if isinstance(op, JobOp) else holders(op) or ())):
                raise ShapeError(f"a {op.name} names a stage that does not exist")
            _check_reads(op)


def is_accumulation(op: object) -> bool:
    return isinstance(op, DefinedOp) and is_op(op, dist.all_reduce, dist.all_gather) and op["over"].names == (MICRO,)


def is_per_micro_batch(op: object) -> bool:
    return isinstance(op, JobOp) and op.kind != "O"


def _check_reads(op: Operation) -> None:
    if not (isinstance(op, JobOp) or is_accumulation(op) or is_op(op, pd.data, pd.parameter, pd.fetch, pd.write_back)):
        raise ShapeError(f"{op.name} must be inside a job")
    for owner in (value.owner for value in outer_reads(op)):
        is_scheduled = isinstance(op, JobOp) and op.kind in SCHEDULED
        if is_accumulation(op) != is_per_micro_batch(owner) and not is_scheduled:
            raise ShapeError(f"a {op.name} mixes values of one micro-batch with values of the whole batch")
        source = owner.operands[0].owner if isinstance(owner, DefinedOp) and is_accumulation(owner) else None
        if is_scheduled and (
            (isinstance(source, JobOp) and source.kind != "P") or (isinstance(owner, JobOp) and owner.kind == "P")
        ):
            raise ShapeError("a scheduled job reads a result that is not ready while the schedule runs")
