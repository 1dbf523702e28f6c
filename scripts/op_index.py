"""Write `dialects/pd_op/_index.py`: `python scripts/op_index.py`. With `--check`, fail if it is out of date."""

import importlib
import sys
import textwrap
from pathlib import Path
from typing import Any

from pirkit.dialects import pd_op
from pirkit.dialects.define.catalogue import family_names
from pirkit.dialects.define.definition import OPS, Op


def _families() -> dict[str, set[str]]:
    """For each op, the modules whose import defines or completes it. It must run before any of them is imported."""
    found: dict[str, set[str]] = {}

    def watch(op: Op, field: str, value: Any) -> None:
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        vars(op)[field] = value
        found.setdefault(op.name, set()).add(frame.f_globals["__name__"].removeprefix(f"{pd_op.__name__}."))

    Op.__setattr__ = watch  # pyright: ignore[reportAttributeAccessIssue]
    for family in family_names():
        importlib.import_module(f"{pd_op.__name__}.{family}")
    return found


def main() -> str | None:
    families, members = _families(), dict[str, list[str]]()
    for name in sorted(name for name in OPS if name.startswith("pd_op.")):
        if len(families.get(name, ())) != 1:
            return f"{name} must be wholly defined in one family, not in {sorted(families.get(name, ()))}"
        members.setdefault(min(families[name]), []).append(name.removeprefix("pd_op."))
    lines = ['"""The ops of each family. Written by `python scripts/op_index.py`."""', "", "FAMILIES = {"]
    for family, names in sorted(members.items()):
        wrapped = textwrap.wrap(" ".join(names), 110)
        lines += [f'    "{family}": """', *(f"        {line}" for line in wrapped), '    """,']
    text, path = "\n".join([*lines, "}", ""]), Path(pd_op.__path__[0]) / "_index.py"
    if "--check" not in sys.argv:
        path.write_text(text)
    return None if path.read_text() == text else f"{path} is out of date; run python scripts/op_index.py"


if __name__ == "__main__":
    sys.exit(main())
