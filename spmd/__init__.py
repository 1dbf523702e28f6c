"""Sharding: rules, propagation, resharding and lowering."""

from typing import TYPE_CHECKING

from ..dialects.exports import on_first_use

if TYPE_CHECKING:
    from .annotation.plan import annotate
    from .partitioners import partitioner
    from .rules.lookup import get_rule
    from .rules.names import alias_rule
    from .rules.specs import TensorSpec

__all__ = ["TensorSpec", "alias_rule", "annotate", "get_rule", "partitioner"]
__getattr__ = on_first_use(
    __name__,
    {
        "annotate": ".annotation.plan",
        "partitioner": ".partitioners",
        "alias_rule": ".rules.names",
        "get_rule": ".rules.lookup",
        "TensorSpec": ".rules.specs",
    },
)
