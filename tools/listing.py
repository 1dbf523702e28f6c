"""What `--describe`, `--list-passes` and `--list-ops` print."""

import dataclasses
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from ..dialects.define.definition import OPS
from ..dialects.dist.program import is_local, mesh_of
from ..dialects.ir.program import main_function
from ..dialects.ps.job import interface_of
from ..dialects.registration import op_names
from ..dialects.types import Meta, meta_of, show_shape
from ..passes.registry import find_pass, pass_names
from ..spmd.annotation.activations import activations_of


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() + "\n" for row in rows)


def _row(kind: str, name: str, tensor: Meta, *notes: str) -> list[str]:
    return [kind, name, show_shape(tensor.shape), tensor.dtype.name, ", ".join(notes)]


def describe_program(module: ModuleOp) -> str:
    function = main_function(module)
    variables = interface_of(module)
    rows: list[list[str]] = []
    for kind, group in (("input", variables.inputs), ("state", variables.state), ("fetch", variables.fetches)):
        for name, variable in group.items():
            label = "parameter" if variable.op.name == "pd_op.parameter" else kind
            notes = [] if variable.placement.is_replicated else [str(variable.placement)]
            if kind == "state" and name in variables.writes:
                notes.append("written")
            rows.append(_row(label, name, variable.meta, *notes))
    if not is_local(function):
        for name, values in activations_of(function).items():
            if name.startswith("/"):
                rows.append(_row("layer", name, meta_of(values[0])))
    for name, variable in variables.writes.items():
        if name not in variables.state:
            rows.append(_row("state", name, variable.meta, "created"))
    text = f"mesh {mesh_of(function)}\n" if mesh_of(function).names else ""
    text += table(rows)
    if not variables.fetches and not variables.writes:
        text += "the program has no outputs: it fetches nothing and writes no state\n"
    return text


def list_passes() -> str:
    summaries = {"canonicalize": "Simplify ops.", "cse": "Merge equal ops.", "dce": "Remove unused ops."}
    rows: list[list[str]] = []
    for name in pass_names():
        cls = find_pass(name)
        assert cls is not None
        summary = summaries.get(name) or (cls.__doc__ or "").strip().partition("\n")[0]
        options = ", ".join(field.name for field in dataclasses.fields(cls) if field.name != "name")
        rows.append([name, summary + f" Options: {options}." * bool(options)])
    return table(rows)


def list_ops() -> str:
    def signature(name: str) -> str:
        if (op := OPS.get(name)) is None:
            return ""
        operands = ", ".join(spec.name + "[]" * spec.is_list + "?" * spec.optional for spec in op.operands)
        attributes = ", ".join(spec.name for spec in op.attributes)
        results = ", ".join(spec.name + "[]" * spec.is_list for spec in op.results)
        return f"({operands}{'; ' * bool(attributes)}{attributes}) -> ({results})"

    return table([[name, signature(name)] for name in op_names()])
