"""Keeps what Triton's interpreter cannot do from counting against a kernel."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import traceback
from collections.abc import Callable
from typing import Any
from unittest import mock

from attncheck._declare import Unavailable, Unsupported
from attncheck._worker.exceptions import user_traceback


def _no_libdevice(*_args: Any, **_keywords: Any) -> None:
    """Its code runs with the globals of Triton's module, so it can name only built-ins."""
    raise NotImplementedError("libdevice")


def _raise_if_gap(error: BaseException, interpreter: Any) -> None:
    while error.__cause__ is not None:  # each Triton function on the way wraps it once
        error = error.__cause__
    if isinstance(error, Unsupported):
        raise error from None
    is_its_own = traceback.extract_tb(error.__traceback__)[-1].filename in (
        interpreter.__file__,
        __file__,
    )
    if is_its_own and isinstance(error, NotImplementedError):
        raise Unsupported(f"Triton's interpreter lacks something: {error}") from None
    # A built-in says this where the interpreter has not replaced it, as in extra.cuda.
    if isinstance(error, ValueError) and "Did you forget to add @triton.jit" in str(error):
        raise Unsupported("Triton's interpreter lacks a built-in, such as libdevice's") from None
    # It keeps a loop's index as a Python int, where the compiler has a tensor.
    lacks_a_method = isinstance(error, AttributeError) and (
        isinstance(error.obj, interpreter.InterpreterBuilder)
        or (isinstance(error.obj, int) and hasattr(interpreter.tl.tensor, error.name or ""))
    )
    # A call with the wrong arguments is raised in the interpreter's frame too.
    stumbles = is_its_own and isinstance(error, TypeError) and "argument" not in str(error)
    # These may be the kernel's mistakes, so they allow neither a failure nor a pass.
    if lacks_a_method or stumbles:
        raise Unavailable(
            "Triton's interpreter cannot run this kernel. A GPU will show whether the kernel is at "
            f"fault:\n{user_traceback(error)}"
        ) from None


def _make_silent_gaps_raise(interpreter: Any, patches: contextlib.ExitStack) -> None:
    make_handle = interpreter.TensorHandle.__init__

    def handle(self: Any, data: Any, dtype: Any, *args: Any, **kwargs: Any) -> None:
        # It keeps bf16 as NumPy's uint16, and computes with those integers.
        if dtype.scalar.name == "bf16":
            raise Unsupported("Triton's interpreter computes wrongly in bf16")
        make_handle(self, data, dtype, *args, **kwargs)

    patches.enter_context(mock.patch.object(interpreter.TensorHandle, "__init__", handle))
    # These are empty, for the compiler to replace. A kernel may have imported one by name.
    libdevice = importlib.import_module("triton.language.extra.libdevice")
    for stub in filter(inspect.isfunction, vars(libdevice).values()):
        if stub.__module__ == libdevice.__name__:
            patches.callback(setattr, stub, "__code__", stub.__code__)
            stub.__code__ = _no_libdevice.__code__


def minding_its_gaps(interpreter: Any) -> Callable[..., Any]:
    """Gives a launch to take the place of InterpretedFunction.run."""
    run = interpreter.InterpretedFunction.run

    def launch(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as patches:
            _make_silent_gaps_raise(interpreter, patches)
            try:
                return run(*args, **kwargs)
            except interpreter.InterpreterError as error:
                _raise_if_gap(error, interpreter)
                raise

    return launch
