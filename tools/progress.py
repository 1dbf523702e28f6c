"""One line on a terminal that says how far a long run has come. Files and pipes get nothing."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from ..runtime.progress import position

_QUIET_SECONDS, _TICK_SECONDS = 1.0, 0.25
_CLEAR = "\r\x1b[K"


def _whereabouts() -> str:
    """Ranks in other processes do not say where they are, so only the time shows for them."""
    op = position.op
    if op is None or (block := op.parent) is None:
        return ""
    ops = list(block.ops)
    step = f"step {position.step + 1} of {position.steps}, " * (position.steps > 1)
    return f"{step}op {ops.index(op) + 1:,} of {len(ops):,} ({op.name}), "


def _draw(title: str, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(_QUIET_SECONDS):
        return
    while not done.is_set():
        line = f"{title}: {_whereabouts()}{time.monotonic() - start:.0f} s"
        columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        print(_CLEAR + line[: columns - 1], end="", file=sys.stderr, flush=True)
        done.wait(_TICK_SECONDS)
    print(_CLEAR, end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def showing_progress(title: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    position.op, done = None, threading.Event()
    drawer = threading.Thread(target=_draw, args=(title, done), daemon=True)
    drawer.start()
    try:
        yield
    finally:
        done.set()
        drawer.join()
