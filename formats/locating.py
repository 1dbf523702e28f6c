"""Find a model's files from its folder, or from the path prefix that `paddle.jit.save` takes."""

import json
import os
import re
from pathlib import Path

from ..dialects.errors import PirkitError

JOB_FILE, JOB_SOURCE = "job.json", "program.mlir"
"""In a job's folder: what each rank runs, and the program that it was written from."""
_PROGRAMS = (".json", ".pdmodel", ".mlir", ".pir")
_WEIGHTS = (".pdiparams", ".pdparams", ".safetensors", ".safetensors.index.json")
_USUAL_STEMS = ("model", "inference")
OP_LINE = re.compile(r'^[ \t]*\((?:%[\w, %]*)?\)[ \t]*=[ \t]*"', re.MULTILINE)
"""The start of an op in Paddle's printed text, which may lie anywhere in a log."""


def _is_program(path: Path) -> bool:
    """A model's folder often holds settings and vocabularies in JSON too."""
    if path.suffix != ".json":
        return path.is_file()
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError:
        return False
    text = start.decode(json.detect_encoding(start), errors="ignore")
    return '"base_code"' in text or '"regions"' in text


def _in_folder(folder: Path) -> str:
    if (folder / JOB_SOURCE).is_file() and (folder / "programs").is_dir() and not (folder / JOB_FILE).exists():
        raise PirkitError(f"{folder / JOB_FILE}: this file of the job is missing")
    if (folder / JOB_FILE).is_file() and not _is_program(folder / JOB_FILE) and (folder / "programs").is_dir():
        return str(folder / JOB_SOURCE)
    for pattern in (*(f"*{suffix}" for suffix in _PROGRAMS), "__model__"):
        found = sorted(path for path in folder.glob(pattern) if _is_program(path))
        found = [path for path in found if path.stem in _USUAL_STEMS] or found
        if len(found) > 1:
            names = ", ".join(path.name for path in found[:8])
            raise PirkitError(f"{folder}: this folder holds several programs ({names}); name one")
        if found:
            return str(found[0])
    raise PirkitError(f"{folder}: this folder holds no program ({', '.join(_PROGRAMS)})")


def find_program(path: str | os.PathLike[str]) -> str:
    """A path that leads nowhere is given back, for the reader to report."""
    name = os.fspath(path)
    if os.path.exists(name) and not os.path.isdir(name):
        return name
    if found := next((name + suffix for suffix in _PROGRAMS if os.path.isfile(name + suffix)), None):
        return found
    return _in_folder(Path(name)) if os.path.isdir(name) else name


def _lists_weights(job: Path) -> bool:
    try:
        return bool(json.loads(job.read_bytes())["weights"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return True  # its reader says what is wrong


def weights_beside(path: str | os.PathLike[str] | None) -> Path | None:
    if not path:
        return None
    program = Path(find_program(path))
    if program.name == JOB_SOURCE and program.with_name(JOB_FILE).is_file():
        candidates = [program.with_name(JOB_FILE)] * _lists_weights(program.with_name(JOB_FILE))
    elif program.name == "__model__":
        candidates = [program.with_name("__params__"), program.with_name("params")]
    else:
        candidates = [program.with_suffix(suffix) for suffix in _WEIGHTS]
    return next((candidate for candidate in candidates if os.path.isfile(candidate)), None)
