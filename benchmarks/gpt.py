"""The training step of a published run, in bfloat16 with float32 masters and no weights, and its layout as a plan."""

from pirkit import pir
from pirkit.pir import ops

HEADS_FIRST = [0, 2, 1, 3]


def parameter(name, *shape):
    return ops.parameter(name, shape, "bfloat16")


class Decoder:
    def __init__(self, run):
        self.run = run
        self.model = run.model
        self.is_gpt = not run.model.is_nemotron
        self.head_size = run.model.hidden // run.model.heads
        square = [run.model.sequence] * 2
        self.mask = None if run.has("flash") else ops.triu(ops.full(square, -1e4, "bfloat16"), diagonal=1)

    def linear(self, name, x, width):
        product = x @ parameter(f"{name}.weight", x.shape[-1], width)
        return product + parameter(f"{name}.bias", width) if self.is_gpt else product

    def norm(self, name, x):
        scale, shift = (parameter(f"{name}.{part}", self.model.hidden) for part in ("weight", "bias"))
        return ops.layer_norm(x, scale, shift, begin_norm_axis=2)[0]

    def dropout(self, x):
        return ops.dropout(x, p=0.1, mode="upscale_in_train")[0] if self.is_gpt else x

    def heads(self, name, x, count):
        return self.linear(name, x, count * self.head_size).reshape([*x.shape[:2], count, self.head_size])

    def spelled_out_attention(self, number, q, k, v):
        q = (q * self.head_size**-0.5).transpose(HEADS_FIRST)
        k, v = k.transpose(HEADS_FIRST), v.transpose(HEADS_FIRST)
        steps = [q.matmul(k, transpose_y=True)]
        for step in (lambda scores: scores + self.mask, ops.softmax, self.dropout, lambda weights: weights @ v):
            steps.append(step(steps[-1]))
        if self.run.recompute == "selective":
            for value in steps:
                value.get_defining_op().set_int_attr("fwd_recompute_id", number)
        return steps[-1].transpose(HEADS_FIRST)

    def attention(self, number, x):
        name = f"block.{number}"
        key_heads = self.model.heads if self.is_gpt else 8
        q = self.heads(f"{name}.query", x, self.model.heads)
        k = self.heads(f"{name}.key", x, key_heads)
        v = self.heads(f"{name}.value", x, key_heads)
        if not self.is_gpt:
            q, k, _ = ops.fused_rotary_position_embedding(q, k)
        if self.run.has("flash"):
            mixed = ops.flash_attn(q, k, v, dropout=0.1 * self.is_gpt, causal=True)[0]
        else:
            mixed = self.spelled_out_attention(number, q, k, v)
        return self.linear(f"{name}.merge", mixed.reshape(x.shape), self.model.hidden)

    def feed_forward(self, number, x):
        wide = self.linear(f"block.{number}.widen", x, 4 * self.model.hidden)
        active = ops.gelu(wide, approximate=True) if self.is_gpt else ops.relu(wide).square()
        return self.linear(f"block.{number}.narrow", active, self.model.hidden)

    def logits(self, tokens):
        model = self.model
        table = parameter("words", model.vocabulary, model.hidden)
        x = ops.embedding(tokens, table)
        if self.is_gpt:
            x = self.dropout(x + parameter("places", model.sequence, model.hidden))
        for number in range(model.layers):
            for index, half in enumerate((self.attention, self.feed_forward)):
                x = x + self.dropout(half(number, self.norm(f"block.{number}.norm{index}", x)))
        x = self.norm("last.norm", x)
        if self.is_gpt:
            return x.matmul(table, transpose_y=True)
        return x @ parameter("last.head", model.hidden, model.vocabulary)


def training_step(run):
    shape = [run.batch, run.model.sequence]
    with pir.program_guard(pir.Program()) as program:
        logits = Decoder(run).logits(pir.data("tokens", shape, "int64")).astype("float32")
        loss = ops.cross_entropy_with_softmax(logits, pir.data("targets", [*shape, 1], "int64"))[1].mean()
        optimizer = pir.optimizer.AdamW(1e-4, grad_clip=pir.optimizer.ClipGradByGlobalNorm(1.0), multi_precision=True)
        optimizer.apply_gradients(pir.append_backward(loss))
        pir.fetch(loss, "loss")
    return program


def _passes(run, blocks):
    micro_batches = run.batch // run.dp // run.micro_batch
    schedule = "VPP" if run.chunks > 1 else "1F1B"
    timing = {"num_micro_batches": micro_batches} | ({"vpp_degree": run.chunks} if run.chunks > 1 else {})
    candidates = (
        (run.recompute != "none", "auto_parallel_recompute", {"segments": blocks} if run.recompute == "full" else {}),
        (run.has("float32-grads"), "auto_parallel_master_grad_pass", {}),
        (run.has("zero"), "auto_parallel_sharding", {"stage": 1, "axis": "dp"}),
        (run.has("overlap-dp"), "auto_parallel_data_parallel_optimization", {"use_sharding": run.has("zero")}),
        (run.has("overlap-tp"), "allreduce_matmul_grad_overlapping", {}),
        (micro_batches > 1, f"pipeline_scheduler_{schedule}", timing),
        (run.pp > 1, "auto_parallel_sync_shared_params", {}),
    )
    return {name: options for is_used, name, options in candidates if is_used}


def plan(run):
    """Megatron's: tensor parallelism within a node, and as many layers in each chunk of the pipeline."""
    blocks = [f"block.{number}.*" for number in range(run.model.layers)]
    by_column = [f"block.*.{name}.weight" for name in ("query", "key", "value", "widen")]
    by_row = [f"block.*.{name}.weight" for name in ("merge", "narrow")]
    if run.model.is_nemotron:
        by_column.append("last.head")
    shard = {"tokens": ["dp", "_"], "targets": ["dp", "_", "_"]}
    shard |= dict.fromkeys(by_column, ("_", "mp")) | dict.fromkeys([*by_row, "words"], ("mp", "_"))
    sections = {"mesh": {"pp": run.pp, "dp": run.dp, "mp": run.tp}, "shard": shard, "passes": _passes(run, blocks)}
    if run.has("sp"):
        sections["activations"] = dict.fromkeys(by_row, ("dp", "mp", "_"))
    if run.batch > run.dp * run.micro_batch:
        length = len(blocks) // (run.pp * run.chunks)
        stages = [blocks[start : start + length] for start in range(0, len(blocks), length)]
        stages[0] += ["words"] if run.model.is_nemotron else ["words", "places"]
        stages[-1].append("last.*")
        sections["pipeline"] = {"axis": "pp", "stages": stages}
    return sections
