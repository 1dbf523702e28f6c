"""A program's step as one function of JAX: its arguments, its results, and how they lie on the mesh."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from xdsl.dialects import func
from xdsl.ir import Operation

from ...analysis.dataflow import backward_slice
from ...analysis.shapes.facts import Fact
from ...analysis.shapes.shards import Shape
from ...analysis.stacks import without_stacks
from ...dialects.dist.jobs import is_pipelined
from ...dialects.dist.placement import Axes, Mesh
from ...dialects.dist.program import is_local, mesh_of
from ...dialects.interface import Variable, interface
from ...dialects.ir.places import describe
from ...dialects.types import meta, product, show_shape
from ..weights.stored import shape_of
from .kernels import tracing_kernels
from .pipeline import Ticks
from .values import Scope, Value, fact_of, largest, shared_slots
from .walk import CannotCompile, Values, run_ops

Shapes = Mapping[str, Mapping[int, Shape]]
"""For each tensor, the shape of its shard on each rank that holds it."""
Examples = Mapping[str, Mapping[int, np.ndarray]]
"""For each input, its shard on each rank that holds it."""
_MOST_SIZES = 4
"""An input of up to so many integers may be a size, or a loop's count."""


@contextmanager
def jax_settings() -> Iterator[None]:
    """Programs hold int64, and float32 means float32 on an accelerator too."""
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


@dataclass(frozen=True)
class Buffer:
    """An argument or a result. Tensors of one kind that different ranks hold, as stages do, share one."""

    shards: Shapes
    dtype: np.dtype
    dims: tuple[Axes, ...]
    """The axes that split each dimension."""
    stacked: Axes
    """The other axes along which ranks hold different things. If any, they split one more, first dimension."""

    @property
    def name(self) -> str:
        return "|".join(self.shards)

    @property
    def padded(self) -> Shape:
        return largest(shape for own in self.shards.values() for shape in own.values())

    @property
    def local_shape(self) -> Shape:
        return (1,) * bool(self.stacked) + self.padded

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(*[self.stacked] * bool(self.stacked), *(axes or None for axes in self.dims))

    def global_shape(self, mesh: Mesh) -> Shape:
        splits = (self.stacked,) * bool(self.stacked) + self.dims
        return tuple(size * mesh.ways(axes) for size, axes in zip(self.local_shape, splits))


def _buffers(mesh: Mesh, variables: Mapping[str, Variable], shapes: Shapes) -> dict[str, Buffer]:
    kinds: dict[str, tuple[Any, Any]] = {}
    for name, variable in variables.items():
        placement, holders = variable.placement, [mesh.coordinates(rank) for rank in shapes[name]]
        on_some = {axis for axis, size in zip(mesh.names, mesh.sizes) if len({at[axis] for at in holders}) < size}
        differing = on_some | {axis for axis, _ in placement.partial}
        stacked = tuple(axis for axis in mesh.names if axis in differing)
        kinds[name] = (largest(shapes[name].values()), variable.meta.dtype, placement.dims, stacked), shapes[name]
    buffers = [Buffer({name: shapes[name] for name in names}, *kinds[names[0]][0][1:]) for names in shared_slots(kinds)]
    return {buffer.name: buffer for buffer in buffers}


def shard_shapes(mesh: Mesh, variable: Variable, whole: Shape) -> dict[int, Shape]:
    ranks = [rank for rank in range(mesh.size) if variable.is_on(mesh, rank)]
    return {rank: shape_of(variable.placement.piece(whole, mesh, rank)) for rank in ranks}


def ranks_mesh(function: func.FuncOp) -> Mesh:
    return mesh_of(function) if is_local(function) else Mesh()


class Signature:
    """What does not depend on the sizes of the inputs."""

    def __init__(self, function: func.FuncOp) -> None:
        function = without_stacks(function)
        self.function, self.mesh, self.variables = function, ranks_mesh(function), interface(function)
        state, writes = self.variables.state, self.variables.writes
        for variable in state.values():
            if not variable.meta.is_static:
                raise CannotCompile(variable.op, "state must have a static shape")
        shapes = {name: shard_shapes(self.mesh, variable, variable.meta.shape) for name, variable in state.items()}
        self.state = _buffers(self.mesh, {name: x for name, x in state.items() if name in writes}, shapes)
        self.frozen = _buffers(self.mesh, {name: x for name, x in state.items() if name not in writes}, shapes)


