import subprocess

import pytest
from support import ENV, ROOT

FOLDER = ROOT / "tests/filecheck"


@pytest.mark.parametrize("path", [str(path.relative_to(FOLDER)) for path in sorted(FOLDER.rglob("*.mlir"))])
def test_filecheck(path, tmp_path):
    done = subprocess.run(
        ["lit", "-v", f"-Dscratch={tmp_path}", FOLDER / path], capture_output=True, text=True, env=ENV
    )
    assert done.returncode == 0, done.stdout + done.stderr
