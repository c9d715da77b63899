"""Gets a function to a worker: by its name where it has one, else in a pickle."""

from __future__ import annotations

import functools
import importlib
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, BinaryIO

from attncheck._transfer import modules, places
from attncheck._transfer import switches as _switches
from attncheck._transfer.places import Place

# By their ids, objects that a worker has already: the place of each, and the file of its module.
Known = dict[int, tuple[Place, str]]
_JIT_KEYWORDS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline")


@dataclass(frozen=True)
class Imported:
    """A function that a worker can import: a global of a module, or an attribute of such a one."""

    module: str
    file: str
    attribute: str  # as in "attention" or "Attention.apply"

    @property
    def place(self) -> Place:
        """Of the global."""
        return self.module, "." + self.attribute.partition(".")[0]

    def holder(self) -> Any:
        """The value of the global."""
        return getattr(modules.module_at(self.module, self.file), self.place[1][1:])

    def function(self) -> Any:
        return functools.reduce(getattr, self.attribute.split(".")[1:], self.holder())

    def name(self) -> str:
        """file.py:function or module:function."""
        by_module = modules.is_installed(self.file) or not self.file.endswith(".py")
        return f"{self.module if by_module else os.path.relpath(self.file)}:{self.attribute}"


def _named(name: str) -> tuple[Any, str]:
    place, _, attribute = name.rpartition(":")
    is_file = place.endswith(".py")
    module = modules.imported_from(os.path.realpath(place)) if is_file else sys.modules.get(place)
    first, *rest = attribute.split(".")
    # An adapter's name, such as torch:flash, is no attribute of that module.
    value = places.attributes(module).get(first)
    for part in rest:
        value = getattr(value, part, None)
    return module if callable(value) else None, attribute


def _defined(function: Callable[..., Any]) -> tuple[Any, str]:
    owner: Any = getattr(function, "__self__", None)
    holder = owner if isinstance(owner, type) else function
    module = sys.modules.get(getattr(holder, "__module__", ""))
    attribute = getattr(holder, "__name__", "")
    if places.attributes(module).get(attribute) is not holder:
        return None, ""
    return module, attribute if holder is function else f"{attribute}.{function.__name__}"


def imported(kernel: Callable[..., Any] | str) -> Imported | None:
    """Where this process has a function, or one of that name, unless that is in a script."""
    module, attribute = _named(kernel) if isinstance(kernel, str) else _defined(kernel)
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    is_importable = name != "__main__" and sys.modules.get(name) is module
    return Imported(name, file, attribute) if file and is_importable else None


@dataclass(frozen=True)
class Parcel:
    """A function, and what the caller has changed around it."""

    function: Callable[..., Any] | Imported
    files: dict[str, str] = field(default_factory=dict)  # of modules, by name
    changes: dict[Place, Any] = field(default_factory=dict)
    switches: _switches.Values = field(default_factory=dict)

    def set_up(self) -> Any:
        """Makes the changes in this process, and gives the function."""
        # Every module is imported before any is changed, as in the caller.
        if isinstance(self.function, Imported):
            modules.module_at(self.function.module, self.function.file)
        finder = places.Finder(self.files)
        holders = {place: finder.value(place[:-1]) for place in self.changes}
        for place, value in self.changes.items():
            places.put(holders[place], place[-1], value)
        _switches.restore(self.switches)
        return self.function.function() if isinstance(self.function, Imported) else self.function


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, reference: bytes) -> Any:
        place, file = pickle.loads(reference)
        return places.Finder({place[0]: file}).value(place)


def _jit(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    return importlib.import_module("triton").jit(function, **keywords)


def _dump(value: object, file: BinaryIO, known: Known | None = None) -> None:
    import cloudpickle  # here, so that a worker for a named function can do without it

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> bytes | None:
            return pickle.dumps(known[id(value)]) if known and id(value) in known else None

        def reducer_override(self, value: Any) -> Any:
            if places.is_mock(value):
                raise pickle.PicklingError("a mock works only in the process that made it")
            # cloudpickle drops the file's name, by which tracebacks and Triton find the source.
            if isinstance(value, CodeType):
                return marshal.loads, (marshal.dumps(value),)
            # A Triton kernel holds locks and compiled code, so it is made anew from its source.
            if type(value).__name__ not in ("JITFunction", "InterpretedFunction"):
                return super().reducer_override(value)
            keywords = {key: getattr(value, key) for key in _JIT_KEYWORDS if hasattr(value, key)}
            return _jit, (value.fn, keywords)

    Pickler(file).dump(value)


def obstacle(value: object) -> str:
    """Why a value cannot be pickled; "" if it can."""
    try:
        with open(os.devnull, "wb") as nowhere:
            _dump(value, nowhere)
    except Exception as error:  # a value's own __reduce__ may raise anything
        return str(error) or type(error).__name__
    return ""


def pack(parcel: Parcel, path: Path, known: Known | None = None) -> None:
    """Writes it, with the import path and the source of a notebook's cells."""
    cells = {
        name: entry
        for name, entry in list(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None
    }
    with path.open("wb") as file:
        pickle.dump(([os.path.abspath(entry) for entry in sys.path], cells), file)
        _dump(parcel, file, known)


def unpack(path: Path) -> Callable[..., Any]:
    with path.open("rb") as file:
        sys.path[:0], cells = pickle.load(file)
        linecache.cache.update(cells)
        function: Callable[..., Any] = _Unpickler(file).load().set_up()
    return function
