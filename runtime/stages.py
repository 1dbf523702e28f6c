"""Run one stage of a pipelined step."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ..analysis.stages import Stages
from ..dialects.define.definition import dist
from ..dialects.dist.jobs import SCHEDULED, Action, JobOp
from ..dialects.dist.ops import combine
from ..dialects.dist.pipeline import is_accumulation, is_per_micro_batch
from ..dialects.dist.placement import MICRO
from ..dialects.dist.program import mesh_of
from ..dialects.ir.control_flow import yielded
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.places import describe
from .interpreter import Interpreter, Step
from .transfers import Transfer

Slot = tuple[SSAValue, int | None]
"""A value, and its micro-batch if it has one."""


class Stage:
    """One rank's place in the pipeline. It is worked out once."""

    def __init__(self, function: func.FuncOp, rank: int) -> None:
        mesh = mesh_of(function)
        self.all = Stages(function)
        self.pipeline = self.all.pipeline
        self.number = mesh.coordinates(rank)[self.pipeline.axis]
        self.peers = mesh.group(rank, mesh.along([self.pipeline.axis]))
        self.runs = list(self.all.runs(self.number))
        self.memory = {op: self.all.memory_of(op) for op in self.all.ops_on[self.number] if isinstance(op, JobOp)}
        values = (value for op in self.all.ops for value in op.results)
        self.ids: dict[SSAValue, int] = {value: index for index, value in enumerate(values)}


class StageStep:
    def __init__(self, stage: Stage, interpreter: Interpreter, step: int) -> None:
        self.stage, self.interpreter, self.step = stage, interpreter, step
        self.held: dict[Slot, np.ndarray] = {}
        self.sums: dict[Operation, np.ndarray] = {}
        self.parts: dict[Operation, dict[int, np.ndarray]] = {}
        """Of what is joined over the micro-batches."""
        self.runs_done = Counter[Operation]()
        self.jobs: list[str] = []
        self.uses = Counter(self.slot(value, index) for op, index in stage.runs for value in stage.all.reads[op])

    @staticmethod
    def slot(value: SSAValue, micro_batch: int | None) -> Slot:
        return value, micro_batch if is_per_micro_batch(value.owner) else None

    def transfer(self, slot: Slot, stage: int, reader: Operation, tensor: np.ndarray | None = None) -> Transfer:
        key = (self.step, self.stage.ids[slot[0]], -1 if slot[1] is None else slot[1])
        description = f"{describe(reader)}, for a value from stage {stage}"
        return Transfer(self.stage.peers[stage], key, self.stage.pipeline.axis, description, tensor)

    def keep(self, slot: Slot, tensor: np.ndarray) -> None:
        if self.uses[slot]:
            self.held[slot] = tensor
            self.interpreter.memory.hold(tensor)

    def run(self) -> Step:
        interpreter = self.interpreter
        for op, index in self.stage.runs:
            slots = [self.slot(value, index) for value in self.stage.all.reads[op]]
            for slot in slots:
                if slot not in self.held:
                    self.keep(slot, (yield self.transfer(slot, self.stage.all.of[slot[0].owner][0], op)))
            interpreter.values = {slot[0]: self.held[slot] for slot in slots}
            if isinstance(op, JobOp):
                results = yield from self.run_job(op, index)
            else:
                assert isinstance(op, DefinedOp)
                results = interpreter.compute(op, [self.held[slot] for slot in slots])
            for slot in slots:
                self.uses[slot] -= 1
                if not self.uses[slot] and slot in self.held:
                    interpreter.memory.release(self.held.pop(slot))
            self.runs_done[op] += 1
            for value, tensor in zip(op.results, results):
                yield from self.publish((value, index), tensor)

    def run_job(self, job: JobOp, index: int | None) -> Step:
        """Gives None for a result that has already gone into its sum."""
        interpreter, memory = self.interpreter, self.stage.memory[job]
        summed = memory.summed if self.runs_done[job] else {}
        interpreter.lifetimes = memory.later_runs if summed else memory.first_run
        interpreter.takers = {value: partial(self.add_to_sum, op) for value, op in summed.items()}
        interpreter.context.coordinates[MICRO] = index or 0
        for value in memory.consumed:
            del self.held[self.slot(value, index)]  # the interpreter frees it
        results = yield from interpreter.run(job.body.block)
        if job.kind in SCHEDULED:
            self.jobs.append(str(Action(job.kind, index or 0, job.chunk)))
        return [None if value in summed else tensor for value, tensor in zip(yielded(job.body), results)]

    def publish(self, slot: Slot, tensor: Any) -> Step:
        stage, (value, index) = self.stage, slot
        self.keep(slot, tensor)
        is_sender = stage.number == stage.all.of[value.owner][0]
        if is_sender:
            for receiver, reader in stage.all.receivers(value).items():
                yield self.transfer(slot, receiver, reader, tensor)
        for op in filter(is_accumulation, stage.all.readers.get(value, ())):
            assert isinstance(op, DefinedOp) and isinstance(value.owner, JobOp) and index is not None
            if op.DEFINITION is dist.all_gather:
                self.parts.setdefault(op, {})[index] = np.array(tensor)
                self.interpreter.memory.hold(self.parts[op][index])
            elif tensor is not None:
                self.add_to_sum(op, tensor)
            if self.runs_done[value.owner] == stage.pipeline.micro_batches:
                yield from self.publish((op.results[0], None), self.take_total(op))

    def add_to_sum(self, op: DefinedOp, tensor: np.ndarray) -> None:
        if op in self.sums:
            self.sums[op][...] = combine([self.sums[op], tensor], op["kind"])
        else:
            self.sums[op] = np.array(tensor)
            self.interpreter.memory.hold(self.sums[op])

    def take_total(self, op: DefinedOp) -> np.ndarray:
        if op.DEFINITION is dist.all_reduce:
            self.interpreter.memory.release(self.sums[op])
            return self.sums.pop(op)
        parts = self.parts.pop(op)
        for part in parts.values():
            self.interpreter.memory.release(part)
        return np.concatenate([parts[index] for index in sorted(parts)], op["dim"])
