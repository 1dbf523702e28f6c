"""The commands as processes. The collector is off from the first import, and does not sweep the heap at the end."""

import gc
import importlib


def _run(command: str) -> int:
    gc.disable()
    try:
        return importlib.import_module(f"{__package__}.{command}").main()
    finally:
        gc.freeze()


def opt() -> int:
    return _run("opt")


def run() -> int:
    return _run("run")


def verify() -> int:
    return _run("verify")


def reduce() -> int:
    return _run("reduce")


def plan() -> int:
    return _run("plan")
