"""Drop activations after the forward pass, and compute them again when the backward pass needs them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation, OpResult, SSAValue

from ...analysis.dataflow import backward_slice, data_read, forward_slice, values_read
from ...analysis.dead_code import dead_ops
from ...analysis.training_step import Role, Roles, is_grad_op, roles_of
from ...dialects.define.definition import pd
from ...dialects.define.kinds import INT32, python_value
from ...dialects.errors import PirkitError
from ...dialects.interface import named_ops
from ...dialects.ir.builder import Builder
from ...dialects.ir.dataflow import with_inner_ops
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import place
from ...dialects.ir.xdsl_internals import operands_of, replace_operands
from ...dialects.types import is_float, meta_of_type
from ..base import Form, Pass, PassType, Report
from .segments import BACKWARD_ID, FORWARD_ID, Forward, Refinement

_EXTREMES = "max min amax amin pool2d pool3d lp_pool2d p_norm dist median nanmedian put_along_axis segment_pool"
_COMPARING = {f"pd_op.{name}_grad" for name in _EXTREMES.split()}
"""These find the elements that won by comparing the operand with the result."""


class _Cloner:
    """Clones each op as late as it can. Random ops are keyed and state is written once, so a clone is exact.

    It may still be split otherwise than its original, and then differs in rounding.
    """

    def __init__(self, roles: Roles, segments: Mapping[int, Sequence[Operation]], on_inputs: set[Operation]) -> None:
        self.clones = 0
        self._roles = roles
        self._position = {op: index for index, op in enumerate(roles)}
        self._segment: dict[object, int] = {op: number for number, ops in segments.items() for op in ops}
        self._copies: dict[SSAValue, SSAValue] = {}
        self._gates: dict[tuple[int, SSAValue], SSAValue] = {}
        pure = [op for op in self._segment if isinstance(op, DefinedOp) and not op.DEFINITION.effect]
        # The coordinates from `nonzero` are kept: they are few, and decide the shapes of what is kept too.
        self._dropped: set[SSAValue] = {value for op in pure if not is_op(op, pd.nonzero) for value in op.results}
        self._on_inputs = on_inputs

    def keep(self, ops: Sequence[Operation]) -> None:
        self._dropped.difference_update(value for op in ops for value in op.results)

    def run(self) -> None:
        self._keep_checkpoints()
        gradients: set[SSAValue] = set()
        for op in [op for op, role in self._roles.items() if role is Role.BACKWARD]:
            incoming = next((value for value in values_read(op) if value in gradients), None)
            if incoming is not None or is_grad_op(op):
                gradients.update(value for value in op.results if meta_of_type(value.type))
            for missing in self._missing(op):
                self._clone(missing, op, incoming)
            for reader in with_inner_ops(op):
                replace_operands(reader, self._copies)
            if isinstance(op, DefinedOp) and op.name in _COMPARING:
                self._renew_result(op)

    def _keep_checkpoints(self) -> None:
        """They are the values that leave a segment."""
        for op, role in self._roles.items():
            if role is not Role.BACKWARD and not self._dropped.isdisjoint(values_read(op)):
                here = self._segment.get(op)
                self._dropped -= {value for value in data_read(op) if self._segment.get(value.owner) != here}

    def _recomputed(self, values: Sequence[SSAValue]) -> list[SSAValue]:
        return [self._copies.get(value, value) for value in values]

    def _renew_result(self, grad_op: DefinedOp) -> None:
        """A kept result need not equal any element of a recomputed operand, so it is computed again from that."""
        for kept in dict.fromkeys(value.owner for value in data_read(grad_op)):
            if not isinstance(kept, DefinedOp) or kept not in self._roles:
                continue
            if kept.DEFINITION is not grad_op.DEFINITION.forward:
                continue
            compared = [value for value in kept.operands if self._copies.get(value) in grad_op.operands]
            if compared:
                made = self._copy(kept, self._segment[compared[0].owner], grad_op, self._recomputed(kept.operands))
                renewed = dict[SSAValue, SSAValue](zip(kept.results, made.results))
                grad_op.operands = [renewed.get(value, value) for value in grad_op.operands]

    def _missing(self, reader: Operation) -> list[Operation]:
        """The ops to clone before the reader can run, in order."""

        def makers_of_dropped(op: Operation) -> list[Operation]:
            needed = [value for value in data_read(op) if value in self._dropped and value not in self._copies]
            return [value.op for value in needed if isinstance(value, OpResult)]

        missing = backward_slice(makers_of_dropped(reader), producers_of=makers_of_dropped)
        return sorted(missing, key=self._position.__getitem__)

    def _copy(self, op: Operation, number: int, reader: Operation, operands: Sequence[SSAValue]) -> Operation:
        assert isinstance(op, DefinedOp)
        attributes = {key: value for key, value in op.attributes.items() if key != FORWARD_ID}
        attributes[BACKWARD_ID] = INT32.encode(number)
        if "op_role" in attributes:
            attributes["op_role"] = INT32.encode(Role.BACKWARD.value)
        made = op.from_call(op.call, operands, op.result_types, op.result_sizes, attributes, op.location)
        Builder(reader).insert(made)
        self.clones += 1
        return made

    def _clone(self, op: Operation, reader: Operation, incoming: SSAValue | None) -> None:
        number = self._segment[op]
        operands = self._recomputed(operands_of(op))
        checkpoints = {value for value in data_read(op) if value not in self._copies}
        with Builder(reader):
            operands = [self._gated(value, number, incoming) if value in checkpoints else value for value in operands]
        made = self._copy(op, number, reader, operands)
        op.attributes[FORWARD_ID] = INT32.encode(number)
        self._copies.update((old, new) for old, new in zip(op.results, made.results) if old in self._dropped)

    def _gated(self, value: SSAValue, number: int, incoming: SSAValue | None) -> SSAValue:
        """A checkpoint waits for a gradient, so that no pass or executor merges the clones or runs them early."""
        key = (number, value)
        if key not in self._gates and incoming is not None and self._is_activation(value):
            self._gates[key] = pd.depend(value, [incoming]).value
        return self._gates.get(key, value)

    def _is_activation(self, value: SSAValue) -> bool:
        tensor = meta_of_type(value.type)
        varies = value.owner in self._on_inputs or value.owner in self._segment
        return varies and tensor is not None and is_float(tensor.dtype)


@dataclass(frozen=True)
class RecomputePass(Pass):
    """Recompute segments of the forward pass, instead of keeping their activations."""

    name = "auto-parallel-recompute"
    priority = 100
    needs = Form.WHOLE
    type = PassType.CALC_OPT
    tolerance = 0

    segments: tuple[str, ...] = ()
    """A glob over parameter names for each segment. By default Paddle's marks decide, or else the sizes."""
    no_recompute_segments: tuple[int, ...] = ()
    sr: int = 0
    """How many leading chunks are left alone; segments, if the ops have no `chunk_id`."""
    refined_ops_patterns: tuple[dict[str, Any], ...] = ()

    def run(self, function: func.FuncOp, report: Report) -> None:
        try:
            self._recompute(function, report)
        except PirkitError as error:
            raise PirkitError(f"{place(function)}: {self.name}: {error}") from None

    def _recompute(self, function: func.FuncOp, report: Report) -> None:
        roles = roles_of(function)
        if not any(map(is_grad_op, roles)):
            raise PirkitError("the program has no backward pass")
        if any(BACKWARD_ID in op.attributes for op in roles):
            raise PirkitError("the program already recomputes")
        dead = dead_ops(function.body.block)
        if any(is_grad_op(op) and op not in dead for op in roles):  # or else its gradients are yet to be fetched
            roles = {op: role for op, role in roles.items() if op not in dead}
        named = named_ops(function)
        segments = self._chosen(Forward(roles), list(named.state))
        cloner = _Cloner(roles, segments, on_inputs=forward_slice(function.body.block, named.inputs.values()))
        for refinement in map(Refinement, self.refined_ops_patterns):
            kept = [op for ops in segments.values() for op in refinement.kept(ops)]
            if not kept and refinement.most:
                raise PirkitError(f"refined_ops_patterns: no segment has the chain {', '.join(refinement.names)}")
            cloner.keep(kept)
        cloner.run()
        report.count("segments", len(segments) if cloner.clones else 0)
        report.count("ops recomputed", cloner.clones)

    def _chosen(self, forward: Forward, state: Sequence[str]) -> dict[int, list[Operation]]:
        if self.segments:
            found = dict(enumerate(forward.around(self.segments, state)))
        else:
            found = forward.marked() or dict(enumerate(forward.automatic()))
        if self.sr < 0:
            raise PirkitError(f"sr is {self.sr}, but cannot be negative")
        for index in self.no_recompute_segments:
            if not 0 <= index < len(found):
                raise PirkitError(f"no_recompute_segments names segment {index}, but there are {len(found)}")

        def chunk(index: int, op: Operation) -> int:
            own = python_value(op.attributes["chunk_id"]) if "chunk_id" in op.attributes else -1
            return own if own >= 0 else index

        return {
            number: ops
            for index, (number, ops) in enumerate(found.items())
            if index not in self.no_recompute_segments and chunk(index, ops[0]) >= self.sr
        }


@dataclass(frozen=True)
class AutoParallelRecomputePIRPass(RecomputePass):
    """The same as auto-parallel-recompute."""

    name = "auto-parallel-recompute-pir"
    conflicts = (RecomputePass.name,)
