"""Propagation and lowering: split programs give the whole program's results, and send no more than they must."""

import contextvars
import fnmatch
import warnings
from collections import Counter
from unittest.mock import create_autospec

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pirkit import pir
from pirkit.dialects import pd
from pirkit.dialects.define.context import KernelContext, enter_context
from pirkit.dialects.define.definition import dist
from pirkit.dialects.dist.ops import COLLECTIVES, combine
from pirkit.dialects.dist.placement import Mesh, Placement
from pirkit.dialects.errors import PirkitError, PirkitWarning
from pirkit.formats import Plan, load, load_weights, parse
from pirkit.formats.mlir.text import print_mlir
from pirkit.passes import PassManager, new_pass
from pirkit.runtime import run
from pirkit.spmd import annotate
from pirkit.spmd.propagation.sweeps import Propagation
from pirkit.spmd.routes import route
from small_steps import sgd_step
from support import Model, apply, assert_same, build, command, count, floats, megatron, sent, with_gradients

ROWS, COLUMNS = ["a", "_"], ["_", "a"]


def split(function, shard, ways=2, dynamic=(), **inputs):
    """Runs a program split, and checks it against the whole. Returns the results and rank 0's collectives."""
    program = build(function, dynamic, **inputs)
    mesh = ways if isinstance(ways, dict) else {"a": ways}
    result = run(apply(program, plan={"mesh": mesh, "shard": shard}), inputs)
    assert_same(result.outputs, run(program, inputs).outputs)
    return list(result.outputs.values()), [(c["kind"], c["bytes"]) for c in result.ranks[0]["collectives"]]


def kinds(collectives):
    return {kind for kind, _ in collectives}


@pytest.mark.parametrize("passes", [{}, {"fuse": {}}], ids=["plain", "fused"])
def test_a_row_parallel_bias_is_added_once(passes):
    inputs = {"x": floats(4, 6), "w": np.zeros((6, 3), "f"), "b": np.ones(3, "f")}
    plan = {"mesh": {"a": 2}, "shard": {"x": COLUMNS, "w": ROWS}, "passes": passes}
    assert (run(apply(build(lambda x, w, b: x @ w + b, **inputs), plan=plan), inputs).outputs["out0"] == 1).all()


def test_a_constant_is_added_to_a_sum_once():
    assert split(lambda x: pd.sum(x) + 10, {"x": ["a"]}, x=np.arange(10, dtype="f"))[0] == [55]


@pytest.mark.parametrize("dynamic", [(), ("x",)])
@pytest.mark.parametrize(("rows", "mean"), [(3, 5.5), (1, 1.5)])
def test_a_mean_of_uneven_or_empty_shards(rows, mean, dynamic):
    x = np.arange(4 * rows, dtype="f").reshape(rows, 4)
    assert split(lambda x: pd.mean(x), {"x": ROWS}, dynamic=dynamic, x=x)[0] == [mean]


def test_cumsum_runs_across_shards():
    assert split(lambda x: pd.cumsum(x, axis=0), {"x": ["a"]}, x=np.ones(4, "f"))[0][0].tolist() == [1, 2, 3, 4]


def test_the_gradient_of_a_finished_sum_is_not_doubled():
    def step(x, w):
        return with_gradients(pd.sum(dist.shard_tensor(x @ w, placement=Placement.replicated(2))), w)

    (_, gradient), _ = split(step, {"x": COLUMNS, "w": ROWS}, x=np.ones((3, 4), "f"), w=floats(4, 2))
    assert (gradient == 3).all()


def test_a_table_of_five_rows_on_two_ranks():
    def step(ids, table):
        return pd.embedding(ids, table), pd.assign(table)

    table = floats(5, 3)
    (found, whole), _ = split(step, {"table": ROWS, "out1": ["_", "_"]}, ids=np.array([4, 0, 2, 3]), table=table)
    assert (found == table[[4, 0, 2, 3]]).all() and (whole == table).all()


