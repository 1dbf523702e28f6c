"""The collectives on IR values."""

from typing import Any


def is_value(tensor: Any) -> bool:
    return False


def refuse_transfer(caller: str, tensor: Any) -> None:
    pass
