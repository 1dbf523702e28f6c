"""A rank that runs a trainer's step, or a heterogeneous worker's or a party's part of it."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...analysis.liveness import Lifetimes
from ...dialects.define.context import KernelContext
from ...dialects.define.definition import dist, pd
from ...dialects.dist.ops import COLLECTIVES
from ...dialects.dist.placement import Mesh
from ...dialects.dist.program import is_local, mesh_of
from ...dialects.errors import PirkitError
from ...dialects.interface import interface
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.ps import ops as ps
from ...dialects.ps.job import STARTUP, PsJob, ops_of
from ...dialects.types import DYNAMIC, show_shape, wide
from ..interpreter import Interpreter, Request, Step
from ..memory import placeholder
from ..progress import position
from ..rank import Tensors
from ..transfers import Note
from .feeds import Reader, samples_in
from .first_values import FirstValues, no_storage
from .messages import Done, Line, Push, Role, Rows
from .stores import LocalCopy, Remote
from .tables import Layout, summed
from .task import Outcome, Task


def reads_batches(job: PsJob, role: Role) -> bool:
    """Any other part of a step is told by its trainer when there is a step to make."""
    return role.function is job.main or bool(interface(role.function).inputs)


class Trainer:
    def __init__(self, job: PsJob, line: Line, task: Task) -> None:
        self.line, self.task, self.function = line, task, line.role.function
        self.mesh = mesh_of(self.function) if is_local(self.function) else Mesh()
        geo = ops_of(self.function, ps.send_deltas)
        self.store = LocalCopy(job, line, geo[0]) if geo else Remote(job, line)
        variables = interface(self.function).state
        unheld = {
            x: variable.meta for x, variable in variables.items() if x in self.store.layouts and x not in task.state
        }
        first = FirstValues(task.state, job.function(STARTUP), self.mesh, line.index, task.seed)
        self.state = first.dense({name: variable for name, variable in variables.items() if name not in unheld})
        self.state |= {name: placeholder(table.shape, table.dtype) for name, table in unheld.items()}
        self.reader = task.feed and Reader(task.feed, job.interface().inputs, self.mesh, line.index)
        is_main = self.function is job.main
        self.followers = [x.ranks[line.index] for x in line.cast.clients if is_main and not reads_batches(job, x)]
        self.reporter = next((x.ranks[0] for x in line.cast.clients if interface(x.function).fetches), 0)
        self.keeps_pace = job.settings.is_synchronous or any(ops_of(each, *COLLECTIVES) for each in job.clients)
        self.lifetimes, self.outcome, self.steps = Lifetimes(self.function.body.block), Outcome(), 0
        self.push, self.staleness, self.arrived = Push(), None, Tensors()
        self.served = {
            **dict.fromkeys(ps.LOOKUPS, self._lookup),
            **dict.fromkeys(ps.PUSHES, self._push_rows),
            **dict.fromkeys((ps.fake_init, ps.send_deltas), no_storage),
            ps.recv: self._recv,
            ps.send: self._send,
            ps.send_barrier: self._barrier,
            ps.send_and_recv: self._exchange,
        }
        if job.server is None:  # the tables are the trainer's own
            self.served = {ps.send_and_recv: self._exchange}

    def run(self) -> Step:
        if self.reader is None:
            first = self.line.cast.clients[0].ranks[self.line.index]
            while (yield from self.line.receive(first, f"{describe(self.function)}, for its trainer"))[1]:
                yield from self._step({})
        else:
            for _ in range(self.reader.feed.epochs):
                yield from self._epoch(self.reader, self.reader.epoch())
            self.outcome.samples_left_out = self.reader.left_out
        for follower in self.followers:
            yield from self.line.send(follower, False)
        yield from self.store.flush()
        for server in self.line.cast.servers[:1]:
            yield from self.line.send(server, Done(self._held() if self.task.save_to and not self.line.index else {}))
        position.op, self.outcome.written = None, self.state
        return self.outcome

    def _held(self) -> Tensors:
        return {x: value for x, value in self.state.items() if x not in self.store.layouts}

    def _epoch(self, reader: Reader, batches: Iterator[Tensors]) -> Step:
        """Trainers that keep pace make a step while any has samples; with a static batch, while all have."""
        with Builder() as builder:
            dist.all_reduce(pd.data(name="has_samples", shape=[], dtype="int64"), over=self.mesh)
        counting, asks = builder.ops[-1], self.keeps_pace and self.mesh.size > 1 and reader.feed.is_dataset
        assert isinstance(counting, DefinedOp)
        while True:
            batch = next(batches, None)
            having = self.mesh.size * (batch is not None)
            if asks:
                having = yield Request(counting, np.array(int(batch is not None)), tuple(self.line.role.ranks))
            if having < (1 if reader.size == DYNAMIC else self.mesh.size):
                unused = samples_in(batch or {}) + sum(map(samples_in, batches))
                reader.left_out += unused
                return
            for follower in self.followers:
                yield from self.line.send(follower, True)
            yield from self._step(reader.no_samples() if batch is None else batch)

    def _step(self, inputs: Tensors) -> Step:
        position.step, number = self.steps, self.task.first_step + self.steps
        context = KernelContext(self.mesh.coordinates(self.line.index), (self.task.seed, number))
        interpreter = Interpreter(self.lifetimes, context, inputs, self.state)
        interpreter.served, self.push, self.staleness = self.served, Push(self.steps + 1), None
        yield from self.line.relay(interpreter.run(self.function.body.block))
        self.state, self.steps = self.state | interpreter.written, self.steps + 1
        # Any trainer may be the first to reach a checkpoint's step, unless all keep pace.
        if self.task.is_saving_due(self.steps - 1, self.steps) and not (self.keeps_pace and self.line.index):
            self.push.held = self._held()
        copied = self.store.nbytes
        yield from self.store.push(self.push, context)
        if self.staleness is not None:
            self.store.awaited = self.store.pushes - self.staleness
        self.outcome.fetches.append(fetched := self.task.kept(interpreter.fetched))
        held = self.store.nbytes + sum(x.nbytes for x in self.state.values())
        self.outcome.stats = self.line.stats(held, max(held, interpreter.memory.peak + copied))
        if self.task.reports_steps and self.line.rank == self.reporter:
            yield Note((number + 1, fetched))

    def _layout(self, op: DefinedOp) -> Layout:
        if op["table"] not in self.store.layouts:
            raise PirkitError(f"{describe(op)}: no server holds the table {op['table']!r}")
        return self.store.layouts[op["table"]]

    def _real_ids(self, op: DefinedOp, ids: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Where each tensor holds no padding, and the ids there."""
        layout, masks = self._layout(op), [ps.real_ids(x, padding) for x, padding in zip(ids, op["padding_idx"])]
        real = [x[mask].astype(np.int64) for x, mask in zip(ids, masks)]
        try:
            for x in real if not layout.on_first_use else ():
                ps.expect_within(x, layout.rows, layout.name)
        except PirkitError as error:
            raise PirkitError(f"{describe(op)}: {error}") from None
        return masks, real

    def _lookup(self, op: DefinedOp, operands: Sequence[np.ndarray]) -> Step:
        masks, real = self._real_ids(op, operands[1:])
        distinct = np.unique(np.concatenate(real))
        rows = yield from self.store.rows(op["table"], distinct, describe(op))
        found = [np.zeros((*mask.shape, rows.shape[1]), rows.dtype) for mask in masks]
        for out, mask, ids in zip(found, masks, real):
            out[mask] = rows[np.searchsorted(distinct, ids)]
        return found

    def _push_rows(self, op: DefinedOp, operands: Sequence[np.ndarray]) -> Step:
        yield from ()
        _, ids, grads, show, click = op.call.nest(operands)
        masks, real = self._real_ids(op, ids)
        total = summed(Rows(x, grad[mask].astype(wide(grad.dtype))) for x, grad, mask in zip(real, grads, masks))
        self.push.sparse[op["gradient"]] = Rows(total.ids, total.values.astype(grads[0].dtype))
        if self._layout(op).on_first_use:
            counts = (
                np.stack([_for_each_id(op, x, y, mask) for x, y in ((None, 1), (show, 1), (click, 0))], 1)
                for mask in masks
            )
            self.push.counts.append((op["table"], summed(map(Rows, real, counts))))
        return [None]

    def _recv(self, op: DefinedOp, operands: Sequence[np.ndarray]) -> Step:
        if unknown := [name for name in op["names"] if name not in self.store.is_split]:
            raise PirkitError(f"{describe(op)}: no server holds {unknown[0]!r}")
        found = yield from self.store.dense(op["names"], describe(op))
        return [found[name] for name in op["names"]]

    def _send(self, op: DefinedOp, operands: Sequence[np.ndarray]) -> Step:
        yield from ()
        self.push.dense.update(zip(op["names"], operands))
        return []

    def _barrier(self, op: DefinedOp, operands: Sequence[np.ndarray]) -> Step:
        """The wait falls on the next read, which saves a round trip."""
        yield from ()
        self.staleness = op["staleness"]
        return []

    def _exchange(self, op: DefinedOp, operands: Sequence[np.ndarray]) -> Step:
        peer = next((role.ranks[self.line.index] for role in self.line.cast.clients if role.name == op["peer"]), None)
        if peer is None or len(operands) != len(op["sends"]):
            raise PirkitError(f"{describe(op)}: it needs a function of the job as its peer, and a name for each value")
        if operands:
            yield from self.line.send(peer, dict(zip(op["sends"], operands)))
        while any(name not in self.arrived for name in op["receives"]):
            _, values = yield from self.line.receive(peer, describe(op))
            if not isinstance(values, dict):
                raise PirkitError(f"{describe(op)}: @{op['peer']} does not send all of {list(op['receives'])}")
            self.arrived |= values
        return [self.arrived.pop(name) for name in op["receives"]]


def _for_each_id(op: DefinedOp, counts: np.ndarray | None, default: float, mask: np.ndarray) -> np.ndarray:
    """A sample's count goes to each of its ids."""
    if counts is None:
        return np.full(int(mask.sum()), float(default))
    if not mask.ndim or counts.size != len(mask):
        shapes = f"{show_shape(counts.shape)}, and the ids are {show_shape(mask.shape)}"
        raise PirkitError(f"{describe(op)}: show and click need one number for each sample, but one is {shapes}")
    return np.broadcast_to(counts.reshape(len(mask), *[1] * (mask.ndim - 1)), mask.shape)[mask].astype(float)
