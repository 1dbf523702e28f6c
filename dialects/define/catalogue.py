"""Every op by name. A family of `pd_op` is imported when one of its ops is first asked for, to keep the start quick."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

from .. import pd_op
from ..errors import PirkitError
from ..pd_op._index import FAMILIES


class _Entry(Protocol):
    name: str
    kernel: Callable[..., Any]


_Op = TypeVar("_Op", bound=_Entry)

_FAMILY_OF = {f"pd_op.{name}": family for family, names in FAMILIES.items() for name in names.split()}


def family_names() -> list[str]:
    prefix = f"{pd_op.__name__}."
    return [module.name.removeprefix(prefix) for module in pkgutil.walk_packages(pd_op.__path__, prefix)]


class Catalogue(Mapping[str, _Op]):
    def __init__(self) -> None:
        self.defined: dict[str, _Op] = {}
        self._imported: set[str] = set()
        self._is_complete = False

    def _import(self, family: str) -> None:
        if family not in self._imported:
            importlib.import_module(f"{pd_op.__name__}.{family}")
            self._imported.add(family)

    def _import_all(self) -> None:
        if self._is_complete:
            return
        for family in family_names():
            self._import(family)
        self._is_complete = True

    def add(self, op: _Op) -> None:
        is_built_in = op.kernel.__module__.startswith(pd_op.__name__)
        if not is_built_in and op.name in _FAMILY_OF:
            self._import(_FAMILY_OF[op.name])
        if self.defined.setdefault(op.name, op) is not op:
            raise PirkitError(f"op {op.name} is already defined")

    def get(self, name: str, default: _Op | None = None) -> _Op | None:  # pyright: ignore[reportIncompatibleMethodOverride]
        if family := _FAMILY_OF.get(name):
            self._import(family)
        if name not in self.defined and name.startswith("pd_op."):
            # The index is only a hint. It need not be doubted for Paddle's in-place form of an op that it lists.
            if name in _FAMILY_OF or name.removesuffix("_") not in _FAMILY_OF:
                self._import_all()
        return self.defined.get(name, default)

    def __getitem__(self, name: str) -> _Op:
        if (found := self.get(name)) is None:
            raise KeyError(name)
        return found

    def __delitem__(self, name: str) -> None:
        del self.defined[name]

    def __iter__(self) -> Iterator[str]:
        self._import_all()
        return iter(self.defined)

    def __len__(self) -> int:
        self._import_all()
        return len(self.defined)
