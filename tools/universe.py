"""What `xdsl-opt` and other xDSL compilers see."""

from collections.abc import Callable

from xdsl.passes import ModulePass
from xdsl.universe import Universe

from ..dialects.registration import dialect_factories
from ..passes.registry import BUILT_IN, find_pass


def _factory(name: str) -> Callable[[], type[ModulePass]]:
    def make() -> type[ModulePass]:
        cls = find_pass(name)
        assert cls is not None
        # xDSL requires a pass to carry the very name that it was asked for by.
        return cls if cls.name == name else type(cls.__name__, (cls,), {"name": name, "__module__": cls.__module__})

    return make


UNIVERSE = Universe(
    all_dialects=dialect_factories(),
    all_passes={spelled: _factory(spelled) for name in BUILT_IN for spelled in (name, name.replace("-", "_"))},
)
