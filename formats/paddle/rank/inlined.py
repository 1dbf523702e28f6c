"""A pipeline as one block in which each op names its job.

Unfusing changes what a forward job hands to a backward one. In one block that is plain dataflow, and what crosses
between jobs is worked out afterwards.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from ....analysis.stages import Stages
from ....dialects.dist.jobs import SCHEDULED, JobOp
from ....dialects.dist.pipeline import is_accumulation, is_per_micro_batch
from ....dialects.ir.builder import JOB
from ....dialects.ir.control_flow import yielded


@dataclass(frozen=True)
class Unit:
    """What becomes one Paddle program on each rank of a stage."""

    name: str
    stage: int
    kind: str = ""
    is_per_micro_batch: bool = False


Run = tuple[Unit, int | None]
"""A unit, and its micro-batch if it has one."""


def scope_of(op: Operation) -> Hashable:
    """Within a scope, an op may take the result of an earlier one: the scheduled jobs of a chunk run in that order."""
    tag = op.attributes.get(JOB)
    return op.parent, tag.data.partition(" ")[0] if isinstance(tag, StringAttr) else None


class InlinedPipeline:
    """Edits the function. Inputs, state and results stay outside the units; an accumulation joins the job before it."""

    def __init__(self, function: func.FuncOp) -> None:
        stages = Stages(function)
        self.axis, self.micro_batches = stages.pipeline.axis, stages.pipeline.micro_batches
        self._units: dict[StringAttr, Unit] = {}
        tags = {job: self._add_unit(job, index) for index, job in enumerate(stages.pipeline.jobs)}
        self.runs: list[list[Run]] = [
            [(self._units[tags[op]], index) for op, index in stages.runs(stage) if isinstance(op, JobOp)]
            for stage in range(stages.count)
        ]
        for op in filter(is_accumulation, stages.ops):
            job = op.operands[0].owner
            assert isinstance(job, JobOp)
            op.attributes[JOB] = tags[job]
        for job, tag in tags.items():
            _inline(job, tag)

    def _add_unit(self, job: JobOp, index: int) -> StringAttr:
        is_scheduled = job.kind in SCHEDULED
        name = f"stage{job.stage}-{job.kind}{job.chunk if is_scheduled else index}"
        tag = StringAttr(f"{job.stage}.{job.chunk} {name}" if is_scheduled else name)
        self._units[tag] = Unit(name, job.stage, job.kind, is_per_micro_batch(job))
        return tag

    def holds(self, op: Operation) -> bool:
        return JOB in op.attributes

    def unit_of(self, op: Operation) -> Unit:
        tag = op.attributes[JOB]
        assert isinstance(tag, StringAttr)
        return self._units[tag]


def _inline(job: JobOp, tag: StringAttr) -> None:
    outer = job.parent
    assert outer is not None
    for result, value in zip(job.results, yielded(job.body)):
        result.replace_all_uses_with(value)
    for op in list(job.body.block.ops)[:-1]:
        for inner in op.walk() if op.regions else [op]:
            inner.attributes[JOB] = tag
        op.detach()
        outer.insert_op_before(op, job)
    outer.erase_op(job)
