"""The commands `pirkit-opt` and `pirkit-run`, the main job as one call, and the way in from a layer."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .capturing.capture import capture
    from .library import Compiled, CostReport, compile_program

__all__ = ["Compiled", "CostReport", "capture", "compile_program"]


def __getattr__(name: str) -> Any:
    """On first use, so that the commands start without the report's code."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "capturing.capture" if name == "capture" else "library"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
