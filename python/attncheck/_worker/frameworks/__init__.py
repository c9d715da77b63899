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
from attncheck._worker.frameworks.dense_copy import DenseCopy
from attncheck._worker.frameworks.meter import Meter

# One entry of a call's `tensors`.
Tensor = Mapping[str, Any]
# From the inputs that want a gradient, by name, to the outputs and one more result, or None.
Forward = Callable[[Mapping[str, Any]], tuple[list[Any], Any]]
# From the upstream gradient of each output to the gradients of those inputs.
Backward = Callable[[list[Any]], list[Any]]

_M_PERTURB = -6  # of <malloc.h>
_LIBC = ctypes.CDLL(None)
# More would only take turns on one GPU, each with a context of half a gigabyte.
_MOST_ON_A_GPU = 8
_MOST_ON_THE_HOST = 16  # each has a whole copy of the framework where it cannot be forked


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


def shown_shape(spec: Tensor) -> list[int]:
    """As the function sees it. See Shapes."""
    return list(spec["shown"].values() if "shown" in spec else spec["shape"])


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
    # It uses the complement of the low byte, and 0 would mean not at all.
    _LIBC.mallopt(_M_PERTURB, 0x100 | (fill ^ 0xFF))
    try:
        yield
    finally:
        _LIBC.mallopt(_M_PERTURB, 0)


class Framework(ABC):
    """Makes tensors of one call's shared memory, and copies results back into it."""

    name: str
    device = "host"
    device_name = platform.machine()
    has_autograd = True
    sees_memory = True  # whether a function's inputs lie where the runner has put them
    captures = False  # whether it has `capture`
    domain: Sequence[str] = ()  # what no function of this framework can be given
    notes: Sequence[str] = ("unwritten memory in recycled buffers of 1 KiB or less",)

    def __init__(self) -> None:
        self._kept: Any = None  # the storage of calls with storage=same
        self._kept_tensors: dict[str, tuple[Tensor | None, Any]] = {}
        self._copies: list[DenseCopy] = []

    @staticmethod  # noqa: B027
    def warm() -> None:
        """Does what each worker's first call would, as far as that leaves the device alone."""

    def most_workers(self) -> int:
        cores = len(os.sched_getaffinity(0))
        if self.device == "host":
            return min(cores, _MOST_ON_THE_HOST)
        return min(max(cores // 2, 2), _MOST_ON_A_GPU)  # the other cores are the references'

    def prepare(self, autocast: bool) -> None:
        """Called once the function is loaded."""
        if autocast:
            raise UsageError(f"autocast is PyTorch's, and this function is for {self.name}")

    def versions(self) -> dict[str, str]:
        return {"python": platform.python_version()}

    def upload(self, request: Mapping[str, Any], memory: mmap.mmap) -> None:
        self.request = request
        size = request["bytes"]
        self.arena: Any = self._bytes_of(memory)[:size]  # where the function finds its tensors
        self._shared = self.arena
        if not self.sees_memory:
            return
        if request["same_storage"]:
            if self._kept is None or len(self._kept) < size:
                self._kept, self._kept_tensors = self.allocate(request["same_storage"]), {}
            self.arena = self._kept[:size]
        elif self.device != "host":
            self.arena = self.allocate(size)
        if self.arena is not self._shared:
            if self.device != "host" and len(request["extents"]) > 1:
                self.arena[:] = request["fill"]
            self._copy(self._shared, self.arena)

    def _bytes_of(self, memory: mmap.mmap) -> Any:
        return np.frombuffer(memory, np.uint8)

    def allocate(self, size: int) -> Any:
        return self._bytes_of(mmap.mmap(-1, size))

    def _copy(self, source: Any, target: Any) -> None:
        """Copies the bytes that are in use."""
        for begin, end in self.request["extents"]:
            target[begin:end] = source[begin:end]

    def download(self) -> None:
        """Leaves outputs, inputs and guard bands in the shared memory as they now are."""
        for copy in self._copies if self.sees_memory else ():
            copy.write_back()
        if self.arena is not self._shared:
            self._copy_back()

    def _copy_back(self) -> None:
        self._copy(self.arena, self._shared)

    def release(self) -> None:
        """Memory that the runner does not keep is unmapped when the last tensor in it has gone."""
        self.arena = self._shared = None
        self._copies.clear()

    def tensor(self, spec: Tensor) -> Any:
        """With storage=same it is the last call's object too, where that still fits."""
        if "parts" in spec:
            self._copies.append(copy := DenseCopy(self, spec))
            return self._shown(copy.spec, copy.memory)
        if not (self.request["same_storage"] and self.sees_memory):
            return self._shown(spec, self.arena)
        earlier, tensor = self._kept_tensors.get(spec["name"], (None, None))
        tensor = self._rewritten(tensor) if earlier == spec else self._shown(spec, self.arena)
        self._kept_tensors[spec["name"]] = spec, tensor
        return tensor

    def _shown(self, spec: Tensor, memory: Any) -> Any:
        tensor = self._tensor(spec, memory)
        return tensor.reshape(shown_shape(spec)) if "shown" in spec else tensor

    def _tensor(self, spec: Tensor, memory: Any) -> Any:
        """What the function gets of those bytes."""
        return self.view(spec, memory)

    def _rewritten(self, tensor: Any) -> Any:
        """Tells the framework that the tensor has new values."""
        return tensor

    def poisoned(self) -> contextlib.AbstractContextManager[object]:
        """Within it, memory that the function allocates holds poison, not an earlier result."""
        return poisoned_malloc(self.request["fill"])

    def pending_error(self) -> str:
        """Waits for the device. An error that a second call gives again has ended its use."""
        return ""

    def capture(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Records the call's work on the device. Gives its result, and what replays the work."""
        raise NotImplementedError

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
    def view(self, spec: Tensor, memory: Any) -> Any:
        """The tensor that lies in those bytes."""

    @abstractmethod
    def from_numpy(self, array: Any) -> Any: ...

    @abstractmethod
    def cast(self, value: Any, dtype: Any) -> Any: ...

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
