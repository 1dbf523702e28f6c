"""The ops that handle positions, counts and angles. bfloat16 counts only to 256, and float16 to 2048."""

from collections.abc import Iterator, Set

from xdsl.ir import Block, Operation, SSAValue

from ...analysis.dataflow import backward_slice, data_read, forward_slice
from ...dialects.define.definition import pd
from ...dialects.interface import is_state
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.types import is_float, meta_of, meta_of_type
from .op_lists import ATTENTION


def needing_float32(block: Block, products: Set[str]) -> set[Operation]:
    """`products` names the ops that always run in 16 bits otherwise."""
    return _reading_counts(block) | _making_angles(block, products)


def _name(op: Operation) -> str:
    return op.DEFINITION.short_name if isinstance(op, DefinedOp) else ""


def _floats_read(op: Operation) -> Iterator[SSAValue]:
    for value in data_read(op):
        tensor = meta_of_type(value.type)
        if tensor is not None and is_float(tensor.dtype):
            yield value


def _makes_counts(op: Operation) -> bool:
    """Of an op that no weight feeds. A sum is then of a mask, or of data."""
    if is_op(op, pd.cast):
        dtype = meta_of(op.operands[0]).dtype
        return dtype.kind in "iu" and dtype.itemsize > 1
    return is_op(op, pd.arange, pd.linspace, pd.sum, pd.cumsum)


def _reading_counts(block: Block) -> set[Operation]:
    """What is computed from a count is one too, until it meets a weight, a sine or a cosine."""
    on_weights: set[SSAValue] = set()
    counts: set[SSAValue] = set()
    readers: set[Operation] = set()
    for op in block.walk():
        operands = list(_floats_read(op))
        reads_count = not counts.isdisjoint(operands)
        if reads_count and _name(op) not in ATTENTION:  # their kernels take a mask in 16 bits only
            readers.add(op)
        if is_state(op) or not on_weights.isdisjoint(operands):
            on_weights.update(op.results)
        elif _makes_counts(op) or (reads_count and not is_op(op, pd.sin, pd.cos)):
            counts.update(op.results)
    return readers


def _making_angles(block: Block, products: Set[str]) -> set[Operation]:
    """All that feeds a sine or a cosine. Past a model's first layer, only what follows the last product or sum."""
    waves = [op for op in block.walk() if is_op(op, pd.sin, pd.cos)]
    if not waves:
        return set()

    def makers(op: Operation) -> list[Operation]:
        return [value.owner for value in _floats_read(op) if isinstance(value.owner, Operation)]

    all_products = [op for op in block.ops if _name(op) in products]
    on_products = forward_slice(block, all_products, makers)
    later_products = [op for op in all_products if not on_products.isdisjoint(makers(op))]
    deep = forward_slice(block, later_products, makers)
    ends = {*products, "add", "add_n"}
    return backward_slice(waves, lambda op: op not in deep or _name(op) not in ends, makers)
