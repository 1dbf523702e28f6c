"""What the tests of `pirkit.distributed` run on ranks. A rank imports this module by name."""

import os
import time
import warnings
from datetime import timedelta
from pathlib import Path

import ml_dtypes
import numpy as np
import pirkit.distributed as dist
from numpy.testing import assert_array_equal as equal

CHECKS = []
REDUCTIONS = dict(zip(dist.ReduceOp, (np.sum, np.max, np.min, np.prod, np.mean)))


def check(function):
    CHECKS.append(function)
    return function


def run_checks():
    """Every check, in one job of three ranks. A failing one ends the job with its traceback."""
    assert not dist.is_initialized() and dist.get_world_size() == 3
    dist.init_parallel_env()
    for function in CHECKS:
        function(dist.get_rank())
    print("fini é")
    return [function.__name__ for function in CHECKS]


def error_of(function, *args, **options):
    try:
        function(*args, **options)
    except dist.CommunicationError as error:
        return f"{type(error).__name__}: {error}"
    return ""


def own(rank, shape=(2, 3), dtype="float32"):
    return np.asarray(np.random.default_rng(rank).integers(1, 5, shape)).astype(dtype)


@check
def reductions(rank):
    for dtype in ("float32", "float16", ml_dtypes.bfloat16, "int64", "uint8", ">f8"):
        for op, function in REDUCTIONS.items():
            if op == dist.ReduceOp.AVG and np.dtype(dtype).kind in "iu":
                assert "cannot take the avg" in error_of(dist.all_reduce, own(rank, dtype=dtype), op)
                continue
            for shape in ((), (0, 2), (2, 3)):
                want = function([own(r, shape, float) for r in range(3)], 0).astype(dtype)
                x, y, z = (own(rank, shape, dtype) for _ in range(3))
                dist.all_reduce(x, op)
                dist.reduce(y, 1, op)
                dist.reduce_scatter(z, [own(rank, shape, dtype)] * 3, op)
                equal([x, y, z], [want, want if rank == 1 else own(rank, shape, dtype), want])


@check
def nan_bool_and_half(rank):
    x, flags, large = (
        np.array([np.nan if rank == i else 1.0 for i in range(3)]),
        np.arange(4) == rank,
        np.float16([6e4]),
    )
    dist.all_reduce(x, dist.ReduceOp.MAX)
    dist.all_reduce(flags)
    dist.all_reduce(large, dist.ReduceOp.AVG)
    assert np.isnan(x).all() and flags.tolist() == [True, True, True, False] and large[0] == 6e4


@check
def views_are_written_in_place(rank):
    x, y, z = own(rank), np.asfortranarray(own(rank)) if rank else own(rank), np.zeros((2, 2))
    dist.all_reduce(x[:, 1])
    dist.all_reduce(y)
    total = sum(map(own, range(3)))
    equal(x, np.where([0, 1, 0], total, own(rank)))
    equal(y, total)
    task = dist.irecv(z[:, 0], (rank - 1) % 3)
    dist.send(np.full((2, 2), rank + 1.0)[:, 0], (rank + 1) % 3)
    task.wait()
    equal(z, [[(rank - 1) % 3 + 1, 0]] * 2)


@check
def movements(rank):
    x, empty, full, rows, stack = own(rank), [], [own(9) for _ in range(3)], own(9, (6, 3)), own(9, (3, 2, 3))
    held = full[2]
    for out in (empty, full, rows, stack):
        dist.stream.all_gather(out, x, use_calc_stream=True)
        equal(np.reshape(out, (3, 2, 3)), [own(r) for r in range(3)])
    equal(held, own(2))
    dist.broadcast(x, 2)
    equal(x, own(2))
    dist.scatter(x, [own(10 + r) for r in range(3)] if rank == 1 else None, src=1)
    equal(x, own(10 + rank))
    dist.stream.scatter(x, own(7, (6, 3)) if rank == 0 else None)
    equal(x, own(7, (6, 3))[2 * rank : 2 * rank + 2])
    dist.stream.reduce_scatter(x, own(rank, (6, 3)))
    equal(x, sum(own(r, (6, 3)) for r in range(3))[2 * rank : 2 * rank + 2])
    objects = ["kept"]
    dist.all_gather_object(objects, {"é": [rank] * rank})
    assert objects == ["kept", {"é": []}, {"é": [1]}, {"é": [2, 2]}]


