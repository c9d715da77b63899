"""Finds which of FlashInfer's modules a call needs, and has nvcc build several at once."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

_CORE = "flashinfer.jit.core"
_CORES_FOR_A_MODULE = 4  # ninja compiles its files side by side, one for each kind of mask

used = False
_jobs: dict[str, Callable[[], object]] = {}  # by the name of the module that each builds


class _NotBuilt(Exception):
    """Ends a dry call, which cannot go on without the module."""


def is_imported() -> bool:
    return _CORE in sys.modules


@contextlib.contextmanager
def watched(code: list[str] | None, added: dict[str, Any]) -> Iterator[None]:
    """Notes that a module is used. With a list, the call only adds the module's name to it."""
    spec = sys.modules[_CORE].JitSpec
    build_and_load = spec.build_and_load

    def load_or_name(self: Any) -> Any:
        global used
        used = True
        if code is None:
            return build_and_load(self)
        _jobs[self.name] = functools.partial(build_and_load, self)
        code.append(self.name)
        added.update(status="ok", backward={"status": "ok"})
        raise _NotBuilt

    with mock.patch.object(spec, "build_and_load", load_or_name):
        yield


def build(code: list[str], cores: int) -> None:
    """Builds the modules that dry calls of this process have named. Real calls report errors."""
    with ThreadPoolExecutor(max(cores // _CORES_FOR_A_MODULE, 1)) as pool:
        for name in code:
            if name in _jobs:
                pool.submit(_jobs[name])
