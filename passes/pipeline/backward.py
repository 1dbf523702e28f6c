"""Which chunk of the model each backward op belongs to: that of the forward op which it differentiates or repeats."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from ...analysis.cost.sizes import assumed_bytes
from ...analysis.dataflow import producers, values_needed
from ...analysis.training_step import is_grad_op
from ...dialects.define.definition import dist, pd
from ...dialects.ir.dataflow import with_inner_ops
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.xdsl_internals import operands_of, uses_of
from ...dialects.types import meta_of_type
from .dataflow import Dataflow

Chunks = dict[Operation, int]


def backward_chunks(ops: Sequence[Operation], flow: Dataflow, forward: Chunks, last_chunk: int) -> Chunks:
    """`forward` holds the forward ops, and the state that they read.

    Recomputation is made to start afresh in each chunk, from what the forward pass brought there. That leaves dead ops.
    """
    placer = _Placer(flow, forward, last_chunk)
    for op in ops:
        placer.look_at(op)
    for op in reversed(ops):
        placer.place(op)
    return placer.chunks


class _Placer:
    def __init__(self, flow: Dataflow, forward: Chunks, last_chunk: int) -> None:
        self.chunks: Chunks = {}
        self._flow = flow
        self._forward = forward
        self._last_chunk = last_chunk
        self._original = _originals(flow)
        self._saved_on = dict(forward)
        """Where the values that gradients need are: those of forward ops, state, and recomputed work."""
        self._last_read_on: Chunks = {}
        """For each state, the last chunk whose forward pass reads it."""
        for op, chunk in sorted(forward.items(), key=lambda entry: entry[1]):
            self._last_read_on.update(dict.fromkeys(flow.state_read_by(op), chunk))
        self._gradient_on: Chunks = {}
        self._fixed: Chunks = {}
        """Recomputed work whose original is known, and the gates that hold it back until a gradient has come."""

    def look_at(self, op: Operation) -> None:
        """A grad op runs where its saved values and its weights are; the gradient never flows to a later chunk."""
        sources = self._flow.producers_and_state(op)
        saved = [self._saved_on[source] for source in sources if source in self._saved_on]
        incoming = [self._gradient_on[source] for source in sources if source in self._gradient_on]
        if is_op(op, pd.depend) and op.operands[0].owner not in self._gradient_on:
            self._fixed[op] = min(incoming, default=self._last_chunk)
            self._saved_on[op] = max(saved, default=0)
        elif incoming or is_grad_op(op):
            latest_saved = max([*saved, *self._chunks_of_forward_op(op)], default=self._last_chunk)
            weights_end = [self._last_read_on[source] for source in sources if source in self._last_read_on]
            self._gradient_on[op] = min([latest_saved, *incoming, *weights_end])
        elif (original := self._original_op(op)) in self._forward:
            self._fixed[op] = self._saved_on[op] = self._forward[original]
        else:
            self._saved_on[op] = max(saved, default=0)

    def place(self, op: Operation) -> None:
        """After its readers."""
        if op in self._gradient_on:
            self.chunks[op] = self._cheaper_side(op, self._gradient_on[op])
        elif op in self._fixed:
            self.chunks[op] = self._fixed[op]
        guarded = op.next_op if is_op(op, dist.expect_equal_sizes) else None
        if guarded is not None and guarded in self.chunks:
            incoming = [self._gradient_on[producer] for producer in producers(op) if producer in self._gradient_on]
            self.chunks[op] = min([self.chunks[guarded], *incoming])
        chunk = self.chunks.setdefault(op, self._saved_on.get(op, 0))
        for inner in with_inner_ops(op):
            held = tuple([self._as_held_by(chunk, value) for value in operands_of(inner)])
            if held != operands_of(inner):
                inner.operands = held
        for producer in producers(op):
            # Other recomputed work runs with its first reader, which is the one in the latest chunk.
            if producer in self._saved_on and producer not in self._forward:
                self.chunks[producer] = max(self.chunks.get(producer, 0), chunk)

    def _as_held_by(self, chunk: int, value: SSAValue) -> SSAValue:
        maker: Any = value.owner
        if self._fixed.get(maker, chunk) == chunk:
            return value
        if is_op(maker, pd.depend):
            return self._as_held_by(chunk, maker.operands[0])
        return self._original[value]

    def _original_op(self, op: Operation) -> Operation:
        owner = self._original[op.results[0]].owner if op.results and op.results[0] in self._original else op
        assert isinstance(owner, Operation)
        return owner

    def _chunks_of_forward_op(self, op: Operation) -> list[int]:
        """The first op of a chunk may save only its operand, which the chunk before made."""
        if not isinstance(op, DefinedOp) or op.DEFINITION.forward is None:
            return []
        originals = [self._original.get(value, value) for value in operands_of(op)]
        saved = [value for value in originals if value.owner in self._forward]
        readers = [reader for reader, _ in uses_of(saved[0])] if saved else []
        return [
            self._forward[reader]
            for reader in readers
            if reader in self._forward
            and is_op(reader, op.DEFINITION.forward)
            and set(saved) <= {*operands_of(reader), *reader.results}
        ]

    def _cheaper_side(self, op: Operation, chunk: int) -> int:
        """An op that makes more than it reads, as `add_grad` does, runs after the transfer to its readers' chunk."""
        reader_chunks = {self.chunks.get(reader) for result in op.results for reader, _ in uses_of(result)}
        if len(reader_chunks) != 1 or op.regions:
            return chunk
        (reader_chunk,) = reader_chunks
        if reader_chunk is None or reader_chunk >= chunk or self._flow.state_read_by(op):
            return chunk
        bytes_read = sum(map(assumed_bytes, set(values_needed(op))))
        bytes_made = sum(assumed_bytes(result) for result in op.results if result.first_use)
        return reader_chunk if bytes_read < bytes_made else chunk


def _originals(flow: Dataflow) -> dict[SSAValue, SSAValue]:
    """Value numbering: for each value that repeats an earlier one, the first of its kind."""
    original: dict[SSAValue, SSAValue] = {}
    first: dict[tuple[object, ...], Operation] = {}
    for op in filter((flow.varying | flow.awaited).__contains__, flow.producers):
        if not op.results or not isinstance(op, DefinedOp) or op.DEFINITION.effect:
            continue
        operands = tuple(map(original.get, operands_of(op), operands_of(op)))
        if op.DEFINITION is pd.depend:
            original[op.results[0]] = operands[0]
            continue
        twin = first.setdefault((op.call, operands, *[meta_of_type(result.type) for result in op.results]), op)
        if twin is not op:
            original.update(zip(op.results, twin.results))
    return original
