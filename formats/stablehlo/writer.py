"""Write a program as the text of one StableHLO module."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.extend.mlir import ir
from xdsl.dialects.builtin import ModuleOp

from ...dialects.dist.program import is_local, mesh_of
from ...dialects.errors import PirkitError
from ...dialects.ir.places import describe, place
from ...dialects.ir.program import main_function
from ...dialects.ps.job import expect_no_job
from .step import Signature, jax_settings, shard_shapes, trace_step

FAULTS = "pirkit.faults"
"""On the module: the text for each value of the result `fault`, from 1 on."""


def write_stablehlo(program: ModuleOp, inputs: Mapping[str, np.ndarray], target: str | None = None) -> str:
    """`inputs` are examples, which give the sizes that the program leaves open. No devices are needed."""
    expect_no_job(program, "StableHLO")
    function = main_function(program)
    if (count := mesh_of(function).size) > 1 and not is_local(function):
        advice = "run spmd-propagate and spmd-lower first"
        raise PirkitError(f"{place(program)}: the program is annotated for {count} ranks, but not lowered; {advice}")
    signature = Signature(function)
    mesh, shapes, examples = signature.mesh, {}, {}
    for name, variable in signature.variables.inputs.items():
        if name not in inputs and not variable.meta.is_static:
            advice = "StableHLO is written for one size, so give an example with --inputs"
            raise PirkitError(f"{describe(variable.op)}: input {name!r} is {variable.meta}; {advice}")
        shapes[name] = shard_shapes(mesh, variable, inputs.get(name, variable.meta).shape)
        if name in inputs:
            examples[name] = {rank: variable.shard_of(inputs[name], mesh, rank) for rank in shapes[name]}
    devices = jax.sharding.AbstractMesh(mesh.sizes, mesh.names) if mesh.size > 1 else None
    frames = jax.config.jax_traceback_in_locations_limit  # pyright: ignore[reportAttributeAccessIssue]
    jax.config.update("jax_traceback_in_locations_limit", 0)  # locations are layers, not our own source
    try:
        step = trace_step(signature, shapes, devices, examples)
        with jax_settings():
            lowered = step.traced.lower(lowering_platforms=("cuda" if target == "gpu" else "cpu",))
    finally:
        jax.config.update("jax_traceback_in_locations_limit", frames)
    module = lowered.compiler_ir().operation  # pyright: ignore[reportOptionalMemberAccess]
    texts = [text.replace(": pd_op.", ": ") for text in step.faults]
    with module.context:
        module.attributes[FAULTS] = ir.ArrayAttr.get(list(map(ir.StringAttr.get, texts)))
    return module.get_asm(enable_debug_info=True)
