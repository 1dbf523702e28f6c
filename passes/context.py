"""What passes leave behind: their reports, and the attributes that they share."""

from dataclasses import dataclass, field
from typing import Any

from xdsl.passes import ModulePass

from ..formats.programs import OpenProgram


@dataclass
class Report:
    """What one pass did."""

    name: str
    explain: bool = False
    seconds: float = 0.0
    applied: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    near_misses: list[str] = field(default_factory=list)
    parts: dict[str, "Report"] = field(default_factory=dict, repr=False)
    """Of a pass that runs others: what each of them did, which the fields above include."""

    def count(self, what: str, times: int = 1) -> None:
        if times:
            self.applied[what] = self.applied.get(what, 0) + times


class PassContext:
    """The passes that have run, their reports, and attributes that callers share."""

    def __init__(self) -> None:
        self.passes: list[ModulePass] = []
        self.reports: list[Report] = []
        self.programs: list[OpenProgram] = []
        """The main programs that were last rewritten. One that was given as a path is found only here."""
        self._attributes: dict[str, Any] = {}

    @property
    def program(self) -> OpenProgram:
        """The first of `programs`."""
        return self.programs[0]

    def set_attr(self, key: str, value: Any) -> None:
        self._attributes[key] = value

    def get_attr(self, key: str, default: Any = None) -> Any:
        return self._attributes.get(key, default)


class Reports(list[Report]):
    """Each pass's report, and the `program` that the passes rewrote."""

    def __init__(self, context: PassContext) -> None:
        super().__init__(context.reports)
        self.program = context.program
