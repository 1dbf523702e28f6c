"""A server answers pulls and applies pushes. The first one sets the order of the updates, and all keep to it."""

from collections import Counter, deque

from ...dialects.define.context import KernelContext
from ...dialects.dist.placement import Mesh
from ...dialects.dist.program import is_local, mesh_of
from ...dialects.errors import PirkitError
from ...dialects.interface import interface
from ...dialects.ir.places import describe
from ...dialects.ps import ops as ps
from ...dialects.ps.job import SERVER_STARTUP, STARTUP, PsJob, ops_of
from ..interpreter import Step
from ..rank import Tensors
from . import checkpoints
from .first_values import FirstValues
from .messages import Done, Line, Order, Pull, Push, Saved
from .shares import Contents
from .tables import layouts_of
from .task import Outcome, Task
from .updates import Updater


def contents_of(job: PsJob) -> Contents:
    layouts = layouts_of(job.server).values()
    tables = {layout.name: list(layout.state) for layout in layouts}
    rows = {name for state in tables.values() for name in state}
    variables = interface(job.server).state if job.server else {}
    split = [name for name, variable in variables.items() if name not in rows and not variable.placement.is_replicated]
    return Contents(split, tables, [layout.name for layout in layouts if layout.on_first_use])


class Server:
    def __init__(self, job: PsJob, line: Line, task: Task) -> None:
        function, cast = line.role.function, line.cast
        self.line, self.task, self.contents = line, task, contents_of(job)
        self.mesh = mesh_of(function) if is_local(function) else Mesh()
        listening = next(iter(ops_of(function, ps.listen_and_serv)), None)
        mode = listening["distributed_mode"] if listening else job.settings.mode
        if listening and (listening["fanin"], mode) != (cast.trainers, job.settings.mode):
            raise PirkitError(
                f"{describe(listening)}: the job has {cast.trainers} trainers in mode {job.settings.mode}"
            )
        self.adds, self.has_rounds = job.settings.is_synchronous, mode not in ("async", "geo")
        self.most_merged = max(listening["max_merge_var_num"], 1) if listening and mode == "async" else 1
        self.most_queued = max(listening["send_queue_size"], 1) if listening else 1
        resumed = task.resumed.rows(line.index, self.mesh.size) if task.resumed else {}
        startup = job.function(SERVER_STARTUP) or job.function(STARTUP)
        first, rows = FirstValues(task.state, startup, self.mesh, line.index, task.seed), self.contents.row_names
        dense = first.dense(
            {name: variable for name, variable in interface(function).state.items() if name not in rows}
        )
        self.updater = Updater(
            function, dense, {x: first.table(layout, resumed) for x, layout in layouts_of(function).items()}
        )

        self.queues = [{role.ranks[t]: deque[Push]() for role in cast.clients} for t in range(cast.trainers)]
        """For each trainer, the pushes of each rank that has a part of its step."""
        self.applied, self.updates, self.step = [0] * cast.trainers, 0, 0
        self.pulls: list[tuple[int, Pull]] = []
        self.orders, self.is_over = deque[Order](), False
        self.outcome = Outcome(stats=line.stats(self.updater.nbytes, self.updater.nbytes))
        # Only the first server needs these.
        self.arrivals, self.finished = deque[int](), set[int]()
        self.held, self.last_held = Tensors(), Tensors()
        self.saving, self.saved = dict[str, int](), Counter[str]()

    def _trainer(self, rank: int) -> int:
        return self.line.cast.role(rank).ranks.index(rank)

    def _queued(self, trainer: int) -> int:
        return min(map(len, self.queues[trainer].values()))

    def run(self) -> Step:
        waiting_at = f"{describe(self.line.role.function)}, for a message"
        while not self.is_over or self.saving:
            self._take(*(yield from self.line.receive(None, waiting_at)))
            yield from self._answer()
            while not self.is_over and (order := (yield from self._next_order())):
                yield from self._carry_out(order)
                yield from self._answer()
        self.outcome.written = self._share()
        return self.outcome

    def _take(self, sender: int, message: object) -> None:
        match message:
            case Pull():
                self.pulls.append((sender, message))
            case Push():
                before = self._queued(trainer := self._trainer(sender))
                self.queues[trainer][sender].append(message)
                if not self.line.index and not self.has_rounds and self._queued(trainer) > before:
                    self.arrivals.append(trainer)
            case Done():
                self.finished.add(sender)
                self.last_held |= message.held
            case Order():
                self.orders.append(message)
            case Saved():
                self._note_saved(message.folder)

    def _answer(self) -> Step:
        pulls, self.pulls = self.pulls, []
        for sender, pull in pulls:
            trainer = self._trainer(sender)
            if self.applied[trainer] < pull.after or (
                not self.has_rounds and self._queued(trainer) >= self.most_queued
            ):
                self.pulls.append((sender, pull))
            elif pull.ids is None:
                yield from self.line.send(sender, {name: self.updater.dense[name] for name in pull.names})
            else:
                yield from self.line.send(sender, self.updater.tables[pull.table].read(pull.names, pull.ids))

    def _due(self) -> list[int]:
        """The trainers whose pushes make an update now."""
        if self.has_rounds:
            active = [
                t for t, queues in enumerate(self.queues) if self._queued(t) or not self.finished >= queues.keys()
            ]
            return active if all(map(self._queued, active)) else []
        if len(self.arrivals) < self.most_merged and not self.pulls and not self.finished:
            return []
        return [self.arrivals.popleft() for _ in range(min(self.most_merged, len(self.arrivals)))]

    def _next_order(self) -> Step:
        if self.line.index:
            needs = Counter(self.orders[0].trainers).items() if self.orders else None
            return self.orders.popleft() if needs is not None and all(self._queued(t) >= n for t, n in needs) else None
        trainers = self._due()
        is_last = not trainers and len(self.finished) == self.line.role.ranks.start
        if not trainers and not is_last:
            return None
        reached = (next(iter(self.queues[t].values()))[n - 1].step for t, n in Counter(trainers).items())
        before, self.step = self.step, max([self.step, *reached])
        folder = ""
        if self.task.is_saving_due(before, self.step) or (is_last and self.task.save_to):
            folder = checkpoints.new_folder(self.task.first_step + self.step)
            self.saving[folder] = self.task.first_step + self.step
        order = Order(trainers, folder, is_last)
        for other in self.line.role.ranks[1:]:
            yield from self.line.send(other, order)
        return order

    def _carry_out(self, order: Order) -> Step:
        if pushes := [queue.popleft() for trainer in order.trainers for queue in self.queues[trainer].values()]:
            context = KernelContext(
                self.mesh.coordinates(self.line.index), (self.task.seed, self.task.first_step + self.updates)
            )
            weight = 1 if self.adds else 1 / len(order.trainers)
            fetched = yield from self.line.relay(self.updater.apply(pushes, weight, context))
            self.outcome.fetches += [self.task.kept(fetched)] * bool(fetched)
            self.outcome.stats = self.line.stats(self.updater.nbytes, self.updater.nbytes + self.updater.working_bytes)
            self.updates += 1
            for trainer in order.trainers:
                self.applied[trainer] += 1
            self.held.update(item for push in pushes for item in push.held.items())
        if order.save_to and self.task.save_to:
            held = self.held | self.last_held if order.is_last else self.held
            checkpoints.save_share(self.task.save_to, order.save_to, self.line.index, held | self._share())
            if self.line.index:
                yield from self.line.send(self.line.role.ranks[0], Saved(order.save_to))
            else:
                self._note_saved(order.save_to)
        self.is_over = order.is_last

    def _note_saved(self, folder: str) -> None:
        self.saved[folder] += 1
        if self.saved[folder] == self.mesh.size and self.task.save_to:
            step = self.saving.pop(folder)
            checkpoints.commit(self.task.save_to, folder, step, self.mesh.size, self.contents, self.saving)

    def _share(self) -> Tensors:
        return self.updater.dense | {
            name: x for table in self.updater.tables.values() for name, x in table.share().items()
        }
