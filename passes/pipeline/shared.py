"""A weight that two stages use gets a copy on each, which the same gradient keeps equal."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...analysis.dataflow import producers
from ...analysis.training_step import Role, Update, analyse, is_fused_update, source_of
from ...dialects.define.definition import dist, pd
from ...dialects.dist.jobs import settings_of
from ...dialects.dist.program import mesh_of
from ...dialects.interface import Interface, Variable, interface
from ...dialects.ir.builder import Builder
from ...dialects.ir.expansion import expand_all
from ...dialects.ir.operation import DefinedOp, is_op
from ...spmd.annotation.constraints import annotation_of
from ..base import Form, Pass, PassType, Phase, Report
from ..state import add_state
from .balance import forward_chunks
from .dataflow import is_source


def _copy_of(function: func.FuncOp, port: Variable, prefix: str) -> SSAValue:
    first = {key: port.op[key] for key in ("initial", "initial_from")} if port.is_added else {"initial_from": port.name}
    copy = add_state(function, prefix + port.name, port.value, **first)
    if (annotation := annotation_of(port.value)) is None:
        return copy
    with Builder(annotation):
        return dist.shard_tensor(copy, placement=annotation["placement"]).value


def _twin(reader: Operation, forward: list[Operation]) -> Operation:
    """The forward reader that a grad op, or a recomputation, belongs to."""
    definitions = (reader.DEFINITION, reader.DEFINITION.forward) if isinstance(reader, DefinedOp) else ()
    alike = [op for op in forward if isinstance(op, DefinedOp) and op.DEFINITION in definitions] or forward
    return max(alike, key=lambda op: len({*op.operands, *op.results} & set(reader.operands)))


def _repeat_update(function: func.FuncOp, ports: Interface, update: Update, prefix: str) -> SSAValue | None:
    """Copy the update with all the state that it writes. Gives the copy of the parameter."""
    writes = {name: port for name, port in ports.writes.items() if port.value.owner is update.op}
    sources = {value: source["name"] for value in update.op.operands if (source := source_of(value))}
    if sources.get(update.param) not in writes:
        return None
    copies = {value: _copy_of(function, ports.state[name], prefix) for value, name in sources.items() if name in writes}
    with Builder(update.op.next_op, like=update.op) as builder:
        builder.insert(update.op.clone(copies))
        for name, port in writes.items():
            pd.write_back(copies[port.value], name=prefix + name)
    return copies[update.param]


@dataclass(frozen=True)
class AutoParallelSyncSharedParamsPass(Pass):
    """Give each stage its own copy of a tied weight, so that no weight is sent."""

    name = "auto-parallel-sync-shared-params"
    phase, priority, needs, type = Phase.SHARDING, 15, Form.WHOLE, PassType.PARALLEL_OPT

    def run(self, function: func.FuncOp, report: Report) -> None:
        settings, mesh = settings_of(function), mesh_of(function)
        if (axis := settings.get("axis", "pp")) not in mesh.names:
            return
        expand_all(function.body.block, is_fused_update)
        stages, step, ports = mesh.ways([axis]), analyse(function), interface(function)
        forward = [op for op, role in step.roles.items() if role is Role.FORWARD and op.results and not is_source(op)]
        count = len(settings.get("stages", ())) or stages * settings.get("chunks", 1)
        chunks = forward_chunks(function, forward, count, producers)
        for update in step.updates:
            readers = [use.operation for use in update.param.uses if step.roles.get(use.operation) is not Role.OPTIMIZE]
            ahead = [op for op in readers if op in chunks and not is_op(op, dist.shard_tensor)]
            stage_of = {op: chunks[op if op in ahead else _twin(op, ahead)] % stages for op in readers if ahead}
            for index, stage in enumerate(sorted(set(stage_of.values()))[1:]):
                if copy := _repeat_update(function, ports, update, f"shared{index + 1 if index else ''}_"):
                    for reader in (op for op in readers if stage_of[op] == stage):
                        reader.operands = [copy if value is update.param else value for value in reader.operands]
                    report.count("parameters copied")
