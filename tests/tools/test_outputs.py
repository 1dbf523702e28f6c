"""No command loses a file: not to another output, a signal or a full disk."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from pirkit.dialects import PirkitError
from pirkit.formats import load_plan, save
from pirkit.formats.files import write_files
from pirkit.passes import apply_plan
from pirkit.tools import opt
from support import Model, command

RUN = "pirkit-run model.json --inputs inputs.npz"
SPLIT = "--plan plan.toml --rank 0"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(Model("mlp").folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "plan.toml").write_text('[mesh]\nmp = 2\n[shard]\n"layers.*.up.weight" = ["_", "mp"]\n')
    (tmp_path / "ops.py").touch()
    (tmp_path / "link.json").symlink_to("model.json")
    shutil.copy(tmp_path / "model.json", tmp_path / "model.txt")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"pirkit-opt model.json {SPLIT} -o model.json", "model.json: -o would overwrite this input"),
        (f"pirkit-opt model.txt {SPLIT} -o model.json", "model.pdiparams: an output would overwrite"),
        (f"pirkit-opt model.json {SPLIT} -o r.json --report r.groups.json", "--rank and --report would both"),
        ("pirkit-opt model.json --report link.json", "link.json: --report would overwrite"),
        ("pirkit-opt model.json -o a.json --report ./a.json", "-o and --report would both"),
        ("pirkit-opt model.json -o model.pdiparams", "model.pdiparams: -o would overwrite"),
        ("pirkit-opt model.json --plan plan.toml -o plan.toml", "plan.toml: -o would overwrite"),
        ("pirkit-opt model.json --load ops.py -o ops.py", "ops.py: -o would overwrite"),
        ("pirkit-opt model.txt --describe -o model.txt", "model.txt: -o would overwrite"),
        (f"{RUN} -o inputs.npz", "inputs.npz: -o would overwrite"),
        (f"{RUN} --stats model.pdiparams", "model.pdiparams: --stats would overwrite"),
        (f"{RUN} -o out.npz --stats out.npz", "-o and --stats would both"),
        (f"{RUN} --steps 1000000000 -o missing/out.npz", "missing/out.npz: cannot write it: No such"),
        (f"{RUN} --steps 1000000000 --stats .", "cannot write it: Is a directory"),
        (f"{RUN} -o /dev/full", "/dev/full: cannot write it: No space"),
    ],
)
def test_refused_with_nothing_changed(folder, line, message):
    before = contents(folder)
    done = command(*line.split())
    assert done.returncode == 1 and message in done.stderr, done.stderr
    assert contents(folder) == before


@pytest.mark.parametrize("source", ["model.json", "model.txt"])
def test_a_rewrite_that_loses_nothing_may_be_in_place(folder, source):
    (folder / "model.json").chmod(0o640)
    assert command("pirkit-opt", source, "-p", "cse", "-o", "model.json").returncode == 0
    assert (folder / "model.json").stat().st_mode & 0o777 == 0o640
    Model("mlp").verify(Model("mlp").load(folder / "model.json"))


def test_a_private_file_is_never_readable_by_others(tmp_path):
    modes, path = [], tmp_path / ("long" * 63)
    path.touch(0o600)
    write_files({path: lambda stream: modes.append(os.fstat(stream.fileno()).st_mode & 0o777)})
    assert [*modes, path.stat().st_mode & 0o777] == [0o600, 0o600]


def test_a_full_disk_behind_standard_output(folder, monkeypatch, capsys):

    with open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        assert opt.main(["model.json"]) == 1
    assert "cannot write the output: No space left" in capsys.readouterr().err


def test_a_signal_while_writing_leaves_the_old_files(tmp_path):
    script = """import pathlib, signal
from pirkit.formats.files import write_files
write_files({pathlib.Path("a"): b"new", pathlib.Path("b"): lambda stream: signal.raise_signal(signal.SIGTERM)})"""
    (tmp_path / "a").write_text("old")
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGTERM
    assert contents(tmp_path) == {"a": b"old"}


def test_a_signal_waits_until_all_files_are_replaced(tmp_path, monkeypatch):
    def replace(source, target):
        os.rename(source, target)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        write_files({tmp_path / "a": b"1", tmp_path / "b": b"2"})
    assert contents(tmp_path) == {"a": b"1", "b": b"2"}


def test_the_library_keeps_the_whole_model_too(folder):
    program = apply_plan("model.txt", load_plan("plan.toml")).program
    with pytest.raises(PirkitError, match="would overwrite the whole model"):
        save(program, "model.json", rank=0)
