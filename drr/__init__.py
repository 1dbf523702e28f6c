"""Declarative rewrite rules: the pattern language, its matcher and its rewriter."""

from .errors import PatternError
from .graph import ANY, Value
from .language import Destination, Pattern, Source, attribute, one_of, pattern, tensor
from .rewriter import apply_patterns

__all__ = [
    "ANY",
    "Destination",
    "Pattern",
    "PatternError",
    "Source",
    "Value",
    "apply_patterns",
    "attribute",
    "one_of",
    "pattern",
    "tensor",
]
