"""Give each op of a lowered, micro-batched program its job.

The model is cut into chunks, and chunk c lies on stage c mod the number of stages. The forward ops are shared out
among the chunks, as F jobs. Each backward op joins the B job of the chunk whose saved values it reads. What runs once
a step goes into an O job, on the stage of its data. Repeatable ops get no job: cutting copies them where needed.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation

from ...analysis.cost.sizes import assumed_bytes
from ...analysis.dataflow import producers, values_needed
from ...analysis.training_step import Role, analyse, is_grad_op
from ...dialects.dist.pipeline import is_accumulation
from ...dialects.interface import is_state
from ...dialects.ir.operation import DefinedOp
from .balance import forward_chunks
from .dataflow import Dataflow, is_source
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


class Assignment:
    def __init__(self, function: func.FuncOp, flow: Dataflow, stages: int, chunks_per_stage: int) -> None:
        self.jobs: dict[Operation, JobKey] = {}
        self.chunk_count = stages * chunks_per_stage
        self._function = function
        self._flow = flow
        self._stages = stages
        self._chunk: dict[Operation, int] = {}
        """Of scheduled ops, and of the state that they read."""
        self._state_behind = _state_behind(flow)

    def assign(self, splits_backward: bool) -> None:
        flow = self._flow
        roles = analyse(self._function).roles
        scheduled = [op for op in flow.producers if op in flow.varying and not flow.is_repeatable(op)]
        forward = [op for op in scheduled if roles[op] is Role.FORWARD]
        backward = [op for op in scheduled if roles[op] is not Role.FORWARD]
        self._assign_forward(forward)
        self._assign_backward(backward)
        if splits_backward:
            for op, original in separate_weight_gradients(backward, flow).items():
                self.jobs[op] = self.scheduled_job("W", self._chunk[original])
        self._assign_once_a_step()

    def scheduled_job(self, kind: str, chunk: int) -> JobKey:
        """`chunk` counts through the whole model; a job's own chunk counts within its stage."""
        own_chunk, stage = divmod(chunk, self._stages)
        order = chunk if kind == "F" else -chunk
        return JobKey(_PERIODS[kind], order, kind, stage, own_chunk)

    def job_before(self, accumulation: Operation) -> JobKey:
        """The job that makes what an accumulation adds up, if that is repeatable work."""
        if accumulation in self._flow.awaited:
            # P jobs take the odd places before the schedule, and the O jobs that read their sums the even ones.
            return JobKey(Period.BEFORE, 2 * self._flow.depth[accumulation] - 1, "P", self._stages - 1)
        return self.scheduled_job("F", self.chunk_count - 1)

    def stage_of(self, op: object) -> int | None:
        """Where an op's results are. None if that is open, as for an input or for repeatable work."""
        if not isinstance(op, Operation):
            return None
        if is_accumulation(op):
            return self._stages - 1 if op in self._flow.awaited else self.stage_of(op.operands[0].owner)
        if op in self.jobs:
            return self.jobs[op].stage
        if is_source(op) and op in self._chunk:
            return self._chunk[op] % self._stages
        return None

    def _state_read_by(self, op: Operation) -> list[Operation]:
        """Directly, or through repeatable ops."""
        return [state for producer in producers(op) for state in self._state_behind.get(producer, ())]

    def _producers_and_state(self, op: Operation) -> list[Operation]:
        return [*producers(op), *self._state_read_by(op)]

    def _assign_forward(self, ops: list[Operation]) -> None:
        """State belongs to the first chunk that reads it."""
        self._chunk = forward_chunks(self._function, ops, self.chunk_count, self._producers_and_state)
        for op in ops:
            self.jobs[op] = self.scheduled_job("F", self._chunk[op])
            for state in self._state_read_by(op):
                self._chunk.setdefault(state, self._chunk[op])

    def _assign_backward(self, ops: list[Operation]) -> None:
        """A grad op runs where its saved values are; the gradient never flows back to a later chunk."""
        saved_on = dict(self._chunk)  # for forward ops, state, and recomputed work
        gradient_on: dict[Operation, int] = {}
        for op in ops:
            saved = [saved_on[other] for other in self._producers_and_state(op) if other in saved_on]
            incoming = [gradient_on[producer] for producer in producers(op) if producer in gradient_on]
            if incoming or is_grad_op(op):
                latest_saved = max(saved, default=self.chunk_count - 1)
                gradient_on[op] = min([latest_saved, *incoming])
            else:
                saved_on[op] = max(saved, default=0)

        for op in reversed(ops):
            if op in gradient_on:
                self._chunk[op] = self._cheaper_side(op, gradient_on[op])
            chunk = self._chunk.setdefault(op, saved_on.get(op, 0))
            self.jobs[op] = self.scheduled_job("B", chunk)
            # Recomputed work runs with its first reader, which is the one in the latest chunk.
            for producer in producers(op):
                if producer in saved_on and producer in self._flow.varying and producer not in self.jobs:
                    self._chunk[producer] = max(self._chunk.get(producer, 0), chunk)

    def _cheaper_side(self, op: Operation, chunk: int) -> int:
        """An op that makes more than it reads, as `add_grad` does, runs after the transfer to its readers' chunk."""
        reader_chunks = {self._chunk.get(use.operation) for result in op.results for use in result.uses}
        if len(reader_chunks) != 1 or op.regions or self._state_read_by(op):
            return chunk
        (reader_chunk,) = reader_chunks
        if reader_chunk is None or reader_chunk >= chunk:
            return chunk
        bytes_read = sum(map(assumed_bytes, set(values_needed(op))))
        bytes_made = sum(assumed_bytes(result) for result in op.results if result.first_use)
        return reader_chunk if bytes_read < bytes_made else chunk

    def _assign_once_a_step(self) -> None:
        """Each change of stage along a chain of such ops starts a later job, as for the gradients' global norm."""
        flow = self._flow
        order: dict[Operation, int] = {}
        for op, op_producers in flow.producers.items():
            if op in self.jobs or _stays_outside_jobs(op) or flow.is_repeatable(op):
                continue
            if op in flow.awaited:
                self.jobs[op] = JobKey(Period.BEFORE, 2 * flow.depth[op], "O", self._stages - 1)
                continue
            stage = self._stage_near(op, op_producers)
            order[op] = 0
            for producer in op_producers:
                if producer in order:
                    transfers = 0 if self.jobs[producer].stage == stage else 1
                    order[op] = max(order[op], order[producer] + transfers)
            self.jobs[op] = JobKey(Period.AFTER, order[op], "O", stage)

    def _stage_near(self, op: Operation, op_producers: Iterable[Operation]) -> int:
        """That of the op's largest operand, or else of something that its regions read."""
        largest_first = sorted(op.operands, key=assumed_bytes, reverse=True)
        for owner in (*(value.owner for value in largest_first), *op_producers):
            stage = self.stage_of(owner)
            if stage is not None:
                return stage
        return 0


def _state_behind(flow: Dataflow) -> dict[Operation, list[Operation]]:
    """For each state and each repeatable op, the state that it is made from."""
    behind: dict[Operation, list[Operation]] = {}
    for op, op_producers in flow.producers.items():
        if is_state(op):
            behind[op] = [op]
        elif flow.is_repeatable(op):
            states = [state for producer in op_producers for state in behind.get(producer, ())]
            behind[op] = list(dict.fromkeys(states))
    return behind


def _stays_outside_jobs(op: Operation) -> bool:
    """Inputs, state, accumulations, and ops without results, such as fetches and write-backs."""
    if is_source(op) or is_accumulation(op):
        return True
    return isinstance(op, DefinedOp | func.ReturnOp) and not op.results
