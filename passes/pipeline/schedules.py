"""The schedules. Each says what one stage does, in order."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...dialects.dist.jobs import Action, Schedule
from .layout import Layout
from .scheduler import PipelinePass
from .v_schedule import v_schedule


def alternating(forward: list[Action], backward: list[Action], warmup: int) -> Iterator[Action]:
    """`warmup` forwards, and from then on one backward for each forward."""
    yield from forward[:warmup]
    for index, action in enumerate(backward):
        yield action
        yield from forward[warmup + index : warmup + index + 1]


@dataclass(frozen=True)
class PipelineFThenBPass(PipelinePass):
    """Pipeline: all forwards, then all backwards, as in GPipe."""

    name = "pipeline-scheduler-FThenB"

    def actions(self, stage: int, stages: int) -> Iterator[Action]:
        return iter(self.each("F") + self.each("B"))


@dataclass(frozen=True)
class Pipeline1F1BPass(PipelinePass):
    """Pipeline: one forward for each backward, so that few activations are held."""

    name = "pipeline-scheduler-1F1B"

    def fewest_micro_batches(self, stages: int) -> int:
        return stages

    def actions(self, stage: int, stages: int) -> Iterator[Action]:
        return alternating(self.each("F"), self.each("B"), stages - stage)


@dataclass(frozen=True)
class PipelineEager1F1BPass(PipelinePass):
    """Pipeline: 1F1B with more forwards ahead, which leaves time for transfers."""

    name = "pipeline-scheduler-Eager1F1B"

    def fewest_micro_batches(self, stages: int) -> int:
        return 2 * stages - 1

    def actions(self, stage: int, stages: int) -> Iterator[Action]:
        return alternating(self.each("F"), self.each("B"), 2 * (stages - stage) - 1)


@dataclass(frozen=True)
class PipelineVirtualPipelinePass(Pipeline1F1BPass):
    """Pipeline: interleaved 1F1B, in which each stage holds several chunks of the model to shrink the bubble."""

    name = "pipeline-scheduler-VPP"

    vpp_degree: int = 2
    split_backward: bool = False

    @property
    def chunks(self) -> int:
        return self.vpp_degree

    @property
    def splits_backward(self) -> bool:
        return self.split_backward

    def actions(self, stage: int, stages: int) -> Iterator[Action]:
        count = self.num_micro_batches
        chunks = range(self.chunks)
        # Micro-batches go through the chunks in groups of one for each stage. The first group takes the remainder
        # too, since a group shorter than the pipeline would deadlock.
        first = stages + count % stages
        groups = [range(first), *(range(start, start + stages) for start in range(first, count, stages))]
        forward = [Action("F", index, chunk) for group in groups for chunk in chunks for index in group]
        backward = [Action("B", index, chunk) for group in groups for chunk in reversed(chunks) for index in group]
        warmup = len(forward) if count == first else 2 * (stages - stage - 1) + (self.chunks - 1) * first + 1
        for action in alternating(forward, backward, warmup):
            yield action
            if action.kind == "B" and self.split_backward:
                yield action._replace(kind="W")


@dataclass(frozen=True)
class PipelineZeroBubblePipelinePass(Pipeline1F1BPass):
    """Pipeline: 1F1B in which the weights' gradients wait, and fill the bubble."""

    name = "pipeline-scheduler-ZBH1"

    @property
    def splits_backward(self) -> bool:
        return True

    def actions(self, stage: int, stages: int) -> Iterator[Action]:
        weights = self.each("W")
        for action in super().actions(stage, stages):
            yield action
            if action.kind == "B" and action.micro_batch >= stage:
                yield weights.pop(0)
        yield from weights


@dataclass(frozen=True)
class PipelineZeroBubbleVirtualPipelinePass(PipelineZeroBubblePipelinePass):
    """Pipeline: zero bubble with the chunks in a V, so that the first stage also has the loss."""

    name = "pipeline-scheduler-ZBVPP"
    lays_chunks_in_v = True

    vpp_degree: int = 2

    @property
    def chunks(self) -> int:
        return self.vpp_degree

    def schedule(self, stages: int) -> Schedule:
        return v_schedule(Layout(stages, self.chunks, is_v=True), self.num_micro_batches)

    def actions(self, stage: int, stages: int) -> Iterator[Action]:
        return iter(self.schedule(stages).stages[stage])