@pytest.mark.parametrize("ways", [2, 3])
@pytest.mark.parametrize("labels", ["hard", "ignored", "soft"])
def test_a_split_vocabulary_is_never_gathered(labels, ways):
    def step(ids, label, table, head):
        logits = pd.embedding(ids, table) @ head
        loss = pd.cross_entropy_with_softmax(logits, label, soft_label=labels == "soft", ignore_index=7)[1]
        return with_gradients(pd.mean(loss), table, head)

    label = {
        "hard": np.array([[0], [49], [25], [24]]),
        "ignored": np.array([[7], [49], [7], [3]]),
        "soft": np.random.default_rng(0).dirichlet(np.ones(50), 4).astype("f"),
    }[labels]
    inputs = {"ids": np.array([49, 0, 25, 25]), "label": label, "table": floats(50, 6), "head": floats(6, 50)}
    _, collectives = split(step, {"table": ROWS, "head": COLUMNS}, ways, **inputs)
    assert kinds(collectives) == {"all_reduce"}
    assert max(size for _, size in collectives) == 4 * 6 * 4


@pytest.mark.parametrize("rows", [7, 2], ids=["uneven", "empty"])
@pytest.mark.parametrize("kind", ["sum", "max", "min", "prod", "any", "all"])
def test_partial_values_of_each_kind(kind, rows):
    x = floats(rows, 16) > (0.8 if kind == "any" else -0.8) if kind in ("any", "all") else floats(rows, 16)
    _, collectives = split(lambda x: getattr(pd, kind)(x, axis=[0]), {"x": ROWS}, 3, x=x)
    assert collectives == [("all_reduce", 16 * x.itemsize)]


@pytest.mark.parametrize("outer", ["sum", "max", "min", "prod"])
@pytest.mark.parametrize("inner", ["sum", "max", "min", "prod"])
def test_one_kind_of_partial_value_after_another(inner, outer):
    def step(x):
        return getattr(pd, outer)(-getattr(pd, inner)(x, axis=[0])), getattr(pd, outer)(getattr(pd, inner)(x, axis=[1]))

    split(step, {"x": ["a", "b"]}, {"a": 2, "b": 2}, x=floats(5, 3))


@pytest.mark.parametrize("batch", [1, 4, 7])
def test_dynamic_dimensions(batch):
    def step(x, w):
        y = pd.softmax(pd.reshape(x, shape=[-1, 6]) @ w, axis=0)
        return y, pd.shape64(x), pd.argmax(y, axis=0), *with_gradients(pd.mean(y * y), w)

    program = build(step, ["x"], x=floats(2, 2, 3), w=floats(6, 5))
    inputs = {"x": floats(batch, 2, 3), "w": floats(6, 5)}
    local = apply(program, plan={"mesh": {"a": 3}, "shard": {"x": ["a", "_", "_"]}})
    assert_same(run(local, inputs).outputs, run(program, inputs).outputs)


@pytest.mark.parametrize("ways", [2, 3])
@pytest.mark.parametrize("shard", [{"x": ROWS}, {"y": ROWS}, {"x": ROWS, "y": ROWS}], ids=["x", "y", "both"])
@pytest.mark.parametrize(("rows", "dynamic"), [(2, ["x", "y"]), (3, ["x", "y"]), (2, ["y"]), (6, ["y"])])
def test_a_dynamic_size_that_is_a_broadcast_one_stops_the_run(rows, dynamic, shard, ways):
    program = build(lambda x, y: x + y, dynamic, x=floats(rows, 3), y=floats(rows, 3))
    local = apply(program, plan={"mesh": {"a": ways}, "shard": shard})
    x = floats(rows, 3)
    assert (run(local, {"x": x, "y": x}).outputs["out0"] == 2 * x).all()
    with pytest.raises(PirkitError, match="is broadcast here"):
        run(local, {"x": x, "y": floats(1, 3)})


@pytest.mark.parametrize("dynamic", [(), ("x",)])
@pytest.mark.parametrize("placement", [ROWS, ["b", "a"], [["a", "b"], "_"]])
def test_dropout_draws_the_same_mask(placement, dynamic):
    def step(x):
        out = pd.dropout(x, p=0.5, mode="upscale_in_train")[0]
        return out, *with_gradients(pd.sum(out * out), x)

    (out, *_), _ = split(step, {"x": placement}, {"a": 3, "b": 2}, dynamic, x=floats(7, 9))
    assert 10 < (out == 0).sum() < 53


