"""The list of ops in the manual is generated."""

import subprocess
import sys

from support import ROOT


def test_page_is_current():
    # In a process of its own, because other tests define ops.
    page = subprocess.check_output([sys.executable, ROOT / "scripts/op_reference.py"], text=True)
    assert "| `matmul` | `(x, y) -> (out)` | grad op" in page
    assert (ROOT / "docs/ops.md").read_text() == page, "run: python scripts/op_reference.py > docs/ops.md"
