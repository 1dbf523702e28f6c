"""`--mlir-timing`: where the command's time goes."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from ...passes.context import Report
from ..progress import showing_progress


class Timing:
    """Wall time by stage, in the order of their first end. Stages of one name add up, as those of a split file do."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)
        self._parts: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[name] += time.perf_counter() - start

    @contextlib.contextmanager
    def slow_stage(self, name: str) -> Iterator[None]:
        with self.stage(name), showing_progress(name):
            yield

    def add_pass(self, report: Report) -> None:
        self._seconds[report.name] += report.seconds
        for name, part in report.parts.items():
            self._parts[report.name][name] += part.seconds

    def __str__(self) -> str:
        total = time.perf_counter() - self._start
        rows: list[tuple[str, float]] = []
        for name, seconds in self._seconds.items():
            rows.append((name, seconds))
            rows += [(f"  {part}", share) for part, share in self._parts[name].items()]
        rows += [("rest", total - sum(self._seconds.values())), ("total", total)]
        lines = [f"{seconds:9.4f} {seconds / total:6.1%}  {name}" for name, seconds in rows]
        return "\n".join(["  seconds  share  stage", *lines])
