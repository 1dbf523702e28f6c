"""Programs, weights and plans, as files."""

from .plan import Plan, load_plan
from .programs import load, load_weights, parse, save

__all__ = ["Plan", "load", "load_plan", "load_weights", "parse", "save"]
