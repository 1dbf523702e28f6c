"""Check by running, or show exactly, that a rewrite keeps a program's results."""

from typing import TYPE_CHECKING

from ..dialects.exports import on_first_use

if TYPE_CHECKING:
    from .exact.verifier import NotEqual, Verdict, verify_programs

__all__ = ["NotEqual", "Verdict", "verify_programs"]
__getattr__ = on_first_use(__name__, dict.fromkeys(__all__, ".exact.verifier"))
