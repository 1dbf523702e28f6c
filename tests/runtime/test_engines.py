"""Ranks as real processes on loopback: MPI, and Paddle's kernels over gloo."""

import importlib.util
import json
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from pirkit.dialects import PirkitError, pd
from pirkit.dialects.define.definition import dist
from pirkit.formats import save
from pirkit.runtime import run
from pirkit.runtime.engines.mpi.meetings import Standing, is_stuck
from pirkit.runtime.engines.processes import RankProcesses
from processes import LOOPBACK, eventually, is_running, ranks_of, reads_processes, socket_addresses
from rank_programs import AB, A, B, Local, every_collective, on_each_rank
from support import ENV, Model, apply, assert_close, assert_same, build, command, floats

HALVES = {"mesh": {"a": 2}, "shard": {"x": ["a", "_"]}}

USERS_OP = """
import os, pathlib, time
from pirkit.dialects import Dims, Float, op

@op(name="user.act")
def act(x: Float):
    '''The first element says what to do.'''
    (pathlib.Path(__file__).parent / f"pid-{os.getpid()}").touch()
    if x.flat[0] == 1:
        raise RuntimeError("out of luck")
    if x.flat[0] == 2:
        time.sleep(600)
    if x.flat[0] == 3:
        os._exit(7)
    return x * 2

act.dims(lambda x: Dims(x.like()))
"""
USERS_PROGRAM = """
func.func @main() attributes {mesh = #dist.mesh<a = 2>, local} {
  %x = pd_op.data(name = "x", shape = [1], dtype = float32) {sharded = #dist.sharded<[2], [a]>} : tensor<1xf32>
  %y = user.act(%x) : tensor<1xf32>
  %z = dist.all_reduce(%y, over = <a = 2>) : tensor<1xf32>
  pd_op.fetch(%z, name = "z")
  func.return
}
"""


def start(folder, x, *launcher):
    """Start `pirkit-run` on two MPI ranks that each act on one element of x."""
    (folder / "ops.py").write_text(USERS_OP)
    (folder / "p.mlir").write_text(USERS_PROGRAM)
    (folder / "tmp").mkdir()
    np.savez(folder / "in.npz", x=np.float32(x))
    arguments = [*launcher, "pirkit-run", "p.mlir", "--load", "ops.py", "--inputs", "in.npz", "-o", "out.npz"]
    environment = {**ENV, **LOOPBACK, "TMPDIR": str(folder / "tmp")}
    return subprocess.Popen(
        [*arguments, "--engine", "mpi"], cwd=folder, env=environment, stderr=subprocess.PIPE, text=True
    )


def test_mpi_gives_the_simulators_bits_and_statistics():
    program, inputs = every_collective()
    for got, want in zip(on_each_rank("mpi", program, inputs), on_each_rank("sim", program, inputs), strict=True):
        assert got.stats == want.stats
        for name, value in want.fetches[0].items():
            own = got.fetches[0][name]
            assert (own.shape, own.dtype, own.tobytes()) == (value.shape, value.dtype, value.tobytes()), name


@pytest.mark.sweep
def test_paddle_runs_every_collective_and_draws_alike_on_replicas():
    def draw(local):
        ones = pd.full(shape=[4, 32], value=1)
        pd.fetch(pd.dropout(ones, key=1, offset=[dist.span(over=A, size=8)[0], 0])[0], name="mask")
        pd.fetch(pd.gaussian(shape=[5], key=2), name="noise")

    program, inputs = every_collective(
        [((5, 3), False), ((1, 2), True)], ["bfloat16", "int16", "bool", "complex64"], draw
    )
    ranks = on_each_rank("paddle", program, inputs, steps=2)
    for got, want in zip(ranks, on_each_rank("sim", program, inputs), strict=True):
        for name in want.fetches[0].keys() - {"mask", "noise"}:
            assert_close(got.fetches[1][name], want.fetches[0][name], 0, name)
        assert got.stats["collectives"] is None
    masks = [rank.fetches[0]["mask"].tobytes() for rank in ranks]
    assert masks[0] == masks[1] != masks[2] == masks[3] != ranks[3].fetches[1]["mask"].tobytes()
    assert len({rank.fetches[0]["noise"].tobytes() for rank in ranks}) == 1


@pytest.mark.parametrize("engine", ["mpi", "paddle"])
def test_training_gives_paddles_results(tmp_path, engine):
    model, out, stats = Model("mlp_adam"), tmp_path / "out.npz", tmp_path / "stats.json"
    lowered = apply(model.load(), plan={**HALVES, "passes": {"fuse": {}}})
    save(lowered, tmp_path / "p.mlir")
    files = ["--inputs", model.folder / "inputs.npz", "--params", model.weights, "-o", out, "--stats", stats]
    done = command("pirkit-run", tmp_path / "p.mlir", *files, "--steps", 3, "--engine", engine)
    assert done.returncode == 0, done.stderr
    model.compare(dict(np.load(out)))
    unmeasured = {"peak_bytes": None} if engine == "paddle" else {}
    assert json.loads(stats.read_text())["ranks"] == [rank | unmeasured for rank in model.verify(lowered)]


def test_paddle_runs_one_rank():
    program = build(lambda x: pd.tanh(x), x=floats(2, 3))
    assert_same(run(program, {"x": floats(2, 3)}, engine="paddle").outputs, {"out0": np.tanh(floats(2, 3))})


