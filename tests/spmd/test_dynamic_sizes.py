"""Dynamic sizes stay split through reshapes, expansions and routing, also where the mesh does not divide them."""

import itertools
import math
import random

import numpy as np
import pytest
from pirkit.dialects import Builder, Symbol, pd
from pirkit.dialects.define.definition import dist
from pirkit.dialects.dist.placement import Placement
from pirkit.dialects.errors import PirkitError, PirkitWarning
from pirkit.dialects.types import meta
from pirkit.runtime import run
from pirkit.tools import compile_program
from support import apply, assert_same, build, count, floats, sent, with_gradients

MESH = {"dp": 3}
BATCH = {"x": ["dp", "_", "_"]}


def size(x, dim=0):
    return pd.slice(pd.shape64(x), axes=[0], starts=[dim], ends=[dim + 1], decrease_axis=[0])


def fed(op, x, shape, name="shape", **attributes):
    """An op whose sizes the program computes, as a model does from `x.shape`."""
    declared = meta([-1 if isinstance(n, Symbol) else n for n in shape], x.dtype)
    with Builder(x.value.owner.parent) as builder:
        return builder.apply(op, [x], {name: shape, **attributes}, [declared.type])[0]


def open_length(x):
    """The same input with two dynamic sizes."""
    return pd.data(name="y", shape=[-1, -1, *x.shape[2:]], dtype=x.dtype)


def split(function, shard=BATCH, mesh=MESH, batches=(6, 7, 2), **others):
    """What each batch size makes rank 0 send, once the results are known to be those of the whole program."""
    program = build(function, ["x"], x=floats(1, 4, 8), **others)
    lowered = apply(program, plan={"mesh": mesh, "shard": shard})
    found = []
    for batch in batches:
        inputs = {"x": floats(batch, 4, 8), "y": floats(batch, 5, 8), "flat": floats(4 * batch, 8), **others}
        inputs = {name: x for name, x in inputs.items() if f'"{name}"' in str(program)}
        result = run(lowered, inputs)
        assert_same(result.outputs, run(program, inputs).outputs)
        found.append(sent(result.ranks[0]))
    return found


def windows(x):
    rows = pd.softmax(pd.reshape(x, shape=[-1, 8]))
    pairs = fed(pd.reshape, rows, [pd.floor_divide(size(rows), size(pd.full(shape=[2], value=0))), 2, 8])
    return pd.reshape(pd.cumsum(pairs, axis=1), shape=[-1, 4, 8])


def class_token(x):
    token = fed(pd.expand, pd.full(shape=[1, 1, 8], value=2.0), [size(x), 1, 8])
    ones = fed(pd.full_with_tensor, pd.full(shape=[1], value=1.0), [size(x), 4, 1], dtype="float32")
    return pd.concat([token, x * ones], axis=1)


def cropped(x):
    length = size(pd.full(shape=[3], value=0))
    window = pd.slice(x, axes=[1], starts=[0], ends=[length])
    image = pd.unsqueeze(pd.strided_slice(window, axes=[2], starts=[length], ends=[8], strides=[2]), axis=[1, 2])
    return with_gradients(pd.sin(pd.pad3d(image, paddings=[0, length, 0, 0, 0, 0])), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: pd.reshape(x, shape=[-1, 8]),
        lambda x: pd.flatten(x, start_axis=0, stop_axis=2),
        lambda x: fed(pd.reshape, pd.reshape(x, shape=[-1, 2]), [size(x), -1, 16]),
        lambda x: with_gradients(pd.sin(pd.reshape(x, shape=[-1, 8])), x),
        cropped,
        windows,
        class_token,
    ],
)
def test_a_split_batch_sends_nothing(function):
    assert split(function) == [0, 0, 0]


def test_batch_and_length_are_both_dynamic():
    def tokens(x):
        y = open_length(x)
        rows = pd.softmax(pd.reshape(y, shape=[-1, 8]))
        return rows, fed(pd.reshape, rows, [size(y), size(y, 1), 2, 4])

    assert split(tokens, {"y": ["dp", "_", "_"]}) == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:.*splits nothing")
@pytest.mark.parametrize("placement", [["dp", "_"], [["dp", "mp"], "_"], ["mp", "dp"]], ids=str)
@pytest.mark.parametrize("source", [["_", "_", "_"], ["dp", "_", "mp"]], ids=str)
def test_merged_rows_are_cut_between_samples(placement, source):
    def merged(x):
        rows = pd.cumsum(pd.reshape(x, shape=[-1, 8]), axis=0 if source[0] == "_" else 1)
        return rows * 2.0, pd.reshape(rows, shape=[-1, 4, 8])

    split(merged, {"x": source, "out0": placement, "out1": [placement[0], "_", placement[1]]}, {"dp": 3, "mp": 2}, (7,))


