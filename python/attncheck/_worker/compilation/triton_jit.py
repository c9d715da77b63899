"""Finds which specialisations of Triton kernels a call needs, and compiles them on many cores."""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import importlib
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any
from unittest import mock

from attncheck._worker.compilation.triton_interpreter import minding_its_gaps

# Once a kernel has been launched: "triton", "interpreter", or "other" for a release of Triton
# before 3.5, whose specialisations are not read here.
used = ""
_jobs: dict[str, Callable[[], None]] = {}  # by the name of the code that each compiles


def _compile(source: Any, target: Any, options: Any) -> None:
    triton = sys.modules["triton"]
    kernel = triton.compile(source, target=target, options=vars(options))
    # Each signature also has a launcher, for which Triton runs the C compiler.
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


def _code_of(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Names the specialisation that a launch needs, and keeps the job that would compile it."""
    triton = sys.modules["triton"]
    # JITFunction.run adds these options, and they are part of the key in Triton's cache.
    kwargs["debug"] = kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug
    if hasattr(triton.knobs.compilation, "instrumentation_mode"):
        kwargs["instrumentation_mode"] = triton.knobs.compilation.instrumentation_mode
    device = triton.runtime.driver.active.get_current_device()
    *_, target, backend, binder = kernel.device_caches[device]
    bound, specialisation, options = binder(*args, **kwargs)
    name = hashlib.sha256(f"{kernel.cache_key}{specialisation}{options}".encode()).hexdigest()[:16]
    if name not in _jobs:
        options, *parts = kernel._pack_args(backend, kwargs, bound, specialisation, options)
        _jobs[name] = functools.partial(_compile, kernel.ASTSource(kernel, *parts), target, options)
    return name


@contextlib.contextmanager
def watched(code: list[str] | None) -> Iterator[None]:
    """Notes that Triton is used. With a list, each launch only adds the name of its code to it."""
    global used
    function = importlib.import_module("triton.runtime.jit").JITFunction
    run = function.run

    def run_or_name(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        global used
        used = "triton" if hasattr(self, "_pack_args") else "other"
        if code is None or warmup or used == "other":
            return run(self, *args, grid=grid, warmup=warmup, **kwargs)
        code.append(_code_of(self, args, kwargs))
        return None

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(function, "run", run_or_name))
        if interpreter := sys.modules.get("triton.runtime.interpreter"):
            used = used or "interpreter"
            launch = minding_its_gaps(interpreter)
            patches.enter_context(mock.patch.object(interpreter.InterpretedFunction, "run", launch))
        yield


def _run_job(name: str) -> None:
    # The real call meets the same error, and reports it with the user's traceback.
    with contextlib.suppress(Exception):
        _jobs[name]()


def build(code: list[str], cores: int) -> None:
    """Fills Triton's cache on disk with the code that dry calls of this process have named.

    Triton's front end is Python, so threads would take turns. Forked processes do not, and they
    need no CUDA context. They must not collect garbage, since that could free GPU memory.
    """
    names = [name for name in code if name in _jobs]
    if not names:
        return
    sys.modules["triton"].runtime.cache.triton_key()  # hashes Triton's library, once for all
    fork = multiprocessing.get_context("fork")
    # If the compiler crashes, real calls compile what is left, and one of them shows the crash.
    with (
        contextlib.suppress(BrokenExecutor),
        ProcessPoolExecutor(min(cores, len(names)), fork, gc.disable) as pool,
    ):
        list(pool.map(_run_job, names))
