"""Finds modules by their names and files, and tells the user's own from those of libraries."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

# Before the name of a file that is imported beside another module of its name.
SECOND_COPY = "_attncheck_"

real_path = functools.cache(os.path.realpath)


def file_of(namespace: Mapping[str, Any]) -> str:
    """The real path of the module with these globals; "" if it has no file."""
    file = namespace.get("__file__")
    return real_path(file) if isinstance(file, str) and os.path.isabs(file) else ""


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


@functools.cache
def is_standard(file: str) -> bool:
    return file.startswith(real_path(sysconfig.get_path("stdlib")) + "/") and not is_installed(file)


def import_file(path: Path) -> ModuleType:
    """Imports a file as a part of its package, if it has one, with its neighbours in reach."""
    path = path.resolve()
    root = path.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    sys.path.insert(0, str(root))
    if root != path.parent:
        parts = path.relative_to(root).with_suffix("").parts
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    name = SECOND_COPY + path.stem if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def imported_from(file: str) -> ModuleType | None:
    """The module that this process has imported from that real path."""
    modules = [x for x in list(sys.modules.values()) if issubclass(type(x), ModuleType)]
    # The attributes of a lazy module would load it.
    found = (x for x in modules if file_of(object.__getattribute__(x, "__dict__")) == file)
    return next(found, None) if file else None


def module_at(name: str, file: str) -> ModuleType:
    """The module that another process knows by that name and file. Its name may differ here."""
    if module := sys.modules.get(name) or imported_from(file):
        return module
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if not file.endswith(".py"):
            raise
        return import_file(Path(file))
