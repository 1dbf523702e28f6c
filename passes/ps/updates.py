"""Cut the update out of the trainer's step, into a function of its own."""

from collections.abc import Collection
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue
from xdsl.traits import is_side_effect_free

from ...analysis.dataflow import backward_slice, forward_slice, producers, values_read
from ...analysis.dead_code import is_pure, remove_dead_code
from ...analysis.training_step import analyse, is_grad_op, is_update, source_of
from ...dialects.define.definition import pd
from ...dialects.dist.program import is_local
from ...dialects.errors import PirkitError, require
from ...dialects.interface import interface, is_state, remember_saved_state
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe
from ...dialects.ps import ops as ps
from ...dialects.ps.job import SERVER, PsJob, ops_of
from ...dialects.types import meta_of, meta_of_type, product
from ..base import Report
from .base import PsPass
from .editing import (
    add_function,
    at_end,
    at_start,
    copy_into,
    erase,
    is_input,
    name_of,
    own_ops,
    replace,
    unique,
)
from .lookups import DistributedOpsPass, table_settings
from .rows import row_values

_REMOTE = (*ps.LOOKUPS, *ps.PUSHES)


def _trainers_work(function: func.FuncOp, excluded: Collection[Operation]) -> set[Operation]:
    """The ops up to the gradients: those that read a value with a batch in it, and the sums of a gradient's parts."""
    shapes = {meta_of(update.param).shape for update in analyse(function).updates}
    batched, found = set[SSAValue](), set[Operation]()
    for op in (op for op in own_ops(function) if op not in excluded):
        if is_input(op) or is_op(op, *_REMOTE) or is_grad_op(op) or batched.intersection(values_read(op)):
            found.add(op)
            tensors = ((value, meta_of_type(value.type)) for value in op.results)
            batched.update(x for x, own in tensors if own and own.shape not in shapes and product(own.shape) != 1)
        elif is_op(op, pd.add_n) and all(part in found for part in producers(op)):
            found.add(op)
    return backward_slice(found)


