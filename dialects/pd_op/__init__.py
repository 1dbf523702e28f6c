"""The `pd_op` dialect, a module for each family of ops. Importing a module defines its ops."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
