"""A decoder as people write it: any batch size and length, with reshape targets taken from `x.shape`."""

import numpy as np
import pytest
from pirkit.formats import load, load_weights
from pirkit.runtime import run
from support import apply, assert_close, count, in_fresh_process, in_paddle

IDS = np.arange(35).reshape(5, 7) % 11


def save_decoder(folder):
    import paddle
    from paddle import nn

    class Block(nn.Layer):
        def __init__(self):
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(16), nn.LayerNorm(16)
            self.qkv, self.out, self.up, self.down = (nn.Linear(*io) for io in [(16, 48), (16, 16), (16, 24), (24, 16)])

        def forward(self, x, mask):
            batch, length, width = x.shape
            packed = self.qkv(self.norm1(x)).reshape([batch, length, 4, 12]).transpose([0, 2, 1, 3])
            q, k, v = paddle.split(packed, 3, -1)
            weights = nn.functional.softmax(paddle.matmul(q, k, transpose_y=True) / 2.0 + mask)
            x = x + self.out((weights @ v).transpose([0, 2, 1, 3]).reshape([batch, length, width]))
            return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))

    class Decoder(nn.Layer):
        def __init__(self):
            super().__init__()
            self.embed, self.positions = nn.Embedding(11, 16), nn.Embedding(9, 16)
            self.blocks = nn.LayerList([Block(), Block()])

        def forward(self, ids):
            length = ids.shape[1]
            x = self.embed(ids) + self.positions(paddle.arange(length))
            mask = paddle.triu(paddle.full([length, length], -1e9), 1)
            for block in self.blocks:
                x = block(x, mask)
            swapped = x.reshape([length, ids.shape[0], 16])
            return paddle.matmul(x, self.embed.weight, transpose_y=True), swapped

    paddle.seed(0)
    model = Decoder()
    for name, parameter in model.named_parameters():
        parameter.name = name
    np.savez(folder / "expected.npz", *(out.numpy() for out in model(paddle.to_tensor(IDS))))
    paddle.jit.save(model, str(folder / "model"), [paddle.static.InputSpec([-1, -1], "int64", "ids")])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = in_fresh_process(save_decoder, tmp_path_factory.mktemp("decoder"))
    program, expected = load(folder / "model.json"), list(np.load(folder / "expected.npz").values())
    return program, {"ids": IDS}, load_weights(folder / "model.pdiparams", program), expected


def assert_expected(outputs, expected):
    for index, want in enumerate(expected):
        assert_close(outputs[f"fetch_name_{index}"], want)


def test_it_fuses_and_paddle_runs_it(saved):
    program, inputs, weights, expected = saved
    fused = apply(program, "fuse")
    assert (count(fused, "fused_attention"), count(fused, "fused_feedforward")) == (2, 2)
    assert_expected(run(fused, inputs, weights).outputs, expected)
    assert_expected(in_paddle(apply(fused, "unfuse"), inputs, weights), expected)


@pytest.mark.parametrize("passes", [{}, {"fuse": {}}], ids=["plain", "fused"])
def test_its_blocks_stay_split(saved, passes):
    program, inputs, weights, expected = saved
    shard = {f"blocks.*.{name}.weight": ["_", "mp"] for name in ("qkv", "up")}
    shard |= {f"blocks.*.{name}.weight": ["mp", "_"] for name in ("out", "down")}
    plan = {"mesh": {"dp": 2, "mp": 2}, "shard": shard | {"ids": ["dp", "_"]}, "passes": passes}
    result = run(apply(program, plan=plan), inputs, weights)
    assert_expected(result.outputs, expected)
    large = [(c["kind"], *c["axes"]) for c in result.ranks[0]["collectives"] if c["bytes"] > 64]
    assert large == [("all_reduce", "mp")] * 4 + [("all_gather", "dp")]
