"""The JAX side of traffic.py: reads its jobs on stdin, and prints each one's collectives and first result."""

import functools
import json
import math
import re
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
DEVICES, HEAD_SIZE = 4, 4


def llama_loss(w, ids, label, constrain, is_packed):
    batch, sequence = ids.shape
    frequencies = jnp.exp(jnp.arange(HEAD_SIZE // 2) * (-18.4 / HEAD_SIZE))
    angles = jnp.arange(sequence).reshape(1, -1, 1, 1) * jnp.tile(frequencies, 2)
    mask = jnp.triu(jnp.full((sequence, sequence), -1e9), 1)

    def norm(x, name):
        return constrain(name, x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w[name])

    def linear(x, name):
        return constrain(name, x @ w[name])

    def side_by_side(x, names, groups):
        """One product for weights that read the same input, as in Megatron. Their gradient is one all-reduce."""
        blocks = [w[name].reshape(x.shape[-1], groups, -1) for name in names]
        packed = jnp.einsum("bsh,hgn->bsgn", x, jnp.concatenate(blocks, -1))
        parts = jnp.split(packed, np.cumsum([block.shape[-1] for block in blocks])[:-1], -1)
        return [part.reshape(batch, sequence, -1) for part in parts]

    def projections(x, names):
        if is_packed:
            return side_by_side(x, names, w[names[-1]].shape[1] // HEAD_SIZE)
        return [linear(x, name) for name in names]

    def rotate(x):
        low, high = jnp.split(x, 2, -1)
        return x * jnp.cos(angles) + jnp.concatenate([-high, low], -1) * jnp.sin(angles)

    x = w["embed.weight"][ids]
    for index in range(sum(name.endswith(".q.weight") for name in w)):
        name = f"layers.{index}.{{}}.weight".format
        y = norm(x, name("norm1"))
        q, k, v = (t.reshape(batch, sequence, -1, HEAD_SIZE) for t in projections(y, list(map(name, "qkv"))))
        k, v = (jnp.repeat(t, q.shape[2] // t.shape[2], 2) for t in (rotate(k), v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", rotate(q) * HEAD_SIZE**-0.5, k) + mask
        x += linear(jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape), name("o"))
        y = norm(x, name("norm2"))
        gate, up = projections(y, [name("gate"), name("up")])
        x += linear(jax.nn.silu(gate) * up, name("down"))
    logits = linear(norm(x, "norm.weight"), "head.weight")
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), label[..., None], -1).mean()


def llama(t, constrain, is_packed=False):
    """A clipped AdamW step. Gives the results, and the state that it writes."""
    weights = {name: value for name, value in t.items() if name.endswith(".weight")}
    loss, gradients = jax.value_and_grad(llama_loss)(weights, t["input_ids"], t["label"], constrain, is_packed)
    factor = 0.5 / jnp.maximum(jnp.sqrt(sum((g**2).sum() for g in gradients.values())), 0.5)
    new = {}
    for name, gradient in gradients.items():
        first = new[f"{name}_moment1"] = 0.9 * t[f"{name}_moment1"] + 0.1 * gradient * factor
        second = new[f"{name}_moment2"] = 0.999 * t[f"{name}_moment2"] + 0.001 * (gradient * factor) ** 2
        step = first / (1 - t[f"{name}_beta1_pow"]) / (jnp.sqrt(second / (1 - t[f"{name}_beta2_pow"])) + 1e-8)
        new[name] = t[name] - t["learning_rate"] * (step + 0.01 * t[name] * (gradient.ndim > 1))
    return [loss], new


def moe(t, constrain, capacity=32):
    """Two layers that send each token to two of four experts."""
    x, balance = t["x"], 0
    for index in range(2):
        w = {name.removeprefix(f"layers.{index}."): value for name, value in t.items()}
        normed = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        tokens = (normed * w["norm.weight"] + w["norm.bias"]).reshape(-1, x.shape[-1])
        scores = jax.nn.softmax(tokens @ w["router.weight"])
        best, chosen = jax.lax.top_k(scores, 2)
        picks = jax.nn.one_hot(chosen, scores.shape[1])
        gates, routed = (picks * (best / best.sum(-1, keepdims=True))[..., None]).sum(1), picks.sum(1)
        slot = (routed.cumsum(0) - 1).astype(int)
        dispatch = jax.nn.one_hot(slot.clip(0, capacity - 1), capacity) * (routed * (slot < capacity))[..., None]
        inner = jax.nn.relu(jnp.einsum("tec,th->ech", dispatch, tokens) @ w["up.weight"] + w["up.bias"])
        answers = inner @ w["down.weight"] + w["down.bias"]
        x += jnp.einsum("tec,ech->th", dispatch * gates[..., None], answers).reshape(x.shape)
        balance += 4 * (scores.mean(0) * routed.mean(0)).sum()
    return [x @ t["head.weight"] + t["head.bias"], balance, chosen], {}


def group_size(line):
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(counted[1])
    if named := re.search(r"replica_groups=mesh\[([^\]]*)\][^{]*\{([^}:]*)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        return math.prod(int(sizes[axis]) for axis in re.findall(r"'(\w+)'", named[2]))
    raise ValueError(f"cannot read the group of {line}")


def is_only_sliced(name, text):
    """XLA makes a reduce-scatter of such an all-reduce for GPUs, but not for CPUs."""
    readers = re.findall(rf" ([\w-]+)\([^()\n]*{re.escape(name)}[,)]", text)
    return set(readers) == {"dynamic-slice"}


def collectives(text):
    """As in pirkit's statistics: a collective's bytes are those that a rank hands in."""
    sizes, found = {}, []
    for line in text.splitlines():
        if made := re.search(r"(%\S+) = (?:pred|[a-z]+(\d+))\[([\d,]*)\]", line):
            sizes[made[1]] = int(made[2] or 8) // 8 * math.prod(map(int, re.findall(r"\d+", made[3])))
        if call := re.search(rf" ({'|'.join(KINDS)})(?:-start)?\((.*?)\)", line):
            kind = call[1].removeprefix("collective-").replace("-", "_")
            if kind == "all_reduce" and made and is_only_sliced(made[1], text):
                kind = "reduce_scatter"
            size = sum(sizes[name] for name in re.findall(r"%[^\s,]+", call[2]))
            found.append({"kind": kind, "bytes": size, "group_size": 2 if kind == "permute" else group_size(line)})
    return found


def measure(job, model):
    mesh = Mesh(np.reshape(jax.devices(), list(job["mesh"].values())), tuple(job["mesh"]))

    def sharding(entries):
        return NamedSharding(mesh, PartitionSpec(*(None if entry == "_" else entry for entry in entries)))

    def stored(name):
        return sharding(job["shard"].get(re.sub(r"_moment\d$", "", name), ()))

    def constrain(name, value):
        entries = job["activations"].get(name)
        return jax.lax.with_sharding_constraint(value, sharding(entries)) if entries else value

    def step(tensors):
        results, state = model(tensors, constrain)
        return results, {name: jax.lax.with_sharding_constraint(value, stored(name)) for name, value in state.items()}

    tensors = {name: jax.device_put(value, stored(name)) for name, value in np.load(job["tensors"]).items()}
    with tempfile.TemporaryDirectory() as folder:
        dump = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        compiled = jax.jit(step).lower(tensors).compile(dump)
        partitioned = next(Path(folder).glob("*after_spmd-partitioning*.txt")).read_text()
    result = compiled(tensors)[0][0].tolist()
    return [{"collectives": collectives(text), "result": result} for text in (partitioned, compiled.as_text())]


def every_way(job):
    models = [moe] if job["model"] == "moe" else [llama, functools.partial(llama, is_packed=True)]
    return [way for model in models for way in measure(job, model)]


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print(json.dumps([every_way(job) for job in json.load(sys.stdin)]))
