"""The program of a sample: the op, its backward pass, and a fetch for every result and gradient."""

from dataclasses import dataclass

import numpy as np
from pirkit.dialects import Builder, DefinedOp, pd
from pirkit.dialects.autodiff import backpropagate
from pirkit.dialects.define.definition import OPS, map_tensors
from pirkit.dialects.define.dims import flatten
from pirkit.dialects.define.signature import parameter_names
from pirkit.dialects.ir.program import new_program
from pirkit.dialects.types import is_float, meta_of
from support import floats
from xdsl.ir import Block


@dataclass
class Built:
    program: object
    inputs: dict
    ops: list
    """The sample's op, then those of its backward pass."""
    seeds: dict
    """From a result's fetch to the input that is its gradient."""
    gradients: dict
    """From an input to the fetch of its gradient."""


def plain_input(name, array):
    """The symbol for an operand, and the arrays to feed for it."""
    return pd.data(name=name, shape=array.shape, dtype=array.dtype), {name: array}


def _differentiable(op, results):
    """The float results through which the op's gradient is defined."""
    function = op.vjp_function or (op.backward and op.backward.kernel)
    names = parameter_names(function) if function else ()
    named = (entry for spec, entry in zip(op.results, results) if f"{spec.name}_grad" in names)
    return [x for x in flatten(named) if x is not None and is_float(x.dtype)]


def sample_program(name, sample, make_input=plain_input, backward=True):
    op, block, inputs = OPS[name], Block(), {}
    arrays, attributes = op.bind(sample.operands, sample.attributes)
    with np.errstate(all="ignore"):
        computed = flatten(op.run(map_tensors(np.asarray, arrays), op.complete(attributes)))

    names, seeds, gradients = {}, {}, {}

    def fed(array):
        symbol, fed_arrays = make_input(name := f"in{len(inputs)}", np.asarray(array))
        inputs.update(fed_arrays)
        names[symbol.value] = name
        return symbol.value

    with Builder(block) as builder:
        operands = map_tensors(fed, arrays)
        results = builder.apply(op, operands, attributes)
        ops, fetched = [builder.ops[-1]], [x.value for x in flatten(results) if x is not None]
        sources = [x for x in flatten(operands) if x is not None and is_float(meta_of(x).dtype)]
        if backward and sample.has_backward and sources and (ends := _differentiable(op, results)):
            shapes = {x: y.shape for x, y in zip(flatten(results), computed) if x is not None}
            seeds = {x.value: fed(floats(*shapes[x], seed=9 + i, dtype=x.dtype)) for i, x in enumerate(ends)}
            start = len(builder.ops)
            for source, gradient in zip(sources, backpropagate(ops, seeds, sources)):
                if gradient is not None:
                    gradients[names[source]] = f"out{len(fetched)}"
                    fetched.append(gradient)
            ops = ops + [made for made in builder.ops[start:] if isinstance(made, DefinedOp)]
        for index, value in enumerate(fetched):
            pd.fetch(value, name=f"out{index}", col=index)
    seeds = {f"out{fetched.index(result)}": names[seed] for result, seed in seeds.items()}
    return Built(new_program(block), inputs, ops, seeds, gradients)
