"""The time that one rank takes for a run of kernels and messages."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from xdsl.ir import SSAValue

from ...dialects.define.definition import dist
from ...dialects.dist.placement import Mesh
from ...dialects.ir.operation import is_op
from .cluster import Cluster
from .kernels import Kernel, kernel_seconds
from .links import collective_seconds, transfer_seconds
from .sizes import bytes_of
from .traffic import Message
from .walk import Event

Seconds = dict[str, float]
"""By what they are spent on."""


class Clock:
    """Kernels run one after another. So do messages, and only a started collective lets kernels run meanwhile."""

    def __init__(self, mesh: Mesh, coordinates: Mapping[str, int], cluster: Cluster) -> None:
        self.mesh = mesh
        self.coordinates = coordinates
        self.cluster = cluster
        self.now = 0.0
        self.spent: Seconds = defaultdict(float)
        self._links_free: dict[tuple[str, ...], float] = {}
        self._arrivals: dict[SSAValue, tuple[float, str]] = {}

    def run(self, events: Iterable[Event]) -> Seconds:
        for op, work in events:
            if isinstance(work, Kernel):
                part = "products" if work.flops else "memory-bound"
                self._wait_until(self.now + kernel_seconds(work, self.cluster), part)
            elif work is None:
                self._wait_until(*self._arrivals.get(op.operands[0], (0, "")))
            else:
                end = max(self.now, self._links_free.get(work.axes, 0)) + self._message_seconds(work)
                self._links_free[work.axes] = end
                part = f"{work.kind} over {', '.join(work.axes)}"
                if is_op(op, dist.all_reduce_start):
                    self._arrivals[work.value] = (end, part)
                else:
                    self._wait_until(end, part)
        return self.spent

    def _wait_until(self, time: float, part: str) -> None:
        if time > self.now:
            self.spent[part] += time - self.now
            self.now = time

    def _message_seconds(self, message: Message) -> float:
        size = bytes_of(message.tensor)
        if message.kind == "recv" or not set(message.axes) <= set(self.mesh.names):
            return 0.0
        if message.kind != "send":
            return collective_seconds(message.kind, size, message.axes, self.mesh, self.cluster)
        (axis,) = message.axes
        here = self.coordinates[axis]
        peer = self.mesh.ways([axis]) - 1 - here if message.peer is None else message.peer
        return message.times * transfer_seconds(size, axis, here, peer, self.mesh, self.cluster)
