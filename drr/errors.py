"""Faults in a pattern, reported at the line of its author, and matches that cannot be rewritten."""

import os
import sys
from typing import NoReturn

from xdsl.ir import Operation

from ..dialects.errors import PirkitError


class PatternError(PirkitError):
    """A pattern is wrong in itself."""


class Refusal(Exception):
    """A match cannot be rewritten. Nothing has changed."""

    def __init__(self, op: Operation, cause: str) -> None:
        super().__init__(cause)
        self.op = op
        self.cause = cause


def refuse(cause: object) -> NoReturn:
    """Name the line that called into this package."""
    frame = sys._getframe(1)
    while frame.f_back and os.path.dirname(frame.f_code.co_filename) == os.path.dirname(__file__):
        frame = frame.f_back
    raise PatternError(f"{frame.f_code.co_filename}:{frame.f_lineno}: {cause}") from None
