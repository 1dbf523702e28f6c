"""Step times that others have published, with the models and layouts that they ran. docs/prediction.md cites them.

Korthikanti et al. 2022, arXiv:2205.05198, table 5 and figure 1
Narayanan et al. 2021, arXiv:2104.04473, table 1, with the layouts of Megatron-LM's sc21/run_table_1.sh
NVIDIA's NeMo-Framework-Launcher at d4317dd (A100), whose layouts are that commit's defaults
NVIDIA's dgxc-benchmarking at v24.11.1 (H100), the bfloat16 tables
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Model:
    """GPT-3's architecture, unless it `is_nemotron`."""

    name: str
    layers: int
    hidden: int
    heads: int
    sequence: int = 2048
    vocabulary: int = 51200
    is_nemotron: bool = False
    """It has 8 key heads, rotary positions, a squared ReLU and a head of its own, and no bias or dropout."""


@dataclass(frozen=True)
class Run:
    source: str
    model: Model
    batch: int
    seconds: float | None
    """None for a layout that its source puts over the device's memory."""
    dp: int = 1
    tp: int = 8
    pp: int = 1
    chunks: int = 1
    micro_batch: int = 1
    recompute: str = "none"
    """Also "full", which is each layer, or "selective", which is attention from its scores on."""
    device: str = "A100-80GB"
    options: str = ""
    """Of: sp (sequence parallel), zero (stage 1), flash, float32-grads, overlap-dp, overlap-tp."""

    @property
    def devices(self):
        return self.dp * self.tp * self.pp

    @property
    def cluster(self):
        network = 400 if self.device.startswith("H100") else 200
        return {"device": self.device, "devices_per_node": 8, "nodes": self.devices // 8, "node_gbytes_per_s": network}

    def has(self, option):
        return option in self.options.split()


GPT_175B = Model("175B", 96, 12288, 96)
GPT_530B = Model("530B", 105, 20480, 128)
GPT_1T = Model("1T", 128, 25600, 160)


def korthikanti():
    for model, batch, layout, full, selective in (
        (Model("22B", 48, 6144, 64), 4, {"micro_batch": 4}, 1.42, 1.10),
        (GPT_175B, 64, {"pp": 8, "chunks": 3}, 18.13, 13.75),
        (GPT_530B, 280, {"pp": 35, "chunks": 3}, 49.05, 37.83),
        (GPT_1T, 512, {"pp": 64}, 94.42, 71.49),
    ):
        too_large = Run("Korthikanti", model, batch, None, **layout, options="float32-grads overlap-tp")
        yield replace(too_large, seconds=full, recompute="full")
        yield replace(too_large, seconds=selective, recompute="selective", options=f"{too_large.options} sp")
        yield too_large


def narayanan():
    """The paper gives TFLOP/s for each GPU, by its own count of a step's FLOPs."""
    for model, batch, tflops, dp, tp, pp, chunks, micro_batch in (
        (Model("1.7B", 24, 2304, 24), 512, 137, 32, 1, 1, 1, 16),
        (Model("3.6B", 30, 3072, 32), 512, 138, 32, 2, 1, 1, 16),
        (Model("7.5B", 36, 4096, 32), 512, 142, 32, 4, 1, 1, 16),
        (Model("18B", 40, 6144, 48), 1024, 135, 32, 8, 1, 1, 8),
        (Model("39B", 48, 8192, 64), 1536, 138, 32, 8, 2, 1, 4),
        (Model("76B", 60, 10240, 80), 1792, 140, 32, 8, 4, 3, 2),
        (Model("145B", 80, 12288, 96), 2304, 148, 24, 8, 8, 2, 2),
        (Model("310B", 96, 16384, 128), 2160, 155, 15, 8, 16, 2, 1),
        (GPT_530B, 2520, 163, 9, 8, 35, 3, 1),
        (GPT_1T, 3072, 163, 6, 8, 64, 1, 1),
    ):
        layer = 96 * model.hidden**2 + 16 * model.sequence * model.hidden
        flops = batch * model.sequence * (model.layers * layer + 6 * model.vocabulary * model.hidden)
        seconds = flops / (dp * tp * pp * tflops * 1e12)
        options = "overlap-dp" if pp == 1 else ""
        yield Run("Narayanan", model, batch, seconds, dp, tp, pp, chunks, micro_batch, "full", options=options)


def nemo():
    """On A100s the figure is tokens a second."""
    small = Run("NeMo", Model("5B", 24, 4096, 32), 1440, None, tp=2, micro_batch=2)
    large = Run("NeMo", GPT_175B, 1536, None, pp=8, micro_batch=2, recompute="selective")
    for run, options, rates in (
        (small, "overlap-dp", {4: 39543, 20: 195047, 80: 731791}),
        (large, "sp", {2: 20642, 16: 141306}),
    ):
        for dp, rate in rates.items():
            seconds = run.batch * run.model.sequence / rate
            yield replace(run, dp=dp, seconds=seconds, options=f"float32-grads overlap-tp {options}")

    h100 = {"device": "H100-80GB", "tp": 4, "options": "sp zero flash overlap-dp overlap-tp"}
    for dp, seconds in {4: 8.91, 32: 9.01}.items():
        yield Run("NeMo", GPT_175B, 64 * dp, seconds, dp, pp=8, chunks=12, **h100)
    nemotron = Model("15B", 32, 6144, 48, sequence=4096, vocabulary=256000, is_nemotron=True)
    for dp, seconds in {4: 2.83, 64: 2.88, 512: 2.96}.items():
        yield Run("NeMo", nemotron, 16 * dp, seconds, dp, micro_batch=4, **h100)


RUNS = [*korthikanti(), *narayanan(), *nemo()]
