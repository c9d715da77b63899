"""Finds every value that a function can reach by name, and its place (see places.py).

The user's code is followed everywhere, and so is an installed package that the user's code names.
The frameworks and the standard library are not entered. Of those, only the attributes that the
followed code names are looked at, and any that holds a mock or a function of the user's.
"""

from __future__ import annotations

import collections
import functools
import importlib.machinery
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from attncheck._transfer import bytecode, places
from attncheck._transfer import modules as _modules
from attncheck._transfer.places import Absent, Place, attributes, is_a, is_mock

_FRAMEWORKS = ("torch", "triton", "jax", "jaxlib", "numpy", "scipy")
_NOT_ENTERED = (*_FRAMEWORKS, "attncheck", "pytest", "_pytest")
# Where wrappers keep the function that they run: those of Python, Triton, Numba and torch.library.
# A wrapper does not look there again, so to change one of these takes a new wrapper.
WRAPPED = (
    *("__wrapped__", "__func__", "__self__", "__code__", "fget", "func", "args", "keywords"),
    *("fn", "py_func", "_init_fn", "_backward_fn"),
)
# What else they are set up with: defaults, `declare`, Triton's autotuners and heuristics,
# jax.custom_vjp, and torch.nn.Module.
_SETTINGS = (
    *("__defaults__", "__kwdefaults__", "__attncheck__", "configs", "values", "fwd", "bwd"),
    *("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"),
)
# Code that uses one of these may reach any global of its module, as through torch.ops.
_BY_COMPUTED_NAME = {"getattr", "globals", "vars", "eval", "ops"}


@dataclass(frozen=True)
class Found:
    value: Any
    in_library: bool  # a library may change what it holds by itself


@dataclass
class _Holder:
    """A value whose attributes count once some code names them. With no place, it gets pickled."""

    value: Any
    place: Place | None
    in_library: bool
    visited: set[str] = field(default_factory=set)


def is_wrapper(value: object) -> bool:
    """Triton's kernels are launched by a subscript, so they need not be callable."""
    return callable(value) or "fn" in attributes(value)


def _namespace(value: Any) -> Mapping[str, Any]:
    """The globals of the module that defines a function, a class, or the class of an object."""
    if is_a(value, types.FunctionType):
        return value.__globals__  # type: ignore[no-any-return]
    if not is_a(value, types.ModuleType):
        kind = value if is_a(value, type) else type(value)
        value = sys.modules.get(str(kind.__module__))
    return attributes(value)


