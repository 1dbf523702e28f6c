"""The arguments of `launch`."""

import argparse
import ipaddress
import os
import re
import shutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from ...dialects.errors import PirkitError
from .supervisor import FIRST_PORT

COMMAND = "python -m pirkit.distributed.launch"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise PirkitError(message)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def endpoint(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (_is_host(host) and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise PirkitError(f"{text!r} is not of the form host:port")
    return host, int(port)


def _is_host(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*", text, re.ASCII))


def _hosts(text: str) -> list[str]:
    hosts = [host.strip() for host in text.split(",")]
    if not all(map(_is_host, hosts)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of host names or IPv4 addresses")
    return hosts


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def parser(with_help: bool = False) -> argparse.ArgumentParser:
    made = _Parser(COMMAND, description="Run a script on every rank of a job.", add_help=with_help, allow_abbrev=False)
    add = made.add_argument
    add("--nproc_per_node", type=_positive, metavar="N", help="ranks on each node; by default 1, or one a device")
    add("--devices", "--gpus", type=lambda text: text.split(","), default=[], help="each rank's device_id, as 0,1")
    add("--log_dir", default="log", help="where workerlog.RANK goes; by default ./log")
    add("--log_overwrite", type=_truth, default=False, metavar="BOOL", help="replace the logs rather than add to them")
    add("--run_mode", choices=["collective"], help=argparse.SUPPRESS)
    add("--log_level", help=argparse.SUPPRESS)
    add = made.add_argument_group("several nodes, with this command run on each").add_argument
    add("--nnodes", type=_positive, metavar="N", help="how many nodes")
    add("--master", metavar="HOST:PORT", help="where the first node waits for the others")
    add("--ips", type=_hosts, metavar="A,B", help=f"short for --nnodes 2 --master A:{FIRST_PORT}")
    add("--rank", type=int, default=-1, metavar="N", help="this node's number; by default, in the order of arrival")
    add("--job_id", default="default", help="nodes join only a master with the same one")
    add("--elastic_timeout", type=_positive, default=300, metavar="SECONDS", help="how long to wait for the nodes")
    add = made.add_argument_group("several nodes, with this command run once").add_argument
    add("--hosts", type=_hosts, metavar="A,B", help="the nodes, which MPI's launcher reaches over ssh or a scheduler")
    add("--mpiexec", metavar="FILE", help="the mpiexec.hydra to use; by default the mpich package's")
    made.add_argument("script", help="a Python file, or another program")
    made.add_argument("script_args", nargs=argparse.REMAINDER, default=[], metavar="...", help="its arguments")
    return made


def parse(arguments: Sequence[str], with_help: bool = False) -> argparse.Namespace:
    """Adds `command`, and settles `nproc_per_node`, `nnodes` and `master`."""
    options = parser(with_help).parse_args([str(argument) for argument in arguments])
    options.nproc_per_node = options.nproc_per_node or len(options.devices) or 1
    if options.hosts and (options.ips or options.master):
        raise PirkitError("--hosts starts all nodes from here, so it goes with neither --master nor --ips")
    listed = options.hosts or options.ips
    if listed and options.nnodes not in (None, len(listed)):
        raise PirkitError(f"--nnodes is {options.nnodes}, but {len(listed)} nodes are listed")
    options.nnodes = len(listed) if listed else options.nnodes or 1
    options.master = endpoint(options.master) if options.master else options.ips and (options.ips[0], FIRST_PORT)
    if options.nnodes > 1 and not (options.master or options.hosts):
        raise PirkitError(f"--nnodes {options.nnodes} needs --master HOST:PORT, or --hosts")
    if not -1 <= options.rank < options.nnodes:
        raise PirkitError(f"--rank is {options.rank}, but the nodes are numbered from 0 to {options.nnodes - 1}")
    options.command = [*_program(options.script), *options.script_args]
    return options


def _program(script: str) -> list[str]:
    if not script.endswith(".py") and (found := shutil.which(script) or shutil.which(os.path.abspath(script))):
        return [found]
    if not os.path.isfile(script):
        raise PirkitError(f"{script}: there is no such script")
    return [sys.executable, "-u", script]
