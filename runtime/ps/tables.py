"""A server's rows of a table, with the optimizer's state for them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.dialects import func

from ...dialects.errors import PirkitError
from ...dialects.interface import interface
from ...dialects.ir.places import describe
from ...dialects.ps import ops as ps
from ...dialects.ps.job import ops_of
from ...dialects.ps.settings import Entry
from ...dialects.types import DYNAMIC
from ..rank import Tensors
from .messages import Rows

IDS, SHOW, CLICK, WAITING_IDS, WAITING_SEEN = "@IDS", "@SHOW", "@CLICK", "@WAITING_IDS", "@WAITING_SEEN"
"""After a table's name: the id of each row, its counts, and the ids that have no row yet with their sightings."""
Maker = Callable[[np.ndarray], np.ndarray]
"""Gives the first values of the rows with these ids."""


@dataclass(frozen=True)
class Layout:
    """What a `ps.sparse_table` says."""

    name: str
    rows: int
    width: int
    state: Mapping[str, np.dtype]
    inputs: Sequence[str]
    lazy: bool
    on_first_use: bool
    entry: Entry
    initial_range: float
    added: Mapping[str, float | str]
    """State that carries its first value: a number, or the name of the state that it copies."""


def layouts_of(function: func.FuncOp | None) -> dict[str, Layout]:
    found: dict[str, Layout] = {}
    variables = interface(function).state if function else {}
    for op in ops_of(function, ps.sparse_table):
        name, shapes = op["table"], [variables[key].meta.shape if key in variables else () for key in op["state"]]
        if any(len(shape) != 2 or shape[0] not in (op["rows"], DYNAMIC) for shape in shapes):
            raise PirkitError(f"{describe(op)}: its state must be the function's, and have {op['rows']} rows")
        state, width = {key: variables[key].meta.dtype for key in op["state"]}, variables[name].meta.shape[1]
        options = (op["lazy"], op["on_first_use"], Entry.parse(op["entry"]), op["initial_range"])
        carriers = {key: variables[key].op for key in state if variables[key].is_added}
        added = {
            key: variable["initial"][0] if variable["initial"] else variable["initial_from"]
            for key, variable in carriers.items()
        }
        found[name] = Layout(name, op["rows"], width, state, op["inputs"], *options, added)
    return found


def summed(parts: Iterable[Rows]) -> Rows:
    """Each id once, with the sum of its values. These ids may repeat."""
    ids, values = map(np.concatenate, zip(*parts))
    distinct, positions = np.unique(ids, return_inverse=True)
    total = np.zeros((len(distinct), values.shape[1]), values.dtype)
    np.add.at(total, positions, values)
    return Rows(distinct, total)


class Table:
    """Every row exists. Row `id` is at `id // servers` on server `id % servers`."""

    def __init__(self, layout: Layout, server: int, servers: int, columns: Tensors) -> None:
        self.layout, self.server, self.servers, self.columns = layout, server, servers, columns
        self.count = len(columns[layout.name])

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def slots(self, ids: np.ndarray) -> np.ndarray:
        """Where each id's row is; -1 if it has none."""
        return ids // self.servers

    def read(self, names: Sequence[str], ids: np.ndarray) -> Tensors:
        slots = self.slots(ids)
        return {name: self.columns[name][slots] for name in names}

    def before_update(self, ids: np.ndarray) -> None:
        """These ids have gradients."""

    def after_update(self, counts: Rows, chance: Maker) -> None:
        """`chance` gives each id a number from 0 to 1, another at each update."""

    def share(self) -> Tensors:
        return {**self.columns, self.layout.name + IDS: np.arange(self.server, self.layout.rows, self.servers)}


class GrowingTable(Table):
    """Rows are made on first use. An id that the entry has not admitted reads as zeros, and does not learn."""

    def __init__(self, layout: Layout, makers: Mapping[str, Maker], saved: Mapping[str, np.ndarray] = {}) -> None:
        columns = {name: np.zeros((0, layout.width), dtype) for name, dtype in layout.state.items()}
        counts = {
            layout.name + IDS: np.zeros(0, np.int64),
            layout.name + SHOW: np.zeros(0),
            layout.name + CLICK: np.zeros(0),
        }
        super().__init__(layout, 0, 1, columns | counts)
        self.makers, self.index = makers, dict[int, int]()
        waiting = (
            saved[key].tolist() if key in saved else []
            for key in (layout.name + WAITING_IDS, layout.name + WAITING_SEEN)
        )
        self.waiting: dict[int, int] = dict(zip(*waiting))
        if layout.name + IDS in saved:
            self.add(saved[layout.name + IDS], saved)

    def slots(self, ids: np.ndarray) -> np.ndarray:
        return np.array([self.index.get(key, -1) for key in ids.tolist()], np.int64)

    def add(self, ids: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        """New rows. What `values` lacks is made."""
        start, end = self.count, self.count + len(ids)
        for name, column in self.columns.items():
            if end > len(column):
                self.columns[name] = np.zeros((max(end, 2 * len(column)), *column.shape[1:]), column.dtype)
                self.columns[name][:start] = column[:start]
            if name in values or name in self.makers:
                self.columns[name][start:end] = values[name] if name in values else self.makers[name](ids)
        self.columns[self.layout.name + IDS][start:end] = ids
        self.index.update(zip(ids.tolist(), range(start, end)))
        self.count = end

    def read(self, names: Sequence[str], ids: np.ndarray) -> Tensors:
        slots, found = self.slots(ids), Tensors()
        is_new = slots < 0
        for name in names:
            found[name] = np.zeros((len(ids), self.layout.width), self.layout.state[name])
            found[name][~is_new] = self.columns[name][slots[~is_new]]
            if is_new.any() and (self.layout.entry.admits_all or name != self.layout.name):
                found[name][is_new] = self.makers[name](ids[is_new])
        return found

    def before_update(self, ids: np.ndarray) -> None:
        if self.layout.entry.admits_all:
            self.add(ids[self.slots(ids) < 0], {})

    def after_update(self, counts: Rows, chance: Maker) -> None:
        entry, is_new = self.layout.entry, self.slots(counts.ids) < 0
        new = counts.ids[is_new]
        if entry.sightings:
            for key, seen in zip(new.tolist(), counts.values[is_new, 0].tolist()):
                self.waiting[key] = self.waiting.get(key, 0) + int(seen)
            new = new[[self.waiting[key] >= entry.sightings for key in new.tolist()]] if len(new) else new
            for key in new.tolist():
                del self.waiting[key]
        self.add(new[chance(new) < entry.probability], {})
        slots = self.slots(counts.ids)
        for suffix, added in zip((SHOW, CLICK), counts.values.T[1:]):
            self.columns[self.layout.name + suffix][slots[slots >= 0]] += added[slots >= 0]

    def share(self) -> Tensors:
        waiting = zip((WAITING_IDS, WAITING_SEEN), (self.waiting.keys(), self.waiting.values()))
        rows = {name: column[: self.count] for name, column in self.columns.items()}
        return rows | {self.layout.name + suffix: np.array(list(items), np.int64) for suffix, items in waiting}
