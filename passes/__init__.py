"""Passes, and the manager that orders and runs them."""

from ..dialects.dist.jobs import Action
from .base import Form, Pass, PassType, PatternPass, Phase, Report
from .manager import PassContext, PassManager, apply_plan
from .pipeline.scheduler import PipelinePass
from .registry import new_pass, register_pass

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
    "apply_plan",
    "new_pass",
    "register_pass",
]