def test_a_value_is_resharded_once_for_all_its_readers():
    def step(x):
        y = pd.exp(x)
        return pd.cumsum(y, axis=0), pd.flip(y, axis=[0]), pd.cumsum(y, axis=0, reverse=True)

    assert split(step, {"x": ROWS}, x=floats(8, 4))[1] == [("all_gather", 64)]


def test_partial_sums_are_added_before_they_are_sent():
    def step(x, u, v, w):
        return pd.tanh(pd.transpose(x @ u * 2 - x @ v + x @ w, perm=[1, 0]))

    weights = {name: floats(6, 5, seed=seed) for seed, name in enumerate("uvw")}
    assert split(step, {"[uvw]": ROWS}, x=floats(4, 6), **weights)[1] == [("all_reduce", 80)]


def test_a_large_fallback_is_reported_with_its_op_and_bytes():
    def lower(rows):
        program = build(lambda x: pd.flip(x, axis=[0]), x=np.zeros((rows, 512), "f"))
        return apply(program, plan={"mesh": {"a": 2}, "shard": {"x": ROWS}})

    with pytest.warns(PirkitWarning, match=r"pd_op\.flip.*operand 0.*1048576 bytes"):
        lower(512)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert count(lower(8), "dist.all_gather") == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-> ([_, _] sum(a))", "-> ([_, _])", r"matmul.*would change its result"),
        ("([_, a], [a, _]) ->", "([_, a], [_, _]) ->", r"matmul.*would change its result"),
        ("([_, a], [a, _]) ->", "([_, a]) ->", r"matmul.*does not fit"),
        ("([_, a], [a, _]) -> ([_, _] sum(a))", "([_, z], [z, _]) -> ([_, _] sum(z))", r"matmul.*no axis 'z'"),
        ("([_, a], [a, _]) ->", "([_, a, _], [a, _]) ->", r"matmul.*(would change its result|3 entries)"),
        ("([_, a], [a, _]) ->", "(none, [a, _]) ->", r"matmul.*(would change its result|no placement)"),
        ("([_, _]) -> ([_, _])", "([_, _] sum(a)) -> ([_, _] sum(a))", r"tanh.*would change its result"),
        ("([_, _]) -> ()", "([_, _] sum(a)) -> ()", r"fetch.*cannot be partial"),
        ("placement = [a, _]", "placement = [_, a]", r"shard_tensor.*asks for \[_, a\].*again"),
        ("dist_attr = #dist.op<([_, _]) -> ([_, _])>", "edited", r"tanh.*no dist_attr"),
    ],
)
def test_an_edited_dist_attr_is_refused(old, new, message):
    program = build(lambda x, w: pd.tanh(x @ w), x=floats(4, 6), w=floats(6, 4))
    text = print_mlir(apply(program, "spmd-propagate", {"mesh": {"a": 2}, "shard": {"x": COLUMNS, "w": ROWS}}))
    assert old in text
    with pytest.raises(PirkitError, match=message):
        apply(parse(text.replace(old, new)), "spmd-lower")


def test_state_is_written_where_it_is_stored():
    def step(x):
        pd.write_back(pd.parameter(name="w", shape=[4, 4], dtype="float32") + x, name="w")
        return x

    plan = {"mesh": {"a": 2}, "shard": {"w": ROWS, "x": COLUMNS}}
    text = print_mlir(apply(build(step, x=floats(4, 4)), "spmd-propagate", plan))
    with pytest.raises(PirkitError, match=r"write_back.*'w' is stored at \[a, _\]"):
        apply(parse(text.replace("([a, _]) -> ()", "([_, a]) -> ()")), "spmd-lower")


def test_an_annotation_in_the_program_with_an_unknown_axis():
    program = build(lambda x: dist.shard_tensor(pd.exp(x), placement=Placement((("z",),))), x=floats(4))
    with pytest.raises(PirkitError, match=r"shard_tensor.*no axis 'z'"):
        apply(program, plan={"mesh": {"a": 2}})


