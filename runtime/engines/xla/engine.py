"""Ranks that are XLA's devices. Their state stays there, and each step overwrites it in place."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from xdsl.dialects import func

from ....dialects.errors import PirkitError
from ....dialects.ir.places import place
from ....formats.stablehlo.step import Buffer, Signature, Step, jax_settings, trace_step
from ....formats.stablehlo.values import resized
from ....spmd.dynamic.selections import without_selections
from ...rank import RankResult, Tensors
from ..ranks import Ranks, Shards
from .devices import Devices

_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_allow_excess_precision": False,  # a 16-bit result is rounded: loss scaling must see it overflow
    "xla_cpu_enable_fast_min_max": False,  # a NaN stays one
    # By default XLA ends the process if a rank waits 40 s for another, as stages that share a few cores do.
    "xla_cpu_collective_call_warn_stuck_seconds": 600,
    "xla_cpu_collective_call_terminate_timeout_seconds": 3600,
}


class XlaRanks(Ranks):
    def __init__(self, function: func.FuncOp) -> None:
        self._signature = Signature(without_selections(function))
        self._mesh, self._label = self._signature.mesh, place(function)
        self._devices = Devices(self._mesh.size, self._label)
        self.is_first = self._devices.is_first
        self._grid = jax.sharding.Mesh(np.array(self._devices.all).reshape(self._mesh.sizes), self._mesh.names)
        self._compiled: dict[str, list[tuple[Step, Any]]] = {}
        """By the shapes of the inputs."""
        self._buffers = self._signature.state | self._signature.frozen
        self._arrays: dict[str, jax.Array] = {}

    def _put(self, buffer: Buffer, shards: Sequence[Shards]) -> jax.Array:
        parts = []
        for rank, device in self._devices.own.items():
            part = np.zeros(buffer.padded, buffer.dtype)  # a copy: the caller's array must not be donated
            for name in buffer.shards:
                if name in shards[rank]:
                    shard = np.asarray(shards[rank][name])
                    part[tuple(map(slice, shard.shape))] = shard
            parts.append(jax.device_put(part.reshape(buffer.local_shape), device))
        sharding = NamedSharding(self._grid, buffer.spec)
        return jax.make_array_from_single_device_arrays(buffer.global_shape(self._mesh), sharding, parts)

    def _get(self, buffers: Mapping[str, Buffer], arrays: Mapping[str, jax.Array]) -> list[Tensors]:
        found: dict[int, Tensors] = {rank: {} for rank in self._devices.own}
        for key, buffer in buffers.items():
            parts = {shard.device: shard.data for shard in arrays[key].addressable_shards}
            for rank, device in self._devices.own.items():
                part = np.asarray(parts[device]).reshape(buffer.padded)
                held = {name: shapes[rank] for name, shapes in buffer.shards.items() if rank in shapes}
                found[rank] |= {name: np.array(resized(part, shape)) for name, shape in held.items()}
        return self._devices.gathered(list(found.values()))

    def load(self, state: Sequence[Shards]) -> None:
        names = {name for own in state for name in own}
        with jax_settings():
            for key, buffer in self._buffers.items():
                if names.isdisjoint(buffer.shards):
                    continue
                shards = state
                if not names.issuperset(buffer.shards) and key in self._arrays:
                    shards = [{**old, **new} for old, new in zip(self._get({key: buffer}, self._arrays), state)]
                self._arrays[key] = self._put(buffer, shards)

    def _compiled_for(self, inputs: Sequence[Tensors]) -> tuple[Step, Any]:
        names = self._signature.variables.inputs
        shards = {name: {rank: own[name] for rank, own in enumerate(inputs) if name in own} for name in names}
        shapes = {name: {rank: shard.shape for rank, shard in own.items()} for name, own in shards.items()}
        made = self._compiled.setdefault(repr(shapes), [])
        for step, executable in made:
            if all(
                np.array_equal(x, shards[name][rank]) for name, own in step.sizes.items() for rank, x in own.items()
            ):
                return step, executable
        step = trace_step(self._signature, shapes, self._grid, shards)
        with jax_settings():
            made.append((step, step.traced.lower().compile(_COMPILER_OPTIONS)))
        return made[-1]

    def run(self, inputs: Sequence[Tensors], seed: int, steps: range) -> list[RankResult]:
        try:
            step, executable = self._compiled_for(inputs)
            with jax_settings():
                fed = {key: self._put(buffer, inputs) for key, buffer in step.inputs.items()}
                self.is_sound = False  # the state is donated, so a step that fails takes it along
                fetched = [self._step(step, executable, fed, np.array([seed, index], np.uint64)) for index in steps]
                self.is_sound = True
        except jax.errors.JaxRuntimeError as error:
            raise PirkitError(f"{self._label}: XLA failed: {error}") from error
        stats = self._stats(executable)
        return [RankResult([own[rank] for own in fetched], dict(stats)) for rank in range(self._mesh.size)]

    def _step(self, step: Step, executable: Any, fed: Mapping[str, jax.Array], position: np.ndarray) -> list[Tensors]:
        signature = self._signature
        state, frozen = ({key: self._arrays[key] for key in side} for side in (signature.state, signature.frozen))
        results = executable(state, frozen, fed, jax.device_put(position, NamedSharding(self._grid, PartitionSpec())))
        self._arrays |= results["state"] | results["created"]
        self._buffers |= step.results["created"]
        own = {shard.device: shard.data.item() for shard in results["fault"].addressable_shards}
        faults = np.array(self._devices.gathered([own[device] for device in self._devices.own.values()]))
        if faults.any():
            rank = int(np.flatnonzero(faults)[0])
            raise PirkitError(f"rank {rank}: " * (len(faults) > 1) + step.faults[faults[rank] - 1])
        return self._get(step.results["fetches"], results["fetches"])

    def _stats(self, executable: Any) -> dict[str, Any]:
        """XLA plans the same memory for every rank, and keeps no record of collectives."""
        held = sum(np.prod(buffer.padded, dtype=int) * buffer.dtype.itemsize for buffer in self._buffers.values())
        plan = executable.memory_analysis()
        results = plan.output_size_in_bytes - plan.alias_size_in_bytes
        peak = plan.argument_size_in_bytes + results + plan.temp_size_in_bytes
        return {"state_bytes": int(held), "peak_bytes": peak, "collectives": None}

    def read(self, names: Sequence[str]) -> list[Tensors]:
        wanted = set(names)
        buffers = {key: buffer for key, buffer in self._buffers.items() if not wanted.isdisjoint(buffer.shards)}
        held = self._get({key: buffer for key, buffer in buffers.items() if key in self._arrays}, self._arrays)
        return [{name: shard for name, shard in own.items() if name in wanted} for own in held]

    def abandon(self) -> None:
        self._devices.abandon()

    def close(self) -> None:
        self._arrays, self._compiled = {}, {}
