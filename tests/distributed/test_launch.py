"""The `launch` command. Hydra opens a port to all, so it runs only in a network that has nothing but loopback."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pirkit.distributed as dist
import pytest
from pirkit.dialects.errors import PirkitError
from processes import eventually, free_port, is_running, ranks_of, reads_processes

sweep = pytest.mark.sweep
LAUNCH = [sys.executable, "-m", "pirkit.distributed.launch"]
TRAIN = """
import sys, numpy as np, pirkit.distributed as dist
dist.init_parallel_env()
x, place = np.array([dist.get_rank() + 1.0]), dist.ParallelEnv()
dist.all_reduce(x)
assert sys.argv[1:] != ["fail"] or place.rank == 0, "bad shard"
dist.barrier()
print(place.rank, place.device_id, x[0], sys.argv[1:])
"""
SLEEP = """
import os, pathlib, subprocess, sys, time
for pid in (os.getpid(), subprocess.Popen(["sleep", "600"]).pid):
    pathlib.Path(f"pid-{pid}").touch()
if sys.argv[1:] == ["crash"] and os.environ["PADDLE_TRAINER_ID"] == "1":
    while len(list(pathlib.Path().glob("pid-*"))) < 4:
        time.sleep(0.01)
    print("last words")
    os.kill(os.getpid(), 9)
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "sleep.py").write_text(SLEEP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def logs(folder="log"):
    return {path.name: path.read_text() for path in Path(folder).iterdir()}


def all_have_ended():
    return len(ranks_of(Path())) == 4 and eventually(lambda: not any(map(is_running, ranks_of(Path()))))


def isolated(script):
    """Run shell lines in a network of their own."""
    prefix = ["unshare", "-rn", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "ip link set lo up"], capture_output=True).returncode:
        pytest.skip("needs network namespaces")
    script = f"ip link set lo up\n{script}".replace("LAUNCH", shlex.join(LAUNCH))
    return subprocess.run([*prefix, script], capture_output=True, text=True, timeout=120)


def test_each_rank_has_a_log_and_rank_0_is_shown(capfd):
    dist.launch(["--devices", "4,5", "--log_dir", "a b", "train.py", "--nnodes", "$HOME é"])
    lines = [f"{rank} {rank + 4} 3.0 ['--nnodes', '$HOME é']\n" for rank in range(2)]
    assert logs("a b") == {"workerlog.0": lines[0], "workerlog.1": lines[1]} and capfd.readouterr() == (lines[0], "")


@sweep
def test_the_command_shows_a_failing_ranks_traceback():
    done = subprocess.run([*LAUNCH, "--nproc_per_node=2", "train.py", "fail"], capture_output=True, text=True)
    assert done.returncode == 1 and "rank 1 exited with status 1" in done.stderr and "bad shard" in done.stderr


@reads_processes
def test_a_crash_ends_every_process():
    with pytest.raises(dist.RankFailed, match=r"rank 1 was ended by signal 9.*workerlog.1 ends with:\nlast words"):
        dist.launch(["--nproc_per_node=2", "sleep.py", "crash"])
    assert all_have_ended()


@sweep
@reads_processes
@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_rank_outlives_the_command(sign):
    job = subprocess.Popen([*LAUNCH, "--nproc_per_node=2", "sleep.py"], stderr=subprocess.PIPE, text=True)
    eventually(lambda: len(ranks_of(Path())) == 4)
    job.send_signal(sign)
    assert job.communicate(timeout=120)[1] == "" and job.returncode and all_have_ended()


def test_hosts_go_to_the_launcher():
    Path("mock").write_text(f"#!{sys.executable}\nimport json, sys; json.dump(sys.argv[1:], open('got', 'w')); exit(7)")
    Path("mock").chmod(0o755)
    with pytest.raises(dist.RankFailed, match="status 7"):
        dist.launch(["--hosts", "127.0.0.1,127.0.0.2", "--nproc_per_node", "3", "--mpiexec", "./mock", "train.py"])
    assert json.loads(Path("got").read_text())[:6] == ["-hosts", "127.0.0.1,127.0.0.2", "-ppn", "3", "-n", "6"]


@sweep
def test_one_command_on_each_node():
    node = "LAUNCH --master 127.0.0.1:6070 --nnodes 2 --nproc_per_node 2"
    done = isolated(f"{node} --rank 1 --log_dir b train.py b & {node} --rank 0 --log_dir a train.py a && wait $!")
    assert (done.returncode, done.stdout, done.stderr) == (0, "0 0 10.0 ['a']\n", "")
    assert logs("b") == {"workerlog.2": "2 0 10.0 ['b']\n", "workerlog.3": "3 1 10.0 ['b']\n"}


@sweep
@reads_processes
@pytest.mark.parametrize(("script", "cause"), [("train.py fail", "bad shard"), ("sleep.py crash", "last words")])
def test_every_node_learns_of_a_failure(script, cause):
    node = f"LAUNCH --ips 127.0.0.1,127.0.0.1 {script}"
    done = isolated(f"{node} & {node}; echo $?; wait $!; echo $?")
    assert done.stdout.split()[-2:] == ["1", "1"] and done.stderr.count("launch: error: rank 1") == 2
    assert cause in done.stderr and (script.startswith("train") or all_have_ended())


@sweep
def test_nodes_that_differ_are_refused():
    node = [*LAUNCH, "--master", f"127.0.0.1:{free_port()}", "--nnodes=2"]
    jobs = [
        subprocess.Popen([*node, f"--nproc_per_node={count}", "train.py"], stderr=subprocess.PIPE, text=True)
        for count in (1, 2)
    ]
    assert all("--nproc_per_node is" in job.communicate(timeout=120)[1] and job.returncode == 1 for job in jobs)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("none.py", "none.py: there is no such script"),
        ("--nproc_per_node 0 train.py", "not a positive"),
        ("--nnodes 2 train.py", "needs --master"),
        ("--nnodes 2 --master 127.0.0.1 train.py", "host:port"),
        ("--hosts=-x train.py", "not a list of host names"),
        ("--log_dir train.py train.py", "cannot make the folder"),
        ("--nnodes 2 --master 127.0.0.1:PORT --rank 0 --elastic_timeout 1 train.py", "only 1 of 2 nodes"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(PirkitError, match=cause):
        dist.launch(arguments.replace("PORT", str(free_port())).split())
