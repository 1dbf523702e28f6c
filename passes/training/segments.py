"""Where to cut a forward pass into segments that are recomputed."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from xdsl.ir import Operation, SSAValue

from ...analysis.cost.sizes import assumed_bytes
from ...analysis.dataflow import data_read, values_read
from ...analysis.liveness import live_at_cuts
from ...analysis.training_step import Role, source_of
from ...dialects.define.definition import OPS, dist
from ...dialects.define.kinds import python_value
from ...dialects.errors import PirkitError, suggest
from ...dialects.ir.operation import DefinedOp
from ...spmd.annotation.plan import matching

FORWARD_ID, BACKWARD_ID = "fwd_recompute_id", "bwd_recompute_id"


def cheapest_cuts(crossing: Sequence[int], saved: Sequence[int]) -> list[int]:
    """Cuts, both ends included, that minimise the bytes kept at them plus the most that one segment saves.

    `crossing[i]` is live just before op i, and `saved[i]` is what the backward pass reads of op i.
    """
    totals, count = [0, *accumulate(saved)], len(saved)
    best, chosen, budget = totals[-1], [0, count], totals[-1]
    while (budget := budget * 4 // 5) >= max(*saved, 1):
        cost, before, window = [0], [0], deque([0])
        for end in range(1, count + 1):
            while totals[end] - totals[window[0]] > budget:
                window.popleft()
            before.append(window[0])
            cost.append(cost[window[0]] + crossing[end])
            while window and cost[window[-1]] > cost[end]:
                window.pop()
            window.append(end)
        if cost[-1] >= best:  # smaller segments only keep more
            break
        cuts = [count]
        while cuts[-1]:
            cuts.append(before[cuts[-1]])
        peak = cost[-1] + max(totals[end] - totals[start] for end, start in pairwise(cuts))
        if peak < best:
            best, chosen = peak, cuts[::-1]
    return chosen


def _is_held_anyway(op: Operation) -> bool:
    """An input or a state, under any annotations. A weight that ZeRO gathers is not held, but gathered again."""
    is_gathered = isinstance(op, DefinedOp) and op.DEFINITION is dist.reshard and op["fresh"]
    return not is_gathered and any(map(source_of, op.results))


class Forward:
    """The forward ops that depend on an input or on state. Tables such as masks are small and shared, so they stay."""

    def __init__(self, roles: Mapping[Operation, Role]) -> None:
        self.ops: list[Operation] = []
        made: dict[SSAValue, int] = {}
        for op, role in roles.items():
            if role is not Role.FORWARD or (isinstance(op, DefinedOp) and op.DEFINITION.effect) or _is_held_anyway(op):
                continue
            if any(value in made or source_of(value) for value in values_read(op)):
                made.update(dict.fromkeys(op.results, len(self.ops)))
                self.ops.append(op)
        self.crossing = live_at_cuts(self.ops, assumed_bytes)
        self.saved = [0] * len(self.ops)
        backward = (op for op, role in roles.items() if role is Role.BACKWARD)
        for value in {value for op in backward for value in data_read(op) if value in made}:
            self.saved[made[value]] += assumed_bytes(value)

    def automatic(self) -> list[list[Operation]]:
        """The last segment is left out: its backward pass follows at once."""
        cuts = cheapest_cuts(self.crossing, self.saved) if self.ops else []
        return [self.ops[start:end] for start, end in pairwise(cuts[:-1])]

    def marked(self) -> dict[int, list[Operation]]:
        places: dict[int, list[int]] = {}
        for index, op in enumerate(self.ops):
            if FORWARD_ID in op.attributes and isinstance(mark := python_value(op.attributes[FORWARD_ID]), int):
                places.setdefault(mark, []).append(index)
        return {mark: self.ops[found[0] : found[-1] + 1] for mark, found in places.items() if mark >= 0}

    def around(self, globs: Sequence[str], state: Sequence[str]) -> list[list[Operation]]:
        """For each glob, the ops from its first parameter to its last, widened to the narrowest cuts nearby."""
        first_read: dict[str, int] = {}
        last_read: dict[str, int] = {}
        readers = [-1]
        is_state = set(state).__contains__
        for index, op in enumerate(self.ops):
            for name in filter(is_state, [source["name"] for source in map(source_of, values_read(op)) if source]):
                first_read.setdefault(name, index)
                last_read[name] = index
                readers.append(index)
        readers.append(len(self.ops))
        spans: list[tuple[int, int, str]] = []
        for glob in globs:
            names = matching(glob, first_read)
            if not names:
                hint = suggest(glob.replace("*", "0"), state)
                raise PirkitError(f"segment {glob!r} matches no parameter of the forward pass{hint}")
            first, last = min(map(first_read.__getitem__, names)), max(map(last_read.__getitem__, names))
            before, after = readers[bisect_left(readers, first) - 1], readers[bisect_right(readers, last)]
            start = min(range(before + 1, first + 1), key=self.crossing.__getitem__)
            spans.append((start, min(range(last + 1, after + 1), key=self.crossing.__getitem__), glob))
        for (_, end, one), (start, _, other) in pairwise(sorted(spans)):
            if start < end:
                raise PirkitError(f"segments {one!r} and {other!r} overlap")
        return [self.ops[start:end] for start, end, _ in sorted(spans)]


def op_name(name: object, option: str) -> str:
    """An op's full name, from an option that may leave out `pd_op.`."""
    full = str(name) if "." in str(name) else f"pd_op.{name}"
    if full not in OPS:
        raise PirkitError(
            f"{option}: there is no op {name!r}{suggest(str(name), (o.short_name for o in OPS.values()))}"
        )
    return full


class Refinement:
    """A chain of ops, each reading the one before. Those in `main_ops` are kept, not recomputed."""

    _PARTS = ("pre_ops", "main_ops", "suf_ops")

    def __init__(self, given: Mapping[str, Any]) -> None:
        option, parts = "refined_ops_patterns", [given.get(part, []) for part in self._PARTS]
        self.most = given.get("num", -1)
        is_typed = all(isinstance(part, list | tuple) for part in parts) and isinstance(self.most, int)
        if not is_typed or not parts[1] or set(given) - {*self._PARTS, "num"}:
            wanted = "a list main_ops, and optionally lists pre_ops and suf_ops and a number num"
            raise PirkitError(f"{option}: each has {wanted}, unlike {dict(given)}")
        self.names = [op_name(name, option) for part in parts for name in part]
        self.main = slice(len(parts[0]), len(parts[0]) + len(parts[1]))

    def kept(self, segment: Sequence[Operation]) -> list[Operation]:
        order = {op: index for index, op in enumerate(segment)}

        def chains(op: Operation, names: Sequence[str]) -> Iterator[list[Operation]]:
            if op.name == names[0] and len(names) == 1:
                yield [op]
            elif op.name == names[0]:
                readers = {use.operation for value in op.results for use in value.uses if use.operation in order}
                for reader in sorted(readers, key=order.__getitem__):
                    yield from ([op, *rest] for rest in chains(reader, names[1:]))

        found = list(dict.fromkeys(tuple(chain[self.main]) for op in segment for chain in chains(op, self.names)))
        return [op for main in (found if self.most < 0 else found[: self.most]) for op in main]
