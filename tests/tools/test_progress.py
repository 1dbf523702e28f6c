"""The line that long runs show on a terminal."""

import contextlib
import io
import os
import pty

from pirkit.dialects.ir.program import main_function
from pirkit.runtime.progress import position
from pirkit.tools.progress import showing_progress
from support import build, floats


def test_a_terminal_sees_the_step_and_the_op(monkeypatch):
    ops = list(main_function(build(lambda x: x + x, x=floats(3))).body.block.ops)
    screen, terminal = pty.openpty()
    monkeypatch.setattr("pirkit.tools.progress._QUIET_SECONDS", 0)
    with open(terminal, "w") as stream, contextlib.redirect_stderr(stream), showing_progress("running"):
        position.step, position.steps, position.op = 1, 3, ops[1]
        shown = ""
        while "op 2" not in shown:
            shown += os.read(screen, 1000).decode()
    os.close(screen)
    assert f"running: step 2 of 3, op 2 of {len(ops)} (pd_op.add)" in shown


def test_a_pipe_sees_nothing(monkeypatch):
    monkeypatch.setattr("pirkit.tools.progress._QUIET_SECONDS", 0)
    with contextlib.redirect_stderr(io.StringIO()) as stream, showing_progress("running"):
        pass
    assert stream.getvalue() == ""
