"""A tied weight that several stages use gets a copy on each, which the same gradient keeps equal."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...analysis.dataflow import backward_slice, forward_slice, producers, values_read
from ...analysis.dead_code import erase_dead_chains
from ...analysis.state import Family, Kind, families
from ...analysis.training_step import Role, Roles, is_fused_update, roles_of
from ...dialects.define.definition import dist, pd
from ...dialects.dist.jobs import settings_of
from ...dialects.dist.program import mesh_of
from ...dialects.interface import named_ops
from ...dialects.ir.builder import Builder
from ...dialects.ir.expansion import expand_all
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_of_kind
from ..base import Form, Pass, PassType, Phase, Report
from ..state import add_state
from .balance import forward_chunks
from .dataflow import is_source
from .layout import Layout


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
        roles = roles_of(function)
        layout = Layout.of(function)
        if "stages" in settings:
            layout = layout._replace(rounds=max(len(settings["stages"]) // layout.stages, 1))
        named = named_ops(function)
        on_inputs = forward_slice(function.body.block, named.inputs.values())
        computing = [op for op in roles if op in on_inputs and op.results and not _viewed_state(op)]
        forward = [op for op in computing if roles[op] is Role.FORWARD]
        chunks = forward_chunks(function, forward, layout.chunks, _producers_past_views)
        forward_stages = {op: layout.stage_of(chunk) for op, chunk in chunks.items()}

        for family in families(function).values():
            if family.parameter.name not in named.writes or family.of_kind(Kind.TIED_COPY):
                continue
            readers = [
                op for op in dict.fromkeys(_readers(family.parameter.value)) if roles.get(op) is not Role.OPTIMIZE
            ]
            # The first stage keeps the weight itself.
            for index, stage_readers in enumerate(_by_stage(readers, forward_stages)[1:], start=1):
                prefix = "shared_" if index == 1 else f"shared{index}_"
                copies = _copy_family(function, family, roles, prefix)
                for reader in stage_readers:
                    reader.operands = [_view_of_copy(value, copies, family) for value in reader.operands]
                report.count("parameters copied")
        erase_dead_chains(ops_of_kind(function.body.block, pd.cast, pd.transpose))


def _is_view(op: object) -> TypeGuard[DefinedOp]:
    """Such an op on a weight is only another form of it, which readers in several stages may share."""
    return is_op(op, dist.shard_tensor, dist.reshard, pd.cast, pd.transpose)


def _viewed_state(op: object) -> Operation | None:
    """The input or state that an op gives, or is a view of."""
    while _is_view(op):
        op = op.operands[0].owner
    return op if isinstance(op, Operation) and is_source(op) else None


def _producers_past_views(op: Operation) -> list[Operation]:
    return [_viewed_state(producer) or producer for producer in producers(op)]


def _readers(weight: SSAValue) -> Iterator[Operation]:
    for use in weight.uses:
        if _is_view(use.operation):
            yield from _readers(use.operation.results[0])
        else:
            yield use.operation


def _view_of_copy(value: SSAValue, copies: dict[SSAValue, SSAValue], family: Family) -> SSAValue:
    """For a view of the family's parameter, the same view of its copy. Any other value stays."""
    op = value.owner
    if _viewed_state(op) is not family.parameter.op:
        return value
    if value not in copies:
        assert isinstance(op, Operation)
        _view_of_copy(op.operands[0], copies, family)
        Builder(op).insert(op.clone(copies))
    return copies[value]


def _by_stage(readers: Sequence[Operation], forward_stages: Mapping[Operation, int]) -> list[list[Operation]]:
    """A weight's readers in groups, in the order of their stages."""
    forward = [op for op in readers if op in forward_stages]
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


def _copy_family(function: func.FuncOp, family: Family, roles: Roles, prefix: str) -> dict[SSAValue, SSAValue]:
    """Copy a parameter, its master and its moments, and the ops that update them. Gives each value's copy."""
    named = named_ops(function)
    members = [member.variable for member in family.members.values() if member.variable.name in named.writes]
    copies: dict[SSAValue, SSAValue] = {}
    for state in members:
        copies[state.value] = add_state(function, prefix + state.name, state.value, initial_from=state.name)
    writes = [named.writes[state.name] for state in members]

    def is_part_of_update(op: Operation) -> bool:
        return roles.get(op) is Role.OPTIMIZE or _viewed_state(op) is not None

    updating = backward_slice(writes, is_part_of_update)
    for op in [op for op in roles if op in updating and op not in writes]:
        is_copied = any(result in copies for result in op.results)
        if not is_copied and any(value in copies for value in values_read(op)):
            Builder(op.next_op).insert(op.clone(copies))  # which adds the clone's results to `copies`
    for write in writes:
        with Builder(write):
            pd.write_back(copies.get(write.operands[0], write.operands[0]), name=prefix + write["name"])
    return copies
