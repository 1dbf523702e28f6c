"""Which chunk of the model each forward op belongs to: as the plan lists, or balanced by cost."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from xdsl.dialects import func
from xdsl.ir import Operation

from ...dialects.define.definition import pd
from ...dialects.dist.jobs import settings_of
from ...dialects.errors import PirkitError, suggest
from ...dialects.interface import interface
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.types import meta_of_type
from ...spmd.annotation.plan import matching
from ...spmd.routes import ASSUMED_SIZE, whole_bytes

_SLACK = 0.2
"""How far a cut may move from the even one, as a fraction of a chunk, to send fewer bytes."""


def work_of(op: Operation) -> int:
    """Multiply-adds for a contraction, and elements for the rest."""
    if not isinstance(op, DefinedOp):
        return sum(work_of(inner) for region in op.regions for inner in region.ops)
    if op.DEFINITION.is_fused and (body := op.call.body):
        return sum(map(work_of, body.ops))
    made = [tensor for result in op.results if (tensor := meta_of_type(result.type))]
    elements = max((whole_bytes(tensor) // tensor.dtype.itemsize for tensor in made), default=0)
    relation = op.call.relation
    if relation is None or len(relation.operands) < 2 or not relation.pending or "embedding" in op.name:
        return elements
    sizes = {
        f: n
        for factors, tensor in zip(relation.operands, relation.operand_metas)
        for f, n in zip(factors, tensor.shape)
    }
    window = math.prod(relation.operand_metas[1].shape[2:]) if "conv" in op.name else 1
    return (
        elements * abs(window) * math.prod(sizes[f] if sizes[f] >= 0 else ASSUMED_SIZE for f, _ in relation.pending[0])
    )


def _crossing(ops: Sequence[Operation]) -> list[int]:
    """The bytes that a cut just before each op would send."""
    position, change = {op: index for index, op in enumerate(ops)}, [0] * (len(ops) + 1)
    for index, op in enumerate(ops):
        for value in op.results:
            last = max((position.get(use.operation, index) for use in value.uses), default=index)
            size = whole_bytes(tensor) if (tensor := meta_of_type(value.type)) else 0
            change[index + 1] += size
            change[last + 1] -= size
    return list(itertools.accumulate(change))


def _inside_segments(ops: Sequence[Operation]) -> set[int]:
    """Cuts that would part a recomputed segment, whose weights would then have to travel."""
    spans: dict[object, list[int]] = {}
    for index, op in enumerate(ops):
        if (mark := op.attributes.get("fwd_recompute_id")) is not None:
            spans.setdefault(mark, []).append(index)
    return {index for span in spans.values() for index in range(span[0] + 1, span[-1] + 1)}


def _balanced(ops: Sequence[Operation], chunks: int) -> dict[Operation, int]:
    if len(ops) < chunks:
        found = f"{len(ops)} ops that depend on both the batch and state"
        raise PirkitError(f"the forward pass has {found}, too few for {chunks} pipeline chunks")
    before, crossing, barred = [0, *itertools.accumulate(map(work_of, ops))], _crossing(ops), _inside_segments(ops)
    share, cuts = before[-1] / chunks, [0]
    for chunk in range(1, chunks):
        possible = range(cuts[-1] + 1, len(ops) - (chunks - chunk) + 1)

        def badness(cut: int, goal: float = chunk * share) -> tuple[float, ...]:
            distance = abs(before[cut] - goal)
            return distance > share / 2 or cut in barred, max(distance - _SLACK * share, 0), crossing[cut], distance

        cuts.append(min(possible, key=badness))
    return {op: bisect.bisect_right(cuts, index) - 1 for index, op in enumerate(ops)}


def _listed(stages: Sequence[Sequence[str]], parameters: Sequence[str], chunks: int) -> Mapping[str, int]:
    """Each parameter's chunk. One that is listed twice, being tied, belongs to the first."""
    if len(stages) != chunks:
        raise PirkitError(f"[pipeline] stages has {len(stages)} lists, but the pipeline has {chunks} chunks")
    found: dict[str, int] = {}
    for chunk, globs in enumerate(stages):
        for glob in globs:
            if not (names := matching(glob, parameters)):
                raise PirkitError(
                    f"[pipeline] stages: {glob!r} matches no parameter{suggest(glob.replace('*', '0'), parameters)}"
                )
            found = dict.fromkeys(names, chunk) | found
    if missing := [name for name in parameters if name not in found]:
        raise PirkitError(
            f"[pipeline] stages misses parameter {missing[0]!r}" + f" and {len(missing) - 1} more" * (len(missing) > 1)
        )
    return found


def forward_chunks(
    function: func.FuncOp, ops: Sequence[Operation], chunks: int, above: Callable[[Operation], Iterable[Operation]]
) -> dict[Operation, int]:
    """With listed stages, an op goes to the latest chunk of the ops and parameters `above` it."""
    if not (stages := settings_of(function).get("stages")):
        return _balanced(ops, chunks)
    parameters = {name: port.op for name, port in interface(function).state.items() if is_op(port.op, pd.parameter)}
    found: dict[Operation, int] = {parameters[name]: n for name, n in _listed(stages, list(parameters), chunks).items()}
    for op in ops:
        found[op] = max((found.get(other, 0) for other in above(op)), default=0)
    return found
