"""A program's state from any number of files, with an account of all in them that the program does not take."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...analysis.state import copies, learning_rates
from ...dialects.errors import PirkitError, PirkitWarning
from ...dialects.interface import saved_state, stored_state
from ...dialects.ir.program import main_function
from ...dialects.ps.job import interface_of, is_job
from ...dialects.types import show_shape
from .layers import is_stale, layered, refreshed
from .names import MASTER, STATE, Names, Role
from .opening import find_weights, open_weights
from .stored import Contents, Key, StoredTensor, Whole

Source = str | os.PathLike[str] | Mapping[str, Any]
STEP, SEED, NOTES = "@STEP", "@SEED", "@NOTES"
"""State of the run, not of the program: the steps taken, the seed of random ops, and the user's notes as JSON."""
_MODEL_SECTIONS = ("model", "state_dict", "model_state_dict", "net")
_TIED_COPY = re.compile(r"^shared\d*_")


class Entry(NamedTuple):
    file: str
    key: Key
    tensor: Whole
    paddle_name: str | None

    @property
    def name(self) -> str:
        return "/".join(self.key)


@dataclass
class Checkpoint:
    tensors: dict[str, Whole] = field(default_factory=dict)
    """By the program's names."""
    taken: dict[str, Entry] = field(default_factory=dict)
    unused: list[Entry] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Contents] = field(default_factory=dict)

    @property
    def given(self) -> dict[str, Whole]:
        """Also those that the program does not take, among which an error looks for a misspelt name."""
        return {entry.name: entry.tensor for entry in self.unused} | self.tensors

    @property
    def source(self) -> str:
        """How errors name it."""
        return ", ".join(self.files) or "params"


def is_results(contents: Contents) -> bool:
    """Whether a run wrote it."""
    return any(key[0].startswith(STATE) for key in contents.tensors)


def _open_all(module: ModuleOp, sources: Sequence[Source]) -> dict[str, Contents]:
    """By the name that messages give each. A `.pdparams` brings the `.pdopt` beside it, if the program trains."""
    paths = [find_weights(Path(source)) for source in sources if not isinstance(source, Mapping)]
    files, remaining = dict[str, Contents](), iter(paths)
    for index, source in enumerate(sources):
        if isinstance(source, Mapping):
            arrays = {name: x if isinstance(x, StoredTensor) else np.asarray(x) for name, x in source.items()}
            files[f"params[{index}]" if len(sources) > 1 else "params"] = Contents.of(arrays)
            continue
        path = next(remaining)
        contents, optimizer = open_weights(path, module), path.with_suffix(".pdopt")
        has_optimizer = path.suffix in (".pdparams", ".pdmodel") and optimizer.is_file() and optimizer not in paths
        if has_optimizer and _wants_more(module, contents):
            files[str(optimizer)] = open_weights(optimizer, module)
        files.pop(str(path), None)  # named twice, it has the later place
        files[str(path)] = contents
    return files


def _wants_more(module: ModuleOp, contents: Contents) -> bool:
    variables = interface_of(module)
    given = {*(key[-1] for key in contents.tensors), *contents.paddle_names.values()}
    return bool(variables.writes) or not given.issuperset(stored_state(variables.state))


