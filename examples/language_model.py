"""Fine-tune a pretrained Llama on two ranks: capture it, plan, check, train, save and resume.

    pip install -e '.[paddle,hub]'
    python examples/language_model.py OUT [--model NAME_OR_FOLDER] [--text FILE] [--engine sim|mpi|paddle]

docs/language-model.md explains each step.
"""

import argparse
import json
from pathlib import Path

import ml_dtypes  # noqa: F401  It teaches NumPy the checkpoint's bfloat16.
import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from pirkit.runtime import Trainer
from pirkit.tools import capture, compile_program
from safetensors.numpy import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING = "model.embed_tokens.weight"
BATCH, LENGTH, STEPS = 2, 32, 4
PLAN = {
    "mesh": {"dp": 2},
    "shard": {"input_ids": ["dp", "_"], "labels": ["dp", "_"]},
    "passes": {"fuse": {}, "auto_parallel_sharding": {"stage": 1, "axis": "dp"}},
}
TEXT = """\
The Earth goes around the Sun once a year, and the Moon goes around the Earth about once a month. Because the Earth's \
axis is tilted, each half of the planet gets more sunlight for a part of the year, and this is why we have seasons. \
When it is summer in the north, it is winter in the south. Near the equator the days are about the same length all \
year round."""


class Projection(nn.Layer):
    """Its weight is [outputs, inputs], as in the checkpoint."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = self.create_parameter([outputs, inputs])

    def forward(self, x):
        return paddle.matmul(x, self.weight, transpose_y=True)


class RMSNorm(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.weight = self.create_parameter([config["hidden_size"]], default_initializer=nn.initializer.Constant(1))
        self.epsilon = config["rms_norm_eps"]

    def forward(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.epsilon) * self.weight


def rotated(x, sin, cos):
    first, second = x.chunk(2, axis=-1)
    return x * cos + paddle.concat([-second, first], axis=-1) * sin


class Attention(nn.Layer):
    def __init__(self, config):
        super().__init__()
        hidden, heads, shared = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
        self.size, self.repeats = hidden // heads, heads // shared
        self.q_proj = Projection(hidden, hidden)
        self.k_proj = Projection(hidden, shared * self.size)
        self.v_proj = Projection(hidden, shared * self.size)
        self.o_proj = Projection(hidden, hidden)

    def heads(self, x):
        return x.reshape([0, 0, -1, self.size]).transpose([0, 2, 1, 3])

    def forward(self, x, sin, cos, mask):
        q = rotated(self.heads(self.q_proj(x)), sin, cos)
        k = rotated(self.heads(self.k_proj(x)), sin, cos).repeat_interleave(self.repeats, axis=1)
        v = self.heads(self.v_proj(x)).repeat_interleave(self.repeats, axis=1)
        weights = functional.softmax(paddle.matmul(q, k, transpose_y=True) * self.size**-0.5 + mask)
        return self.o_proj((weights @ v).transpose([0, 2, 1, 3]).flatten(2))


class MLP(nn.Layer):
    def __init__(self, config):
        super().__init__()
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        self.gate_proj = Projection(hidden, inner)
        self.up_proj = Projection(hidden, inner)
        self.down_proj = Projection(inner, hidden)

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.input_layernorm = RMSNorm(config)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config)
        self.mlp = MLP(config)

    def forward(self, x, sin, cos, mask):
        x = x + self.self_attn(self.input_layernorm(x), sin, cos, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.LayerList([Block(config) for _ in range(config["num_hidden_layers"])])
        self.norm = RMSNorm(config)
        self.size, self.theta = config["hidden_size"] // config["num_attention_heads"], config["rope_theta"]

    def forward(self, input_ids):
        length = input_ids.shape[1]
        rates = paddle.exp(paddle.arange(0, self.size, 2, "float32") * float(-np.log(self.theta) / self.size))
        angles = paddle.arange(length, dtype="float32").unsqueeze(1) * paddle.concat([rates, rates])
        sin, cos = angles.sin(), angles.cos()
        mask = paddle.triu(paddle.full([length, length], -np.inf), 1)
        x = self.embed_tokens(input_ids)
        for layer in self.layers:
            x = layer(x, sin, cos, mask)
        return self.norm(x)


class Llama(nn.Layer):
    """The head is tied to the embedding. `forward` gives the loss."""

    def __init__(self, config):
        super().__init__()
        if not config["tie_word_embeddings"] or config.get("rope_scaling"):
            raise SystemExit("this example takes a Llama with a tied head and no rope_scaling")
        self.model = Decoder(config)

    def forward(self, input_ids, labels):
        logits = paddle.matmul(self.model(input_ids), self.model.embed_tokens.weight, transpose_y=True)
        return functional.cross_entropy(logits, labels)


def file_of(model, name):
    from huggingface_hub import hf_hub_download

    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def tokens_of(model, text):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file_of(model, "tokenizer.json"))).compile()
    return np.array(tokenizer.encode(text).ids, "int64")


def batch(tokens, step):
    """The next rows of the text, which starts over when it ends."""
    rows = len(tokens) // (LENGTH + 1)
    if not rows:
        raise SystemExit(f"the text needs more than {LENGTH} tokens")
    chosen = tokens[: rows * (LENGTH + 1)].reshape(rows, -1)[(step * BATCH + np.arange(BATCH)) % rows]
    return {"input_ids": chosen[:, :-1], "labels": chosen[:, 1:]}


def learning_rate(step):
    return 2e-5 * min(1, (step + 1) / 2)


def captured(config, weights, inputs, folder):
    """The path of the training step, and the loss that Paddle computes."""
    layer = Llama(config)
    for name, parameter in layer.state_dict().items():
        parameter.set_value(weights[name].astype("float32"))
    clip = nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(learning_rate(0), parameters=layer.parameters(), grad_clip=clip)
    with paddle.no_grad():
        loss = float(layer(**{name: paddle.to_tensor(x) for name, x in inputs.items()}))
    return capture(layer, inputs, folder, optimizer), loss


def check_plan(config, weights, inputs, folder):
    """The check runs the step many times, so it gets one layer and the start of the vocabulary."""
    words = min(256, config["vocab_size"])
    config = config | {"num_hidden_layers": 1, "vocab_size": words}
    weights = weights | {EMBEDDING: weights[EMBEDDING][:words]}
    inputs = {name: ids % words for name, ids in inputs.items()}
    program, _ = captured(config, weights, inputs, folder)
    compile_program(program, PLAN, inputs=inputs, params=folder / "state.npz", check=True)


def train(trainer, tokens, until):
    losses = []
    while trainer.steps < until:
        losses.append(float(trainer.step(batch(tokens, trainer.steps))["loss"]))
        print(f"step {trainer.steps}: loss {losses[-1]:.4f}")
    return losses


def fine_tune(config, weights, tokens, folder, engine="sim"):
    """Gives the loss in Paddle, each step's loss, and those of the steps that were resumed."""
    first = batch(tokens, 0)
    check_plan(config, weights, first, folder / "short")
    print("the plan changes no result")

    program, in_paddle = captured(config, weights, first, folder)
    print(f"loss in Paddle {in_paddle:.4f}; a uniform guess has {np.log(config['vocab_size']):.4f}")
    step = compile_program(program, PLAN).program

    with Trainer(step, folder / "state.npz", learning_rate=learning_rate, engine=engine) as trainer:
        losses = train(trainer, tokens, STEPS // 2)
        trainer.save(folder / "checkpoint.npz")
        losses += train(trainer, tokens, STEPS)
        print("state on each rank:", ", ".join(f"{rank['state_bytes'] / 2**20:.0f} MiB" for rank in trainer.ranks))

    print("resumed, on one rank and with no plan")
    with Trainer(program, folder / "checkpoint.npz", learning_rate=learning_rate) as trainer:
        return in_paddle, losses, train(trainer, tokens, STEPS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--engine", default="sim")
    given = parser.parse_args()
    config = json.loads(file_of(given.model, "config.json").read_text())
    weights = load_file(file_of(given.model, "model.safetensors"))
    tokens = tokens_of(given.model, given.text.read_text(encoding="utf-8") if given.text else TEXT)
    fine_tune(config, weights, tokens, given.folder, given.engine)


if __name__ == "__main__":
    main()
