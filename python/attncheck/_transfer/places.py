"""Names the values inside modules, describes them, and replaces them.

A place is a module's name and the steps from there to a value, as in ("kernels", ".CONFIG",
"['block']"). A description is a text that two processes give for equal values. It covers one value
and not its parts, which have places of their own, except for the numbers and words in a container.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import hashlib
import pathlib
import re
import sys
import types
from typing import Any

import numpy as np

from attncheck._transfer import modules

Place = tuple[str, ...]

_ATOMS = (type(None), int, float, complex, str, bytes, range, slice, enum.Enum, pathlib.PurePath)
_ATOMS_OF_LIBRARIES = (re.Pattern, np.generic, np.dtype)
_SEQUENCES = (list, tuple, collections.deque)
CONTAINERS = (dict, types.MappingProxyType, set, frozenset, *_SEQUENCES)
# The attributes of built-in types that `vars` does not list.
_BUILT_IN_PARTS = {
    types.FunctionType: ("__code__", "__defaults__", "__kwdefaults__"),
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}
_LONGEST_DESCRIPTION = 120  # a longer one is cut, and ends in a hash of the whole


class Absent:
    """This class stands for the value of a place that holds nothing."""


def is_a(value: object, kind: type | tuple[type, ...]) -> bool:
    """isinstance, which mocks and proxies cannot fool."""
    return issubclass(type(value), kind)


def _is_of_torch(value: object, *names: str) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and is_a(value, tuple(getattr(torch, name) for name in names))


def is_atom(value: object) -> bool:
    """Whether its repr says all about it."""
    return is_a(value, _ATOMS + _ATOMS_OF_LIBRARIES) or _is_of_torch(value, "dtype", "device")


def is_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    of_jax = jax and type(value).__name__ == "ArrayImpl"
    return bool(of_jax or is_a(value, (np.ndarray, bytearray)) or _is_of_torch(value, "Tensor"))


def is_mock(value: object) -> bool:
    if is_a(value, types.FunctionType):  # as autospec makes it
        value = vars(value).get("mock")
    return any(kind.__name__ == "NonCallableMock" for kind in type(value).__mro__)


def attributes(value: object) -> dict[str, Any]:
    """What it holds by name. No code of the value's own runs."""
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        found |= object.__getattribute__(value, "__dict__")
    for kind in type(value).__mro__:
        slots = vars(kind) if "__slots__" in vars(kind) else {}
        names = [x for x in slots if is_a(slots[x], types.MemberDescriptorType)]
        for name in [*names, *_BUILT_IN_PARTS.get(kind, ())]:
            with contextlib.suppress(AttributeError):
                found[name] = object.__getattribute__(value, name)
    return found


def _cells(value: Any) -> dict[str, types.CellType]:
    if not is_a(value, types.FunctionType):
        return {}
    names = [f".<{name}>" for name in value.__code__.co_freevars]
    return dict(zip(names, value.__closure__ or (), strict=True))


def _key(key: Any) -> str:
    return f"({', '.join(map(_key, key))})" if is_a(key, tuple) else describe(key)


def items(value: Any) -> dict[str, Any]:
    """What a container holds, or the variables of a closure, by step."""
    if is_a(value, (dict, types.MappingProxyType)):
        return {f"[{_key(key)}]": item for key, item in list(value.items())}
    if is_a(value, _SEQUENCES):
        return {f"[{index}]": item for index, item in enumerate(list(value))}
    found = {}
    for step, cell in _cells(value).items():
        with contextlib.suppress(ValueError):  # a variable that is not yet assigned
            found[step] = cell.cell_contents
    return found


def parts(value: object) -> dict[str, Any]:
    return items(value) | {f".{name}": part for name, part in attributes(value).items()}


def put(holder: Any, step: str, value: object) -> None:
    """Sets a part in place, also in a frozen dataclass."""
    if step in _cells(holder):
        _cells(holder)[step].cell_contents = value
    elif step.startswith("["):
        keys = {f"[{_key(key)}]": key for key in holder} if is_a(holder, dict) else None
        holder[int(step[1:-1]) if keys is None else keys[step]] = value
    elif value is Absent:
        delattr(holder, step[1:])
    elif is_a(holder, (type, types.ModuleType)):
        setattr(holder, step[1:], value)
    else:
        object.__setattr__(holder, step[1:], value)


def _hash(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _array(value: Any) -> str:
    try:
        if not _is_of_torch(value, "Tensor"):
            array = np.asarray(value)
            return f"{array.dtype}{list(array.shape)} {_hash(array.tobytes())}"
        flat = value.detach().cpu().reshape(-1).contiguous()
        data = flat.view(sys.modules["torch"].uint8).numpy()
        return f"{value.dtype}{list(value.shape)} on {value.device} {_hash(data)}"
    except (RuntimeError, TypeError, ValueError):  # it is sparse, on the meta device, or donated
        return "an array without bytes"


def _class_name(kind: type) -> str:
    # A module that is imported from its file may lack the package that it has in the caller.
    module = str(kind.__module__).rpartition(".")[2].removeprefix(modules.SECOND_COPY)
    return f"{module}.{kind.__qualname__}".removeprefix("builtins.")


def _in_full(value: Any) -> str:
    if value is Absent:
        return "absent"
    if is_a(value, enum.Enum):
        return f"{_class_name(type(value))}.{value.name} = {describe(value.value)}"
    if is_atom(value):
        return repr(value)
    if is_array(value):
        return _array(value)
    if is_a(value, (set, frozenset)):
        return f"{{{', '.join(sorted(map(_key, value)))}}}"
    if is_a(value, CONTAINERS):
        held = [
            f"{step}={describe(x) if is_atom(x) else '...'}" for step, x in items(value).items()
        ]
        return f"{type(value).__name__}({', '.join(sorted(held))})"
    if is_a(value, types.CodeType):
        content = [value.co_code.hex(), *value.co_names, *value.co_varnames, _key(value.co_consts)]
        return f"code {_hash(' '.join(content).encode(errors='replace'))}"
    if is_a(value, types.ModuleType):
        return (
            f"the module {modules.file_of(attributes(value)) or attributes(value).get('__name__')}"
        )
    if is_a(value, type):
        return f"the class {_class_name(value)}"
    if is_a(value, types.FunctionType):
        file, code = modules.file_of(value.__globals__), value.__code__
        if not modules.is_installed(file):
            return f"the function {code.co_name} of {file}:{code.co_firstlineno}"
        return f"the function {value.__module__}.{value.__qualname__}"
    name = None
    with contextlib.suppress(Exception):
        name = value.__name__ if callable(value) else None
    return f"a {_class_name(type(value))}" + (f" named {name}" if is_a(name, str) else "")


def describe(value: object) -> str:
    text = _in_full(value)
    if len(text) <= _LONGEST_DESCRIPTION:
        return text
    return f"{text[:_LONGEST_DESCRIPTION]}... {_hash(text.encode(errors='replace'))}"


def identity(value: object) -> int | None:
    """Of a value for which it can matter whether two places hold the very same one."""
    unchanging = (
        is_atom(value) or callable(value) or is_a(value, (tuple, frozenset, types.CodeType))
    )
    return None if unchanging else id(value)


class Finder:
    """Finds the values at places. `files` has the file of each module, by its name."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files
        self._parts: dict[Place, dict[str, Any]] = {}

    def value(self, place: Place) -> Any:
        if len(place) == 1:
            return modules.module_at(place[0], self._files[place[0]])
        if place[:-1] not in self._parts:
            self._parts[place[:-1]] = parts(self.value(place[:-1]))
        return self._parts[place[:-1]].get(place[-1], Absent)
