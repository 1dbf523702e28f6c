"""The passes over first values. The job gets two copies of the startup program, and each is cut down to its role."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr

from ...analysis.dead_code import remove_dead_code
from ...dialects.define.definition import dist, pd
from ...dialects.dist.program import LOCAL, MESH, SHARDED, mesh_of
from ...dialects.errors import PirkitError, require
from ...dialects.interface import Variable, interface, is_state
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe, place
from ...dialects.ir.program import main_function
from ...dialects.ps import ops as ps
from ...dialects.ps.job import SERVER_STARTUP, STARTUP, PsJob, ops_of
from ...formats.programs import load
from ..base import Report
from . import editing
from .base import PsPass
from .editing import erase
from .sending import AppendSendOpsPass
from .serving import optimizer_pass


def add_startup(job: PsJob, source: func.FuncOp, name: str = STARTUP) -> None:
    if job.function(name) is None:
        copy = source.clone()
        copy.sym_name = StringAttr(name)
        job.module.body.block.add_op(copy)


def _startups(job: PsJob) -> list[func.FuncOp]:
    """The trainers' and the servers', or none."""
    if path := job.settings.startup:
        add_startup(job, main_function(load(path)))
        replace(job.settings, startup="").store(job.main)
    if (startup := job.function(STARTUP)) is None:
        return []
    if job.function(SERVER_STARTUP) is None:
        variables, state = interface(startup), job.interface().state
        for variable in (*variables.inputs.values(), *variables.state.values()):
            raise PirkitError(
                f"{describe(variable.op)}: a startup program reads nothing, but this reads {variable.name!r}"
            )
        if not state.keys() & variables.writes.keys():
            raise PirkitError(f"{place(startup)}: the startup program sets none of the program's state")
        for name, variable in variables.writes.items():
            if name in state and variable.meta is not state[name].meta:
                raise PirkitError(
                    f"{describe(variable.op)}: {name!r} is {variable.meta} here, but {state[name].meta} in the step"
                )
        startup.attributes = {LOCAL: UnitAttr()}
        add_startup(job, startup, SERVER_STARTUP)
    return [function for name in (STARTUP, SERVER_STARTUP) if (function := job.function(name))]


def _keep_only(startup: func.FuncOp, names: Collection[str], report: Report) -> None:
    dropped = [variable.op for name, variable in interface(startup).writes.items() if name not in names]
    erase(dropped)
    remove_dead_code(startup.body.block)
    report.count("initialisers removed", len(dropped))


def _held(functions: Collection[func.FuncOp | None]) -> set[str]:
    return {name for function in functions if function for name in interface(function).state}


@dataclass(frozen=True)
class StartupPass(PsPass):
    def take_surroundings(self, module: ModuleOp, startup: ModuleOp | None, ps_mode: Any) -> None:
        super().take_surroundings(module, startup, ps_mode)
        if startup is not None and interface(function := main_function(startup)).writes:
            add_startup(PsJob(module), function)


@dataclass(frozen=True)
class DeleteExtraOptimizerPass(StartupPass):
    """Drop the initialisers of the optimizer's state from the trainers' startup."""

    name = "delete-extra-optimizer-pass"
    priority = 106

    def rewrite(self, job: PsJob, report: Report) -> None:
        self.build_on(AppendSendOpsPass(), job, report)
        for startup in _startups(job)[:1]:
            read = {name for client in job.clients for op in ops_of(client, ps.recv) for name in op["names"]}
            read |= {op["table"] for op in ops_of(job.server, ps.sparse_table)} | _held(job.clients)
            _keep_only(startup, interface(startup).writes.keys() - (_held([job.server]) - read), report)


@dataclass(frozen=True)
class FakeInitOpsPass(StartupPass):
    """Leave the trainers a table's shape, and neither its storage nor its initialiser."""

    name = "fake-init-ops-pass"
    priority = 107

    def rewrite(self, job: PsJob, report: Report) -> None:
        self.build_on(AppendSendOpsPass(), job, report)
        tables = {op["table"] for op in ops_of(job.server, ps.sparse_table)}
        for function in [*job.clients, *_startups(job)[:1]]:
            variables = interface(function)
            for name, variable in (variables.state | variables.writes).items():
                if name in tables and variable.value.owner not in ops_of(function, ps.fake_init):
                    with Builder(variable.op):
                        fake = ps.fake_init(table=name, shape=variable.meta.shape, dtype=variable.meta.dtype).value
                    if is_state(variable.op):
                        editing.replace(variable.op, [fake])
                    else:
                        variable.op.operands = [fake]
                    report.count("ps.fake_init")
            remove_dead_code(function.body.block)


def _by_row(variable: Variable) -> bool:
    """Replace a plain initialiser by its recipe."""
    op = variable.value.owner
    if not isinstance(op, DefinedOp) or op.operands or (kind := op.DEFINITION.short_name) not in ps.INITIALIZERS:
        return False
    drawn = {key: op[key] for key in ("key", "seed") if op.DEFINITION is not pd.full}
    with Builder(variable.op):
        ps.init_rows(state=variable.name, initializer=kind, numbers=[op[key] for key in ps.INITIALIZERS[kind]], **drawn)
    erase([variable.op])
    return True


@dataclass(frozen=True)
class BuildPserverStartupProgramPass(StartupPass):
    """Make each server initialise only its share, with the values that one process gives it."""

    name = "build-pserver-startup-program-pass"
    priority = 113

    def rewrite(self, job: PsJob, report: Report) -> None:
        self.build_on(optimizer_pass(job), job, report)
        assert job.server is not None
        state, servers = interface(job.server).state, mesh_of(job.server)
        tables = {name: table for table in ops_of(job.server, ps.sparse_table) for name in table["state"]}
        for startup in (function for function in _startups(job)[1:] if MESH not in function.attributes):
            startup.attributes[MESH] = job.server.attributes[MESH]
            for name, variable in interface(startup).writes.items():
                if name in tables and _by_row(variable):
                    report.count("ps.init_rows")
                elif name in tables:
                    kinds = ", ".join(ps.INITIALIZERS)
                    require(
                        not tables[name]["on_first_use"], f"{name!r} is made row by row, so it needs one of {kinds}"
                    )
                    report.notes.append(f"{name!r} is not made by one of {kinds}, so each server makes all of it first")
                elif name in state and not state[name].placement.is_replicated:
                    with Builder(variable.op):
                        variable.op.operands = [dist.slice(variable.value, over=servers, dim=0).value]
                    variable.op.attributes[SHARDED] = state[name].op.attributes[SHARDED]
                    report.count("shares")
            remove_dead_code(startup.body.block)


@dataclass(frozen=True)
class DeleteUnusedInStartupPass(StartupPass):
    """Drop from each startup the initialisers of state that its role does not hold."""

    name = "delete-unused-in-startup-pass"
    priority = 114

    def rewrite(self, job: PsJob, report: Report) -> None:
        self.build_on(AppendSendOpsPass(), job, report)
        for startup, functions in zip(_startups(job), (job.clients, [job.server])):
            _keep_only(startup, _held(functions), report)
