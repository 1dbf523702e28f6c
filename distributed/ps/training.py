"""Train a parameter-server job on a dataset."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...dialects.errors import PirkitError, PirkitWarning
from ...dialects.types import product
from ...formats.programs import AnyProgram, module_of, open_program, weights_of
from ...runtime.rank import Tensors

Progress = Callable[[int, dict[str, float]], None]
_SECONDS_BETWEEN_LINES = 1.0


@dataclass(frozen=True)
class Training:
    """What `train_from_dataset` gave."""

    history: Tensors
    """Each fetch that is one number, at each step of this call."""
    state: Tensors
    """What the job wrote, as `params` takes it."""
    steps: int
    """How many the job has made, with those of a checkpoint that it resumed."""
    samples_left_out: int
    """Those that did not fill a static batch."""
    ranks: list[dict[str, Any]]
    """For each rank, its `role` and what its last step held and sent."""


class _Printer:
    """A line a second, with each fetch's mean since the line before."""

    def __init__(self) -> None:
        self.last, self.step, self.values = -_SECONDS_BETWEEN_LINES, 0, dict[str, list[float]]()

    def __call__(self, step: int, fetches: dict[str, float]) -> None:
        self.step = step
        for name, value in fetches.items():
            self.values.setdefault(name, []).append(value)
        if time.monotonic() - self.last >= _SECONDS_BETWEEN_LINES:
            self.flush()

    def flush(self) -> None:
        if self.step:
            means = (f"{name} {np.mean(values):.4f}" for name, values in self.values.items())
            print(f"step {self.step}", *means, sep="  ", file=sys.stderr, flush=True)
        self.last, self.step, self.values = time.monotonic(), 0, {}


def _expect_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise PirkitError(f"{name} must be a positive whole number, not {value!r}")


def train_from_dataset(
    program: AnyProgram,
    dataset: Iterable[Mapping[str, np.ndarray]],
    params: Mapping[str, np.ndarray] = {},
    *,
    epochs: int = 1,
    engine: str = "sim",
    seed: int = 0,
    progress: Progress | bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    resume: str | os.PathLike[str] | None = None,
    load: Sequence[str] = (),
) -> Training:
    """Make a step for each batch. Each trainer reads its own share of a dataset; any other iterable gives whole
    batches, which are split over the trainers.

    `progress` is True for lines on stderr, or a function of the step and the first trainer's fetches. The servers save
    to the folder `checkpoint` at the end, and every `save_every` steps. `resume` is such a folder, of any number of
    servers; its state overrides `params`, and the dataset starts from its beginning.
    """
    from ...runtime.ps import checkpoints
    from ...runtime.ps.feeds import Feed
    from ...runtime.ps.running import Run
    from ...runtime.ps.task import Task

    program = open_program(program)
    run = Run(module_of(program))
    _expect_count("epochs", epochs)
    if isinstance(dataset, str | bytes | Mapping) or not (hasattr(dataset, "batches") or isinstance(dataset, Iterable)):
        raise PirkitError(f"the dataset must be one of pirkit.distributed, or batches, not a {type(dataset).__name__}")
    if save_every is not None:
        _expect_count("save_every", save_every)
        if checkpoint is None:
            raise PirkitError("save_every needs a checkpoint folder")
    if checkpoint is not None and not run.cast.servers:
        raise PirkitError("the servers write checkpoints, and this program has none; keep the result's state")
    feed = Feed(dataset, epochs)
    if not feed.is_dataset:
        feed = Feed(list(dataset), epochs)  # every trainer goes through them
    resumed = None if resume is None else checkpoints.Checkpoint.open(Path(resume).absolute())
    if save_to := None if checkpoint is None else Path(checkpoint).absolute():
        checkpoints.prepare(save_to)
    show = _Printer() if progress is True else progress

    def on_note(note: tuple[int, Tensors]) -> None:
        if show:
            show(note[0], {name: float(x.item()) for name, x in note[1].items()})

    task = Task(feed, seed, False, bool(show), save_to, save_every, resumed)
    run.go(task, {**weights_of(program), **params}, engine, load, on_note)
    if isinstance(show, _Printer):
        show.flush()
    trainers = run.outcomes[: run.cast.trainers]
    steps, left_out = max(len(own.fetches) for own in trainers), sum(own.samples_left_out for own in trainers)
    if not steps:
        raise PirkitError(
            f"the dataset has {left_out} samples, too few for a step" if left_out else "the dataset is empty"
        )
    if left_out:
        note = f"{left_out} samples did not fill the program's static batch, and were left out"
        warnings.warn(note, PirkitWarning, stacklevel=2)
    series = run.fetches(lambda variable: product(variable.meta.shape) == 1 and variable.placement.is_replicated)
    history = {name: np.stack(values).reshape(-1) for name, values in series.items()}
    return Training(history, run.state(), task.first_step + steps, left_out, [own.stats for own in run.outcomes])


def load_checkpoint(path: str | os.PathLike[str]) -> Tensors:
    """All of a checkpoint's state, as whole tensors that `params` takes."""
    from ...runtime.ps.checkpoints import Checkpoint

    return Checkpoint.open(Path(path)).whole()
