"""Runs one call of the runner on a function, and says what became of it."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import mmap
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from attncheck._binding import BadResult, Binding, ambiguity
from attncheck._declare import Unavailable, Unsupported, UsageError
from attncheck._states.translation import Translation
from attncheck._worker import compilation, exceptions
from attncheck._worker.arguments import Arguments
from attncheck._worker.exceptions import user_traceback
from attncheck._worker.expressible import Expressible
from attncheck._worker.frameworks import Backward, Framework, NoBackward
from attncheck._worker.graph import Graph
from attncheck._worker.layout import Shapes
from attncheck._worker.results import Results
from attncheck._worker.stopwatch import Forwarded, Stopwatch

Message = dict[str, Any]

_LONGEST_REASON = 2000  # characters: a compiler's error may quote a whole kernel
_OUT_OF_MEMORY = re.compile(
    r"out of memory|RESOURCE_EXHAUSTED|_ALLOC_FAILED|ALLOCATION_FAILED|can't allocate memory", re.I
)
# How PyTorch, Triton, XLA and NVIDIA's libraries word what a launch or the device reported.
_DEVICE_ERROR = re.compile(
    r"CUDA (driver |runtime )?error|Triton Error \[CUDA\]|CUDA_ERROR_|cudaError|_EXECUTION_FAILED"
    r"|illegal (memory access|instruction)|misaligned address|invalid configuration argument"
    r"|device-side assert|unspecified launch failure|too many resources requested for launch",
    re.I,
)


def _reason(error: BaseException) -> str:
    if isinstance(error, (Unsupported, NoBackward, BadResult)):
        return str(error)
    # A bare assert has only its source to say why.
    text = str(error).strip() or traceback.extract_tb(error.__traceback__)[-1].line
    return f"{type(error).__name__}: {text}"[:_LONGEST_REASON]


def _is_bug(error: Exception) -> bool:
    """These types mean a bug. One on None may only mean that it needs an optional tensor."""
    if isinstance(error, AttributeError):
        return "'NoneType' object" not in str(error)
    return isinstance(error, (NameError, SyntaxError, BadResult))


class Server:
    """A function, bound to an operator and a framework."""

    def __init__(
        self, binding: Binding, keys: list[str], arrays: Framework, setup: Message
    ) -> None:
        """`keys` are those that the user has declared. Raises UsageError."""
        self._binding = binding
        self._declared = declared = binding.declared
        self._keys = keys
        self._shapes = Shapes(binding.operator, declared)
        self._expressible = Expressible(binding, self._shapes.inputs)
        self._output = binding.operator.outputs[0]
        buffer = binding.bound.get(self._output)
        if buffer and buffer.default is not None and not arrays.sees_memory:
            raise UsageError(f"it needs {buffer.name}, and an array of {arrays.name} is immutable")
        self._given = [self._output] if buffer and arrays.sees_memory else []
        self._mapped: dict[int, mmap.mmap] = {}  # by inode, the files that the runner keeps
        self._graph: Graph  # the last that was captured
        self._arrays = arrays
        self._setup = setup
        self._autocast = declared.get("autocast") == "True"
        # Only what the function itself raises can be a refusal.
        self._in_function = False
        arrays.prepare(self._autocast)

    def declaration(self) -> Message:
        declared, arrays = self._declared, self._arrays
        domain = list(self._expressible.conditions)
        if "dtypes" in declared:
            domain.append("dtype=" + declared["dtypes"])
        conventions = [
            f"{key}={declared[key]}" for key in ("lse_base", "lse_empty") if key in declared
        ]
        if declared.get("lse", "False") == "False":
            conventions.append("lse=none")
        compiles = not {"jax", "triton", "torch._dynamo"}.isdisjoint(sys.modules)
        has_domain = "domain" in declared
        packages = filter(None, declared.get("packages", "").split(","))
        versions = arrays.versions() | {name: importlib.metadata.version(name) for name in packages}
        declaration = {
            "status": "ok",
            "op": self._binding.operator.name,
            "device": arrays.device,
            "device_name": arrays.device_name,
            "versions": versions,
            "domain": " ".join([*domain, *arrays.domain, declared.get("domain", "")]),
            "expressible": " ".join(self._expressible.conditions),
            "options": " ".join(self._expressible.options),
            "conventions": " ".join(conventions),
            "layout": self._shapes.inputs.order,
            **{
                key: declared.get(key, "")
                for key in ("profile", "deterministic", "batch_invariant", "bit_equal")
            },
            "has_backward": arrays.has_autograd and declared.get("backward") != "False",
            "may_lack_backward": "backward" not in declared,
            "declares_limits": has_domain,
            "guards_domain": declared.get("guards_domain", str(not has_domain)) == "True",
            "declares_dtypes": "dtypes" in declared,
            "allocates": True,
            "given_outputs": " ".join(self._given),
            "sees_memory": arrays.sees_memory,
            "captures": arrays.captures,
            "compiles": declared.get("compiles", str(compiles)) == "True",
            "max_workers": int(declared.get("workers", arrays.most_workers())),
            "is_function": not self._setup["adapter"],
            "parameters": self._expressible.told,
            "declared": self._keys,
            "notes": list(self._notes()),
        }
        compilation.amend(declaration, declared)
        return declaration

    def _notes(self) -> Iterator[str]:
        """What is not checked."""
        binding = self._binding
        yield from self._arrays.notes
        yield "writes around the outputs and buffers that it allocates itself"
        if self._arrays.device == "cuda":
            yield "reruns beside another stream's work"
        if binding.stacked:
            yield f"calls with {binding.spelling(binding.stacked[0])} rewritten at the same address"
        yield from binding.serving.notes
        if isinstance(binding.function, Translation):
            yield from binding.function.notes
        if binding.never_passed:
            yield "parameters never passed: " + ", ".join(binding.never_passed)
        yield from (f"{x}, which {ambiguity(x)}" for x in binding.never_passed if ambiguity(x))

    def _map(self, request: Message, file: int) -> mmap.mmap:
        if not request["kept"]:
            # The holes of a sparse file must stay untouched, or they would take memory.
            populate = mmap.MAP_POPULATE if len(request["extents"]) == 1 else 0
            return mmap.mmap(file, request["bytes"], mmap.MAP_SHARED | populate)
        inode = os.fstat(file).st_ino
        if inode not in self._mapped:
            self._mapped[inode] = mmap.mmap(file, request["kept"])
        return self._mapped[inode]

    def answer(self, request: Message, file: int) -> Message:
        self._in_function = False
        added: Message = {}
        try:
            with compilation.around(request, self._declared) as added:
                reply = self._run(request, self._map(request, file))
        except Exception as error:
            reply = self._failure(error)
        # The frames of an exception hold tensors, so these go only now.
        if reply["status"] != "fault":
            self._arrays.release()
        return reply | added

    def _failure(self, error: Exception, in_backward: bool = False) -> Message:
        message = _reason(error)
        fault = self._arrays.pending_error()
        if fault and self._arrays.pending_error():
            status, message = "fault", fault if fault in message else f"{fault}\n{message}"
        elif isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(message):
            status = "out_of_memory"
        elif fault:
            status, message = "error", f"{fault}\n{message}"
        elif isinstance(error, Unsupported):
            status = "unsupported"
        elif isinstance(error, Unavailable):
            return {"status": "environment", "message": str(error)}
        elif _DEVICE_ERROR.search(message) or isinstance(error, BadResult):
            status = "error"
        elif not self._in_function:
            return {"status": "internal", "message": "".join(traceback.format_exception(error))}
        elif _is_bug(error):
            status = "error"
        elif (refusals := self._declared.get("refusals")) and re.search(refusals, message):
            status, message = "unsupported", message.partition(": ")[2]
        elif isinstance(error, (ImportError, OSError)):
            status, message = "environment", user_traceback(error)
        else:
            status = "exception"
        reply: Message = {"status": status, "message": message}
        if not isinstance(error, (BadResult, Unsupported, NoBackward)) and not fault:
            reply["traceback"] = user_traceback(error)
        if status == "exception":
            reply |= exceptions.describe(error, in_backward)
            reply["absent"] |= isinstance(error, NoBackward)
        return reply

    def _run(self, request: Message, memory: mmap.mmap) -> Message:
        arrays, operator = self._arrays, self._binding.operator
        if "inexpressible" in request:
            raise Unsupported(f"it takes {request['inexpressible']} only")
        arrays.upload(request, memory)
        arguments = Arguments(self._binding, self._expressible, self._shapes, arrays, memory)
        values = arguments.values()
        results = Results(self._binding, arguments.tensors, arrays)
        reply: Message = {"status": "ok"}

        def function(leaves: Mapping[str, Any]) -> tuple[list[Any], Any]:
            given = {**values, **leaves}
            if leaves and given.get(self._output) is not None:  # a repeat starts a new graph
                given[self._output] = given[self._output].detach()
            if request["graph"] == "replay":
                result = self._graph.replay(given)
            else:
                result = self._binding.call(arguments.by_parameter(given))
            return results.split(result, given.get(self._output))

        # The first tensor of a stack stands for all of it.
        stacked = self._binding.stacked
        holders = [stacked[0] if x["of"] in stacked else x["of"] for x in results.gradients]
        wanted = {name: values[name] for name in holders}

        def by_tensor(gradients: list[Any]) -> list[Any]:
            found = dict(zip(wanted, gradients, strict=True))
            if stacked and (whole := found.get(stacked[0])) is not None:
                parts = [arguments.tensors[name] for name in stacked]
                found |= {x: self._shapes.unstack(whole, parts, i) for i, x in enumerate(stacked)}
            return [found[spec["of"]] for spec in results.gradients]

        def forward() -> Forwarded:
            return arrays.forward(function, wanted, request["dtype"] if self._autocast else None)

        timing, method = request.get("timing"), self._setup["timing_method"]
        watch = Stopwatch(arrays, forward, timing, method) if timing else None
        if isinstance(self._binding.function, Translation):
            self._binding.function.omits_buffers = arguments.seed % 2 == 1 and not timing
        if request["graph"] == "capture":
            call = functools.partial(self._binding.call, arguments.by_parameter(values))
            autocast = request["dtype"] if self._autocast else None
            arrays.forward(lambda _: self._capture(call, values), {}, autocast)
            return reply
        if arguments.is_random:
            arrays.seed(arguments.seed)
        # A stopwatch poisons what each repeat leaves, outside the time.
        with contextlib.nullcontext() if watch or request["dry"] else arrays.poisoned():
            self._in_function = True
            outputs, second, backward = watch.forward() if watch else forward()
            self._in_function = False
            results.store(results.outputs, outputs)
            if operator.with_role("statistic"):
                reply |= results.store_statistic(second)
            del outputs, second
            if results.gradients:
                results.require_upstream_dtype(results.outputs[0])
                reply |= self._backward(backward, by_tensor, results, request["case"])
        if not request["dry"]:
            arrays.download()
        return reply | {"dtypes": results.dtypes} | ({"timing": watch.times} if watch else {})

    def _capture(self, call: Callable[[], Any], values: Mapping[str, Any]) -> tuple[list[Any], Any]:
        self._graph = Graph(self._arrays, call, values)
        return [], None

    def _backward(
        self, backward: Backward, by_tensor: Backward, results: Results, case: str
    ) -> Message:
        """Stores the gradients. After an exception, the runner can still judge the outputs."""
        self._in_function = True
        try:
            gradients = backward(results.upstream())
        except Exception as error:
            # An output need not depend on the few inputs that want a gradient, which then is 0.
            some = " grad=" in case and self._declared.get("backward") == "True"
            if not (isinstance(error, NoBackward) and some):
                failure = self._failure(error, in_backward=True)
                stands = failure["status"] in ("unsupported", "exception")
                return {"backward": failure} if stands else failure
            gradients = error.zeros
        self._in_function = False
        results.store(results.gradients, by_tensor(gradients))
        return {}
