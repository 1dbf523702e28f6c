"""Which values are the same in every run: constants, state that nothing writes, and what follows from those alone."""

from functools import cached_property

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ..dialects.define.definition import pd
from ..dialects.interface import is_state
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.pd_op.collectives import RING_OPS


def is_function_of_operands(op: object) -> bool:
    """Whether the op gives equal results for equal operands, on any rank and in any step."""
    if not isinstance(op, DefinedOp):
        return False
    definition = op.DEFINITION
    if definition.effect or not definition.name.startswith("pd_op.") or is_op(op, *RING_OPS):
        return False
    return not any(spec.is_random_key for spec in definition.attributes)


class Weights:
    """`value in weights`, for the function around an op. Answers are worked out on demand, for new values too."""

    def __init__(self, within: Operation) -> None:
        while not isinstance(within, func.FuncOp) and (parent := within.parent_op()) is not None:
            within = parent
        self._function = within
        self._known: dict[object, bool] = {}

    @cached_property
    def _written(self) -> set[str]:
        writes = (op for op in self._function.walk() if isinstance(op, DefinedOp) and op.DEFINITION is pd.write_back)
        return {op["name"] for op in writes}

    def __contains__(self, value: SSAValue) -> bool:
        waiting = [value.owner]
        while waiting:
            op = waiting[-1]
            if op in self._known:
                waiting.pop()
            elif not isinstance(op, DefinedOp) or not is_function_of_operands(op):
                self._known[op] = isinstance(op, DefinedOp) and is_state(op) and op["name"] not in self._written
            elif unknown := [operand.owner for operand in op.operands if operand.owner not in self._known]:
                waiting += unknown
            else:
                self._known[op] = all(self._known[operand.owner] for operand in op.operands)
        return self._known[value.owner]
