"""Misuse of programs as objects. Operands that do not fit an op raise `ShapeError`."""

from ..dialects.errors import PirkitError


class ErasedError(PirkitError):
    """An op, or a value or block of it, is used after it was erased or a pass replaced it."""


class ForeignValueError(PirkitError):
    """A value or an op of one program is used in another."""


class EditError(PirkitError):
    """An edit would break the program: a name is taken, or an op that is to be erased still has readers."""


class NotFoundError(PirkitError, LookupError):
    """There is no such operand, result, attribute, name or mapping."""
