"""What to call a value, and which layer an op belongs to. Saved programs give layers to their forward ops only."""

from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.define.definition import pd
from ...dialects.define.dims import flatten
from ...dialects.define.kinds import python_value
from ...dialects.dist.jobs import JobOp
from ...dialects.ir.builder import LAYER_PATH
from ...dialects.ir.control_flow import GroupOp, yielded
from ...dialects.ir.opaque import OpaqueOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_in


class Subject(NamedTuple):
    """A named tensor, in any precision and placement."""

    role: str
    name: str

    def __str__(self) -> str:
        return f"{self.role} {self.name}"


WEIGHT, GRADIENT, INPUT = "weight", "gradient of", "input"
_MOST_JOINED = 4
"""An op that joins more layers than this, such as a global norm, belongs to none."""


def op_name(op: Operation) -> str:
    name = op.paddle_name if isinstance(op, OpaqueOp) else op.name
    return name.removeprefix("pd_op.").removeprefix("dist.")


class Names:
    def __init__(self, block: Block) -> None:
        self.subjects: dict[SSAValue, Subject] = {}
        self.layers: dict[Operation, str] = {}
        self._spreading: dict[SSAValue, tuple[int, str]] = {}
        """The layers that were worked out, which pass on to readers, each with its turn."""
        self._forward: dict[tuple[object, SSAValue], str] = {}
        self._weight_layers: dict[str, str] = {}
        self._inner: dict[SSAValue, SSAValue] = {}
        for turn, op in enumerate(ops_in(block)):
            if isinstance(op, JobOp | GroupOp):
                self._inner.update(zip(op.results, yielded(op.body)))
            elif op.results:
                operands = [self.inner(value) for value in op.operands]
                if isinstance(op, DefinedOp):
                    self._find_subjects(op, operands)
                self._find_layer(op, operands, turn)

    def inner(self, value: SSAValue) -> SSAValue:
        """A job's result is the value that the job yields."""
        while value in self._inner:
            value = self._inner[value]
        return value

    def of(self, value: SSAValue) -> str:
        value = self.inner(value)
        if value in self.subjects:
            return str(self.subjects[value])
        return f"result of {op_name(value.owner)}" if isinstance(value.owner, Operation) else "value of a loop"

    def layer_of(self, value: SSAValue) -> str:
        owner = self.inner(value).owner
        return self.layers.get(owner, "") if isinstance(owner, Operation) else ""

    def _find_subjects(self, op: DefinedOp, operands: list[SSAValue]) -> None:
        subjects, definition = self.subjects, op.DEFINITION
        if definition is pd.parameter or definition is pd.data:
            role = WEIGHT if definition is pd.parameter else "state" if op["persistable"] else INPUT
            subjects[op.results[0]] = Subject(role, op["name"])
        elif definition.forward or definition.in_place:
            named, is_update = op.call.named(operands), definition.forward is None
            for spec, results in zip(definition.results, op.nested_results()):
                source = named.get(definition.overwrites.get(spec.name) or spec.name.removesuffix("_grad"))
                for result, operand in zip(flatten([results]), flatten([source])):
                    if (subject := subjects.get(operand)) and (is_update or subject.role == WEIGHT):
                        subjects[result] = subject if is_update else Subject(GRADIENT, subject.name)
        elif operands and operands[0] in subjects:
            if op.name.startswith("dist.") or is_op(op, pd.cast, pd.assign, pd.depend, pd.add_n):
                subjects[op.results[0]] = subjects[operands[0]]

    def _find_layer(self, op: Operation, operands: list[SSAValue], turn: int) -> None:
        definition = op.DEFINITION if isinstance(op, DefinedOp) else None
        weights = [s.name for value in operands if (s := self.subjects.get(value)) and s.role == WEIGHT]
        if LAYER_PATH in op.attributes:
            layer = self.layers[op] = str(python_value(op.attributes[LAYER_PATH]))
            self._forward.update(((definition, value), layer) for value in (*operands, *op.results))
            for name in weights if op.results[0] not in self.subjects else ():
                self._weight_layers.setdefault(name, layer)
            return
        forward = definition and definition.forward
        twins = (self._forward.get((forward, value)) for value in (operands[::-1] if forward else ()))
        owners = (self._weight_layers.get(name) or name.rpartition(".")[0] for name in weights)
        above = [self._spreading[value] for value in operands if value in self._spreading]
        latest = max(above)[1] if 0 < len({layer for _, layer in above}) <= _MOST_JOINED else ""
        layer = next(filter(None, twins), None) or next(owners, None) or latest
        if layer:
            self.layers[op] = layer
            self._spreading.update(dict.fromkeys(op.results, (turn, layer)))