@check
def gathering_to_one_rank(rank):
    empty, full = [], [own(9) for _ in range(3)]
    dist.gather(own(rank, (rank, 2)), empty, dst=1)
    assert [x.tolist() for x in empty] == [own(r, (r, 2)).tolist() for r in range(3) if rank == 1]
    dist.stream.gather(own(rank), full if rank else None, dst=2, sync_op=False).wait()
    equal(full, [own(r if rank == 2 else 9) for r in range(3)])
    group = dist.new_group([0, 2], nccl_comm_init_option=1, nccl_config=object())
    if group.is_member():
        dist.gather(own(rank), pair := [], dst=2, group=group)
        equal(pair, [own(0), own(2)] if rank == 2 else [])


@check
def exchanges(rank):
    out = []
    dist.alltoall(out, [np.full(peer, 10 * rank + peer) for peer in range(3)])
    equal(out, [[10 * peer + rank] * rank for peer in range(3)])
    x, even, uneven = np.arange(6) + 10 * rank, np.zeros(6, int), np.zeros((2, 3 * rank + 3), int)
    dist.alltoall_single(even, x)
    equal(even, [10 * peer + 2 * rank + i for peer in range(3) for i in range(2)])
    dist.alltoall_single(uneven[0], x, [1, 2, 3], [rank + 1] * 3)
    dist.stream.alltoall_single(uneven[1], x, [rank + 1] * 3, [1, 2, 3])
    equal(uneven, [[10 * peer + i for peer in range(3) for i in [[0], [1, 2], [3, 4, 5]][rank]]] * 2)


@check
def groups_take_global_ranks(rank):
    ends, alone, x, out = dist.new_group([2, 0]), dist.new_group([rank]), own(rank), []
    assert (ends.ranks, dist.get_rank(ends), dist.get_world_size(ends)) == ([0, 2], [0, -1, 1][rank], [2, -1, 2][rank])
    assert dist.get_group(ends.id) is ends
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        task = dist.broadcast(x, 2, ends)
    equal(x, own(1 if rank == 1 else 2))
    assert (task is None, len(caught)) == (rank == 1, rank == 1)
    assert rank == 1 or "1 is not one of the group's global ranks" in error_of(dist.broadcast, x, 1, ends)
    dist.all_gather(out, x, alone)
    equal(out, [x])
    dist.destroy_process_group(ends)
    assert "destroyed" in error_of(dist.barrier, ends)


@check
def groups_of_a_mesh(rank):
    mesh, out = dist.ProcessMesh([[2], [0], [1]], ["a", "b"]), []
    dist.all_gather(out, np.array(rank), mesh.get_group("a"))
    assert out == [2, 0, 1] and mesh.get_group("b").ranks == [rank] and mesh.get_group("a") is mesh.get_group("a")


@check
def tasks_go_on_in_the_background(rank):
    """Rank 0 starts its collectives before it lets the others reach theirs, which they make blocking."""
    x, out, go = own(rank, 1 << 18), [], np.zeros(1)
    if rank:
        dist.recv(go, 0)
    tasks = [dist.all_reduce(x, sync_op=rank > 0), dist.all_gather(out, x, sync_op=rank > 0)]
    if not rank:
        assert not tasks[0].is_completed() and "CollectiveTimeout" in error_of(tasks[0].wait, 0.01)
        for peer in (1, 2):
            dist.send(go, peer)
    dist.wait(x)
    assert all(task.is_completed() for task in tasks)
    equal(out, [sum(own(r, 1 << 18) for r in range(3))] * 3)


@check
def large_transfers_keep_their_order(rank):
    rooms, after, before = [own(9, 1 << 18) for _ in range(2)], (rank + 1) % 3, (rank - 1) % 3
    ops = [dist.P2POp(dist.isend, own(rank + i, 1 << 18), after) for i in (0, 5)]
    for task in reversed(dist.batch_isend_irecv(ops + [dist.P2POp(dist.irecv, room, before) for room in rooms])):
        task.wait()
    equal(rooms, [own(before, 1 << 18), own(before + 5, 1 << 18)])


@check
def transfers_beside_started_collectives(rank):
    totals, got = np.ones((50, 2)), np.zeros((50, 1))
    for i in range(50):
        dist.all_reduce(totals[i], sync_op=False)
        dist.isend(np.array([1.0 * i]), (rank + 1) % 3)
        dist.irecv(got[i], (rank - 1) % 3)
    dist.wait(got)
    assert (totals == 3).all() and got[:, 0].tolist() == list(range(50))


