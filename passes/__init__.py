"""Passes, and the manager that orders and runs them. Each pass is here under its class name, which is Paddle's."""

from typing import TYPE_CHECKING

from ..analysis.weights import constant_values, derive_state
from ..dialects.dist.jobs import Action
from ..dialects.exports import on_first_use
from .base import Form, Pass, PassType, PatternPass, Phase, Report
from .context import PassContext
from .manager import PassManager
from .planning import apply_plan
from .registry import BUILT_IN, new_pass, register_pass

if TYPE_CHECKING:
    from .pipeline.scheduler import PipelinePass, apply_pass

_MODULES = {
    "AMPLists": ".precision.op_lists",
    "PipelinePass": ".pipeline.scheduler",
    "apply_pass": ".pipeline.scheduler",
}
_MODULES |= {name: f".{module}" for module, _, name in (entry.partition(":") for entry in BUILT_IN.values())}
"""Where the names are that are imported when they are first used."""

__all__ = [
    "Action",
    "Form",
    "Pass",
    "PassContext",
    "PassManager",
    "PassType",
    "PatternPass",
    "Phase",
    "PipelinePass",
    "Report",
    "apply_pass",
    "apply_plan",
    "constant_values",
    "derive_state",
    "new_pass",
    "register_pass",
]
__all__ += sorted(set(_MODULES) - set(__all__))  # pyright: ignore[reportUnsupportedDunderAll]
__getattr__ = on_first_use(__name__, _MODULES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
