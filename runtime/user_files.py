"""Import a user's Python file, in a command or on a rank."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from ..dialects.errors import PirkitError


def import_file(path: str, index: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"pirkit_loaded_{index}", path)
    if spec is None or spec.loader is None or not Path(path).is_file():
        raise PirkitError(f"{path}: --load needs a Python file that exists")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        raise PirkitError(f"{error.filename}:{error.lineno}: {error.msg}") from None
    return module
