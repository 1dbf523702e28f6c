"""Start MPI's launcher with a supervisor for each rank, and wait for the job's end."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO

from ...dialects.errors import PirkitError
from ...runtime.engines.processes import LOOPBACK, RankProcesses, local_launcher, mpich_program
from ..errors import CollectiveTimeout, RankFailed
from ..rendezvous import Line
from . import supervisor
from .nodes import become_master, join_master, other_nodes
from .options import is_loopback

_LAUNCHER, _PROXY = "launcher", "proxy"
_RANK = ["/bin/sh", "-c", 'exec "$PIRKIT_PYTHON" -I "$PIRKIT_SUPERVISOR"']
"""Each node fills in its own paths."""
_PROXY_LINE = "HYDRA_LAUNCH: "


def run_job(options: argparse.Namespace) -> None:
    try:
        os.makedirs(options.log_dir, exist_ok=True)
    except OSError as error:
        raise PirkitError(f"{options.log_dir}: cannot make the folder for the logs: {error.strerror}") from None
    with RankProcesses(options.nproc_per_node) as job:
        if options.hosts or options.nnodes == 1:
            _start_all(job, options)
        elif server := become_master(options):
            with other_nodes(server, options) as lines:
                _lead(job, options, lines)
        else:
            with contextlib.closing(join_master(options)) as line:
                _follow(job, options, line)


def _environment(job: RankProcesses, options: argparse.Namespace, hosts: Sequence[str]) -> dict[str, str]:
    settings = {
        "command": options.command,
        "folder": os.getcwd(),
        "log_dir": os.path.abspath(options.log_dir),
        "overwrite": options.log_overwrite,
        "devices": options.devices,
        "hosts": hosts,
        "node": os.uname().nodename,
        "sign_of_life": str(job.sign_of_life),
    }
    paths = {"PIRKIT_PYTHON": sys.executable, "PIRKIT_SUPERVISOR": supervisor.__file__}
    return {supervisor.SETTINGS: json.dumps(settings), **paths} | (LOOPBACK if all(map(is_loopback, hosts)) else {})


def _hydra(options: argparse.Namespace, hosts: Sequence[str], *settings: str) -> list[str]:
    counts = ["-ppn", str(options.nproc_per_node), "-n", str(options.nproc_per_node * len(hosts))]
    program = options.mpiexec or mpich_program("mpiexec.hydra")
    return [program, *settings, "-hosts", ",".join(hosts), *counts, *_RANK]


def _start(job: RankProcesses, name: str, command: Sequence[str], environment: dict[str, str], **streams: int) -> None:
    try:
        job.start(name, command, environment, **streams)
    except OSError as error:
        raise PirkitError(f"{command[0]}: cannot run it: {error.strerror}") from None


def _start_all(job: RankProcesses, options: argparse.Namespace) -> None:
    hosts = options.hosts or ["127.0.0.1"]
    is_here = all(map(is_loopback, hosts)) and not options.mpiexec
    launcher = [*local_launcher(job.count * len(hosts)), *_RANK] if is_here else _hydra(options, hosts)
    _start(job, _LAUNCHER, launcher, _environment(job, options, hosts))
    _watch(job, options, [])


def _lead(job: RankProcesses, options: argparse.Namespace, lines: Sequence[Line]) -> None:
    """Told to launch by hand, Hydra prints the arguments of a proxy for each node, and waits for those."""
    hosts = [lines[0].connection.getsockname()[0], *(line.name for line in lines)]
    names = [f"node{number}" for number in range(len(hosts))]
    settings = ["-launcher", "manual", "-localhost", hosts[0], "-disable-hostname-propagation"]
    _start(job, _LAUNCHER, _hydra(options, names, *settings, "-genvnone", "-wdir", "/"), {}, stdout=subprocess.PIPE)
    output, proxies = job.process(_LAUNCHER).stdout, list[list[str]]()
    assert output
    while (text := output.readline().decode(errors="replace")).startswith(_PROXY_LINE):
        proxies.append(text[text.index("--control-port") :].split())
    if len(proxies) != len(hosts):
        raise PirkitError(f"the MPI launcher did not start: {text}{job.log(_LAUNCHER)}".strip())
    relay = threading.Thread(target=_relay, args=[output], daemon=True)
    relay.start()
    for number, line in enumerate(lines, 1):
        line.name = f"node {number} ({line.name})"
        line.say(proxy=proxies[number], hosts=hosts)
    _start_proxy(job, options, proxies[0], hosts)
    _watch(job, options, lines)
    relay.join(5)


def _relay(output: IO[bytes]) -> None:
    with output:
        while text := output.readline():
            supervisor.show(text)


def _start_proxy(
    job: RankProcesses, options: argparse.Namespace, arguments: Sequence[str], hosts: Sequence[str]
) -> None:
    name = "hydra_pmi_proxy"
    program = os.path.join(os.path.dirname(options.mpiexec), name) if options.mpiexec else mpich_program(name)
    environment = _environment(job, options, hosts)
    if "UCX_TLS" in environment:
        environment["UCX_TLS"] += ",tcp"  # MPI takes the nodes of one machine for different machines
    _start(job, _PROXY, [program, *arguments], environment)


def _follow(job: RankProcesses, options: argparse.Namespace, master: Line) -> None:
    if (orders := master.hear(options.elastic_timeout + 30)) is None:
        raise CollectiveTimeout(f"timed out after {options.elastic_timeout} s: {master.name} has not begun the job")
    _start_proxy(job, options, orders["proxy"], orders["hosts"])
    while not master.hear(0.1):
        if job.process(_PROXY).poll():
            master.hear(5)  # the master may know the cause
            raise RankFailed(f"this node's MPI proxy failed: {job.log(_PROXY).strip()}")


def _watch(job: RankProcesses, options: argparse.Namespace, lines: Sequence[Line]) -> None:
    """The first rank that fails, or node that leaves, ends the wait."""
    launcher = job.process(_LAUNCHER)
    try:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(0.05)
            log = job.log(_LAUNCHER)
            for text in log.splitlines(keepends=True):
                if text.startswith(supervisor.FAILURE) and text.endswith("\n"):
                    raise RankFailed(json.JSONDecoder().raw_decode(text, len(supervisor.FAILURE))[0])
            for line in lines:
                line.hear(0)
            if launcher.returncode:
                cause = f"the MPI launcher ended with status {launcher.returncode}; the logs are in {options.log_dir}"
                raise RankFailed(f"{cause}\n{log[-1200:]}".strip())
            if launcher.returncode == 0:
                return
    finally:
        launcher.terminate()  # it passes this on to the ranks of other nodes
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(2)
