"""A whole program as the planner sees it: the ops that count, their roles and sizes, and the weights."""

from collections.abc import Mapping
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ...analysis.cost.flops import used_results
from ...analysis.cost.kernels import NO_KERNEL, Kernel, kernel_of_call
from ...analysis.cost.sizes import bytes_of
from ...analysis.dataflow import forward_slice
from ...analysis.dead_code import dead_ops
from ...analysis.shapes.facts import specialised
from ...analysis.shapes.ranks import RankShapes
from ...analysis.shapes.shards import Shape
from ...analysis.state import Family, families, raw_gradients
from ...analysis.training_step import Role, analyse
from ...dialects.define.definition import pd
from ...dialects.dist.placement import Mesh
from ...dialects.errors import PirkitError, ShapeError
from ...dialects.interface import interface
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe
from ...dialects.types import Meta, meta_of_type
from ...passes.training.segments import Forward
from ...spmd.annotation.activations import activations_of
from ...spmd.attention import is_attention, sequence_rule
from ...spmd.dynamic.splits import DynamicSplits
from ...spmd.propagation.graph import PLACED_WITHOUT_RULE
from ...spmd.propagation.rule import Rule, rule_for

_ByName = Mapping[str, list[SSAValue]]


class Weight(NamedTuple):
    """A parameter, with the bytes of the whole tensors that it brings."""

    name: str
    value: SSAValue
    bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    """Of the rest of its family: the master copy and the moments."""
    outputs: list[SSAValue]
    """The results of the forward ops in which it meets an input's data."""
    is_table: bool
    """It is a constant that the layers share, such as a mask, though it is stored as a parameter."""


def _refuse_input_sizes(op: Operation, error: ShapeError) -> None:
    if isinstance(op.parent_op(), func.FuncOp):
        raise PirkitError(f"{describe(op)}: the sizes of the inputs do not fit: {error}") from None


class Model:
    """`shapes` are those of the dynamic inputs."""

    def __init__(self, function: func.FuncOp, shapes: Mapping[str, Shape]) -> None:
        block = function.body.block
        dead = dead_ops(block)
        self.step = analyse(function)
        self.roles = {op: role for op, role in self.step.roles.items() if op not in dead and op.results}
        self.variables = interface(function)
        self.forward = Forward(self.roles)
        self.on_inputs = forward_slice(block, [variable.op for variable in self.variables.inputs.values()])
        self.trains = bool(self.step.updates)
        self.has_backward = Role.BACKWARD in self.roles.values()
        self._sizes = RankShapes(block, Mesh(), shapes, on_misfit=_refuse_input_sizes) if shapes else None
        self.rules = self._rules(DynamicSplits(block, dead))

        family_of = families(function)
        gradients = raw_gradients(self.step, family_of)
        self.weights = self._weights(activations_of(function), family_of, gradients)
        self.weight_gradients = self._before_reduction([value for own in gradients.values() for value in own])
        """A weight's gradient, and the terms and casts of which it is made."""
        in_families = sum(weight.bytes + weight.optimizer_bytes for weight in self.weights)
        self.state_bytes = sum(self.bytes(variable.value) for variable in self.variables.state.values())
        self.other_state_bytes = self.state_bytes - in_families

    def tensor(self, value: SSAValue) -> Meta | None:
        return self._sizes.of(value, {}).tensor if self._sizes else meta_of_type(value.type)

    def shape(self, value: SSAValue) -> tuple[int, ...]:
        tensor = self.tensor(value)
        return tensor.shape if tensor else ()

    def bytes(self, value: SSAValue) -> int:
        return bytes_of(self.tensor(value))

    def kernel(self, op: Operation) -> Kernel:
        """As in the report, a loop counts as one iteration, and an `if` as its costlier branch."""
        if not isinstance(op, DefinedOp):
            blocks = (block for region in op.regions for block in region.blocks)
            return max(map(self._kernel_of_block, blocks), default=NO_KERNEL)
        try:
            call = op.call
            if self._sizes:
                call = specialised(call, tuple(self._sizes.of(value, {}) for value in op.operands))
            return kernel_of_call(call, tuple(map(self.tensor, op.results)), used_results(op))
        except ShapeError:
            return NO_KERNEL

    def _kernel_of_block(self, block: Block) -> Kernel:
        kernels = list(map(self.kernel, block.ops))
        flops, moved = sum(kernel.flops for kernel in kernels), sum(kernel.bytes for kernel in kernels)
        return Kernel(flops, moved, sum(kernel.launches for kernel in kernels))

    def flops(self, op: Operation | Block) -> float:
        return self.kernel(op).flops if isinstance(op, Operation) else 0

    def _rules(self, dynamic: DynamicSplits) -> dict[Operation, Rule]:
        """The sharding rules that propagation would use."""
        found: dict[Operation, Rule] = {}
        for op in self.roles:
            if isinstance(op, DefinedOp) and op.DEFINITION not in PLACED_WITHOUT_RULE:
                over_sequence = sequence_rule(op.call) if is_attention(op.DEFINITION) else None
                if rule := dynamic.rules.get(op) or over_sequence or rule_for(op.call):
                    found[op] = rule
        return found

    def _weights(self, outputs: _ByName, family_of: Mapping[str, Family], gradients: _ByName) -> list[Weight]:
        found: list[Weight] = []
        for name, variable in self.variables.state.items():
            if is_op(variable.op, pd.parameter):
                size = self.bytes(variable.value)
                members = family_of[name].members.values() if name in family_of else ()
                rest = sum(self.bytes(member.variable.value) for member in members if member.variable.name != name)
                gradient = sum(map(self.bytes, gradients.get(name, ())))
                own = outputs.get(name, [])
                is_frozen = self.trains and not gradient
                is_matrix = any(self.flops(value.owner) or is_op(value.owner, pd.embedding) for value in own)
                is_table = not is_matrix and (is_frozen or len(own) > 2)
                found.append(Weight(name, variable.value, size, gradient, rest, own, is_table))
        return found

    def _before_reduction(self, gradients: list[SSAValue]) -> set[SSAValue]:
        carrying = (pd.add_n, pd.add, pd.cast, pd.scale, pd.transpose, pd.reshape, pd.reshape_grad, pd.assign)
        found = set(gradients)
        for value in gradients:
            op = value.owner
            if isinstance(op, Operation) and is_op(op, *carrying):
                terms = [term for term in op.operands if self.step.is_gradient(term) and term not in found]
                found.update(terms)
                gradients += terms
        return found
