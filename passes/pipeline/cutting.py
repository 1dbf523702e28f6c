"""Cut a lowered, micro-batched program into `dist.job` regions.

Each op moves into the job that `Assignment` gives it, along with copies of the repeatable ops that it reads. Only the
program's interface and the accumulations over micro-batches stay outside jobs.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Block, Operation, Region, SSAValue

from ...analysis.dataflow import backward_slice, outer_reads, values_needed
from ...analysis.dead_code import is_pure, remove_dead_code
from ...analysis.training_step import is_fused_update
from ...dialects.define.definition import dist, pd
from ...dialects.define.kinds import LONGS
from ...dialects.dist.attributes import MeshAttr
from ...dialects.dist.jobs import STAGES, JobOp
from ...dialects.dist.pipeline import is_accumulation
from ...dialects.dist.placement import MICRO
from ...dialects.dist.program import MESH, mesh_of
from ...dialects.interface import named_ops
from ...dialects.ir.builder import Builder
from ...dialects.ir.dataflow import with_inner_ops
from ...dialects.ir.expansion import expand_all
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import of_kind, ops_of_block
from ...dialects.ir.xdsl_internals import append, detach, operands_of, replace_operands, uses_of
from ...dialects.types import meta_of
from ..outlining import enclose
from ..training.guard import Guard, open_guard
from .assignment import Assignment, JobKey, Period
from .batch_sizes import accumulate_before_other_axes
from .dataflow import Dataflow, is_source
from .layout import Layout
from .statistics import without_waiting
from .weight_gradients import unread_factor

_FIRST_AFTERWARDS = JobKey(Period.AFTER, 0, "O", 0)


def cut(function: func.FuncOp, splits_backward: bool, local_statistics: bool) -> str:
    """Gives the kinds of scheduled job that the program has: F, FB or FBW."""
    block = function.body.block
    guard = open_guard(block)  # gradient merge's `if` around the optimizer: each stage gets its own
    expand_all(block, is_fused_update)  # one such op may update the parameters of several stages
    kept = {value.owner for value in guard.otherwise.values()} if guard else set()
    tidy = partial(remove_dead_code, block, lambda op: is_pure(op) and op not in kept)
    tidy()
    flow = _schedulable_dataflow(function, local_statistics)
    assignment = Assignment(function, flow, Layout.of(function))
    assignment.assign(splits_backward, tidy)

    kinds = "F"
    if any(job.kind in "BW" for job in assignment.jobs.values()):
        kinds = "FBW" if splits_backward else "FB"
    cutter = _Cutter(block, assignment.flow, assignment)
    cutter.add_scheduled_jobs(kinds)
    cutter.fill_jobs()
    cutter.assemble(guard)
    if guard is not None:
        guard.discard()

    mesh = mesh_of(function)
    function.attributes[MESH] = MeshAttr(mesh.along(name for name in mesh.names if name != MICRO))
    _place_interface(function)
    return kinds


def _schedulable_dataflow(function: func.FuncOp, local_statistics: bool) -> Dataflow:
    """Edit the program until no result varies, and no micro-batch waits for the activations of others."""
    block = function.body.block
    accumulate_before_other_axes(block)
    flow = Dataflow(block)
    # A loop's counter is made with each micro-batch, but is the same for all, so their maximum will do.
    varying_results = [op for op in of_kind(flow.producers, pd.fetch, pd.write_back) if op in flow.varying]
    for op in varying_results:
        with Builder(op):
            maximum = dist.all_reduce(op.operands[0], over=mesh_of(function).along([MICRO]), kind="max")
        op.operands = [maximum.value]
    if varying_results:
        flow = Dataflow(block)
    return without_waiting(block, flow, local_statistics)


class _Cutter:
    def __init__(self, block: Block, flow: Dataflow, assignment: Assignment) -> None:
        self._block = block
        self._flow = flow
        self._assignment = assignment
        self._position = {op: index for index, op in enumerate(ops_of_block(block))}
        self._repeatable = flow.repeatable
        self._bodies: defaultdict[JobKey, Block] = defaultdict(Block)
        self._copies: defaultdict[JobKey, dict[SSAValue, SSAValue]] = defaultdict(dict)
        """Each job's own copies of repeatable values."""

    def add_scheduled_jobs(self, kinds: str) -> None:
        """The schedule names each of them, even one that stays empty."""
        for kind in kinds:
            for chunk in range(self._assignment.layout.chunks):
                self._bodies[self._assignment.scheduled_job(kind, chunk)] = Block()

    def fill_jobs(self) -> None:
        outside: list[Operation] = []
        for op in list(self._position):
            if op in self._assignment.jobs:
                self._move(op, self._assignment.jobs[op])
                continue
            outside.append(op)
            if is_accumulation(op):
                self._make_operand_in(self._assignment.job_before(op), op)
            elif is_op(op, pd.fetch, pd.write_back):
                self._make_operand_in(_FIRST_AFTERWARDS, op)
        for op in reversed(outside):
            is_leftover_check = not op.results and op.name.startswith("dist.") and isinstance(op, DefinedOp)
            if op in self._repeatable or is_leftover_check:
                self._block.erase_op(op)

    def assemble(self, guard: Guard | None) -> None:
        """Inputs and state, then each job with its accumulations, then fetches and write-backs."""
        outside = [op for op in ops_of_block(self._block) if not is_source(op)]
        for op in outside:
            detach(op)
        for job in sorted(self._bodies):
            body = self._bodies[job]
            if guard is not None and job.kind == "O":
                guard.close(body)
            job_op = enclose(body, partial(JobOp.of, job.kind, job.stage, job.chunk, Region(body)))
            self._block.add_op(job_op)
            readers = [reader for result in job_op.results for reader, _ in uses_of(result)]
            self._block.add_ops(filter(is_accumulation, readers))
        for op in outside:
            if op.parent is None:
                append(self._block, op)

    def _move(self, op: Operation, job: JobKey) -> None:
        unread = unread_factor(op) if job.kind == "W" else None
        if unread is not None and op.operands[unread].owner in self._repeatable:
            self._give_zeros(op, unread, job)  # or else ZeRO's stage 3 would gather the weight once more
        copies = self._repeat(job, values_needed(op))
        for inner in with_inner_ops(op):
            replace_operands(inner, copies)
        detach(op)
        self._append(job, op)

    def _make_operand_in(self, job: JobKey, op: Operation) -> None:
        """For an op that stays outside jobs: if it reads repeatable work, that job does the work."""
        (value,) = operands_of(op)
        if value.owner in self._repeatable:
            copies = self._repeat(job, [value])
            op.operands = [copies[value]]

    def _repeat(self, job: JobKey, values: Iterable[SSAValue]) -> dict[SSAValue, SSAValue]:
        """Copy into a job the repeatable ops behind some values, unless it has them. Gives all the job's copies."""
        copies = self._copies[job]

        def is_missing(op: Operation) -> bool:
            return op in self._repeatable and op.results[0] not in copies

        wanted: list[Any] = []
        for value in values:
            if value.owner in self._repeatable and value not in copies:
                wanted.append(value.owner)
        if wanted:
            missing = backward_slice(filter(is_missing, wanted), is_missing, self._flow.producers.__getitem__)
            for op in sorted(missing, key=self._position.__getitem__):
                self._append(job, op.clone(copies))
        return copies

    def _append(self, job: JobKey, op: Operation) -> None:
        """Where the op reads only the shape of another job's value, it gets zeros, so that nothing is kept or sent."""
        body = self._bodies[job]
        for index in sorted(op.call.static_shape_only) if isinstance(op, DefinedOp) else ():
            value = operands_of(op)[index]
            if value.owner.parent is body:
                continue
            is_stored_here = is_source(value.owner) and self._assignment.stage_of(value.owner) == job.stage
            if not is_stored_here:
                self._give_zeros(op, index, job)
        append(body, op)

    def _give_zeros(self, op: Operation, index: int, job: JobKey) -> None:
        tensor = meta_of(op.operands[index])
        if tensor.is_static:
            with Builder(self._bodies[job], like=op):
                op.operands[index] = pd.full(shape=tensor.shape, value=0, dtype=tensor.dtype).value


def _place_interface(function: func.FuncOp) -> None:
    """Written state lives where it is written, other state wherever it is read, and a fetch where it is made."""
    reading_stages: dict[SSAValue, set[int]] = {}
    stage_of = {op: op.stage for op in ops_of_block(function.body.block) if type(op) is JobOp}
    for job, stage in stage_of.items():
        for value in outer_reads(job):
            reading_stages.setdefault(value, set()).add(stage)

    def stages_reading(value: SSAValue) -> tuple[int, ...]:
        return tuple(sorted(reading_stages.get(value, {0})))

    def stage_making(value: SSAValue) -> int:
        maker: Any = value.owner
        if is_accumulation(maker):
            maker = maker.operands[0].owner
        return stage_of[maker] if maker in stage_of else stages_reading(value)[0]

    named = named_ops(function)
    encode = cache(LONGS.encode)
    for op in (*named.fetches.values(), *named.writes.values()):
        op.attributes[STAGES] = encode((stage_making(*operands_of(op)),))
    for name, op in named.state.items():
        write = named.writes.get(name)
        op.attributes[STAGES] = write.attributes[STAGES] if write else encode(stages_reading(*op.results))
