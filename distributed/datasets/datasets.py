"""Paddle's slot datasets. Iterating one gives batches: a NumPy array for each variable of `use_var`."""

import contextlib
import datetime
import os
import pickle
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...dialects.errors import PirkitError, PirkitWarning, suggest
from ..collectives.communication import all_gather_object, alltoall
from ..collectives.groups import Group, get_rank, get_world_size
from .reader import Loading, stream
from .settings import Settings, whole_number
from .slots import Batch, Column, Ragged, Samples, Slot, regroup

__all__ = ["BoxPSDataset", "InMemoryDataset", "QueueDataset", "Slot"]


class DatasetBase:
    def __init__(self) -> None:
        self._settings = Settings()
        self.filelist: list[str] = []

    def init(
        self,
        batch_size: int = 1,
        thread_num: int = 1,
        use_var: Iterable[Any] = (),
        pipe_command: str = "cat",
        **settings: Any,
    ) -> None:
        """A variable is anything with a name, a shape and a dtype. `thread_num` files are read at once."""
        given = {"batch_size": batch_size, "thread_num": thread_num, "use_var": use_var, "pipe_command": pipe_command}
        self._adopt(Settings().updated(given | settings))

    def update_settings(self, **settings: Any) -> None:
        """As `init`, but what is not given stays."""
        self._adopt(self._settings.updated(settings))

    _init_distributed_settings = update_settings

    def _adopt(self, settings: Settings) -> None:
        self._settings = settings

    @property
    def batch_size(self) -> int:
        return self._settings.batch_size

    @property
    def use_var(self) -> list[Slot]:
        return list(self._settings.use_var)

    def set_filelist(self, filelist: Iterable[str | os.PathLike[str]]) -> None:
        try:
            if isinstance(filelist, str):
                raise TypeError
            self.filelist = list(map(os.fsdecode, filelist))
        except TypeError:
            raise PirkitError(f"set_filelist takes a list of file names, not {filelist!r:.80}") from None

    def __iter__(self) -> Generator[Batch]:
        return self.batches()

    def batches(self, trainer: int = 0, trainers: int = 1, *, drop_last: bool = False) -> Generator[Batch]:
        """One trainer's share: the batches are dealt to the trainers in turn, and the last may be short.

        `drop_last` drops the last round unless it is whole, so that all trainers get as many batches, all full.
        """
        if whole_number("trainer", trainer, 0) >= whole_number("trainers", trainers, 1):
            raise PirkitError(f"there is no trainer {trainer} among {trainers}; they count from 0")
        return self._share(trainer, trainers, drop_last)

    def _share(self, trainer: int, trainers: int, drop_last: bool) -> Generator[Batch]:
        raise NotImplementedError


def _deal(samples: int, size: int, trainer: int, trainers: int, drop_last: bool) -> Iterator[np.ndarray]:
    """Of so many samples, the rows of each of one trainer's batches."""
    end = samples - samples % (size * trainers) if drop_last else samples
    return (np.arange(start, min(start + size, end)) for start in range(size * trainer, end, size * trainers))


class QueueDataset(DatasetBase):
    """Reads its files anew on each iteration, and holds only a few chunks of them."""

    def _share(self, trainer: int, trainers: int, drop_last: bool) -> Generator[Batch]:
        settings, size = self._settings, self.batch_size
        parts = stream(list(self.filelist), settings.pipe_command, settings.format(), settings.thread_num)

        def batches() -> Generator[Batch]:
            with contextlib.closing(parts):
                for whole in regroup(parts, size * trainers):
                    for rows in _deal(len(whole), size, trainer, trainers, drop_last):
                        yield whole.batch(settings.use_var, rows)

        return batches()


