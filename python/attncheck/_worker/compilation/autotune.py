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


def _launch_as_in_tuning(autotuner: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Tuning launches on the real buffers, and undoes only what the kernel tells it to.

    So a kernel that adds to its output, without `reset_to_zero`, is wrong on a user's first call.
    """
    (config,) = autotuner.configs
    autotuner.nargs = dict(zip(autotuner.arg_names, args, strict=False))
    with mock.patch.dict(vars(autotuner), do_bench=lambda launch, **_: launch()):
        autotuner._bench(*args, config=config, **kwargs)
    autotuner.pre_hook({**autotuner.nargs, **kwargs, **config.all_kwargs()}, reset_only=True)


@contextlib.contextmanager
def held(number: int, chosen: dict[str, Choice], tuned: bool = False) -> Iterator[None]:
    """Each autotuned kernel runs that one of its pruned configurations, counted round and round.

    If the device cannot run it, the next one runs. `chosen` gets the choices by kernel name.
    With `tuned`, the buffers are first left as tuning would leave them.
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
                    if tuned and len(pruned) > 1:
                        _launch_as_in_tuning(self, args, kwargs)
                    return run(self, *args, **kwargs)
                except Exception as error:
                    if type(error).__name__ not in _CANNOT_RUN or step == len(pruned) - 1:
                        raise
        finally:
            self.configs = configs

    with mock.patch.object(autotuner, "run", run_one):
        yield
