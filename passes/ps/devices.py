"""Which device each op is on. A device is only a label: it says which rank runs the op."""

from collections.abc import Mapping
from itertools import islice

from xdsl.dialects import func
from xdsl.ir import Operation

from ...analysis.dataflow import backward_slice, producers
from ...analysis.training_step import Role, is_update, roles_of
from ...dialects.define.definition import pd
from ...dialects.define.kinds import TEXT, python_value
from ...dialects.errors import require, suggest
from ...dialects.interface import is_state
from ...dialects.ir.builder import LAYER_PATH
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ps import ops as ps
from ...spmd.annotation.plan import matching
from .editing import name_of, own_ops

DEVICE, CPU = "op_device", "cpu"
_MANY_READERS = 16


def device_of(op: Operation) -> str:
    return str(python_value(op.attributes[DEVICE])) if DEVICE in op.attributes else ""


def is_source(op: Operation) -> bool:
    """An op that any rank can have a copy of."""
    return is_op(op, pd.data, pd.parameter, pd.full, ps.recv, ps.fake_init) and not op.operands


def is_sink(op: Operation) -> bool:
    """An op that goes where its operands are."""
    return is_op(op, pd.fetch, pd.write_back, ps.send, ps.send_barrier)


def _names(op: Operation) -> list[str]:
    layer = [python_value(op.attributes[LAYER_PATH])] if LAYER_PATH in op.attributes else []
    return layer + [name_of(source) for source in producers(op) if is_state(source)]


def _from_globs(forward: list[Operation], globs: Mapping[str, str]) -> dict[Operation, str]:
    found, known = dict[Operation, str](), {name for op in forward for name in _names(op)}
    for glob, label in globs.items():
        names = set(matching(glob, known))
        require(names, f"devices: {glob!r} matches no layer path and no parameter{suggest(glob, known)}")
        for op in (op for op in forward if names.intersection(_names(op))):
            require(found.setdefault(op, label) == label, f"devices: {glob!r} and another glob disagree on {op.name}")
    # An op between two of one device, as an activation between layers, stays there.
    leading_to = {label: backward_slice(op for op in found if found[op] == label) for label in set(found.values())}
    for op in forward:
        labels = {found.get(producer, "") for producer in producers(op) if not is_source(producer)}
        if len(labels) == 1 and op in leading_to.get(label := labels.pop(), ()):
            found.setdefault(op, label)
    return found


def _forward_op(op: Operation, found: Mapping[Operation, str]) -> Operation | None:
    """The op that a grad op is the gradient of: of its kind, and with the most values in common."""
    if not isinstance(op, DefinedOp) or op.DEFINITION.forward is None:
        return None
    saved = [value for name, value in op.call.named(op.operands).items() if value and not name.endswith("_grad")]
    values = [x for entry in saved for x in (entry if isinstance(entry, list) else [entry])]
    # Searching the readers of a table that every layer uses would be quadratic.
    rare = [value for value in values if next(islice(value.uses, _MANY_READERS, None), None) is None]
    near = (each for value in rare or values for each in (value.owner, *(use.operation for use in value.uses)))
    alike = [
        each for each in near if isinstance(each, DefinedOp) and each in found and is_op(each, op.DEFINITION.forward)
    ]
    return max(alike, key=lambda each: len({*each.operands, *each.results}.intersection(values)), default=None)


def label_devices(function: func.FuncOp, globs: Mapping[str, str] = {}) -> dict[Operation, str]:
    """If any op has a label, give all one. A forward op without one is on the CPU, a gradient is where its forward op
    is, an update is where its parameter is read, and any other op follows its operands."""
    ops = [op for op in own_ops(function) if not is_source(op) and not is_sink(op)]
    if not globs and not any(map(device_of, ops)):
        return dict.fromkeys(ops, CPU)
    roles = roles_of(function)
    forward = [op for op in ops if roles[op] is Role.FORWARD and not op.name.startswith("dist.")]
    found = {op: device_of(op) for op in ops if device_of(op)} | _from_globs(forward, globs)
    found, is_forward = dict.fromkeys(forward, CPU) | found, set(forward).__contains__
    for op in (op for op in ops if op not in found):
        leaders = [_forward_op(op, found), *producers(op)]
        if is_update(op):
            leaders = [use.operation for use in op.operands[0].uses if is_forward(use.operation)] + leaders
        found[op] = next((found[leader] for leader in leaders if leader in found), CPU)
    for op, label in found.items():
        op.attributes[DEVICE] = TEXT.encode(label)
    return {op: found[op] for op in ops}