def _package(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _is_closed(namespace: Mapping[str, Any]) -> bool:
    file, package = _modules.file_of(namespace), _package(namespace)
    standard = _modules.is_standard(file) if file else package in sys.stdlib_module_names
    return standard or package in _NOT_ENTERED


def _module_place(namespace: Mapping[str, Any]) -> Place | None:
    """None for a script or a notebook, which no other process can import."""
    name = namespace.get("__name__")
    if name == "__main__" or not isinstance(name, str) or name not in sys.modules:
        return None
    listed = getattr(sys.modules[name], "__dict__", {})
    return (name,) if listed.get("__spec__") is namespace.get("__spec__") else None


def _home(value: Any) -> Place | None:
    """The place by which a pickle refers to a module, a function or a class."""
    if is_a(value, types.ModuleType):
        return _module_place(attributes(value))
    if is_a(value, (type, types.FunctionType)):
        module, name = value.__module__, value.__qualname__
    else:
        module, name = (attributes(value).get(key) for key in ("__module__", "__qualname__"))
    holder = sys.modules.get(module) if isinstance(module, str) else None
    if (
        holder is None
        or module == "__main__"
        or getattr(holder, "__dict__", {}).get(name) is not value
    ):
        return None
    return (module, f".{name}")


class Reach:
    """`found` has each place before those of its parts."""

    def __init__(self, function: object, root: Place | None, framework: str) -> None:
        """`root` is the place from which a worker imports the function; None if it is pickled."""
        self.found: dict[Place, Found] = {}
        self.files: dict[str, str] = {}  # of the modules in `found`, by name
        self.names: set[str] = set()  # that the code uses
        self.packages = {framework}
        # For each name under which the code keeps state of its own, the functions that do so.
        self.writers: dict[str, set[types.CodeType]] = collections.defaultdict(set)
        # The package under test is the user's own, even if it is installed.
        self._own = root[0].partition(".")[0] if root else ""
        self._followed: set[str] = set()
        self._seen: set[tuple[int, Place | None]] = set()
        self._holders: list[_Holder] = []
        self._waiting: collections.deque[tuple[Any, Place | None, bool]] = collections.deque()
        self._add(function, root, False)
        self._exhaust()
        for place, value in list(self._planted()):
            self._add(value, place, False)
        self._exhaust()

    def uses_torch_compile(self) -> bool:
        modules = (str(_namespace(holder.value).get("__name__")) for holder in self._holders)
        return "compile" in self.names or any(x.startswith("torch._dynamo") for x in modules)

    def is_users(self, value: object) -> bool:
        return self._is_users(_namespace(value))

    def _is_users(self, namespace: Mapping[str, Any]) -> bool:
        installed = _modules.is_installed(_modules.file_of(namespace))
        return not _is_closed(namespace) and (not installed or _package(namespace) == self._own)

    def _add(self, value: object, place: Place | None, in_library: bool) -> None:
        if place and place not in self.found:
            self.found[place] = Found(value, in_library)
            self.files.setdefault(place[0], _modules.file_of(attributes(sys.modules[place[0]])))
        elif place:
            return
        if not (places.is_atom(value) or places.is_array(value) or is_mock(value)):
            self._waiting.append((value, place, in_library))

    def _exhaust(self) -> None:
        """Code brings names, names bring attributes, and attributes bring more code."""
        while self._waiting:
            while self._waiting:
                self._enter(*self._waiting.popleft())
            for holder in self._holders:
                self._add_attributes(holder)

    def _enter(self, value: Any, place: Place | None, in_library: bool) -> None:
        if value is Absent:
            return
        namespace, home = _namespace(value), _home(value)
        self.packages.add(_package(namespace))
        if not in_library and is_a(value, (types.ModuleType, type, types.FunctionType)):
            self._followed.add(_package(namespace))
        if home and home != place:
            owner = attributes(sys.modules[home[0]]) if len(home) > 1 else namespace
            if len(home) == 1 or self._is_entered(owner):
                self._add(value, home, not self._is_users(owner))
            return
        # Once for each global that leads to it, since each of them may have been replaced.
        if (key := (id(value), place and place[:2])) in self._seen:
            return
        self._seen.add(key)
        self._holders.append(_Holder(value, place, in_library))
        entered = self._is_entered(namespace)
        is_function = is_a(value, types.FunctionType)
        for step, item in places.items(value).items():
            inner = place and (*place, step)
            if not is_function:
                if not places.is_atom(item):  # the container's description has those
                    self._add(item, inner, in_library)
            elif entered:
                self._add(item, inner, not self._is_users(namespace))
            # A library's decorator holds the user's function among state of its own.
            elif is_a(item, types.FunctionType) and self.is_users(item):
                self._add(item, inner, in_library)
        if is_function and entered:
            self._enter_code(value, pickled=place is None)
        elif entered and not is_a(value, types.ModuleType):
            for kind in value.__bases__ if is_a(value, type) else [type(value)]:
                self._add(kind, None, in_library)

    def _is_entered(self, namespace: Mapping[str, Any]) -> bool:
        followed = _package(namespace) in self._followed and not _is_closed(namespace)
        return followed or self._is_users(namespace)

    def _enter_code(self, function: Any, pickled: bool) -> None:
        namespace, names = function.__globals__, bytecode.names_in(function.__code__)
        in_library = not self._is_users(namespace)
        for code in bytecode.codes(function.__code__):
            self.names |= {x for x in code.co_consts if isinstance(x, str) and x.isidentifier()}
            if code.co_name not in ("__init__", "__post_init__"):
                for name in bytecode.kept_by(code):
                    self.writers[name].add(code)
            for name in bytecode.imported_by(code, namespace):
                self._add(sys.modules[name], (name,), in_library)
        self.names |= {*names, function.__name__}
        # A pickle refers to a method by its class, which the worker imports.
        owner, is_method, _ = function.__qualname__.partition(".")
        if pickled and is_method and is_a(namespace.get(owner), type):
            self._add(namespace[owner], None, in_library)
        # A pickle holds a copy of the globals that the function names.
        module = None if pickled else _module_place(namespace)
        if names & _BY_COMPUTED_NAME and module and not in_library:
            names |= namespace.keys()
        # pytest adds globals such as @pytest_ar to the modules whose asserts it rewrites.
        for name in sorted(x for x in names if x.isidentifier() and x[:2] != "__"):
            if name in namespace or (module and not in_library):
                place = module and (*module, f".{name}")
                self._add(namespace.get(name, Absent), place, in_library)

    def _add_attributes(self, holder: _Holder) -> None:
        value, place = holder.value, holder.place
        namespace = _namespace(value)
        entered = self._is_entered(namespace)
        is_module = is_a(value, types.ModuleType)
        is_defined_here = is_module or is_a(value, type)
        in_library = not self._is_users(namespace) if is_defined_here else holder.in_library
        for name, part in attributes(value).items():
            if name in holder.visited or not self._counts(value, name, part, entered):
                continue
            holder.visited.add(name)
            if is_a(part, functools.cached_property) and is_a(part.func, types.FunctionType):
                self.writers[name].add(part.func.__code__)
            inner = place and (*place, f".{name}")
            # A package gets a module as an attribute whenever any code imports that.
            if is_module and part is sys.modules.get(f"{namespace.get('__name__')}.{name}", Absent):
                inner = None
            self._add(part, inner, in_library)

    def _counts(self, value: Any, name: str, part: object, entered: bool) -> bool:
        """Whether an attribute can bear on what the function does."""
        if not isinstance(name, str):
            return False
        named = name in self.names and name[:2] != "__"
        if is_a(value, types.ModuleType) or (is_a(value, type) and not entered):
            # The rest is the state of a library, such as sys.stdout and sys.path.
            fixed = places.is_atom(part) or callable(part) or is_a(part, types.ModuleType)
            return named and (entered or fixed)
        if is_a(value, types.FunctionType) and not entered:
            return name in ("__wrapped__", "__attncheck__")
        if name == "__code__":
            return _is_compiled_plainly(_namespace(value))
        if name in WRAPPED or name in _SETTINGS:
            return True
        if entered:
            return named or name[0] != "_" or (name[:2] == "__" and is_a(part, types.FunctionType))
        return name[0] != "_" and _holds_settings(value)

    def _planted(self) -> Iterator[tuple[Place, object]]:
        """The mocks and the user's functions in the libraries that the function uses."""
        for name, module in list(sys.modules.items()):
            package = name.partition(".")[0]
            if package not in self.packages or not is_a(module, types.ModuleType):
                continue
            namespace = attributes(module)
            if package not in _FRAMEWORKS and (_is_closed(namespace) or self._is_users(namespace)):
                continue
            for key, value in namespace.items():
                if self.is_planted(value):
                    yield (name, f".{key}"), value
                elif is_a(value, type) and value.__module__ == name:
                    for inner, part in list(vars(value).items()):
                        if self.is_planted(part):
                            yield (name, f".{key}", f".{inner}"), part

    def is_planted(self, value: Any) -> bool:
        """Whether it is a mock or a function of the user's, which no library holds by itself."""
        if not is_a(value, types.FunctionType):
            return callable(value) and is_mock(value)
        # Libraries generate functions that have no file.
        written = "__file__" in value.__globals__ or _package(value.__globals__) == "__main__"
        return is_mock(value) or (written and self.is_users(value))


def _holds_settings(value: object) -> bool:
    """For an object of a library: true of a triton.Config, not of a logger or a compiled kernel."""
    if _modules.is_standard(_modules.file_of(_namespace(value))):
        return type(value).__name__ in ("SimpleNamespace", "Namespace")
    return not is_wrapper(value) or "_modules" in attributes(value)


def _is_compiled_plainly(namespace: Mapping[str, Any]) -> bool:
    """pytest rewrites the asserts of test modules, so their code differs from a plain import's."""
    return type(namespace.get("__loader__")) is importlib.machinery.SourceFileLoader
