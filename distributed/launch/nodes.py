"""The nodes of a job whose command runs on each of them agree on their numbers."""

import argparse
import contextlib
import socket
from collections.abc import Iterator
from typing import Any

from ..errors import CollectiveTimeout, CommunicationError
from ..rendezvous import Line, arrivals, connect, listen

_SHARED = ("job_id", "nnodes", "nproc_per_node")


def become_master(options: argparse.Namespace) -> socket.socket | None:
    """Unless `--rank` says otherwise, the master is the first command that can listen at its address."""
    if options.rank == 0:
        return listen(options.master)
    with contextlib.suppress(CommunicationError):
        return listen(options.master) if options.rank < 0 else None
    return None


def join_master(options: argparse.Namespace) -> Line:
    line = connect(options.master, "the master", options.elastic_timeout)
    host, listed = line.connection.getsockname()[0], options.ips or []
    rank = listed.index(host) if options.rank < 0 and listed.count(host) == 1 and host != listed[0] else options.rank
    line.say(rank=rank, **{name: getattr(options, name) for name in _SHARED})
    return line


@contextlib.contextmanager
def other_nodes(server: socket.socket, options: argparse.Namespace) -> Iterator[list[Line]]:
    """The master's lines to nodes 1, 2 and so on. They learn how the `with` block ends."""
    joined: list[tuple[Line, Any]] = []
    try:
        with server:
            for line, greeting in arrivals(server, options.elastic_timeout):
                if greeting.get("job_id") != options.job_id:
                    line.say(error=f"the master there belongs to the job {options.job_id!r}")
                    line.close()
                    continue
                joined.append((line, greeting.get("rank")))
                _expect_alike(line, greeting, options)
                if len(joined) == options.nnodes - 1:
                    break
            else:
                count = f"only {len(joined) + 1} of {options.nnodes} nodes have come"
                raise CollectiveTimeout(f"timed out after {options.elastic_timeout} s: {count}")
        yield _in_order(joined)
        for line, _ in joined:
            line.say(done=True)
    except Exception as error:
        for line, _ in joined:
            line.say(error=str(error))
        raise
    finally:
        for line, _ in joined:
            line.close()


def _expect_alike(line: Line, greeting: dict[str, Any], options: argparse.Namespace) -> None:
    for name in _SHARED:
        if (theirs := greeting.get(name)) != (own := getattr(options, name)):
            raise CommunicationError(f"--{name} is {own} on the master, but {theirs} on the node {line.name}")


def _in_order(joined: list[tuple[Line, Any]]) -> list[Line]:
    numbers = range(1, len(joined) + 1)
    named = {rank: line for line, rank in joined if rank in numbers}
    unnamed = [line for line, rank in joined if rank == -1]
    if len(named) + len(unnamed) < len(joined):
        raise CommunicationError(f"two nodes have the same --rank: {[0, *(rank for _, rank in joined)]}")
    return [named.get(number) or unnamed.pop(0) for number in numbers]
