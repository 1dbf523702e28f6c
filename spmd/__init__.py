"""Sharding: rules, propagation, resharding and lowering."""

from typing import TYPE_CHECKING

from ..dialects.exports import on_first_use

if TYPE_CHECKING:
    from .annotation import annotate
    from .partitioners import partitioner
    from .rule_names import alias_rule
    from .rules import get_rule
    from .specs import TensorSpec

__all__ = ["TensorSpec", "alias_rule", "annotate", "get_rule", "partitioner"]
__getattr__ = on_first_use(
    __name__,
    {
        "annotate": "annotation",
        "partitioner": "partitioners",
        "alias_rule": "rule_names",
        "get_rule": "rules",
        "TensorSpec": "specs",
    },
)
