"""The zero-bubble V schedule (ZB-V), found by playing it: at each tick, every stage takes its most urgent job."""

from ...dialects.dist.jobs import Action, Schedule
from .layout import Layout


def v_schedule(layout: Layout, micro_batches: int) -> Schedule:
    """F, B and W take one tick each. No stage holds the activations of more chunks than the first does in 1F1B."""
    last = layout.chunks - 1
    chunks_on: list[list[int]] = [[] for _ in range(layout.stages)]
    for chunk in range(layout.chunks):
        chunks_on[layout.stage_of(chunk)].append(chunk)
    done = {kind: [0] * layout.chunks for kind in "FBW"}
    forwards, backwards, weights = done.values()

    def most_urgent(chunks: list[int]) -> tuple[str, int] | None:
        """Another stage waits for a B or an F. None waits for a W, which fills the gaps and frees memory."""
        for chunk in chunks:
            if backwards[chunk] < (forwards[chunk] if chunk == last else backwards[chunk + 1]):
                return "B", chunk
        held = sum(forwards[chunk] - weights[chunk] for chunk in chunks)
        for later_chunks, chunk in enumerate(reversed(chunks)):
            # A micro-batch must find room in the stage's later chunks too, or all would wait for ever.
            has_room = held + later_chunks < layout.chunks
            if has_room and forwards[chunk] < (forwards[chunk - 1] if chunk else micro_batches):
                return "F", chunk
        pending = [chunk for chunk in chunks if weights[chunk] < backwards[chunk]]
        return ("W", min(pending, key=weights.__getitem__)) if pending else None

    stages: list[list[Action]] = [[] for _ in chunks_on]
    while any(jobs := [most_urgent(chunks) for chunks in chunks_on]):
        for actions, job in zip(stages, jobs):
            if job is not None:
                kind, chunk = job
                actions.append(Action(kind, done[kind][chunk], layout.round_of(chunk)))
                done[kind][chunk] += 1
    return Schedule(stages)
