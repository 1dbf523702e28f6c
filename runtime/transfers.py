"""Messages between two ranks, and `dist.transfer` in terms of them."""

from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dialects.define.context import KernelContext
from ..dialects.dist.ops import combine, part
from ..dialects.dist.program import mesh_of
from ..dialects.dist.submeshes import EVERY
from ..dialects.errors import PirkitError
from ..dialects.ir.places import describe


@dataclass(frozen=True)
class Transfer:
    """A send, which never waits, or, without a tensor, a receive."""

    peer: int
    key: tuple[int, ...]
    axis: str
    description: str
    tensor: np.ndarray | None = None


@dataclass(frozen=True)
class Mail:
    """A send of any `body`, which never waits; or a receive, from the peer or from anyone, which gets the sender and
    the body. Mail between two ranks keeps its order."""

    peer: int | None
    description: str = ""
    body: Any = None


@dataclass(frozen=True)
class Note:
    """Progress, for whoever started the ranks."""

    value: Any


class Courier:
    """One rank's transfers in one step. Both ends count their messages, which tells them apart."""

    def __init__(self, context: KernelContext) -> None:
        self.context, self.counts = context, Counter[tuple[int, bool]]()

    def message(self, op: Any, position: int, tensor: np.ndarray | None = None) -> Transfer:
        (axis,), function = op["over"].names, op
        while function.name != "func.func":
            function = function.parent_op()
        peer = mesh_of(function).rank({**self.context.coordinates, axis: position})
        self.counts[peer, tensor is None] += 1
        key = (-1, *self.context.moment[:2], self.counts[peer, tensor is None])
        return Transfer(peer, key, axis, f"{describe(op)}, for a value from rank {peer}", tensor)

    def transfer(self, op: Any, x: np.ndarray | None) -> Generator[Transfer, Any, np.ndarray | None]:
        """None on a rank that is no target."""
        over, dims, own = op["over"], op["dim"], None
        here = over.rank(self.context.coordinates)
        sources, targets = (range(over.size) if op[end] == EVERY else [op[end]] for end in ("source", "target"))
        for target in targets if here in sources else ():
            assert x is not None
            shard = part(x, dims[0], over, over.coordinates(target)) if dims and op["target"] == EVERY else x
            if target == here:
                own = shard.copy()
            else:
                yield self.message(op, target, shard)
        if here not in targets:
            return None
        shards: list[Any] = []
        for source in sources:
            shards.append(own if source == here else (yield self.message(op, source)))
        try:
            if op["source"] != EVERY:
                return shards[0]
            return np.concatenate(shards, dims[0]) if dims else combine(shards, op["kind"])
        except ValueError as error:
            raise PirkitError(f"{describe(op)}: {error}") from None
