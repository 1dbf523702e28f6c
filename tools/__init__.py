"""The commands `pirkit-opt` and `pirkit-run`, and the main job as one call."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .library import Compiled, CostReport, compile_program

__all__ = ["Compiled", "CostReport", "compile_program"]


def __getattr__(name: str) -> Any:
    """On first use, so that the commands start without the report's code."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.library"), name)