class InMemoryDataset(DatasetBase):
    """Holds its samples, so that they can be shuffled. A shuffle with a seed is repeatable."""

    def __init__(self) -> None:
        super().__init__()
        # Copies of a dataset must shuffle alike, or their shares would overlap.
        self._seeds = np.random.default_rng()
        self._loading: Loading | None = None
        self.date: datetime.date | None = None
        self._hold(None)

    def _hold(self, samples: Samples | None) -> None:
        self._samples = samples
        self._order = np.arange(len(samples or ()))
        """A shuffle changes this, and moves no sample."""
        self._dealt: tuple[int, int, int] | None = None
        """After a shuffle between processes: this trainer, the trainers, and the fewest samples that one has."""

    def _adopt(self, settings: Settings) -> None:
        if settings.use_var != self._settings.use_var:
            self._cancel_loading()
            self.release_memory()
        super()._adopt(settings)

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds what iterating would give now."""
        if self._samples is None:
            self.wait_preload_done()
        return self.__dict__ | {"_loading": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_order" not in state:  # pickled by a release that held a column for each slot
            displaced = self.__dict__.pop("_displaced")
            if self._samples is not None:
                self._samples = _regrouped(self.use_var, self._samples.columns, displaced)
            self._order = np.arange(len(self._samples or ()))

    def load_into_memory(self, is_shuffle: bool = False) -> None:
        """The files' samples replace those in memory."""
        self.release_memory()
        self.preload_into_memory()
        self.wait_preload_done()
        if is_shuffle:
            self.local_shuffle()

    def preload_into_memory(self, thread_num: int | None = None) -> None:
        """Starts to load in the background. The samples in memory stay in use until `wait_preload_done`."""
        settings = self._settings if thread_num is None else self._settings.updated({"thread_num": thread_num})
        self._cancel_loading()
        self._loading = Loading(self.filelist, settings.pipe_command, settings.format(), settings.thread_num)

    def wait_preload_done(self) -> None:
        loading, self._loading = self._loading, None
        if loading:
            self._hold(None)  # after an error, the last files must not pass for these
            self._hold(loading.result())

    def _cancel_loading(self) -> None:
        if self._loading:
            self._loading.cancel()
        self._loading = None

    def release_memory(self) -> None:
        """Frees the samples. A preload goes on."""
        self._hold(None)

    def _loaded(self) -> Samples:
        if self._samples is None:
            self.wait_preload_done()
        if self._samples is None:
            raise PirkitError("the dataset holds no samples; call load_into_memory() first")
        return self._samples

    def get_memory_data_size(self, fleet: Any = None) -> int:
        """The samples in this process; or, given a group or anything else but None, in all trainers."""
        size = 0 if self._samples is None else len(self._samples)
        return size if fleet is None else sum(_of_each_trainer(size, fleet))

    get_shuffle_data_size = get_memory_data_size

    def _random(self, seed: int | None, *more: int) -> np.random.Generator:
        first = int(self._seeds.integers(2**63)) if seed is None else whole_number("seed", seed, 0)
        return np.random.default_rng([first, *more])

    def local_shuffle(self, *, seed: int | None = None) -> None:
        size = len(self._loaded())
        self._order = self._order[self._random(seed).permutation(size)]

    def global_shuffle(self, fleet: Any = None, thread_num: int = 12, *, seed: int | None = None) -> None:
        """Deals all trainers' samples out again, evenly. In a job of several processes, each must call this."""
        group = _group_of(fleet)
        trainer, trainers = get_rank(group), get_world_size(group)
        if trainers == 1:
            return self.local_shuffle(seed=seed)
        samples, random = self._loaded(), self._random(seed, trainer)
        layout = [(slot.name, slot.sample_shape, slot.dtype, slot.lod_level) for slot in self.use_var], samples.kinds
        sizes, layouts = zip(*_of_each_trainer((len(samples), layout), fleet))
        if any(other != layout for other in layouts):
            raise PirkitError("global_shuffle: the trainers differ in use_var, or in their last slots_shuffle")
        # Each trainer deals on from where the one before it stopped, so the shares differ by one sample at most.
        order, dealt = self._order[random.permutation(len(samples))], sum(sizes[:trainer])
        parts = (samples.take(order[(peer - dealt) % trainers :: trainers]) for peer in range(trainers))
        received: list[np.ndarray] = []
        alltoall(received, [np.frombuffer(pickle.dumps(part, -1), np.uint8) for part in parts], group)
        self._samples = Samples.join([pickle.loads(message.data) for message in received])
        self._order = random.permutation(len(self._samples))
        self._dealt = trainer, trainers, sum(sizes) // trainers

    def slots_shuffle(self, slots: Sequence[str], *, seed: int | None = None) -> None:
        """Gives each sample another's values in these slots, and puts back those of the call before."""
        names = [slot.name for slot in self.use_var]
        if isinstance(slots, str):
            raise PirkitError(f"slots_shuffle takes a list of names, such as [{slots!r}]")
        for name in slots:
            if name not in names:
                raise PirkitError(f"slots_shuffle: use_var has no slot {name!r}{suggest(str(name), names)}")
        samples = self._loaded()
        donors = np.empty_like(self._order)
        donors[self._order] = self._order[self._random(seed).permutation(len(samples))]
        mixed = {index: samples.of_slot(index, donors) for index, name in enumerate(names) if name in slots}
        self._samples = samples.with_mixed(self.use_var, mixed)

    def set_date(self, date: str) -> None:
        """Keeps the day of the data, given as YYYYMMDD, in `date`."""
        try:
            self.date = datetime.date(int(date[:4]), int(date[4:6]), int(date[6:]))
        except (TypeError, ValueError):
            raise PirkitError(f"set_date takes a day as YYYYMMDD, not {date!r}") from None

    def _share(self, trainer: int, trainers: int, drop_last: bool) -> Generator[Batch]:
        samples, order, slots = self._loaded(), self._order, self.use_var
        if self._dealt:
            if (trainer, trainers) not in ((0, 1), self._dealt[:2]):
                raise PirkitError(
                    f"global_shuffle left this process the share of trainer {self._dealt[0]} of {self._dealt[1]}, "
                    f"so it cannot give that of trainer {trainer} of {trainers}"
                )
            trainer, trainers = 0, 1
            order = order[: self._dealt[2]] if drop_last else order
        batches = _deal(len(order), self.batch_size, trainer, trainers, drop_last)
        return (samples.batch(slots, order[rows]) for rows in batches)


