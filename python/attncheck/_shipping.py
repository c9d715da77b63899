"""Gets a function to a worker: by its name where it has one, else in a pickle."""

from __future__ import annotations

import importlib
import linecache
import os
import pickle
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from attncheck._declare import UsageError

_JIT_KEYWORDS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline")


def _is_installed(file: str) -> bool:
    return any(
        file.startswith(sysconfig.get_path(kind) + os.sep) for kind in ("purelib", "platlib")
    )


def importable_name(function: Callable[..., Any]) -> str | None:
    """file.py:function or module:function, unless importing that would run a script again."""
    owner: Any = getattr(function, "__self__", None)
    holder = owner if isinstance(owner, type) else function
    module = sys.modules.get(getattr(holder, "__module__", ""))
    file = getattr(module, "__file__", None)
    name = getattr(holder, "__name__", "")
    if (
        not module
        or not file
        or module.__name__ == "__main__"
        or vars(module).get(name) is not holder
    ):
        return None
    name += "" if holder is function else f".{function.__name__}"
    by_module = _is_installed(file) or not file.endswith(".py")
    return f"{module.__name__ if by_module else os.path.relpath(file)}:{name}"


def _jit(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    return importlib.import_module("triton").jit(function, **keywords)


def _dump(function: Callable[..., Any], file: BinaryIO) -> None:
    import cloudpickle  # here, so that a worker for a named function can do without it

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # A Triton kernel holds locks and compiled code, so it is made anew from its source.
            if type(value).__name__ not in ("JITFunction", "InterpretedFunction"):
                return super().reducer_override(value)
            keywords = {key: getattr(value, key) for key in _JIT_KEYWORDS if hasattr(value, key)}
            return _jit, (value.fn, keywords)

    Pickler(file).dump(function)


def pack(function: Callable[..., Any], path: Path) -> None:
    """Writes the function, with the import path and the source of a notebook's cells."""
    cells = {
        name: entry
        for name, entry in list(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None
    }
    with path.open("wb") as file:
        pickle.dump(([os.path.abspath(entry) for entry in sys.path], cells), file)
        try:
            _dump(function, file)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise UsageError(
                f"the function cannot be sent to a worker ({error}): "
                "define it at the top of a module, or pass in_process=True"
            ) from error


def unpack(path: Path) -> Callable[..., Any]:
    with path.open("rb") as file:
        sys.path[:0], cells = pickle.load(file)
        linecache.cache.update(cells)
        function: Callable[..., Any] = pickle.load(file)
    return function
