"""A dataset's settings, under Paddle's names."""

import numbers
from dataclasses import dataclass, fields, replace
from typing import Any

from ...dialects.errors import PirkitError, suggest
from .parser import SlotFormat
from .slots import Slot, slots_of

_WITHOUT_EFFECT = (
    *("input_type", "fs_name", "fs_ugi", "download_cmd", "data_feed_type", "queue_num"),
    *("fleet_send_batch_size", "fleet_send_sleep_seconds", "fea_eval", "candidate_size"),
    *("rank_offset", "pv_batch_size", "merge_by_sid"),
)
"""These tune or enable parts of Paddle's own readers."""
_MERGING = ("merge_size", "parse_logkey", "enable_pv_merge")


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise PirkitError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class Settings:
    batch_size: int = 1
    thread_num: int = 1
    use_var: tuple[Slot, ...] = ()
    pipe_command: str = "cat"
    parse_ins_id: bool = False
    parse_content: bool = False

    def updated(self, given: dict[str, Any]) -> "Settings":
        own, changes = [field.name for field in fields(self)], dict[str, Any]()
        for name, value in given.items():
            if name in own:
                changes[name] = _checked(name, value)
            elif name in _MERGING:
                if value not in (None, False, -1):
                    raise PirkitError(f"{name} is not supported: datasets do not merge samples; use pipe_command")
            elif name not in _WITHOUT_EFFECT:
                raise PirkitError(f"a dataset has no setting {name!r}{suggest(name, [*own, *_WITHOUT_EFFECT])}")
        return replace(self, **changes)

    def format(self) -> SlotFormat:
        if not self.use_var:
            raise PirkitError("the dataset has no slots; call init(use_var=[...]) first")
        labels = ["the instance id"] * self.parse_ins_id + ["the content"] * self.parse_content
        return SlotFormat(self.use_var, labels)


def _checked(name: str, value: Any) -> Any:
    match name:
        case "batch_size":
            return whole_number(name, value, 1)
        case "thread_num":
            return max(1, whole_number(name, value, 0))  # as in Paddle, 0 is 1
        case "use_var":
            return slots_of(value)
        case "pipe_command":
            if not isinstance(value, str):
                raise PirkitError(f"pipe_command must be a shell command as one string, not {value!r}")
            return value
        case _:
            return bool(value)
