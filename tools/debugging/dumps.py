"""`--mlir-print-ir-*`: the program around each pass, on stderr."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects.errors import PirkitError, suggest
from ...formats.mlir.text import print_mlir
from ...passes.options import canonical
from .diff import Differ


def _chosen(option: str, listed: str | None, is_all: bool, passes: Sequence[ModulePass]) -> set[str]:
    running = {canonical(step.name): step.name for step in passes}
    if is_all:
        return set(running.values())
    names = [name.strip() for name in listed.split(",")] if listed else []
    for name in names:
        if canonical(name) not in running:
            hint = suggest(name, running.values()) or f"; these do: {', '.join(running.values()) or 'none'}"
            raise PirkitError(f"{option}: no pass {name!r} runs{hint}")
    return {running[canonical(name)] for name in names}


class Dumps:
    """Follows one run of `passes` over `module`. The caller says when each has ended."""

    def __init__(self, args: argparse.Namespace, passes: Sequence[ModulePass], module: ModuleOp) -> None:
        self.args, self.passes, self.module = args, passes, module
        self._before = _chosen("--mlir-print-ir-before", args.print_before, args.print_before_all, passes)
        is_narrowed = args.print_after_change or args.print_after_failure or args.print_diff
        after_all = args.print_after_all or (is_narrowed and not args.print_after)
        self._after = _chosen("--mlir-print-ir-after", args.print_after, after_all, passes)
        self._differ = Differ(module) if args.print_diff or args.print_after_change else None
        self._index = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._print_before()
        try:
            yield
        except Exception:
            if self._index < len(self.passes):
                # What a failed pass leaves may be too broken to print, and its own error matters more.
                with contextlib.suppress(Exception):
                    self._print_after(has_failed=True)
            raise

    def passed(self) -> None:
        """The current pass has ended, and so has any check of it."""
        self._print_after(has_failed=False)
        self._index += 1
        self._print_before()

    def _print_before(self) -> None:
        if self._index < len(self.passes) and (name := self.passes[self._index].name) in self._before:
            self._print(f"Before {name}", self._text())

    def _print_after(self, has_failed: bool) -> None:
        args, name = self.args, self.passes[self._index].name
        changes = self._differ.changes(self.module, name) if self._differ else None
        if name not in self._after:
            return
        is_skipped = args.print_after_failure or (args.print_after_change and not changes)
        if has_failed or not is_skipped:
            text = (changes or "// no change\n") if args.print_diff else self._text()
            self._print(f"After {name}{' Failed' * has_failed}", text)

    def _text(self) -> str:
        return print_mlir(self.module, self.args.print_op_generic)

    def _print(self, title: str, text: str) -> None:
        print(f"// -----// IR Dump {title} //----- //\n{text}", file=sys.stderr)
