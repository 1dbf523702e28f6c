"""The project's shape: which folder may import which, and what a wheel holds."""

import ast
import subprocess
import sys
import tomllib

from support import ROOT

LAYERS = ["dialects", "formats", "drr", "spmd", "runtime", "passes", "pir", "distributed", "tools"]


def test_imports_point_up_the_list_only():
    for index, layer in enumerate(LAYERS):
        for path in (ROOT / layer).rglob("*.py"):
            depth = len(path.relative_to(ROOT).parts)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.level == depth:
                    assert node.module.split(".")[0] in LAYERS[: index + 1], f"{path} imports {node.module}"


def test_the_core_does_not_import_paddle():
    script = "import sys, pirkit.tools.opt, pirkit.tools.run, pirkit.tools.universe; assert 'paddle' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {path.parent.relative_to(ROOT).parts for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    assert sorted(listed) == sorted(".".join(("pirkit", *parts)) for parts in found)
