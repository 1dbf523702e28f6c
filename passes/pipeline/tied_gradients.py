"""Let each stage sum its own part of a tied weight's gradient over the micro-batches, so that it is sent only once."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from ...dialects.define.definition import dist, pd
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.types import is_float, meta_of
from .backward import Chunks


def accumulate_on_each_stage(
    accumulations: Sequence[DefinedOp], chunks: Chunks, stage_of: Callable[[int], int]
) -> None:
    """Exchange an accumulation with a sum of terms from several stages. `chunks` gets the new ops; the old are dead."""
    for op in accumulations:
        if op.DEFINITION is not dist.all_reduce or op["kind"] != "sum" or not is_float(meta_of(op.operands[0]).dtype):
            continue
        finishing, total = _linear_chain(op.operands[0], chunks)
        terms_by_stage: dict[int, list[SSAValue]] = {}
        moved: Chunks = {}
        for term in _terms(total, chunks):
            # A cast that widens a term has been put after the transfer, where it made that smaller.
            chain, source = _linear_chain(term, chunks)
            if source.owner in chunks and all(step.results[0].has_one_use() for step in chain):
                moved.update(dict.fromkeys(chain, _chunk_of(source, chunks)))
            terms_by_stage.setdefault(stage_of(_chunk_of(term, ChainMap(moved, chunks))), []).append(term)
        if len(terms_by_stage) < 2:
            continue
        chunks.update(moved)
        sums = [_accumulated(terms, total, [*finishing, op], chunks) for terms in terms_by_stage.values()]
        with Builder(op):
            op.results[0].replace_all_uses_with(pd.add_n(sums).value)


def _chunk_of(value: SSAValue, chunks: Mapping[Operation, int]) -> int:
    assert isinstance(value.owner, Operation)
    return chunks[value.owner]


def _is_linear(op: DefinedOp) -> bool:
    if len(op.operands) != 1 or len(op.results) != 1 or not is_float(meta_of(op.operands[0]).dtype):
        return False
    if is_op(op, dist.all_reduce, dist.reduce_scatter):
        return op["kind"] == "sum"
    return is_op(op, pd.cast, pd.reshape, pd.transpose, dist.slice)


def _linear_chain(value: SSAValue, chunks: Chunks) -> tuple[list[Operation], SSAValue]:
    """The casts and reductions that end in the value, in order, and what they start from."""
    chain: list[Operation] = []
    while isinstance(value.owner, DefinedOp) and value.owner in chunks and _is_linear(value.owner):
        chain.insert(0, value.owner)
        value = value.owner.operands[0]
    return chain, value


def _terms(value: SSAValue, chunks: Chunks) -> list[SSAValue]:
    """Of the sums that backward ops make. Nothing, if no such op makes the value."""
    op = value.owner
    if not isinstance(op, Operation) or op not in chunks:
        return []
    is_sum = is_op(op, pd.add_n, pd.add) and all(term.type == value.type for term in op.operands)
    if is_sum and all(term.owner in chunks for term in op.operands):
        return [inner for term in op.operands for inner in _terms(term, chunks)]
    return [value]


def _accumulated(terms: Sequence[SSAValue], total: SSAValue, chain: Sequence[Operation], chunks: Chunks) -> SSAValue:
    """Copy the chain, which ends in the accumulation, for some of the terms of `total`."""
    with Builder(chain[-1]) as builder:
        copies = {total: terms[0] if len(terms) == 1 else pd.add_n(list(terms)).value}
        for op in chain:
            builder.insert(op.clone(copies))
    chunk = min(_chunk_of(term, chunks) for term in terms)
    chunks.update(dict.fromkeys(builder.ops[:-1], chunk))
    return builder.ops[-1].results[0]
