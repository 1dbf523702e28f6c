"""ZeRO, as placements: each rank holds a shard of every tensor in a parameter's family."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.dialects import func
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, OpResult, SSAValue

from ...analysis.dataflow import backward_slice, enclosing_op
from ...analysis.dead_code import dead_ops
from ...analysis.state import Family, Kind, families, raw_gradients
from ...analysis.training_step import (
    UPDATING,
    Role,
    TrainingStep,
    analyse,
    expect_updates,
    is_fused_update,
    merges_gradients,
    source_of,
)
from ...dialects.define.definition import dist, pd
from ...dialects.dist.attributes import MeshAttr
from ...dialects.dist.placement import MICRO, Axes, Mesh, Placement
from ...dialects.dist.program import MESH, mesh_of
from ...dialects.dist.submeshes import EVERYWHERE
from ...dialects.errors import PirkitError, suggest
from ...dialects.interface import Variable, named_ops
from ...dialects.ir.builder import Builder
from ...dialects.ir.control_flow import IfOp
from ...dialects.ir.expansion import expand_all
from ...dialects.ir.operation import DefinedOp, is_op, set_call
from ...dialects.ir.places import place
from ...dialects.ir.program import of_kind, ops_in
from ...dialects.types import is_float
from ...spmd.annotation.constraints import add_constraint, annotation_of, constrain, insert_after, requested_placement
from ...spmd.moves import split_further
from ...spmd.propagation.solver import solve
from ...spmd.propagation.sub_meshes import assign_sub_meshes
from ..base import Form, Pass, PassType, Phase, Report

AFTER_ACCUMULATING = "after_accumulating"
"""On a gradient's reshard: micro-batches and merged steps are added up first."""
_MARK = UnitAttr()


@dataclass(frozen=True)
class ShardingPass(Pass):
    """Slice the optimizer's state (stage 1), the gradients too (2) and the parameters too (3) over a data axis."""

    name = "auto-parallel-sharding"
    phase = Phase.SHARDING
    priority = 20
    needs = Form.WHOLE
    type = PassType.PARALLEL_OPT

    stage: int = 1
    axis: str | None = None
    """By default, the axis that splits the batch."""
    degree: int | None = None
    """Over how many ranks of that axis each tensor is sliced; by default all."""
    exclude: tuple[str, ...] = ()
    """The names of parameters that stay whole, with their optimizer's state."""

    def choose_axis(self, function: func.FuncOp) -> str:
        mesh = mesh_of(function)
        axis = self.axis or _batch_axis(function)
        if axis not in mesh.names:
            raise PirkitError(f"{self.name}: the mesh {mesh} has no axis {axis!r}{suggest(axis, mesh.names)}")
        ranks = mesh.ways([axis])
        if self.degree is not None and self.degree != ranks:
            if self.degree < 1 or ranks % self.degree:
                raise PirkitError(f"{self.name}: degree {self.degree} does not divide the {ranks} ranks of {axis!r}")
            _split_axis(function, axis, self.degree)
        return axis

    def run(self, function: func.FuncOp, report: Report) -> None:
        step = analyse(function)
        self._check(function, step)
        axis = self.choose_axis(function)
        if expand_all(function.body.block, is_fused_update):
            step = analyse(function)
        if mesh_of(function).ways([axis]) == 1:
            return
        found = families(function)
        sharder = _Sharder(function, step, found, self.stage, axis)
        for family in found.values():
            if family.members.keys().isdisjoint(self.exclude):
                report.count("parameters sliced", sharder.shard(family))

    def _check(self, function: func.FuncOp, step: TrainingStep) -> None:
        if self.stage not in (1, 2, 3):
            raise PirkitError(f"{self.name}: stage is {self.stage}, but must be 1, 2 or 3")
        state = named_ops(function).state if self.exclude else {}
        for name in self.exclude:
            if name not in state:
                raise PirkitError(f"{self.name}: there is no parameter {name!r}{suggest(name, state)}")
        if merges_gradients(function):
            return
        expect_updates(function, step, self.name)
        for update in step.updates:
            if source_of(update.param) is None:
                problem = f"{update.op.name} does not update a parameter directly"
                raise PirkitError(f"{place(update.op)}: {self.name}: {problem}")


