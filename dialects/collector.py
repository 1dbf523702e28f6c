"""Turn the garbage collector off or on for a while, and leave it as it was."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The IR is one large graph that lives until the end, so collecting only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Left to itself, the collector would walk all that is new once for each of its two young generations.
            if gc.get_count()[0] > gc.get_threshold()[0] > 0:
                gc.collect(1)
            gc.enable()


@contextlib.contextmanager
def collector_running() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.enable()
    try:
        yield
    finally:
        if not was_enabled:
            gc.disable()
