"""What `--describe`, `--list-passes` and `--list-ops` print."""

import dataclasses
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from ..dialects.define.definition import OPS
from ..dialects.dist.program import is_local, mesh_of
from ..dialects.ir.program import main_function
from ..dialects.ps.job import interface_of
from ..dialects.registration import op_names
from ..dialects.types import meta_of, show_shape
from ..passes.registry import find_pass, pass_names
from ..spmd.annotation.activations import activations_of


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() + "\n" for row in rows)


def describe_program(module: ModuleOp) -> str:
    function = main_function(module)
    ports, rows = interface_of(module), list[list[str]]()
    for kind, group in (("input", ports.inputs), ("state", ports.state), ("fetch", ports.fetches)):
        for name, port in group.items():
            label = "parameter" if port.op.name == "pd_op.parameter" else kind
            notes = [str(port.placement)] * (not port.placement.is_replicated) + ["written"] * (
                kind == "state" and name in ports.writes
            )
            rows.append([label, name, show_shape(port.meta.shape), port.meta.dtype.name, ", ".join(notes)])
    for name, values in activations_of(function).items() if not is_local(function) else ():
        if name.startswith("/"):
            rows.append(["layer", name, show_shape(meta_of(values[0]).shape), meta_of(values[0]).dtype.name, ""])
    created = [port for name, port in ports.writes.items() if name not in ports.state]
    rows += [["state", port.name, show_shape(port.meta.shape), port.meta.dtype.name, "created"] for port in created]
    mesh = f"mesh {mesh_of(function)}\n" if mesh_of(function).names else ""
    return (
        mesh
        + table(rows)
        + "the program has no outputs: it fetches nothing and writes no state\n"
        * (not ports.fetches and not ports.writes)
    )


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
