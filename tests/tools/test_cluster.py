"""`--cluster`: the file, and what the command and the report say."""

import json

import pytest
from pirkit import pir
from pirkit.dialects import PirkitError
from pirkit.formats.cluster import load_cluster
from pirkit.pir import ops
from pirkit.tools import compile_program, opt

TABLE = {"device": "A100-80GB", "devices_per_node": 2, "nodes": 2, "node_gbytes_per_s": 200}
TEXT = "[cluster]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in TABLE.items())
PLAN = {"mesh": {"dp": 4}, "shard": {"ids": ["dp", "_"]}}


def lookup(batch=8):
    with pir.program_guard(pir.Program()) as program:
        rows = ops.embedding(pir.data("ids", [batch, 16], "int64"), ops.parameter("table", [100, 32], "float32"))
        pir.fetch(rows @ ops.parameter("head", [32, 100], "float32"), "logits")
    return program


def report(batch=8, inputs=None, **settings):
    return compile_program(lookup(batch), PLAN, cluster=TABLE | settings, inputs=inputs).report


def test_the_totals_and_their_parts():
    found = report()
    totals, (rank,) = found["totals"], found["prediction"]["ranks"]
    assert totals["fits"] is True
    assert totals["tokens_per_second"] == pytest.approx(8 * 16 / totals["step_seconds"])
    assert sum(rank["seconds"].values()) == pytest.approx(totals["step_seconds"])
    assert sum(rank["memory"].values()) == totals["device_bytes"]
    assert compile_program(lookup(), PLAN).report["totals"].items() < totals.items()


def test_a_program_without_an_embedding_has_no_tokens():
    with pir.program_guard(pir.Program()) as program:
        pir.fetch(pir.data("counts", [4], "int64") + 1, "out")
    assert "tokens_per_second" not in compile_program(program, cluster=TABLE).report["totals"]


def test_a_measured_step_scales_the_time_and_stays_a_prediction():
    plain, scaled = report(), report(measured_seconds=3, predicted_seconds=2)
    assert scaled["totals"]["step_seconds"] == pytest.approx(1.5 * plain["totals"]["step_seconds"])
    assert scaled["totals"]["device_bytes"] == plain["totals"]["device_bytes"]
    assert "predicted from shapes and data sheets, times 1.5" in scaled.html()


def test_dynamic_sizes_come_from_the_inputs_or_give_a_lower_bound():
    assert report(-1, {"ids": (8, 16)})["totals"]["step_seconds"] == pytest.approx(report()["totals"]["step_seconds"])
    page = report(-1).html()
    assert "may fit" in page and "Predicted tokens" not in page


def test_the_page_names_the_shortfall_and_keeps_a_name_as_text():
    figures = {"tflops": 1, "memory_gib": 2**-20, "memory_gbytes_per_s": 1, "link_gbytes_per_s": 1}
    page = report(device="<b>mine", **figures).html()
    assert "does not fit in 1\N{NO-BREAK SPACE}KiB" in page and "<b>mine" not in page


def test_the_command_says_that_it_predicts(tmp_path, capsys):
    pir.save(lookup(), tmp_path / "step.mlir")
    (tmp_path / "cluster.toml").write_text(TEXT.replace("\n", "\r\n"), "utf-8-sig", newline="")
    arguments = [tmp_path / "step.mlir", "--cluster", tmp_path / "cluster.toml", "-o", tmp_path / "out.mlir"]
    assert opt.main(list(map(str, arguments))) == 0
    assert capsys.readouterr().err.startswith("predicted for 1 of 4 devices (A100-80GB): ")


def test_a_mesh_that_is_larger_than_the_cluster_is_refused():
    with pytest.raises(PirkitError, match="needs 4 devices, but the cluster has 2"):
        report(nodes=1)


def test_a_figure_overrides_the_devices_own():
    cluster = load_cluster({"device": "h100-80gb", "memory_gib": 94, "nodes": 1, "devices_per_node": 8})
    assert (cluster.device, cluster.tflops, cluster.memory_gib) == ("H100-80GB", 989, 94)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "A100-80GB",
            "B200",
            "'B200' is not known; name one of A100-40GB, A100-80GB, H100-80GB, H200-141GB, or give tflops",
        ),
        ('device = "A100-80GB"', "tflops = 9", "device is missing.*or give memory_gib"),
        ("nodes = 2", "node = 2", "no setting 'node'; did you mean 'nodes'"),
        ("nodes = 2", "", "nodes is missing"),
        ("nodes = 2", "nodes = 0", "nodes must be a whole number above 0, not 0"),
        ("nodes = 2", "nodes = 1.5", "a whole number"),
        ("nodes = 2", "nodes = true", "a whole number"),
        ("nodes = 2", "nodes = 1000000", "the limit is"),
        ("200", '"200 GB/s"', "must be a number above 0, not '200 GB/s'"),
        ("200", "nan", "above 0"),
        ("200", "inf", "between"),
        ("node_gbytes_per_s = 200", "", "node_gbytes_per_s is missing"),
        ("200", "200\nmeasured_seconds = 3", "go together"),
        ("[cluster]", "", r"no section \[cluster\]"),
        ("200", "200\n[mesh]", "'mesh' is outside"),
        ("200", "", "not valid TOML"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, old, new, message):
    (tmp_path / "cluster.toml").write_text(TEXT.replace(old, new))
    with pytest.raises(PirkitError, match=f"cluster.toml: .*{message}"):
        load_cluster(tmp_path / "cluster.toml")


@pytest.mark.parametrize("spelling", ["one_hot", "any"])
def test_each_expert_is_taken_to_get_as_many_tokens(spelling):
    """Each of 64 tokens chooses two of eight experts, so an expert multiplies 16 rows."""
    with pir.program_guard(pir.Program()) as program:
        x = pir.data("x", [64, 32], "bfloat16")
        chosen = ops.topk(pir.data("scores", [64, 8], "float32"), k=2)[1]
        is_first = ops.equal(chosen, ops.full([], 0, "int64"))
        mask = ops.one_hot(chosen, num_classes=8)[:, :, 0] if spelling == "one_hot" else ops.any(is_first, axis=[1])
        rows = ops.gather(x, ops.nonzero(mask)[:, 0])
        pir.fetch(rows @ ops.parameter("expert", [32, 32], "bfloat16"), "out")
    found = compile_program(program, cluster=TABLE).report
    flops = found["totals"]["utilisation"] * found["totals"]["step_seconds"] * 312e12
    assert flops == pytest.approx(2 * 16 * 32 * 32)
    assert found["unknown"] and not found["prediction"]["unknown"]
    assert "as many tokens for each expert" in found.html()
