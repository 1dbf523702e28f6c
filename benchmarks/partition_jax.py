"""The Shardy side of partition.py."""

import fnmatch
import re

from llama import llama_step
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from timing import cpu_seconds


def seconds(layers, shard):
    import jax
    import traffic_jax
    from jax._src.interpreters import mlir  # JAX has no public way to run one of its pipelines

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((2, 2), ("dp", "mp"), (jax.sharding.AxisType.Auto,) * 2)

    def outline(name, tensor):
        entries = next((shard[glob] for glob in shard if fnmatch.fnmatch(re.sub(r"_moment\d$", "", name), glob)), ())
        spec = jax.sharding.PartitionSpec(*(None if entry == "_" else entry for entry in entries))
        dtype = "int32" if tensor.dtype.kind == "i" else tensor.dtype
        return jax.ShapeDtypeStruct(tensor.shape, dtype, sharding=jax.sharding.NamedSharding(mesh, spec))

    ports = interface(main_function(llama_step(layers)))
    tensors = {name: outline(name, port.meta) for name, port in (ports.inputs | ports.state).items()}
    text = jax.jit(lambda t: traffic_jax.llama(t, lambda name, value: value)).lower(tensors).as_text()
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(text)
        pipeline = mlir.passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)")
        pipeline.enable_verifier(False)  # it would run after each of Shardy's passes, and ours is not timed either
        return cpu_seconds(pipeline.run, module.operation)
