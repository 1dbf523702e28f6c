"""Share a function's ops out among functions that run on separate ranks."""

from collections.abc import Mapping
from itertools import groupby, takewhile

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...analysis.dataflow import producers, values_read
from ...dialects.define.definition import pd
from ...dialects.dist.program import LOCAL, MESH
from ...dialects.errors import PirkitError
from ...dialects.interface import interface, remember_saved_state
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe
from ...dialects.ps import ops as ps
from ...dialects.ps.job import PsJob, ops_of
from ...dialects.types import meta_of_type
from .devices import is_sink, is_source
from .editing import add_function, append, at_end, at_start, is_input, own_ops, reorder, replace


def in_runs(function: func.FuncOp, assignment: Mapping[Operation, str]) -> list[tuple[str, list[Operation]]]:
    """Reorder the ops so that the step changes its place as seldom as their operands allow, and give the runs."""
    ops, order = own_ops(function), list[Operation]()
    waiting, done = [op for op in ops if op in assignment], {op for op in ops if is_source(op)}
    while waiting:
        here, rest = assignment[waiting[0]], list[Operation]()
        for op in waiting:
            is_next = assignment[op] == here and done.issuperset(producers(op))
            (order if is_next else rest).append(op)
            done.update([op] * is_next)
        waiting = rest
    reorder(function, [*filter(is_source, ops), *order, *filter(is_sink, ops)])
    return [(name, list(run)) for name, run in groupby(order, assignment.__getitem__)]


class _Part:
    def __init__(self, function: func.FuncOp) -> None:
        self.function, self.name = function, function.sym_name.data
        self.values: dict[SSAValue, SSAValue] = {}


class _Sharing:
    """Every part keeps the whole's order and no send waits, so the parts cannot deadlock."""

    def __init__(self, job: PsJob, assignment: Mapping[Operation, str], shares_inputs: bool) -> None:
        main = job.main
        self.assignment, self.ops = dict(assignment), own_ops(main)
        self.parts = {main.sym_name.data: _Part(main)}
        for name in sorted(set(assignment.values()) - self.parts.keys(), key=lambda name: (len(name), name)):
            self.parts[name] = _Part(function := add_function(job, name))
            function.attributes = {key: main.attributes[key] for key in (MESH, LOCAL) if key in main.attributes}
        self.first = main.sym_name.data
        variables = interface(main)
        for op in self.ops:
            if is_input(op) and not shares_inputs:
                self.assignment[op] = self.first
        for name, write in variables.writes.items():
            self.assignment[write.op] = self._maker(write.value)
            if name in variables.state:
                self.assignment[variables.state[name].op] = self.assignment[write.op]
        for op in self.ops:
            if is_op(op, pd.fetch, ps.send):
                self.assignment[op] = self._maker(op.operands[0])
            elif is_source(op) and not op.results[0].first_use:
                self.assignment.setdefault(op, self.first)
        self.crossing = 0

    def _maker(self, value: SSAValue) -> str:
        return self.assignment.get(value.owner, self.first)  # pyright: ignore[reportArgumentType, reportCallIssue]

    def _bring(self, value: SSAValue, part: _Part, reader: Operation) -> None:
        owner = value.owner
        assert isinstance(owner, Operation)
        if owner not in self.assignment:
            at_start(part.function).insert(owner.clone(part.values))
            return
        if meta_of_type(value.type) is None:
            raise PirkitError(f"{describe(reader)}: it reads a {value.type} of another device; only tensors can travel")
        source, name = self.parts[self.assignment[owner]], f"cut.{self.crossing}"
        self.crossing += 1
        at_end(source.function).apply(
            ps.send_and_recv, [[source.values[value]]], {"peer": part.name, "sends": [name]}, []
        )
        wanted = {"peer": source.name, "receives": [name]}
        part.values[value] = at_end(part.function).apply(ps.send_and_recv, [[]], wanted, [value.type])[0][0].value

    def _needs(self, index: int, part: _Part) -> list[SSAValue]:
        """What the part lacks for the run of ops that starts here, so that it comes in one message."""
        run = [self.ops[index]]
        if not index or self.assignment.get(self.ops[index - 1]) != part.name:
            rest = map(self.ops.__getitem__, range(index, len(self.ops)))
            run = list(takewhile(lambda op: self.assignment.get(op) == part.name, rest))
        within = set(run)
        read = (value for op in run for value in values_read(op) if not op.is_ancestor(value.owner))
        return [value for value in dict.fromkeys(read) if value not in part.values and value.owner not in within]

    def make(self) -> int:
        for op in self.ops:
            op.detach()
        for index, op in enumerate(self.ops):
            names = self.parts if is_op(op, ps.send_barrier) else [self.assignment[op]] if op in self.assignment else []
            for part in (self.parts[name] for name in names):
                for value in self._needs(index, part):
                    self._bring(value, part, op)
                append(part.function, op.clone(part.values))
        for part in self.parts.values():
            _merge_messages(part.function)
        return self.crossing


def _singly(function: func.FuncOp) -> None:
    """One op for each tensor that comes from the servers or goes to them, so that each can follow its own reader."""
    for op in ops_of(function, ps.recv, ps.send):
        with Builder(op) as builder:
            for name, value in zip(op["names"], op.results):
                builder.apply(ps.recv, [], {"names": [name]}, [value.type])
            for name, value in zip(op["names"], op.operands):
                ps.send([value], names=[name])
        replace(op, [value for made in builder.ops for value in made.results])


def _merge(ops: list[DefinedOp], before: Operation) -> None:
    attributes = dict(ops[0].call.attributes)
    for key in attributes.keys() - {"peer"}:
        attributes[key] = [name for op in ops for name in op[key]]
    operands = [[value for op in ops for value in op.operands]] * len(ops[0].DEFINITION.operands)
    with Builder(before, like=ops[0]) as builder:
        builder.apply(ops[0].DEFINITION, operands, attributes, [value.type for op in ops for value in op.results])
    made = iter(builder.ops[0].results)
    for op in ops:
        replace(op, [next(made) for _ in op.results])


def _merge_messages(function: func.FuncOp) -> None:
    """A send_and_recv sends first, so it cannot send after it has received."""
    runs: list[list[DefinedOp]] = []
    for op in ops_of(function, ps.send_and_recv):
        last = runs[-1][-1] if runs else None
        if last and last is op.prev_op and last["peer"] == op["peer"] and not (last["receives"] and op["sends"]):
            runs[-1].append(op)
        else:
            runs.append([op])
    for run in runs:
        _merge(run, run[-1])
    if received := ops_of(function, ps.recv):
        _merge(received, received[0])
    if sent := ops_of(function, ps.send):
        _merge(sent, sent[-1])


def share_out(job: PsJob, assignment: Mapping[Operation, str], shares_inputs: bool) -> int:
    """Move each op to the function that `assignment` names. Gives the number of values that cross."""
    remember_saved_state(job.main)
    _singly(job.main)
    return _Sharing(job, assignment, shares_inputs).make()
