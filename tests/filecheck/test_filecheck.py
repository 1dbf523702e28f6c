"""The files are written for lit. It would spend most of its time starting processes, so they run in this one."""

import io
import re
import shlex
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import filecheck.main
import pytest
from support import ENV, ROOT, command

FOLDER = ROOT / "tests/filecheck"
FILES = [str(path.relative_to(FOLDER)) for path in sorted(FOLDER.rglob("*.mlir"))]
ONLY_IN_LIT = [name for name in FILES if "xdsl-opt" in (FOLDER / name).read_text()]
IN_PROCESS = [name for name in FILES if name not in ONLY_IN_LIT]


def run_command(words, given, monkeypatch):
    """One command of a pipe, with at most one redirection at its end. Gives what it passes on."""
    if words[-2:-1] == [">"]:
        Path(words[-1]).write_text(run_command(words[:-2], given, monkeypatch))
        return ""
    if words[-2:-1] == ["<"]:
        return run_command(words[:-2], Path(words[-1]).read_text(), monkeypatch)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(given.encode())))
    if words[0] == "filecheck":
        with pytest.raises(SystemExit) as ended:
            filecheck.main.main(words)
        assert ended.value.code == 0
        return ""
    done = command(*(word for word in words if word != "2>&1"))
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr if "2>&1" in words else done.stdout


@pytest.mark.parametrize("name", IN_PROCESS)
def test_filecheck(name, tmp_path, monkeypatch):
    path = FOLDER / name
    paths = {"%s": path, "%S": path.parent, "%t": tmp_path / "output"}
    lines = re.findall(r"^// RUN: (.*)", path.read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        words = [re.sub("%[sSt]", lambda found: str(paths[found[0]]), word) for word in shlex.split(line)]
        piped = ""
        for is_pipe, group in groupby(words, lambda word: word == "|"):
            if not is_pipe:
                piped = run_command(list(group), piped, monkeypatch)


@pytest.mark.parametrize("name", [*ONLY_IN_LIT, *(pytest.param(name, marks=pytest.mark.sweep) for name in IN_PROCESS)])
def test_in_lit(name, tmp_path):
    done = subprocess.run(
        ["lit", "-v", f"-Dscratch={tmp_path}", FOLDER / name], capture_output=True, text=True, env=ENV
    )
    assert done.returncode == 0, done.stdout + done.stderr
