"""How coarsely a program rounds, and which of its state is alike."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..dialects.define.definition import pd
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.ps.job import interface_of
from ..dialects.types import Meta, is_float, meta_of_type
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


def makes_choices(module: ModuleOp) -> bool:
    """Whether an op ranks floats, and gives indices or a number of things."""
    for op in module.walk():
        if isinstance(op, DefinedOp) and not is_op(op, pd.cast) and (results := _tensors(op.results)):
            read = [tensor for index, tensor in enumerate(op.call.metas) if index not in op.call.shape_only]
            gives_indices = any(tensor.dtype.kind == "i" for tensor in results)
            is_random = bool(op.DEFINITION.random_keys)
            if gives_indices and not is_random and read and is_float(read[0].dtype) and not op.DEFINITION.in_place:
                return True
    return False


def _tensors(results: Sequence[SSAValue]) -> list[Meta]:
    return [tensor for result in results if result.first_use and (tensor := meta_of_type(result.type))]


def kinds_of_state(module: ModuleOp) -> dict[str, str]:
    """State is of one kind if ops that update it read it as the same operand, such as `moment1`."""
    kinds: dict[str, str] = {}
    for name, variable in interface_of(module).state.items():
        operands = [operand for op, operand in readers_of(variable.value) if op.DEFINITION.in_place]
        kinds[STATE + name] = min(operands, default=name)
    return kinds
