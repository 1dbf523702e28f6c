"""A finished report, and its two forms."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...dialects.collector import collector_paused
from ...dialects.errors import PirkitError
from ...formats.files import write_files


def is_page(path: str | os.PathLike[str]) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix not in (".html", ".htm", ".json"):
        raise PirkitError(f"{os.fspath(path)}: the report's name must end in .html or .json")
    return suffix != ".json"


def _lines(value: Any) -> str:
    """A row on each line: short enough to read, and quick to write."""
    if isinstance(value, list) and value:
        return "[\n  " + ",\n  ".join(json.dumps(row, ensure_ascii=False) for row in value) + "\n ]"
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class CostReport:
    """What a plan costs. `report["totals"]` reads a key of `data`, which is what the JSON holds."""

    data: dict[str, Any] = field(repr=False)

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    def json(self) -> str:
        return "{\n" + ",\n".join(f' "{key}": {_lines(value)}' for key, value in self.data.items()) + "\n}\n"

    @collector_paused()
    def html(self) -> str:
        """One page that needs no other file, and no network."""
        from .page import page

        return page(self.data)

    def contents(self, path: str | os.PathLike[str]) -> bytes:
        """What `save` would write under this name."""
        return (self.html() if is_page(path) else self.json()).encode(errors="backslashreplace")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page if the name ends in `.html`, or the data if it ends in `.json`."""
        write_files({Path(path): self.contents(path)})
