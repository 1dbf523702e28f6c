"""Random training steps, each with a random plan: `draw_case(seed)`. The same seed always gives the same case.

Programs have odd sizes, dynamic batches, tied, frozen and 0-D weights, and dead ops. Plans have data, tensor and
sequence parallelism, a pipeline or sub-meshes, 16 bits, and any mix of the other passes.
"""

import random
from dataclasses import dataclass

import numpy as np
import pytest
from pirkit import pir
from pirkit.pir import ops
from xdsl.dialects.builtin import ModuleOp

MERGE, ZERO, RECOMPUTE = "auto_parallel_gradient_merge_pass", "auto_parallel_sharding", "auto_parallel_recompute"
AMP, FP16, MASTER_GRAD = "auto_parallel_amp", "auto_parallel_fp16", "auto_parallel_master_grad_pass"
SCHEDULERS = ["FThenB", "1F1B", "Eager1F1B", "VPP", "ZBH1"]
WITHOUT_OPTIONS = [
    "fuse",
    "fuse_all_reduce",
    "fuse_optimizer",
    "allreduce_matmul_grad_overlapping",
    "auto_parallel_data_parallel_optimization",
    "auto_parallel_fused_linear_promotion",
    "auto_parallel_grad_clip",
    "auto_parallel_sequence_parallel_optimization",
]


@dataclass
class Case:
    program: ModuleOp
    """In float32, and not annotated. It fetches `loss`."""
    plan: dict
    inputs: dict
    weights: dict
    """The parameters. All other state carries its first value."""
    traits: list
    """What the program was made of, to read when a case fails."""

    @property
    def steps_per_update(self):
        return self.plan["passes"].get(MERGE, {"k_steps": 1})["k_steps"]

    @property
    def dtype(self):
        """That of the products, once the plan is applied."""
        passes = self.plan["passes"]
        return passes.get(AMP, passes.get(FP16, {"dtype": "float32"}))["dtype"]

    def __str__(self):
        return f"{' '.join(self.traits)}\n{self.plan}"


