"""Check a pipelined program before it runs: its form, and that its schedule is complete and cannot deadlock."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ..caching import cached_property
from ..define.definition import dist, pd
from ..define.kinds import INT64, TEXT, ListKind, checked, python_value
from ..errors import ShapeError
from ..ir.dataflow import outer_reads
from ..ir.operation import DefinedOp, is_op
from ..ir.program import ops_of_block
from ..ir.xdsl_internals import operands_of
from .jobs import MICRO_BATCHES, SCHEDULE, SCHEDULED, Action, JobOp, Schedule, Key, holders, settings_of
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
        jobs = [op for op in ops_of_block(function.body.block) if type(op) is JobOp]
        return Pipeline(settings_of(function).get("axis", ""), count, Schedule.parse(lines), jobs)

    @cached_property
    def _job_reads(self) -> dict[Operation, list[SSAValue]]:
        return {job: outer_reads(job) for job in self.jobs}

    def reads_of(self, op: Operation) -> Sequence[SSAValue]:
        """What an op of the function's own block takes from the others."""
        return self._job_reads[op] if op in self._job_reads else outer_reads(op)

    @cached_property
    def needs(self) -> dict[Key, list[Key]]:
        """For each scheduled job, those whose results for the same micro-batch it reads."""
        keys: dict[Any, Key] = {job: (job.stage, job.kind, job.chunk) for job in self.jobs if job.kind in SCHEDULED}
        needs: dict[Key, list[Key]] = {}
        for job, key in keys.items():
            producers = dict.fromkeys([value.owner for value in self._job_reads[job]])
            needs[key] = [keys[producer] for producer in producers if producer in keys]
        return needs

    def check(self, function: func.FuncOp, mesh: Mesh) -> None:
        stage_count = len(self.schedule.stages)
        if self.axis not in mesh.names or mesh.ways([self.axis]) != stage_count:
            raise ShapeError(f"the schedule has {stage_count} stages, which axis {self.axis!r} of {mesh} lacks")
        if not self._is_complete():
            raise ShapeError("the schedule must run each F, B and W job once for each micro-batch")
        self.schedule.timeline(self.needs, dict.fromkeys(SCHEDULED, 1))  # it raises on a deadlock
        scheduled = [index for index, job in enumerate(self.jobs) if job.kind in SCHEDULED]
        if scheduled[-1] - scheduled[0] >= len(scheduled):
            raise ShapeError("P and O jobs must come before or after all the scheduled ones")
        existing = set(range(stage_count))
        for op in list(ops_of_block(function.body.block))[:-1]:
            if not existing.issuperset([op.stage] if type(op) is JobOp else holders(op) or ()):
                raise ShapeError(f"a {op.name} names a stage that does not exist")
            _check_reads(op, self.reads_of(op))

    def _is_complete(self) -> bool:
        jobs = [(job.stage, job.kind, job.chunk) for job in self.jobs if job.kind in SCHEDULED]
        known = set(jobs)
        if not jobs or len(known) != len(jobs):
            return False
        runs: set[tuple[int, Action]] = set()
        for stage, actions in enumerate(self.schedule.stages):
            for action in actions:
                exists = (stage, action.kind, action.chunk) in known and action.micro_batch < self.micro_batches
                if not exists or (stage, action) in runs:
                    return False
                runs.add((stage, action))
        return len(runs) == len(jobs) * self.micro_batches


_ACCUMULATING = ("dist.all_reduce", "dist.all_gather")


def is_accumulation(op: Any) -> bool:
    """`op` may also be a block, as a value's owner may."""
    return getattr(op, "name", "") in _ACCUMULATING and op.call.attributes["over"].names == (MICRO,)


def is_per_micro_batch(op: object) -> bool:
    return isinstance(op, JobOp) and op.kind != "O"


def _check_reads(op: Operation, reads: Sequence[SSAValue]) -> None:
    is_named = isinstance(op, DefinedOp) and op.DEFINITION.is_named
    accumulates = not is_named and is_accumulation(op)
    if not (is_named or accumulates or isinstance(op, JobOp)):
        raise ShapeError(f"{op.name} must be inside a job")
    if not reads:
        return
    producers = {value.owner for value in reads}
    if isinstance(op, JobOp) and op.kind in SCHEDULED:
        if not all(map(_is_ready_for_schedule, producers)):
            raise ShapeError("a scheduled job reads a result that is not ready while the schedule runs")
    elif any(accumulates != is_per_micro_batch(producer) for producer in producers):
        raise ShapeError(f"a {op.name} mixes values of one micro-batch with values of the whole batch")


def _is_ready_for_schedule(producer: object) -> bool:
    """A P job's results are ready once accumulated, and they are the only accumulated ones that are."""
    if isinstance(producer, JobOp):
        return producer.kind != "P"
    if isinstance(producer, DefinedOp) and is_accumulation(producer):
        source = producer.operands[0].owner
        return not isinstance(source, JobOp) or source.kind == "P"
    return True
