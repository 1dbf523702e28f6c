"""Which chunk, and so which stage, runs each op that follows the micro-batches: the optimizer, above all."""

from collections.abc import Iterable, Mapping, Sequence

from xdsl.ir import Block, Operation

from ...analysis.cost.sizes import assumed_bytes
from ...analysis.dataflow import enclosing_op, values_needed
from ...dialects.define.definition import pd
from ...dialects.dist.pipeline import is_accumulation
from ...dialects.interface import is_state
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_of_kind
from .backward import Chunks
from .dataflow import Dataflow


def once_a_step_chunks(block: Block, ops: Sequence[Operation], flow: Dataflow, placed: Chunks) -> Chunks:
    """`placed` holds the other ops, and the state that they read.

    A weight's update runs where the weight is read, and takes its master copy and moments along, however they are
    sliced or cast on the way. Any other op runs where its largest operand is, or else with its reader.
    """
    chunks = dict(placed)
    weights_fed = _chunks_of_weights_fed(block, ops, flow, placed)
    for op in ops:
        fed = weights_fed.get(op, ())
        chunk = min(fed) if len(fed) == 1 else _chunk_of_largest_operand(op, chunks)
        if chunk is not None:
            chunks[op] = chunk
            for state in flow.state_read_by(op):
                chunks.setdefault(state, chunk)
    for op in reversed(ops):
        if op not in chunks:
            readers = [enclosing_op(use.operation, block) for result in op.results for use in result.uses]
            known = _known(readers, chunks) or _known(flow.producers_and_state(op), chunks)
            chunks[op] = min(known, default=0)
    return {op: chunks[op] for op in ops}


def _chunks_of_weights_fed(
    block: Block, ops: Sequence[Operation], flow: Dataflow, placed: Chunks
) -> dict[Operation, frozenset[int]]:
    """For each op, the chunks of the placed state whose new value depends on it."""
    by_name = {op["name"]: chunk for op, chunk in placed.items() if isinstance(op, DefinedOp) and is_state(op)}
    writes = [op for op in ops_of_kind(block, pd.write_back) if op["name"] in by_name]
    fed: dict[Operation, frozenset[int]] = {op: frozenset([by_name[op["name"]]]) for op in writes}
    for op in [*writes, *reversed(ops)]:
        if own := fed.get(op):
            for producer in flow.producers[op]:
                fed[producer] = fed[producer] | own if producer in fed else own
    return fed


def _chunk_of_largest_operand(op: Operation, chunks: Chunks) -> int | None:
    """Of several, the earliest: that is where a tied weight lives. None for an op that only spreads its operand."""
    if is_op(op, pd.expand, pd.expand_as, pd.full_like):
        return None
    sizes = {value: assumed_bytes(value) for value in values_needed(op)}
    largest = max(sizes.values(), default=0)
    makers = [value.owner for value, size in sizes.items() if size == largest]
    return min(_known(makers, chunks), default=None)


def _known(ops: Iterable[object], chunks: Mapping[Operation, int]) -> list[int]:
    """An accumulation is where its parts are made."""
    found: list[int] = []
    for op in ops:
        if isinstance(op, Operation) and op not in chunks and is_accumulation(op):
            op = op.operands[0].owner
        if isinstance(op, Operation) and op in chunks:
            found.append(chunks[op])
    return found
