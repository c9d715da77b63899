"""What the worker does about kernels that compile. docs/compiling.md gives the user's view.

A dry call runs the function's Python, but compiles and launches nothing. Its reply names the
pieces of code that a real call would need. A later request has them compiled, on many cores.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from attncheck._declare import UsageError
from attncheck._worker.compilation import autotune, flashinfer_jit, triton_jit


def amend(declaration: dict[str, Any], declared: Mapping[str, str]) -> None:
    """Adds to the message in which the worker declares its kernel. Raises UsageError."""
    if flashinfer_jit.is_imported():
        declaration["compiles"] = declared.get("compiles") != "False"
        version = getattr(sys.modules.get("flashinfer"), "__version__", "unknown")
        declaration["versions"]["flashinfer"] = version
    if declared.get("autotune") == "False":
        if not importlib.util.find_spec("triton"):
            raise UsageError("autotune is Triton's, and Triton is not installed")
        declaration["versions"]["autotune"] = "first configuration"


def _may_use_triton() -> bool:
    """On a GPU, a function may import Triton only when it is first called."""
    torch = sys.modules.get("torch")
    on_gpu = torch is not None and torch.cuda.is_initialized()
    return "triton" in sys.modules or (on_gpu and importlib.util.find_spec("triton") is not None)


def _compiler() -> str:
    """What has compiled for the function so far, whether or not it found its code in a cache."""
    if flashinfer_jit.used:
        return "flashinfer"
    if triton_jit.used:
        return triton_jit.used
    dynamo = sys.modules.get("torch._dynamo.utils")
    if dynamo is not None and dynamo.counters["stats"]["unique_graphs"] > 0:
        return "other"
    return "jax" if "jax" in sys.modules else ""


@contextlib.contextmanager
def around(request: Mapping[str, Any], declared: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Encloses one call. What the dict holds afterwards joins the reply, also that of a failure."""
    added: dict[str, Any] = {}
    code: list[str] | None = [] if request.get("dry") else None
    configurations: dict[str, autotune.Choice] = {}
    had_flashinfer = flashinfer_jit.is_imported()
    try:
        with contextlib.ExitStack() as patches:
            if _may_use_triton():
                patches.enter_context(triton_jit.watched(code))
                # A kernel is timed with the configuration that its autotuner picks.
                if declared.get("autotune") == "False":
                    patches.enter_context(autotune.held(0, {}))
                elif "config" in request or not request.get("timing"):
                    number = int(request.get("config", 0))
                    tuned = code is None and not request.get("timing")
                    patches.enter_context(autotune.held(number, configurations, tuned))
            if had_flashinfer:
                patches.enter_context(flashinfer_jit.watched(code, added))
            yield added
    finally:
        # A function that imports it in the middle of a call does so to use it.
        flashinfer_jit.used |= flashinfer_jit.is_imported() and not had_flashinfer
        added["compiler"] = _compiler()
        if configurations:
            added["configurations"] = configurations
        if code is not None:
            added["code"] = code
        if build := request.get("build"):
            triton_jit.build(build["code"], build["cores"])
            flashinfer_jit.build(build["code"], build["cores"])
