"""A program with every float in float64, where rounding hides nothing.

At a real learning rate a whole update may be smaller than a weight's last bit, and in 16 bits a wrong gradient may be
within rounding. In float64 both are plain to see, and a pass that only changes precision changes nothing.
"""

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from ..analysis.training_step import is_grad_op, is_update
from ..dialects.define.call import Call
from ..dialects.define.definition import pd
from ..dialects.define.kinds import DTYPE
from ..dialects.errors import ShapeError, require
from ..dialects.ir.builder import Builder
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.types import is_float, meta, meta_of, meta_of_type, to_dtype

DOUBLE = np.dtype("float64")


def widest(dtype: np.dtype) -> np.dtype:
    if not is_float(dtype):
        return dtype
    return np.dtype("complex128") if dtype.kind == "c" else DOUBLE


def in_float64(module: ModuleOp) -> ModuleOp:
    """A copy. An op that takes or gives only narrower floats gets casts around it."""
    copy = module.clone()
    calls = {op: op.call for op in copy.walk() if isinstance(op, DefinedOp)}
    for op in list(copy.walk()):
        if isinstance(op, DefinedOp):
            _widen_op(op, calls[op])
            continue
        arguments = [argument for region in op.regions for block in region.blocks for argument in block.args]
        for value in (*arguments, *op.results):
            if tensor := meta_of_type(value.type):
                _retype(value, widest(tensor.dtype))
    return copy


def _widen_op(op: DefinedOp, original: Call) -> None:
    properties = dict(op.properties)
    for spec in op.DEFINITION.attributes:
        if spec.kind is DTYPE and original.attributes[spec.name]:
            op.properties[spec.name] = DTYPE.encode(widest(to_dtype(original.attributes[spec.name])).name)
    try:
        dtypes = _result_dtypes(op)
    except ShapeError:
        op.properties = properties
        with Builder(op):
            op.operands = [_cast(value, tensor.dtype) for value, tensor in zip(op.operands, original.metas)]
        dtypes = {}
    for result in list(op.results):
        if tensor := meta_of_type(result.type):
            value = _retype(result, dtypes.get(result.index, tensor.dtype))
            _cast_for_readers(op, value, [widest(tensor.dtype)])


def _result_dtypes(op: DefinedOp) -> dict[int, np.dtype]:
    """By position, for the op's present operands and attributes."""
    relation = op.call.relation
    found: dict[int, np.dtype] = {}
    for result in op.results:
        if (declared := meta_of_type(result.type)) is None:
            continue
        inferred = relation.result_metas[result.index] if relation else meta(declared.shape, widest(declared.dtype))
        assert inferred is not None
        require(declared.admits(inferred.shape, declared.dtype), "a result's shape depends on the dtype")
        found[result.index] = inferred.dtype
    return found


def _retype(value: SSAValue, dtype: np.dtype) -> SSAValue:
    tensor = meta_of(value)
    if tensor.dtype == dtype:
        return value
    return Rewriter.replace_value_with_new_type(value, meta(tensor.shape, dtype).type)


def _cast(value: SSAValue, dtype: np.dtype) -> SSAValue:
    return value if meta_of(value).dtype == dtype else pd.cast(value, dtype=dtype).value


def _cast_for_readers(op: DefinedOp, result: SSAValue, dtypes: list[np.dtype]) -> None:
    uses = list(result.uses)
    value = result
    with Builder(op.next_op, like=op):
        for dtype in dtypes:
            value = _cast(value, dtype)
    for use in uses if value is not result else ():
        use.operation.operands[use.index] = value


def with_single_rounding(widened: ModuleOp) -> ModuleOp:
    """A copy that rounds sums and gradients to float32, but not state. It shows how much such rounding matters."""
    copy = widened.clone()
    for op in list(copy.walk()):
        if not isinstance(op, DefinedOp) or is_update(op) or op.name.startswith(("dist.", "ps.")):
            continue
        relation = op.call.relation
        if not (is_grad_op(op) or (relation and any(relation.pending))):
            continue
        for result in op.results:
            tensor = meta_of_type(result.type)
            is_stored = any(is_op(use.operation, pd.write_back) for use in result.uses)
            if tensor and tensor.dtype == DOUBLE and not is_stored:
                _cast_for_readers(op, result, [np.dtype("float32"), DOUBLE])
    return copy
