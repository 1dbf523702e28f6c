"""What one stage of a pipeline costs.

Each job is walked once for each size of micro-batch. The schedule then only adds up what whole jobs make and free, so
many micro-batches cost next to nothing.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from ...dialects.define.definition import dist, pd
from ...dialects.dist.jobs import JobOp
from ...dialects.dist.pipeline import is_per_micro_batch
from ...dialects.dist.placement import MICRO
from ...dialects.ir.control_flow import yielded
from ...dialects.ir.operation import DefinedOp, is_op
from ..liveness import Lifetimes
from ..shapes.ranks import RankShapes
from ..stages import JobMemory, Stages
from .kernels import accumulation_kernel
from .sizes import bytes_of
from .traffic import Message
from .walk import Buffer, Event, Trace, Walk

CURVE_POINTS = 400


def thinned(curve: list[int], count: int) -> list[int]:
    """At most `count` points, each the highest of those that it stands for."""
    if len(curve) <= count:
        return curve
    return [max(curve[len(curve) * i // count : len(curve) * (i + 1) // count]) for i in range(count)]


class _Lifetime(NamedTuple):
    """Buffers that come and go together."""

    users: frozenset[Operation]
    """The jobs that make and read them."""
    is_received: bool
    is_per_micro_batch: bool
    is_kept: bool
    """They are fetched or written back, and so last to the end of the step."""
    is_joined: bool
    """They grow with each micro-batch."""


@dataclass
class _Profile:
    """One run of a job, or of an op for an input, state or fetch."""

    trace: Trace = field(default_factory=Trace)
    first_trace: Trace | None = None
    """Of the first run, if that differs: its results start the sums to which later runs add theirs."""
    bytes_by_lifetime: dict[_Lifetime, int] = field(default_factory=dict)
    """Of what it makes or reads."""
    joined_bytes: int = 0
    """What it adds to results that are joined over the micro-batches."""


class _Run(NamedTuple):
    profile: _Profile
    op: Operation
    micro_batch: int | None


class StageCost(NamedTuple):
    trace: Trace
    """Of the rank's whole step."""
    job_flops: dict[Operation, int]
    """In the first micro-batch."""
    unsized: dict[SSAValue, None]
    job_events: dict[Operation, list[Event]]


def stage_cost(stages: Stages, shapes: RankShapes, coordinates: Mapping[str, int], new_walk: type[Walk]) -> StageCost:
    stage = coordinates[stages.pipeline.axis]
    micro_batches = stages.pipeline.micro_batches
    first_of_likeness: dict[tuple[int, ...], int] = {}
    first_alike: list[int] = []
    for micro_batch in range(micro_batches):
        likeness = shapes.classes.likeness({**coordinates, MICRO: micro_batch})
        first_alike.append(first_of_likeness.setdefault(likeness, micro_batch))
    walks = {first: new_walk(shapes, {**coordinates, MICRO: first}) for first in first_of_likeness.values()}
    memories = {op: stages.memory_of(op) for op in stages.ops_on[stage] if isinstance(op, JobOp)}
    profiles = {first: _profiles(stages, stage, walk, memories) for first, walk in walks.items()}

    runs: list[_Run] = []
    for op, micro_batch in stages.runs(stage):
        if profile := profiles[first_alike[micro_batch or 0]].get(op):
            runs.append(_Run(profile, op, micro_batch))
    total = _replay_memory(runs, micro_batches)

    transfers = {first: _transfers(stages, stage, walk) for first, walk in walks.items()}
    for first, count in Counter(first_alike).items():
        costs = [(job, profiles[first][job].trace) for job in memories]
        costs += [(message.value.owner, Trace(messages=[message])) for message in transfers[first]]
        for op, trace in costs:
            times = count if is_per_micro_batch(op) else int(first == 0)
            if times:
                total.flops += trace.flops * times
                total.messages += [message.repeated(times) for message in trace.messages]
            if first == 0:
                total.loops += trace.loops
    job_flops: dict[Operation, int] = {job: profiles[0][job].trace.flops for job in memories}
    job_events: dict[Operation, list[Event]] = {job: profiles[0][job].trace.events for job in memories}
    _add_work_between_jobs(stages, stage, walks[0], transfers[0], job_events)
    return StageCost(total, job_flops, walks[0].unsized, job_events)


def _add_work_between_jobs(
    stages: Stages, stage: int, walk: Walk, transfers: Sequence[Message], events: dict[Operation, list[Event]]
) -> None:
    """A job ends by adding its results to their sums, and by sending those that other stages read."""
    absorbed: set[object] = set()
    for op in stages.ops_on[stage]:
        if is_op(op, dist.all_reduce) and stages.pipeline.micro_batches > 1:
            result = op.operands[0]
            assert isinstance(result, OpResult) and isinstance(result.op, JobOp)
            term = yielded(result.op.body)[result.index]
            if isinstance(term, OpResult) and is_op(term.op, pd.cast) and term.has_one_use():
                absorbed.add(term.op)
                term = term.op.operands[0]
            sizes = (bytes_of(walk.shapes.of(value, walk.coordinates).tensor) for value in (op.results[0], term))
            events[result.op].append(Event(op, accumulation_kernel(*sizes)))
    for own in events.values():
        own[:] = [event for event in own if event.op not in absorbed]
    for message in transfers:
        maker = message.value.owner
        if message.kind == "send" and isinstance(maker, Operation):
            events.setdefault(maker, []).append(Event(maker, message))


