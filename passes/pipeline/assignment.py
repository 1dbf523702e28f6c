"""Give each op of a lowered, micro-batched program its job."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...analysis.dataflow import producers, reads_only_static_shape
from ...analysis.training_step import Role, analyse, is_grad_op
from ...dialects.dist.pipeline import is_accumulation
from ...dialects.interface import is_state
from ...dialects.ir.operation import DefinedOp
from ...dialects.types import ABSENT, meta_of_type
from ...spmd.routes import whole_bytes
from .balance import forward_chunks
from .dataflow import Dataflow, is_source

BEFORE, FORWARD, BACKWARD, WEIGHTS, AFTER = range(5)


class Job(NamedTuple):
    """Jobs sort in an order that their operands allow."""

    phase: int
    turn: int
    kind: str
    stage: int
    chunk: int = 0


class Assignment:
    def __init__(self, function: func.FuncOp, flow: Dataflow, stages: int, chunks: int) -> None:
        self.function, self.flow, self.stages, self.count = function, flow, stages, stages * chunks
        self.jobs: dict[Operation, Job] = {}
        self.chunk: dict[Operation, int] = {}
        """Of scheduled ops, and of the state that they read."""
        self._state_behind: dict[Operation, list[Operation]] = {}
        for op, above in flow.above.items():
            if flow.is_repeatable(op) or is_source(op):
                behind = [op] if is_state(op) else (s for p in above for s in self._state_behind.get(p, ()))
                self._state_behind[op] = list(dict.fromkeys(behind))

    def scheduled(self, kind: str, chunk: int) -> Job:
        phase = {"F": FORWARD, "B": BACKWARD, "W": WEIGHTS}[kind]
        return Job(phase, chunk if kind == "F" else -chunk, kind, chunk % self.stages, chunk // self.stages)

    def state_read_by(self, op: Operation) -> list[Operation]:
        return [state for producer in producers(op) for state in self._state_behind.get(producer, ())]

    def assign(self, splits_backward: bool) -> None:
        flow, roles = self.flow, analyse(self.function).roles
        own = [op for op in flow.above if op in flow.varying and not flow.is_repeatable(op)]
        self.assign_forward([op for op in own if roles[op] is Role.FORWARD])
        backward = [op for op in own if roles[op] is not Role.FORWARD]
        self.assign_backward(backward)
        if splits_backward:
            self.split_weights(backward)
        self.assign_once()

    def assign_forward(self, ops: list[Operation]) -> None:
        self.chunk = forward_chunks(
            self.function, ops, self.count, lambda op: [*producers(op), *self.state_read_by(op)]
        )
        for op in ops:
            self.jobs[op] = self.scheduled("F", self.chunk[op])
            for state in self.state_read_by(op):
                self.chunk.setdefault(state, self.chunk[op])

    def assign_backward(self, ops: list[Operation]) -> None:
        """A grad op runs where its saved values are; the gradient never flows back to a later chunk."""
        home, carrying = dict(self.chunk), dict[Operation, int]()
        for op in ops:
            saved = [home[p] for p in (*producers(op), *self.state_read_by(op)) if p in home]
            incoming = [carrying[p] for p in producers(op) if p in carrying]
            if incoming or is_grad_op(op):
                carrying[op] = min([max(saved, default=self.count - 1), *incoming])
            else:
                home[op] = max(saved, default=0)
        # Recomputed work runs with its first reader.
        for op in reversed(ops):
            self.chunk[op] = self.cheaper_side(op, carrying[op]) if op in carrying else self.chunk.get(op, home[op])
            self.jobs[op] = self.scheduled("B", self.chunk[op])
            for producer in producers(op):
                if (
                    producer in home
                    and producer not in self.jobs
                    and not is_source(producer)
                    and producer in self.flow.varying
                ):
                    self.chunk[producer] = max(self.chunk.get(producer, 0), self.chunk[op])

    def cheaper_side(self, op: Operation, chunk: int) -> int:
        """An op that only hands a gradient on, as `add_grad` does twice over, runs after the transfer."""
        readers = {self.chunk.get(use.operation) for result in op.results for use in result.uses}
        if len(readers) != 1 or (earlier := readers.pop()) is None or earlier >= chunk or self.state_read_by(op):
            return chunk
        read = {value for index, value in enumerate(op.operands) if not reads_only_static_shape(op, index)}
        made = (result for result in op.results if result.first_use)
        return earlier if not op.regions and sum(map(_bytes, read)) < sum(map(_bytes, made)) else chunk

    def split_weights(self, ops: list[Operation]) -> None:
        """Move the gradients of weights to W jobs. A grad op that also gives an input's becomes two."""
        late: set[Operation] = set()
        for op in reversed(ops):
            used = [result for result in op.results if result.first_use]
            can_wait = [r for r in used if all(is_accumulation(u.operation) or u.operation in late for u in r.uses)]
            weights = [result for result in can_wait if self.is_for_weight(op, result)]
            if weights and len(weights) < len(used):
                late.add(twin := self.split_op(op, weights))
                self.jobs[twin] = self.scheduled("W", self.chunk[op])
            elif used and len(weights) == len(used):
                late.add(op)
        # What only passes a gradient on waits only if that gradient does.
        for op in ops:
            follows = (self.jobs.get(p, self.jobs[op]).kind == "W" for p in producers(op))
            if op in late and (is_grad_op(op) or any(follows)):
                self.jobs[op] = self.scheduled("W", self.chunk[op])

    def is_for_weight(self, op: Operation, result: SSAValue) -> bool:
        if not isinstance(op, DefinedOp) or op.DEFINITION.forward is None:
            return not is_grad_op(op)
        names = [spec.name for spec, size in zip(op.DEFINITION.results, op.result_sizes) for _ in range(size)]
        entry = op.call.named(op.operands).get(names[op.results.index(result)].removesuffix("_grad"))  # pyright: ignore[reportArgumentType]
        operand = entry[0] if isinstance(entry, list) else entry
        return operand is None or operand.owner not in self.flow.varying

    def split_op(self, op: Operation, moved: Sequence[SSAValue]) -> Operation:
        """Gives a copy of the op that makes the moved results; the op's own are then unused."""
        types = [result.type if result in moved else ABSENT for result in op.results]
        twin = op.create(
            operands=op.operands,
            result_types=types,
            properties=op.properties,
            attributes=op.attributes,
            location=op.location,
        )
        self.function.body.block.insert_op_after(twin, op)
        for old, new in zip(op.results, twin.results):
            if old in moved:
                old.replace_all_uses_with(new)
        self.flow.varying.add(twin)
        return twin

    def stage_of(self, op: object) -> int | None:
        if isinstance(op, Operation) and is_accumulation(op):
            return self.stage_of(op.operands[0].owner) if op not in self.flow.early else self.stages - 1
        if isinstance(op, Operation) and op in self.jobs:
            return self.jobs[op].stage
        return (
            self.chunk[op] % self.stages if isinstance(op, Operation) and is_source(op) and op in self.chunk else None
        )

    def assign_once(self) -> None:
        """An op that runs once goes where its largest operand is. Each change of stage starts a new turn."""
        flow, turns = self.flow, dict[Operation, int]()
        for op, above in flow.above.items():
            if op in self.jobs or not op.results and not op.regions and isinstance(op, DefinedOp | func.ReturnOp):
                continue
            if is_source(op) or is_accumulation(op) or flow.is_repeatable(op):
                continue
            if op in flow.early:
                self.jobs[op] = Job(BEFORE, 2 * flow.level[op], "O", self.stages - 1)
                continue
            placed = [(value, stage) for value in op.operands if (stage := self.stage_of(value.owner)) is not None]
            fallback = next((stage for p in above if (stage := self.stage_of(p)) is not None), 0)
            stage = max(placed, key=lambda pair: _bytes(pair[0]))[1] if placed else fallback or 0
            turns[op] = max((turns[p] + (self.jobs[p].stage != stage) for p in above if p in turns), default=0)
            self.jobs[op] = Job(AFTER, turns[op], "O", stage)

    def for_accumulation(self, op: Operation) -> Job:
        """The job that makes what an accumulation adds up, if that is repeatable work."""
        if op in self.flow.early:
            return Job(BEFORE, 2 * self.flow.level[op] - 1, "P", self.stages - 1)
        return self.scheduled("F", self.count - 1)


def _bytes(value: SSAValue) -> int:
    return whole_bytes(tensor) if (tensor := meta_of_type(value.type)) else 0
