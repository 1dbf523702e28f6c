"""Where the interpreter is, for another thread to read."""

from dataclasses import dataclass

from xdsl.ir import Operation


@dataclass
class Position:
    op: Operation | None = None
    step: int = 0
    steps: int = 1


position = Position()
