"""What each stage of a pipelined program runs, and in which order."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ..dialects.define.definition import dist, pd
from ..dialects.dist.jobs import SCHEDULED, JobOp, holders
from ..dialects.dist.pipeline import Pipeline, is_accumulation, is_per_micro_batch
from ..dialects.ir.control_flow import yielded
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.ir.program import ops_of_block
from .liveness import Lifetimes


class JobMemory(NamedTuple):
    """When a job frees what."""

    consumed: list[SSAValue]
    """The outer values that nothing on its stage reads after it. Each goes with its last reader within the job."""
    summed: dict[SSAValue, DefinedOp]
    """Its values that only a sum over the micro-batches takes, each with that accumulation."""
    first_run: Lifetimes
    later_runs: Lifetimes
    """Once the sums exist, each of `summed` is added to its sum as soon as the job is done with it."""


class Stages:
    """Transfers follow from dataflow: a value goes to each stage that reads it."""

    def __init__(self, function: func.FuncOp) -> None:
        self.pipeline = Pipeline.of(function)
        self.count = len(self.pipeline.schedule.stages)
        self.ops = list(ops_of_block(function.body.block))[:-1]
        self.reads = {op: self.pipeline.reads_of(op) for op in self.ops}
        self.accumulations = set(filter(is_accumulation, self.ops))
        self.memory_of = cache(self._memory_of)
        self.readers: dict[SSAValue, list[Operation]] = {}
        self.of: dict[Operation | Block, tuple[int, ...]] = {}
        """The stages that run an op. The first of them sends its results."""
        self.ops_on: list[list[Operation]] = [[] for _ in range(self.count)]
        for op in self.ops:
            self.of[op] = self._stages_of(op)
            for stage in self.of[op]:
                self.ops_on[stage].append(op)
            for value in self.reads[op]:
                self.readers.setdefault(value, []).append(op)

    def _stages_of(self, op: Operation) -> tuple[int, ...]:
        if op in self.accumulations:
            return self.of[op.operands[0].owner]
        if isinstance(op, JobOp):
            return (op.stage,)
        return holders(op) or tuple(range(self.count))

    def receivers(self, value: SSAValue) -> dict[int, Operation]:
        """The stages to which a value is sent, each with an op that reads it there."""
        having = self.of[value.owner]
        found: dict[int, Operation] = {}
        for reader in self.readers.get(value, ()):
            for stage in self.of[reader]:
                if stage not in having:
                    found[stage] = reader
        return found

    def _memory_of(self, job: JobOp) -> JobMemory:
        consumed = [value for value in self.reads[job] if self._is_last_reader(job, value)]
        summed: dict[SSAValue, DefinedOp] = {}
        block = job.body.block
        inner_values = yielded(job.body)
        times_yielded = Counter(inner_values)
        for inner, result in zip(inner_values, job.results):
            reader, *others = self.readers.get(result, [job])
            is_own = inner.owner.parent is block and times_yielded[inner] == 1
            if is_own and not others and isinstance(reader, DefinedOp) and is_op(reader, dist.all_reduce):
                summed[inner] = reader
        first_run = Lifetimes(block, consumed)
        later_runs = Lifetimes(block, consumed, summed) if summed else first_run
        return JobMemory(consumed, summed, first_run, later_runs)

    def readers_on(self, stage: int, value: SSAValue) -> list[Operation]:
        """In the program's order. An accumulation is not among them: it takes its part as that is made."""
        return [op for op in self.readers.get(value, ()) if stage in self.of[op] and op not in self.accumulations]

    def _is_last_reader(self, job: JobOp, value: SSAValue) -> bool:
        """Whatever the schedule, a job runs after those whose results it reads."""
        *earlier, last = self.readers_on(job.stage, value)
        if last is not job or not is_per_micro_batch(job):
            return last is job
        if not is_per_micro_batch(value.owner):
            return False
        return all(any(job in self.readers.get(result, ()) for result in other.results) for other in earlier)

    def runs(self, stage: int) -> Iterator[tuple[Operation, int | None]]:
        """Each op of a stage, with its micro-batch. Inputs and state come first, and accumulation goes with jobs."""
        own = [op for op in self.ops_on[stage] if op not in self.accumulations]
        own.sort(key=lambda op: not is_op(op, pd.data, pd.parameter))
        scheduled = {(op.kind, op.chunk): op for op in own if isinstance(op, JobOp) and op.kind in SCHEDULED}
        first_scheduled = next(iter(scheduled.values()), None)
        for op in own:
            if op is first_scheduled:
                for action in self.pipeline.schedule.stages[stage]:
                    yield scheduled[action.kind, action.chunk], action.micro_batch
            elif not is_per_micro_batch(op):
                yield op, None
            elif op not in scheduled.values():
                for micro_batch in range(self.pipeline.micro_batches):
                    yield op, micro_batch
