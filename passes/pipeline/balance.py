"""Which chunk of the model each forward op belongs to: as the plan lists, or balanced by cost."""

import bisect
import itertools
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
from ...dialects.interface import interface
from ...dialects.ir.operation import is_op
from ...spmd.annotation.plan import matching

_SLACK = 0.2
"""How far a cut may move from the even one, as a fraction of a chunk, to send fewer bytes."""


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
    work_before = [0, *itertools.accumulate(map(work_of, ops))]
    bytes_crossing = live_at_cuts(ops, assumed_bytes)
    barred = _inside_segments(ops)
    share = work_before[-1] / chunks

    def badness(cut: int, goal: float) -> tuple[float, ...]:
        distance = abs(work_before[cut] - goal)
        is_last_resort = distance > share / 2 or cut in barred
        beyond_slack = max(distance - _SLACK * share, 0)
        return is_last_resort, beyond_slack, bytes_crossing[cut], distance

    cuts = [0]
    for chunk in range(1, chunks):
        possible = range(cuts[-1] + 1, len(ops) - (chunks - chunk) + 1)
        cuts.append(min(possible, key=partial(badness, goal=chunk * share)))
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
    parameters = {
        name: variable.op for name, variable in interface(function).state.items() if is_op(variable.op, pd.parameter)
    }
    found: dict[Operation, int] = {parameters[name]: n for name, n in _listed(stages, list(parameters), chunks).items()}
    for op in ops:
        found[op] = max((found.get(other, 0) for other in above(op)), default=0)
    return found
