"""Drop activations after the forward pass, and compute them again when the backward pass needs them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...analysis.dataflow import data_read, values_read
from ...analysis.dead_code import dead_ops
from ...analysis.training_step import Role, analyse, is_grad_op, source_of
from ...dialects.define.definition import pd
from ...dialects.define.kinds import INT32, python_value
from ...dialects.errors import PirkitError
from ...dialects.interface import interface
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import place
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

    def __init__(self, roles: Mapping[Operation, Role], segments: Mapping[int, Sequence[Operation]]) -> None:
        self.roles, self.order = roles, {op: index for index, op in enumerate(roles)}
        self.segment = {op: number for number, ops in segments.items() for op in ops}
        self.copies: dict[SSAValue, SSAValue] = {}
        self.gates: dict[tuple[int, SSAValue], SSAValue] = {}
        self.dropped = {
            value
            for op in self.segment
            # The coordinates from `nonzero` are kept: they are few, and decide the shapes of what is kept too.
            if isinstance(op, DefinedOp) and not op.DEFINITION.effect and op.DEFINITION is not pd.nonzero
            for value in op.results
        }
        self.clones = 0

    def keep(self, ops: Sequence[Operation]) -> None:
        self.dropped.difference_update(value for op in ops for value in op.results)

    def run(self) -> None:
        for op, role in self.roles.items():
            if role is not Role.BACKWARD:  # what leaves a segment is a checkpoint
                leaving = (v for v in data_read(op) if self.segment.get(v.owner) != self.segment.get(op))  # pyright: ignore
                self.dropped.difference_update(leaving)
        gradients: set[SSAValue] = set()
        for op in (op for op, role in self.roles.items() if role is Role.BACKWARD):
            incoming = [value for value in values_read(op) if value in gradients][:1]
            if incoming or is_grad_op(op):
                gradients.update(value for value in op.results if meta_of_type(value.type))
            for missing in self.missing(op):
                self.clone(missing, op, incoming)
            for reader in op.walk():
                if any(value in self.copies for value in reader.operands):
                    reader.operands = [self.copies.get(value, value) for value in reader.operands]
            if op.name in _COMPARING:
                self.renew_result(op)

    def renew_result(self, gradient: Operation) -> None:
        """A kept result need not equal any element of a recomputed operand, so it is computed again from that."""
        assert isinstance(gradient, DefinedOp)
        for kept in dict.fromkeys(value.owner for value in data_read(gradient)):
            if isinstance(kept, DefinedOp) and kept.DEFINITION is gradient.DEFINITION.forward and kept in self.roles:
                if any(self.copies.get(value) in gradient.operands for value in kept.operands):
                    number = next(self.segment[v.owner] for v in kept.operands if v in self.copies)  # pyright: ignore
                    made = self.copy(kept, number, gradient, [self.copies.get(v, v) for v in kept.operands])
                    renewed = dict[SSAValue, SSAValue](zip(kept.results, made.results))
                    gradient.operands = [renewed.get(value, value) for value in gradient.operands]

    def missing(self, reader: Operation) -> list[Operation]:
        found, waiting = set[Operation](), [reader]
        while waiting:
            for value in data_read(waiting.pop()):
                owner = value.owner
                if value in self.dropped and value not in self.copies and isinstance(owner, Operation):
                    if owner not in found:
                        found.add(owner)
                        waiting.append(owner)
        return sorted(found, key=self.order.__getitem__)

    def copy(self, op: DefinedOp, number: int, reader: Operation, operands: Sequence[SSAValue]) -> Operation:
        attributes = {key: value for key, value in op.attributes.items() if key != FORWARD_ID}
        attributes[BACKWARD_ID] = INT32.encode(number)
        if "op_role" in attributes:
            attributes["op_role"] = INT32.encode(Role.BACKWARD.value)
        made = op.from_call(op.call, operands, op.result_types, op.result_sizes, attributes, op.location)
        Builder(reader).insert(made)
        self.clones += 1
        return made

    def clone(self, op: Operation, reader: Operation, incoming: list[SSAValue]) -> None:
        assert isinstance(op, DefinedOp)
        number, read = self.segment[op], list(data_read(op))
        with Builder(reader):
            operands = [
                self.copies.get(v) or (self.gated(v, number, incoming) if v in read else v) for v in op.operands
            ]
        made = self.copy(op, number, reader, operands)
        op.attributes[FORWARD_ID] = INT32.encode(number)
        self.copies.update((old, new) for old, new in zip(op.results, made.results) if old in self.dropped)

    def gated(self, value: SSAValue, number: int, incoming: list[SSAValue]) -> SSAValue:
        """A checkpoint waits for a gradient, so that no pass or executor merges the clones or runs them early."""
        tensor = meta_of_type(value.type)
        if (number, value) not in self.gates and incoming and tensor and is_float(tensor.dtype):
            if value.owner in self.segment or self._is_input(value):
                self.gates[number, value] = pd.depend(value, incoming).value
        return self.gates.get((number, value), value)

    @staticmethod
    def _is_input(value: SSAValue) -> bool:
        source = source_of(value)
        return source is not None and source.DEFINITION is pd.data and not source["persistable"]


@dataclass(frozen=True)
class RecomputePass(Pass):
    """Recompute segments of the forward pass, instead of keeping their activations."""

    name = "auto-parallel-recompute"
    priority, needs, type, tolerance = 100, Form.WHOLE, PassType.CALC_OPT, 0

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
        roles = analyse(function).roles
        if not any(map(is_grad_op, roles)):
            raise PirkitError("the program has no backward pass")
        if any(BACKWARD_ID in op.attributes for op in roles):
            raise PirkitError("the program already recomputes")
        dead = dead_ops(function.body.block)
        if any(is_grad_op(op) and op not in dead for op in roles):  # or else its gradients are yet to be fetched
            roles = {op: role for op, role in roles.items() if op not in dead}
        segments = self._chosen(Forward(roles), list(interface(function).state))
        cloner = _Cloner(roles, segments)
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
