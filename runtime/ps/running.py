"""Hand a job's state out to its ranks, run them on an engine, and put their results together."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...dialects.dist.jobs import is_pipelined
from ...dialects.dist.placement import Mesh
from ...dialects.dist.program import has_sub_meshes, is_local, mesh_of
from ...dialects.errors import PirkitError, suggest
from ...dialects.interface import Variable, interface
from ...dialects.ir.places import describe
from ...dialects.ps.job import SERVER, SERVER_STARTUP, STARTUP, PsJob
from ...dialects.types import is_float
from ..engines.sim import take_turns
from ..interpreter import Step
from ..rank import Tensors
from ..shards import assemble, conformed, shards_for
from .feeds import Feed
from .first_values import made_by
from .messages import Cast, Line, Role
from .server import Server, contents_of
from .shares import joined, own_rows
from .tables import IDS, layouts_of
from .task import Outcome, Task
from .trainer import Trainer, reads_batches


def rejoined(job: PsJob) -> ModuleOp:
    """An unlinked job as the one function that it still is."""
    module = ModuleOp([function := job.main.clone()])
    module.location = job.module.location
    assert job.server is not None
    variables, served, end = interface(function), interface(job.server), function.body.block.last_op
    values = {
        variable.value: variables.fetches[name].value
        for name, variable in served.inputs.items()
        if name in variables.fetches
    }
    values |= {
        variable.value: variables.state[name].value
        for name, variable in served.state.items()
        if name in variables.state
    }
    for op in list(job.server.body.block.ops)[:-1]:
        if end and not op.name.startswith("ps.") and not any(value in values for value in op.results):
            function.body.block.insert_op_before(op.clone(values), end)
    for name in served.inputs.keys() & variables.fetches.keys():
        function.body.block.erase_op(variables.fetches[name].op)
    return module


def _mesh(role: Role) -> Mesh:
    return mesh_of(role.function) if is_local(role.function) else Mesh()


def start_rank(module: ModuleOp, rank: int, task: Task) -> Step:
    job = PsJob(module)
    line = Line(Cast(job), rank)
    return (yield from (Server if line.role.kind == SERVER else Trainer)(job, line, task).run())


class Run:
    def __init__(self, module: ModuleOp) -> None:
        self.job = job = PsJob(rejoined(PsJob(module)) if PsJob(module).is_unlinked else module)
        self.cast = Cast(job)
        if is_pipelined(job.main) or has_sub_meshes(job.main) or len(mesh_of(job.main).names) > 1:
            raise PirkitError(f"{describe(job.main)}: a job's trainers have a mesh of one axis, and no pipeline")
        for role in self.cast.clients:
            if len(role.ranks) != self.cast.trainers:
                raise PirkitError(
                    f"{describe(role.function)}: it needs a rank for each of {self.cast.trainers} trainers"
                )
        self.outcomes: list[Outcome] = []

    def conformed_state(self, given: Mapping[str, np.ndarray], source: str, saved: Sequence[str] = ()) -> Tensors:
        """As `conformed`, but the ranks may make a tensor themselves, have it `saved`, or take a table by ids."""
        job = self.job
        made, found = made_by(job.function(STARTUP)) | made_by(job.function(SERVER_STARTUP)) | {*saved}, Tensors()
        for layout in layouts_of(job.server).values():
            made |= set(layout.state if layout.on_first_use else layout.added)
            if (ids := given.get(layout.name + IDS)) is not None:
                if ids.ndim != 1 or ids.dtype.kind != "i" or len(np.unique(ids)) != len(ids):
                    raise PirkitError(f"{source}: {layout.name + IDS!r} must be a list of distinct integers")
                for key, names in contents_of(job)._replace(tables={layout.name: list(layout.state)}).keyed():
                    found |= {name: np.asarray(given[name]) for name in names if name in given}
                    if odd := [x for x in names if x in found and found[x].shape[:1] != np.shape(given.get(key, 0))]:
                        raise PirkitError(f"{source}: {odd[0]!r} must have a row for each id in {key!r}")
        variables = {name: variable for name, variable in job.interface().state.items() if name not in found}
        made |= {
            name
            for name, variable in variables.items()
            if variable.is_added and variable.op["initial_from"] in made - given.keys()
        }
        wanted = {name: variable for name, variable in variables.items() if name in given or name not in made}
        return found | conformed(wanted, given, "parameter", source)

    def _tasks(self, task: Task, state: Tensors) -> list[Task]:
        tasks, contents = list[Task](), contents_of(self.job)
        for role in self.cast.roles:
            is_server, variables = role.kind == SERVER, interface(role.function).state
            rows = contents.row_names if is_server else {x for x in contents.tables if x + IDS in state}
            dense = {name: variable for name, variable in variables.items() if name in state and name not in rows}
            feed = None if is_server or not reads_batches(self.job, role) else task.feed
            for index in range(len(role.ranks)):
                own = own_rows(state, contents, index, len(role.ranks)) if is_server else {}
                tasks.append(replace(task, feed=feed, state=own | shards_for(index, _mesh(role), dense, state)))
        return tasks

    def go(
        self,
        task: Task,
        params: Mapping[str, np.ndarray],
        engine: str,
        load: Sequence[str] = (),
        on_note: Callable[[Any], None] = lambda note: None,
    ) -> None:
        if engine not in ("sim", "mpi"):
            raise PirkitError(f"a job runs on the engine sim or mpi, not {engine!r}{suggest(engine, ('sim', 'mpi'))}")
        source, saved = "params", list[str]()
        if task.resumed:
            source, dense = str(task.resumed.folder), task.resumed.dense()
            saved = [name for x in contents_of(self.job).tables for name in task.resumed.contents.tables.get(x, ())]
            params = {**params, **dense}
            if missing := sorted(self.job.interface().writes.keys() - dense.keys() - {*saved}):
                raise PirkitError(f"{source}: it has no {missing[0]!r}, which the job trains; is it another job's?")
        tasks = self._tasks(task, self.conformed_state(params, source, saved))
        try:
            with np.errstate(all="ignore"):
                if engine == "sim":
                    ranks = [start_rank(self.job.module, rank, own) for rank, own in enumerate(tasks)]
                    self.outcomes = take_turns(ranks, self.job.main, np.random.default_rng(task.seed % 2**64), on_note)
                else:
                    from ..engines.mpi.engine import run_ranks

                    self.outcomes = run_ranks(self.job.module, start_rank, tasks, load, on_note)
        except PirkitError as error:
            if (found := re.match(r"rank (\d+)", str(error))) is None:
                raise
            raise PirkitError(self.cast.title(int(found[1])) + str(error)[found.end() :]) from error.__cause__

    def _whole(self, name: str, variable: Variable, role: Role, held: Sequence[Tensors]) -> np.ndarray:
        """Trainers that do not keep pace each have a value of their own, which gives their mean."""
        if self.job.settings.is_synchronous or not variable.placement.is_replicated:
            return assemble(name, variable, _mesh(role), held)
        values = [own[variable.name] for own in held]
        return np.asarray(np.mean(values, 0)).astype(values[0].dtype) if is_float(values[0].dtype) else values[0]

    def fetches(self, keeps: Callable[[Variable], bool] = lambda variable: True) -> dict[str, list[np.ndarray]]:
        """Each fetch at each step."""
        found: dict[str, list[np.ndarray]] = {}
        for role in self.cast.roles:
            series = [self.outcomes[rank].fetches for rank in role.ranks]
            steps = [[own[step] for own in series if step < len(own)] for step in range(max(map(len, series)))]
            for name, variable in interface(role.function).fetches.items():
                if keeps(variable):
                    found[name] = [self._whole(name, variable, role, held) for held in steps]
        return found

    def state(self) -> Tensors:
        """All that the job writes. A table that grows comes with its ids and counts."""
        found, contents = Tensors(), contents_of(self.job)
        for role in self.cast.roles:
            held, writes = [self.outcomes[rank].written for rank in role.ranks], interface(role.function).writes
            if role.kind == SERVER:
                added = contents.row_names - interface(role.function).state.keys()
                found |= {name: x for name, x in joined(held, contents).items() if name in writes or name in added}
            else:
                found |= {
                    x: self._whole(f"state/{x}", variable, role, held) for x, variable in writes.items() if x in held[0]
                }
        return found


def run_steps(
    module: ModuleOp,
    inputs: Mapping[str, np.ndarray],
    params: Tensors,
    steps: range,
    seed: int,
    engine: str,
    load: Sequence[str],
) -> tuple[dict[str, list[np.ndarray]], Tensors, list[dict[str, Any]]]:
    """The same inputs at each step. Gives the fetches, the state and each rank's statistics."""
    run = Run(module)
    batch = conformed(run.job.interface().inputs, inputs, "input", "inputs")
    run.go(Task(Feed([batch], len(steps)), seed, earlier_steps=steps.start), params, engine, load)
    return run.fetches(), run.state(), [outcome.stats for outcome in run.outcomes]
