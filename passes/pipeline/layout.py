"""Which stage holds each chunk of the model."""

from typing import NamedTuple

from xdsl.dialects import func

from ...dialects.dist.jobs import settings_of
from ...dialects.dist.program import mesh_of


class Layout(NamedTuple):
    """Chunks are dealt out to the stages in rounds. In a V, every second round goes the other way."""

    stages: int
    rounds: int = 1
    is_v: bool = False

    @staticmethod
    def of(function: func.FuncOp) -> "Layout":
        settings = settings_of(function)
        stages = mesh_of(function).ways([settings.get("axis", "pp")])
        return Layout(stages, settings.get("chunks", 1), settings.get("layout") == "v")

    @property
    def chunks(self) -> int:
        return self.stages * self.rounds

    def round_of(self, chunk: int) -> int:
        return chunk // self.stages

    def stage_of(self, chunk: int) -> int:
        position = chunk % self.stages
        turns_back = self.is_v and self.round_of(chunk) % 2 == 1
        return self.stages - 1 - position if turns_back else position
