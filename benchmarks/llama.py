"""A Llama AdamW training step of any depth, built without Paddle, in the ops that Paddle would save."""

from pirkit.dialects import Builder, Symbol, pd
from pirkit.dialects.autodiff import backpropagate
from pirkit.dialects.ir.program import new_program
from xdsl.ir import Block

SWAP = [0, 2, 1, 3]
MEGATRON = {
    "input_ids": ["dp", "_"],
    **{f"layers.*.{name}.weight": ["_", "mp"] for name in ("q", "k", "v", "gate", "up")},
    **{f"layers.*.{name}.weight": ["mp", "_"] for name in ("o", "down")},
}


def llama_step(layers, batch=8, sequence=16, hidden=32, heads=8, kv_heads=4, inner=64, vocabulary=64):
    parameters, size = {}, hidden // heads

    def parameter(name, *shape):
        parameters[name] = pd.parameter(name=name, shape=shape, dtype="float32")
        return parameters[name]

    def norm(x, name):
        inverse = pd.rsqrt(pd.mean(pd.pow(x, y=2), axis=[-1], keepdim=True) + 1e-6)
        return x * inverse * parameter(f"{name}.weight", hidden)

    def linear(x, name, outputs):
        return x @ parameter(f"{name}.weight", x.shape[-1], outputs)

    def rotate(x):
        low, high = (pd.slice(x, axes=[3], starts=[start], ends=[start + size // 2]) for start in (0, size // 2))
        return x * cos + pd.concat([-high, low], axis=3) * sin

    def project(x, name, count):
        return pd.reshape(linear(x, name, count * size), shape=[batch, sequence, count, size])

    def repeat(x):
        copies = pd.tile(pd.unsqueeze(x, axis=[3]), repeat_times=[1, 1, 1, heads // kv_heads, 1])
        return pd.reshape(copies, shape=[batch, sequence, heads, size])

    def layer(x, name):
        y = norm(x, f"{name}.norm1")
        q = pd.transpose(rotate(project(y, f"{name}.q", heads)), perm=SWAP)
        k = pd.transpose(repeat(rotate(project(y, f"{name}.k", kv_heads))), perm=[0, 2, 3, 1])
        v = pd.transpose(repeat(project(y, f"{name}.v", kv_heads)), perm=SWAP)
        context = pd.transpose(pd.softmax(q * size**-0.5 @ k + mask) @ v, perm=SWAP)
        x = x + linear(pd.reshape(context, shape=[batch, sequence, -1]), f"{name}.o", hidden)
        y = norm(x, f"{name}.norm2")
        return x + linear(
            pd.silu(linear(y, f"{name}.gate", inner)) * linear(y, f"{name}.up", inner), f"{name}.down", hidden
        )

    block = Block()
    with Builder(block) as builder:
        ids, label = (pd.data(name=name, shape=[batch, sequence], dtype="int64") for name in ("input_ids", "label"))
        positions = pd.reshape(pd.arange(start=0, end=sequence, step=1, dtype="float32"), shape=[1, sequence, 1, 1])
        frequencies = pd.exp(pd.arange(start=0, end=size // 2, step=1, dtype="float32") * (-18.4 / size))
        angles = positions * pd.concat([frequencies, frequencies])
        cos, sin = pd.cos(angles), pd.sin(angles)
        mask = pd.triu(pd.full(shape=[sequence, sequence], value=-1e9), diagonal=1)
        x = pd.embedding(ids, parameter("embed.weight", vocabulary, hidden))
        for index in range(layers):
            x = layer(x, f"layers.{index}")
        logits = linear(norm(x, "norm"), "head", vocabulary)
        loss = pd.mean(pd.cross_entropy_with_softmax(logits, pd.unsqueeze(label, axis=[-1]))[1])
        forward, seed = list(builder.ops), pd.full_like(loss, value=1)
        sources = [value.value for value in parameters.values()]
        _clipped_adamw(parameters, list(map(Symbol, backpropagate(forward, {loss.value: seed.value}, sources))))
        pd.fetch(loss, name="loss")
    return new_program(block)


def _clipped_adamw(parameters, gradients):
    def state(name, shape):
        return pd.data(name=name, shape=shape, dtype="float32", persistable=True)

    limit, rate = pd.full(shape=[1], value=0.5), state("learning_rate", [])
    factor = limit / pd.maximum(pd.sqrt(pd.sum(pd.stack([pd.squared_l2_norm(g) for g in gradients]))), limit)
    for (name, weight), gradient in zip(parameters.items(), gradients):
        names = [f"{name}_{suffix}" for suffix in ("moment1", "moment2", "beta1_pow", "beta2_pow")]
        first, second, *powers = (state(key, weight.shape if "moment" in key else [1]) for key in names)
        new = pd.adamw(weight, gradient * factor, rate, first, second, None, *powers, with_decay=weight.ndim > 1)
        for key, value in zip([name, *names], filter(None, new)):
            pd.write_back(value, name=key)
