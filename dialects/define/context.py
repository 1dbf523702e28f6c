"""Where and when a kernel runs: its rank, and the entropy of its step."""

from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class KernelContext:
    coordinates: dict[str, int] = field(default_factory=dict)
    moment: tuple[int, ...] = ()
    """The run's seed, the step, and the iteration of each enclosing loop. It is the same on every rank."""


_context: ContextVar[KernelContext | None] = ContextVar("kernel_context", default=None)
enter_context = _context.set


def current_context() -> KernelContext:
    return _context.get() or KernelContext()
