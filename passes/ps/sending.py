"""Link the trainers to each other and to the servers."""

from dataclasses import dataclass

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from ...analysis.dead_code import remove_dead_code
from ...analysis.order import hoist_producers
from ...dialects.define.definition import dist
from ...dialects.dist.ops import COLLECTIVES
from ...dialects.dist.program import is_local, mesh_of
from ...dialects.errors import require
from ...dialects.interface import interface
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ps import ops as ps
from ...dialects.ps.job import PsJob, ops_of
from ...dialects.types import is_float, meta_of
from ...spmd.lowering.program import lower
from ...spmd.propagation.solver import propagate
from ..base import Report
from .base import PsPass
from .batches import Estimates, place_batch
from .editing import at_end, at_start, erase, replace
from .lookups import merge_lookups, merge_pushes, singly
from .updates import DeleteOptimizesPass

_PARTIAL = "partial"
"""Marks, through lowering, a push of the trainer's own samples. Without it, every trainer has the whole gradient."""


class _Link:
    """In sync the servers add what the trainers send. In the other modes each sends an estimate of the whole."""

    def __init__(self, job: PsJob, report: Report) -> None:
        require(len(job.clients) == 1, "it must run before the trainer is split by device")
        self.job, self.main, self.settings, self.report = job, job.main, job.settings, report
        self.sent = list(interface(job.server).inputs) if job.server else []
        self.estimates: Estimates | None = None

    def make(self) -> None:
        self._split_batch()
        self._merge_table_ops()
        if self.job.server is not None:
            self._receive()
            self._send()
        remove_dead_code(self.main.body.block)
        if self.estimates:
            self.estimates.replace_collectives()
        self.report.count("collectives", len(ops_of(self.main, *COLLECTIVES)))

    def _split_batch(self) -> None:
        if self.job.server is not None:
            for push in ops_of(self.main, *ps.PUSHES):
                erase(use.operation for use in list(push.results[0].uses))
            for op in ops_of(self.main, *ps.PUSHES):
                singly(op)
        for op in ops_of(self.main, *ps.LOOKUPS):
            singly(op)
        batch = place_batch(self.main, self.settings, self.sent)
        for op, placement in propagate(self.main).items():
            if self.job.server and is_op(op, *ps.PUSHES) and placement.results[0] and placement.results[0].partial:
                op.attributes[_PARTIAL] = UnitAttr()
        lower(self.main)
        self.report.count("trainers", self.settings.trainers)
        if self.job.server and not self.settings.is_synchronous and self.settings.trainers > 1:
            self.estimates = Estimates(self.main, batch)

    def _term(self, whole: SSAValue) -> SSAValue:
        """What to send for a value that all trainers have, or that they are about to add up."""
        if self.estimates or self.settings.trainers == 1:
            return whole
        if isinstance(op := whole.owner, DefinedOp) and op.DEFINITION is dist.all_reduce and op["kind"] == "sum":
            return op.operands[0]
        return dist.to_partial(whole, over=mesh_of(self.main)).value

    def _merge_table_ops(self) -> None:
        parts: dict[str, list[DefinedOp]] = {}
        for op in ops_of(self.main, *ps.PUSHES) if self.job.server else ():
            with Builder(op):
                if _PARTIAL not in op.attributes:
                    op.operands[2] = self._term(op.operands[2])
                elif self.estimates:
                    op.operands[2] = self.estimates.scaled(op.operands[2]).value
            parts.setdefault(op["gradient"], []).append(op)
        for gradient, ops in parts.items():
            merge_pushes(self.job, ops, gradient, is_remote=True)
            erase(ops)
        hoist_producers(self.main.body.block)
        for table in dict.fromkeys(op["table"] for op in ops_of(self.main, *ps.LOOKUPS)):
            merge_lookups(self.main, table)

    def _receive(self) -> None:
        assert self.job.server is not None
        served = interface(self.job.server).writes.keys() - {op["table"] for op in ops_of(self.main, *ps.LOOKUPS)}
        variables = [variable for name, variable in interface(self.main).state.items() if name in served]
        if variables:
            with at_start(self.main) as builder:
                builder.apply(
                    ps.recv, [], {"names": [variable.name for variable in variables]}, [x.value.type for x in variables]
                )
            for variable, value in zip(variables, builder.ops[0].results):
                replace(variable.op, [value])
            self.report.count("tensors received", len(variables))

    def _send(self) -> None:
        fetches, groups = interface(self.main).fetches, dict[str, dict[str, SSAValue]]()
        for name in (name for name in fetches if name in self.sent):
            value = fetches[name].value
            with Builder(fetches[name].op):
                groups.setdefault(meta_of(value).dtype.name, {})[name] = self._term(value)
            erase([fetches[name].op])
            self.report.count("tensors sent")
        with at_end(self.main):
            for group in groups.values():
                ps.send(list(group.values()), names=list(group))
            if self.settings.is_synchronous or self.settings.mode == "half_async":
                ps.send_barrier(staleness=0 if self.settings.is_synchronous else self.settings.staleness)


@dataclass(frozen=True)
class AppendSendOpsPass(PsPass):
    """Split the batch over the trainers, which then receive the dense parameters and send the gradients."""

    name = "append-send-ops-pass"
    priority = 105

    def rewrite(self, job: PsJob, report: Report) -> None:
        self.build_on(DeleteOptimizesPass(), job, report)
        if not is_local(job.main):
            _Link(job, report).make()


@dataclass(frozen=True)
class PsTranspilePass(PsPass):
    """Keep the trainers' own state equal: by reducing its gradients in sync, and otherwise by averaging it."""

    name = "ps-transpile-pass"
    priority = 104

    def rewrite(self, job: PsJob, report: Report) -> None:
        if not is_local(job.main):
            _Link(job, report).make()
        trainers = mesh_of(job.main)
        if job.settings.is_synchronous or trainers.size == 1 or ops_of(job.main, *COLLECTIVES):
            return
        for variable in interface(job.main).writes.values():
            if is_float(variable.meta.dtype):
                with Builder(variable.op):
                    variable.op.operands = [
                        dist.all_reduce(Symbol(variable.value) * (1 / trainers.size), over=trainers).value
                    ]
                report.count("tensors averaged")
