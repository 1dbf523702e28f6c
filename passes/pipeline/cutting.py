"""Cut a lowered, micro-batched program into `dist.job` regions.

Each op moves into the job that `Assignment` gives it, along with copies of the repeatable ops that it reads. Only the
program's interface and the accumulations over micro-batches stay outside jobs.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from xdsl.dialects import func
from xdsl.ir import Block, Operation, Region, SSAValue

from ...analysis.dataflow import backward_slice, outer_reads, reads_only_static_shape, values_needed
from ...analysis.dead_code import is_pure, remove_dead_code
from ...analysis.training_step import is_fused_update
from ...dialects.define.definition import dist, pd
from ...dialects.define.kinds import LONGS
from ...dialects.dist.attributes import MeshAttr
from ...dialects.dist.jobs import STAGES, JobOp
from ...dialects.dist.pipeline import is_accumulation
from ...dialects.dist.placement import MICRO
from ...dialects.dist.program import MESH, mesh_of
from ...dialects.interface import interface
from ...dialects.ir.builder import Builder
from ...dialects.ir.expansion import expand_all
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.xdsl_internals import append, operands_of
from ...dialects.types import meta_of
from ..outlining import enclose
from ..training.guard import Guard, open_guard
from .assignment import Assignment, JobKey, Period
from .batch_sizes import accumulate_before_other_axes
from .dataflow import Dataflow, is_source
from .layout import Layout
from .statistics import without_waiting
from .weight_gradients import unread_factor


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
    varying_results = [op for op in block.ops if op in flow.varying and is_op(op, pd.fetch, pd.write_back)]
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
        self._position = {op: index for index, op in enumerate(block.ops)}
        self._repeatable = {op for op in flow.producers if flow.is_repeatable(op)}
        self._bodies: defaultdict[JobKey, Block] = defaultdict(Block)
        self._copies: defaultdict[JobKey, dict[SSAValue, SSAValue]] = defaultdict(dict)
        """Each job's own copies of repeatable values."""

    def add_scheduled_jobs(self, kinds: str) -> None:
        """The schedule names each of them, even one that stays empty."""
        for kind in kinds:
            for chunk in range(self._assignment.layout.chunks):
                self._bodies[self._assignment.scheduled_job(kind, chunk)] = Block()

    def fill_jobs(self) -> None:
        for op in list(self._block.ops):
            if op in self._assignment.jobs:
                self._move(op, self._assignment.jobs[op])
            elif is_accumulation(op):
                self._make_operand_in(self._assignment.job_before(op), op)
            elif is_op(op, pd.fetch, pd.write_back):
                self._make_operand_in(JobKey(Period.AFTER, 0, "O", 0), op)
        for op in reversed(list(self._block.ops)):
            is_leftover_check = isinstance(op, DefinedOp) and op.name.startswith("dist.") and not op.results
            if op in self._repeatable or is_leftover_check:
                self._block.erase_op(op)

    def assemble(self, guard: Guard | None) -> None:
        """Inputs and state, then each job with its accumulations, then fetches and write-backs."""
        outside = [op for op in self._block.ops if not is_source(op)]
        for op in outside:
            self._block.detach_op(op)
        for job in sorted(self._bodies):
            body = self._bodies[job]
            if guard is not None and job.kind == "O":
                guard.close(body)
            job_op = _job_op(job, body)
            self._block.add_op(job_op)
            readers = [use.operation for result in job_op.results for use in result.uses]
            self._block.add_ops([op for op in readers if is_accumulation(op)])
        self._block.add_ops([op for op in outside if op.parent is None])

    def _move(self, op: Operation, job: JobKey) -> None:
        unread = unread_factor(op) if job.kind == "W" else None
        if unread is not None and op.operands[unread].owner in self._repeatable:
            self._give_zeros(op, unread, job)  # or else ZeRO's stage 3 would gather the weight once more
        copies = self._repeat(job, values_needed(op))
        for inner in op.walk():
            if not copies.keys().isdisjoint(operands_of(inner)):
                inner.operands = [copies.get(value, value) for value in operands_of(inner)]
        self._block.detach_op(op)
        self._append(job, op)

    def _make_operand_in(self, job: JobKey, op: Operation) -> None:
        """For an op that stays outside jobs: if it reads repeatable work, that job does the work."""
        (value,) = op.operands
        if value.owner in self._repeatable:
            copies = self._repeat(job, [value])
            op.operands = [copies[value]]

    def _repeat(self, job: JobKey, values: Iterable[SSAValue]) -> dict[SSAValue, SSAValue]:
        """Copy into a job the repeatable ops behind some values, unless it has them. Gives all the job's copies."""
        copies = self._copies[job]

        def is_missing(op: Operation) -> bool:
            return op in self._repeatable and op.results[0] not in copies

        owners = [value.owner for value in values]
        wanted = [op for op in owners if op in self._repeatable and isinstance(op, Operation) and is_missing(op)]
        missing = backward_slice(wanted, is_missing, lambda op: self._flow.producers[op])
        for op in sorted(missing, key=lambda op: self._position[op]):
            self._append(job, op.clone(copies))
        return copies

    def _append(self, job: JobKey, op: Operation) -> None:
        """Where the op reads only the shape of another job's value, it gets zeros, so that nothing is kept or sent."""
        body = self._bodies[job]
        for index, value in enumerate(operands_of(op)):
            if not reads_only_static_shape(op, index) or value.owner.parent is body:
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


def _job_op(job: JobKey, body: Block) -> JobOp:
    regions = [Region(body)]
    return enclose(body, lambda types: JobOp.of(job.kind, job.stage, job.chunk, result_types=types, regions=regions))


def _place_interface(function: func.FuncOp) -> None:
    """Written state lives where it is written, other state wherever it is read, and a fetch where it is made."""
    reading_stages: dict[SSAValue, set[int]] = {}
    for op in function.body.block.ops:
        if isinstance(op, JobOp):
            for value in outer_reads(op):
                reading_stages.setdefault(value, set()).add(op.stage)

    def stages_reading(value: SSAValue) -> tuple[int, ...]:
        return tuple(sorted(reading_stages.get(value, {0})))

    def stage_making(value: SSAValue) -> int:
        maker = value.owner
        if isinstance(maker, Operation) and is_accumulation(maker):
            maker = maker.operands[0].owner
        return maker.stage if isinstance(maker, JobOp) else stages_reading(value)[0]

    named = interface(function)
    for result in (*named.fetches.values(), *named.writes.values()):
        result.op.attributes[STAGES] = LONGS.encode((stage_making(result.value),))
    for name, state in named.state.items():
        if name in named.writes:
            state.op.attributes[STAGES] = named.writes[name].op.attributes[STAGES]
        else:
            state.op.attributes[STAGES] = LONGS.encode(stages_reading(state.value))
