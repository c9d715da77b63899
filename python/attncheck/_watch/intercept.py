"""Puts the observer between a model and its attention functions, and takes it out again."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch

from attncheck._adapters import for_fla, for_flash_attn
from attncheck._binding import Binding, infer_binding
from attncheck._declare import Unavailable, UsageError, declared_by, unknown_name
from attncheck._watch import read_torch, read_transformers
from attncheck._watch.call import Arguments, Call
from attncheck._watch.judge import Judge
from attncheck._watch.observe import Observer, Target
from attncheck._watch.read_function import FunctionReader

Function = Callable[..., Any]

# FlashAttention 2, 3 and 4.
_FLASH_MODULES = ("flash_attn", "flash_attn_interface", "flash_attn.cute")
_FLASH_FUNCTIONS = [
    f"flash_attn_{varlen}{packed}func"
    for varlen in ("", "varlen_")
    for packed in ("", "qkvpacked_", "kvpacked_")
] + ["flash_attn_with_kvcache"]
_FLASH_IN_TRANSFORMERS = ("_flash_fn", "_flash_varlen_fn", "_flash_with_kvcache_fn")
# With autograd, and under inference_mode.
_DISPATCH_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")


def _imported(module: str, name: str) -> Any:
    return vars(sys.modules[module]).get(name) if sys.modules.get(module) else None


def _replace_everywhere(replacement: Callable[[Any], Any]) -> None:
    """In modules, classes, torch.nn.Modules and partials. It gives None for what is to stay."""
    # The collector does not list what gc.freeze has set aside.
    for holder in [*gc.get_objects(), *sys.modules.values()]:
        kind = type(holder)
        if kind is functools.partial and type(holder.func) is FunctionType:
            if new := replacement(holder.func):
                holder.__setstate__((new, holder.args, holder.keywords, vars(holder)))
        elif issubclass(kind, (ModuleType, type, torch.nn.Module)):
            base: Any = type if issubclass(kind, type) else object
            for name, value in list(base.__getattribute__(holder, "__dict__").items()):
                is_static = type(value) is staticmethod
                function = value.__func__ if is_static else value
                if type(function) is FunctionType and (new := replacement(function)):
                    base.__setattr__(holder, name, staticmethod(new) if is_static else new)


def _copy_changes(before: Mapping[str, Any], now: Mapping[str, Any], to: dict[str, Any]) -> None:
    to.update({x: y for x, y in now.items() if x not in before or y is not before[x]})


class Interception(contextlib.ExitStack):
    """A context manager. At its end, every name has its own function again."""

    def __init__(self, observer: Observer, judge: Judge, declared: Mapping[str, str]) -> None:
        super().__init__()
        self._observer, self._judge, self._declared = observer, judge, declared
        self._softmax = judge.operators["softmax_attention"]
        self._call = torch.compiler.disable(observer.call)
        # torch.compile runs this as it traces, and leaves it out of the graph.
        self._note_traced = torch.compiler.assume_constant_result(lambda x: observer.note_traced(x))

    def start(self, functions: Iterable[Function]) -> None:
        """Raises UsageError for a function that cannot be watched."""
        named = {}
        for function in functions:
            if type(function) is not FunctionType:
                raise UsageError(
                    f"watch takes plain functions, and this is a {type(function).__name__}. "
                    "A model needs no naming. For another callable, use seen.wrap(it)"
                )
            named[function] = self._named(function)
        self._watch_functions(dict(self._libraries()) | named)
        self._watch_sdpa()
        if "transformers" in sys.modules:
            self._watch_transformers()

    def wrap(self, function: Function) -> Function:
        return self._wrapper(self._named(function))

    def _wrapper(self, target: Target) -> Function:
        call, note_traced, name = self._call, self._note_traced, target.name

        @functools.wraps(target.function, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                note_traced(name)
                return target.function(*args, **kwargs)
            return call(target, (args, kwargs))

        # A function may keep state in its attributes, and reaches them by its name.
        if type(target.function) is FunctionType:
            own = vars(target.function)
            first = {
                x: y for x, y in own.items() if not x.startswith(("_torchdynamo", "__wrapped"))
            }
            vars(watched).update(first)
            self.callback(_copy_changes, dict(vars(watched)), vars(watched), own)
        return watched

    def _named(self, function: Function) -> Target:
        declared = declared_by(function) | dict(self._declared)
        name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        operators = self._judge.operators
        if "op" not in declared:
            binding = infer_binding(function, operators.values(), declared)
        elif declared["op"] in operators:
            binding = Binding(function, operators[declared["op"]], declared)
        else:
            raise unknown_name("operator", declared["op"], operators)
        read: Callable[[Arguments], Call] = FunctionReader(binding, name)
        if "module" in binding.bound:
            read = functools.partial(read_transformers.interface, self._softmax, name, function)
        self._observer.seen.expect(function, name)
        return Target(name, function, read, inherits_profile="profile" not in declared)

    def _library(self, name: str, op: str, function: Function) -> Target:
        """Its adapter, if it has one, knows its profile and the keywords that it reads."""

        @functools.cache
        def reader() -> FunctionReader:
            model, declared = function, {}
            with contextlib.suppress(Unavailable):
                if name.startswith("fla:"):
                    model = for_fla.adapter(name.removeprefix("fla:"), "cuda")
                    declared = declared_by(model)
                elif name.startswith("flash_attn.cute:"):
                    declared = declared_by(for_flash_attn.adapter("fa4", "cuda"))
            return FunctionReader(Binding(model, self._judge.operators[op], declared), name)

        return Target(name, function, lambda arguments: reader()(arguments))

    def _libraries(self) -> Iterator[tuple[Function, Target]]:
        """Those of the libraries that have been imported."""
        # What transformers has loaded may come from its hub of kernels.
        loader = "transformers.modeling_flash_attention_utils"
        places = [(loader, x, f"transformers:{x}", "") for x in _FLASH_IN_TRANSFORMERS]
        places += [(x, y, f"{x}:{y}", "") for x in _FLASH_MODULES for y in _FLASH_FUNCTIONS]
        places += [("torch.nn.attention.varlen", "varlen_attn", "torch:varlen", "")]
        for adapter, op in self._judge.adapters.items():
            if adapter.startswith("fla:"):
                name = adapter.removeprefix("fla:")
                family = name.removeprefix("chunk_").removeprefix("fused_recurrent_")
                places.append((f"fla.ops.{family}", name, adapter, op))
        for module, name, kernel, op in places:
            if type(function := _imported(module, name)) is FunctionType:
                yield function, self._library(kernel, op or self._softmax.name, function)
        if function := _imported("torch.nn.attention.flex_attention", "flex_attention"):
            yield function, self._flex(function)

    def _flex(self, function: Function) -> Target:
        read = functools.partial(read_torch.flex, self._softmax, function)
        return Target("torch:flex", function, read)

    def _watch_functions(self, targets: dict[Function, Target]) -> None:
        wrappers: dict[Function, Function] = {}

        def replacement(function: Function) -> Function | None:
            target = targets.get(function)
            # What torch.compile has made of one is watched from outside.
            if target is None and (plain := vars(function).get("_torchdynamo_orig_callable")):
                target = targets.get(plain) if type(plain) is FunctionType else None
                if target and target.name == "torch:flex":
                    target = self._flex(function)
                elif target:
                    target = dataclasses.replace(target, function=function, compiled_from=plain)
            if target and function not in wrappers:
                wrappers[function] = self._wrapper(target)
            return wrappers.get(function)

        if targets:
            self.callback(lambda: _replace_everywhere({y: x for x, y in wrappers.items()}.get))
            _replace_everywhere(replacement)

    def _watch_sdpa(self) -> None:
        """In PyTorch's dispatcher, which every caller goes through, under whatever name."""
        overload = torch.ops.aten.scaled_dot_product_attention.default
        function = functools.partial(
            overload._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd
        )
        read = functools.partial(read_torch.sdpa, self._softmax, function)
        target = Target("scaled_dot_product_attention", function, read)
        library = torch.library.Library("aten", "IMPL")
        self.callback(library._destroy)
        kernel = torch.compiler.disable(lambda *a, **k: self._observer.call(target, (a, k)))
        for key in _DISPATCH_KEYS:
            library.impl("scaled_dot_product_attention", kernel, key)

    def _watch_transformers(self) -> None:
        """Its layers ask the interface for their function in every call."""
        modeling = importlib.import_module("transformers.modeling_utils")
        interface: Any = getattr(modeling, "AttentionInterface", None)
        if (original := getattr(interface, "get_interface", None)) is None:
            return

        @functools.cache
        def watched(name: str, function: Function) -> Function:
            # Unlike __module__, a wrapper does not copy its globals.
            home = getattr(function, "__globals__", {}).get("__name__", "")
            is_own = home.startswith("transformers.")
            # These only prepare the call of a kernel, which is checked as it gets it.
            only_prepares = is_own and ("sdpa" in name or "flash" in name)
            read = functools.partial(read_transformers.interface, self._softmax, name, function)
            return self._wrapper(
                Target(f"transformers:{name}", function, None if only_prepares else read)
            )

        note_traced = self._note_traced

        def get_interface(registry: Any, attn_implementation: str, default: Function) -> Any:
            function = original(registry, attn_implementation, default)
            if torch.compiler.is_dynamo_compiling():
                note_traced("transformers")
                return function
            is_eager = function is default
            return watched("eager" if is_eager else attn_implementation, function)

        interface.get_interface = get_interface
        self.callback(setattr, interface, "get_interface", original)
