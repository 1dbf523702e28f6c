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


class Unsupported(ShapeError):
    """A valid form of one of Paddle's ops that its definition here does not cover. A reader keeps it as it is."""

    def __init__(self, form: str) -> None:
        super().__init__(f"it is not supported with {form}")
        self.form = form


def require_supported(condition: object, form: str) -> None:
    if not condition:
        raise Unsupported(form)
