"""Flash attention with dropout stays fused on shards, and draws the whole tensor's mask."""

import pytest
from pirkit.dialects import pd
from pirkit.runtime import run
from pirkit.spmd.lowering import attention_dropout
from pirkit.tools import compile_program
from pirkit.verify import NotEqual
from support import assert_same, build, floats, with_gradients

PLAN = {"mesh": {"dp": 2, "mp": 2}, "shard": {name: ["dp", "_", "mp", "_"] for name in "qkv"}}


def attention(batch=4, key_heads=4, length=4):
    inputs = {"q": floats(batch, length, 4, 2)}
    inputs |= {name: floats(batch, length, key_heads, 2, seed=seed) for seed, name in enumerate("kv", 1)}

    def step(q, k, v):
        out = pd.flash_attn(q, k, v, causal=True, dropout=0.5)[0]
        return with_gradients(pd.sum(pd.sin(out)), q, k, v)

    return build(step, **inputs), inputs


@pytest.mark.parametrize("sizes", [{}, {"batch": 3, "key_heads": 2}], ids=str)
def test_the_shards_draw_the_whole_mask(sizes):
    program, inputs = attention(**sizes)
    lowered, _ = compile_program(program, PLAN, verify=True)
    names = [op.name for op in lowered.walk()]
    assert names.count("pd_op.flash_attn") == names.count("pd_op.flash_attn_grad") == 1
    assert_same(run(lowered, inputs).outputs, run(program, inputs).outputs)


def test_no_rank_holds_the_scores():
    length = 256
    program, _ = attention(length=length)
    scores = 2 * 2 * length * length * 4
    assert compile_program(program, PLAN).report["totals"]["peak_bytes"] < scores / 4


def test_the_verifier_sees_a_wrong_start(monkeypatch):
    monkeypatch.setattr(attention_dropout, "HEADS", 0)
    with pytest.raises(NotEqual, match="other numbers"):
        compile_program(attention()[0], PLAN, verify=True)
