"""Run one stage of a pipelined step."""

from collections import Counter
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
        values = (value for op in self.all.ops for value in op.results)
        self.ids: dict[SSAValue, int] = {value: index for index, value in enumerate(values)}


class StageStep:
    def __init__(self, stage: Stage, interpreter: Interpreter, step: int) -> None:
        self.stage, self.interpreter, self.step = stage, interpreter, step
        self.held: dict[Slot, np.ndarray] = {}
        self.parts: dict[Operation, dict[int, np.ndarray]] = {}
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
                interpreter.context.coordinates[MICRO] = index or 0
                results = yield from interpreter.run(op.body.block)
                self.jobs += [str(Action(op.kind, index or 0, op.chunk))] * (op.kind in SCHEDULED)
            else:
                assert isinstance(op, DefinedOp)
                results = interpreter.compute(op, [self.held[slot] for slot in slots])
            for slot in slots:
                self.uses[slot] -= 1
                if not self.uses[slot]:
                    interpreter.memory.release(self.held.pop(slot))
            for value, tensor in zip(op.results, results):
                yield from self.publish((value, index), tensor)

    def publish(self, slot: Slot, tensor: Any) -> Step:
        stage, (value, index) = self.stage, slot
        self.keep(slot, tensor)
        is_sender = stage.number == stage.all.of[value.owner][0]
        if is_sender:
            for receiver, reader in stage.all.receivers(value).items():
                yield self.transfer(slot, receiver, reader, tensor)
        for op in filter(is_accumulation, stage.all.readers.get(value, ())):
            assert isinstance(op, DefinedOp) and index is not None
            if (total := self.accumulate(op, index, tensor)) is not None:
                yield from self.publish((op.results[0], None), total)

    def accumulate(self, op: DefinedOp, index: int, tensor: np.ndarray) -> np.ndarray | None:
        """The total, once the last micro-batch has come. A sum is held as one tensor meanwhile."""
        memory, parts = self.interpreter.memory, self.parts.setdefault(op, {})
        before = list(dict(zip(map(id, parts.values()), parts.values())).values())
        if op.DEFINITION is dist.all_reduce:
            parts.update(dict.fromkeys([*parts, index], combine([*before, tensor], op["kind"]).copy()))
            for old in before:
                memory.release(old)
        else:
            parts[index] = tensor.copy()
        memory.hold(parts[index])
        if len(parts) < self.stage.pipeline.micro_batches:
            return None
        ordered = [parts[index]] if op.DEFINITION is dist.all_reduce else [parts[i] for i in sorted(parts)]
        for part in ordered:
            memory.release(part)
        del self.parts[op]
        return ordered[0] if op.DEFINITION is dist.all_reduce else np.concatenate(ordered, op["dim"])
