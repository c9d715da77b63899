"""What the worker does about kernels that compile."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

from attncheck._declare import UsageError
from attncheck._worker.compilation import autotune


def amend(declaration: dict[str, Any], declared: Mapping[str, str]) -> None:
    """Adds to the message in which the worker declares its kernel. Raises UsageError."""
    if declared.get("autotune") == "False":
        if not importlib.util.find_spec("triton"):
            raise UsageError("autotune is Triton's, and Triton is not installed")
        declaration["versions"]["autotune"] = "first configuration"


@contextlib.contextmanager
def around(request: Mapping[str, Any], declared: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Encloses one call. What the dict holds afterwards joins the reply, also that of a failure."""
    with autotune.held() if declared.get("autotune") == "False" else contextlib.nullcontext():
        yield {}
