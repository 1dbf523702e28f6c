"""`pirkit.distributed` on IR values: collectives in a program for every rank, and annotations of whole tensors."""

import itertools

import numpy as np
import pirkit.distributed as dist
import pytest
from pirkit import pir
from pirkit.dialects.errors import PirkitError
from pirkit.distributed import Partial, ProcessMesh, Replicate, Shard
from pirkit.formats import parse
from pirkit.runtime import run
from pirkit.tools import compile_program
from support import assert_close, assert_same, count, floats

GRID = ProcessMesh([[0, 1, 2], [3, 4, 5]], ["dp", "mp"])
SQUARE = ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
X = floats(2, 3, 6, 2)
"""Each rank of the grid has its own 6 x 2 tensor."""


@pytest.fixture(autouse=True)
def program():
    with pir.program_guard(pir.Program()) as made:
        yield made


def own_value(mesh=GRID):
    x = pir.data("x", [*mesh.shape, 6, 2])
    return pir.ops.reshape(dist.dtensor_to_local(x, mesh, [Shard(0), Shard(1)]), [6, 2])


def fetch_all(value, name, mesh=GRID):
    pir.fetch(dist.dtensor_from_local(pir.ops.unsqueeze(value, [0, 1]), mesh, [Shard(0), Shard(1)]), name)


