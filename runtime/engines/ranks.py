"""What an engine is: the ranks of one program, which keep their state from one call to the next.

An engine is a function `start(function, load) -> Ranks`, listed in `live.ENGINES`. One whose ranks are processes
writes only a `Rank`, and hands it to `StartedRanks` or `LaunchedRanks`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from ..rank import RankResult, Tensors
from .processes import RankProcesses, serve_calls

Shards = Mapping[str, ArrayLike]
"""One rank's part of some state. It may still be in its file: `np.asarray` reads it, so call that on the rank."""


class Ranks(ABC):
    """Each sequence has an entry for each rank. Leaving a `with` block closes them."""

    is_sound = True
    """False once a failure has ended them."""
    is_first = True
    """Whether this process writes the job's files. Under a launcher only rank 0 does."""

    @abstractmethod
    def load(self, state: Sequence[Shards]) -> None:
        """Replace the state that is named, and keep the rest."""

    @abstractmethod
    def run(self, inputs: Sequence[Tensors], seed: int, steps: range) -> list[RankResult]:
        """Take these steps, all on the same inputs. What a random op draws depends on the seed and the step alone."""

    @abstractmethod
    def read(self, names: Sequence[str]) -> list[Tensors]:
        """Each rank's shards of the state, of those names that it holds."""

    @abstractmethod
    def close(self) -> None:
        """Free the ranks. This may come after a failure, and more than once."""

    def abandon(self) -> None:  # noqa: B027
        """This process has failed by itself. Under a launcher, the others must not wait for it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Rank(Protocol):
    """As `Ranks`, for the one rank of a process. Every rank gets the same calls, in the same order."""

    def load(self, state: Shards) -> None: ...
    def run(self, inputs: Tensors, seed: int, steps: range) -> RankResult: ...
    def read(self, names: Sequence[str]) -> Tensors: ...
    def close(self) -> None: ...


class _RanksInProcesses(Ranks):
    count: int

    @abstractmethod
    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method of each `Rank`, with its own arguments."""

    def load(self, state: Sequence[Shards]) -> None:
        self.call("load", [(own,) for own in state])

    def run(self, inputs: Sequence[Tensors], seed: int, steps: range) -> list[RankResult]:
        return self.call("run", [(own, seed, steps) for own in inputs])

    def read(self, names: Sequence[str]) -> list[Tensors]:
        return self.call("read", [(names,)] * self.count)


class StartedRanks(_RanksInProcesses):
    """Ranks in processes of ours, whose `main` calls `serve_rank`.

    `job` has started them, and `cleanup` ends it. Each of `makers` is sent to its process, and makes the `Rank` there.
    """

    def __init__(self, job: RankProcesses, makers: Sequence[Callable[[], Rank]], cleanup: Callable[[], None]) -> None:
        self.count, self._job, self._cleanup = job.count, job, cleanup
        self.is_sound = False
        try:
            job.ask(makers)
        except BaseException:
            cleanup()
            raise
        self.is_sound = True

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        self.is_sound = False
        results = self._job.ask([(method, own) for own in arguments])
        self.is_sound = True
        return results

    def close(self) -> None:
        try:
            if self.is_sound:
                self.is_sound = False
                for rank in range(self.count):
                    self._job.give(rank, None)
                self._job.results()
        finally:
            self._cleanup()


def serve_rank(find_rank: Callable[[], int]) -> None:
    """The other side of `StartedRanks`."""
    made: list[Rank] = []

    def answer(task: Any) -> Any:
        if task is None:
            return made[0].close()
        if not made:
            return made.append(task())
        method, arguments = task
        return getattr(made[0], method)(*arguments)

    with np.errstate(all="ignore"):
        serve_calls(find_rank, answer)


class LaunchedRanks(_RanksInProcesses):
    """This process is rank `index` of a launcher's job, and the others make the same calls.

    `all_gather` takes this rank's object, and gives every rank's.
    """

    def __init__(self, rank: Rank, index: int, count: int, all_gather: Callable[[Any], list[Any]]) -> None:
        self.count, self._rank, self._index, self._all_gather = count, rank, index, all_gather
        self.is_first = index == 0

    def abandon(self) -> None:
        self.is_sound = False

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        self.is_sound = False
        results = self._all_gather(getattr(self._rank, method)(*arguments[self._index]))
        self.is_sound = True
        return results

    def close(self) -> None:
        if self.is_sound:  # after a failure, the others would never come
            self.is_sound = False
            self._rank.close()
