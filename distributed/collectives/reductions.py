"""The kinds of reduction, as Paddle numbers them."""

from enum import IntEnum

from ..errors import CommunicationError


class ReduceOp(IntEnum):
    """How a collective combines the members' tensors."""

    SUM = 0
    MAX = 1
    MIN = 2
    PROD = 3
    AVG = 4


_KINDS = {int(op): op.name.lower() for op in ReduceOp}


def kind_of(caller: str, op: int) -> str:
    if not isinstance(op, int) or op not in _KINDS:
        raise CommunicationError(f"{caller}: op must be one of ReduceOp.{{SUM, MAX, MIN, PROD, AVG}}, not {op!r}")
    return _KINDS[op]
