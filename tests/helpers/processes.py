"""Watch the processes and sockets of ranks that a test started."""

import os
import socket
import time
from pathlib import Path

import pytest

LOOPBACK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo"}


reads_processes = pytest.mark.skipif(not Path("/proc/self/net/tcp").exists(), reason="needs Linux's /proc")


def ranks_of(folder):
    return [int(path.name[4:]) for path in folder.glob("pid-*")]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def socket_addresses(pid):
    links = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir() if path.is_symlink()}
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in links}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
