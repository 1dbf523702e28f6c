"""How coarsely a program rounds, and which of its state is alike."""

from xdsl.dialects.builtin import ModuleOp

from ..dialects.ps.job import interface_of
from ..dialects.types import meta_of_type
from ..runtime.comparison import ROUNDING
from .outcomes import STATE
from .samples import readers_of

COARSE = 100.0
"""The least tolerance of a pass that lowers precision."""
HALF_TOLERANCES = {"float16": 200.0, "bfloat16": 800.0}
"""2% and 8% of a tensor's largest value."""


def tolerance_of(module: ModuleOp) -> float:
    """A float32 loss is no better than the 16-bit ops behind it."""
    tensors = {meta_of_type(result.type) for op in module.walk() for result in op.results}
    return max((HALF_TOLERANCES.get(tensor.dtype.name, ROUNDING) for tensor in tensors if tensor), default=ROUNDING)


def kinds_of_state(module: ModuleOp) -> dict[str, str]:
    """State is of one kind if ops that update it read it as the same operand, such as `moment1`."""
    kinds: dict[str, str] = {}
    for name, variable in interface_of(module).state.items():
        operands = [operand for op, operand in readers_of(variable.value) if op.DEFINITION.in_place]
        kinds[STATE + name] = min(operands, default=name)
    return kinds