class _Matcher:
    """Gives each tensor of the files to the state that it is."""

    def __init__(self, module: ModuleOp, files: dict[str, Contents]) -> None:
        self.module, self.variables = module, interface_of(module)
        self.state = stored_state(self.variables.state) | self.variables.state
        self.names = Names(self.state, files.values())
        self.dropped_by_passes = set(saved_state(main_function(module))) - self.state.keys()
        self.found = Checkpoint(files=files)
        self.spare_masters: dict[str, Entry] = {}
        """By their parameters, which have no master in this program."""
        layers = [self.match_file(file, contents) for file, contents in files.items()]
        self.found.tensors = layered(module, *layers)
        self.use_spare_masters()

    def match_file(self, file: str, contents: Contents) -> dict[str, Whole]:
        taken: dict[str, Entry] = {}
        fetches = self.variables.fetches if is_results(contents) else ()
        for key, tensor in contents.tensors.items():
            entry = Entry(file, key, tensor, contents.paddle_names.get(key))
            plain = entry.name.removeprefix(STATE)
            if entry.name in fetches or plain.endswith("@@"):
                continue
            name = plain if plain in (STEP, SEED, NOTES) else self.names.find(key, entry.paddle_name)
            if isinstance(name, str):
                taken[name] = self.choose(name, taken[name], entry) if name in taken else entry
            elif isinstance(name, Role) and name.name == MASTER:
                self.spare_masters[name.parameter] = entry
            elif plain in self.dropped_by_passes or plain in self.variables.writes or self.is_table_part(plain):
                taken[plain] = entry
            elif not self.is_tied_copy(plain):
                self.found.unused.append(entry)
        notes = contents.notes | (_notes_in(taken.pop(NOTES)) if NOTES in taken else {})
        self.found.notes |= notes
        self.found.taken |= taken
        return self.scheduled(contents.notes) | {name: entry.tensor for name, entry in taken.items()}

    def is_tied_copy(self, name: str) -> bool:
        """One that another mesh had, on a second stage. It holds nothing that its original does not."""
        return bool(_TIED_COPY.match(name)) and self.names.find((_TIED_COPY.sub("", name),), None) is not None

    def is_table_part(self, name: str) -> bool:
        """The ids and counts of a parameter server's table."""
        return name.partition("@")[0] in self.state and is_job(self.module)

    def choose(self, name: str, first: Entry, second: Entry) -> Entry:
        """Between two tensors of one file that are both `name`."""

        def rank(entry: Entry) -> tuple[bool, ...]:
            is_model = len(entry.key) == 1 or entry.key[0] in _MODEL_SECTIONS
            is_exact = entry.key[-1].removeprefix(STATE) == name
            return is_model, entry.name.startswith(STATE), is_exact

        is_tied = first.key[:-1] == second.key[:-1] and first.paddle_name and first.paddle_name == second.paddle_name
        if rank(first) == rank(second) and not is_tied:
            raise PirkitError(f"{first.file}: both {first.name!r} and {second.name!r} could be the program's {name!r}")
        loser, winner = sorted([first, second], key=rank)
        if not is_tied:
            self.found.unused.append(loser)
        return winner

    def scheduled(self, notes: dict[str, Any]) -> dict[str, Whole]:
        """Paddle keeps the learning rate and the step of a schedule as plain numbers."""
        sections = [notes, *(value for value in notes.values() if isinstance(value, dict))]
        schedule = next((x["LR_Scheduler"] for x in sections if isinstance(x.get("LR_Scheduler"), dict)), None)
        if schedule is None:
            return {}
        found: dict[str, Whole] = {}
        rates = learning_rates(main_function(self.module))
        if isinstance(schedule.get("last_lr"), int | float) and len(rates) == 1:
            tensor = self.state[rates[0]].meta
            found[rates[0]] = np.full(tensor.shape, schedule["last_lr"], tensor.dtype)
        if isinstance(schedule.get("last_epoch"), int) and 0 < schedule["last_epoch"] < 2**63:
            found[STEP] = np.array(schedule["last_epoch"])
        return found

    def use_spare_masters(self) -> None:
        """A program in float32 goes on from the master, which has the bits that the 16-bit parameter lost."""
        tensors = self.found.tensors
        for name, entry in self.spare_masters.items():
            rounded = tensors.get(name)
            if self.state[name].meta.dtype.itemsize < entry.tensor.dtype.itemsize:
                self.found.unused.append(entry)
            elif rounded is None:
                tensors[name], self.found.taken[name] = entry.tensor, entry
            else:
                tensors[name] = refreshed(entry.tensor, rounded, rounded.dtype)


def notes_as_state(notes: dict[str, Any]) -> dict[str, np.ndarray]:
    try:
        return {NOTES: np.array(json.dumps(notes))} if notes else {}
    except (TypeError, ValueError) as error:
        raise PirkitError(f"the notes cannot be saved as JSON: {error}") from None


