"""A tied weight that several stages use gets a copy on each, which the same gradient keeps equal."""

from collections.abc import Mapping, Sequence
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


@dataclass(frozen=True)
class AutoParallelSyncSharedParamsPass(Pass):
    """Give each stage its own copy of a tied weight, so that no weight is sent."""

    name = "auto-parallel-sync-shared-params"
    phase = Phase.SHARDING
    priority = 15
    needs = Form.WHOLE
    type = PassType.PARALLEL_OPT

    def run(self, function: func.FuncOp, report: Report) -> None:
        settings = settings_of(function)
        mesh = mesh_of(function)
        axis = settings.get("axis", "pp")
        if axis not in mesh.names:
            return
        expand_all(function.body.block, is_fused_update)
        step = analyse(function)
        named = interface(function)

        stages = mesh.ways([axis])
        chunk_count = len(settings.get("stages", ())) or stages * settings.get("chunks", 1)
        forward = [op for op, role in step.roles.items() if role is Role.FORWARD and op.results and not is_source(op)]
        chunks = forward_chunks(function, forward, chunk_count, producers)
        forward_stages = {op: chunk % stages for op, chunk in chunks.items()}

        for update in step.updates:
            readers = [use.operation for use in update.param.uses if step.roles.get(use.operation) is not Role.OPTIMIZE]
            # The first stage keeps the weight itself.
            for index, stage_readers in enumerate(_by_stage(readers, forward_stages)[1:], start=1):
                prefix = "shared_" if index == 1 else f"shared{index}_"
                copy = _repeat_update(function, named, update, prefix)
                if copy is None:
                    continue
                for reader in stage_readers:
                    reader.operands = [copy if value is update.param else value for value in reader.operands]
                report.count("parameters copied")


def _by_stage(readers: Sequence[Operation], forward_stages: Mapping[Operation, int]) -> list[list[Operation]]:
    """A weight's readers in groups, in the order of their stages."""
    forward = [op for op in readers if op in forward_stages and not is_op(op, dist.shard_tensor)]
    if not forward:
        return []
    groups: dict[int, list[Operation]] = {}
    for reader in readers:
        counterpart = reader if reader in forward else _forward_counterpart(reader, forward)
        groups.setdefault(forward_stages[counterpart], []).append(reader)
    return [groups[stage] for stage in sorted(groups)]


def _forward_counterpart(reader: Operation, forward: Sequence[Operation]) -> Operation:
    """The forward op that a grad op, or a recomputation, belongs to: of its kind, with the most values in common."""
    definitions = (reader.DEFINITION, reader.DEFINITION.forward) if isinstance(reader, DefinedOp) else ()
    of_its_kind = [op for op in forward if isinstance(op, DefinedOp) and op.DEFINITION in definitions]

    def values_in_common(op: Operation) -> int:
        return len({*op.operands, *op.results} & set(reader.operands))

    return max(of_its_kind or forward, key=values_in_common)


def _repeat_update(function: func.FuncOp, named: Interface, update: Update, prefix: str) -> SSAValue | None:
    """Copy the update with all the state that it writes. Gives the copy of the parameter, unless that is not stored."""
    writes = {name: write for name, write in named.writes.items() if write.value.owner is update.op}
    updated: dict[SSAValue, Variable] = {}
    for value in update.op.operands:
        source = source_of(value)
        if source is not None and source["name"] in writes:
            updated[value] = named.state[source["name"]]
    if update.param not in updated:
        return None
    copies = {value: _copy_state(function, state, prefix) for value, state in updated.items()}
    with Builder(update.op.next_op, like=update.op) as builder:
        builder.insert(update.op.clone(copies))  # which adds the clone's results to `copies`
        for name, write in writes.items():
            pd.write_back(copies[write.value], name=prefix + name)
    return copies[update.param]


def _copy_state(function: func.FuncOp, state: Variable, prefix: str) -> SSAValue:
    """New state with the same first value and the same constraint."""
    copy = add_state(function, prefix + state.name, state.value, initial_from=state.name)
    annotation = annotation_of(state.value)
    if annotation is None:
        return copy
    with Builder(annotation):
        return dist.shard_tensor(copy, placement=annotation["placement"]).value
