"""The errors that users see."""

import difflib
from collections.abc import Iterable


class PirkitError(Exception):
    """Bad input. The message names the place and the cause, and needs no traceback."""


class ShapeError(PirkitError):
    """An op's operands or attributes do not fit together."""


class PirkitWarning(UserWarning):
    """Something was accepted that the user should know about."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A clause offering the nearest known names, or nothing if none is near."""
    near = difflib.get_close_matches(name, sorted(known), n=3, cutoff=0.6)
    return f"; did you mean {' or '.join(map(repr, near))}?" if near else ""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ShapeError(message)
