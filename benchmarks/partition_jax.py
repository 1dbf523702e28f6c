"""The Shardy side of partition.py and stack.py."""

import fnmatch
import functools
import re

from llama import llama_step
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from timing import cpu_seconds


@functools.cache
def _mesh():
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    return jax.make_mesh((2, 2), ("dp", "mp"), (jax.sharding.AxisType.Auto,) * 2)


def outline(shape, dtype, entries):
    """A tensor on the mesh dp=2 x mp=2, split as a plan's entries say."""
    import jax

    spec = jax.sharding.PartitionSpec(*(None if entry == "_" else entry for entry in entries))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.sharding.NamedSharding(_mesh(), spec))


def propagation_seconds(step, *outlines):
    import jax
    from jax._src.interpreters import mlir  # JAX has no public way to run one of its pipelines

    text = jax.jit(step).lower(*outlines).as_text()
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(text)
        pipeline = mlir.passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)")
        pipeline.enable_verifier(False)  # it would run after each of Shardy's passes
        return cpu_seconds(pipeline.run, module.operation)


def seconds(layers, shard):
    import traffic_jax

    def outline_of(name, tensor):
        entries = next((shard[glob] for glob in shard if fnmatch.fnmatch(re.sub(r"_moment\d$", "", name), glob)), ())
        return outline(tensor.shape, "int32" if tensor.dtype.kind == "i" else tensor.dtype, entries)

    variables = interface(main_function(llama_step(layers)))
    tensors = {name: outline_of(name, each.meta) for name, each in (variables.inputs | variables.state).items()}
    return propagation_seconds(lambda given: traffic_jax.llama(given, lambda name, value: value), tensors)
