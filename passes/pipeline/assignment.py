"""Give each op of a lowered, micro-batched program its job.

The model is cut into chunks, which a `Layout` deals out to the stages. The forward ops are shared out among the
chunks, as F jobs. Each backward op joins the B job of its forward op's chunk. What runs once a step goes into an O job,
on the stage of its data. Repeatable ops get no job: cutting copies them where needed.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cache, partial
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation

from ...analysis.training_step import Role, roles_of
from ...dialects.dist.pipeline import is_accumulation
from ...dialects.ir.operation import DefinedOp
from .backward import Chunks, backward_chunks
from .balance import forward_chunks
from .dataflow import Dataflow, is_source
from .layout import Layout
from .once import once_a_step_chunks
from .tied_gradients import accumulate_on_each_stage
from .weight_gradients import separate_weight_gradients


class Period(IntEnum):
    """The parts of a step. The schedule interleaves the middle three."""

    BEFORE = 0
    FORWARD = 1
    BACKWARD = 2
    WEIGHTS = 3
    AFTER = 4


class JobKey(NamedTuple):
    """Names a job that is yet to be built. Keys sort so that a job comes after those whose results it reads."""

    period: Period
    order: int
    """Within the period."""
    kind: str
    stage: int
    chunk: int = 0


_PERIODS = {"F": Period.FORWARD, "B": Period.BACKWARD, "W": Period.WEIGHTS}


def _scheduled_job(layout: Layout, kind: str, chunk: int) -> JobKey:
    """`chunk` counts through the whole model; a job's own chunk counts within its stage."""
    order = chunk if kind == "F" else -chunk
    return JobKey(_PERIODS[kind], order, kind, layout.stage_of(chunk), layout.round_of(chunk))


class Assignment:
    """It edits the program where that saves transfers; `flow` describes the result."""

    def __init__(self, function: func.FuncOp, flow: Dataflow, layout: Layout) -> None:
        self.jobs: dict[Operation, JobKey] = {}
        self.flow = flow
        self.layout = layout
        self._function = function
        self._last_chunk = layout.chunks - 1
        self.scheduled_job = cache(partial(_scheduled_job, layout))
        self._chunks: Chunks = {}
        """Of the ops that have a job, and of the state that scheduled ops read."""

    def assign(self, splits_backward: bool, remove_dead_code: Callable[[], None]) -> None:
        block = self._function.body.block
        roles = roles_of(self._function)
        scheduled = [op for op in roles if op in self.flow.varying and op not in self.flow.repeatable]
        self._assign_forward([op for op in scheduled if roles[op] is Role.FORWARD])

        backward = [op for op in scheduled if roles[op] is not Role.FORWARD]
        chunks = backward_chunks(backward, self.flow, self._chunks, self._last_chunk)
        accumulate_on_each_stage(self.flow.accumulations, chunks, self.layout.stage_of)
        remove_dead_code()
        self.flow = Dataflow(block)
        backward = [op for op in self.flow.producers if op in chunks and op not in self.flow.repeatable]
        for op in backward:
            self._schedule(op, "B", chunks[op])
        if splits_backward:
            for op, original in separate_weight_gradients(backward, chunks, self.flow).items():
                self._schedule(op, "W", chunks[original])
        self._assign_once_a_step()

    def job_before(self, accumulation: Operation) -> JobKey:
        """The job that makes what an accumulation adds up, if that is repeatable work."""
        if accumulation in self.flow.awaited:
            # P jobs take the odd places before the schedule, and the O jobs that read their sums the even ones.
            order = 2 * self.flow.depth[accumulation] - 1
            return JobKey(Period.BEFORE, order, "P", self.layout.stage_of(self._last_chunk))
        return self.scheduled_job("F", self._last_chunk)

    def stage_of(self, op: object) -> int | None:
        """Where an op's results are. None if that is open, as for an input or for repeatable work."""
        if isinstance(op, Operation) and op in self._chunks:
            return self.layout.stage_of(self._chunks[op])
        return None

    def _schedule(self, op: Operation, kind: str, chunk: int) -> None:
        self._chunks[op] = chunk
        self.jobs[op] = self.scheduled_job(kind, chunk)

    def _assign_forward(self, ops: list[Operation]) -> None:
        """State belongs to the first chunk that reads it."""
        self._chunks = forward_chunks(self._function, ops, self.layout.chunks, self.flow.producers_and_state)
        for op in ops:
            self._schedule(op, "F", self._chunks[op])
            for state in self.flow.state_read_by(op):
                self._chunks.setdefault(state, self._chunks[op])

    def _assign_once_a_step(self) -> None:
        """Each change of stage along a chain of such ops starts a later job, as for the gradients' global norm."""
        flow = self.flow
        after: list[Operation] = []
        for op in flow.producers:
            if op in self.jobs or op in flow.repeatable or _stays_outside_jobs(op):
                continue
            if op in flow.awaited:
                self._chunks[op] = self._last_chunk
                self.jobs[op] = JobKey(Period.BEFORE, 2 * flow.depth[op], "O", self.layout.stage_of(self._last_chunk))
            else:
                after.append(op)
        self._chunks |= once_a_step_chunks(self._function.body.block, after, flow, self._chunks)
        jobs: dict[Operation, JobKey] = {}
        for op in after:
            stage = self.layout.stage_of(self._chunks[op])
            order = 0
            for earlier in filter(None, map(jobs.get, flow.producers[op])):
                order = max(order, earlier.order + (earlier.stage != stage))
            jobs[op] = JobKey(Period.AFTER, order, "O", stage)
        self.jobs |= jobs


def _stays_outside_jobs(op: Operation) -> bool:
    """Inputs, state, accumulations, and ops without results, such as fetches and write-backs."""
    if not op.results:
        return isinstance(op, DefinedOp | func.ReturnOp)
    return is_source(op) or is_accumulation(op)
