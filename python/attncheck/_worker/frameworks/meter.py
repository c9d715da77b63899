"""A device's clock, and what can be seen of the memory that a function takes on it."""

from __future__ import annotations

import contextlib
import ctypes
import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of <malloc.h>


def _most_resident_bytes() -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def _waits_so_far() -> tuple[int, float]:
    """How often this thread gave up its core, and for how long it was ready and had none."""
    queued = 0.0
    with contextlib.suppress(OSError):
        queued = 1e-9 * int(Path("/proc/thread-self/schedstat").read_bytes().split()[1])
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw, queued


class Meter:
    """That of the host. With `cpu_time`, a span leaves out the time that other processes took."""

    def __init__(self, cpu_time: bool = False) -> None:
        self.clock = "cpu" if cpu_time else "host"
        self._marks: list[Any] = []
        if cpu_time:
            # Or the heap's chance layout decides whether each call faults its pages in anew.
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)

    def flush(self) -> None:
        """Leaves nothing of earlier calls in a GPU's L2 cache."""

    def wait(self) -> None:
        """For the work on all streams."""

    def mark(self) -> None:
        # The waits are read outside a pair of marks, since that takes microseconds.
        opens = len(self._marks) % 2 == 0
        waits = _waits_so_far() if self.clock == "cpu" and opens else (0, 0.0)
        clocks = time.perf_counter(), time.process_time()
        if self.clock == "cpu" and not opens:
            waits = _waits_so_far()
        self._marks.append((*clocks, *waits))

    def _span(self, start: Any, end: Any) -> float:
        wall, cpu, sleeps, queued = (b - a for a, b in zip(start, end, strict=True))
        if self.clock != "cpu":
            return float(wall)
        # A call that sleeps takes longer than its CPU time.
        return float(max(min(wall, cpu), wall - queued if sleeps else 0))

    def take_spans(self) -> list[float]:
        """Waits for the marks, gives the seconds within each pair, and forgets them."""
        marks, self._marks = self._marks, []
        return list(map(self._span, marks[::2], marks[1::2]))

    def allocated_by(self, work: Callable[[], object]) -> float | None:
        """The most bytes that were allocated at once within `work`, if anything shows that."""
        ctypes.CDLL(None).malloc_trim(0)  # or what malloc keeps would serve it unseen
        before = 0
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # lowers the high-water mark
            before = _most_resident_bytes()
        work()
        return max(_most_resident_bytes() - before, 0) if before else None

    def copier(self, size: int) -> Callable[[], object]:
        """Copies that many bytes within the device's memory."""
        source, target = np.full((2, size), 0x5A, np.uint8)
        return lambda: np.copyto(target, source)