def every_collective(mesh):
    """Along mp, where the group's second rank is the root."""
    x, group = own_value(mesh), mesh.get_group("mp")
    n, root, made = group.nranks, group.ranks[1], {}

    def fresh(name, rows=6):
        made[name] = x[:rows] * 1
        return made[name]

    parts, gathered, exchanged = [x[i * 6 // n : (i + 1) * 6 // n] for i in range(n)], [], []
    for op in dist.ReduceOp:
        dist.all_reduce(fresh(op.name), op, group)
    dist.all_reduce(fresh("everyone"))
    dist.all_reduce(fresh("started"), group=group, sync_op=False).wait()
    dist.reduce(fresh("reduce"), root, group=group)
    dist.broadcast(fresh("broadcast"), root, group)
    dist.scatter(fresh("scatter", 6 // n), parts, root, group)
    dist.stream.scatter(fresh("scatter rows", 6 // n), x, root, group)
    dist.reduce_scatter(fresh("reduce_scatter", 6 // n), parts, dist.ReduceOp.AVG, group)
    dist.alltoall_single(fresh("alltoall_single"), x, group=group)
    dist.alltoall(exchanged, parts, group)
    dist.all_gather(gathered, x, group)
    made |= {"alltoall": pir.ops.concat(exchanged), "all_gather": pir.ops.concat(gathered)}
    dist.gather(x, at_root := [], root, group)
    made["gather"] = pir.ops.concat(at_root)
    made["all_gather rows"] = pir.ops.full([6 * n, 2], 0)
    dist.stream.all_gather(made["all_gather rows"], x, group)
    for name, value in made.items():
        fetch_all(value, name, mesh)


def test_collectives_become_dist_ops(program):
    every_collective(GRID)
    cut, total = X.reshape(2, 3, 3, 2, 2), X.sum(1, keepdims=True)
    want = {name: getattr(X, name.lower())(1, keepdims=True) for name in ("SUM", "MAX", "MIN", "PROD")}
    want |= {"AVG": total / 3, "started": total, "everyone": X.sum((0, 1), keepdims=True), "broadcast": X[:, 1:2]}
    want |= {"reduce": np.where(np.arange(3).reshape(3, 1, 1) == 1, total, X), "reduce_scatter": cut.mean(1)}
    want |= dict.fromkeys(["scatter", "scatter rows"], cut[:, 1])
    want |= dict.fromkeys(["alltoall", "alltoall_single"], cut.swapaxes(1, 2).reshape(X.shape))
    want |= dict.fromkeys(["all_gather", "all_gather rows", "gather"], X.reshape(2, 1, 18, 2))
    want = {name: np.broadcast_to(x, (2, 3, *x.shape[2:])) for name, x in want.items()}
    assert_same(run(parse(str(program)), {"x": X}).outputs, want)
    assert count(program.module, "dist.all_reduce_start") == 1


@pytest.mark.sweep
@pytest.mark.parametrize("engine", ["mpi", "paddle"])
def test_such_a_program_runs_on_the_other_engines(program, engine):
    every_collective(ProcessMesh([[0, 1]], ["dp", "mp"]))
    inputs = {"x": X[:1, :2]}
    assert_same(run(program, inputs, engine=engine).outputs, run(program, inputs).outputs)


def test_data_parallel_training_by_hand(program):
    mesh, inputs = ProcessMesh([0, 1], ["dp"]), {"x": floats(4, 3)}

    def step(is_split):
        x, w = pir.data("x", [4, 3]), pir.parameter("w", floats(3, 2))
        x = dist.dtensor_to_local(x, mesh, [Shard(0)]) if is_split else x
        pairs = pir.append_backward(pir.ops.mean(pir.ops.tanh(x @ w)))
        if is_split:
            dist.all_reduce(pairs[0][1], dist.ReduceOp.AVG)
        pir.optimizer.SGD(0.5).apply_gradients(pairs)
        return run(pir.default_main_program(), inputs, steps=2)

    split = step(True)
    with pir.program_guard(pir.Program()):
        assert_same(split.outputs, step(False).outputs)
    assert [[entry["kind"] for entry in rank["collectives"]] for rank in split.ranks] == [["all_reduce"]] * 2


def test_state_changes_in_place_and_earlier_readers_keep_the_old_value(program):
    total = pir.state("total", [1], initializer=1)
    pir.fetch(total + 0, "before")
    with ProcessMesh([0, 1, 2]):
        dist.all_reduce(total)
    outputs = run(program, steps=2).outputs
    assert outputs["before"].tolist() == [[1], [3]] and outputs["state/total"] == 9


def test_shard_op_marks_its_ops_with_a_chunk():
    y = dist.shard_op(pir.ops.relu, SQUARE, chunk_id=1)(pir.data("x", [4, 4]))
    assert (y.get_defining_op().chunk_id, pir.get_chunk_id()) == (1, -1)


def test_a_gradient_through_a_collective_is_refused():
    y = own_value() @ pir.parameter("w", [2, 2])
    dist.all_reduce(y)
    with pytest.raises(PirkitError, match="dist.all_reduce"):
        pir.append_backward(pir.ops.sum(y))


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("has no transfers", lambda x: dist.send(x, 1)),
        ("not one of the group's global ranks", lambda x: dist.broadcast(x, 3, GRID.get_group("mp"))),
        ("but the program has", lambda x: dist.all_reduce(x, group=ProcessMesh([0, 1]).get_group())),
        ("needs 6 values", lambda x: dist.alltoall([], [x])),
        ("parts must be equal", lambda x: dist.alltoall_single(x, x, [2, 4], [2, 4], GRID.get_group("dp"))),
        ("the value for it is", lambda x: dist.stream.reduce_scatter(x, x)),
        ("each must give the list", lambda x: dist.scatter(x)),
        ("each must give an empty list", lambda x: dist.gather(x)),
        ("dtensor_to_local takes", lambda x: dist.shard_tensor(x, GRID, [Shard(0)])),
    ],
)
def test_a_refused_collective_names_the_line_and_changes_nothing(program, cause, call):
    x = own_value()
    before = str(program)
    with pytest.raises(PirkitError, match=rf"test_programs.py:\d+: \w+: .*{cause}"):
        call(x)
    assert str(program) == before


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("annotated whole tensors", lambda x: dist.all_reduce(x)),
        ("does not fit a tensor of 2", lambda x: dist.reshard(x, GRID, [Shard(2)])),
        ("3 placements", lambda x: dist.reshard(x, GRID, [Replicate()] * 3)),
        ("list of Shard", lambda x: dist.shard_tensor(x, GRID, ["dp", None])),
        ("cuts across", lambda x: dist.reshard(x, ProcessMesh([[0, 1], [2, 3], [4, 5]]), [Shard(0)])),
        ("did you mean 'dp'", lambda x: dist.shard_op(pir.ops.tanh, GRID, [["dpp", None]])(x)),
        ("no dimension of 4", lambda x: dist.split(x, (6, 4), "linear", 1, 4)),
        ("whole weight has 3 rows", lambda x: dist.split(x, (3, 4), "linear", 1, 3)),
        ("different ranks", lambda x: ProcessMesh([0, 0])),
        ("must name 1", lambda x: ProcessMesh([0, 1], "dp")),
    ],
)
def test_a_refused_annotation_changes_nothing(program, cause, call):
    x = dist.shard_tensor(pir.data("x", [4, 6]), GRID, [Shard(0)])
    before = str(program)
    with pytest.raises(PirkitError, match=cause):
        call(x)
    assert str(program) == before


def lowered_run(program, inputs):
    """The results must be those of the program on one rank. Gives each rank's statistics."""
    result = run(compile_program(program).program, inputs)
    assert_same(result.outputs, run(program, inputs).outputs)
    return result.ranks


def sent(rank):
    return [(entry["kind"], *entry["axes"]) for entry in rank["collectives"]]


def test_annotations_of_a_finished_program(program):
    x, w = pir.data("x", [4, 6]), pir.parameter("w", [6, 5])
    pir.fetch(pir.ops.tanh(x @ w))
    with pir.program_guard(pir.Program()):
        dist.shard_tensor(x, SQUARE, [Shard(0)])
        dist.shard_tensor(w, SQUARE, [Replicate(), Shard(1)])
        dist.shard_tensor(w, SQUARE, [Replicate(), Shard(-2)])
    ranks = lowered_run(program, {"x": floats(4, 6)})
    assert [(rank["state_bytes"], len(sent(rank))) for rank in ranks] == [(3 * 5 * 4, 1)] * 4


def test_resharding_between_all_placements(program):
    mesh, choices = ProcessMesh([[0, 1], [2, 3]]), [Shard(0), Shard(1), Replicate(), Partial()]
    value = dist.shard_tensor(floats(3, 5), mesh, [Partial(dist.ReduceType.kRedMax)])
    for placements in itertools.product(choices, repeat=2):
        value = dist.reshard(value, mesh, placements)
        pir.fetch(value)
    assert {"all_reduce", "all_gather"} <= {kind for kind, *_ in sent(lowered_run(program, {})[0])}
    assert_close(run(program).outputs["out15"], floats(3, 5))


@pytest.mark.parametrize(
    "stages",
    [[[0, 1], [2, 3]], [[2, 3], [0, 1]], [[0, 2], [1, 3]], [[0], [1], [2]], [[4, 5], [0, 1], [2, 3], [6, 7]]],
)
def test_layers_on_meshes_of_their_own(program, stages):
    h = pir.data("x", [4, 6])
    for index, ranks in enumerate(stages):
        mesh = ProcessMesh(ranks, ["mp"])
        w = dist.shard_tensor(pir.parameter(f"w{index}", [6, 6]), mesh, [Shard(1)])
        h = pir.ops.tanh(dist.reshard(h, mesh, [Replicate()]) @ w)
    pir.fetch(loss := pir.ops.mean(h))
    pir.optimizer.SGD(0.1).minimize(loss)
    held = [rank["state_bytes"] for rank in lowered_run(program, {"x": floats(4, 6)})]
    assert len(held) == sum(map(len, stages)) and all(0 <= size - 144 // len(stages[0]) <= 4 for size in held)


def test_a_finer_mesh_over_the_same_ranks_also_after_saving(program):
    pir.fetch(dist.shard_tensor(pir.parameter("w", [8, 4]), ProcessMesh([3, 2, 1, 0], ["all"]), [Shard(0)]) * 2)
    copy = pir.Program.from_module(parse(str(program)), program.weights)
    with pir.program_guard(copy):
        square = ProcessMesh([[3, 2], [1, 0]], ["dp", "mp"])
        pir.fetch(dist.reshard(copy.get_output_value_by_name("out0"), square, [Shard(0)]))
    assert [(rank["state_bytes"], sent(rank)) for rank in lowered_run(copy, {})] == [(32, [("all_gather", "mp")])] * 4


def test_shard_op(program):
    x, w = pir.data("x", [4, 6]), pir.parameter("w", [6, 5])
    with SQUARE:
        pir.fetch(dist.shard_op(pir.ops.matmul, None, [["dp", "mp"], ["mp", None]], [["dp", None]])(x, w))
    assert {tuple(sent(rank)) for rank in lowered_run(program, {"x": floats(4, 6)})} == {(("all_reduce", "mp"),)}


def test_split_layers_send_what_megatron_does(program):
    ids, inputs = pir.data("ids", [4, 5], "int64"), {"ids": np.arange(20).reshape(4, 5) % 7}
    h = dist.split(dist.shard_tensor(ids, SQUARE, [Shard(0)]), (7, 8), "embedding", 0, 2, weight_attr="table")
    h = dist.split(h, (8, 12), "linear", 1, 2, gather_out=False, bias_attr=0.5, name="up")
    pir.fetch(dist.split(pir.ops.relu(h), (12, 8), "linear", 0, 2, bias_attr=1.0, name="down"))
    assert sent(lowered_run(program, inputs)[0]) == [("all_reduce", "mp")] * 2
    w = program.weights
    want = np.maximum(w["table"][inputs["ids"]] @ w["up.w_0"] + 0.5, 0) @ w["down.w_0"] + 1
    assert_close(run(program, inputs).outputs["out0"], want)


def test_split_makes_a_mesh_if_there_is_none(program):
    pir.fetch(dist.split(pir.data("x", [-1, 3]), (3, 4), "linear", 1, 2, bias_attr=False))
    ranks = lowered_run(program, {"x": floats(2, 3)})
    assert [(rank["state_bytes"], sent(rank)) for rank in ranks] == [(24, [("all_gather", "mp")])] * 2


def test_parts_of_a_mesh():
    assert (GRID[1].process_ids, GRID[1].dim_names, GRID[:, 2].dim_names) == ([3, 4, 5], ["mp"], ["dp"])
    assert GRID.get_mesh_with_dim("mp", 1) == ProcessMesh([1, 4]) and GRID["dp"].process_ids == [0, 3]
    assert (GRID.get_dim_size("mp"), GRID.get_rank_by_dim_and_process_id("mp", 5), GRID[1, 1].shape) == (3, 2, [1])
