"""Where and when a kernel runs: its rank, and the entropy of its step."""

from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Site:
    coordinates: dict[str, int] = field(default_factory=dict)
    moment: tuple[int, ...] = ()
    """The run's seed, the step, and the iteration of each enclosing loop. It is the same on every rank."""


_site: ContextVar[Site | None] = ContextVar("site", default=None)
enter_site = _site.set


def current_site() -> Site:
    return _site.get() or Site()