class Step:
    """`main(state, frozen, inputs, position) -> {state, created, fetches, fault}`, traced for inputs of some shapes.

    `devices` is a mesh of JAX, real or abstract. The step serves only the values in `sizes`, and checks that.
    """

    def __init__(self, signature: Signature, inputs: Shapes, devices: Any, sizes: Examples) -> None:
        self.signature, self.mesh, self.sizes = signature, signature.mesh, sizes
        self.inputs = _buffers(self.mesh, signature.variables.inputs, inputs)
        self.faults: list[str] = []
        self.results: dict[str, dict[str, Buffer]] = {"state": signature.state}
        """Tracing finds the others: `created` is state that the program writes without reading it."""
        self._devices = devices
        self._arguments = (signature.state, signature.frozen, self.inputs)
        arguments = [{name: self._like(buffer) for name, buffer in side.items()} for side in self._arguments]
        position = jax.ShapeDtypeStruct((2,), np.uint64, sharding=self._sharding(PartitionSpec()))

        def main(state: Any, frozen: Any, inputs: Any, position: Any) -> Any:
            # The kernels' context gets tracers, which must not outlive this call.
            return copy_context().run(self._on_all_ranks, state, frozen, inputs, position)

        with jax_settings(), tracing_kernels():
            self.traced = jax.jit(main, donate_argnames="state", keep_unused=True).trace(*arguments, position)

    def _sharding(self, spec: PartitionSpec) -> NamedSharding | None:
        return None if self._devices is None else NamedSharding(self._devices, spec)

    def _like(self, buffer: Buffer) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(buffer.global_shape(self.mesh), buffer.dtype, sharding=self._sharding(buffer.spec))

    def _on_all_ranks(self, *arguments: Any) -> Any:
        if self.mesh.size == 1:
            return self._on_one_rank(*arguments)
        in_specs = (*({name: x.spec for name, x in side.items()} for side in self._arguments), PartitionSpec())
        out_specs: dict[str, Any] = {"fault": PartitionSpec(self.mesh.names)}

        def on_one_rank(*own: Any) -> Any:
            results = self._on_one_rank(*own)
            out_specs.update({key: {name: x.spec for name, x in side.items()} for key, side in self.results.items()})
            return results

        # JAX reads `out_specs` only after it has traced the function.
        mapped = jax.shard_map(on_one_rank, mesh=self._devices, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return mapped(*arguments)

    def _on_one_rank(self, state: Any, frozen: Any, inputs: Any, position: Any) -> Any:
        function, variables, mesh = self.signature.function, self.signature.variables, self.mesh
        rank = lax.axis_index(mesh.names) if mesh.size > 1 else np.int32(0)
        scope = Scope(mesh, range(mesh.size), rank, jnp.int32(0), self.faults, tuple(position))
        given: dict[str, Value] = {}
        for arrays, buffers in zip((state, frozen, inputs), self._arguments):
            for buffer in buffers.values():
                array = arrays[buffer.name].reshape(buffer.padded)
                for name, shapes in buffer.shards.items():
                    given[name] = Value({rank: Fact(meta(x, buffer.dtype)) for rank, x in shapes.items()}, array)
        for name, shards in self.sizes.items():
            fixed = Value({rank: fact_of(shard) for rank, shard in shards.items()})
            differs = (scope.array(given[name]) != scope.array(fixed)).any() & scope.among(shards)
            scope.check(differs, f"{describe(variables.inputs[name].op)}: {name!r} is not what the step was made for")
            given[name] = fixed
        values: Values = {x.value: given[name] for name, x in (variables.inputs | variables.state).items()}
        if is_pipelined(function):
            held = Ticks(scope, function).run(values)
        else:
            run_ops(scope, list(function.body.block.ops)[:-1], values)
            held = [values]

        created = {name: variable for name, variable in variables.writes.items() if name not in variables.state}
        made = {"state": self._written(scope, held, given)}
        for key, own in (("fetches", variables.fetches), ("created", created)):
            made[key] = {name: self._parts(variable, held) for name, variable in own.items()}
            self.results[key] = _buffers(mesh, own, {name: _shapes(parts) for name, parts in made[key].items()})
        results = {
            key: {name: _filled(scope, buffer, made[key]) for name, buffer in buffers.items()}
            for key, buffers in self.results.items()
        }
        return results | {"fault": scope.fault.reshape(1)}

    def _parts(self, variable: Variable, held: Sequence[Values]) -> list[Value]:
        """A result, as each stage that gives it has it."""
        ranks = [rank for rank in range(self.mesh.size) if variable.is_on(self.mesh, rank)]
        parts = [own[variable.value].on(ranks) for own in held if variable.value in own]
        return [part for part in parts if part.facts]

    def _written(self, scope: Scope, held: Sequence[Values], given: Mapping[str, Value]) -> dict[str, list[Value]]:
        found: dict[str, list[Value]] = {}
        for name, variable in self.signature.variables.writes.items():
            if name not in given:
                continue
            parts, old = self._parts(variable, held), _shapes([given[name]])
            new = _shapes(parts)
            if changed := [rank for rank in new if old.get(rank) != new[rank]]:
                sizes = f"rank {changed[0]} writes {show_shape(new[changed[0]])}, which is not what it read"
                raise CannotCompile(variable.op, sizes)
            found[name] = parts + [given[name].on(old.keys() - new.keys())] * (len(new) < len(old))
        return found


def trace_step(signature: Signature, inputs: Shapes, devices: Any, examples: Examples) -> Step:
    """If an op needs to know a size that an input gives, as for `range(n)`, the step is made for the example's."""
    sizes: dict[str, Mapping[int, np.ndarray]] = {}
    while True:
        try:
            return Step(signature, inputs, devices, sizes)
        except CannotCompile as error:
            needed = [name for name in _sizes_read(signature, error.op) if name in examples and name not in sizes]
            if not needed:
                raise
            sizes |= {name: {rank: x.copy() for rank, x in examples[name].items()} for name in needed}


def _sizes_read(signature: Signature, op: Operation) -> list[str]:
    outermost = signature.function.body.block.find_ancestor_op_in_block(op) or op
    sources = backward_slice([outermost])
    inputs = [variable for variable in signature.variables.inputs.values() if variable.op in sources]
    return [x.name for x in inputs if x.meta.dtype.kind == "i" and 0 < product(x.meta.shape) <= _MOST_SIZES]


def _shapes(parts: Sequence[Value]) -> dict[int, Shape]:
    return {rank: fact.shape for part in parts for rank, fact in part.facts.items()}


def _filled(scope: Scope, buffer: Buffer, parts: Mapping[str, Sequence[Value]]) -> Any:
    values = [part for name in buffer.shards for part in parts[name]]
    return scope.joined(values, buffer.padded, buffer.dtype).reshape(buffer.local_shape)
