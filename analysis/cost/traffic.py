"""What collectives and transfers put on the wire."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from ...dialects.ir.operation import DefinedOp
from ...dialects.types import Meta
from .sizes import bytes_of


def kind_of(collective: DefinedOp) -> str:
    """Its name in statistics and reports. One that is started costs what the plain one does."""
    return collective.DEFINITION.short_name.removesuffix("_start")


def share_sent(kind: str, group_size: int) -> float:
    """As a multiple of the tensor that the rank hands in."""
    others = group_size - 1
    if kind == "all_reduce":
        return 2 * others / group_size
    if kind == "all_gather":
        return others
    if kind in ("reduce_scatter", "all_to_all"):
        return others / group_size
    return 0 if kind == "recv" else 1


def bytes_sent(collective: Mapping[str, Any]) -> float:
    """What one rank sends for an entry of its statistics, with ring algorithms."""
    return share_sent(collective["kind"], collective["group_size"]) * collective["bytes"]


class Message(NamedTuple):
    """A collective, or one end of a transfer."""

    value: SSAValue
    """The collective's result, or the value that travels."""
    kind: str
    axes: tuple[str, ...]
    group_size: int
    tensor: Meta | None
    """What the rank hands in, or in a transfer, receives."""
    times: int = 1
    peer: int | None = None
    """Between stages of a pipeline, the other one."""

    @property
    def sent(self) -> float:
        """Each time."""
        return share_sent(self.kind, self.group_size) * bytes_of(self.tensor)

    def repeated(self, times: int) -> "Message":
        return self._replace(times=self.times * times)
