"""Run one stage of a pipelined step. Transfers follow from dataflow: a value goes to each stage that reads it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ..analysis.dataflow import outer_reads
from ..dialects.define.definition import dist, pd
from ..dialects.dist.jobs import SCHEDULED, Action, JobOp, holders
from ..dialects.dist.ops import combine
from ..dialects.dist.pipeline import Pipeline, is_accumulation, is_per_micro_batch
from ..dialects.dist.placement import MICRO
from ..dialects.dist.program import mesh_of
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.ir.places import describe
from .interpreter import Interpreter, Step
from .transfers import Transfer

Slot = tuple[SSAValue, int | None]
"""A value, and its micro-batch if it has one."""


class Stage:
    """What one rank does in a step. It is worked out once."""

    def __init__(self, function: func.FuncOp, rank: int) -> None:
        self.pipeline, mesh = Pipeline.of(function), mesh_of(function)
        self.number = mesh.coordinates(rank)[self.pipeline.axis]
        self.peers = mesh.group(rank, mesh.along([self.pipeline.axis]))
        self.ops = list(function.body.block.ops)[:-1]
        self.ids: dict[SSAValue, int] = {
            value: index for index, value in enumerate(v for op in self.ops for v in op.results)
        }
        self.reads = {op: outer_reads(op) for op in self.ops}
        self.readers: dict[SSAValue, list[Operation]] = {}
        for op, values in self.reads.items():
            for value in values:
                self.readers.setdefault(value, []).append(op)

    def stages_of(self, op: Any) -> tuple[int, ...]:
        if is_accumulation(op):
            return self.stages_of(op.operands[0].owner)
        return (op.stage,) if isinstance(op, JobOp) else holders(op) or tuple(range(len(self.peers)))

    def runs(self) -> Iterator[tuple[Operation, int | None]]:
        """Each op of this stage, with its micro-batch. Inputs and state come first, and accumulation goes with jobs."""
        own = [op for op in self.ops if self.number in self.stages_of(op) and not is_accumulation(op)]
        scheduled = {(op.kind, op.chunk): op for op in own if isinstance(op, JobOp) and op.kind in SCHEDULED}
        first = next(iter(scheduled.values()), None)
        for op in sorted(own, key=lambda op: not is_op(op, pd.data, pd.parameter)):
            if op is first:
                yield from (
                    (scheduled[a.kind, a.chunk], a.micro_batch) for a in self.pipeline.schedule.stages[self.number]
                )
            elif not is_per_micro_batch(op):
                yield op, None
            elif op not in scheduled.values():
                yield from ((op, index) for index in range(self.pipeline.micro_batches))


class StageStep:
    def __init__(self, stage: Stage, interpreter: Interpreter, step: int) -> None:
        self.stage, self.interpreter, self.step = stage, interpreter, step
        self.held: dict[Slot, np.ndarray] = {}
        self.parts: dict[Operation, dict[int, np.ndarray]] = {}
        self.jobs: list[str] = []
        self.uses = Counter(self.slot(value, index) for op, index in stage.runs() for value in stage.reads[op])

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
        for op, index in self.stage.runs():
            slots = [self.slot(value, index) for value in self.stage.reads[op]]
            for slot in slots:
                if slot not in self.held:
                    self.keep(slot, (yield self.transfer(slot, self.stage.stages_of(slot[0].owner)[0], op)))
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
        having, readers = stage.stages_of(value.owner), stage.readers.get(value, [])
        wanting = {number: reader for reader in readers for number in stage.stages_of(reader) if number not in having}
        for number, reader in wanting.items() if stage.number == having[0] else ():
            yield self.transfer(slot, number, reader, tensor)
        for op in filter(is_accumulation, readers):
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
        pieces = [parts[index]] if op.DEFINITION is dist.all_reduce else [parts[i] for i in sorted(parts)]
        for piece in pieces:
            memory.release(piece)
        del self.parts[op]
        return pieces[0] if op.DEFINITION is dist.all_reduce else np.concatenate(pieces, op["dim"])
