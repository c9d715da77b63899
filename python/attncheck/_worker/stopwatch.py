"""Times a function as harness/worker/stopwatch.cpp times a C kernel. See docs/bench.md."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from attncheck._worker.frameworks import Backward, Framework

Forwarded = tuple[list[Any], Any, Backward]


class Stopwatch:
    """`method` is a TimingMethod of harness/timing_method.hpp. `times` goes into the reply."""

    def __init__(
        self,
        arrays: Framework,
        forward: Callable[[], Forwarded],
        asked: Mapping[str, Any],
        method: Mapping[str, Any],
    ) -> None:
        self._arrays = arrays
        self._method = SimpleNamespace(**method)
        self._meter = arrays.meter(asked["cpu_time"], self._method)
        self._forward = forward
        self._seconds: float = asked["seconds"]
        self._upstream: list[Any] | None = None
        self._left: list[Any] = []  # the outputs and gradients of the latest repeat
        self._result: Any = None
        self._flushes = 1
        self._waits = False
        self.times: dict[str, Any] = {
            "copy_bandwidth": self._copy_bandwidth() if asked["copy"] else 0
        }

    def forward(self) -> Forwarded:
        """Gives what the last timed call gave, with a backward pass that is timed too."""
        outputs, second, _ = self._time("forward")
        return outputs, second, self._backward

    def _backward(self, upstream: list[Any]) -> list[Any]:
        self._upstream = upstream
        return list(self._time("backward"))

    def _time(self, name: str) -> Any:
        meter, method = self._meter, self._method
        probes: list[tuple[float, float, float]] = []
        held: list[float | None] = []
        self._flushes = 1
        while len(probes) < method.probes and (not probes or probes[-1][2] < method.long_probe):
            self._spoil()
            held.append(meter.allocated_by(lambda: self._repeat(1, waiting=True)))
            start = time.perf_counter()
            self._issue(waiting=False)
            issued = time.perf_counter()
            (own,) = meter.take_spans()
            through = time.perf_counter()
            meter.wait()
            end = time.perf_counter()
            probes.append((issued - start, end - through - own * method.clock_error, end - start))
        # The least of a few: other processes can only add to each figure.
        issuing, outlasting, once = map(min, zip(*probes, strict=True))
        # Its work goes on after the stream's has ended, where events would miss it.
        self._waits |= outlasting > method.idle_wait
        # A short kernel must be in the queue before the device gets to it.
        if issuing > once * method.slow_launch:
            self._flushes = min(int(issuing / method.flush_seconds) + 1, method.most_flushes)
        count = min(int(self._seconds / once), method.most_repeats)
        warm = time.perf_counter() + self._seconds * method.warm_up
        while count >= 2 and time.perf_counter() < warm:
            self._repeat(count // method.warm_up_batches + 1, self._waits)
        self.times[name] = {
            "seconds": self._repeat(max(count, method.least_repeats), self._waits),
            "held": min((x for x in held if x is not None), default=None),
        }
        self.times["clock"] = "host" if self._waits else meter.clock
        result, self._result = self._result, None
        return result

    def _spoil(self) -> None:
        """The next call may get the same memory, and must not find the answer in it."""
        while self._left:
            self._arrays.spoil(self._left.pop())
        self._result = None

    def _issue(self, waiting: bool) -> None:
        """With `waiting`, the whole device is idle at each mark."""
        meter, upstream = self._meter, self._upstream
        self._spoil()
        if upstream is not None:
            self._left, _, backward = self._forward()
            self._arrays.finish(self._left)
        for _ in range(self._flushes):
            meter.flush()
        if waiting:
            meter.wait()
        meter.mark()
        self._result = self._forward() if upstream is None else backward(upstream)
        made = self._result[0] if upstream is None else self._result
        self._arrays.finish(made)
        if waiting:
            meter.wait()
        meter.mark()
        self._left = [*self._left, *made]

    def _repeat(self, count: int, waiting: bool) -> list[float]:
        for _ in range(count):
            self._issue(waiting)
        self._meter.wait()
        return self._meter.take_spans()

    def _copy_bandwidth(self) -> float:
        """0 where the device has no room for it."""
        on_host = self._arrays.device == "host"
        size: int = self._method.host_copy_bytes if on_host else self._method.gpu_copy_bytes
        try:
            copy = self._meter.copier(size)
            for _ in range(self._method.least_repeats):
                self._meter.mark()
                copy()
                self._meter.mark()
        except (MemoryError, RuntimeError):
            self._meter.take_spans()
            return 0
        return 2 * size / statistics.median(self._meter.take_spans())
