"""The search: delta debugging over a function's ops, and then the moves that a subset of ops cannot make."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from xdsl.ir import Operation

from ...dialects.errors import PirkitError
from ...dialects.ir.control_flow import GroupOp, IfOp, WhileOp
from ...dialects.verification import verify
from .cases import Case, as_function, values_in_a_run, with_only, with_region_inlined, with_step_skipped, without_notes

_T = TypeVar("_T")
Move = Callable[[], Case | None]


def fewest(items: Sequence[_T], is_enough: Callable[[list[_T]], bool]) -> list[_T]:
    """Drop runs of items, the last first, and halve their length until no single item can go."""
    kept, length = list(items), (len(items) + 1) // 2
    while kept:
        before = len(kept)
        for start in reversed(range(0, before, length)):
            rest = kept[:start] + kept[start + length :]
            if rest and is_enough(rest):
                kept = rest
        if length == 1 and len(kept) == before:
            break
        length = (min(length, len(kept)) + 1) // 2
    return kept


class Search:
    """`case` is the smallest one so far that `fails`."""

    def __init__(self, case: Case, fails: Callable[[Case], bool]) -> None:
        self.case, self.fails = case, fails
        self.tries = 0

    def reduce(self) -> Case:
        self._drop_steps()
        while any(map(self._take, self._moves())):
            self._drop_steps()
        self._take(lambda: without_notes(self.case))
        self._take(lambda: as_function(self.case))
        if self.case.inputs is not None:
            self._take(lambda: Case(self.case.module))
        return self.case

    def _take(self, move: Move) -> bool:
        """A move that gives no valid program is not tried."""
        try:
            case = move()
            if case is None:
                return False
            verify(case.module)
        except PirkitError:
            return False
        self.tries += 1
        if not self.fails(case := case.trimmed()):
            return False
        self.case = case
        return True

    def _drop_steps(self) -> None:
        start, held = self.case, values_in_a_run(self.case)

        def is_enough(steps: list[Operation]) -> bool:
            return self._take(partial(with_only, start, set(steps), held))

        is_enough(start.steps)  # inputs and state that nothing reads
        fewest(start.steps, is_enough)

    def _moves(self) -> Iterator[Move]:
        for index, op in enumerate(self.case.steps):
            if isinstance(op, IfOp | WhileOp | GroupOp):
                for region in range(len(op.regions)):
                    yield partial(with_region_inlined, self.case, index, region)
            yield partial(with_step_skipped, self.case, index)
