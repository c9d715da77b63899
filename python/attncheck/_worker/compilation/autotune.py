"""Holds Triton's autotuner to one configuration, which saves compiling all the others."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Within it, each autotuned kernel runs the first configuration that its pruning leaves."""
    autotuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    run = autotuner.run

    def run_first(self: Any, *args: Any, **kwargs: Any) -> Any:
        configs = self.configs
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        # With one configuration, Triton neither times it nor reads or writes its record of choices.
        self.configs = self.prune_configs(kwargs)[:1]
        try:
            return run(self, *args, **kwargs)
        finally:
            self.configs = configs

    autotuner.run = run_first
    try:
        yield
    finally:
        autotuner.run = run
