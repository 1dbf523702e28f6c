"""Where a trainer reads the servers' state, and where its gradients go: to the servers, or in geo to its own copy."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...dialects.define.context import KernelContext
from ...dialects.dist.ops import part
from ...dialects.dist.placement import Mesh
from ...dialects.errors import PirkitError
from ...dialects.interface import interface
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.ps.job import LOCAL_OPTIMIZER, SERVER, PsJob
from ...dialects.ps.settings import Entry
from ..interpreter import Step
from ..rank import Tensors
from .messages import Line, Pull, Push, Rows
from .tables import GrowingTable, layouts_of, summed
from .updates import Updater, inputs_of


class Remote:
    nbytes = 0

    def __init__(self, job: PsJob, line: Line) -> None:
        self.line, self.servers, self.layouts = line, line.cast.servers, layouts_of(job.server)
        state = interface(job.server).state if job.server else {}
        rows = {name for layout in self.layouts.values() for name in layout.state}
        self.is_split = {
            name: not variable.placement.is_replicated for name, variable in state.items() if name not in rows
        }
        self.takes_part = inputs_of(job.server) if job.server else {}
        self.pushes = self.awaited = 0

    def _ask(self, pulls: Sequence[Pull], waiting_at: str) -> Step:
        replies: list[Tensors] = []
        for server, pull in zip(self.servers, pulls):
            yield from self.line.send(server, pull)
        for server in self.servers:
            replies.append((yield from self.line.receive(server, waiting_at))[1])
        return replies

    def dense(self, names: Sequence[str], waiting_at: str) -> Step:
        split = [name for name in names if self.is_split[name]]
        pulls = [Pull(split if index else names, self.awaited) for index in range(len(self.servers))]
        replies = yield from self._ask(pulls, waiting_at)
        return replies[0] | {name: np.concatenate([reply[name] for reply in replies]) for name in split}

    def columns(self, table: str, names: Sequence[str], ids: np.ndarray, waiting_at: str) -> Step:
        owned = [ids % len(self.servers) == index for index in range(len(self.servers))]
        replies = yield from self._ask([Pull(names, self.awaited, table, ids[own]) for own in owned], waiting_at)
        layout = self.layouts[table]
        found = {name: np.empty((len(ids), layout.width), layout.state[name]) for name in names}
        for own, reply in zip(owned, replies):
            for name in names:
                found[name][own] = reply[name]
        return found

    def rows(self, table: str, ids: np.ndarray, waiting_at: str) -> Step:
        return (yield from self.columns(table, [table], ids, waiting_at))[table]

    def push(self, push: Push, context: KernelContext) -> Step:
        mesh = Mesh((SERVER,), (len(self.servers),))
        for index, server in enumerate(self.servers):

            def own(rows: Rows, index: int = index) -> Rows:
                chosen = rows.ids % mesh.size == index
                return Rows(rows.ids[chosen], rows.values[chosen])

            here = mesh.coordinates(index)
            dense = {name: part(x, 0, mesh, here) if self.takes_part.get(name) else x for name, x in push.dense.items()}
            sparse = {name: own(rows) for name, rows in push.sparse.items()}
            counts = [(name, own(rows)) for name, rows in push.counts]
            yield from self.line.send(server, Push(push.step, dense, sparse, counts, {} if index else push.held))
        self.pushes += 1

    def flush(self) -> Step:
        yield from ()


class LocalCopy(Remote):
    """The dense state and the rows that were used since the last deltas, which the trainer updates itself."""

    def __init__(self, job: PsJob, line: Line, sending: DefinedOp) -> None:
        super().__init__(job, line)
        if (function := job.function(LOCAL_OPTIMIZER)) is None:
            raise PirkitError(f"{describe(sending)}: the job has no function @{LOCAL_OPTIMIZER}")
        self.sending, self.updater = sending, Updater(function, {}, {})
        self.dense_names, self.local_layouts = list(self.is_split), layouts_of(function)
        if self.local_layouts.keys() != self.layouts.keys():
            raise PirkitError(f"{describe(function)}: its tables must be those of the servers")
        if unknown := sorted({*sending["deltas"], *sending["values"]} - interface(function).state.keys()):
            raise PirkitError(f"{describe(sending)}: @{LOCAL_OPTIMIZER} has no state {unknown[0]!r}")
        self._drop()

    def _drop(self) -> None:
        admitting = {x: replace(each, entry=Entry()) for x, each in self.local_layouts.items()}
        self.tables = {name: GrowingTable(layout, {}) for name, layout in admitting.items()}
        self.pulled = {name: GrowingTable(layout, {}) for name, layout in admitting.items()}
        self.updater.tables, self.updater.dense = self.tables, {}
        self.pulled_dense: Tensors | None = None
        self.window, self.steps = Push(), 0

    @property
    def nbytes(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        pulled = (*self.pulled.values(), *(self.pulled_dense or {}).values())
        return self.updater.nbytes + sum(x.nbytes for x in pulled)

    def dense(self, names: Sequence[str], waiting_at: str) -> Step:
        if self.pulled_dense is None:
            self.pulled_dense = self.updater.dense = yield from super().dense(self.dense_names, waiting_at)
        return self.updater.dense

    def rows(self, table: str, ids: np.ndarray, waiting_at: str) -> Step:
        own = self.tables[table]
        if len(new := ids[own.slots(ids) < 0]):
            columns = yield from self.columns(table, list(own.layout.state), new, waiting_at)
            own.add(new, columns)
            self.pulled[table].add(new, columns)
        return own.read([table], ids)[table]

    def push(self, push: Push, context: KernelContext) -> Step:
        yield from self.dense([], describe(self.sending))
        yield from self.updater.apply([replace(push, counts=[])], 1, context)
        self.window = Push(push.step, counts=self.window.counts + push.counts, held=self.window.held | push.held)
        self.steps += 1
        if self.steps == self.sending["every"]:
            yield from self.flush()

    def flush(self) -> Step:
        if not self.steps:
            return
        push, now, before, ids = self.window, dict(self.updater.dense), dict(self.pulled_dense or {}), Tensors()
        for name, table in self.tables.items():
            distinct = np.array(sorted(table.index), np.int64)
            now |= table.read(list(table.layout.state), distinct)
            before |= self.pulled[name].read(list(table.layout.state), distinct)
            ids |= dict.fromkeys(table.layout.state, distinct)
        sent = [(name, f"{name}@DELTA", np.asarray(now[name] - before[name])) for name in self.sending["deltas"]]
        for name, key, value in sent + [(name, f"{name}@VALUE", now[name]) for name in self.sending["values"]]:
            if name in ids:
                push.sparse[key] = Rows(ids[name], value)
            else:
                push.dense[key] = value
        tables = dict.fromkeys(name for name, _ in push.counts)
        push.counts = [(table, summed(rows for name, rows in push.counts if name == table)) for table in tables]
        yield from super().push(push, KernelContext())
        self._drop()
