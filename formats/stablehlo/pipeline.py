"""A pipeline in one module: in each tick every stage that can runs its next job, and then they exchange results."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...analysis.stages import Stages
from ...dialects.define.definition import dist
from ...dialects.dist.jobs import JobOp
from ...dialects.dist.ops import _COMBINE
from ...dialects.dist.pipeline import is_accumulation, is_per_micro_batch
from ...dialects.errors import PirkitError
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from .arrays import Staged
from .barriers import arrays_of, waiting_for
from .collectives import sent
from .values import Scope, Value
from .walk import Values, run_block

Slot = tuple[SSAValue, int | None]
"""A value, and its micro-batch if it has one."""
Run = tuple[JobOp, int | None]


def _slot(value: SSAValue, micro_batch: int | None) -> Slot:
    return value, micro_batch if is_per_micro_batch(value.owner) else None


def _combined(kind: str, operands: Sequence[Any]) -> Any:
    return _COMBINE[kind](*operands).astype(operands[0].dtype)


def _each_shape(scope: Scope, function: Callable[[Sequence[Any]], Any], operands: Sequence[Value]) -> Value:
    """A function of several values. Sizes stay known."""
    is_constant = all(x.on(scope.ranks).is_constant for x in operands)

    def apply(inner: Scope) -> dict[int, Value]:
        return {0: inner.value(function([Staged(inner.array(x)) for x in operands]).value)}

    classes = scope.classes(lambda rank: tuple(x.facts[rank] if is_constant else x.facts[rank].shape for x in operands))
    return scope.switch(classes, apply)[0]


class Ticks:
    def __init__(self, scope: Scope, function: func.FuncOp) -> None:
        self.scope, self.stages = scope, Stages(function)
        self.axis = scope.mesh.along([self.stages.pipeline.axis])
        self.ranks = scope.classes(self._stage_of)
        self.held: list[dict[Slot, Value]] = [{} for _ in self.ranks]
        """By stage. Under an accumulation's result and -1 is its sum so far."""
        self.runs_done = Counter[Operation]()

    def _stage_of(self, rank: int) -> int:
        return self.axis.rank(self.scope.coordinates(rank))

    def run(self, values: Values) -> list[Values]:
        """Given the inputs and the state, what each stage holds in the end."""
        for key, value in values.items():
            for stage in self.stages.of[key.owner]:
                self.held[stage][key, None] = value.on(self.ranks[stage])
        self._exchange([(stage, (key, None)) for key in values for stage in self.stages.of[key.owner][:1]])
        runs = (self.stages.runs(stage) for stage in range(self.stages.count))
        waiting = [deque((op, index) for op, index in own if isinstance(op, JobOp)) for own in runs]
        while any(waiting):
            ready = {stage: own.popleft() for stage, own in enumerate(waiting) if own and self._is_ready(*own[0])}
            if not ready:
                raise PirkitError(f"{describe(next(filter(None, waiting))[0][0])}: the stages wait for each other")
            self.runs_done.update(job for job, _ in ready.values())
            idle = [rank for stage, ranks in enumerate(self.ranks) if stage not in ready for rank in ranks]
            classes = [self.ranks[stage] for stage in ready] + [idle] * bool(idle)
            made = self.scope.switch(classes, partial(self._tick, ready))
            for (stage, slot), value in made.items():
                self.held[stage][slot] = value
            # The next switch reads the rank, so XLA keeps the schedule's order, and with it its memory.
            self.scope.rank = waiting_for(self.scope.rank, arrays_of(made.values())[:1])
            self._exchange([(stage, slot) for stage, slot in made if _slot(*slot) == slot])
        return [{key: value for (key, index), value in own.items() if index is None} for own in self.held]

    def _is_ready(self, job: JobOp, index: int | None) -> bool:
        return all(_slot(value, index) in self.held[job.stage] for value in self.stages.reads[job])

    def _tick(self, ready: dict[int, Run], scope: Scope) -> dict[tuple[int, Slot], Value]:
        stage = self._stage_of(scope.ranks[0])
        if stage not in ready:
            return {}
        job, index = ready[stage]
        scope.micro_batch = index or 0
        reads = {value: self.held[stage][_slot(value, index)] for value in self.stages.reads[job]}
        made: dict[Slot, Value] = {}
        for result, value in zip(job.results, run_block(scope, job.body.block, reads)):
            for reader in self.stages.readers.get(result, ()):
                if isinstance(reader, DefinedOp) and is_accumulation(reader):
                    made |= self._accumulate(scope, reader, value, job, index)
                else:
                    made[_slot(result, index)] = value
        return {(stage, slot): value for slot, value in made.items()}

    def _accumulate(self, scope: Scope, op: DefinedOp, part: Value, job: JobOp, index: int | None) -> dict[Slot, Value]:
        held, total = self.held[job.stage], op.results[0]
        count = self.stages.pipeline.micro_batches
        is_last = self.runs_done[job] == count
        if op.DEFINITION is dist.all_gather:
            if not is_last:
                return {(total, index): part}
            parts = [part if other == index else held[total, other] for other in range(count)]
            return {(total, None): _each_shape(scope, partial(np.concatenate, axis=op["dim"]), parts)}
        if (total, -1) in held:
            part = _each_shape(scope, partial(_combined, op["kind"]), [held[total, -1], part])
        return {(total, None if is_last else -1): part}

    def _exchange(self, made: Sequence[tuple[int, Slot]]) -> None:
        for stage, slot in made:
            for receiver in self.stages.receivers(slot[0]):
                self.held[receiver][slot] = sent(self.scope, self.held[stage][slot], self.axis, {receiver: stage})
