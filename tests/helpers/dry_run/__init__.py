"""Put files for a GPU through Paddle's executor with no GPU: `faults_of(paths)`.

Paddle loads each file, picks its kernels, infers every shape and calls the kernels, which are stand-ins where only a
GPU has one. `demands.py` holds what the real ones would insist on. Nothing here says what they would compute.
"""

import functools
import hashlib
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import RANK_ENV

COMPILER = shutil.which("c++")
needs_compiler = pytest.mark.skipif(COMPILER is None, reason="the dry run builds its stand-in kernels with c++")


@functools.cache
def _library():
    source, paddle = Path(__file__).with_name("stand_ins.cc"), Path(importlib.util.find_spec("paddle").origin).parent
    version = hashlib.sha256(source.read_bytes() + (paddle / "version/__init__.py").read_bytes()).hexdigest()[:12]
    built = source.parent / "__pycache__" / f"stand_ins-{version}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            headers = [f"-I{paddle}/include", f"-I{paddle}/include/third_party"]
            libraries = [f"-L{paddle}/libs", "-lphi_core", "-lcommon"]
            command = [COMPILER, "-std=c++17", "-shared", "-fPIC", *headers, source, *libraries, "-o", f"{folder}/so"]
            subprocess.run(command, check=True)
            Path(folder, "so").replace(built)
    return built


def faults_of(paths):
    """For each file that has any, its faults. They are found in another process, whose kernels it changes."""
    command = [sys.executable, "-m", "dry_run.executing", _library(), *paths]
    done = subprocess.run(command, env=RANK_ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert len(found) == len(paths)
    return {Path(path).name: faults for path, faults in zip(paths, found) if faults}
