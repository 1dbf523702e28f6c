"""An order of a pipeline's transfers that cannot deadlock, even if each send blocks until it is received.

The schedule is played through, and each transfer takes the moment at which its values are ready. All stages then
follow one order of time, so the earliest transfer that is left always finds both of its ends waiting.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ....dialects.errors import ShapeError
from ..rank.inlined import Run

_COSTS = {"F": 2, "B": 2, "W": 2}
"""Only their ratios count: equal ones bring a stage's send and its neighbour's together."""


@dataclass(frozen=True)
class Message:
    """The values that one run makes for one other stage."""

    run: Run
    target: int
    values: tuple[str, ...]

    @property
    def source(self) -> int:
        return self.run[0].stage


Event = Run | Message


def in_order(
    runs: Sequence[Sequence[Run]], needs: Mapping[Run, Sequence[Run]], messages: Sequence[Message]
) -> list[list[Event]]:
    """Each stage's runs, with its sends and receives between them."""
    times = _played(runs, needs)
    timed: list[list[tuple[int, int, Event]]] = [[(times[run][0], len(messages), run) for run in own] for own in runs]
    for number, message in enumerate(messages):
        for stage in (message.source, message.target):
            timed[stage].append((times[message.run][1], number, message))
    return [[event for _, _, event in sorted(own, key=lambda entry: entry[:2])] for own in timed]


def _played(runs: Sequence[Sequence[Run]], needs: Mapping[Run, Sequence[Run]]) -> dict[Run, tuple[int, int]]:
    """When each run starts and ends."""
    is_split = any(unit.kind == "W" for own in runs for unit, _ in own)
    costs = _COSTS if is_split else _COSTS | {"B": 2 * _COSTS["F"]}
    times: dict[Run, tuple[int, int]] = {}
    done, free_at, count = [0] * len(runs), [0] * len(runs), -1
    while count != len(times):
        count = len(times)
        for stage, own in enumerate(runs):
            while done[stage] < len(own) and all(other in times for other in needs[own[done[stage]]]):
                run = own[done[stage]]
                start = max([free_at[stage], *(times[other][1] for other in needs[run])])
                free_at[stage] = start + costs.get(run[0].kind, 1)
                times[run] = start, free_at[stage]
                done[stage] += 1
    _expect_finished(runs, done, "its jobs wait for each other")
    return times


def expect_no_deadlock(stages: Sequence[Sequence[Event]]) -> None:
    """Play the events through, with a transfer only once both of its stages have come to it."""
    done, is_moving = [0] * len(stages), True

    def next_of(stage: int) -> Event | None:
        return stages[stage][done[stage]] if done[stage] < len(stages[stage]) else None

    while is_moving:
        is_moving = False
        for stage in range(len(stages)):
            while (event := next_of(stage)) is not None:
                ends = {event.source, event.target} if isinstance(event, Message) else {stage}
                if any(next_of(end) is not event for end in ends):
                    break
                for end in ends:
                    done[end] += 1
                is_moving = True
    _expect_finished(stages, done, "its transfers would deadlock")


def _expect_finished(stages: Sequence[Sequence[Event]], done: Sequence[int], fault: str) -> None:
    stuck = [
        f"stage {stage} at {_show(own[done[stage]])}" for stage, own in enumerate(stages) if done[stage] < len(own)
    ]
    if stuck:
        raise ShapeError(f"{fault}: {', '.join(stuck)}")


def _show(event: Event) -> str:
    if isinstance(event, Message):
        return f"the transfer from {_show(event.run)} to stage {event.target}"
    unit, micro_batch = event
    return unit.name if micro_batch is None else f"{unit.name} of micro-batch {micro_batch}"
