"""What the adapters of serving libraries share."""

from __future__ import annotations

import importlib
import os
from typing import Any

from attncheck._declare import Unavailable


def library_module(name: str, device: str, *, is_triton: bool = False) -> Any:
    """Raises Unavailable. Triton's kernels also run in its interpreter."""
    if device != "cuda" and not (is_triton and os.environ.get("TRITON_INTERPRET") == "1"):
        raise Unavailable("it needs a GPU" + ", or TRITON_INTERPRET=1" * is_triton)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise Unavailable(f"it needs {name}, and there is no module {error.name}") from None