def test_an_input_that_came_flat_meets_merged_rows():
    def both(x):
        return pd.reshape(x, shape=[-1, 8]) + pd.data(name="flat", shape=[-1, 8], dtype="float32")

    split(both, BATCH | {"flat": ["dp", "_"]})


def test_report_knows_the_shapes_of_empty_shards():
    program = build(lambda x: pd.argmin(pd.sum(pd.reshape(x, shape=[-1, 2, 3])), axis=0), ["x"], x=floats(4, 3))
    inputs = {"x": floats(4, 3)}
    compiled = compile_program(program, {"mesh": {"mp": 4}, "shard": {"x": ["_", "mp"]}}, inputs=inputs)
    assert [each["kind"] for each in compiled.report["collectives"]] == ["all_reduce"]


def test_rows_that_part_across_samples_are_gathered():
    assert all(split(lambda x: pd.reshape(x, shape=[-1, 8, 8]), batches=(2, 6)))


def test_an_expanded_size_that_turns_out_to_be_one_stops_the_run():
    def masked(x):
        return x * fed(pd.expand, pd.data(name="mask", shape=[-1, 1, 8], dtype="float32"), [size(x), 4, 8])

    program = build(masked, ["x"], x=floats(1, 4, 8))
    lowered = apply(program, plan={"mesh": {"dp": 2}, "shard": BATCH | {"mask": BATCH["x"]}})
    inputs = {"x": floats(3, 4, 8), "mask": floats(3, 1, 8)}
    assert_same(run(lowered, inputs).outputs, run(program, inputs).outputs)
    with pytest.raises(PirkitError):
        run(lowered, inputs | {"mask": floats(1, 1, 8)})


def random_placement(draw, ndim):
    dims = [() for _ in range(ndim)]
    for axis in draw.sample(["a", "b"], draw.randint(1, 2)):
        dims[min(draw.randrange(ndim), draw.randrange(ndim))] += (axis,)
    return Placement(tuple(dims))


def random_reshapes(draw, x):
    """Each dimension is a list of the factors of the input's sizes."""
    y = result = open_length(x)
    dims = [[size(y)], [size(y, 1)], [2, 2, 2]]
    for step in draw.choices(["reshape", "reshape", "transpose", "cumsum", "place"], k=6):
        if step == "reshape":
            factors = [factor for dim in dims for factor in dim]
            cuts = [0, *sorted(draw.sample(range(1, 5), draw.randint(0, 3))), 5]
            dims = [factors[start:stop] for start, stop in itertools.pairwise(cuts)]
            shape = list(map(math.prod, dims))
            if draw.random() < 0.6:
                shape[draw.randrange(len(shape))] = -1
            result = fed(pd.reshape, result, shape)
        elif step == "transpose":
            order = draw.sample(range(len(dims)), len(dims))
            result, dims = pd.transpose(result, perm=order), [dims[index] for index in order]
        elif step == "cumsum":
            result = pd.cumsum(result, axis=draw.randrange(len(dims))) * 0.1
        else:
            result = dist.shard_tensor(result, placement=random_placement(draw, len(dims)))
    return with_gradients(pd.sin(result), y)


@pytest.mark.filterwarnings("ignore::pirkit.dialects.errors.PirkitWarning")
@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(10, 200))])
def test_random_reshapes_at_random_placements(seed):
    draw = random.Random(seed)
    shard = {"y": [list(axes) or "_" for axes in random_placement(draw, 3).dims]}
    split(lambda x: random_reshapes(draw, x), shard, {"a": 3, "b": 2}, batches=(5, 1))


def test_a_static_size_that_is_declared_dynamic_is_cut_unevenly():
    def ones(x):
        return x * fed(pd.full_with_tensor, pd.full(shape=[1], value=2.0), [size(x), size(x, 1), 1], dtype="float32")

    assert split(ones, {"x": ["_", "dp", "_"]}, batches=(2,)) == [0]


def column(coordinates, index):
    return pd.slice(coordinates, axes=[1], starts=[index], ends=[index + 1], decrease_axis=[1])


