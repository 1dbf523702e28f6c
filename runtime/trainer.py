"""A training run: ranks that keep their state from step to step, take new batches, and save and resume."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..analysis.state import learning_rates
from ..dialects.errors import PirkitError, suggest
from ..dialects.ir.places import place
from ..dialects.ir.program import main_function
from ..dialects.ps.job import interface_of, is_job
from ..formats.locating import weights_beside
from ..formats.programs import AnyProgram, module_of, open_program, weights_of
from ..formats.weights.checkpoint import SEED, STEP, Source, expect_fit, notes_as_state, read_checkpoint
from ..formats.weights.layers import with_copies
from ..formats.weights.names import STATE
from .live import LiveProgram, whole_number
from .rank import Tensors
from .shards import conformed


class Trainer:
    """Starts a program's ranks, which hold its state until `close`, or the end of a `with` block.

    params         a file, a dict, or a list of them, of which later ones win; they override the program's own weights
    learning_rate  a number, or a function from the number of steps taken to one; by default, as the state has it
    seed           for random ops; by default the checkpoint's, or 0

    Under a launcher, every rank makes the same calls, with the same whole batches.
    """

    notes: dict[str, Any]
    """Your own JSON values, such as the epoch. They are saved, and come back with the checkpoint."""

    def __init__(
        self,
        program: AnyProgram,
        params: Source | Sequence[Source] = (),
        *,
        learning_rate: float | Callable[[int], float] | None = None,
        seed: int | None = None,
        engine: str = "sim",
        load: Sequence[str] = (),
    ) -> None:
        opened = open_program(program)
        self._module = module = module_of(opened)
        if is_job(module):
            raise PirkitError(f"{place(module)}: a parameter-server job is trained by distributed.train_from_dataset")
        sources = [params] if isinstance(params, str | os.PathLike | Mapping) else list(params)
        own = weights_beside(program) if isinstance(program, str | os.PathLike) else weights_of(opened)
        checkpoint = read_checkpoint(module, sources, own)
        expect_fit(checkpoint, module)
        self.notes = checkpoint.notes
        self._schedule = learning_rate
        state = interface_of(module).state
        self._rates = {name: state[name].meta for name in learning_rates(main_function(module))}
        # Each step sets the rate, so a checkpoint need not have one.
        tensors = ({} if learning_rate is None else self._rate_state(0)) | checkpoint.given
        self._live = LiveProgram(module, tensors, checkpoint.source, seed, engine, load)
        self._live.__enter__()

    @property
    def steps(self) -> int:
        """How many steps have been taken, those before the checkpoint included."""
        return self._live.steps

    @property
    def ranks(self) -> list[dict[str, Any]]:
        """For each rank, what its last step did, as in `Result.ranks`."""
        return self._live.stats

    def step(self, inputs: Mapping[str, np.ndarray] = {}, *, learning_rate: float | None = None) -> Tensors:
        """Take one step on a whole batch, and give its fetches. A `learning_rate` here overrides the schedule."""
        inputs = conformed(self._live.variables.inputs, inputs, "input", f"step {self.steps}")
        if learning_rate is None:
            learning_rate = self._schedule(self.steps) if callable(self._schedule) else self._schedule
        if learning_rate is not None:
            self._live.load(self._rate_state(learning_rate))
        return {name: series[0] for name, series in self._live.run(inputs, 1).items()}

    def _rate_state(self, rate: float) -> Tensors:
        if len(self._rates) != 1:
            held = f"has several ({', '.join(self._rates)}); set them with set_state_dict"
            cause = held if self._rates else "computes its own, takes it as an input, or has no optimizer"
            raise PirkitError(f"{place(self._module)}: cannot set the learning rate: the program {cause}")
        if not isinstance(rate, int | float | np.number | np.ndarray) or not 0 <= float(rate) < math.inf:
            raise PirkitError(f"the learning rate must be a finite number that is not negative, not {rate!r}")
        return {name: np.full(tensor.shape, float(rate), tensor.dtype) for name, tensor in self._rates.items()}

    def state_dict(self, names: Sequence[str] | None = None) -> Tensors:
        """Copies of the state as whole tensors: the named ones, or all that is needed to go on."""
        state = self._live.variables.state
        self._expect_state(names or ())
        found = {name: np.array(tensor) for name, tensor in self._live.read(state if names is None else names)}
        return found | (self._live.position() if names is None else {})

    def set_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Replace some of the state; none, unless all of it fits. Masters and tied copies follow their parameters."""
        live, variables = self._live, self._live.variables.state
        new = {name: np.array(value) for name, value in state.items() if name not in (STEP, SEED)}
        self._expect_state(list(new))
        steps, seed = (whole_number(state, *each, "set_state_dict") for each in ((STEP, live.steps), (SEED, live.seed)))
        conformed({name: variables[name] for name in new}, new, "state", "set_state_dict")
        new = with_copies(self._module, new, variables)
        live.load(conformed({name: variables[name] for name in new}, new, "state", "set_state_dict"))
        live.steps, live.seed = steps, seed

    def _expect_state(self, names: Sequence[str]) -> None:
        state = self._live.variables.state
        for name in names:
            if name not in state:
                raise PirkitError(f"{place(self._module)}: the program has no state {name!r}{suggest(name, state)}")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all the state to one `.npz`, atomically. It is `params` for a run on any mesh and any engine."""
        live, notes = self._live, notes_as_state(self.notes)
        state = chain(live.read(live.variables.state), live.position().items(), notes.items())
        live.write(Path(path), ((STATE + name, tensor) for name, tensor in state))

    def close(self) -> None:
        """End the ranks. What was not saved is lost."""
        self._live.__exit__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        self._live.__exit__(failure)
