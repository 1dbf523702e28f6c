"""The Paddle side of partition.py: its static auto-parallel engine, as rank 0 of 4, up to where it would connect."""

import os
import time

import numpy as np

BATCH, SEQUENCE, HIDDEN, HEADS, KV_HEADS, INNER, VOCABULARY, SIZE = 8, 16, 32, 8, 4, 64, 64, 4
BLOCK = {
    "norm1": ([HIDDEN], None),
    "norm2": ([HIDDEN], None),
    "q": ([HIDDEN, HIDDEN], 1),
    "k": ([HIDDEN, KV_HEADS * SIZE], 1),
    "v": ([HIDDEN, KV_HEADS * SIZE], 1),
    "o": ([HIDDEN, HIDDEN], 0),
    "gate": ([HIDDEN, INNER], 1),
    "up": ([HIDDEN, INNER], 1),
    "down": ([INNER, HIDDEN], 0),
}
"""Each weight's shape, and the dimension that mp splits."""
ENDS = {"embed": ([VOCABULARY, HIDDEN], None), "norm": ([HIDDEN], None), "head": ([HIDDEN, VOCABULARY], None)}


def llama(paddle, mesh, layers):
    dist, functional = paddle.distributed, paddle.nn.functional

    def norm(x, weight):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight

    class Weights(paddle.nn.Layer):
        def __init__(self, table):
            super().__init__()
            for name, (shape, dim) in table.items():
                placements = [dist.Replicate(), dist.Replicate() if dim is None else dist.Shard(dim)]
                setattr(self, name, dist.shard_tensor(self.create_parameter(shape), mesh, placements))

    class Llama(Weights):
        def __init__(self):
            super().__init__(ENDS)
            self.blocks = paddle.nn.LayerList([Weights(BLOCK) for _ in range(layers)])

        def forward(self, ids):
            angles = np.arange(SEQUENCE).reshape(1, -1, 1, 1) * np.tile(np.exp(np.arange(SIZE // 2) * -4.6), 2)
            cos, sin = (paddle.assign(table.astype("float32")) for table in (np.cos(angles), np.sin(angles)))
            mask = paddle.triu(paddle.full([SEQUENCE, SEQUENCE], -1e9), 1)

            def heads(x):
                return x.reshape([BATCH, SEQUENCE, -1, SIZE])

            def rotate(x):
                return x * cos + paddle.concat([-x[..., SIZE // 2 :], x[..., : SIZE // 2]], 3) * sin

            def repeat(x):
                return heads(x.unsqueeze(3).tile([1, 1, 1, HEADS // KV_HEADS, 1]))

            x = functional.embedding(ids, self.embed)
            for w in self.blocks:
                y = norm(x, w.norm1)
                q = rotate(heads(y @ w.q)).transpose([0, 2, 1, 3])
                k = repeat(rotate(heads(y @ w.k))).transpose([0, 2, 3, 1])
                context = functional.softmax(q * SIZE**-0.5 @ k + mask) @ repeat(heads(y @ w.v)).transpose([0, 2, 1, 3])
                x = x + context.transpose([0, 2, 1, 3]).reshape([BATCH, SEQUENCE, HIDDEN]) @ w.o
                y = norm(x, w.norm2)
                x = x + (functional.silu(y @ w.gate) * (y @ w.up)) @ w.down
            return norm(x, self.norm) @ self.head

    with paddle.LazyGuard():
        return Llama()


def count(spent, owner, name):
    """Note the time of one of the engine's steps."""
    original = getattr(owner, name)

    def noting(*args, **options):
        start = time.process_time()
        try:
            return original(*args, **options)
        finally:
            spent.append(time.process_time() - start)

    setattr(owner, name, noting)


def seconds(layers):
    endpoints = [f"127.0.0.1:{port}" for port in range(46170, 46174)]
    os.environ |= {"PADDLE_TRAINER_ID": "0", "PADDLE_TRAINERS_NUM": "4", "PADDLE_CURRENT_ENDPOINT": endpoints[0]}
    os.environ["PADDLE_TRAINER_ENDPOINTS"] = ",".join(endpoints)
    import paddle
    from paddle.distributed import ProcessMesh, Replicate, Shard
    from paddle.distributed.auto_parallel.static import engine as engines
    from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec
    from timing import cpu_seconds

    mesh = ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "mp"])
    model, spent = llama(paddle, mesh, layers), []
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), grad_clip=paddle.nn.ClipGradByGlobalNorm(0.5))
    engine = engines.Engine(model, paddle.nn.CrossEntropyLoss(), optimizer)
    engine._inputs_spec, engine._labels_spec = (
        [DistributedInputSpec([BATCH, *rest], "int64", name, True, mesh, [Shard(0), Replicate()], [BATCH // 2, *rest])]
        for name, rest in (("input_ids", [SEQUENCE]), ("label", [SEQUENCE, 1]))
    )
    engine._build("train")
    count(spent, engines, "apply_partition_pass")
    count(spent, engines.ReshardPasses, "apply_reshard_pass")
    count(spent, engines.RemovePasses, "apply_all")
    cpu_seconds(engine._parallel_pir, "train")
    return sum(spent)
