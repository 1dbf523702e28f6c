"""Write `pir/ops.pyi`: `python scripts/op_stubs.py`."""

from pathlib import Path

from pirkit.dialects.define.definition import OPS
from pirkit.pir.building.signatures import signature

_HEADER = """\
# Generated from the ops' definitions by: python scripts/op_stubs.py
# ruff: noqa: E501, E741
# fmt: off
from collections.abc import Sequence

from numpy.typing import DTypeLike

from .objects.graph import Value

"""


def stub() -> str:
    ops = (op for name, op in sorted(OPS.items()) if name.startswith("pd_op."))
    ours = [op for op in ops if op.kernel.__module__.startswith("pirkit.")]
    functions = "".join(f"def {op.short_name}{signature(op)}: ...\n" for op in ours)
    aliases = "".join(f"{op.short_name}_ = {op.short_name}\n" for op in ours if op.in_place)
    return f"{_HEADER}{functions}\n{aliases}"


if __name__ == "__main__":
    (Path(__file__).parent.parent / "pir/ops.pyi").write_text(stub())
