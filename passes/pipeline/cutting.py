"""Cut a lowered, micro-batched program into jobs."""

from collections.abc import Iterable

from xdsl.dialects import func
from xdsl.ir import Block, Operation, Region, SSAValue

from ...analysis.dataflow import backward_slice, outer_reads, reads_only_static_shape
from ...analysis.dead_code import remove_dead_code
from ...analysis.training_step import is_fused_update
from ...dialects.define.definition import pd
from ...dialects.define.kinds import LONGS
from ...dialects.dist.attributes import MeshAttr
from ...dialects.dist.jobs import STAGES, JobOp
from ...dialects.dist.pipeline import is_accumulation
from ...dialects.dist.placement import MICRO
from ...dialects.dist.program import MESH, mesh_of
from ...dialects.interface import interface
from ...dialects.ir.builder import Builder
from ...dialects.ir.expansion import expand_all
from ...dialects.ir.operation import DefinedOp
from ...dialects.types import meta_of
from ..outlining import enclose
from ..training.guard import Guard, open_guard
from .assignment import AFTER, Assignment, Job
from .dataflow import Dataflow, is_source, refuse_blocking, settle_ports, use_local_statistics


def _job_op(job: Job, body: Block) -> JobOp:
    regions = [Region(body)]
    return enclose(body, lambda types: JobOp.of(job.kind, job.stage, job.chunk, result_types=types, regions=regions))


class _Cutter:
    def __init__(self, block: Block, flow: Dataflow, assignment: Assignment) -> None:
        self.block, self.flow, self.assignment = block, flow, assignment
        self.position = {op: index for index, op in enumerate(block.ops)}
        self.bodies: dict[Job, Block] = {}
        self.copies: dict[Job, dict[SSAValue, SSAValue]] = {}
        self.repeatable = {op for op in flow.above if flow.is_repeatable(op)}

    def body(self, job: Job) -> Block:
        if job not in self.bodies:
            self.bodies[job] = Block()
        return self.bodies[job]

    def repeat(self, job: Job, values: Iterable[SSAValue]) -> dict[SSAValue, SSAValue]:
        """Copy into a job the repeatable ops behind some values."""
        copies = self.copies.setdefault(job, {})

        def is_missing(op: Operation) -> bool:
            return op in self.repeatable and op.results[0] not in copies

        owners = (value.owner for value in values)
        wanted = [op for op in owners if isinstance(op, Operation) and is_missing(op)]
        needed = backward_slice(wanted, is_missing, self.flow.above.__getitem__)
        for op in sorted(needed, key=self.position.__getitem__):
            copy = op.clone(copies)
            self.outline_operands(job, copy)
            self.body(job).add_op(copy)
        return copies

    def outline_operands(self, job: Job, op: Operation) -> None:
        """A shape from another job is made here, so that nothing is kept or sent for it."""
        for index, value in enumerate(op.operands):
            if reads_only_static_shape(op, index) and value.owner.parent is not self.body(job):
                if not is_source(value.owner) or self.assignment.stage_of(value.owner) != job.stage:
                    with Builder(self.body(job), like=op):
                        op.operands[index] = pd.full(
                            shape=meta_of(value).shape, value=0, dtype=meta_of(value).dtype
                        ).value

    def move(self, op: Operation, job: Job) -> None:
        inner = list(op.walk())
        copies = self.repeat(
            job,
            (
                v
                for each in inner
                for i, v in enumerate(each.operands)
                if each is not op or not reads_only_static_shape(op, i)
            ),
        )
        for each in inner:
            each.operands = [copies.get(value, value) for value in each.operands]
        self.outline_operands(job, op)
        self.block.detach_op(op)
        self.body(job).add_op(op)

    def fill(self) -> None:
        for op in list(self.block.ops):
            if (job := self.assignment.jobs.get(op)) is not None:
                self.move(op, job)
            elif op not in self.repeatable and op.operands and op.operands[0].owner in self.repeatable:
                if op.results or op.name in (pd.fetch.name, pd.write_back.name):
                    job = self.assignment.for_accumulation(op) if is_accumulation(op) else Job(AFTER, 0, "O", 0)
                    op.operands = [self.repeat(job, op.operands)[op.operands[0]]]
        for op in reversed(list(self.block.ops)):
            is_dead_check = not op.results and isinstance(op, DefinedOp) and op.name.startswith("dist.")
            if op in self.repeatable or is_dead_check:
                self.block.erase_op(op)

    def assemble(self, guard: Guard | None) -> None:
        """Ports, then each job with its accumulations, then fetches and write-backs."""
        rest = [op for op in self.block.ops if not is_source(op)]
        for op in rest:
            self.block.detach_op(op)
        for job in sorted(self.bodies):
            body = self.bodies[job]
            if guard is not None and job.kind == "O":
                guard.close(body)
            made = _job_op(job, body)
            self.block.add_op(made)
            self.block.add_ops(
                [use.operation for result in made.results for use in result.uses if is_accumulation(use.operation)]
            )
        self.block.add_ops([op for op in rest if op.parent is None])


def place_ports(function: func.FuncOp) -> None:
    """Written state lives where it is written, other state wherever it is read, and a fetch where it is made."""
    ports, readers = interface(function), dict[SSAValue, set[int]]()
    for job in (op for op in function.body.block.ops if isinstance(op, JobOp)):
        for value in outer_reads(job):
            readers.setdefault(value, set()).add(job.stage)

    def made_on(value: SSAValue) -> int:
        owner = (
            value.owner.operands[0].owner
            if isinstance(value.owner, Operation) and is_accumulation(value.owner)
            else value.owner
        )
        return owner.stage if isinstance(owner, JobOp) else min(readers.get(value, {0}))

    for port in (*ports.fetches.values(), *ports.writes.values()):
        port.op.attributes[STAGES] = LONGS.encode((made_on(port.value),))
    for name, port in ports.state.items():
        write = ports.writes.get(name)
        port.op.attributes[STAGES] = (
            write.op.attributes[STAGES] if write else LONGS.encode(tuple(sorted(readers.get(port.value, {0}))))
        )


def cut(function: func.FuncOp, stages: int, chunks: int, splits_backward: bool, local_statistics: bool) -> str:
    """Gives the kinds of scheduled job that the program has."""
    block, guard = function.body.block, open_guard(function.body.block)
    expand_all(block, is_fused_update)
    if guard is None:
        remove_dead_code(block)
    flow = Dataflow.of(block)
    if settle_ports(block, flow, mesh_of(function).along([MICRO])):
        flow = Dataflow.of(block)
    if local_statistics:
        use_local_statistics(block, flow)
        flow = Dataflow.of(block)
    refuse_blocking(flow)
    assignment = Assignment(function, flow, stages, chunks)
    assignment.assign(splits_backward)
    kinds = "F" + ("BW" if splits_backward else "B") * any(job.kind in "BW" for job in assignment.jobs.values())
    cutter = _Cutter(block, flow, assignment)
    for kind in kinds:
        for chunk in range(stages * chunks):
            cutter.body(assignment.scheduled(kind, chunk))
    cutter.fill()
    cutter.assemble(guard)
    if guard is not None:
        guard.discard()
    mesh = mesh_of(function)
    function.attributes[MESH] = MeshAttr(mesh.along(name for name in mesh.names if name != MICRO))
    place_ports(function)
    return kinds
