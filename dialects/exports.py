"""Let a package import each of its exports on first use, so that a command loads only what its job needs."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .errors import suggest


def on_first_use(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """The package's `__getattr__`. `modules` gives each name's module, as a relative import spells it."""

    def find(name: str) -> Any:
        if name not in modules:
            hint = suggest(name, sys.modules[package].__all__)
            raise AttributeError(f"module {package!r} has no attribute {name!r}{hint}")
        return getattr(importlib.import_module(modules[name], package), name)

    return find