@check
def calls_that_differ_are_errors(rank):
    x = own(rank)
    assert "calls all_reduce(sum) of" in error_of(dist.all_reduce, own(0, (3, 2) if rank else (2, 3)))
    assert "int32" in error_of(dist.all_reduce, own(0, dtype="int32" if rank else "float32"))
    assert "broadcast(src=1)" in error_of(dist.broadcast, x, min(rank, 1))
    assert "barrier" in (error_of(dist.barrier) if rank else error_of(dist.all_reduce(x, sync_op=False).wait))
    assert "the tensor for it is" in error_of(dist.all_gather, [own(0, (3, 2)) for _ in range(3)], x)
    equal(x, own(rank))
    for size, dtype in ((5, "float32"), (7, "float32"), (6, "int32"), (1 << 18, "float32")):
        if rank == 0:
            dist.send(own(0, size, dtype), 1)
        if rank == 1:
            assert f"rank 0 sent {size} {dtype} elements" in error_of(dist.recv, x, 0)
    dist.barrier()


@check
def bad_arguments(rank):
    x = own(rank)
    for cause, function, *args in (
        ("not list", dist.all_reduce, [1.0]),
        ("a NumPy scalar", dist.all_reduce, np.float32(1)),
        ("read-only", dist.all_reduce, np.broadcast_to(x, (2, 2, 3))),
        ("array of objects", dist.send, np.array([None])),
        ("op must be", dist.all_reduce, x, "sum"),
        ("needs 3 tensors", dist.alltoall, [], [x, x]),
        ("3 equal parts", dist.alltoall_single, x, x),
        ("different ranks from 0 to 2", dist.new_group, [0, 3]),
        ("must be a Group", dist.barrier, [0, 1]),
        ("isend or irecv", dist.P2POp, dist.send, x, 0),
        ("needs sync_op", dist.stream.all_reduce, x, 0, None, False, True),
        ("cannot be pickled", dist.all_gather_object, [], lambda: 0),
    ):
        assert cause in error_of(function, *args), cause


@check
def a_time_out_names_the_call_and_who_is_missing(rank):
    group = dist.new_group(timeout=timedelta(seconds=0.2))
    if rank == 0:
        error = error_of(dist.all_reduce, own(0), group=group)
        assert "CollectiveTimeout: all_reduce(sum) of" in error and "after 0.2 s, waiting for ranks 1, 2" in error
        assert "out of step" in error_of(dist.barrier, group)
    if rank == 1:
        assert "recv(src=2) of 2x3 float32 on rank 1" in error_of(dist.recv, own(0), 2, group)
    dist.barrier()


@check
def gloo_and_the_environment(rank):
    dist.gloo_init_parallel_env(rank, 3, "127.0.0.1:1")
    dist.gloo_barrier()
    dist.gloo_release()
    assert "first" in error_of(dist.gloo_barrier)
    place = dist.ParallelEnv()
    assert (place.rank, place.world_size, place.device_id) == (rank, 3, rank)
    assert place.trainer_endpoints.index(place.current_endpoint) == rank == int(os.environ["PADDLE_TRAINER_ID"])


@check
def a_rank_that_has_left_is_not_waited_for(rank):
    if rank != 2:
        assert "rank 2 has finished" in error_of(dist.recv, own(0), 2)
        assert "can never complete" in error_of(dist.barrier)
    dist.destroy_process_group()
    assert not dist.is_initialized()
    x = np.ones(1)
    dist.all_reduce(x, group=dist.init_parallel_env())
    assert x == 3


def misbehave(folder, how):
    """Rank 1 does, while rank 0 waits for it."""
    dist.init_parallel_env()
    Path(folder, f"pid-{os.getpid()}").touch()
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "raise":
            dist.all_reduce(np.zeros(1), sync_op=False, group=dist.new_group([1]))
            raise ValueError("bad shard")
        if how == "die":
            os._exit(3)
        if how == "send":
            return dist.send(np.zeros(1 << 18), 0)
        time.sleep(600)
    if how != "send":
        dist.barrier()


def gloo_alone(rank, port, folder):
    dist.gloo_init_parallel_env(rank, 2, f"127.0.0.1:{port}")
    if rank:
        time.sleep(0.2)
        Path(folder, "late").touch()
    dist.gloo_barrier()
    assert Path(folder, "late").exists()
    dist.gloo_release()
