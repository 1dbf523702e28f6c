"""The project's shape: which folder may import which, and what a wheel holds."""

import ast
import re
import subprocess
import sys
import tomllib
from functools import cache
from graphlib import CycleError, TopologicalSorter

import pytest
from support import ROOT
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, i1
from xdsl.ir import Block, Region, Use
from xdsl.parser import Parser

LAYERS = "dialects analysis formats drr spmd runtime verify passes planner pir distributed tools".split()  # noqa: SIM905
RE_EXPORTS = {
    ("dialects", "formats.programs"),
    ("runtime", "verify.checker"),
    ("runtime", "verify.patterns"),
}
"""Released names whose code lies in a later layer. They are imported on first use."""


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@cache
def source_files():
    """The imports and attribute accesses, and the path, of each module by name."""
    found = {}
    for path in (path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")):
        nodes = ast.walk(ast.parse(path.read_text()))
        found[module_name(path)] = ([node for node in nodes if isinstance(node, ast.ImportFrom | ast.Attribute)], path)
    return found


def imported_by(name):
    """The project's modules that one imports, anywhere: in a function and under TYPE_CHECKING too."""
    nodes, path = source_files()[name]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.level:
            package = path.relative_to(ROOT).parts[: -node.level]
            base = ".".join([*package, *filter(None, [node.module])])
            for alias in node.names:
                submodule = f"{base}.{alias.name}".lstrip(".")
                yield submodule if submodule in source_files() else base


def test_imports_point_up_the_list_only():
    for name in source_files():
        allowed = LAYERS[: LAYERS.index(name.split(".")[0]) + 1]
        for module in imported_by(name):
            assert module.split(".")[0] in allowed or (name, module) in RE_EXPORTS, f"{name} imports {module}"


def test_no_files_import_each_other_in_a_circle():
    imports = {name: set(imported_by(name)) for name in source_files()}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_definitions_know_nothing_of_the_ir_and_the_ir_nothing_of_meshes():
    above = {"dialects.define": ("dialects.ir.", "dialects.dist."), "dialects.ir": ("dialects.dist.", "dialects.ps.")}
    for package, forbidden in above.items():
        for name in source_files():
            if name.startswith(f"{package}."):
                assert not [module for module in imported_by(name) if module.startswith(forbidden)], name


def test_one_module_touches_the_private_fields_of_xdsl():
    block = Block([ModuleOp([])], arg_types=[i1])
    samples = [block, block.first_op, block.args[0], Use(block.first_op, 0), Region(), Parser(Context(), "")]
    private = {name for sample in samples for name in dir(sample) if re.match("_[a-z]", name)}
    private.remove("_name")  # too common a name to tell whose it is
    assert {"_operands", "_next_op", "_type", "_last_op", "_operation", "_resume_from"} <= private
    found = [
        f"{name}:{node.lineno}: {ast.unparse(node)}"
        for name, (nodes, _) in source_files().items()
        for node in nodes
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    ]
    assert [place for place in found if not place.startswith("dialects.ir.xdsl_internals:")] == []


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
