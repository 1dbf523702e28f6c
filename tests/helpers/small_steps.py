"""Small training steps, and plans that pipeline them."""

from pirkit.dialects import Builder, Symbol, pd
from pirkit.dialects.autodiff import backpropagate
from pirkit.dialects.ir.program import new_program
from xdsl.ir import Block


def sgd_step(loss_of, inputs, weights, clip=None, any_batch=False):
    """A step of SGD with rate 1, so that each weight moves by its gradient."""
    block = Block()
    with Builder(block) as builder:
        shapes = {name: (-1, *x.shape[1:]) if any_batch else x.shape for name, x in inputs.items()}
        data = {name: pd.data(name=name, shape=shapes[name], dtype=x.dtype) for name, x in inputs.items()}
        parameters = {name: pd.parameter(name=name, shape=w.shape, dtype=w.dtype) for name, w in weights.items()}
        loss = loss_of(**data, **parameters)
        forward, seed = list(builder.ops), pd.full_like(loss, value=1)
        found = backpropagate(forward, {loss.value: seed.value}, [w.value for w in parameters.values()])
        gradients = list(map(Symbol, found))
        if clip:
            limit, norm = (
                pd.full(shape=[], value=clip),
                pd.sqrt(pd.sum(pd.stack([*map(pd.squared_l2_norm, gradients)]))),
            )
            factor = limit / pd.maximum(norm, limit)
            gradients = [gradient * factor for gradient in gradients]
        for (name, weight), gradient in zip(parameters.items(), gradients):
            pd.write_back(pd.sgd(weight, pd.full(shape=[], value=1), gradient)[0], name=name)
        pd.fetch(loss, name="loss")
    return new_program(block)


def pipeline(scheduler, size, count, passes=None, **settings):
    passes = {f"pipeline_scheduler_{scheduler}": {"num_micro_batches": count}, **(passes or {})}
    return {"mesh": {"pp": size}, "pipeline": {"axis": "pp", **settings}, "passes": passes}
