"""Takes the place of Triton's autotuner: a call runs the configuration that its case names."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any, TypedDict
from unittest import mock

# The errors on which Triton's autotuner passes over a configuration.
_CANNOT_RUN = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


class Choice(TypedDict):
    text: str
    of: int  # how many the kernel's pruning left


def _text(config: Any) -> str:
    return " ".join(f"{key}={value}" for key, value in config.all_kwargs().items())


@contextlib.contextmanager
def held(number: int, chosen: dict[str, Choice]) -> Iterator[None]:
    """Each autotuned kernel runs that one of its pruned configurations, counted round and round.

    If the device cannot run it, the next one runs. `chosen` gets the choices by kernel name.
    """
    autotuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    run = autotuner.run

    def run_one(self: Any, *args: Any, **kwargs: Any) -> Any:
        configs = self.configs
        if len(configs) == 1:
            return run(self, *args, **kwargs)
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        pruned = list(self.prune_configs(kwargs))
        try:
            for step in range(len(pruned)):
                # With one configuration, Triton neither times it nor keeps a record of its choice.
                self.configs = [pruned[(number + step) % len(pruned)]]
                chosen[self.base_fn.__name__] = {"text": _text(self.configs[0]), "of": len(pruned)}
                try:
                    return run(self, *args, **kwargs)
                except Exception as error:
                    if type(error).__name__ not in _CANNOT_RUN or step == len(pruned) - 1:
                        raise
        finally:
            self.configs = configs

    with mock.patch.object(autotuner, "run", run_one):
        yield
