"""What the worker needs of a framework. Each module here has a class `Arrays` that provides it."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import platform
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from attncheck._declare import Unavailable, UsageError
from attncheck._worker.frameworks.meter import Meter

# One entry of a call's `tensors`.
Tensor = Mapping[str, Any]
# From the inputs that want a gradient, by name, to the outputs and one more result, or None.
Forward = Callable[[Mapping[str, Any]], tuple[list[Any], Any]]
# From the upstream gradient of each output to the gradients of those inputs.
Backward = Callable[[list[Any]], list[Any]]

_M_PERTURB = -6  # of <malloc.h>


class NoBackward(Exception):
    """No output depends on an input that wants a gradient, as far as autograd knows."""

    def __init__(self, zeros: list[Any]) -> None:
        super().__init__("its output is not connected to autograd")
        self.zeros = zeros  # the gradients, if autograd is right


def with_axes(spec: Tensor, axes: str) -> Tensor:
    """The same memory, with only these axes, in this order."""
    places = [spec["axes"].index(axis) for axis in axes]
    picked = {key: [spec[key][i] for i in places] for key in ("shape", "strides")}
    return {**spec, **picked, "axes": axes}


def choose_device(wanted: str, library: str, sees_gpu: bool, built_for_gpu: bool) -> str:
    """A GPU that is present but unusable is an error, not a reason to run on the host."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    present = built_for_gpu and not hidden and os.path.exists("/dev/nvidiactl")
    if wanted == "host" or (wanted == "auto" and not sees_gpu and not present):
        return "host"
    if not sees_gpu:
        raise Unavailable(f"it was to run on a GPU, and {library} finds none that it can use")
    return "cuda"


@contextlib.contextmanager
def poisoned_malloc(fill: int) -> Iterator[None]:
    """Has glibc fill new memory with that byte."""
    libc = ctypes.CDLL(None)
    # It uses the complement of the low byte, and 0 would mean not at all.
    libc.mallopt(_M_PERTURB, 0x100 | (fill ^ 0xFF))
    try:
        yield
    finally:
        libc.mallopt(_M_PERTURB, 0)


class Framework(ABC):
    """Makes tensors of one call's shared memory, and copies results back into it."""

    name: str
    device = "host"
    device_name = platform.machine()
    has_autograd = True
    sees_memory = True  # whether a function's inputs lie where the runner has put them
    domain: Sequence[str] = ()  # what no function of this framework can be given
    notes: Sequence[str] = ("unwritten memory in recycled buffers of 1 KiB or less",)

    def __init__(self) -> None:
        self._kept: Any = None  # the storage of calls with storage=same
        self._kept_tensors: dict[str, tuple[Tensor | None, Any]] = {}

    def prepare(self, autocast: bool) -> None:
        """Called once the function is loaded."""
        if autocast:
            raise UsageError(f"autocast is PyTorch's, and this function is for {self.name}")

    def versions(self) -> dict[str, str]:
        return {"python": platform.python_version()}

    def upload(self, request: Mapping[str, Any], memory: mmap.mmap) -> None:
        self.request = request
        self.arena: Any = self._bytes_of(memory)  # where the function finds its tensors
        self._shared = self.arena
        if not self.sees_memory:
            return
        if request["same_storage"]:
            if self._kept is None or len(self._kept) < len(memory):
                self._kept, self._kept_tensors = self._allocate(request["same_storage"]), {}
            self.arena = self._kept[: len(memory)]
        elif self.device != "host":
            self.arena = self._allocate(len(memory))
        if self.arena is not self._shared:
            if self.device != "host" and len(request["extents"]) > 1:
                self.arena[:] = request["fill"]
            self._copy(self._shared, self.arena)

    def _bytes_of(self, memory: mmap.mmap) -> Any:
        return np.frombuffer(memory, np.uint8)

    def _allocate(self, size: int) -> Any:
        return self._bytes_of(mmap.mmap(-1, size))

    def _copy(self, source: Any, target: Any) -> None:
        """Copies the bytes that are in use."""
        for begin, end in self.request["extents"]:
            target[begin:end] = source[begin:end]

    def download(self) -> None:
        """Leaves outputs, inputs and guard bands in the shared memory as they now are."""
        if self.arena is not self._shared:
            self._copy(self.arena, self._shared)

    def release(self) -> None:
        """The memory is unmapped when the last tensor in it has gone."""
        self.arena = self._shared = None

    def tensor(self, spec: Tensor) -> Any:
        """With storage=same it is the last call's object too, where that still fits."""
        if not (self.request["same_storage"] and self.sees_memory):
            return self._tensor(spec)
        earlier, tensor = self._kept_tensors.get(spec["name"], (None, None))
        tensor = self._rewritten(tensor) if earlier == spec else self._tensor(spec)
        self._kept_tensors[spec["name"]] = spec, tensor
        return tensor

    def _rewritten(self, tensor: Any) -> Any:
        """Tells the framework that the tensor has new values."""
        return tensor

    def poisoned(self) -> contextlib.AbstractContextManager[object]:
        """Within it, memory that the function allocates holds poison, not an earlier result."""
        return poisoned_malloc(self.request["fill"])

    def pending_error(self) -> str:
        """Waits for the device. An error that a second call gives again has ended its use."""
        return ""

    def meter(self, cpu_time: bool, method: SimpleNamespace) -> Meter:
        return Meter(cpu_time)

    def finish(self, values: list[Any]) -> None:  # noqa: B027
        """Waits for results whose work the meter's marks would not wait for."""

    def spoil(self, value: Any) -> None:  # noqa: B027
        """Fills a result with NaN, unless it is a view of an input."""

    def seed(self, seed: int) -> None:
        """Seeds the generators that a function may draw from without being given one."""
        random.seed(seed)
        np.random.seed(seed)

    @abstractmethod
    def generator(self, seed: int) -> Any:
        """What this framework's random functions take."""

    @abstractmethod
    def widened(self, index: Any) -> Any:
        """An int32 tensor in int64."""

    @abstractmethod
    def _tensor(self, spec: Tensor) -> Any: ...

    @abstractmethod
    def store(self, spec: Tensor, value: Any) -> None: ...

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    def dtype(self, value: Any) -> str:
        return str(value.dtype).removeprefix("torch.")

    @abstractmethod
    def forward(
        self, function: Forward, wanted: dict[str, Any], autocast: str | None
    ) -> tuple[list[Any], Any, Backward]:
        """The function's results, and the way to the gradients of the inputs that are wanted."""