@reads_processes
def test_paddles_error_names_the_rank_and_all_stay_on_loopback(monkeypatch):
    def end(job, *exception):
        addresses.update(*(socket_addresses(process.pid) for process in job._processes.values()))
        leave(job, *exception)

    # A rank that has failed stays until the job ends, with its sockets open.
    addresses, leave = set(), RankProcesses.__exit__
    monkeypatch.setattr(RankProcesses, "__exit__", end)
    ids, table = np.array([[0], [9]]), floats(4, 2)
    lowered = apply(build(lambda x, w: pd.sum(pd.embedding(x, w)), x=ids, w=table), plan=HALVES)
    with pytest.raises(PirkitError, match=r"rank 1: .*Paddle fails: .*\b9\b"):
        run(lowered, {"x": ids, "w": table}, engine="paddle")
    assert addresses == {"0100007F"}


@pytest.mark.parametrize("engine", ["sim", "mpi", pytest.param("paddle", marks=pytest.mark.sweep)])
def test_mismatched_collectives_are_a_deadlock(engine):
    local = Local()
    with local.builder:
        x = local.input((4,), [""])
        is_last = pd.equal(dist.axis_index(over=AB), pd.full(shape=(), value=3, dtype="int64"))
        local.fetch(local.branch(is_last, lambda: [dist.broadcast(x, over=B)], lambda: [dist.all_reduce(x, over=B)]))
    with pytest.raises(PirkitError) as raised:
        run(local.program(), local.inputs, engine=engine)
    assert str(raised.value).splitlines() == [
        "deadlock:",
        "  rank 0 has finished",
        "  rank 1 has finished",
        "  rank 2 waits at <program>: dist.all_reduce over <b = 2>",
        "  rank 3 waits at <program>: dist.broadcast over <b = 2>",
    ]


def test_slow_ranks_are_no_deadlock():
    def waiting(group, key="sum", **sent):
        return Standing({int(peer[1]): n for peer, n in sent.items()}, group, key)

    circle = {0: waiting((0, 1), r0=1, r1=1), 1: waiting((1, 2), r1=1, r2=1), 2: waiting((0, 2), r0=1, r2=1)}
    assert is_stuck(circle)
    assert is_stuck({0: waiting((0, 1), r0=1, r1=1), 1: Standing({})})
    assert is_stuck({0: waiting((0, 1), r0=1, r1=1), 1: waiting((0, 1), "max", r0=1, r1=1)})
    assert not is_stuck({0: waiting((0, 1), r0=1, r1=1), 1: waiting((0, 1), r0=1, r1=1)})
    # Rank 0's news is old: rank 1 has met it since.
    assert not is_stuck({0: waiting((0, 1), r0=1, r1=1), 1: waiting((0, 1), "max", r0=2, r1=2)})
    assert not is_stuck({0: waiting((0, 1), r0=1, r1=1), 1: Standing({0: 1, 1: 1})})


@reads_processes
@pytest.mark.parametrize(
    ("x", "cause"), [([2, 1], "rank 1: {}/ops.py:10: RuntimeError: out of luck"), ([2, 3], "rank 1 ended")]
)
def test_a_failing_rank_ends_the_job(tmp_path, x, cause):
    job = start(tmp_path, x)
    error = job.communicate(timeout=120)[1]
    assert job.returncode == 1 and cause.format(tmp_path) in error and "Traceback" not in error
    assert eventually(lambda: not any(map(is_running, ranks_of(tmp_path))))
    assert not (tmp_path / "out.npz").exists() and not list((tmp_path / "tmp").glob("pirkit-*"))


@reads_processes
@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_the_command_or_listens_beyond_loopback(tmp_path, sign):
    job = start(tmp_path, [2, 0])
    try:
        assert eventually(lambda: len(ranks_of(tmp_path)) == 2)
        launcher = int(Path(f"/proc/{ranks_of(tmp_path)[0]}/stat").read_text().rpartition(")")[2].split()[1])
        processes = [*ranks_of(tmp_path), launcher]
        addresses = set().union(*map(socket_addresses, processes))
    finally:
        job.send_signal(sign)
    assert "Traceback" not in job.communicate(timeout=120)[1]
    assert addresses <= {"0100007F"}
    assert eventually(lambda: not any(map(is_running, processes)) and not list((tmp_path / "tmp").glob("pirkit-*")))


@pytest.mark.parametrize(("x", "status"), [([4, 5], 0), ([2, 1], 1)])
def test_under_a_launcher(tmp_path, x, status):
    job = start(tmp_path, x, "mpiexec.gforker", "-n", "2")
    error = job.communicate(timeout=120)[1]
    if status:
        assert job.returncode and "out of luck" in error
    else:
        assert job.returncode == 0 and np.load(tmp_path / "out.npz")["z"] == 18


@pytest.mark.parametrize(("engine", "lacking"), [("mpi", "package"), ("mpi", "launcher"), ("paddle", "package")])
def test_a_missing_extra_says_what_to_install(monkeypatch, engine, lacking):
    monkeypatch.setattr(
        *((importlib.util, "find_spec") if lacking == "package" else (shutil, "which")), lambda *_, **__: None
    )
    with pytest.raises(PirkitError, match=rf"pip install 'pirkit\[{engine}\]'"):
        run(build(lambda x: pd.tanh(x), x=floats(2)), {"x": floats(2)}, engine=engine)
