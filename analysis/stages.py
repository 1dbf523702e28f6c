"""What each stage of a pipelined program runs, and in which order."""

from collections.abc import Iterator

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ..dialects.define.definition import pd
from ..dialects.dist.jobs import SCHEDULED, JobOp, holders
from ..dialects.dist.pipeline import Pipeline, is_accumulation, is_per_micro_batch
from ..dialects.ir.operation import is_op
from .dataflow import outer_reads


class Stages:
    """Transfers follow from dataflow: a value goes to each stage that reads it."""

    def __init__(self, function: func.FuncOp) -> None:
        self.pipeline = Pipeline.of(function)
        self.count = len(self.pipeline.schedule.stages)
        self.ops = list(function.body.block.ops)[:-1]
        self.reads = {op: outer_reads(op) for op in self.ops}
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
        if is_accumulation(op):
            return self.of[op.operands[0].owner]
        if isinstance(op, JobOp):
            return (op.stage,)
        return holders(op) or tuple(range(self.count))

    def receivers(self, value: SSAValue) -> dict[int, Operation]:
        """The stages to which a value is sent, each with an op that reads it there."""
        having = self.of[value.owner]
        readers = self.readers.get(value, ())
        return {stage: reader for reader in readers for stage in self.of[reader] if stage not in having}

    def runs(self, stage: int) -> Iterator[tuple[Operation, int | None]]:
        """Each op of a stage, with its micro-batch. Inputs and state come first, and accumulation goes with jobs."""
        own = [op for op in self.ops_on[stage] if not is_accumulation(op)]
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
