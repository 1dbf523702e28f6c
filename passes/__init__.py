"""Passes, and the manager that orders and runs them."""

from .base import Form, Pass, PassType, PatternPass, Phase, Report
from .manager import PassContext, PassManager, apply_plan
from .registry import new_pass, register_pass

__all__ = [
    "Form",
    "Pass",
    "PassContext",
    "PassManager",
    "PassType",
    "PatternPass",
    "Phase",
    "Report",
    "apply_plan",
    "new_pass",
    "register_pass",
]