def experts(x, gate, w0, w1, w2, each=lambda rows, tokens: rows):
    """Each token goes to two experts of three, which find theirs with `nonzero`."""
    tokens = pd.reshape(x, shape=[-1, 8])
    weights, chosen = pd.topk(pd.softmax(tokens @ gate), k=2)
    masks = pd.transpose(pd.one_hot(chosen, num_classes=3), perm=[2, 1, 0])
    total = pd.full_like(tokens, value=0)
    for mask, w in zip(pd.unbind(masks), (w0, w1, w2)):
        found = pd.nonzero(mask)
        slot, token = column(found, 0), column(found, 1)
        weight = pd.gather_nd(weights, pd.stack([token, slot], axis=-1))
        rows = each(pd.tanh(pd.gather(tokens, token) @ w), token) * pd.unsqueeze(weight, axis=[1])
        total = pd.index_add(total, token, rows)
    return with_gradients(pd.sum(pd.sin(total)), x, gate, w0, w1, w2)


EXPERTS = {"gate": floats(8, 3), **{f"w{i}": floats(8, 8, seed=i) for i in range(3)}}


def test_routed_tokens_stay_on_their_rank():
    reduced = 4 + sum(w.nbytes for w in EXPERTS.values())
    assert split(experts, batches=(7, 2), **EXPERTS) == pytest.approx([2 * 2 / 3 * reduced] * 2)


@pytest.mark.parametrize(
    "each",
    [
        lambda rows, tokens: pd.cumsum(rows, axis=0),
        lambda rows, tokens: rows * pd.unsqueeze(pd.cast(tokens, dtype="float32"), axis=[1]) * 0.1,
        lambda rows, tokens: pd.dropout(rows, p=0.5)[0],
    ],
    ids=["order", "coordinates", "dropout"],
)
def test_routing_that_would_show_is_not_split(each):
    split(lambda **inputs: experts(**inputs, each=each), batches=(5,), **EXPERTS)


def test_recomputed_experts_stay_split():
    def step(x, **weights):
        loss, *gradients = experts(
            x, **{name: pd.parameter(name=name, shape=w.shape, dtype="float32") for name, w in EXPERTS.items()}
        )
        return loss, *gradients

    plan = {"mesh": {"dp": 2}, "shard": BATCH, "passes": {"auto_parallel_recompute": {"segments": ["*"]}}}
    lowered = apply(build(step, x=floats(4, 4, 8)), plan=plan)
    assert count(lowered, "tanh") == 6 and "all_gather" not in str(lowered)


def test_a_checkpoint_that_waits_for_routed_rows_stays_split():
    def step(x, **weights):
        routed = []
        results = experts(x, **weights, each=lambda rows, tokens: routed.append(rows) or rows)
        return *results, pd.tanh(pd.depend(x, routed[:1]))

    lowered = apply(build(step, x=floats(4, 4, 8), **EXPERTS), plan={"mesh": {"dp": 2}, "shard": BATCH})
    assert count(lowered, "depend") == 1 and "all_gather" not in str(lowered)


def test_experts_on_an_axis_of_their_own():
    inputs = {"x": floats(4, 4, 8), **EXPERTS}
    program = build(experts, **inputs)
    plan = {"mesh": {"dp": 2, "ep": 3}, "shard": BATCH, "submesh": {f"w{i}": {"ep": i} for i in range(3)}}
    result = run(apply(program, plan=plan), inputs)
    assert_same(result.outputs, run(program, inputs).outputs)
    assert not [each for rank in result.ranks for each in rank["collectives"] if each["kind"] == "all_gather"]


def test_dead_ops_send_nothing_and_move_no_choice():
    def step(x, w):
        product = x @ w
        pd.cumsum(product, axis=0), pd.cumsum(w, axis=0)
        return pd.sum(product)

    inputs = {"x": floats(4, 6), "w": floats(6, 5)}
    lowered = apply(build(step, **inputs), plan={"mesh": {"a": 2}, "shard": {"x": ["_", "a"]}})
    assert [(each["kind"], each["bytes"]) for each in run(lowered, inputs).ranks[0]["collectives"]] == [
        ("all_reduce", 4)
    ]
    assert count(lowered, "cumsum") == 0


def test_an_axis_that_splits_nothing_gets_a_warning():
    program = build(pd.sin, x=np.zeros((2, 4, 8), "f"))
    with pytest.warns(PirkitWarning, match="axis 'spare' splits nothing, so its 3 ranks") as caught:
        apply(program, plan={"mesh": {"dp": 2, "spare": 3, "one": 1}, "shard": BATCH})
    assert len(caught) == 1
