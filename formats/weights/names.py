"""Which state of a program each tensor of a checkpoint is.

A parameter has two names in Paddle: its key in `state_dict`, and its own, such as `linear_0.w_0`. Optimizers name
their state after the second, and a program may use either. So a name is parsed into a parameter and a role.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ...dialects.define.definition import pd
from ...dialects.interface import Variable
from .stored import Contents, Key

STATE = "state/"
"""What precedes the names of state in a run's results."""
MASTER = "master"
_MASTER_SUFFIX = re.compile(r"@MASTER|[_/.]fp32_master_\d+")
_ROLE_SUFFIX = re.compile(r"(?:[_/.]fp32_master_\d+)?[_/.](?P<role>\w+)_\d+")
_SEPARATOR = re.compile(r"[_/.@]")


class Role(NamedTuple):
    """What some state is to a parameter: its `MASTER`, or an accumulator such as `moment1`."""

    parameter: str
    name: str


def spellings(key: Key) -> Iterator[str]:
    """Outer keys may be part of a name, as `encoder` is, or only a section, as `model` is. The longest is first."""
    for start in range(len(key)):
        yield ".".join(key[start:])
    if key[-1].startswith(STATE):
        yield key[-1].removeprefix(STATE)


class Names:
    """`files` are all that are loaded together: the weights' file tells which parameter an optimizer's name means."""

    def __init__(self, state: Mapping[str, Variable], files: Iterable[Contents]) -> None:
        self.state = state
        self.parameters = {name: name for name, variable in state.items() if variable.op.DEFINITION is pd.parameter}
        """The program's name for each name of a parameter."""
        for contents in files:
            for key, paddle_name in contents.paddle_names.items():
                names = [*spellings(key), paddle_name]
                known = next((name for name in names if name in state), None)
                if known in self.parameters and known is not None and not _is_master(key):
                    self.parameters.setdefault(key[-1], known)
                    self.parameters.setdefault(paddle_name, known)
        holders: dict[Role, list[str]] = {}
        for name in state:
            if name not in self.parameters and (role := self._parse(name)):
                holders.setdefault(role, []).append(name)
        self.by_role = {role: names[0] for role, names in holders.items() if len(names) == 1}

    def _parse(self, name: str) -> Role | None:
        for separator in reversed(list(_SEPARATOR.finditer(name))):
            parameter, suffix = self.parameters.get(name[: separator.start()]), name[separator.start() :]
            if parameter and _MASTER_SUFFIX.fullmatch(suffix):
                return Role(parameter, MASTER)
            if parameter and (found := _ROLE_SUFFIX.fullmatch(suffix)):
                return Role(parameter, found["role"])
        return None

    def find(self, key: Key, paddle_name: str | None) -> str | Role | None:
        """The name of the program's state; or a role for which the program has no state; or None."""
        if _is_master(key):
            parameter = self.parameters.get(key[-1])
            role = Role(parameter, MASTER) if parameter else None
        else:
            names = [*spellings(key), *filter(None, [paddle_name])]
            if known := next((name for name in names if name in self.state), None):
                return known
            if known := next((self.parameters[name] for name in names if name in self.parameters), None):
                return known
            role = next(filter(None, map(self._parse, names)), None)
        return role and self.by_role.get(role, role)


def _is_master(key: Key) -> bool:
    return key[-2:-1] == ("master_weights",)
