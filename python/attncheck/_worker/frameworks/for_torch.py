"""PyTorch tensors in the shared memory itself or, on a GPU, in a copy with the same layout."""

from __future__ import annotations

import contextlib
import importlib
import mmap
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import dlpack

from attncheck._worker.frameworks import (
    Backward,
    Forward,
    Framework,
    NoBackward,
    Tensor,
    choose_device,
    gpu_cache,
)
from attncheck._worker.frameworks.meter import Meter

_GPU_BYTES_EACH = 3 << 30  # for a worker's context, its cache and an ordinary case
# A call of these bytes is compared on the GPU with what was sent, so that only its results come
# back. For a smaller one a second wait costs more, and a larger one needs the room itself.
_COMPARED = range(1 << 20, 64 << 20)


class _GpuMeter(Meter):
    def __init__(self, method: SimpleNamespace) -> None:
        super().__init__()
        self.clock = "device"
        cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        size = max(method.flushed_caches * cache, method.least_flushed_bytes)
        self._zeros = torch.zeros(size // 4, device="cuda")

    def flush(self) -> None:
        # Writing would leave dirty lines, for which the next kernel pays.
        self._zeros.sum()

    def wait(self) -> None:
        torch.cuda.synchronize()

    def mark(self) -> None:
        event = torch.Event("cuda", enable_timing=True)
        event.record()
        self._marks.append(event)

    def _span(self, start: Any, end: Any) -> float:
        end.synchronize()
        return 1e-3 * float(start.elapsed_time(end))

    def allocated_by(self, work: Callable[[], object]) -> float | None:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return int(torch.cuda.max_memory_allocated() - before)

    def copier(self, size: int) -> Callable[[], object]:
        source, target = torch.full((2, size), 0x5A, dtype=torch.uint8, device="cuda")
        return lambda: target.copy_(source)


def _storage(spec: Tensor) -> slice:
    """The bytes from a tensor's aligned address to its last element."""
    itemsize = getattr(torch, spec["stored_as"]).itemsize
    return slice(spec["start"], spec["start"] + max(spec["span"], 1) * itemsize)


def _strided(storage: Any, spec: Tensor) -> Any:
    elements = storage.view(getattr(torch, spec["stored_as"]))
    start = elements.storage_offset() + spec["offset"]
    return elements.as_strided(spec["shape"], spec["strides"], start)


class Arrays(Framework):
    name = "torch"

    def __init__(self, device: str) -> None:
        super().__init__()
        sees_gpu = device != "host" and torch.cuda.is_available()
        self.device = choose_device(device, "PyTorch", sees_gpu, torch.version.cuda is not None)
        self._sent: Any = None
        self._place = "cuda" if self.device == "cuda" else "cpu"
        if self.device == "cuda":
            self.device_name = torch.cuda.get_device_name()
            self.captures = True
            self._caches = torch.cuda.get_allocator_backend() == "native"
            self.notes = (
                "unwritten memory in buffers that PyTorch's cache of GPU memory does not supply",
            )

    @staticmethod
    def warm() -> None:
        # torch.autograd.grad imports this, and with it SymPy.
        importlib.import_module("torch.fx.experimental.symbolic_shapes")
        # Triton's first launch hashes the compiler's files, hundreds of megabytes.
        getattr(sys.modules.get("triton.runtime.cache"), "triton_key", str)()

    def most_workers(self) -> int:
        if self.device == "host":
            return super().most_workers()
        memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        return max(min(super().most_workers(), int(memory) // _GPU_BYTES_EACH), 1)

    def prepare(self, autocast: bool) -> None:
        self.pending_error()  # makes the GPU's context, so that a worker in reserve is ready
        # Past its limit of recompilations, torch.compile would run the eager code instead.
        if "torch._dynamo" in sys.modules:
            config = sys.modules["torch._dynamo"].config
            config.cache_size_limit = config.accumulated_cache_size_limit = 1 << 30

    def versions(self) -> dict[str, str]:
        found = super().versions() | {"torch": str(torch.__version__)}
        if "triton" in sys.modules:
            found["triton"] = sys.modules["triton"].__version__
        if self.device == "cuda":
            found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        return found

    def _in_use(self, arena: Any) -> list[Any]:
        return [arena[begin:end] for begin, end in self.request["extents"]]

    def _copy(self, source: Any, target: Any) -> None:
        """Copies the bytes that are in use, with one transfer however many pieces they are in."""
        sources, targets = self._in_use(source), self._in_use(target)
        if len(sources) == 1:
            targets[0].copy_(sources[0])
            return
        packed = torch.cat(sources).to(target.device)
        torch._foreach_copy_(targets, packed.split([len(x) for x in targets]))

    def upload(self, request: Mapping[str, Any], memory: mmap.mmap) -> None:
        super().upload(request, memory)
        dense = len(request["extents"]) == 1
        compared = self.arena is not self._shared and dense and request["bytes"] in _COMPARED
        self._sent = self.arena.clone() if compared else None

    def _copy_back(self) -> None:
        if self._sent is not None:
            results = [_storage(spec) for spec in self.request["tensors"] if not spec["input"]]
            for piece in results:
                self._sent[piece].copy_(self.arena[piece])
            if torch.equal(self._sent.view(torch.int64), self.arena.view(torch.int64)):
                for piece in results:
                    self._shared[piece].copy_(self.arena[piece])
                return
        super()._copy_back()

    def _bytes_of(self, memory: mmap.mmap) -> Any:
        return torch.frombuffer(memory, dtype=torch.uint8)

    def allocate(self, size: int) -> Any:
        if self.device == "host":
            return super().allocate(size)
        return torch.empty(size, dtype=torch.uint8, device=self._place)

    def _rewritten(self, tensor: Any) -> Any:
        torch.autograd.graph.increment_version(tensor.requires_grad_(False))
        return tensor

    def release(self) -> None:
        super().release()
        self._sent = None
        if self.device == "cuda":
            gpu_cache.trim()

    def poisoned(self) -> contextlib.AbstractContextManager[object]:
        if self.device == "host":
            return super().poisoned()
        if self._caches and not self.request["sanitized"]:
            in_use = sum(end - begin for begin, end in self.request["extents"])
            gpu_cache.poison(self.request["fill"], in_use)
        return contextlib.nullcontext()

    def pending_error(self) -> str:
        if self.device == "cuda":
            try:
                # A launch picks up the error of an earlier one that nobody checked.
                torch.ones(1, device="cuda")
                torch.cuda.synchronize()
            except torch.cuda.OutOfMemoryError:
                return ""
            except RuntimeError as error:
                return str(error).partition("\n")[0]
        return ""

    def capture(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call()
        return result, graph.replay

    def meter(self, cpu_time: bool, method: SimpleNamespace) -> Meter:
        return _GpuMeter(method) if self.device == "cuda" else Meter(cpu_time)

    def spoil(self, value: Any) -> None:
        if not 0 <= value.data_ptr() - self.arena.data_ptr() < len(self.arena):
            with torch.inference_mode():
                value.detach().fill_(torch.nan)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        # torch.manual_seed formats a traceback for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if self.device == "cuda":
            torch.cuda.manual_seed_all(seed)

    def generator(self, seed: int) -> Any:
        return torch.Generator(self._place).manual_seed(seed)

    def widened(self, index: Any) -> Any:
        return index.long()

    def from_numpy(self, array: Any) -> Any:
        return torch.from_numpy(array).to(self._place)

    def cast(self, value: Any, dtype: Any) -> Any:
        return value.to(dtype)

    def view(self, spec: Tensor, memory: Any) -> Any:
        return _strided(memory[_storage(spec)], spec)

    def _tensor(self, spec: Tensor, memory: Any) -> Any:
        piece = memory[_storage(spec)]
        # Either way the tensor gets a storage of its own, as an allocation would have.
        own = self.request["sanitized"] and spec["input"]
        piece = piece.clone() if own else dlpack.from_dlpack(dlpack.to_dlpack(piece))
        return _strided(piece, spec).detach()

    def store(self, spec: Tensor, value: Any) -> None:
        self.view(spec, self.arena).copy_(value.detach())

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def forward(
        self, function: Forward, wanted: dict[str, Any], autocast: str | None
    ) -> tuple[list[Any], Any, Backward]:
        leaves = [tensor.requires_grad_() for tensor in wanted.values()]
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.enable_grad())
            if autocast in ("float16", "bfloat16"):
                modes.enter_context(torch.autocast(self._place, getattr(torch, autocast)))
            outputs, second = function(wanted)

        def backward(upstream: list[Any]) -> list[Any]:
            # A final state need not depend on the inputs that want a gradient.
            pairs = [(o, x) for o, x in zip(outputs, upstream, strict=True) if o.requires_grad]
            if not pairs:
                raise NoBackward([torch.zeros_like(leaf) for leaf in leaves])
            roots, arriving = zip(*pairs, strict=True)
            # On this thread, so that compiling is seen and a debugger stops.
            with torch.autograd.set_multithreading_enabled(False):
                found = torch.autograd.grad(roots, leaves, arriving, allow_unused=True)
            return [
                torch.zeros_like(leaf) if gradient is None else gradient
                for leaf, gradient in zip(leaves, found, strict=True)
            ]

        return outputs, second, backward