@pytest.mark.parametrize("kind", ["sum", "max", "min", "prod"])
def test_an_input_may_be_partial(kind):
    def step(x):
        return pd.tanh(dist.shard_tensor(x, placement=Placement(((),), (("a", kind),))))

    assert split(step, {}, 3, x=floats(5))[1] == [("all_reduce", 20)]


def test_a_dist_attr_that_another_op_left_is_refused():
    program = build(lambda x: pd.flip(x, axis=[1]), x=floats(4, 4))
    text = print_mlir(apply(program, "spmd-propagate", {"mesh": {"a": 2}, "shard": {"x": ROWS}}))
    with pytest.raises(PirkitError, match=r"flip.*run spmd-propagate again"):
        apply(parse(text.replace("axis = [1]", "axis = [0]")), "spmd-lower")


@pytest.mark.parametrize("batch", [5, 2], ids=["uneven", "empty"])
def test_batch_norm_is_synchronised(batch):
    def step(x, mean, variance, scale, bias):
        out, new_mean, new_variance, *_ = pd.batch_norm(x, mean, variance, scale, bias)
        return new_mean, new_variance, *with_gradients(pd.sum(pd.tanh(out)), x, scale, bias)

    vectors = {name: abs(floats(3, seed=i)) for i, name in enumerate(("mean", "variance", "scale", "bias"))}
    _, collectives = split(step, {"x": ["a", "_", "_", "_"]}, 3, x=floats(batch, 3, 4, 4), **vectors)
    assert kinds(collectives) == {"all_reduce"} and max(size for _, size in collectives) <= 2 * 3 * 4


