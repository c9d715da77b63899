"""JAX arrays. They are dense and immutable, so they are copies of the shared memory."""

from __future__ import annotations

import contextlib
import importlib.metadata
from typing import Any

import jax
import numpy as np

from attncheck._declare import Unsupported
from attncheck._frameworks import Backward, Forward, NoBackward, Tensor, choose_device, for_numpy

_CALLS_CACHED = 256  # each new shape leaves an executable behind


class Arrays(for_numpy.Arrays):
    name = "jax"
    has_autograd = True
    domain = ("contiguous=1",)
    notes = ("strides, guard bands and unwritten memory: JAX owns every buffer",)

    def __init__(self, device: str) -> None:
        sees_gpu = device != "host" and jax.default_backend() == "gpu"
        plugins = importlib.metadata.entry_points(group="jax_plugins")
        self.device = choose_device(device, "JAX", sees_gpu, any("cuda" in p.name for p in plugins))
        self._place = jax.devices("gpu" if self.device == "cuda" else "cpu")[0]
        if self.device == "cuda":
            self.device_name = self._place.device_kind
        self._calls = 0

    def versions(self) -> dict[str, str]:
        return super().versions() | {
            "jax": jax.__version__,
            "jaxlib": importlib.metadata.version("jaxlib"),
        }

    def tensor(self, spec: Tensor) -> Any:
        view = self.view(spec)
        if spec["offset"] or not view.flags.c_contiguous:
            raise Unsupported("a JAX array has no strides or offset")
        return jax.device_put(np.array(view), self._place)

    def generator(self, seed: int) -> Any:
        return jax.random.key(np.uint32(seed))

    def widened(self, index: Any) -> Any:
        return index.astype(int)  # int64 only where jax_enable_x64 is set

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def poisoned(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def release(self) -> None:
        super().release()
        self._calls += 1
        if self._calls % _CALLS_CACHED == 0:
            jax.clear_caches()

    def pending_error(self) -> str:
        if self.device == "cuda":
            try:
                (jax.device_put(np.float32(0), self._place) + 1).block_until_ready()
            except (RuntimeError, ValueError) as error:
                return str(error)
        return ""

    def forward(
        self, function: Forward, wanted: dict[str, Any], autocast: str | None
    ) -> tuple[list[Any], Any, Backward]:
        def of_wanted(*values: Any) -> tuple[list[Any], Any]:
            return function(dict(zip(wanted, values, strict=True)))

        def absent(upstream: list[Any]) -> list[Any]:
            raise NoBackward("no gradient was asked for")

        def backward(upstream: list[Any]) -> list[Any]:
            arriving = [x.astype(o.dtype) for x, o in zip(upstream, outputs, strict=True)]
            with jax.default_device(self._place):
                return list(jax.block_until_ready(pull_back(arriving)))

        with jax.default_device(self._place):
            if not wanted:
                return *function(wanted), absent
            outputs, pull_back, second = jax.vjp(of_wanted, *wanted.values(), has_aux=True)
        return outputs, second, backward
