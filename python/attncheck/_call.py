"""Runs one call of the runner on a function, and says what became of it."""

from __future__ import annotations

import itertools
import mmap
import os
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from attncheck._binding import Binding
from attncheck._declare import Unsupported
from attncheck._frameworks import Framework, NoBackward, Tensor

Message = dict[str, Any]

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
# Nobody refuses a case by raising one of these.
_SLIPS = (NameError, AttributeError, SyntaxError)
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp32"}
_PACKAGE = os.path.dirname(__file__) + os.sep
_FRAMES_SHOWN = 12


class BadResult(Exception):
    """The function returned, but not what the operator gives."""


def user_traceback(error: BaseException) -> str:
    """The traceback, without attncheck's own frames."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_PACKAGE, "<frozen importlib"))
    ]
    lines = traceback.format_list(frames[-_FRAMES_SHOWN:])
    return "".join([*lines, *traceback.format_exception_only(error)]).rstrip()[-8000:]


def _reason(error: BaseException) -> str:
    if isinstance(error, (Unsupported, NoBackward, BadResult)):
        return str(error)
    # A bare assert has only its source to say why.
    text = str(error).strip() or traceback.extract_tb(error.__traceback__)[-1].line
    return f"{type(error).__name__}: {text}"[:2000]


class Server:
    """A function, bound to an operator and a framework."""

    def __init__(
        self,
        function: Callable[..., Any],
        operator: Mapping[str, Any],
        declared: Mapping[str, str],
        arrays: Framework,
        is_adapter: bool,
    ) -> None:
        self._binding = Binding(function, operator, declared)
        self._operator = operator
        self._declared = declared
        self._arrays = arrays
        self._is_adapter = is_adapter
        self._autocast = declared.get("autocast") == "True"
        arrays.prepare(self._autocast)

    def declaration(self) -> Message:
        declared, arrays = self._declared, self._arrays
        domain = [f"{name}={','.join(values)}" for name, values in self._binding.allowed.items()]
        if "dtypes" in declared:
            domain.append("dtype=" + declared["dtypes"])
        conventions = [
            f"{key}={declared[key]}" for key in ("lse_base", "lse_empty") if key in declared
        ]
        if declared.get("lse", "False") == "False":
            conventions.append("lse=none")
        compiles = not {"jax", "triton", "torch._dynamo"}.isdisjoint(sys.modules)
        has_domain = "domain" in declared
        notes = [*arrays.notes, "writes around the outputs and buffers that it allocates itself"]
        if arrays.device == "cuda":
            notes.append("reruns beside another stream's work")
        return {
            "status": "ok",
            "op": self._operator["name"],
            "device": arrays.device,
            "device_name": arrays.device_name,
            "versions": arrays.versions(),
            "domain": " ".join([*domain, *arrays.domain, declared.get("domain", "")]),
            "conventions": " ".join(conventions),
            **{
                key: declared.get(key, "")
                for key in ("profile", "layout", "deterministic", "batch_invariant")
            },
            "backward": arrays.has_autograd and declared.get("backward") != "False",
            "may_lack_backward": "backward" not in declared,
            "declares_limits": has_domain,
            "guards_domain": declared.get("guards_domain", str(not has_domain)) == "True",
            "allocates": True,
            "compiles": declared.get("compiles", str(compiles)) == "True",
            "max_workers": int(declared.get("workers", 4 if arrays.device == "cuda" else 8)),
            "is_function": not self._is_adapter,
            "parameters": self._binding.options,
            "notes": notes,
        }

    def answer(self, request: Message, file: int) -> Message:
        # The holes of a sparse file must stay untouched, or they would take memory.
        flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if len(request["extents"]) == 1 else 0)
        call = _Call(request)
        try:
            self._arrays.upload(request, mmap.mmap(file, request["bytes"], flags))
            reply = self._run(call)
        except Exception as error:
            reply = self._failure(error, call.in_function)
        # The frames of an exception hold tensors, so these go only now.
        if reply["status"] != "fault":
            self._arrays.release()
        return reply

    def _failure(self, error: Exception, in_function: bool) -> Message:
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
        elif _DEVICE_ERROR.search(message):
            status = "error"
        else:
            status = "exception" if in_function and not isinstance(error, _SLIPS) else "error"
        reply = {"status": status, "message": message}
        if not isinstance(error, (BadResult, Unsupported)) and not fault:
            reply["traceback"] = user_traceback(error)
        return reply

    def _run(self, call: _Call) -> Message:
        arrays, tensors = self._arrays, call.tensors
        options = self._binding.arguments(call.request["options"])
        inputs = {name: arrays.tensor(tensors[name]) for name in self._operator["inputs"]}
        gradients = [t for t in tensors.values() if t["of"] and not t["input"]]
        upstream = [t for t in tensors.values() if t["of"] and t["input"]]
        output = tensors[self._operator["output"]]
        reply: Message = {"status": "ok", "dtypes": {}}

        def function(values: Mapping[str, Any]) -> tuple[Any, Any]:
            result = self._binding.call({**values, **options})
            first, second = (
                [*result, None, None][:2] if isinstance(result, (tuple, list)) else (result, None)
            )
            call.in_function = False
            self._require_fit(first, output)
            call.in_function = True
            return first, second if arrays.is_tensor(second) else None

        def store(spec: Tensor, value: Any) -> None:
            self._require_fit(value, spec)
            reply["dtypes"][spec["name"]] = _DTYPES[arrays.dtype(value)]
            arrays.store(spec, value)

        with arrays.poisoned():
            call.in_function = True
            result, second, backward = arrays.forward(
                function,
                inputs,
                [t["of"] for t in gradients],
                call.dtype if self._autocast else None,
            )
            call.in_function = False
            store(output, result)
            self._store_statistic(call, second, reply)
            if gradients:
                arriving = self._upstream(upstream[0], reply["dtypes"][output["name"]])
                for spec, value in zip(
                    gradients, self._backward(backward, arriving, call, reply), strict=False
                ):
                    store(spec, value)
        arrays.download()
        return reply

    def _upstream(self, spec: Tensor, output_dtype: str) -> Any:
        if output_dtype not in (spec["dtype"], "fp32"):
            raise Unsupported("autograd gives a kernel the gradient in the dtype of its output")
        return self._arrays.tensor(spec)

    def _backward(
        self, backward: Callable[[Any], list[Any]], arriving: Any, call: _Call, reply: Message
    ) -> list[Any]:
        """The gradients. A refusal leaves none, and the verdict on the forward pass stands."""
        call.in_function = True
        try:
            values = backward(arriving)
        except Exception as error:
            absent = isinstance(error, (NoBackward, NotImplementedError))
            promised = self._declared.get("backward") == "True" or (
                not absent and "domain" in self._declared
            )
            failure = self._failure(error, in_function=True)
            if failure["status"] == "unsupported" or (
                failure["status"] == "exception" and not promised
            ):
                reply.update(backward_refusal=failure["message"], forward_only=absent)
            else:
                reply.update(failure)
                if absent:
                    reply["status"] = "error"
            values = []
        call.in_function = False
        return values

    def _store_statistic(self, call: _Call, value: Any, reply: Message) -> None:
        """Stores the second result where it is the declared LSE, else reports if it may be one."""
        spec = call.tensors.get(self._operator.get("statistic", ""))
        output = call.tensors[self._operator["output"]]
        sizes = dict(zip(output["axes"], output["shape"], strict=True))
        axes = self._declared.get("lse")
        if value is not None and len(value.shape) == 4 and value.shape[3] == 1:
            value = value[..., 0]  # as keepdim=True leaves it
        if spec and axes:
            self._require_fit(value, {**spec, "axes": axes, "shape": [sizes[x] for x in axes]})
            reply["dtypes"][spec["name"]] = _DTYPES[self._arrays.dtype(value)]
            self._arrays.store(
                spec, self._arrays.permute(value, [axes.index(x) for x in spec["axes"]])
            )
        elif value is not None and axes is None:
            for order in itertools.permutations("bht"):
                if list(value.shape) == [sizes[x] for x in order]:
                    reply.setdefault("lse", "".join(order))

    def _require_fit(self, value: Any, spec: Tensor) -> None:
        name = spec["name"]
        if not self._arrays.is_tensor(value):
            kind = "None" if value is None else f"a {type(value).__name__}"
            raise BadResult(
                f"it returned {kind} for {name}, where a tensor of {self._arrays.name} belongs"
            )
        if list(value.shape) != spec["shape"]:
            raise BadResult(
                f"{name} has the shape {list(value.shape)}, "
                f"and should have [{', '.join(spec['axes'])}] = {spec['shape']}"
            )
        if self._arrays.dtype(value) not in _DTYPES:
            raise BadResult(f"{name} has the dtype {self._arrays.dtype(value)}")


class _Call:
    def __init__(self, request: Message) -> None:
        self.request = request
        self.tensors: dict[str, Tensor] = {t["name"]: t for t in request["tensors"]}
        self.dtype: str = request["case"].partition(" dtype=")[2].split()[0]
        # Only what the function itself raises can be a refusal.
        self.in_function = False