class BoxPSDataset(InMemoryDataset):
    """Trains in passes, such as a day's files, while the next pass loads."""

    def __init__(self) -> None:
        super().__init__()
        self._is_in_pass = False

    def begin_pass(self) -> None:
        """What was preloaded becomes the pass's samples."""
        if self._is_in_pass:
            raise PirkitError("begin_pass: the last pass has not ended; call end_pass() first")
        self.wait_preload_done()
        self._is_in_pass = True

    def end_pass(self, need_save_delta: bool = False) -> None:
        if not self._is_in_pass:
            raise PirkitError("end_pass: no pass has begun; call begin_pass() first")
        self._is_in_pass = False
        if need_save_delta:
            message = "end_pass saves no delta: the servers hold the tables, so save a checkpoint of the job"
            warnings.warn(message, PirkitWarning, stacklevel=2)

    def pass_ids(self) -> dict[str, np.ndarray]:
        """The distinct ids of each int64 slot: the rows that this pass can touch."""
        samples, ids = self._loaded(), dict[str, np.ndarray]()
        for index, slot in enumerate(self.use_var):
            if slot.dtype == "int64":
                column = samples.of_slot(index, np.arange(len(samples)))
                ids[slot.name] = np.unique(column.values if isinstance(column, Ragged) else column)
        return ids


def _regrouped(slots: Sequence[Slot], columns: Sequence[Column], displaced: Sequence[int]) -> Samples:
    """From a column for each slot, and then the own columns of the mixed ones."""
    own = list(columns[: len(slots)])
    for index, column in zip(displaced, columns[len(slots) :]):
        own[index] = column
    return Samples.from_slots(slots, own).with_mixed(slots, {index: columns[index] for index in displaced})


def _group_of(fleet: Any) -> Group | None:
    if not isinstance(fleet, Group):
        return None
    if not fleet.is_member():
        raise PirkitError(f"rank {get_rank()} is not one of the trainers {fleet.ranks}")
    return fleet


def _of_each_trainer(own: Any, fleet: Any) -> list[Any]:
    group, found = _group_of(fleet), list[Any]()
    if get_world_size(group) == 1:
        return [own]
    all_gather_object(found, own, group)
    return found
