"""The heterogeneous and the federated split of a trainer's step."""

import warnings
from dataclasses import dataclass

from xdsl.dialects.builtin import DictionaryAttr
from xdsl.ir import Block, Region

from ...dialects.define.kinds import INT64
from ...dialects.dist.program import is_local
from ...dialects.errors import PirkitError, PirkitWarning, require
from ...dialects.ir.places import describe
from ...dialects.ps.job import HETER_PIPELINE, PARTY_B, PsJob, worker_name
from ...dialects.ps.stage import HeterStageOp
from ..base import Phase, Report
from ..outlining import enclose
from .base import PsPass
from .devices import CPU, is_sink, is_source, label_devices
from .editing import own_ops
from .parts import in_runs, share_out
from .sending import AppendSendOpsPass, PsTranspilePass

_IS_PARTY_B = {CPU: False, "gpu:0": False, "gpu:2": False, "gpu:1": True, "gpu:3": True}


@dataclass(frozen=True)
class _DevicePass(PsPass):
    phase = Phase.JOBS

    def split_batch(self, job: PsJob, report: Report) -> None:
        """The parts of a step are cut from one trainer's program."""
        require(job.settings.mode != "geo", "geo has no devices")
        if job.server is not None:
            self.build_on(AppendSendOpsPass(), job, report)
        elif job.settings.trainers > 1 and not is_local(job.main):
            self.build_on(PsTranspilePass(), job, report)


@dataclass(frozen=True)
class SplitHeterWorkerOpsPass(_DevicePass):
    """Gather the forward and backward ops of each op_device but the CPU under heter_listen_and_serv."""

    name = "split-heter-worker-ops-pass"
    priority = 1

    def rewrite(self, job: PsJob, report: Report) -> None:
        if len(job.clients) > 1 or any(isinstance(op, HeterStageOp) for op in own_ops(job.main)):
            return
        if set(label_devices(job.main).values()) <= {CPU}:
            return
        self.split_batch(job, report)
        stages = {CPU: 0}
        for device, ops in in_runs(job.main, label_devices(job.main)):
            if stage := stages.setdefault(device, len(stages)):
                following, body = ops[-1].next_op, Block()
                assert following is not None
                for op in ops:
                    op.detach()
                    body.add_op(op)
                fields = {"properties": HeterStageOp.labels(stage, device), "regions": [Region(body)]}
                holder = enclose(body, lambda types, fields=fields: HeterStageOp.create(result_types=types, **fields))
                job.main.body.block.insert_op_before(holder, following)
                report.count(f"ops on {device}", len(ops))


@dataclass(frozen=True)
class SplitTrainerOpsPass(_DevicePass):
    """Leave the trainer its CPU ops, move each stage to a worker's function, and put send_and_recv at the cuts."""

    name = "split-trainer-ops-pass"
    priority = 2

    def rewrite(self, job: PsJob, report: Report) -> None:
        self.build_on(SplitHeterWorkerOpsPass(), job, report)
        ops = [op for op in own_ops(job.main) if not is_source(op) and not is_sink(op)]
        if stages := {op: worker_name(op.stage.value.data) for op in ops if isinstance(op, HeterStageOp)}:
            assignment = dict.fromkeys(ops, job.main.sym_name.data) | stages
            report.count("values that cross", share_out(job, assignment, shares_inputs=False))
            report.count("workers", len(set(stages.values())))


@dataclass(frozen=True)
class SetHeterPipelineOptPass(_DevicePass):
    """Only record the stages and micro-batches on each stage's function: the engines run each batch whole."""

    name = "set-heter-pipeline-opt-pass"
    priority = 3

    num_micro_batches: int = 1

    def rewrite(self, job: PsJob, report: Report) -> None:
        require(self.num_micro_batches > 0, "num_micro_batches must be positive")
        self.build_on(SplitTrainerOpsPass(), job, report)
        for stage, function in enumerate(job.clients if len(job.clients) > 1 else ()):
            options = {"stage": stage, "num_stages": len(job.clients), "num_micro_batches": self.num_micro_batches}
            function.attributes[HETER_PIPELINE] = DictionaryAttr({key: INT64.encode(n) for key, n in options.items()})
            report.count("stages")
        if len(job.clients) == 1:
            return
        note = "num_micro_batches is only recorded: the engines run each batch whole, and do not pipeline the stages"
        report.notes.append(note)
        if self.num_micro_batches > 1:
            warnings.warn(f"{self.name}: {note}", PirkitWarning, stacklevel=2)


@dataclass(frozen=True)
class SplitFlOpsPass(_DevicePass):
    """Give party A the ops of gpu:0, gpu:2 and no device, and party B those of gpu:1 and gpu:3."""

    name = "split-fl-ops-pass"
    priority, default_mode = 4, "fl"
    conflicts = ("split-heter-worker-ops-pass", "split-trainer-ops-pass", "set-heter-pipeline-opt-pass")

    def rewrite(self, job: PsJob, report: Report) -> None:
        if job.function(PARTY_B):
            return
        is_whole = len(job.clients) == 1 and not any(isinstance(op, HeterStageOp) for op in own_ops(job.main))
        require(is_whole, "the trainer is already split into stages")
        devices = label_devices(job.main)
        for op, device in devices.items():
            if device not in _IS_PARTY_B:
                raise PirkitError(f"{describe(op)}: its device is {device!r}, but the parties are gpu:0 to gpu:3")
        if not any(map(_IS_PARTY_B.get, devices.values())):
            report.notes.append("no op is on gpu:1 or gpu:3, so party B has nothing")
            return
        self.split_batch(job, report)
        names = (job.main.sym_name.data, PARTY_B)
        assignment = {op: names[_IS_PARTY_B[device]] for op, device in label_devices(job.main).items()}
        in_runs(job.main, assignment)
        report.count("values that cross", share_out(job, assignment, shares_inputs=True))
        report.count("parties", 2)
