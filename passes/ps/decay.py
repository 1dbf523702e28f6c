"""A learning-rate schedule as ops on a counter, which then move to the servers with the update."""

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...analysis.dataflow import backward_slice
from ...analysis.training_step import training_step
from ...dialects.define.definition import pd
from ...dialects.dist.program import is_local
from ...dialects.errors import require, suggest
from ...dialects.interface import interface, is_state
from ...dialects.ir.builder import Symbol
from ...dialects.ir.operation import DefinedOp
from ...dialects.ps.job import PsJob
from ...spmd.annotation.constraints import insert_after
from ..base import Report
from ..state import add_state
from .base import PsPass
from .editing import at_end

COUNTER = "@LR_DECAY_COUNTER@"
SCHEDULERS = ("ExponentialDecay", "NaturalExpDecay", "InverseTimeDecay", "NoamDecay")


@dataclass(frozen=True)
class AddLrDecayTablePass(PsPass):
    """Decay the learning rate by a count of the servers' updates. A saved program has no schedule, so name one."""

    name = "add-lr-decay-table-pass"
    priority = 100

    scheduler: str = ""
    lr_decay_steps: int = 1
    """The updates in one epoch of the schedule."""
    learning_rate: float | None = None
    """The rate that decays. The default is the program's own, but 1 for NoamDecay, which Paddle saves as 0."""
    gamma: float | None = None
    d_model: int = 0
    warmup_steps: int = 0

    def _factor(self, epoch: Symbol) -> Symbol:
        if self.scheduler == "NoamDecay":
            require(self.d_model > 0 and self.warmup_steps > 0, "NoamDecay needs d_model and warmup_steps")
            falling = pd.rsqrt(pd.maximum(epoch, pd.full_like(epoch, value=1.0)))
            return pd.minimum(falling, epoch * self._number(self.warmup_steps**-1.5)) * self._number(self.d_model**-0.5)
        require(self.gamma is not None and self.gamma > 0, f"{self.scheduler} needs a positive gamma")
        gamma = self._number(self.gamma)
        if self.scheduler == "ExponentialDecay":
            return pd.elementwise_pow(gamma, epoch)
        return pd.exp(-(gamma * epoch)) if self.scheduler == "NaturalExpDecay" else 1 / (gamma * epoch + 1)

    @staticmethod
    def _number(value: float | None) -> Symbol:
        return pd.full(shape=(), value=value, dtype="float64")

    def rewrite(self, job: PsJob, report: Report) -> None:
        if not self.scheduler:
            require(self.gamma is None and not self.d_model and self.learning_rate is None, "it needs a scheduler")
            return
        known = suggest(self.scheduler, SCHEDULERS) or f"; it has {', '.join(SCHEDULERS)}"
        require(self.scheduler in SCHEDULERS, f"it has no scheduler {self.scheduler!r}{known}")
        require(self.lr_decay_steps > 0, "lr_decay_steps must be positive")
        require(job.server is None and not is_local(job.main), "it must run before the update leaves the trainer")
        require(COUNTER not in interface(job.main).state, "the learning rate already decays")
        updates = [update.op for update in training_step(job.main, self.name).updates]
        makers = [op["learning_rate"].owner for op in updates if "learning_rate" in op.call.named(op.operands)]
        rates = [op for op in backward_slice(makers) if isinstance(op, DefinedOp) and is_state(op)]
        is_plain = len(rates) == 1 and rates[0]["name"] not in interface(job.main).writes
        require(is_plain, "the updates must share one learning rate, which the program does not change itself")
        counter = Symbol(add_state(job.main, COUNTER, shape=(), dtype="int64", initial=[0]))
        base = 1.0 if self.learning_rate is None and self.scheduler == "NoamDecay" else self.learning_rate

        def decayed(saved: SSAValue) -> Symbol:
            rate = Symbol(saved)
            epoch = pd.floor_divide(counter, pd.full(shape=(), value=self.lr_decay_steps, dtype="int64"))
            factor = pd.cast(self._factor(pd.cast(epoch, dtype="float64")), dtype=rate.dtype)
            return (rate if base is None else pd.full_like(rate, value=base)) * factor

        insert_after(rates[0].results[0], decayed)
        with at_end(job.main):
            pd.write_back(counter + 1, name=COUNTER)
        report.count("rates decayed")

    def why_unequal(self, module: ModuleOp) -> str | None:
        return "the schedule changes the learning rate" if self.scheduler else None
