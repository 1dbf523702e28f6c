"""`pirkit.distributed` on arrays, between real processes on loopback."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pirkit.distributed as dist
import pytest
import ranks
from pirkit.dialects.errors import PirkitError
from processes import LOOPBACK, eventually, free_port, is_running, ranks_of, reads_processes, socket_addresses
from support import ROOT

sweep = pytest.mark.sweep


def python(code, *launcher, **environment):
    environment = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT / "tests/helpers"), **environment}
    return subprocess.Popen([*launcher, sys.executable, "-c", code], env=environment, stderr=subprocess.PIPE, text=True)


def test_collectives_on_three_ranks(capfd):
    job = dist.spawn(ranks.run_checks, nprocs=3)
    assert job.results == [[check.__name__ for check in ranks.CHECKS]] * 3
    assert job.return_queues[2].get() == job.results[2] and capfd.readouterr().out.count("fini é") == 3


@reads_processes
@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("raise", r"rank 1 failed:\nTraceback(?s:.*)in misbehave(?s:.*)ValueError: bad shard"),
        pytest.param("die", "rank 1 ended", marks=sweep),
        pytest.param("send", "rank 1 sent 262144 float64 elements that rank 0 never received", marks=sweep),
    ],
)
def test_a_failing_rank_ends_the_job(tmp_path, how, cause):
    with pytest.raises(dist.RankFailed, match=cause):
        dist.spawn(ranks.misbehave, (tmp_path, how), nprocs=2)
    assert len(ranks_of(tmp_path)) == 2 and eventually(lambda: not any(map(is_running, ranks_of(tmp_path))))


@sweep
def test_the_jobs_time_out(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_PG_TIMEOUT", "3000")
    with pytest.raises(dist.RankFailed, match="barrier on rank 0 .* timed out after 3 s, waiting for rank 1"):
        dist.spawn(ranks.misbehave, (tmp_path, "sleep"), nprocs=2)


@sweep
@reads_processes
def test_a_background_job_stays_on_loopback_and_can_be_ended(tmp_path):
    job = dist.spawn(ranks.misbehave, (tmp_path, "sleep"), nprocs=2, join=False)
    try:
        assert eventually(lambda: len(ranks_of(tmp_path)) == 2) and not job.join(0.01)
        assert set().union(*map(socket_addresses, ranks_of(tmp_path))) <= {"0100007F"}
    finally:
        job.terminate()
    assert eventually(lambda: not any(map(is_running, ranks_of(tmp_path))))


@sweep
def test_a_failing_rank_ends_a_job_of_another_launcher(tmp_path):
    launcher = [os.path.join(os.path.dirname(sys.executable), "mpiexec.gforker"), "-n", "2"]
    job = python(f"import ranks; ranks.misbehave({str(tmp_path)!r}, 'raise')", *launcher)
    assert "bad shard" in job.communicate(timeout=120)[1] and job.returncode


def test_importing_starts_nothing_and_one_process_is_a_job():
    job = python(
        "import sys, numpy, pirkit.distributed as d; assert 'mpi4py' not in sys.modules and d.get_world_size() == 1;"
        "d.init_parallel_env(); out = []; d.all_gather(out, numpy.ones(1)); assert out == [1]"
    )
    assert (job.communicate(timeout=120)[1], job.returncode) == ("", 0)


@sweep
def test_gloo_barrier_between_plain_processes(tmp_path):
    port = free_port()
    jobs = [python(f"import ranks; ranks.gloo_alone({rank}, {port}, {str(tmp_path)!r})") for rank in range(2)]
    assert [(job.communicate(timeout=120)[1], job.returncode) for job in jobs] == [("", 0)] * 2


def test_gloo_names_who_never_came(monkeypatch):
    monkeypatch.setenv("PADDLE_PG_TIMEOUT", "50")
    with pytest.raises(dist.CollectiveTimeout, match="gloo_init_parallel_env on rank 0 .* ranks 1, 2"):
        dist.gloo_init_parallel_env(0, 3, f"127.0.0.1:{free_port()}")


def test_refusals_before_any_rank_starts(monkeypatch):
    for cause, call in {
        "top of a module": lambda: dist.spawn(lambda: 0, nprocs=2),
        "positive number": lambda: dist.spawn(print, nprocs=0),
        "use launch": lambda: dist.spawn(print, ips="127.0.0.1"),
        r"call init_parallel_env\(\) first": lambda: dist.all_reduce(np.zeros(1)),
    }.items():
        with pytest.raises(PirkitError, match=cause):
            call()
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    with pytest.raises(PirkitError, match="no MPI launcher"):
        dist.init_parallel_env()


def test_the_cluster_from_the_environment(monkeypatch):
    args = SimpleNamespace(
        cluster_node_ips="a,b", node_ip="b", started_port=7000, selected_devices="0,1", use_paddlecloud=True
    )
    cluster, pod = dist.cloud_utils.get_cluster_and_pod(args)
    assert cluster.trainers_endpoints() == ["a:7000", "a:7001", "b:7000", "b:7001"] and pod.trainers[1].rank == 3
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    with pytest.raises(PirkitError, match="PADDLE_TRAINERS is not set"):
        dist.cloud_utils.get_cluster_and_pod(args)
    cloud = {"PADDLE_TRAINERS": "c,d", "POD_IP": "d", "PADDLE_TRAINER_ID": "1", "TRAINER_PORTS_NUM": "3"}
    for name, value in (cloud | {"PADDLE_PORT": "9000"}).items():
        monkeypatch.setenv(name, value)
    assert [t.endpoint for t in dist.cloud_utils.get_cluster_and_pod(args)[1].trainers] == ["d:9000", "d:9001"]
    monkeypatch.setenv("DISTRIBUTED_TRAINER_ENDPOINTS", "c:1,c:2,c:3,d:4,d:5,d:6")
    assert dist.cloud_utils.get_cluster_and_pod(args)[0].trainers_endpoints() == ["c:1", "c:2", "d:4", "d:5"]
