"""Each collective and transfer, with its bytes, its layer and the reason for it."""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.ir import BlockArgument, Operation, SSAValue

from ...analysis.cost.sizes import bytes_of
from ...analysis.cost.traffic import Message
from ...dialects.define.definition import dist, pd
from ...dialects.ir.control_flow import IfOp, WhileOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import place
from ...spmd.lowering.reasons import Reason, reasons_of
from .lineage import PROGRAM, Lineage
from .names import WEIGHT, Names, op_name

GATHERED_WEIGHT, FALLBACK = "gathered weight", "replicated fallback"
_LOWERING = "spmd-lower"


def _outer_value(reason: Reason, lineage: Lineage) -> SSAValue:
    """An argument of an op's body stands for the op's operand."""
    value, op = reason.value, reason.op
    if isinstance(value, BlockArgument) and isinstance(op, DefinedOp) and op in lineage.nodes:
        if op.call.body is not None and value.block is op.call.body.block:
            return lineage.nodes[op].operands[value.index]
    return value


def _purpose(reader: Operation, lineage: Lineage) -> str:
    if isinstance(reader, DefinedOp) and is_op(reader, pd.fetch, pd.write_back):
        return f"to {'fetch' if is_op(reader, pd.fetch) else 'store'} {reader['name']}"
    if is_op(reader, dist.reshard, dist.shard_tensor):
        return f"as {lineage.authors.get(reader, PROGRAM)} asks"
    return f"for {op_name(reader)}"


def _explained(reason: Reason, lineage: Lineage, gathers: bool) -> dict[str, Any]:
    value, reader, names = _outer_value(reason, lineage), reason.op, lineage.names
    if value.owner is reader and not is_op(reader, dist.reshard):  # a sum, finished where it is made
        reader = lineage.first_reader(value, reason.target) or reader
    is_own, subject = value in lineage.ids, names.subjects.get(value)
    is_asked = is_op(reader, dist.reshard, dist.shard_tensor, pd.write_back)
    is_weight = subject is not None and subject.role == WEIGHT
    surprise = None
    if gathers and not is_asked:
        surprise = FALLBACK if reason.is_fallback else GATHERED_WEIGHT if is_weight else None
    return {
        "what": names.of(value) if is_own else f"a value within {op_name(reason.op)}",
        "value": lineage.ids.get(value),
        "from": str(reason.source),
        "to": str(reason.target),
        "why": _purpose(reader, lineage) + ", which cannot take it split" * (surprise == FALLBACK),
        "layer": names.layers.get(reason.op) or names.layer_of(value),
        "surprise": surprise,
    }


def _context(op: Operation | None) -> str | None:
    found = None
    while op is not None and found != "loop":
        found = "loop" if isinstance(op, WhileOp) else "branch" if isinstance(op, IfOp) else found
        op = op.parent_op()
    return found


class Explainer:
    """`makers` names the pass that made each collective."""

    def __init__(self, names: Names, lineage: Lineage | None, makers: Mapping[Operation, str]) -> None:
        self.names, self.lineage, self.makers = names, lineage, makers

    def _reasons(self, message: Message, op: Operation, here: Mapping[str, int]) -> Sequence[dict[str, Any]]:
        value, gathers = message.value, message.kind == "all_gather"
        if message.peer is None and self.lineage and reasons_of(op):
            return [_explained(reason, self.lineage, gathers) for reason in reasons_of(op)]
        subject, maker = self.names.subjects.get(value), self.makers.get(op, PROGRAM)
        if message.peer is not None:
            neighbours = {1: "the next stage", -1: "the previous stage"}
            peer = neighbours.get(message.peer - here[message.axes[0]], f"stage {message.peer}")
            why = f"{'for' if message.kind == 'send' else 'from'} {peer}"
        else:
            value = op.operands[0]
            why = {PROGRAM: "already in the program, which does not say why", _LOWERING: "to agree on a dynamic size"}
            why = why.get(maker, f"added by {maker}")
        is_weight = gathers and maker == PROGRAM and subject is not None and subject.role == WEIGHT
        found = {"what": self.names.of(value), "value": None, "from": None, "to": None, "why": why}
        return [
            found | {"layer": self.names.layer_of(message.value), "surprise": GATHERED_WEIGHT if is_weight else None}
        ]

    def row(self, message: Message, here: Mapping[str, int]) -> dict[str, Any]:
        op: Any = self.names.inner(message.value).owner
        tensor, reasons = message.tensor, self._reasons(message, op, here)
        shape, dtype = tensor.spelling if tensor else (None, None)
        is_known = tensor is not None and tensor.is_static
        return {
            "kind": message.kind,
            "axes": list(message.axes),
            "group_size": message.group_size,
            "shape": shape,
            "dtype": dtype,
            "bytes": bytes_of(tensor) if is_known else None,
            "times": message.times,
            "sent": round(message.sent * message.times),
            "overlapped": is_op(op, dist.all_reduce_start),
            "within": None if message.peer is not None else _context(op),
            "layer": reasons[0]["layer"],
            "place": place(op),
            "made_by": self.makers.get(op) if message.peer is None else None,
            "surprise": next((reason["surprise"] for reason in reasons if reason["surprise"]), None),
            "reasons": reasons,
        }
