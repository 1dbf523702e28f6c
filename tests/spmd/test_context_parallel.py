"""Attention over a split sequence gives the whole sequence's results, and no rank holds all of k and v."""

import numpy as np
import pytest
from pirkit.dialects import pd
from pirkit.dialects.errors import PirkitWarning
from pirkit.passes import PassManager, new_pass
from pirkit.runtime import run
from support import apply, assert_same, build, floats, sent, with_gradients

MESH = {"cp": 4}
SHARD = {name: ["_", "cp", "_", "_"] for name in "qkv"}
MASKS = {
    "additive": floats(2, 1, 8, 8),
    "padding": np.arange(8) < np.array([8, 3])[:, None, None, None],
    "left padding": np.where(np.arange(8) < np.array([0, 3])[:, None, None, None], np.finfo("f").min, 0).astype("f"),
    "rows": np.arange(8)[:, None] % 3 > np.arange(8) % 2,  # some queries see no key
}


def flash(q, k, v, mask=None, **options):
    return pd.flash_attn(q, k, v, None, mask, **options)[0]


def dot_product(q, k, v, mask=None):
    kind = "none" if mask is None else "post_scale_bias"
    return pd.fused_dot_product_attention(q, k, v, mask, scaling_factor=0.3, bias_type_str=kind, is_training=True)[0]


def program_and_inputs(attention, key_heads, length=8, queries=None, mask=None, **options):
    inputs = {"q": floats(2, queries or length, 8, 4), "k": floats(2, length, key_heads, 4, seed=1)}
    inputs["v"] = floats(2, length, key_heads, 4, seed=2)
    inputs |= {} if mask is None else {"mask": MASKS[mask]}

    def step(q, k, v, mask=None):
        out = pd.sin(attention(q, k, v, mask, **options) + q)
        return with_gradients(pd.sum(out), q, k, v)

    return build(step, **inputs), inputs


def split(*args, mesh=MESH, shard=SHARD, **options):
    """Rank 0's statistics, once the results are known to be those of the whole program."""
    program, inputs = program_and_inputs(*args, **options)
    result = run(apply(program, plan={"mesh": mesh, "shard": shard}), inputs)
    assert_same(result.outputs, run(program, inputs).outputs)
    return result.ranks[0]


def kinds(rank):
    return {collective["kind"] for collective in rank["collectives"]} - {"all_reduce"}  # of the loss


@pytest.mark.parametrize(
    ("attention", "options"),
    [
        (flash, {"causal": True}),
        (flash, {"causal": True, "dropout": 0.5}),
        (flash, {"causal": True, "length": 7}),
        (flash, {"mask": "padding"}),
        (dot_product, {}),
        (dot_product, {"mask": "additive"}),
    ],
)
@pytest.mark.parametrize("key_heads", [8, 4])
def test_the_ranks_trade_the_sequence_for_heads(attention, options, key_heads):
    rank = split(attention, key_heads, **options)
    assert kinds(rank) == {"all_to_all"} or "mask" in options and kinds(rank) == {"all_to_all", "all_gather"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "queries": 5},
        {"causal": True, "length": 12, "queries": 16},
        {"causal": True, "mask": "additive"},
        {"causal": True, "mask": "padding"},
        {"causal": True, "mask": "left padding"},
        {"mask": "rows"},
    ],
    ids=str,
)
def test_too_few_key_heads_take_the_keys_in_blocks(options):
    assert kinds(split(flash, 2, **options)) == {"all_gather", "reduce_scatter"}


@pytest.mark.sweep
def test_blocks_run_in_paddle():
    """Paddle's `logsumexp` makes NaN of a query that sees no key of a block."""
    program, inputs = program_and_inputs(flash, 1, causal=True)
    lowered = apply(program, plan={"mesh": {"cp": 2}, "shard": SHARD})
    assert_same(run(lowered, inputs, engine="paddle").outputs, run(program, inputs).outputs)


def test_heads_and_blocks_combine():
    shard = {name: ["_", ["a", "b"], "mp", "_"] for name in "qkv"}
    rank = split(flash, 4, causal=True, mesh={"a": 2, "b": 2, "mp": 2}, shard=shard)
    used = {(collective["kind"], *collective["axes"]) for collective in rank["collectives"]}
    assert {("all_to_all", "b"), ("all_gather", "a"), ("reduce_scatter", "a")} <= used


@pytest.mark.parametrize("key_heads", [8, 1])
def test_memory_and_bytes_of_a_long_sequence(key_heads):
    ways, length = 8, 128
    q_bytes, k_bytes = (2 * length * heads * 4 * 4 for heads in (8, key_heads))
    program, inputs = program_and_inputs(flash, key_heads, length, causal=True)
    whole = run(program, inputs).ranks[0]
    rank = split(flash, key_heads, length, causal=True, mesh={"cp": ways})
    assert rank["peak_bytes"] <= 1.8 * whole["peak_bytes"] / ways
    others = (ways - 1) / ways
    if key_heads == ways:  # q, k, v and the result, and their gradients
        assert sent(rank) == pytest.approx(others * 4 * (q_bytes + k_bytes) / ways, abs=8)
    else:  # k and v in each direction, and their gradients
        assert sent(rank) == pytest.approx(others * 6 * k_bytes, abs=8)
        assert max(collective["bytes"] for collective in rank["collectives"]) <= k_bytes / ways


def test_the_dot_product_keeps_its_keys_split_where_heads_do_not_serve():
    rank = split(dot_product, 2, mask="additive")
    assert "all_reduce" in {collective["kind"] for collective in rank["collectives"]}


def test_what_neither_way_serves_is_gathered_with_a_warning():
    program, inputs = program_and_inputs(flash, 2, causal=True, dropout=0.5)
    placed = apply(program, "spmd-propagate", plan={"mesh": {"cp": 4}, "shard": SHARD})
    with pytest.warns(
        PirkitWarning,
    ) as caught:
        PassManager([new_pass("spmd-lower", {"warn_bytes": 0})]).apply([placed])
    assert "flash_attn: cannot take operand" in str(caught[0].message)
    assert_same(run(placed, inputs).outputs, run(program, inputs).outputs)