@pytest.mark.parametrize(
    ("mesh", "tokens", "most"), [({"ep": 4}, "_", 24576), ({"ep": 4}, "ep", 30000), ({"dp": 2, "ep": 2}, "dp", 25200)]
)
def test_experts_stay_where_they_are(mesh, tokens, most):
    shard = {"x": [tokens, "_", "_"], **{f"layers.*.{name}.weight": ["ep", "_", "_"] for name in ("up", "down")}}
    program = apply(Model("moe").load(), plan={"mesh": mesh, "shard": shard})
    weights = [op.operands[1].owner for op in program.walk() if op.name == "pd_op.bmm"]
    assert [(op.name, op["shape"][0]) for op in weights] == [("pd_op.parameter", 4 // mesh["ep"])] * 4
    assert sent(Model("moe").verify(program)[0]) <= most


@pytest.mark.parametrize(
    ("name", "globs"),
    [
        ("llama_adamw", ["layers.*.o.weight", "layers.*.down.weight"]),
        ("llama_adamw", ["*norm*.weight"]),
        ("gpt_adamw", ["/GPT/*LayerNorm*/"]),
    ],
)
def test_sequence_parallelism_follows_from_annotations(name, globs):
    model, activation = Model(name), 4 * 16 * 32 * 4
    plan = megatron(gated="llama" in name, activations={glob: ["dp", "mp", "_"] for glob in globs})
    plan["shard"] |= {"embed.weight": ["mp", "_"], "head.weight": ["_", "mp"]}
    rank = model.verify(apply(model.load(), plan=plan))[0]
    large = [c for c in rank["collectives"] if "mp" in c["axes"] and c["bytes"] >= activation / 2]
    tally = Counter(c["kind"] for c in large)
    assert tally["reduce_scatter"] == tally["all_gather"] >= 17
    # Megatron all-reduces an activation four times a layer, once for the embedding and once for the head.
    assert sent({"collectives": large}) == (4 * 4 + 2) * activation
    # Beyond that, only the gradients of the small weights that meet the split sequence are reduced over more ranks.
    globs = ["*norm*.weight", "*norm*.bias", "*.o.bias", "*.down.bias", "pos_embed.weight"]
    state = dict(np.load(model.weights))
    small = sum(state[name].nbytes for glob in globs for name in fnmatch.filter(state, glob))
    plain = run(apply(model.load(), plan=plan | {"activations": {}}), model.inputs(), state).ranks[0]
    assert sent(rank) <= sent(plain) + small / 2 + 8


def test_a_split_sequence_is_joined_rather_than_a_large_gradient_reduced():
    def step(ids):
        shapes = {"table": [500, 8], "up": [8, 16], "down": [16, 8], "head": [8, 500]}
        table, up, down, head = weights = [pd.parameter(name=n, shape=s, dtype="float32") for n, s in shapes.items()]
        x = pd.embedding(ids, table)
        loss, *gradients = with_gradients(pd.mean(pd.tanh((x + pd.tanh(x @ up) @ down) @ head)), *weights)
        for name, weight, gradient in zip(shapes, weights, gradients):
            pd.write_back(weight - gradient, name=name)
        return loss

    inputs = {"ids": np.arange(12).reshape(2, 6)}
    state = {"table": floats(500, 8), "up": floats(8, 16), "down": floats(16, 8), "head": floats(8, 500)}
    plan = {"mesh": {"a": 2}, "shard": {"up": COLUMNS, "down": ROWS}, "activations": {"down": ["_", "a", "_"]}}
    program = build(step, **inputs)
    result = run(apply(program, plan=plan), inputs, state)
    assert_same(result.outputs, run(program, inputs, state).outputs)
    assert sent(result.ranks[0]) <= 2.5 * (12 * 8 * 4)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ('[shard]\n"x" = ["a", "_", "_"]\n"[x]" = ["_", "a", "_"]', "places 'x' at [a, _, _], but '[x]' at [_, a, _]"),
        ('[shard]\n"x" = ["a", "a", "_"]', "'x': placement [a, a, _] uses axis 'a' twice"),
        ('[shard]\n"x" = ["b", "_", "_"]', "'x': the mesh <a = 2> has no axis 'b'"),
        ('[shard]\n"head.w*" = ["a"]', "'head.weight' is tensor<32x8xf32>: placement [a] has 1 entries"),
        ('[activations]\n"head.weight" = ["a"]', "the result of 'head.weight' is tensor<8x8x8xf32>: placement [a]"),
        ('[activations]\n"head.wieght" = ["a"]', "'head.weight'"),
        (
            '[activations]\n"head.bias" = ["a", "_", "_"]\n"/Linear_8/" = ["_", "a", "_"]',
            "'head.bias' places it at [a, _, _], but '/Linear_8/' at [_, a, _]",
        ),
    ],
)
def test_bad_annotations_name_the_tensor_and_the_axis(section, message, tmp_path):
    (tmp_path / "plan.toml").write_text(f"[mesh]\na = 2\n{section}\n")
    done = command("pirkit-opt", Model("moe").folder / "model.json", "--plan", tmp_path / "plan.toml")
    assert done.returncode == 1 and "plan.toml" in done.stderr and message in done.stderr


@pytest.mark.parametrize("open_as", [str, load, pir.load], ids=["path", "module", "Program"])
def test_annotate_takes_any_kind_of_program(open_as):
    model = Model("mlp")
    given = open_as(model.folder / "model.json")
    annotated = annotate(given, Plan.of({"mesh": {"a": 2}, "shard": {"layers.0.up.weight": COLUMNS}}))
    assert annotated is given or open_as is str
    PassManager([new_pass("spmd-propagate"), new_pass("spmd-lower")]).apply(annotated)
    result = run(annotated, model.inputs(), load_weights(model.weights, model.load()))
    model.compare(result.outputs)
    assert [collective["kind"] for collective in result.ranks[0]["collectives"]] == ["all_reduce"]


@st.composite
def reshardings(draw):
    sizes = [(2,), (3,), (2, 2), (2, 3), (3, 3), (2, 2, 2), (2, 3, 2, 2), (2,) * 5]
    mesh = Mesh.of(dict(zip("abcde", draw(st.sampled_from(sizes)))))
    shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))

    def placement():
        dims, partial, kind = [[] for _ in shape], [], draw(st.sampled_from(["sum", "sum", "max", "min", "prod"]))
        for axis in draw(st.permutations(mesh.names)):
            draw(st.sampled_from([*dims, *dims, partial, []])).append(axis)
        return Placement(tuple(map(tuple, dims)), tuple((axis, kind) for axis in sorted(partial)))

    return mesh, shape, placement(), placement()


