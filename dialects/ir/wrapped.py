"""Take a `pir.Program` wherever a module is taken, without importing `pir`."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..errors import PirkitError


class Wrapper(Protocol):
    @property
    def module(self) -> ModuleOp: ...
    @property
    def weights(self) -> Mapping[str, np.ndarray]: ...


AnyProgram = ModuleOp | Wrapper


def module_of(program: object) -> ModuleOp:
    module = getattr(program, "module", program)
    if not isinstance(module, ModuleOp):
        kind = f"{type(program).__module__}.{type(program).__name__}".removeprefix("builtins.")
        raise PirkitError(f"expected a pirkit.pir.Program or an xDSL module, not a {kind}")
    return module


def module_to_edit(program: object) -> ModuleOp:
    """The wrapper forgets what it knows of the module, and looks again when it is next built upon."""
    getattr(program, "_forget_index", lambda: None)()
    return module_of(program)


def weights_of(program: AnyProgram) -> Mapping[str, np.ndarray]:
    return {} if isinstance(program, ModuleOp) else program.weights