def _batch_axis(function: func.FuncOp) -> str:
    placements = solve(function)
    for op in named_ops(function).inputs.values():
        placement = placements[op].results[0]
        if placement and placement.dims and placement.dims[0]:
            return placement.dims[0][0]
    return "dp"


def _split_axis(function: func.FuncOp, axis: str, degree: int) -> None:
    """Make `axis` one of size `degree`, behind a new axis of replicas."""
    mesh = mesh_of(function)
    replicas = f"{axis}_replicas"

    def parts(name: str) -> Axes:
        return (replicas, axis) if name == axis else (name,)

    def in_parts(axes: Axes) -> Axes:
        return tuple(part for name in axes for part in parts(name))

    sizes = dict(zip(mesh.names, mesh.sizes))
    sizes |= {replicas: sizes[axis] // degree, axis: degree}
    function.attributes[MESH] = MeshAttr(Mesh.of({name: sizes[name] for name in in_parts(mesh.names)}))
    for op in _annotations(ops_in(function.body.block)):
        old: Placement = op["placement"]
        kinds = sorted((part, kind) for name, kind in old.partial for part in parts(name))
        set_call(op, op.call.with_attributes(placement=Placement(tuple(map(in_parts, old.dims)), tuple(kinds))))


def _annotations(ops: Iterable[Operation]) -> list[DefinedOp]:
    return of_kind(ops, dist.shard_tensor, dist.reshard)


def _reshard_operand(op: Operation, index: int, placement: Placement) -> None:
    with Builder(op):
        op.operands[index] = dist.reshard(op.operands[index], placement=placement).value


def _gather_operand(op: Operation, index: int, sharded: Placement, whole: Placement) -> None:
    """The operand is computed on shards, and only then gathered."""
    with Builder(op):
        shard = add_constraint(dist.shard_tensor, sharded, op.operands[index])
        op.operands[index] = add_constraint(dist.reshard, whole, shard.value).value


class _Sharder:
    """Works from the program as it was before the first family was sharded."""

    def __init__(
        self, function: func.FuncOp, step: TrainingStep, found: Mapping[str, Family], stage: int, axis: str
    ) -> None:
        self._stage = stage
        self._axis = axis
        self._mesh = mesh_of(function)
        self._block = function.body.block
        self._writes = named_ops(function).writes
        annotations = {name: annotation_of(family.parameter.value) for name, family in found.items()}
        self._asked = {name: requested_placement(op, self._mesh) for name, op in annotations.items() if op}
        # Stage 1 asks only where the parameters are, which micro-batching has already fixed.
        needs_propagation = stage > 1 or len(self._asked) < len(found)
        self._placements = solve(function) if needs_propagation else {}
        self._sub_meshes = assign_sub_meshes(function)
        self._gradients = raw_gradients(step, found)
        dead = dead_ops(self._block)
        self._roles = {op: role for op, role in step.roles.items() if op not in dead}
        self._position = {op: index for index, op in enumerate(step.roles)}

    def shard(self, family: Family) -> bool:
        """Gives whether it did."""
        parameter = family.parameter
        whole = self._asked.get(parameter.name) or self._placements[parameter.op].results[0]
        if whole is None or not self._may_shard(family, whole):
            return False
        sharded = self._sharded(whole, parameter.meta.shape)
        for gradient in self._gradients.get(parameter.name, ()):
            self._scatter(gradient, sharded)
        for variable, kind, _ in family.members.values():
            if kind in (Kind.PARAMETER, Kind.TIED_COPY):
                self._shard_weight(variable, whole, sharded)
            elif kind is Kind.MERGED_GRADIENT:
                self._scatter_merged(variable, sharded)
            elif variable.meta.shape == parameter.meta.shape:
                constrain(variable, sharded)
        return True

    def _may_shard(self, family: Family, whole: Placement) -> bool:
        parameter = family.parameter
        sub_mesh = self._sub_meshes.get(parameter.op, EVERYWHERE)
        if self._axis in (*whole.axes, *sub_mesh.axes) or max(parameter.meta.shape, default=1) == 1:
            return False
        if any(member.operand for member in family.members.values()):
            return True
        # Stage 3 shards a frozen weight too, but not what the forward pass writes, such as batch norm's statistics.
        return self._stage == 3 and parameter.name not in self._writes and is_float(parameter.meta.dtype)

    def _sharded(self, whole: Placement, shape: Sequence[int]) -> Placement:
        """With the axis on a dimension that it divides, if there is one, and the longest of those."""
        ranks = self._mesh.ways([self._axis])

        def merit(dim: int) -> tuple[bool, int]:
            parts = self._mesh.ways(whole.dims[dim])
            return shape[dim] % (parts * ranks) == 0, shape[dim] // parts

        return split_further(whole, max(range(len(shape)), key=merit), (self._axis,))

    def _scatter(self, gradient: SSAValue, sharded: Placement) -> None:
        """From stage 2 on, a whole gradient is not even kept between micro-batches."""
        assert isinstance(gradient, OpResult)
        if self._stage > 1 and (made := self._placements[gradient.op].results[gradient.index]):
            over_micro_batches = tuple(entry for entry in made.partial if entry[0] == MICRO)
            sharded = Placement(sharded.dims, over_micro_batches)
        scatter = insert_after(gradient, partial(add_constraint, dist.reshard, sharded)).owner
        if self._stage == 1 and isinstance(scatter, Operation):
            scatter.attributes[AFTER_ACCUMULATING] = _MARK

    def _scatter_merged(self, merged: Variable, sharded: Placement) -> None:
        """Where gradient merge ran first. Stage 1 scatters the finished sum, and later stages each step's term."""

        def is_accumulating(op: Operation) -> bool:
            return self._roles.get(op) is Role.OPTIMIZE or is_op(op, dist.shard_tensor, dist.reshard)

        for annotation in _annotations(backward_slice([self._writes[merged.name]], is_accumulating)):
            if self._stage > 1:
                set_call(annotation, annotation.call.with_attributes(placement=sharded))
                continue
            for use in list(annotation.results[0].uses):
                if use.operation.parent is not self._block:
                    _reshard_operand(use.operation, use.index, sharded)

    def _shard_weight(self, weight: Variable, whole: Placement, sharded: Placement) -> None:
        """For what the model reads. Before stage 3 it stays whole, and its new value is gathered."""
        if self._stage == 3:
            self._gather_for_each_pass(constrain(weight, sharded), whole)
            return
        constrain(weight, whole)
        if weight.name not in self._writes:
            return
        write = self._writes[weight.name]
        new = write.operands[0]
        if isinstance(new, OpResult) and isinstance(new.op, IfOp) and UPDATING in new.op.attributes:
            updating_yield = new.op.then_region.block.last_op
            assert updating_yield is not None
            _gather_operand(updating_yield, new.index, sharded, whole)
        else:
            _gather_operand(write, 0, sharded, whole)

    def _gather_for_each_pass(self, shard: SSAValue, whole: Placement) -> None:
        """The backward pass gathers again, so that no whole weight outlives its forward use."""
        readers: dict[Role, list[Operation]] = {}
        for reader in dict.fromkeys(use.operation for use in shard.uses):
            role = self._roles.get(self._outermost(reader), Role.OPTIMIZE)
            if role is Role.OPTIMIZE:
                continue
            if is_op(reader, pd.cast):  # the shard is cast, so that 16 bits travel and no whole cast is saved
                self._gather_for_each_pass(reader.results[0], whole)
            else:
                readers.setdefault(role, []).append(reader)
        for group in readers.values():
            first = min(map(self._outermost, group), key=self._position.__getitem__)
            with Builder(first):
                gathered = dist.reshard(shard, placement=whole, fresh=True).value
            for reader in group:
                reader.operands = [gathered if operand is shard else operand for operand in reader.operands]

    def _outermost(self, op: Operation) -> Operation:
        return enclosing_op(op, self._block) or op
