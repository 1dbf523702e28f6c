"""Let a package import each of its exports on first use, so that a command loads only what its job needs."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from .errors import suggest


def on_first_use(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """The package's `__getattr__`. `modules` lists, for each of its modules, the names that come from it."""
    homes = {name: module for module, names in modules.items() for name in names.split()}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}{suggest(name, homes)}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return find
