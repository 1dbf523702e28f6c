"""Optimizer sharding (ZeRO), as placements: each rank holds a slice of every tensor."""

from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects import func
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue

from ...analysis.dataflow import enclosing_op
from ...analysis.state import state_operands
from ...analysis.training_step import Role, TrainingStep, Update, is_fused_update, source_of, training_step
from ...dialects.define.definition import dist
from ...dialects.dist.attributes import MeshAttr
from ...dialects.dist.placement import MICRO, Mesh, Placement
from ...dialects.dist.program import MESH, mesh_of
from ...dialects.errors import PirkitError, suggest
from ...dialects.interface import Interface, Variable, interface
from ...dialects.ir.builder import Builder
from ...dialects.ir.expansion import expand_all
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import place
from ...dialects.ir.program import ops_in
from ...spmd.annotation.constraints import constrain, insert_after
from ...spmd.propagation.placements import Placements
from ...spmd.propagation.solver import solve
from ..base import Form, Pass, PassType, Phase, Report

AFTER_ACCUMULATING = "after_accumulating"
"""On a gradient's reshard: micro-batches and merged steps are added up first."""


def _sliced(at: Placement, shape: tuple[int, ...], mesh: Mesh, axis: str) -> Placement:
    """Add the axis to the dimension that it cuts most evenly."""
    local, ways = [size // mesh.ways(axes) for size, axes in zip(shape, at.dims)], mesh.ways([axis])
    dim = max(range(len(shape)), key=lambda i: (shape[i] % (mesh.ways(at.dims[i]) * ways) == 0, local[i]))
    return Placement((*at.dims[:dim], (*at.dims[dim], axis), *at.dims[dim + 1 :]))


def _split_axis(function: func.FuncOp, axis: str, degree: int) -> None:
    """Make `axis` one of size `degree`, behind a new axis of replicas."""
    mesh, outer = mesh_of(function), f"{axis}_replicas"
    pairs = zip(mesh.names, mesh.sizes)
    sizes = [
        entry
        for name, size in pairs
        for entry in ([(outer, size // degree), (axis, degree)] if name == axis else [(name, size)])
    ]
    function.attributes[MESH] = MeshAttr(Mesh.of(dict(sizes)))
    for op in ops_in(function.body.block):
        if isinstance(op, DefinedOp) and is_op(op, dist.shard_tensor, dist.reshard):
            at: Placement = op["placement"]
            dims = tuple(tuple(new for name in axes for new in [outer] * (name == axis) + [name]) for axes in at.dims)
            partial = tuple(sorted((*at.partial, *((outer, kind) for name, kind in at.partial if name == axis))))
            op.properties["placement"] = op.DEFINITION.attribute["placement"].kind.encode(Placement(dims, partial))


@dataclass(frozen=True)
class ShardingPass(Pass):
    """Slice the optimizer's state (stage 1), the gradients too (2) and the parameters too (3) over a data axis."""

    name = "auto-parallel-sharding"
    phase, priority, needs, type = Phase.SHARDING, 20, Form.WHOLE, PassType.PARALLEL_OPT

    stage: int = 1
    axis: str | None = None
    """By default, the axis that splits the batch."""
    degree: int | None = None
    """Over how many ranks of that axis each tensor is sliced; by default all."""
    exclude: tuple[str, ...] = ()
    """The names of parameters that stay whole, with their optimizer's state."""

    def choose_axis(self, function: func.FuncOp) -> str:
        mesh, placements = mesh_of(function), {} if self.axis else solve(function)
        inputs = (placements[variable.op].results[0] for variable in interface(function).inputs.values())
        axis = self.axis or next((at.dims[0][0] for at in inputs if at and at.dims and at.dims[0]), "dp")
        if axis not in mesh.names:
            raise PirkitError(f"{self.name}: the mesh {mesh} has no axis {axis!r}{suggest(axis, mesh.names)}")
        if self.degree not in (None, mesh.ways([axis])):
            if self.degree < 1 or mesh.ways([axis]) % self.degree:
                raise PirkitError(
                    f"{self.name}: degree {self.degree} does not divide the {mesh.ways([axis])} ranks of {axis!r}"
                )
            _split_axis(function, axis, self.degree)
        return axis

    def run(self, function: func.FuncOp, report: Report) -> None:
        if self.stage not in (1, 2, 3):
            raise PirkitError(f"{self.name}: stage is {self.stage}, but must be 1, 2 or 3")
        training_step(function, self.name)
        axis = self.choose_axis(function)
        expand_all(function.body.block, is_fused_update)
        step = training_step(function, self.name)
        slicer = _Slicer(self.stage, axis, mesh_of(function), interface(function), step, solve(function))
        for name in self.exclude:
            if name not in slicer.variables.state:
                raise PirkitError(f"{self.name}: there is no parameter {name!r}{suggest(name, slicer.variables.state)}")
        for update in step.updates if slicer.mesh.ways([axis]) > 1 else ():
            source = source_of(update.param)
            if source is None:
                raise PirkitError(
                    f"{place(update.op)}: {self.name}: {update.op.name} does not update a parameter directly"
                )
            if source["name"] not in self.exclude:
                report.count("parameters sliced", slicer.slice(update, slicer.variables.state[source["name"]]))


@dataclass
class _Slicer:
    stage: int
    axis: str
    mesh: Mesh
    variables: Interface
    step: TrainingStep
    placements: Placements

    def slice(self, update: Update, param: Variable) -> bool:
        at, shape = self.placements[param.op].results[0], param.meta.shape
        if at is None or self.axis in at.axes or max(shape, default=1) == 1:
            return False
        sliced = _sliced(at, shape, self.mesh, self.axis)
        for name in state_operands(update.op).values():
            state = self.variables.state[name]
            if state is not param and state.meta.shape == shape and name in self.variables.writes:
                constrain(state, sliced)
        self.scatter(update.raw_grad, sliced)
        value = constrain(param, sliced if self.stage == 3 else at)
        if self.stage == 3:
            self.gather_for_each_pass(value, at)
        elif write := self.variables.writes.get(param.name):
            with Builder(write.op):
                write.op.operands = [dist.reshard(write.op.operands[0], placement=at).value]
        return True

    def scatter(self, gradient: SSAValue, sliced: Placement) -> None:
        """From stage 2 on, a whole gradient is not even kept between micro-batches."""
        made = self.placements[gradient.owner].results[gradient.index]  # pyright: ignore
        if self.stage > 1 and made:
            sliced = Placement(sliced.dims, tuple(entry for entry in made.partial if entry[0] == MICRO))
        placed = insert_after(gradient, lambda x: dist.reshard(x, placement=sliced))
        if self.stage == 1 and isinstance(placed.owner, Operation):
            placed.owner.attributes[AFTER_ACCUMULATING] = UnitAttr()

    def gather_for_each_pass(self, value: SSAValue, at: Placement) -> None:
        """Backward gathers again, so that no whole parameter outlives its forward use."""
        block, order, roles = self.step.block, self.order, self.step.roles
        readers: dict[Role, list[tuple[int, Operation, Operation]]] = {}
        for use in value.uses:
            top = enclosing_op(use.operation, block)
            if top is not None and roles.get(top, Role.OPTIMIZE) is not Role.OPTIMIZE:
                readers.setdefault(roles[top], []).append((order[top], top, use.operation))
        for group in readers.values():
            with Builder(min(group, key=lambda entry: entry[0])[1]):
                whole = dist.reshard(value, placement=at, fresh=True).value
            for _, _, reader in group:
                reader.operands = [whole if operand is value else operand for operand in reader.operands]

    @cached_property
    def order(self) -> dict[Operation, int]:
        return {op: index for index, op in enumerate(self.step.roles)}
