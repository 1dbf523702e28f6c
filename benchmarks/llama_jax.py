"""The step of `llama.py`, as one would write it in JAX."""

from functools import partial

import jax
import jax.numpy as jnp


def _norm(x, weight):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def _loss(weights, ids, label, layers, heads):
    x = weights["embed.weight"][ids]
    batch, sequence, hidden = x.shape
    size = hidden // heads
    frequencies = jnp.exp(jnp.arange(size // 2) * (-18.4 / size))
    angles = jnp.arange(sequence)[:, None, None] * jnp.concatenate([frequencies, frequencies])
    mask = jnp.triu(jnp.full((sequence, sequence), -1e9), 1)

    def rotate(x):
        low, high = jnp.split(x, 2, -1)
        return x * jnp.cos(angles) + jnp.concatenate([-high, low], -1) * jnp.sin(angles)

    for index in range(layers):
        w = {name.split(".")[2]: value for name, value in weights.items() if name.startswith(f"layers.{index}.")}
        y = _norm(x, w["norm1"])
        q, k, v = ((y @ w[name]).reshape(batch, sequence, -1, size) for name in "qkv")
        k, v = (jnp.repeat(each, heads // each.shape[2], 2) for each in (rotate(k), v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", rotate(q) * size**-0.5, k) + mask
        x = x + jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape) @ w["o"]
        y = _norm(x, w["norm2"])
        x = x + (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"]
    logs = jax.nn.log_softmax(_norm(x, weights["norm.weight"]) @ weights["head.weight"])
    return -jnp.take_along_axis(logs, label[..., None], -1).mean()


@partial(jax.jit, static_argnames=("layers", "heads"), donate_argnames="state")
def step(state, ids, label, rate, layers, heads):
    """`state` is the weights, both moments and the number of steps. Gives the new one, and the loss."""
    weights, first, second, count = state
    loss, gradients = jax.value_and_grad(_loss)(weights, ids, label, layers, heads)
    norm = jnp.sqrt(sum(jnp.sum(g * g) for g in gradients.values()))
    gradients = jax.tree.map(lambda g: g * (0.5 / jnp.maximum(norm, 0.5)), gradients)
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
    count = count + 1

    def updated(w, m, v):
        change = m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)
        return w * (1 - rate * 0.01 * (w.ndim > 1)) - rate * change

    return (jax.tree.map(updated, weights, first, second), first, second, count), loss
