"""Programs: a module and its weights."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import numpy as np
from xdsl import ir
from xdsl.dialects.builtin import ModuleOp

from ...dialects.errors import PirkitError, ShapeError, suggest
from ...dialects.interface import Interface, stored_state
from ...dialects.ir.program import copy_of, main_function, new_program
from ...dialects.ps.job import interface_of
from ...dialects.types import is_half, show_shape
from ...dialects.verification import verify
from ...formats.mlir.text import print_mlir
from ...formats.weights.checkpoint import SEED, STEP
from ...formats.weights.layers import layered, with_copies
from ..errors import NotFoundError
from .cloning import IrMapping
from .handles import users_line
from .index import Lookups


class ProgramBase:
    """What a `Program` knows of itself."""

    weights: dict[str, np.ndarray]
    """The state by name, as whole tensors."""
    random_seed: int
    """Seeds the initial values of parameters."""

    def __init__(self) -> None:
        self._adopt(new_program(ir.Block()))

    def _adopt(self, module: ModuleOp) -> None:
        self.module = module
        self.weights = {}
        self.random_seed = 0

    @property
    def module(self) -> ModuleOp:
        """The IR itself: an edit through either is seen through both."""
        return self._module

    @module.setter
    def module(self, module: ModuleOp) -> None:
        self._module = module
        vars(module)["_pir_handle"] = self

    @classmethod
    def from_module(cls, module: ModuleOp, weights: Mapping[str, np.ndarray] | None = None) -> Self:
        """The program of an xDSL module, which is not copied. A module has one program."""
        if not isinstance(module, ModuleOp):
            raise PirkitError(f"{users_line()}: expected an xDSL ModuleOp, got {type(module).__name__}")
        found: Self | None = getattr(module, "_pir_handle", None)
        if found is None or found.module is not module:
            main_function(module)
            found = cls.__new__(cls)
            found._adopt(module)
        if weights is not None:
            found.weights = dict(weights)
        return found

    def clone(self, mapping: IrMapping | None = None) -> Self:
        """A copy, which shares the arrays of the weights. `mapping` receives each value's copy."""
        values: dict[ir.SSAValue, ir.SSAValue] = {}
        copy = self.from_module(copy_of(self.module, values), self.weights)
        copy.random_seed = self.random_seed
        if mapping is not None:
            mapping._values.update(values)
        return copy

    def verify(self) -> None:
        """Raise unless each op fits its operands and follows their definitions. Edits are not checked one by one."""
        verify(self.module)

    def _interface(self) -> Interface:
        return interface_of(self.module)

    def _forget_index(self) -> None:
        Lookups.of(self.module).forget_index()

    def state_dict(self) -> dict[str, np.ndarray]:
        """The state, by name, as far as it has values."""
        weights = layered(self.module, self.weights)
        found = {name: variable.value_in(weights) for name, variable in self._interface().state.items()}
        return {name: array for name, array in (found | {STEP: weights.get(STEP)}).items() if array is not None}

    def set_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Replace some of the weights; none, unless all of them fit. Masters, tied copies and folded state follow."""
        variables = stored_state(self._interface().state) | self._interface().state
        arrays = {name: np.asarray(array) for name, array in state.items()}
        for name, array in arrays.items():
            if name in (STEP, SEED):
                continue
            wanted = named("state", variables, name).meta
            is_rounded = array.dtype == np.float32 and is_half(wanted.dtype)  # the original weights of a 16-bit program
            if not wanted.admits(array.shape, wanted.dtype if is_rounded else array.dtype):
                raise ShapeError(f"{users_line()}: {name!r} is {wanted}, not {show_shape(array.shape)} {array.dtype}")
        weights = layered(self.module, self.weights, with_copies(self.module, arrays, self.weights))
        self.weights.clear()
        self.weights.update(weights)

    def _optimized_guard(self, param_and_grads: Any) -> AbstractContextManager[None]:
        """Paddle's optimizers build within this. It does nothing there either."""
        return nullcontext()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = self.clone()
        copy.weights = {name: array.copy() for name, array in self.weights.items()}
        return copy

    def __str__(self) -> str:
        return print_mlir(self.module)


def named(what: str, variables: Mapping[str, Any], name: str) -> Any:
    if name not in variables:
        raise NotFoundError(f"{users_line()}: the program has no {what} {name!r}{suggest(name, variables)}")
    return variables[name]
