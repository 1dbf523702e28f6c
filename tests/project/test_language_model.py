"""The example that fine-tunes a pretrained model."""

import json
import re
import subprocess
import sys

import pytest
from pirkit.formats import load
from support import RANK_ENV, ROOT, apply, count

EXAMPLE = ROOT / "examples/language_model.py"


def printed(*arguments):
    done = subprocess.run([sys.executable, *arguments], env=RANK_ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_tiny_model_is_captured_trained_and_resumed(tmp_path):
    in_paddle, losses, resumed = json.loads(printed("-m", "tiny_language_model", EXAMPLE, tmp_path).splitlines()[-1])
    assert losses[0] == pytest.approx(in_paddle, rel=1e-5)
    assert losses == sorted(set(losses), reverse=True)
    assert resumed == pytest.approx(losses[2:], rel=1e-6)

    fused = apply(load(tmp_path / "model.json"), "fuse")
    expected = {"flash_attn": 2, "rms_norm": 5, "fused_rotary_position_embedding": 4, "swiglu": 2}
    assert {op: count(fused, f"{op}_grad") for op in expected} == expected


@pytest.mark.sweep
def test_the_pretrained_model_knows_english(tmp_path):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")
    losses = [float(loss) for loss in re.findall(r"loss (?:in Paddle )?([\d.]+)", printed(EXAMPLE, tmp_path))]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3) and losses[0] < 3
    assert losses[-2:] == pytest.approx(losses[-4:-2], abs=1e-3)
