"""Turns a kernel's name into its function, and finds the framework that the function is for."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from attncheck._binding import implementation
from attncheck._declare import UsageError, unknown_name
from attncheck._transfer import pickling
from attncheck._transfer.bytecode import names_in
from attncheck._transfer.modules import import_file

# What a module's presence says of the framework, the strongest evidence first.
_EVIDENCE = {"torch": "torch", "triton": "torch", "jax": "jax", "jaxlib": "jax", "numpy": "numpy"}
_HELPERS_DEEP = 3  # levels that are searched for it; helpers may call each other


def _import(place: str) -> ModuleType:
    if place.endswith(".py"):
        return import_file(Path(place))
    try:
        return importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"{sys.executable} finds no module {place}") from None


def load(name: str) -> Callable[..., Any]:
    """The function that file.py:function, module:function or file.pickle names."""
    place, _, attribute = (
        (name, "", "") if name.endswith((".py", ".pickle")) else name.rpartition(":")
    )
    if place.endswith((".py", ".pickle")) and not Path(place).is_file():
        raise UsageError("the file does not exist")
    if place.endswith(".pickle"):
        return pickling.unpack(Path(place))
    found: Any = _import(place)
    if not attribute:
        own = [
            key
            for key, value in vars(found).items()
            if inspect.isfunction(value) and value.__module__ == found.__name__
        ]
        example = own[-1] if own else "attention"
        raise UsageError(f"name a function as well, as in {place}:{example}")
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [key for key in dir(found) if key[0] != "_" and callable(getattr(found, key))]
            raise unknown_name("function", part, public)
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f"{attribute} is a {type(found).__name__}, not a function")
    function: Callable[..., Any] = found
    return function


def _package(value: object) -> str:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(name or type(value).__module__).partition(".")[0]


def _packages_used(function: Any, depth: int = _HELPERS_DEEP) -> Iterator[str]:
    """The packages that the function's code, and that of its helpers, refers to."""
    yield _package(function)
    function = implementation(function) if callable(function) else None
    if isinstance(function, functools.partial):
        yield from _packages_used(function.func, depth)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return
    names = names_in(function.__code__)
    yield from (name.partition(".")[0] for name in names)
    used = [value for name, value in function.__globals__.items() if name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not yet assigned
            used.append(cell.cell_contents)
    for value in [*used, *function.__annotations__.values()]:
        if isinstance(value, type):
            yield from map(_package, value.__mro__)
        elif _package(value) in _EVIDENCE:
            yield _package(value)
        elif inspect.ismodule(value):
            for name in names & vars(value).keys() if depth else ():
                yield from _packages_used(vars(value)[name], depth - 1)
        elif depth:
            yield from _packages_used(value, depth - 1)


def framework_of(function: Callable[..., Any]) -> str:
    """The one that it uses; else one that is imported; else the first that is installed."""
    used = set(_packages_used(function))
    imported = sys.modules.keys() - {"numpy"}  # which attncheck itself needs
    for packages in (used, imported):
        for package, framework in _EVIDENCE.items():
            if package in packages:
                return framework
    return next(name for name in ("torch", "jax", "numpy") if importlib.util.find_spec(name))
