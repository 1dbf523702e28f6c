"""A candidate's step time and memory, from the profiles of one block of each kind."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...analysis.cost.links import collective_seconds, transfer_seconds
from ...analysis.training_step import Role
from ...dialects.dist.placement import Mesh
from ...passes.pipeline.layout import Layout
from ..structure.blocks import Block
from ..structure.recompute import Recompute
from .candidate import Axis, Candidate, Estimate, Sharding, Split
from .profiles import Profile, Profiler, Traffic
from .stages import Jobs, balanced_cuts, bubble, chunks_of_stages, in_flight, layout_of, play

_BUCKET_BYTES = 100e6
"""About what `auto_parallel_data_parallel_optimization` sends at once."""
_WEIGHT_GRADIENTS = Profile._fields.index("weight_gradients")
_LARGEST = slice(Profile._fields.index("working"), None)


class _Variants(NamedTuple):
    """Blocks of one kind differ in what they recompute."""

    examples: list[Block]
    of_block: np.ndarray


class _Totals(NamedTuple):
    """Each figure is an array over the stages, or over the chunks. Messages are in seconds."""

    profile: Any
    forward_messages: np.ndarray
    backward_messages: np.ndarray


class Estimator:
    def __init__(self, profiler: Profiler, blocks: Sequence[Block], none: Recompute) -> None:
        self._profiler = profiler
        self._cluster = profiler.cluster
        self._blocks = blocks
        self._none = none
        self._variants = cache(self._find_variants)
        self._profiles = cache(self._profile_variants)
        self._messages = lru_cache(64)(self._message_seconds)
        self._sums = lru_cache(1024)(self._add_up_profiles)
        self._totals = lru_cache(256)(self._add_up)
        self._data_parallel = lru_cache(1024)(self._data_parallel_seconds)
        self._counts = cache(self._count_variants)
        self._crossing = cache(self._crossing_bytes)
        self._in_flight = cache(in_flight)
        self.cuts = cache(self._cut)

    def _find_variants(self, recompute: Recompute) -> _Variants:
        numbers: dict[object, int] = {}
        examples: dict[int, Block] = {}
        of_block: list[int] = []
        for block in self._blocks:
            ops = block.ops[Role.FORWARD]
            held = tuple(value in recompute.held for op in ops for value in op.results)
            key = (block.kind, held, tuple(op in recompute.cloned for op in ops))
            of_block.append(numbers.setdefault(key, len(numbers)))
            examples.setdefault(of_block[-1], block)
        return _Variants(list(examples.values()), np.array(of_block))

    def _profile_variants(self, sharding: Sharding, recompute: Recompute) -> tuple[np.ndarray, list[Traffic]]:
        sharded = self._profiler.under(sharding)
        profiles, traffic = zip(*(sharded.profile(block, recompute) for block in self._variants(recompute).examples))
        return np.array(profiles), list(traffic)

    def _cut(self, layout: Layout) -> list[int]:
        table, _ = self._profiles(Sharding(self._profiler.dimensions.batch_size), self._none)
        profile = Profile(*table[self._variants(self._none).of_block].T)
        return balanced_cuts(list(np.add(profile.forward, profile.backward)), layout)

    def _count_variants(self, recompute: Recompute, layout: Layout) -> np.ndarray:
        """For each chunk, its blocks of each variant."""
        variants = self._variants(recompute)
        return np.add.reduceat(np.eye(len(variants.examples))[variants.of_block], self.cuts(layout)[:-1])

    def _crossing_bytes(self, layout: Layout) -> np.ndarray:
        """What each chunk receives of the whole batch from another stage, and then a 0."""
        cuts = self.cuts(layout)
        sizes = np.zeros(layout.chunks + 1)
        for chunk in range(1, layout.chunks):
            if layout.stage_of(chunk) != layout.stage_of(chunk - 1):
                sizes[chunk] = self._blocks[cuts[chunk]].incoming_bytes
        return sizes

    def _message_seconds(self, sharding: Sharding, mesh: Mesh, recompute: Recompute) -> np.ndarray:
        """For each variant, forward and backward."""
        table, traffic = self._profiles(sharding, recompute)
        seconds = [[0.0, 0.0] for _ in traffic]
        for own, beside, collectives in zip(seconds, table[:, _WEIGHT_GRADIENTS].tolist(), traffic):
            for (role, kind, axis), (count, size) in collectives.items():
                time = count * collective_seconds(kind, size, [axis], mesh, self._cluster)
                if (role, kind, axis) == (Role.BACKWARD, "all_reduce", Axis.TENSOR):
                    # About half of the weights' gradients run beside such an all-reduce; none beside a recomputed one.
                    time = max(time - beside / 2, time / 4 * bool(recompute.cloned))
                own[role] += time
        return np.array(seconds)

    def _add_up_profiles(
        self, sharding: Sharding, recompute: Recompute, layout: Layout, by_chunk: bool
    ) -> tuple[np.ndarray, np.ndarray, Profile]:
        """For each stage or chunk: its chunks, its blocks of each variant, and their profile. No mesh changes these."""
        table, _ = self._profiles(sharding, recompute)
        group = np.eye(layout.chunks) if by_chunk else chunks_of_stages(layout)
        counts = group @ self._counts(recompute, layout)
        totals = counts @ table
        totals[:, _LARGEST] = ((counts > 0)[:, :, None] * table[:, _LARGEST]).max(axis=1)
        return group, counts, Profile(*totals.T)

    def _add_up(self, sharding: Sharding, mesh: Mesh, recompute: Recompute, layout: Layout, by_chunk: bool) -> _Totals:
        group, counts, profile = self._sums(sharding, recompute, layout, by_chunk)
        forward, backward = (counts @ self._messages(sharding, mesh, recompute)).T
        crossing = self._crossing(layout)
        if most := crossing.max():
            ways = sharding.experts * sharding.context * (sharding.tensor if sharding.splits_sequence else 1)
            size = most * sharding.samples / self._profiler.dimensions.batch_size / ways
            longest = transfer_seconds(size, Axis.STAGES, 0, layout.stages - 1, mesh, self._cluster)
            transfers = longest * crossing / most
            forward, backward = forward + group @ transfers[1:], backward + group @ transfers[:-1]
        return _Totals(profile, forward, backward)

    def least_seconds(self, split: Split, mesh: Mesh) -> float:
        """What its ops and their collectives take, if the stages are equal and never idle."""
        whole = self._totals(split.sharding, mesh, self._none, Layout(1), False)
        seconds = whole.profile.forward + whole.profile.backward + whole.forward_messages + whole.backward_messages
        return float(seconds[0]) * split.micro_batches / split.stages

    def estimate(self, candidate: Candidate) -> Estimate:
        split, _, _, schedule, *_ = candidate
        seconds, profile = self._parts(candidate)
        activations = profile.held
        if schedule:
            ahead, awaiting_weights = self._in_flight(schedule, split.stages, split.micro_batches)
            activations = ahead * profile.held + awaiting_weights * profile.held_for_weights
        return Estimate(*seconds, *self._memory(candidate, profile, activations))

    def seconds(self, candidate: Candidate) -> float:
        """As `estimate`, for those who need no memory."""
        return sum(self._parts(candidate)[0])

    def _parts(self, candidate: Candidate) -> tuple[tuple[float, float, float, float], Any]:
        """The seconds of work, recompute, communication and idling; and the stages' profile."""
        split, mesh, zero, schedule, recompute, _ = candidate
        stages = self._totals(split.sharding, mesh, recompute, layout_of(split.stages, schedule), False)
        profile, runs = stages.profile, split.micro_batches
        sharded = [split.data if zero >= stage else 1 for stage in (1, 2)]

        each_run, once = self._gradient_seconds(candidate, profile)
        accumulation = profile.accumulation / sharded[1] if runs > 1 else 0
        work = profile.forward + profile.backward + accumulation
        messages = stages.forward_messages + stages.backward_messages + each_run
        busy = work + messages + profile.recompute
        busiest = busy.argmax()
        idle = 0.0
        if schedule and split.stages > 1:
            forward = profile.forward + stages.forward_messages
            idle = bubble(schedule, forward, busy - forward, profile.weight_gradients + accumulation, runs)
        working = runs * work.item(busiest) + max(profile.update.tolist()) / sharded[0]
        return (working, runs * profile.recompute.item(busiest), runs * messages.item(busiest) + once, idle), profile

    def played(self, candidate: Candidate) -> Estimate:
        """With its schedule played through, job by job. That is too slow for all, and shows what the formulas miss."""
        split, mesh, zero, schedule, recompute, _ = candidate
        rough = self.estimate(candidate)
        if schedule is None or split.stages == 1 or not self._profiler.model.has_backward:
            return rough
        layout = layout_of(split.stages, schedule)
        stages = self._totals(split.sharding, mesh, recompute, layout, False)
        chunk, forward_messages, backward_messages = self._totals(split.sharding, mesh, recompute, layout, True)
        each_run, _ = self._gradient_seconds(candidate, stages.profile)
        accumulation = chunk.accumulation / (split.data if zero >= 2 else 1) * (split.micro_batches > 1)
        weights = chunk.weight_gradients + accumulation + each_run / layout.rounds
        inputs = chunk.backward - chunk.weight_gradients + chunk.recompute + backward_messages
        jobs = Jobs(chunk.forward + forward_messages, inputs, weights, chunk.held, chunk.held_for_weights)
        outcome = play(schedule, layout, split.micro_batches, jobs)
        if outcome is None:
            return rough
        idle, activations = outcome
        state, other = self._memory(candidate, stages.profile, activations)
        return rough._replace(idle=idle, state_bytes=state, other_bytes=other)

    def _gradient_seconds(self, candidate: Candidate, profile: Any) -> tuple[float, float]:
        """What data parallelism sends: for each micro-batch, and once a step."""
        split, mesh, zero, schedule, *_ = candidate
        stage = profile.parameters.argmax()
        gradients, parameters = profile.gradients.item(stage), profile.parameters.item(stage)
        count = profile.tensors.item(stage) or 1
        buckets = min(count, 1 + gradients // _BUCKET_BYTES)
        of_experts = profile.expert_gradients.item(stage) / (gradients or 1) * (split.sharding.experts > 1)
        messages = buckets if zero < 2 else count
        scatter, gather = self._data_parallel(mesh, zero > 0, gradients, of_experts, parameters, buckets, messages)
        if not zero:
            hidden = profile.backward.item(stage) * (1 - 1 / buckets) if schedule is None else 0
            return 0, max(scatter - hidden, scatter / buckets)
        if zero == 3:
            return scatter + gather * (3 if schedule and schedule.splits_backward else 2), 0
        return (scatter, gather) if zero == 2 else (0, scatter + gather)

    def _data_parallel_seconds(
        self,
        mesh: Mesh,
        is_zero: bool,
        gradients: float,
        of_experts: float,
        parameters: float,
        buckets: float,
        messages: float,
    ) -> tuple[float, float]:
        """To sum the gradients, and with ZeRO to gather the parameters. `of_experts` is a share of the gradients."""

        def seconds(kind: str, size: float, axes: list[Axis], count: float) -> float:
            return count * collective_seconds(kind, size / count, axes, mesh, self._cluster) if size else 0

        def summing(size: float, axes: list[Axis]) -> float:
            shared = seconds("all_reduce", size * (1 - of_experts), [*axes, Axis.EXPERTS], buckets)
            return shared + seconds("all_reduce", size * of_experts, axes, buckets)

        if not is_zero:
            return summing(gradients, [Axis.DATA, Axis.CONTEXT]), 0
        ranks = mesh.ways([Axis.DATA])
        scatter = seconds("reduce_scatter", gradients, [Axis.DATA], messages)
        gather = seconds("all_gather", parameters / ranks, [Axis.DATA], messages)
        return scatter + summing(gradients / ranks, [Axis.CONTEXT]), gather

    def _memory(self, candidate: Candidate, profile: Any, activations: np.ndarray) -> tuple[float, float]:
        """Of the fullest stage: its state, and all else."""
        split, _, zero, schedule, *_ = candidate
        model = self._profiler.model
        parameters = profile.parameters / split.data if zero == 3 else profile.parameters
        state = parameters + profile.optimizer_state / (split.data if zero else 1) + model.other_state_bytes
        is_scattered = zero >= 2 or (zero == 1 and schedule is None)
        gradients = profile.gradients / split.data if is_scattered else profile.gradients
        # Without micro-batches, the gradients grow as the activations shrink.
        lasting = gradients + activations if split.micro_batches > 1 else np.maximum(gradients, activations)
        passing = profile.working + profile.largest_weight * (2 if zero == 3 else 1)
        other = lasting + passing if model.has_backward else 2 * profile.working
        fullest = (state + other).argmax()
        return float(state[fullest]), float(other[fullest])
