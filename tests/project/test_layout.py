"""The project's shape: which folder may import which, and what a wheel holds."""

import ast
import subprocess
import sys
import tomllib

from support import ROOT

LAYERS = "dialects analysis formats drr spmd runtime verify passes pir distributed tools".split()  # noqa: SIM905
RE_EXPORTS = {
    ("dialects/__init__.py", "formats.programs"),
    ("runtime/__init__.py", "verify.checker"),
    ("runtime/__init__.py", "verify.patterns"),
}
"""Released names whose code lies in a later layer. They are imported on first use."""


def test_imports_point_up_the_list_only():
    for index, layer in enumerate(LAYERS):
        for path in (ROOT / layer).rglob("*.py"):
            depth = len(path.relative_to(ROOT).parts)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.level == depth:
                    for module in [node.module] if node.module else [alias.name for alias in node.names]:
                        if (path.relative_to(ROOT).as_posix(), module) in RE_EXPORTS:
                            continue
                        assert module.split(".")[0] in LAYERS[: index + 1], f"{path} imports {module}"


def test_the_core_does_not_import_paddle():
    script = "import sys, pirkit.tools.opt, pirkit.tools.run, pirkit.tools.universe; assert 'paddle' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_layer_is_in_the_wheel():
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    assert folders == {f"pirkit.{layer}": layer for layer in LAYERS}


def test_the_index_of_ops_is_current():
    done = subprocess.run([sys.executable, ROOT / "scripts/op_index.py", "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_small_job_imports_only_what_it_needs():
    script = """import sys, pirkit.tools.opt as opt
assert opt.main([sys.argv[1], "-p", "fuse_gemm_epilogue"]) == 0
assert not {"ml_dtypes", "pirkit.dialects.pd_op.nn.recurrent", "pirkit.spmd.propagation.solver"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script, ROOT / "tests/models/mlp"], check=True, capture_output=True)


def test_an_op_that_is_not_imported_yet_cannot_be_defined_again():
    script = "from pirkit.dialects import op\n@op\ndef rnn(x): ..."
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "op pd_op.rnn is already defined" in done.stderr
