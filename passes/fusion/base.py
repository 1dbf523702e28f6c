"""What the fusion passes share."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..base import Form, Pass, PatternPass, Phase


@dataclass(frozen=True)
class GraphFusion(PatternPass):
    """In a plan it runs twice: lowering opens fused ops that need a collective inside, and their parts may fuse."""

    def parts(self) -> Sequence[Pass]:
        fields = {"phase": Phase.LOCAL, "needs": Form.LOCAL, "is_repeat": True, "__module__": __name__}
        return [self, type(type(self).__name__, (type(self),), fields)(**vars(self))]
