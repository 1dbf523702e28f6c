"""Writing for Paddle says which effects of passes it drops."""

import json
import warnings

import pytest
from pirkit import formats, pir
from pirkit.dialects.errors import PirkitWarning
from pirkit.distributed import ProcessMesh, all_reduce
from pirkit.passes import PassManager, new_pass
from pirkit.tools import opt
from support import Model


def test_clusters_that_are_inlined_are_a_warning_and_in_the_report(tmp_path, capsys):
    arguments = [str(Model("mlp").folder), "-p", "build_cinn", "-o", str(tmp_path / "out.json"), "--report"]
    assert opt.main([*arguments, str(tmp_path / "report.json")]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    (note,) = report["export_notes"]
    assert (note["op"], note["times"]) == ("cinn_op.group", report["passes"][0]["applied"]["groups"])
    assert "the clusters of build_cinn are dropped" in capsys.readouterr().err
    assert "cinn_op" not in (tmp_path / "out.json").read_text()
    assert opt.main([*arguments, str(tmp_path / "report.html")]) == 0
    assert note["reason"] in (tmp_path / "report.html").read_text()


def test_dependencies_and_overlap_are_warnings(tmp_path):
    with pir.program_guard(pir.Program()) as program, ProcessMesh([0, 1], dim_names=["dp"]):
        x, y = pir.data("x", [4]), pir.data("y", [4])
        task = all_reduce(x, sync_op=False)
        all_reduce(y)
        task.wait()
        pir.fetch(x + y)
    PassManager([new_pass("auto_parallel_supplement_explicit_dependencies")]).apply(program)
    with pytest.warns(PirkitWarning) as caught:
        pir.save(program, tmp_path / "out.json", rank=0)
    overlap, order = (str(warning.message) for warning in caught)
    assert "dist.all_reduce_start (1x) is written as a blocking all_reduce" in overlap
    assert "pd_op.depend (1x) is dropped" in order


def test_a_program_that_loses_nothing_has_no_note(tmp_path):
    with warnings.catch_warnings(action="error"):
        formats.save(Model("mlp").load(), tmp_path / "out.json")
