"""The options, under MLIR's names where it has them."""

import argparse


def add_debugging_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("debugging a pass").add_argument

    def flag(name: str, dest: str, help: str) -> None:
        add(name, dest=dest, action="store_true", help=help)

    flag("--mlir-timing", "timing", "print the time of each pass")
    add("--mlir-print-ir-before", dest="print_before", metavar="PASSES", help="print the IR before these passes")
    add("--mlir-print-ir-after", dest="print_after", metavar="PASSES", help="print the IR after these passes")
    flag("--mlir-print-ir-before-all", "print_before_all", "print the IR before each pass")
    flag("--mlir-print-ir-after-all", "print_after_all", "print the IR after each pass")
    flag("--mlir-print-ir-after-change", "print_after_change", "only after a pass that changes it")
    flag("--mlir-print-ir-after-failure", "print_after_failure", "only after a pass that fails, or fails its check")
    flag("--print-ir-diff", "print_diff", "print what each pass changed, in place of the IR after it")
    add("--view-op-graph", action="store_true", help="write Graphviz text in place of the program")
    add("--graph-layer", metavar="PATH", help="draw only this layer, as --describe names it")
    add("--graph-depth", type=int, metavar="N", help="draw each layer that is N deep as one box (default: what fits)")


def wants_dumps(args: argparse.Namespace) -> bool:
    before = args.print_before or args.print_before_all
    after = args.print_after or args.print_after_all or args.print_after_change or args.print_after_failure
    return bool(before or after or args.print_diff)
