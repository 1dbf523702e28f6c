"""The servers' side: their share of the update, and the loop that feeds it."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.rewriter import Rewriter

from ...analysis.training_step import analyse, source_of
from ...dialects.define.definition import dist, pd
from ...dialects.dist.attributes import ShardedAttr
from ...dialects.dist.ops import COLLECTIVES
from ...dialects.dist.placement import Placement, Sharded
from ...dialects.dist.program import LOCAL, SHARDED, is_local
from ...dialects.errors import PirkitError, require
from ...dialects.interface import interface
from ...dialects.ir.builder import Symbol
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.ps import ops as ps
from ...dialects.ps.job import LOCAL_OPTIMIZER, SERVER, PsJob, ops_of
from ...dialects.types import DYNAMIC, is_float, meta, meta_of
from ...spmd.lowering.program import lower
from ...spmd.propagation.solver import propagate
from ..base import Report
from .base import PsPass
from .batches import place_on
from .editing import add_function, at_end, at_start, copy_into, name_of, own_ops, rebuild, replace
from .lookups import table_settings
from .rows import Idle, idle_rows, served_rows
from .sending import AppendSendOpsPass


def _server(job: PsJob) -> func.FuncOp:
    assert job.server is not None
    return job.server


def _take_any_rows(function: func.FuncOp) -> None:
    """Make the number of each table's rows dynamic."""
    rows = {value for table in ops_of(function, ps.sparse_table) for value in served_rows(function, table)}
    for op in own_ops(function):
        for value in (value for value in op.results if value in rows):
            some = meta((DYNAMIC, *meta_of(value).shape[1:]), meta_of(value).dtype)
            if isinstance(op, DefinedOp) and not op.operands:
                rebuild(op, shape=some.shape)
            else:
                Rewriter.replace_value_with_new_type(value, some.type)


def _share_out(server: func.FuncOp, count: int, report: Report) -> None:
    """Lower the update over an axis of servers. What needs all rows, as a norm does, becomes a reduction."""
    tables = ops_of(server, ps.sparse_table)
    heights = {name: table["rows"] for table in tables for name in table["state"]}
    _take_any_rows(server)
    variables = interface(server)
    shapes = {
        variable.meta.shape
        for variable in variables.writes.values()
        if variable.meta.ndim and variable.meta.shape[0] != 1
    }
    read = [*variables.inputs.values(), *variables.state.values()]
    place_on(server, SERVER, count, read, [x.name for x in read if x.meta.shape in shapes or x.name in heights])
    propagate(server)
    lower(server)
    rows = {value for table in ops_of(server, ps.sparse_table) for value in served_rows(server, table)}
    for op in ops_of(server, *COLLECTIVES):
        if op.operands[0] in rows and op.DEFINITION is not dist.all_reduce:
            reader = next((use.operation for use in op.results[0].uses), op)
            raise PirkitError(f"{describe(reader)}: it needs a whole table, but the rows are on {count} servers")
    variables = interface(server)
    for variable in (
        variable
        for side in (variables.state, variables.writes)
        for variable in side.values()
        if variable.name in heights
    ):
        shape = (heights[variable.name], *variable.meta.shape[1:])
        variable.op.attributes[SHARDED] = ShardedAttr(Sharded(shape, Placement(((SERVER,), ()))))
    report.count("servers", count)
    report.count("tables split by row", len(tables))


@dataclass(frozen=True)
class AddOptimizerPass(PsPass):
    """Give each server its rows of every parameter, and their update."""

    name = "add-optimizer-pass"
    priority = 110

    def rewrite(self, job: PsJob, report: Report) -> None:
        require(job.settings.mode != "geo", "in mode geo the servers add deltas; use add_geo_optimizer_pass")
        self.build_on(AppendSendOpsPass(), job, report)
        if is_local(server := _server(job)):
            return
        for table in ops_of(server, ps.sparse_table):
            if idle_rows(server, table) is not Idle.MOVING or table_settings(job.settings, table["table"]).lazy:
                rebuild(table, lazy=True)
            else:
                report.notes.append(f"the optimizer of {table['table']!r} is not lazy: each step updates all its rows")
        _share_out(server, job.settings.servers, report)


