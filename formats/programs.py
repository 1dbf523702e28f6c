"""Open and save programs, and take one in any of its three kinds. The form of a file is told by its content."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from ..dialects.errors import PirkitError
from ..dialects.verification import verify as verify_module
from .claims import is_same_file
from .files import STDIN, decode, read_bytes, write_files
from .limits import MAX_PROGRAM_BYTES
from .locating import OP_LINE, find_program
from .locating import weights_beside as weights_beside
from .mlir.text import parse_mlir, print_mlir
from .paddle.legacy import is_legacy, translate
from .weights.layers import layered
from .weights.tensors import Tensors, read_weights

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_JSON_WITHIN = re.compile(r'^\{\s*"base_code"', re.MULTILINE)
_JSON_START = re.compile(r'\s*(\[|\{\s*["}]|\{\s*$)')


def read_text(path: str | os.PathLike[str] | None) -> str:
    """A program's text. A legacy program is translated to JSON."""
    data, name = read_bytes(path, MAX_PROGRAM_BYTES), os.fspath(path or STDIN)
    if is_legacy(data):
        return translate(data, name)
    if data.startswith((bytes(12), b"\x80", b"PK\x03")):
        raise PirkitError(f"{name}: this looks like weights or an archive, not a program")
    return decode(data, name)


def _read_paddle(document: object, name: str) -> ModuleOp:
    from .paddle.read.reader import read_paddle  # Paddle's formats are imported when they are met

    return read_paddle(document, name)


def parse(text: str, name: str = "<text>", context: Context | None = None, first_line: int = 1) -> ModuleOp:
    """A verified program from `.mlir`, Paddle's JSON or Paddle's printed text."""
    if not text.strip():
        raise PirkitError(f"{name}: the file is empty")
    # Paddle's JSON is one long line, and searching it for the start of a line is slow.
    is_printed = OP_LINE.match(text) or OP_LINE.search(text, text.find("\n") + 1 or len(text))
    if _JSON_START.match(text) and not is_printed:
        try:
            document = json.loads(text)
            if _SURROGATE.search(text):
                json.dumps(document, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise PirkitError(f"{name}: a string in this JSON holds half of a Unicode character") from None
        except json.JSONDecodeError as error:
            raise PirkitError(
                f"{name}:{error.lineno}:{error.colno}: this is not valid JSON: {error.msg.removesuffix(' at')}"
            ) from None
        except (RecursionError, ValueError):
            raise PirkitError(f"{name}: this JSON is nested too deeply, or has too long a number") from None
        module = _read_paddle(document, name)
    elif is_printed:
        from .paddle.read.text import parse_paddle_text

        module = _read_paddle(parse_paddle_text(text, name), name)
    elif (found := _JSON_WITHIN.search(text, 0, 4096)) is not None:
        line = first_line + text.count("\n", 0, found.start())
        raise PirkitError(f"{name}:{line}: Paddle's JSON starts here; remove the text around it")
    else:
        module = parse_mlir(text, name, context, first_line)
    verify_module(module)
    return module


def load(path: str | os.PathLike[str]) -> ModuleOp:
    """From a program's file, its folder, or the path prefix that Paddle saved it under."""
    file = find_program(path)
    return parse(read_text(file), file)


class WithWeights(Protocol):
    """A `pir.Program`, which this layer cannot import, or a `StoredProgram`."""

    @property
    def module(self) -> ModuleOp: ...
    @property
    def weights(self) -> Mapping[str, np.ndarray]: ...


OpenProgram = ModuleOp | WithWeights
AnyProgram = OpenProgram | str | os.PathLike[str]
"""What every public function takes as a program."""


class StoredProgram:
    """A program read from a path. The weights beside it are read when they are first needed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.module = load(path)
        self.file = os.path.abspath(find_program(path))
        beside = weights_beside(path)
        self._weights_file = beside and beside.absolute()
        self._weights: Tensors | None = None

    @property
    def weights(self) -> Tensors:
        if self._weights is None:
            self._weights = read_weights(self._weights_file, self.module) if self._weights_file else {}
        return self._weights

    def expect_kept(self, rank_file: Path) -> None:
        if is_same_file(rank_file, self.file) or is_same_file(rank_file.with_suffix(".pdiparams"), self._weights_file):
            raise PirkitError(f"{rank_file}: one rank's files would overwrite the whole model; choose another name")


def open_program(program: AnyProgram) -> OpenProgram:
    """Read a path, and give anything else back as it is. A function that edits in place gives this as `.program`."""
    if isinstance(program, str | os.PathLike):
        return StoredProgram(program)
    if not isinstance(getattr(program, "module", program), ModuleOp):
        kind = f"{type(program).__module__}.{type(program).__name__}".removeprefix("builtins.")
        raise PirkitError(f"expected a pirkit.pir.Program, an xDSL module or a path, not a {kind}")
    return program


def module_of(program: AnyProgram) -> ModuleOp:
    opened = open_program(program)
    return opened if isinstance(opened, ModuleOp) else opened.module


def module_to_edit(program: OpenProgram) -> ModuleOp:
    """A `pir.Program` forgets what it knows of the module, and looks again when it is next built upon."""
    getattr(program, "_forget_index", lambda: None)()
    return module_of(program)


def weights_of(program: OpenProgram) -> Mapping[str, np.ndarray]:
    return {} if isinstance(program, ModuleOp) else program.weights


def weights_with(program: OpenProgram, params: Mapping[str, np.ndarray] | str | os.PathLike[str] | None) -> Tensors:
    """The program's own weights under those that a caller gives, with no stale copy of either."""
    if isinstance(params, str | os.PathLike):
        params = load_weights(params, program)
    return layered(module_of(program), weights_of(program), params or {})


def verify(module: AnyProgram) -> None:
    """Check every op, and that each value is defined before it is used. Errors name one op, not the module."""
    verify_module(module_of(module))


def load_weights(path: str | os.PathLike[str], program: AnyProgram) -> Tensors:
    """A program's weights by name, from any file or folder that `--params` takes."""
    return read_weights(Path(path), module_of(program))


class _Unsaid(str):
    """A default that can be told from the same word, given."""


_UNSAID = _Unsaid("cpu")


def save(
    program: AnyProgram,
    path: str | os.PathLike[str],
    weights: Mapping[str, np.ndarray] | None = None,
    *,
    rank: int | None = None,
    target: str | None = _UNSAID,
) -> None:
    """Write Paddle's JSON, with any weights beside it, if the name ends in `.json`; otherwise `.mlir`.

    `weights` override the program's own. A `target` ("cpu", "gpu" or "gpu-cudnn") keeps the fused ops that Paddle runs
    there, and unfuses the rest. If none is given, they stay. With `rank`, the JSON is that rank's program, by default
    for "cpu". Its shards of the weights and its process groups go beside it.
    """
    path, program = Path(path), open_program(program)
    module = module_of(program)
    if path.suffix.lower() == ".json":
        from .paddle.files import paddle_files

        if weights or weights_of(program):
            weights = weights_with(program, weights)
        if rank is not None and isinstance(program, StoredProgram):
            program.expect_kept(path)
        write_files(paddle_files(module, path, weights, rank, None if target is _UNSAID else target).files)
    elif rank is None:
        write_files({path: print_mlir(module).encode()})
    else:
        raise PirkitError(f"{path}: a rank's program is Paddle's JSON, so its name must end in .json")
