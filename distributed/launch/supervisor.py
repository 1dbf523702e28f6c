"""What the MPI launcher starts for each rank: it runs the rank's command, keeps its log and reports its failure.

It runs as a file, on the standard library alone, so that it starts at once.
"""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

SETTINGS, FAILURE = "PIRKIT_LAUNCH", "pirkit rank failed: "
"""The variable that holds this node's settings, and the start of the line that reports a failure."""
FIRST_PORT = 6070
_TAIL_BYTES = 3000


def rank_environment(rank: int, size: int, hosts: Sequence[str]) -> dict[str, str]:
    """Paddle's variables. An endpoint only names a rank: nothing listens there."""
    local_size = size // len(hosts)
    endpoints = [f"{host}:{FIRST_PORT + 1 + index}" for host in hosts for index in range(local_size)]
    settings = {
        "TRAINER_ID": rank,
        "TRAINERS_NUM": size,
        "GLOBAL_RANK": rank,
        "GLOBAL_SIZE": size,
        "LOCAL_RANK": rank % local_size,
        "RANK_IN_NODE": rank % local_size,
        "LOCAL_SIZE": local_size,
        "NNODES": len(hosts),
        "CURRENT_ENDPOINT": endpoints[rank],
        "TRAINER_ENDPOINTS": ",".join(endpoints),
    }
    return {f"PADDLE_{name}": str(value) for name, value in settings.items()}


def _is_orphaned(parent: int, sign_of_life: str | None) -> bool:
    """The command that started the job holds a lock on that file for as long as it lives."""
    import fcntl

    try:
        if sign_of_life:
            with open(sign_of_life, "rb") as stream:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        sign_of_life = None
    except OSError:
        pass
    return bool(sign_of_life) or os.getppid() != parent


def _supervise(settings: dict[str, Any], rank: int, log_path: str) -> tuple[int, bytes]:
    """The command's status, and the end of its output. Rank 0's output is shown too."""
    environment = os.environ | rank_environment(rank, int(os.environ["PMI_SIZE"]), settings["hosts"])
    if devices := settings["devices"]:
        environment["FLAGS_selected_gpus"] = devices[rank % len(devices)]
    os.chdir(settings["folder"])
    os.makedirs(os.path.dirname(log_path), exist_ok=True)
    parent, tail, is_shown, signs = os.getppid(), b"", rank == 0, list[int]()
    sign_of_life = settings["sign_of_life"] if settings["node"] == os.uname().nodename else None
    for sign in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(sign, lambda number, _: signs.append(number))
    output, pipe = os.pipe()
    with open(log_path, "wb" if settings["overwrite"] else "ab", buffering=0) as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": pipe, "stderr": pipe}
        child = subprocess.Popen(settings["command"], env=environment, close_fds=False, **streams)
        try:
            while not signs and not _is_orphaned(parent, sign_of_life):
                has_ended = child.poll() is not None
                if select.select([output], [], [], 0 if has_ended else 0.05)[0]:
                    log.write(text := os.read(output, 1 << 16))
                    tail, is_shown = (tail + text)[-_TAIL_BYTES:], is_shown and show(text)
                elif has_ended:
                    return child.returncode, tail
        finally:
            child.kill()
            child.wait()
    _leave(is_alone=not signs)  # the job is being ended, and this rank is not the cause


def _leave(is_alone: bool) -> NoReturn:
    """End what the command has started, if nobody else will: Hydra gives each rank a process group of its own."""
    if is_alone or os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL if is_alone else signal.SIGTERM)
    sys.exit(1)


def show(text: bytes) -> bool:
    try:
        sys.stdout.buffer.write(text)
        sys.stdout.buffer.flush()
    except OSError:
        return False
    return True


def main() -> None:
    settings, rank = json.loads(os.environ.pop(SETTINGS)), int(os.environ["PMI_RANK"])
    log = os.path.join(settings["log_dir"], f"workerlog.{rank}")
    try:
        status, tail = _supervise(settings, rank, log)
        if not status:
            return
        cause = f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else None
        lines = tail.decode(errors="replace").rstrip()
        lines = lines.partition("\n")[2] or lines if len(tail) == _TAIL_BYTES else lines
        message = f"{cause or f'exited with status {status}'}; " + (
            f"{log} ends with:\n{lines}" if lines else f"see {log}"
        )
    except OSError as error:
        message = f"cannot run: {error.filename or log}: {error.strerror}"
    os.write(2, f"\n{FAILURE}{json.dumps(f'rank {rank} {message}')}\n".encode())
    _leave(is_alone=False)


if __name__ == "__main__":
    main()
