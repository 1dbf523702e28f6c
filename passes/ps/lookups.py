"""Look-ups and their gradients become the ops that speak to the servers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...analysis.dataflow import backward_slice, producers
from ...analysis.order import hoist_producers
from ...analysis.training_step import is_grad_op
from ...dialects.define.definition import pd
from ...dialects.dist.program import is_local
from ...dialects.errors import PirkitWarning, ShapeError, require, suggest
from ...dialects.interface import interface
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe
from ...dialects.ps import ops as ps
from ...dialects.ps.job import PsJob, ops_of
from ...dialects.ps.settings import Entry, Settings, TableSettings
from ...dialects.types import ABSENT
from ...spmd.annotation.plan import matching
from ..base import Report
from .base import PsPass
from .devices import device_of
from .editing import erase, own_ops, replace, unique
from .rows import NotByRow, row_values


def table_settings(settings: Settings, name: str) -> TableSettings:
    found = {glob: options for glob, options in settings.tables.items() if matching(glob, [name])}
    require(len(set(found.values())) < 2, f"tables: {' and '.join(map(repr, found))} disagree on {name!r}")
    return next(iter(found.values()), TableSettings())


def merge_lookups(function: func.FuncOp, table: str) -> None:
    """One op for a table on each device, but that ids which come from the table's own rows need another."""
    depths, groups = dict[Operation, int](), dict[tuple[int, str], list[DefinedOp]]()
    for op in own_ops(function):
        depths[op] = max((depths[producer] for producer in producers(op)), default=0)
        if isinstance(op, DefinedOp) and op.DEFINITION in ps.LOOKUPS and op["table"] == table:
            depths[op] += 1
            groups.setdefault((depths[op], device_of(op)), []).append(op)
    for ops in (ops for ops in groups.values() if len(ops) > 1):
        with Builder(ops[0]):
            ids, padding = _joined(ops, "ids"), _joined(ops, "padding_idx")
            made = iter(ops[0].DEFINITION(ops[0]["weight"], ids, table=table, padding_idx=padding))
        for op in ops:
            replace(op, [next(made).value for _ in op.results])
        hoist_producers(function.body.block)


def _joined(ops: Sequence[DefinedOp], name: str) -> list[Any]:
    return [item for op in ops for item in op[name]]


def merge_pushes(job: PsJob, ops: Sequence[DefinedOp], gradient: str, is_remote: bool = False) -> SSAValue:
    """Add one op for the parts of a gradient, with the counts that the table's entry names."""
    last, inputs = ops[-1], interface(job.main).inputs
    entry = Entry.parse(table_settings(job.settings, last["table"]).entry)
    for name in filter(None, (entry.show, entry.click)):
        require(
            name in inputs, f"the entry of {last['table']!r} counts {name!r}, which is no input{suggest(name, inputs)}"
        )
    counted = [inputs[name].value if name else None for name in (entry.show, entry.click)]
    attributes = {"table": last["table"], "gradient": gradient, "padding_idx": _joined(ops, "padding_idx")}
    operands = [last["weight"], _joined(ops, "ids"), _joined(ops, "grads"), *counted]
    with Builder(last) as builder:
        builder.apply(last.DEFINITION, operands, attributes, [ABSENT] if is_remote else None)
    return builder.ops[-1].results[0]


def singly(op: DefinedOp) -> None:
    """Replace a look-up, or a push that nothing reads, by one for each tensor of ids."""
    lists = [op[name] for name in (["ids", "grads"] if op.DEFINITION in ps.PUSHES else ["ids"])]
    with Builder(op) as builder:
        for padding, *tensors in zip(op["padding_idx"], *lists):
            attributes = {**op.call.attributes, "padding_idx": [padding]}
            op.DEFINITION(op["weight"], *([x] for x in tensors), **attributes)
    replace(op, [made.results[0] for made in builder.ops])


