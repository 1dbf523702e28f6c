"""Which passes a plan's `[ps]` section runs."""

from collections.abc import Collection

from xdsl.dialects.builtin import ModuleOp

from ...dialects.ir.program import main_function
from ...dialects.ps.settings import Settings
from .devices import CPU, device_of

_HETEROGENEOUS = ["split-heter-worker-ops-pass", "split-trainer-ops-pass", "set-heter-pipeline-opt-pass"]


def job_passes(settings: Settings, module: ModuleOp, listed: Collection[str]) -> list[str]:
    """Those that the plan has not `listed` itself."""
    is_federated = settings.mode == "fl" or "split-fl-ops-pass" in listed
    has_devices = settings.devices or any(device_of(op) not in ("", CPU) for op in main_function(module).walk())
    names = ["split-fl-ops-pass"] if is_federated else _HETEROGENEOUS if has_devices and settings.mode != "geo" else []
    if not settings.servers:
        return [name for name in ["ps-transpile-pass", *names] if name not in listed]
    is_on_gpu = settings.use_ps_gpu or "ps-gpu-pass" in listed
    names = [
        "add-lr-decay-table-pass",
        "distributed-ops-pass",
        *(["ps-gpu-pass", "ps-transpile-pass"] if is_on_gpu else ["delete-optimizer-pass"]),
        "append-send-ops-pass",
        "delete-extra-optimizer-pass",
        "fake-init-ops-pass",
        "add-geo-optimizer-pass" if settings.mode == "geo" else "add-optimizer-pass",
        "add-listen-and-serv-pass",
        "add-rpc-global-flags-pass",
        "build-pserver-startup-program-pass",
        "delete-unused-in-startup-pass",
        *names,
    ]
    return [name for name in names if name not in listed]
