"""What a rank of a job is given, and what it gives back."""

from dataclasses import dataclass, field
from pathlib import Path

from ..rank import RankResult, Tensors
from .checkpoints import Checkpoint
from .feeds import Feed


@dataclass(frozen=True)
class Task:
    feed: Feed | None = None
    seed: int = 0
    keeps_all_fetches: bool = True
    """Otherwise only single numbers are kept, as a long training needs."""
    reports_steps: bool = False
    save_to: Path | None = None
    save_every: int | None = None
    resumed: Checkpoint | None = None
    earlier_steps: int = 0
    """Of a run that goes on from `params`, and not from a checkpoint."""
    state: Tensors = field(default_factory=dict)
    """This rank's shards of the state that was given."""

    @property
    def first_step(self) -> int:
        return self.resumed.step if self.resumed else self.earlier_steps

    def is_saving_due(self, before: int, now: int) -> bool:
        """Whether a checkpoint falls between two counts of this run's steps."""
        every = self.save_every
        return bool(self.save_to and every and (self.first_step + now) // every > (self.first_step + before) // every)

    def kept(self, fetched: Tensors) -> Tensors:
        return {name: x for name, x in fetched.items() if self.keeps_all_fetches or x.size == 1}


@dataclass
class Outcome(RankResult):
    """A server's `written` is its whole share."""

    written: Tensors = field(default_factory=dict)
    samples_left_out: int = 0
