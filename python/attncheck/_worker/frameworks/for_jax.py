"""JAX arrays. They are dense and immutable, so they are copies of the shared memory."""

from __future__ import annotations

import contextlib
import importlib.metadata
import mmap
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from attncheck._declare import Unsupported
from attncheck._worker.frameworks import (
    Backward,
    Forward,
    Framework,
    Tensor,
    choose_device,
    for_numpy,
)
from attncheck._worker.frameworks.meter import Meter

_CALLS_CACHED = 256  # each new shape leaves an executable behind


class _GpuMeter(Meter):
    """XLA never lowers its allocator's peak, so that says something only once a case raised it."""

    def __init__(self, place: Any, earlier_peak: int) -> None:
        super().__init__()
        self._place = place
        self._earlier_peak = earlier_peak

    def allocated_by(self, work: Callable[[], object]) -> float | None:
        before = _memory(self._place, "bytes_in_use")
        work()
        peak = _memory(self._place, "peak_bytes_in_use")
        return peak - before if peak > self._earlier_peak else None

    def copier(self, size: int) -> Callable[[], object]:
        raise MemoryError("the copy would raise the peak for good")


def _memory(place: Any, key: str) -> int:
    return int((place.memory_stats() or {}).get(key, 0))


class Arrays(for_numpy.Arrays):
    name = "jax"
    has_autograd = True
    sees_memory = False
    domain = ("contiguous=1",)
    notes = ("strides, guard bands and unwritten memory: JAX owns every buffer",)

    def __init__(self, device: str) -> None:
        Framework.__init__(self)
        sees_gpu = device != "host" and jax.default_backend() == "gpu"
        plugins = importlib.metadata.entry_points(group="jax_plugins")
        self.device = choose_device(device, "JAX", sees_gpu, any("cuda" in p.name for p in plugins))
        self._place = jax.devices("gpu" if self.device == "cuda" else "cpu")[0]
        if self.device == "cuda":
            self.device_name = self._place.device_kind
        self._calls = 0
        self._case = ""
        self._earlier_peak = 0

    def versions(self) -> dict[str, str]:
        return super().versions() | {
            "jax": jax.__version__,
            "jaxlib": importlib.metadata.version("jaxlib"),
        }

    def upload(self, request: Mapping[str, Any], memory: mmap.mmap) -> None:
        super().upload(request, memory)
        if request["case"] != self._case:
            self._case = request["case"]
            self._earlier_peak = _memory(self._place, "peak_bytes_in_use")

    def meter(self, cpu_time: bool, method: SimpleNamespace) -> Meter:
        on_gpu = self.device == "cuda"
        return _GpuMeter(self._place, self._earlier_peak) if on_gpu else Meter(cpu_time)

    def finish(self, values: list[Any]) -> None:
        jax.block_until_ready(values)

    def spoil(self, value: Any) -> None:
        """Its arrays cannot be changed."""

    def from_numpy(self, array: Any) -> Any:
        return jax.device_put(array, self._place)

    def _tensor(self, spec: Tensor, memory: Any) -> Any:
        view = self.view(spec, memory)
        if spec["offset"] or not view.flags.c_contiguous:
            raise Unsupported("a JAX array has no strides or offset")
        return self.from_numpy(np.array(view))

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

        def backward(upstream: list[Any]) -> list[Any]:
            arriving = [x.astype(o.dtype) for x, o in zip(upstream, outputs, strict=True)]
            with jax.default_device(self._place):
                return list(jax.block_until_ready(pull_back(arriving)))

        with jax.default_device(self._place):
            if not wanted:
                return *function(wanted), lambda upstream: []
            outputs, pull_back, second = jax.vjp(of_wanted, *wanted.values(), has_aux=True)
        return outputs, second, backward