def assemble(shards, placement, mesh, shape):
    """The whole tensor. Ranks that should hold the same shard must."""
    whole, kind = np.full(shape, np.nan), placement.partial[0][1] if placement.partial else "sum"
    for rank in range(mesh.size):
        group = mesh.group(rank, mesh.along(axis for axis, _ in placement.partial))
        shard, there = combine([shards[other] for other in group], kind), whole[placement.piece(shape, mesh, rank)]
        assert shard.shape == there.shape and (np.isnan(there) | (there == shard)).all()
        there[...] = shard
    return whole


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(reshardings())
def test_every_route_gives_the_right_shards(case):
    mesh, shape, source, target = case
    terms = mesh.along(axis for axis, _ in source.partial)
    tensors = np.random.default_rng(0).integers(-20, 20, (terms.size, *shape)).astype(float)
    ranks = range(mesh.size)
    shards = [tensors[terms.rank(mesh.coordinates(rank))][source.piece(shape, mesh, rank)] for rank in ranks]
    whole, at = assemble(shards, source, mesh, shape), source
    for move in route(mesh, source, target).moves:
        over, before, shards, at = mesh.along(move.axes), shards, [], move.result
        at.check(mesh, len(shape))
        for rank in ranks:
            group = [before[other] for other in mesh.group(rank, over)]
            kernel, x = (COLLECTIVES[move.op], group) if move.op in COLLECTIVES else (move.op.kernel, before[rank])
            context = contextvars.copy_context()
            context.run(enter_context, KernelContext(mesh.coordinates(rank)))
            shards.append(context.run(kernel, x, over=over, **dict(move.attributes)))
        np.testing.assert_array_equal(assemble(shards, at, mesh, shape), whole)
    assert at == target


def test_a_route_over_many_axes_gathers_nothing_that_it_can_exchange():
    axes = tuple("abcdefghij")
    found = route(Mesh.of(dict.fromkeys(axes, 2)), Placement((axes, ())), Placement(((), axes[::-1])))
    assert {move.op for move in found.moves} <= {dist.all_to_all, dist.permute}
    assert found.share * 2 ** len(axes) <= len(axes) / 2  # in shards; a gather sends 1023


def test_a_mesh_has_a_limit():
    with pytest.raises(PirkitError, match="2097152 ranks; the limit is 1048576"):
        Plan.of({"mesh": {"a": 2048, "b": 1024}})


@pytest.mark.parametrize("ways", range(2, 13))
def test_routes_of_equal_bytes_tie_on_any_mesh(ways):
    source = Placement(((), ("b",)), (("a", "sum"),))
    found = route(Mesh.of({"a": ways, "b": 7}), source, source.settled)
    assert [move.op for move in found.moves] == [dist.all_reduce]


@pytest.mark.parametrize(("activations", "runs"), [({}, 1), ({"down": ["dp", "mp"]}, 4)])
def test_only_constraints_on_activations_cost_further_runs(monkeypatch, activations, runs):
    inputs, weights = {"x": floats(4, 4)}, {"up": floats(4, 8), "down": floats(8, 4)}
    step = sgd_step(lambda x, up, down: pd.mean(pd.tanh(x @ up) @ down), inputs, weights)
    shard = {"x": ["dp", "_"], "up": ["_", "mp"], "down": ["mp", "_"], "loss": []}
    plan = {"mesh": {"dp": 2, "mp": 2}, "shard": shard, "activations": activations}
    sliced = apply(step, "auto-parallel-sharding{axis=dp}", plan)
    run_spy = create_autospec(Propagation.run, side_effect=Propagation.run)
    monkeypatch.setattr(Propagation, "run", run_spy)
    apply(sliced, "spmd-propagate")
    assert run_spy.call_count == runs
