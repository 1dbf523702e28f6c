"""What to call a value, and which layer an op belongs to. Saved programs give layers to their forward ops only."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.caching import CACHE_SIZE
from ...dialects.define.call import Call, nest_results
from ...dialects.define.definition import pd
from ...dialects.define.dims import flatten
from ...dialects.define.kinds import python_value
from ...dialects.dist.jobs import JobOp
from ...dialects.ir.builder import LAYER_PATH
from ...dialects.ir.control_flow import GroupOp, yielded
from ...dialects.ir.opaque import OpaqueOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_in
from ...dialects.ir.xdsl_internals import operands_of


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
        self._spreading: dict[object, tuple[int, str]] = {}
        """The layers that were worked out, which pass on to readers, each with its turn."""
        self._forward: dict[tuple[object, SSAValue], str] = {}
        self._weight_layers: dict[str, str] = {}
        self._inner: dict[SSAValue, SSAValue] = {}
        for turn, op in enumerate(ops_in(block)):
            if op.regions and isinstance(op, JobOp | GroupOp):
                self._inner.update(zip(op.results, yielded(op.body)))
            elif op.results:
                operands = operands_of(op)
                if self._inner and not self._inner.keys().isdisjoint(operands):
                    operands = tuple(map(self.inner, operands))
                if isinstance(op, DefinedOp):
                    self._find_subjects(op, operands)
                if LAYER_PATH in op.attributes:
                    self._note_layer(op, operands)
                elif operands:
                    self._infer_layer(op, operands, turn)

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

    def _find_subjects(self, op: DefinedOp, operands: Sequence[SSAValue]) -> None:
        subjects, definition = self.subjects, op.DEFINITION
        if not operands:
            if definition.is_named:
                attributes = op.call.attributes
                role = WEIGHT if definition is pd.parameter else "state" if attributes["persistable"] else INPUT
                for result in op.results:
                    subjects[result] = Subject(role, attributes["name"])
        elif definition.forward or definition.in_place:
            results = tuple(op.results)
            for result, operand in _sources(op.call, op.result_sizes):
                subject = subjects.get(operands[operand])
                if subject and definition.forward is None:
                    subjects[results[result]] = subject
                elif subject and subject.role == WEIGHT:
                    subjects[results[result]] = Subject(GRADIENT, subject.name)
        elif operands[0] in subjects:
            if op.name.startswith("dist.") or is_op(op, pd.cast, pd.assign, pd.depend, pd.add_n):
                subjects[op.results[0]] = subjects[operands[0]]

    def _weights(self, operands: Sequence[SSAValue]) -> list[str]:
        names: list[str] = []
        for value in operands:
            subject = self.subjects.get(value)
            if subject and subject.role == WEIGHT:
                names.append(subject.name)
        return names

    def _note_layer(self, op: Operation, operands: Sequence[SSAValue]) -> None:
        definition = op.DEFINITION if isinstance(op, DefinedOp) else None
        layer = self.layers[op] = str(python_value(op.attributes[LAYER_PATH]))
        self._forward.update(((definition, value), layer) for value in (*operands, *op.results))
        for name in self._weights(operands) if op.results[0] not in self.subjects else ():
            self._weight_layers.setdefault(name, layer)

    def _infer_layer(self, op: Operation, operands: Sequence[SSAValue], turn: int) -> None:
        layer = self._layer_of_forward_op(op, operands) if self._forward else ""
        if not layer and (weights := self._weights(operands)):
            layer = self._weight_layers.get(weights[0]) or weights[0].rpartition(".")[0]
        if layer := layer or self._latest_layer(operands):
            self.layers[op] = layer
            self._spreading[op] = (turn, layer)

    def _latest_layer(self, operands: Sequence[SSAValue]) -> str:
        latest_turn, latest = -1, ""
        joined: set[str] = set()
        for value in operands:
            if value.owner in self._spreading:
                turn, layer = self._spreading[value.owner]
                joined.add(layer)
                if turn > latest_turn:
                    latest_turn, latest = turn, layer
        return latest if len(joined) <= _MOST_JOINED else ""

    def _layer_of_forward_op(self, op: Operation, operands: Sequence[SSAValue]) -> str:
        forward = op.DEFINITION.forward if isinstance(op, DefinedOp) else None
        layers = [self._forward.get((forward, value)) for value in reversed(operands)] if forward else ()
        return next(filter(None, layers), "")


@lru_cache(maxsize=CACHE_SIZE)
def _sources(call: Call, result_sizes: tuple[int, ...]) -> list[tuple[int, int]]:
    """Each result of a grad op or an update, with the operand whose gradient or new value it is."""
    operands = call.named(range(call.operand_count))
    results = nest_results(call.op, result_sizes, range(sum(result_sizes)))
    pairs: list[tuple[int, int]] = []
    for spec, entry in zip(call.op.results, results):
        source = operands.get(call.op.overwrites.get(spec.name) or spec.name.removesuffix("_grad"))
        if source is not None:
            pairs += zip(flatten([entry]), flatten([source]))
    return pairs