def _sum_of(value: SSAValue) -> list[Operation]:
    """The additions that a value goes through, while nothing else reads it."""
    chain: list[Operation] = []
    while (reader := value.get_user_of_unique_use()) and is_op(reader, pd.add_n, pd.add):
        if any(operand.type != value.type for operand in reader.operands):
            break
        chain.append(reader)
        value = reader.results[0]
    return chain


def _drop_term(value: SSAValue) -> None:
    """Take a value out of the sum that reads it."""
    total = value.get_user_of_unique_use()
    assert total is not None
    rest = [operand for operand in total.operands if operand is not value]
    if not rest:
        _drop_term(total.results[0])
        return erase([total])
    with Builder(total):
        replace(total, [pd.add_n(rest).value if len(rest) > 1 else rest[0]])


def _distribute(job: PsJob, table: SSAValue, name: str, report: Report) -> None:
    sums: dict[Operation, list[DefinedOp]] = {}
    for op in [op for op in ops_of(job.main, pd.embedding, pd.embedding_grad) if op["weight"] is table]:
        shared = {"table": name, "padding_idx": [op["padding_idx"]]}
        with Builder(op) as builder:
            if op.DEFINITION is pd.embedding:
                ps.distributed_lookup_table(table, [op["x"]], **shared)
            elif op.results[0].first_use:
                ps.distributed_push_sparse(table, [op["x"]], [op["out_grad"]], gradient="", **shared)
        replace(op, [made.results[0] for made in builder.ops])
        report.count("look-ups" if op.DEFINITION is pd.embedding else "gradients of look-ups")
    for op in (op for op in ops_of(job.main, ps.distributed_push_sparse) if op["table"] == name):
        sums.setdefault([op, *_sum_of(op.results[0])][-1], []).append(op)
    names: set[str] = set()
    for parts in sums.values():
        names.add(gradient := unique(f"{name}@GRAD", names))
        merged = merge_pushes(job, parts, gradient)
        for part in parts[:-1]:
            _drop_term(part.results[0])
        parts[-1].results[0].replace_all_uses_with(merged)
        erase(parts)
    hoist_producers(job.main.body.block)
    merge_lookups(job.main, name)


@dataclass(frozen=True)
class DistributedOpsPass(PsPass):
    """Make each table's look-ups one distributed_lookup_table, and its gradient one distributed_push_sparse."""

    name = "distributed-ops-pass"
    priority = 101

    def rewrite(self, job: PsJob, report: Report) -> None:
        if job.server is not None:
            return
        require(not is_local(job.main) and not job.has_roles, "it must run before the trainer is split")
        variables, settings = interface(job.main), job.settings
        backward = backward_slice(op for op in own_ops(job.main) if is_grad_op(op) or is_op(op, *ps.PUSHES))
        weights = {op["weight"] for op in ops_of(job.main, pd.embedding)}
        tables, kept = dict[str, SSAValue](), dict[str, str]()
        for name, variable in variables.state.items():
            try:
                if variable.value in weights and variable.meta.is_static:
                    row_values(variable.value, variables, backward)
                    tables[name] = variable.value
            except NotByRow as cause:
                kept[name] = f"{name!r} stays dense, since it is not only looked up: {describe(cause.op)}"
        known = {*tables, *(op["table"] for op in ops_of(job.main, *ps.LOOKUPS))}
        for glob in settings.tables:
            if dense := matching(glob, kept):
                raise ShapeError(f"tables: {kept[dense[0]]}")
            hint = suggest(glob, known) or f"; the tables are {', '.join(sorted(known)) or 'none'}"
            require(matching(glob, known), f"tables: {glob!r} matches no table{hint}")
        report.notes += kept.values()
        marked = {op["weight"] for op in ops_of(job.main, pd.embedding) if op["sparse"]}
        for name in (name for name in kept if variables.state[name].value in marked):
            warnings.warn(kept[name], PirkitWarning, stacklevel=2)
        for name, table in tables.items():
            _distribute(job, table, name, report)
