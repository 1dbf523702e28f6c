"""The time that ranks take for a run of kernels and messages."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from ...dialects.define.definition import dist
from ...dialects.dist.placement import Axes, Mesh
from ...dialects.ir.operation import is_op
from .cluster import Cluster
from .kernels import Kernel, kernel_seconds
from .links import collective_seconds, transfer_seconds
from .sizes import bytes_of
from .traffic import Message
from .walk import Event

Seconds = dict[str, float]
"""By what they are spent on: one of the parts below, or a collective such as "all_reduce over dp"."""
PRODUCTS, MEMORY_BOUND, RECOMPUTE, OPTIMIZER, IDLE = "products", "memory-bound ops", "recompute", "optimizer", "idle"


class Clock:
    """One rank's. Kernels and messages run one after another; only a started collective lets the rank go on."""

    def __init__(
        self, mesh: Mesh, coordinates: Mapping[str, int], cluster: Cluster, part_of: Mapping[Operation, str]
    ) -> None:
        """`part_of` holds the ops whose time has a part of its own."""
        self.mesh = mesh
        self.coordinates = coordinates
        self.cluster = cluster
        self.part_of = part_of
        self.now = 0.0
        self.spent: Seconds = defaultdict(float)
        self._group_free: dict[Axes, float] = {}
        self._arrivals: dict[SSAValue, tuple[float, str]] = {}

    def run(self, events: Iterable[Event]) -> None:
        for op, work in events:
            if isinstance(work, Kernel):
                part = self.part_of.get(op) or (PRODUCTS if work.flops else MEMORY_BOUND)
                self.wait_until(self.now + kernel_seconds(work, self.cluster), part)
            elif work is not None:
                self._communicate(op, work)
            elif op.operands[0] in self._arrivals:
                self.wait_until(*self._arrivals[op.operands[0]])

    def wait_until(self, time: float, part: str = IDLE) -> None:
        if time > self.now:
            self.spent[part] += time - self.now
            self.now = time

    def _communicate(self, op: Operation, message: Message) -> None:
        """A group's messages end in the order in which they began. A transfer takes its sender's time."""
        if message.kind == "recv" or not set(message.axes) <= set(self.mesh.names):
            return
        start = max(self.now, self._group_free.get(message.axes, 0))
        end = self._group_free[message.axes] = start + self._seconds(message)
        part = f"{message.kind} over {', '.join(message.axes)}"
        if is_op(op, dist.all_reduce_start):
            self._arrivals[message.value] = (end, part)
        else:
            self.wait_until(end, part)

    def _seconds(self, message: Message) -> float:
        size = bytes_of(message.tensor)
        if message.kind != "send":
            return collective_seconds(message.kind, size, message.axes, self.mesh, self.cluster)
        (axis,) = message.axes
        here = self.coordinates[axis]
        ends = (0, self.mesh.ways([axis]) - 1)
        peers = ends if message.peer is None else [message.peer]
        return message.times * max(transfer_seconds(size, axis, here, peer, self.mesh, self.cluster) for peer in peers)


def run_together(clocks: Sequence[Clock], events: Sequence[Iterable[Event]], order: Iterable[Operation]) -> None:
    """Ranks on different sub-meshes of one program, whose ops are in `order`. Each waits for what another sends it."""
    turns: dict[Operation, list[tuple[Clock, Event]]] = defaultdict(list)
    for clock, own in zip(clocks, events):
        for event in own:
            turns[event.op].append((clock, event))
    for op in order:
        messages = [(clock, event.work) for clock, event in turns[op] if isinstance(event.work, Message)]
        for clock, message in messages:
            if message.kind not in ("send", "recv"):
                clock.wait_until(_latest_of_group(clock, message, [other for other, _ in messages]))
        for clock, event in turns[op]:
            clock.run([event])
        senders = [clock for clock, message in messages if message.kind == "send"]
        for clock, message in messages:
            if message.kind == "recv":
                clock.wait_until(_latest_of_group(clock, message, senders))


def _latest_of_group(clock: Clock, message: Message, others: Iterable[Clock]) -> float:
    shared = [(axis, position) for axis, position in clock.coordinates.items() if axis not in message.axes]
    members = (other for other in others if all(other.coordinates[axis] == position for axis, position in shared))
    return max((member.now for member in members), default=0)
