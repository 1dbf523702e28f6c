"""Which chunk of the model each forward op belongs to: as the plan lists, or balanced by cost."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from xdsl.dialects import func
from xdsl.ir import Operation

from ...analysis.cost.flops import work_of
from ...analysis.cost.sizes import assumed_bytes
from ...analysis.liveness import live_at_cuts
from ...dialects.define.definition import pd
from ...dialects.dist.jobs import settings_of
from ...dialects.errors import PirkitError, suggest
from ...dialects.interface import named_ops
from ...dialects.ir.operation import is_op
from ...spmd.annotation.plan import matching

_MOST_SHARE = 1.2
"""How much of an even share, of the work and of the weights, a chunk may take."""
_SLACK = 0.2
"""How far a cut may move from the even one, as a fraction of a chunk, to send fewer bytes."""
_STEP = 0.05
"""Cuts that miss those bounds by about as much count as equally good."""

Above = Callable[[Operation], Iterable[Operation]]
"""Gives the ops and the state that an op reads."""


def _inside_segments(ops: Sequence[Operation]) -> set[int]:
    """Cuts that would part a recomputed segment, and so make one more checkpoint."""
    spans: dict[object, list[int]] = {}
    for index, op in enumerate(ops):
        if (mark := op.attributes.get("fwd_recompute_id")) is not None:
            spans.setdefault(mark, []).append(index)
    return {index for span in spans.values() for index in range(span[0] + 1, span[-1] + 1)}


def _weight_bytes(ops: Sequence[Operation], above: Above) -> list[int]:
    """For each op, of the parameters that it is the first to read."""
    first_reader: dict[Operation, Operation] = {}
    for op in ops:
        for other in above(op):
            if is_op(other, pd.parameter):
                first_reader.setdefault(other, op)
    sizes = dict.fromkeys(ops, 0)
    for parameter, op in first_reader.items():
        sizes[op] += assumed_bytes(parameter.results[0])
    return list(sizes.values())


def _balanced(ops: Sequence[Operation], chunks: int, above: Above) -> dict[Operation, int]:
    """Cut by cut, from the first: each leaves room for the chunks after it."""
    if len(ops) < chunks:
        found = f"{len(ops)} ops that depend on both the batch and state"
        raise PirkitError(f"the forward pass has {found}, too few for {chunks} pipeline chunks")
    work_before = [0, *itertools.accumulate(map(work_of, ops))]
    weights_before = [0, *itertools.accumulate(_weight_bytes(ops, above))]
    bytes_crossing = live_at_cuts(ops, assumed_bytes)
    parts_segment = _inside_segments(ops)
    share = work_before[-1] / chunks

    def overload(load_before: Sequence[int], start: int, cut: int, later_chunks: int) -> float:
        total = load_before[-1]
        own = load_before[cut] - load_before[start]
        later = (total - load_before[cut]) / later_chunks
        return max(max(own, later) * chunks / total - _MOST_SHARE, 0) if total else 0

    def badness(cut: int, start: int, later_chunks: int) -> tuple[float, ...]:
        overloads = overload(work_before, start, cut, later_chunks) + overload(weights_before, start, cut, later_chunks)
        goal = work_before[start] + (work_before[-1] - work_before[start]) / (later_chunks + 1)
        distance = abs(work_before[cut] - goal)
        beyond_slack = max(distance / share - _SLACK, 0) if share else 0
        return (
            math.ceil(overloads / _STEP),
            math.ceil(beyond_slack / _STEP),
            bytes_crossing[cut],
            cut in parts_segment,
            distance,
        )

    cuts = [0]
    for later_chunks in range(chunks - 1, 0, -1):
        possible = range(cuts[-1] + 1, len(ops) - later_chunks + 1)
        cuts.append(min(possible, key=partial(badness, start=cuts[-1], later_chunks=later_chunks)))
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


def forward_chunks(function: func.FuncOp, ops: Sequence[Operation], chunks: int, above: Above) -> dict[Operation, int]:
    """With listed stages, an op goes to the latest chunk of the ops and parameters `above` it."""
    if not (stages := settings_of(function).get("stages")):
        return _balanced(ops, chunks, above)
    parameters = {name: op for name, op in named_ops(function).state.items() if is_op(op, pd.parameter)}
    found: dict[Operation, int] = {parameters[name]: n for name, n in _listed(stages, list(parameters), chunks).items()}
    for op in ops:
        found[op] = max((found.get(other, 0) for other in above(op)), default=0)
    return found
