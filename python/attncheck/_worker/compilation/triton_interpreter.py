"""Keeps what Triton's interpreter cannot do from counting against a kernel."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any

from attncheck._declare import Unavailable, Unsupported
from attncheck._worker.exceptions import user_traceback


def _raise_if_gap(error: BaseException) -> None:
    while error.__cause__ is not None:  # each Triton function on the way wraps it once
        error = error.__cause__
    file = traceback.extract_tb(error.__traceback__)[-1].filename
    is_its_own = file == sys.modules["triton.runtime.interpreter"].__file__
    if is_its_own and isinstance(error, NotImplementedError):
        raise Unsupported(f"Triton's interpreter lacks something: {error}") from None
    # It keeps a loop's index as a Python int, where the compiler has a tensor.
    wants_tensor = (
        isinstance(error, AttributeError)
        and isinstance(error.obj, int)
        and hasattr(sys.modules["triton.language"].tensor, error.name or "")
    )
    # These may be the kernel's mistakes too, so they allow neither a failure nor a pass.
    if wants_tensor or (is_its_own and isinstance(error, TypeError)):
        raise Unavailable(
            "Triton's interpreter cannot run this kernel, so check it on a GPU:\n"
            + user_traceback(error)
        ) from None


def minding_its_gaps(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the launch of an interpreted function."""

    def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        # It keeps bf16 as NumPy's uint16, and computes with those integers.
        if any(str(getattr(x, "dtype", "")) == "torch.bfloat16" for x in (*args, *kwargs.values())):
            raise Unsupported("Triton's interpreter computes wrongly in bf16")
        try:
            return run(self, *args, **kwargs)
        except sys.modules["triton.runtime.errors"].InterpreterError as error:
            _raise_if_gap(error)
            raise

    return launch
