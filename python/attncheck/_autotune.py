"""Holds Triton's autotuner to one configuration, which saves compiling all the others."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

from attncheck._declare import UsageError


def hold() -> None:
    """From now on, each autotuned kernel runs the first configuration that its pruning leaves."""
    if not importlib.util.find_spec("triton"):
        raise UsageError("autotune is Triton's, and Triton is not installed")
    autotuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    run = getattr(autotuner.run, "__wrapped__", autotuner.run)

    @functools.wraps(run)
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
