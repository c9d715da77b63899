"""A device's clock, and what can be seen of the memory that a function takes on it."""

from __future__ import annotations

import contextlib
import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def _most_resident_bytes() -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


class Meter:
    """That of the host. With `cpu_time`, a span is no longer than the CPU time within it."""

    def __init__(self, cpu_time: bool = False) -> None:
        self.clock = "cpu" if cpu_time else "host"
        self._marks: list[Any] = []

    def flush(self) -> None:
        """Leaves nothing of earlier calls in a GPU's L2 cache."""

    def wait(self) -> None:
        """For the work on all streams."""

    def mark(self) -> None:
        self._marks.append((time.perf_counter(), time.process_time()))

    def _span(self, start: Any, end: Any) -> float:
        wall, cpu = end[0] - start[0], end[1] - start[1]
        return float(min(wall, cpu) if self.clock == "cpu" else wall)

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