def _notes_in(entry: Entry) -> dict[str, Any]:
    try:
        return dict(json.loads(str(np.asarray(entry.tensor).item())))
    except (ValueError, TypeError, RecursionError):
        raise PirkitError(f"{entry.file}: {entry.name!r} is not a dict in JSON") from None


def read_checkpoint(module: ModuleOp, sources: Sequence[Source], own: Source | None = None) -> Checkpoint:
    """Later sources win, and all win over the program's `own` weights. Tensors stay in their files, where they can."""
    files = _open_all(module, sources)
    if isinstance(own, Mapping) and own:
        state = interface_of(module).state
        names = {*state, *stored_state(state), STEP}
        files = {"the program's weights": Contents.of({x: np.asarray(own[x]) for x in own if x in names}), **files}
    elif own:
        files = {name: x for name, x in _open_all(module, [own]).items() if name not in files} | files
    found = _Matcher(module, files).found
    hidden = [contents for contents in files.values() if contents.find_paddle_names]
    if found.unused and hidden:
        for contents in hidden:
            contents.paddle_names = contents.find_paddle_names() if contents.find_paddle_names else {}
        found = _Matcher(module, files).found
    return found


def expect_fit(checkpoint: Checkpoint, module: ModuleOp) -> None:
    """Refuse a tensor of another shape, and warn of each that is left out."""
    state = interface_of(module).state
    state = stored_state(state) | state
    for name, entry in checkpoint.taken.items():
        if name not in state or is_job(module):  # a server's table may have any number of rows
            continue
        wanted, shape = state[name].meta, entry.tensor.shape
        if not wanted.admits(shape, wanted.dtype):
            subject = repr(name) if entry.name == name else f"{name!r}, stored as {entry.name!r},"
            hint = "; it is transposed, as PyTorch stores a linear layer" * (shape[::-1] == wanted.shape)
            found = f"{show_shape(shape)} {entry.tensor.dtype}"
            raise PirkitError(f"{entry.file}: parameter {subject} is {found}, but the program needs {wanted}{hint}")
    for file, contents in checkpoint.files.items():
        unused = [entry.name for entry in checkpoint.unused if entry.file == file]
        # Other weights would stand in for it, and hide the mistake.
        is_foreign = len(checkpoint.files) > 1 and len(unused) == len(contents.tensors) and not file.endswith(".pdopt")
        if unused and is_foreign:
            raise PirkitError(f"{file}: none of its tensors, such as {unused[0]!r}, is state of the program")
        _warn(file, "the program has no state for", unused)
    _warn_of_stale_masters(checkpoint, module)


def _warn_of_stale_masters(checkpoint: Checkpoint, module: ModuleOp) -> None:
    """Of those that were read already. A parameter that a later file replaces is meant to win."""
    state, taken, stale = interface_of(module).state, checkpoint.taken, dict[str, list[str]]()
    for name, source in copies(main_function(module)).items():
        copy, original = taken.get(name), taken.get(source)
        if copy is None or original is None or not (copy.file.endswith(".pdopt") or copy.file == original.file):
            continue
        if isinstance(copy.tensor, np.ndarray) and isinstance(original.tensor, np.ndarray):
            if is_stale(copy.tensor, original.tensor, state[source].meta.dtype).any():
                stale.setdefault(copy.file, []).append(copy.name)
    for file, names in stale.items():
        _warn(file, "the parameters are of another step, and replace", names)


def warn_of_notes(checkpoint: Checkpoint) -> None:
    """For a caller that cannot hand them to its user."""

    def names(notes: dict[str, Any], outer: str) -> Iterator[str]:
        for name, value in notes.items():
            if name != "LR_Scheduler":
                yield from names(value, f"{outer}{name}/") if isinstance(value, dict) else [outer + name]

    for file, contents in checkpoint.files.items():
        _warn(file, "the program has no use for", list(names(contents.notes, "")))


def _warn(file: str, cause: str, names: list[str]) -> None:
    if names:
        listed = ", ".join(map(repr, names[:8])) + f" and {len(names) - 8} more" * (len(names) > 8)
        warnings.warn(f"{file}: {cause} {listed}", PirkitWarning, stacklevel=4)