class _Model:
    """Builds into the current program, and notes how a plan may split what it builds."""

    def __init__(self, draw, may_drop_out):
        self.draw, self.may_drop_out = draw, may_drop_out
        self.numbers = np.random.default_rng(draw.getrandbits(32))
        self.rows, self.sequence = draw.choice([6, 7, 9, 12]), draw.choice([2, 3, 4])
        self.hidden, self.classes = draw.choice([4, 5, 6]), draw.choice([5, 8])
        self.layers = draw.choice([2, 3, 4])
        self.traits = [f"{self.rows}x{self.sequence}x{self.hidden}"]
        self.batch = -1 if self.has("dynamic_batch", 0.35) else self.rows
        self.inputs, self.weights, self.values = {}, {}, {}
        self.tensor_parallel = {}
        self.block_ends = []
        """The weights whose products end a tensor-parallel block."""

    def has(self, trait, chance):
        is_drawn = self.draw.random() < chance
        if is_drawn:
            self.traits.append(trait)
        return is_drawn

    def one_of(self, *builders):
        builder = self.draw.choice(builders)
        self.traits.append(builder.__name__)
        return builder

    def floats(self, *shape):
        return np.asarray(self.numbers.standard_normal(shape), "float32")

    def data(self, name, array):
        self.inputs[name] = array
        return pir.data(name, [self.batch, *array.shape[1:]], array.dtype.name)

    def weight(self, name, *shape, split=None):
        """A matrix keeps the scale of what it multiplies. A smaller weight is near 1."""
        spread = self.floats(*shape)
        self.weights[name] = np.asarray(spread / shape[0] ** 0.5 if len(shape) > 1 else 1 + spread / 4, "float32")
        if split:
            self.tensor_parallel[name] = split
        self.values[name] = pir.parameter(name, list(shape))
        return self.values[name]

    def columns(self, x, name, width):
        return x @ self.weight(name, self.hidden, width, split=["_", "mp"])

    def rows_of(self, x, name):
        self.block_ends.append(name)
        return x @ self.weight(name, x.shape[-1], self.hidden, split=["mp", "_"])

    def mlp(self, x, name):
        width = self.draw.choice([5, 6, 12])
        inner = self.columns(x, f"{name}.up", width) + self.weight(f"{name}.up_bias", width, split=["mp"])
        return x + (self.rows_of(ops.gelu(inner), f"{name}.down") + self.weight(f"{name}.down_bias", self.hidden))

    def gated(self, x, name):
        inverse = ops.rsqrt(ops.mean(x * x, axis=[-1], keepdim=True) + 1e-2)
        y = x * inverse * self.weight(f"{name}.norm", self.hidden)
        width = self.draw.choice([6, 7])
        inner = ops.silu(self.columns(y, f"{name}.gate", width)) * self.columns(y, f"{name}.up", width)
        return x + self.rows_of(inner, f"{name}.down")

    def attention(self, x, name):
        heads, size = self.draw.choice([2, 3]), 2

        def project(part, order):
            flat = self.columns(x, f"{name}.{part}", heads * size)
            return ops.transpose(flat.reshape([self.batch, self.sequence, heads, size]), order)

        q, k, v = project("q", [0, 2, 1, 3]), project("k", [0, 2, 3, 1]), project("v", [0, 2, 1, 3])
        context = ops.transpose(ops.softmax(q * size**-0.5 @ k) @ v, [0, 2, 1, 3])
        return x + self.rows_of(context.reshape([self.batch, self.sequence, heads * size]), f"{name}.o")

    def normed(self, x, name):
        scale, bias = (self.weight(f"{name}.{part}", self.hidden) for part in ("scale", "bias"))
        y = ops.layer_norm(x, scale, bias, epsilon=1e-2, begin_norm_axis=2)[0]
        return ops.tanh(y @ self.weight(f"{name}.dense", self.hidden, self.hidden) / 2)

    def used_twice(self, x, name):
        """One part of the weight's gradient passes through an op that is no grad op."""
        weight = self.weight(f"{name}.dense", self.hidden, self.hidden)
        return x + ops.tanh(x @ weight) @ (weight * 0.5)

    def tempered(self, x, name):
        y = x @ self.weight(f"{name}.dense", self.hidden, self.hidden)
        return ops.tanh(y * self.weight(f"{name}.temperature"))

    def features(self):
        if self.has("embedding", 0.5):
            ids = self.data("x", self.numbers.integers(0, self.classes, (self.rows, self.sequence)))
            split = ["mp", "_"] if self.draw.random() < 0.5 else None
            x = ops.embedding(ids, self.weight("embed", self.classes, self.hidden, split=split))
        else:
            x = self.data("x", self.floats(self.rows, self.sequence, self.hidden))
        for index in range(self.layers):
            layer = self.one_of(self.mlp, self.gated, self.attention, self.normed, self.used_twice, self.tempered)
            x = layer(x, f"layers.{index}")
            if self.may_drop_out and self.has("dropout", 0.1):
                x = ops.dropout(x, p=0.25, is_test=False, mode="upscale_in_train")[0]
        return x

    def logits(self, x):
        if "embed" in self.values and self.has("tied_head", 0.5):
            return ops.matmul(x, self.values["embed"], transpose_y=True)
        split = ["_", "mp"] if self.draw.random() < 0.5 else None
        return x @ self.weight("head", self.hidden, self.classes, split=split)

    def cross_entropy(self, logits):
        labels = self.data("labels", self.numbers.integers(0, self.classes, (self.rows, self.sequence, 1)))
        return ops.cross_entropy_with_softmax(logits, labels)[1]

    def squared_error(self, logits):
        target = self.data("labels", self.floats(self.rows, self.sequence, self.classes))
        return ops.mean(ops.square(ops.tanh(logits) - target), axis=[-1], keepdim=True)

    def loss(self):
        logits = self.logits(self.features())
        losses = self.one_of(self.cross_entropy, self.squared_error)(logits)
        if self.has("masked_mean", 0.3):
            mask = ops.abs(self.data("mask", self.floats(self.rows, self.sequence, 1)))
            loss = ops.sum(losses * mask) / ops.sum(mask)
        else:
            loss = ops.mean(losses)
        if self.has("penalty", 0.2):
            weight = self.draw.choice(list(self.values.values()))
            loss = loss + ops.sum(weight * weight) * 0.05
        if self.has("dead_ops", 0.25):
            for value in [*self.values.values(), logits]:
                ops.mean(ops.exp(value))
        return loss

    def optimizer(self):
        """A large epsilon keeps the update a smooth function of the gradient."""
        kinds = {
            "SGD": {},
            "Momentum": {},
            "Adam": {"epsilon": 0.1},
            "AdamW": {"epsilon": 0.1},
            "Adamax": {"epsilon": 0.1},
        }
        kind = self.draw.choice(list(kinds))
        self.traits.append(kind)
        options = dict(kinds[kind])
        if self.has("decay", 0.3):
            options["weight_decay"] = 0.1
        if self.has("global_norm", 0.4):
            options["grad_clip"] = pir.optimizer.ClipGradByGlobalNorm(0.3)
        elif self.has("own_norm", 0.2):
            options["grad_clip"] = pir.optimizer.ClipGradByNorm(0.1)
        return getattr(pir.optimizer, kind)(0.05, **options)

    def training_step(self):
        with pir.program_guard(pir.Program(), pir.Program()) as program:
            loss = self.loss()
            trained = list(self.values)
            if self.has("frozen", 0.2):
                trained.remove(self.draw.choice(trained))
            self.optimizer().minimize(loss, parameters=trained)
            pir.fetch(loss, "loss")
        return program.module