def _profiles(stages: Stages, stage: int, walk: Walk, memories: Mapping[JobOp, JobMemory]) -> dict[Operation, _Profile]:
    """Walk each op of a stage once. Only jobs, and the ops that make or read temporaries, get a profile."""
    profiles: dict[Operation, _Profile] = {}
    lifetime_of: dict[Buffer, _Lifetime] = {}
    values_in: dict[Buffer, set[SSAValue]] = {}
    position = {op: index for index, op in enumerate(stages.ops_on[stage])}

    def trace_job(job: JobOp, lifetimes: Lifetimes) -> tuple[Trace, list[Buffer]]:
        """A buffer is held once for each of its values that this job or a later one reads."""
        for buffer in {walk.buffers[value] for value in stages.reads[job]}:
            buffer.holders = 0
            for value in values_in[buffer]:
                readers = stages.readers_on(stage, value)
                if readers and position[readers[-1]] >= position[job]:
                    buffer.holders += 1
        return walk.trace(job.body.block, lifetimes)

    def use(value: SSAValue, buffer: Buffer, user: Operation, is_made: bool) -> None:
        walk.buffers[value] = buffer
        values_in.setdefault(buffer, set()).add(value)
        if not buffer.bytes:
            return
        lifetime = lifetime_of.get(buffer) or _Lifetime(
            users=frozenset(),
            is_received=not is_made,
            is_per_micro_batch=is_per_micro_batch(value.owner),
            is_kept=False,
            is_joined=is_made and is_op(value.owner, dist.all_gather),
        )
        keeps = not isinstance(user, JobOp) and not user.results
        lifetime_of[buffer] = lifetime._replace(users=lifetime.users | {user}, is_kept=lifetime.is_kept or keeps)

    for op in stages.ops_on[stage]:
        if op in stages.accumulations:
            job = op.operands[0].owner
            assert isinstance(job, Operation)
            if is_op(op, dist.all_gather):
                profiles[job].joined_bytes += walk.buffers[op.operands[0]].bytes
            use(op.results[0], walk.new_buffer(op.results[0]), job, is_made=True)
            continue
        for value in stages.reads[op]:
            use(value, walk.buffers.get(value) or walk.new_buffer(value), op, is_made=False)
        if isinstance(op, JobOp):
            memory = memories[op]
            trace, results = trace_job(op, memory.later_runs)
            profiles[op] = _Profile(trace)
            if memory.summed:
                profiles[op].first_trace, results = trace_job(op, memory.first_run)
        else:
            results = walk.run_op(op) if isinstance(op, DefinedOp) and op.results else []
        for value, buffer in zip(op.results, results):
            use(value, buffer, op, is_made=True)

    sizes = Counter[_Lifetime]()
    for buffer, lifetime in lifetime_of.items():
        sizes[lifetime] += buffer.bytes
    for lifetime, size in sizes.items():
        for user in lifetime.users:
            profiles.setdefault(user, _Profile()).bytes_by_lifetime[lifetime] = size
    return profiles


def _transfers(stages: Stages, stage: int, walk: Walk) -> list[Message]:
    """What a stage receives and sends, each once."""

    def message(value: SSAValue, kind: str, peer: int) -> Message:
        return Message(value, kind, (stages.pipeline.axis,), 2, walk.buffers[value].tensor, peer=peer)

    found: list[Message] = []
    ops = stages.ops_on[stage]
    for value in dict.fromkeys(value for op in ops for value in stages.reads[op]):
        having = stages.of[value.owner]
        if stage not in having:
            found.append(message(value, "recv", having[0]))
    for op in ops:
        if stages.of[op][0] == stage:
            for value in op.results:
                for peer in sorted(stages.receivers(value)):
                    found.append(message(value, "send", peer))
    return found


def _replay_memory(runs: Sequence[_Run], micro_batches: int) -> Trace:
    """The peak and the curve of a stage's runs, in order."""
    total = Trace()
    live = 0
    uses_left: dict[tuple[_Lifetime, int | None], float] = {}
    job_count = sum(isinstance(run.op, JobOp) for run in runs)
    points_per_job = max(CURVE_POINTS // max(job_count, 1), 1)
    curves: dict[int, list[int]] = {}
    has_run: set[Operation] = set()

    def allocate(lifetime: _Lifetime, micro_batch: int | None, size: int) -> int:
        """The bytes that this adds."""
        if (lifetime, micro_batch) in uses_left:
            return 0
        runs_per_job = micro_batches if micro_batch is None else 1
        uses = sum(runs_per_job if is_per_micro_batch(user) else 1 for user in lifetime.users)
        uses_left[lifetime, micro_batch] = math.inf if lifetime.is_kept else uses
        return 0 if lifetime.is_joined else size

    for profile, op, index in runs:
        trace = profile.trace if op in has_run else profile.first_trace or profile.trace
        has_run.add(op)
        used = [
            (lifetime, index if lifetime.is_per_micro_batch else None, size)
            for lifetime, size in profile.bytes_by_lifetime.items()
        ]
        live += sum(
            allocate(lifetime, micro_batch, size) for lifetime, micro_batch, size in used if lifetime.is_received
        )
        total.reach(live + trace.peak, trace.peak_op or op)
        if id(trace) not in curves:
            curves[id(trace)] = thinned(trace.curve, points_per_job)
        total.curve += [live + point for point in curves[id(trace)]]

        live += profile.joined_bytes
        for lifetime, micro_batch, size in used:
            live += allocate(lifetime, micro_batch, size)
            uses_left[lifetime, micro_batch] -= 1
            if not uses_left[lifetime, micro_batch]:
                live -= size
        total.reach(live, op)
    return total