@dataclass(frozen=True)
class AddGeoOptimizerPass(PsPass):
    """Let each trainer update a copy of its own, and the servers add the trainers' deltas over their number."""

    name = "add-geo-optimizer-pass"
    priority, default_mode = 110, "geo"

    def rewrite(self, job: PsJob, report: Report) -> None:
        settings = job.settings
        require(settings.mode == "geo", f"it is for mode geo, not {settings.mode}; use add_optimizer_pass")
        self.build_on(AppendSendOpsPass(), job, report)
        if is_local(local := _server(job)):
            return
        require(len(job.clients) == 1, "geo has no devices")
        local.sym_name, local.attributes[LOCAL] = StringAttr(LOCAL_OPTIMIZER), UnitAttr()
        variables, server = interface(local), add_function(job, SERVER)
        trained = {name_of(source) for update in analyse(local).updates if (source := source_of(update.param))}
        deltas = [
            name for name, variable in variables.writes.items() if name in trained or not is_float(variable.meta.dtype)
        ]
        inputs = {name: f"{name}@{'DELTA' if name in deltas else 'VALUE'}" for name in variables.writes}
        for name, variable in variables.state.items():
            state = Symbol(copy_into(server, variable.op, {}).results[0])
            if name in inputs:
                with at_end(server):
                    given = pd.data(name=inputs[name], shape=state.shape, dtype=state.dtype)
                    # Moments are blended: a stale delta could make a variance negative. Counters add up.
                    change = given if name in deltas else given - state
                    pd.write_back(
                        state + (change * (1 / settings.trainers) if is_float(state.dtype) else change), name=name
                    )
        for table in ops_of(local, ps.sparse_table):
            with at_start(server):
                own = [inputs[name] for name in table["state"] if name in inputs]
                ps.sparse_table(**{**table.call.attributes, "inputs": own, "lazy": True})
        _take_any_rows(local)
        with at_end(job.main):
            ps.send_deltas(every=settings.geo_steps, deltas=deltas, values=[x for x in inputs if x not in deltas])
        _share_out(server, settings.servers, report)


def optimizer_pass(job: PsJob) -> PsPass:
    return AddGeoOptimizerPass() if job.settings.mode == "geo" else AddOptimizerPass()


@dataclass(frozen=True)
class AddListenAndServPass(PsPass):
    """Make the update's inputs the results of one listen_and_serv, which answers the trainers."""

    name = "add-listen-and-serv-pass"
    priority = 111

    def rewrite(self, job: PsJob, report: Report) -> None:
        self.build_on(optimizer_pass(job), job, report)
        if ops_of(server := _server(job), ps.listen_and_serv):
            return
        settings, variables = job.settings, list(interface(server).inputs.values())
        attributes = {
            "names": [variable.name for variable in variables],
            "split": [variable.name for variable in variables if not variable.placement.is_replicated],
            "fanin": settings.trainers,
            "distributed_mode": settings.mode,
        }
        with at_start(server) as builder:
            builder.apply(ps.listen_and_serv, [], attributes, [variable.value.type for variable in variables])
        for variable, value in zip(variables, builder.ops[0].results):
            replace(variable.op, [value])
        report.count("ps.listen_and_serv")


@dataclass(frozen=True)
class AddRpcGlobalFlagsPass(PsPass):
    """Set how many pushes the servers merge into one update, and may keep waiting, in async."""

    name = "add-rpc-global-flags-pass"
    priority = 112

    max_merge_var_num: int = 1
    send_queue_size: int = 1
    """A trainer reads only while fewer of its pushes wait."""

    def rewrite(self, job: PsJob, report: Report) -> None:
        flags = {"max_merge_var_num": self.max_merge_var_num, "send_queue_size": self.send_queue_size}
        require(min(flags.values()) > 0, f"{' and '.join(flags)} must be positive")
        require(max(flags.values()) == 1 or job.settings.mode == "async", "only async merges pushes or lets them wait")
        self.build_on(AddListenAndServPass(), job, report)
        for op in ops_of(job.server, ps.listen_and_serv):
            report.count("flags set", sum(op[key] != value for key, value in flags.items()))
            rebuild(op, **flags)
