"""Search for the plan that runs a program fastest on a cluster."""

from .search import FoundPlan, NoPlanFits, find_plan

__all__ = ["FoundPlan", "NoPlanFits", "find_plan"]