class _Cut:
    """An op that depends on no batch, such as the learning rate's, is copied to each side that reads it."""

    def __init__(self, job: PsJob, tables_only: bool) -> None:
        self.job, self.variables, self.ops = job, interface(job.main), own_ops(job.main)
        self.tables = {op["table"]: row_values(op["weight"], self.variables) for op in ops_of(job.main, *_REMOTE)}
        rows = {value for values in self.tables.values() for value in values}
        first = [op for op in self.ops if rows.intersection(op.operands) and not is_op(op, *_REMOTE)]
        late = forward_slice(job.main.body.block, first + [op for op in self.ops if is_update(op) and not tables_only])
        sources = [op for op in self.ops if op.results and not is_state(op) and not is_side_effect_free(op)]
        self.varying = forward_slice(
            job.main.body.block, [*sources, *late, *filter(is_update, self.ops), *ops_of(job.main, *_REMOTE)]
        )
        early = (backward_slice(late) & self.varying) - _trainers_work(job.main, late)
        self.moved = forward_slice(job.main.body.block, late | early)
        steady = {variable.op for variable in self.variables.writes.values()} - self.varying
        while more := {op for op in steady - self.moved if self._state_op(op) in self._with_copies()}:
            self.moved |= more

    def _state_op(self, write: Operation) -> Operation | None:
        variable = self.variables.state.get(name_of(write))
        return variable and variable.op

    def _with_copies(self) -> set[Operation]:
        return backward_slice(self.moved, lambda op: op not in self.varying)

    def _name(self, value: SSAValue, gradients: dict[SSAValue, str], taken: Collection[str]) -> str:
        if isinstance(value.owner, DefinedOp) and value.owner.DEFINITION in ps.PUSHES:
            return value.owner["gradient"]
        return unique(gradients.get(value, "trainer@VALUE"), {*taken, *self.variables.fetches, *self.variables.state})

    def make(self, report: Report) -> None:
        main, writes = self.job.main, self.variables.writes
        for op in (op for op in self.ops if op in self.moved):
            if is_op(op, *_REMOTE):
                raise PirkitError(f"{describe(op)}: it depends on the update, which the servers make later")
            if is_op(op, pd.fetch) and not self.job.settings.is_synchronous:
                raise PirkitError(f"{describe(op)}: {name_of(op)!r} comes from the servers' update, so it needs sync")
        remember_saved_state(main)
        written = {self._state_op(variable.op) for variable in writes.values() if variable.op in self.moved}
        kept = {self._state_op(variable.op) for variable in writes.values()} - written
        held = {value.owner for values in self.tables.values() for value in values if is_state(value.owner)}
        copied = (self._with_copies() - kept) | held | written
        gradients = {
            update.raw_grad: f"{name_of(source)}@GRAD"
            for update in analyse(main).updates
            if (source := source_of(update.param))
        }
        server, values, sent = add_function(self.job, SERVER), dict[SSAValue, SSAValue](), dict[str, SSAValue]()
        for op in (op for op in self.ops if op in copied):
            for value in values_read(op):
                if value not in values and value.owner in self.ops:
                    sent[name := self._name(value, gradients, sent)] = value
                    with at_start(server):
                        values[value] = pd.data(name=name, shape=meta_of(value).shape, dtype=meta_of(value).dtype).value
            copy_into(server, op, values)
        with at_end(main):
            for name, value in sent.items():
                pd.fetch(value, name=name)
        self._describe_tables(server, sent)
        report.count("updates moved", sum(is_update(op) for op in self.moved))
        report.count("tensors of state moved", len(interface(server).state))
        report.count("servers' functions")
        erase(op for op in self.ops if op in self.moved)
        remove_dead_code(main.body.block, lambda op: is_pure(op) or (is_state(op) and op in copied))

    def _describe_tables(self, server: func.FuncOp, sent: dict[str, SSAValue]) -> None:
        for name, rows in self.tables.items():
            options = table_settings(self.job.settings, name)
            with at_start(server):
                ps.sparse_table(
                    table=name,
                    rows=self.variables.state[name].meta.shape[0],
                    state=[name_of(value.owner) for value in rows if is_state(value.owner)],
                    inputs=[key for key, value in sent.items() if value in rows],
                    on_first_use=options.on_first_use or bool(options.entry),
                    entry=options.entry,
                    initial_range=options.initial_range,
                )


def _cut(job: PsJob, report: Report, tables_only: bool = False) -> None:
    require(not is_local(job.main) and not job.has_roles, "it must run before the trainer is split")
    require(job.settings.servers, "the job has no servers")
    variables = interface(job.main)
    require(
        variables.inputs or variables.state,
        "the program reads nothing; give a startup program beside its step, in [ps]",
    )
    for op in job.main.walk():
        if is_update(op) and op.parent is not job.main.body.block:
            raise PirkitError(f"{describe(op)}: an update within a region, as after gradient merge, cannot be served")
    _Cut(job, tables_only).make(report)


@dataclass(frozen=True)
class DeleteOptimizesPass(PsPass):
    """Move the updates, the rate's ops and their state from the trainer to the function @server."""

    name = "delete-optimizer-pass"
    priority = 103

    def rewrite(self, job: PsJob, report: Report) -> None:
        self.build_on(DistributedOpsPass(), job, report)
        if job.server is None:
            _cut(job, report)


@dataclass(frozen=True)
class PsGpuPass(PsPass):
    """Make each table's update the gradient of pull_gpups_sparse; dense parameters stay on the trainers."""

    name = "ps-gpu-pass"
    priority = 102

    def rewrite(self, job: PsJob, report: Report) -> None:
        self.build_on(DistributedOpsPass(), job, report)
        renamed = dict(zip((ps.LOOKUPS[0], ps.PUSHES[0]), (ps.pull_gpups_sparse, ps.pull_gpups_sparse_grad)))
        for op in ops_of(job.main, *renamed):
            with Builder(op) as builder:
                builder.apply(renamed[op.DEFINITION], op.call.nest(op.operands), op.call.attributes, op.result_types)
            report.count(builder.ops[0].name)
            replace(op, builder.ops[0].results)
        if job.server is None:
            _cut(job, report, tables_only=True)
