"""What is worked out once for all ranks, before each gets its program in ops that Paddle has."""

from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any, NoReturn

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ....analysis.dead_code import remove_dead_code
from ....analysis.replicas import varying_axes
from ....analysis.shapes.ranks import RankShapes
from ....dialects.define.targets import CPU
from ....dialects.dist.jobs import is_pipelined
from ....dialects.dist.pipeline import is_accumulation
from ....dialects.dist.placement import Mesh
from ....dialects.dist.program import is_local, mesh_of, on_whole_mesh
from ....dialects.errors import PirkitError, ShapeError
from ....dialects.ir.expansion import expand_all
from ....dialects.ir.operation import DefinedOp, is_op
from ....dialects.ir.places import describe
from ....dialects.ir.program import main_function, ops_in
from ....dialects.pd_op.collectives import RING_OPS
from ..legalise import lacks_quotient, legalise
from ..notes import dropped_effects
from . import collectives as spelled
from .inlined import InlinedPipeline, scope_of
from .random import draws, repeated_keys, seeding_refusal


def nested_ops(op: Operation) -> Iterable[Operation]:
    return (inner for region in op.regions for block in region.blocks for inner in ops_in(block))


def refuse(op: Operation, error: ShapeError) -> NoReturn:
    raise PirkitError(f"{describe(op)}: cannot be written for Paddle: {error}") from None


def _sends(op: Operation) -> bool:
    is_collective = isinstance(op, DefinedOp) and op.DEFINITION in spelled.SPELLINGS and op["over"].size > 1
    return is_collective and not is_accumulation(op)


def _pairs(op: Any) -> Any:
    return op.call.attributes.get("to") if _sends(op) else None


def needs_resolving(op: Operation) -> bool:
    """Whether the op must be specialised even in a program for one rank."""
    attributes = op.call.attributes if isinstance(op, DefinedOp) else {}
    is_shard = "key" in attributes and attributes.get("offset", ()) != ()
    is_fused = isinstance(op, DefinedOp) and op.DEFINITION.is_fused
    is_respelled = is_fused or bool(attributes.get("allow_zero")) or lacks_quotient(op)
    return op.name.startswith("dist.") or is_shard or is_respelled


class Exporter:
    """With `is_shared`, a program reads its rank's position when it runs, so ranks with equal shapes share it."""

    def __init__(self, program: ModuleOp | func.FuncOp, target: str | None = CPU, is_shared: bool = False) -> None:
        function = main_function(program) if isinstance(program, ModuleOp) else program
        if function.body.block.args:
            raise PirkitError(f"{describe(function)}: Paddle's inputs are pd_op.data ops, not function arguments")
        self.mesh, self.on_gpu = mesh_of(function) if is_local(function) else Mesh(), target not in (None, CPU)
        self.location = (function.parent_op() or function).location
        self.is_shared = is_shared
        self.notes = dropped_effects(function)
        function = on_whole_mesh(function)
        self.block = function.body.block
        self.pipeline = InlinedPipeline(function) if is_pipelined(function) else None
        stage_axis = self.pipeline and self.pipeline.axis
        self.stage_mesh = self.mesh.along(axis for axis in self.mesh.names if axis != stage_axis)
        """The ranks that run the same ops."""
        self.notes += legalise(self.block, target, seeding_refusal(self.block, self.mesh), scope_of)
        expand_all(self.block, self._expands, scope_of)
        remove_dead_code(self.block)
        for op in ops_in(self.block) if self.mesh.size > 1 else ():
            if is_op(op, *RING_OPS) or "ring_id" in op.attributes:
                raise PirkitError(f"{describe(op)}: its ring_id belongs to another job, so it cannot be split again")
        self.shapes = RankShapes(self.block, self.mesh, with_offsets=not is_shared, on_misfit=refuse)
        self.group_of = cache(self.mesh.group)
        self.coordinates_of = cache(self.mesh.coordinates)
        self.repeated = repeated_keys(self.block)
        self.carrier = self.reach(ops_in(self.block))
        """The group that holds all others: on CPU, each rank's only ring."""
        families = [(self.reach([op, *nested_ops(op)]), _pairs(op)) for op in ops_in(self.block) if self.on_gpu]
        self.families = {key: index for index, key in enumerate(dict.fromkeys([(self.carrier, None), *families]))}
        """A number for each way of grouping the ranks, which is the same on all of them."""

    def reach(self, ops: Iterable[Any]) -> Mesh:
        """The smallest group within which the ops communicate."""
        groups = {self.stage_mesh if draws(op) else op["over"] for op in ops if draws(op) or _sends(op)}
        axes = {axis for group in groups for axis in group.names}
        return groups.pop() if len(groups) == 1 else self.mesh.along(axis for axis in self.mesh.names if axis in axes)

    def _expands(self, op: Operation) -> bool:
        is_wanted = op.name.startswith("dist.") or (self.mesh.size > 1 and draws(op))
        return is_wanted and isinstance(op, DefinedOp) and op.call.body is not None

    @cached_property
    def varying(self) -> dict[SSAValue, frozenset[str]]:
        return varying_axes(self.block)