def _passes(draw, model):
    passes = {name: {} for name in WITHOUT_OPTIONS if draw.random() < 0.25}
    if draw.random() < 0.55:
        passes[ZERO] = {"stage": draw.randint(1, 3), "axis": "dp"}
    if draw.random() < 0.45:
        by_layer = {"segments": [f"layers.{index}.*" for index in range(model.layers)]}
        passes[RECOMPUTE] = {} if "penalty" in model.traits else draw.choice([{}, by_layer])
    if draw.random() < 0.45:
        options = {"dtype": draw.choice(["float16", "bfloat16"]), "init_loss_scaling": 64.0}
        passes[draw.choice([AMP, FP16, FP16])] = options
        if draw.random() < 0.5:
            passes[MASTER_GRAD] = {}
    return passes


def _plan(draw, model, merges):
    mesh = {"dp": draw.choice([1, 2, 2, 3]), "mp": draw.choice([1, 2])}
    batch = {name: ["dp"] + ["_"] * (array.ndim - 1) for name, array in model.inputs.items()}
    plan = {"mesh": mesh, "shard": batch | model.tensor_parallel}
    if model.block_ends and draw.random() < 0.35:
        plan["activations"] = dict.fromkeys(model.block_ends, ["dp", "mp", "_"])
    passes = _passes(draw, model)
    if merges:
        passes[MERGE] = {"k_steps": draw.choice([2, 3])}

    layout = draw.choice(["pipeline", "pipeline", "sub-meshes", "flat"])
    if layout != "flat":
        plan["mesh"] = {"pp": 2, **mesh}
    if layout == "pipeline":
        plan["pipeline"] = {"axis": "pp"}
        passes[f"pipeline_scheduler_{draw.choice(SCHEDULERS)}"] = {"num_micro_batches": 3}
        if draw.random() < 0.4:
            passes["auto_parallel_sync_shared_params"] = {}
    if layout == "sub-meshes":
        names = [name for name in model.weights if name.startswith("layers.")]
        plan["submesh"] = {name: {"pp": 2 * int(name.split(".")[1]) // model.layers} for name in names}
    elif draw.random() < 0.2:
        passes["auto_parallel_supplement_explicit_dependencies"] = {}
    return plan | {"passes": dict(draw.sample(list(passes.items()), len(passes)))}


def seeds(quick, many):
    """For `parametrize`: all but the first few run only in a sweep."""
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(quick, many))]


def draw_case(seed):
    draw = random.Random(seed)
    merges = draw.random() < 0.35
    # Merged steps draw a mask each, so no step of the original would equal them.
    model = _Model(draw, may_drop_out=not merges)
    program = model.training_step()
    return Case(program, _plan(draw, model, merges), model.inputs, model.weights, model.traits)
