"""Sharding: rules, propagation, resharding and lowering."""

from .annotation import annotate
from .partitioners import partitioner
from .rule_names import alias_rule
from .rules import get_rule
from .specs import TensorSpec

__all__ = ["TensorSpec", "alias_rule", "annotate", "get_rule", "partitioner"]
