"""Paddle's legacy `.pdmodel`, through Paddle's own translator. It runs in a process of its own, as it may crash."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ...dialects.errors import PirkitError

_SECONDS = 600
# A protocol buffer whose first field is block 0, which has no parent.
_START = re.compile(rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]\x08\x00\x10\xff")
_ASK = """
import json, sys, paddle
paddle.enable_static()
core = paddle.base.core
with open(sys.argv[1], "rb") as file:
    legacy = core.ProgramDesc(file.read())

def as_json(program):
    kinds = core.VarDesc.VarType
    unsaved = (kinds.FEED_MINIBATCH, kinds.FETCH_LIST, kinds.READER, kinds.RAW)
    saved = [v.name() for v in legacy.block(0).all_vars() if v.persistable() and v.type() not in unsaved]
    core.serialize_pir_program(program, sys.argv[2])
    with open(sys.argv[2], "rb") as file:
        return json.load(file) | dict(saved_state=saved)

{question}
with open(sys.argv[3], "w") as file:
    json.dump(answer, file)
"""


def is_legacy(data: bytes) -> bool:
    return _START.match(data) is not None


def translate(data: bytes, name: str) -> str:
    """The program as Paddle's JSON. `saved_state` names the tensors in its weights file, used or not."""
    return json.dumps(ask_paddle("answer = as_json(paddle.pir.translate_to_pir(legacy))", data, name))


def ask_paddle(question: str, data: bytes, name: str) -> Any:
    """Run code that reads the `ProgramDesc` named `legacy`, and sets `answer` to plain data."""
    advice = "export PIR with paddle.jit.save in Paddle 3"
    if importlib.util.find_spec("paddle") is None:
        install = "pip install 'pirkit[paddle]'"
        raise PirkitError(
            f"{name}: this is Paddle's legacy format, which only Paddle reads; run {install}, or {advice}"
        )
    with tempfile.TemporaryDirectory(prefix="pirkit-") as folder:
        source, _, answer = paths = [Path(folder, file) for file in ("model.pdmodel", "model.json", "answer.json")]
        source.write_bytes(data)
        command = [sys.executable, "-P", "-c", _ASK.format(question=question), *paths]
        environment = {**os.environ, "GLOG_minloglevel": "2"}
        try:
            done = subprocess.run(command, capture_output=True, env=environment, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise PirkitError(
                f"{name}: Paddle did not translate this legacy program in {_SECONDS} s; {advice}"
            ) from None
        if done.returncode:
            said = done.stderr.decode(errors="replace")
            cause = " ".join(re.split(r"Error Message Summary:\s*-*|(?m:^)(?=\w+Error\b)", said)[-1].split())[:500]
            raise PirkitError(f"{name}: Paddle cannot translate this legacy program ({cause}); {advice}")
        return json.loads(answer.read_bytes())
