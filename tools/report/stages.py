"""What one stage of a pipeline costs.

Each job is walked once for each size of micro-batch. The schedule then only adds up what whole jobs make and free, so
many micro-batches cost next to nothing.
"""

import copy
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...dialects.define.definition import dist
from ...dialects.dist.jobs import JobOp
from ...dialects.dist.pipeline import is_accumulation, is_per_micro_batch
from ...dialects.dist.placement import MICRO
from ...dialects.ir.operation import DefinedOp, is_op
from ...runtime.interpreter import Lifetimes
from ...runtime.stages import Stage
from .shapes import Shapes
from .walk import Buffer, Message, Trace, Walk

CURVE_POINTS = 400


def thinned(curve: list[int], count: int) -> list[int]:
    """At most `count` points, each the highest of those that it stands for."""
    if len(curve) <= count:
        return curve
    return [max(curve[len(curve) * i // count : len(curve) * (i + 1) // count]) for i in range(count)]


class _Life(NamedTuple):
    """Buffers that come and go together."""

    ops: frozenset[Operation]
    """The jobs that make and read them."""
    maker: Operation | None
    """None if they are received."""
    is_per_micro_batch: bool
    is_kept: bool
    is_joined: bool
    """They grow by a piece with each micro-batch."""


@dataclass
class _Profile:
    """One run of a job, or of a port."""

    trace: Trace = field(default_factory=Trace)
    lives: dict[_Life, int] = field(default_factory=dict)
    """What it makes or reads, with the bytes."""
    joins: int = 0


class Stages:
    def __init__(self, function: func.FuncOp, shapes: Shapes, lifetimes: Lifetimes) -> None:
        self.shapes, self.lifetimes, self.first = shapes, lifetimes, Stage(function, 0)
        self.pipeline = self.first.pipeline
        self.homes = {op: self.first.stages_of(op) for op in self.first.ops}
        self.ops: list[list[Operation]] = [[] for _ in self.pipeline.schedule.stages]
        for op, stages in self.homes.items():
            for stage in stages:
                self.ops[stage].append(op)

    def trace(self, coordinates: Mapping[str, int]) -> tuple[Trace, dict[Operation, int], dict[SSAValue, None]]:
        """A rank's whole step, each of its jobs' FLOPs in the first micro-batch, and the values of unknown size."""
        stage, count = copy.copy(self.first), self.pipeline.micro_batches
        stage.number = coordinates[self.pipeline.axis]
        stage.ops = self.ops[stage.number]
        firsts: dict[tuple[int, ...], int] = {}
        like = [firsts.setdefault(self.shapes.ranks.likeness({**coordinates, MICRO: m}), m) for m in range(count)]
        walks = {m: Walk(self.shapes, self.lifetimes, {**coordinates, MICRO: m}) for m in firsts.values()}
        profiles = {m: self._profiles(stage.number, walk) for m, walk in walks.items()}
        runs = [(profiles[like[m or 0]][op], op, m) for op, m in stage.runs()]
        total = _replay([run for run in runs if run[0].lives or isinstance(run[1], JobOp)], count)
        for m, times in Counter(like).items():
            for op, profile in profiles[m].items():
                repeats = times if is_per_micro_batch(op) else int(m == 0)
                total.flops += profile.trace.flops * repeats
                total.messages += [x._replace(times=x.times * repeats) for x in profile.trace.messages if repeats]
                total.loops += profile.trace.loops if m == 0 else []
            total.messages += self._transfers(stage.number, walks[m], times, is_first=m == 0)
        return total, {op: profile.trace.flops for op, profile in profiles[0].items()}, walks[0].unsized

    def _profiles(self, number: int, walk: Walk) -> dict[Operation, _Profile]:
        profiles, lives = dict[Operation, _Profile](), dict[Buffer, _Life]()

        def touch(value: SSAValue, buffer: Buffer, op: Operation, maker: Operation | None) -> None:
            walk.buffers[value], buffer.holders = buffer, 1
            if buffer.bytes:
                owner = value.owner
                is_joined = maker is not None and is_op(owner, dist.all_gather)
                life = lives.get(buffer) or _Life(frozenset(), maker, is_per_micro_batch(owner), False, is_joined)
                is_port = not isinstance(op, JobOp) and not op.results
                lives[buffer] = life._replace(ops=life.ops | {op}, is_kept=life.is_kept or is_port)

        for op in self.ops[number]:
            if is_accumulation(op):
                job: Any = op.operands[0].owner
                profiles[job].joins += walk.buffers[op.operands[0]].bytes * is_op(op, dist.all_gather)
                touch(op.results[0], walk.new_buffer(op.results[0]), job, job)
                continue
            for value in self.first.reads[op]:
                touch(value, walk.buffers.get(value) or walk.new_buffer(value), op, None)
            if isinstance(op, JobOp):
                trace, results = walk.trace(op.body.block)
            else:
                trace, results = Trace(), walk.results(op) if isinstance(op, DefinedOp) and op.results else []
            profiles[op] = _Profile(trace)
            for value, buffer in zip(op.results, results):
                touch(value, buffer, op, op)
        sizes = Counter[_Life]()
        for buffer, life in lives.items():
            sizes[life] += buffer.bytes
        for life, size in sizes.items():
            for op in life.ops:
                profiles[op].lives[life] = size
        return profiles

    def _transfers(self, number: int, walk: Walk, times: int, is_first: bool) -> list[Message]:
        found: list[Message] = []

        def add(value: SSAValue, kind: str, peer: int) -> None:
            if repeats := times if is_per_micro_batch(value.owner) else int(is_first):
                found.append(Message(value, kind, (self.pipeline.axis,), 2, walk.buffers[value].tensor, repeats, peer))

        ops, homes = self.ops[number], self.homes
        for value in dict.fromkeys(value for op in ops for value in self.first.reads[op]):
            if isinstance(value.owner, Operation) and number not in homes[value.owner]:
                add(value, "recv", homes[value.owner][0])
        for op in (op for op in ops if homes[op][0] == number):
            for value in op.results:
                wanting = {stage for reader in self.first.readers.get(value, ()) for stage in homes[reader]}
                for peer in sorted(wanting.difference(homes[op])):
                    add(value, "send", peer)
        return found


def _replay(runs: list[tuple[_Profile, Operation, int | None]], micro_batches: int) -> Trace:
    """The memory of a stage's runs, in order."""
    total, live, left = Trace(), 0, dict[tuple[_Life, int | None], float]()
    points = max(CURVE_POINTS // max(sum(isinstance(op, JobOp) for _, op, _ in runs), 1), 1)
    curves: dict[int, list[int]] = {}

    def acquire(life: _Life, size: int, micro_batch: int | None) -> int:
        if (life, micro_batch) in left:
            return 0
        each = micro_batches if micro_batch is None else 1
        uses = sum(each if is_per_micro_batch(op) else 1 for op in life.ops)
        left[life, micro_batch] = math.inf if life.is_kept else uses
        return 0 if life.is_joined else size

    for profile, op, index in runs:
        trace = profile.trace
        lives = [(life, size, index if life.is_per_micro_batch else None) for life, size in profile.lives.items()]
        live += sum(acquire(*entry) for entry in lives if entry[0].maker is None)
        if live + trace.peak > total.peak:
            total.peak, total.peak_op = live + trace.peak, trace.peak_op or op
        if id(trace) not in curves:
            curves[id(trace)] = thinned(trace.curve, points)
        total.curve += [live + point for point in curves[id(trace)]]
        live += profile.joins + sum(acquire(*entry) for entry in lives)
        for life, size, micro_batch in lives:
            left[life, micro_batch] -= 1
            live -= 0 if left[life, micro_batch] else size
        if live > total.peak:
            total.peak, total.peak_op = live, op
    return total
