"""NumPy arrays that lie in the shared memory itself."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np

from attncheck._declare import Unsupported
from attncheck._worker.frameworks import Backward, Forward, Framework, Tensor, choose_device

_HAS_ML_DTYPES = importlib.util.find_spec("ml_dtypes") is not None


class Arrays(Framework):
    name = "numpy"
    has_autograd = False
    domain: Sequence[str] = () if _HAS_ML_DTYPES else ("dtype=fp32,fp16",)
    notes = (*Framework.notes, "gradients: NumPy has no autograd")

    def __init__(self, device: str) -> None:
        super().__init__()
        choose_device(device, "NumPy", sees_gpu=False, built_for_gpu=False)

    def versions(self) -> dict[str, str]:
        return super().versions() | {"numpy": np.__version__}

    def view(self, spec: Tensor, memory: Any) -> Any:
        name = spec["stored_as"]
        # ml_dtypes is slow to import, so that waits for the first tensor that needs it.
        if name not in np.sctypeDict:
            if not _HAS_ML_DTYPES:
                raise Unsupported(f"NumPy has {spec['dtype']} only where ml_dtypes is installed")
            importlib.import_module("ml_dtypes")
        dtype = np.dtype(name)
        offset = spec["start"] + spec["offset"] * dtype.itemsize
        strides = [stride * dtype.itemsize for stride in spec["strides"]]
        # np.ndarray(buffer=) would not keep the memory mapped.
        first = np.frombuffer(memory, dtype, count=1, offset=offset)
        bits = first.view(f"u{dtype.itemsize}")
        return np.lib.stride_tricks.as_strided(bits, spec["shape"], strides).view(dtype)

    def from_numpy(self, array: Any) -> Any:
        return array

    def cast(self, value: Any, dtype: Any) -> Any:
        return value.astype(dtype)

    def generator(self, seed: int) -> Any:
        return np.random.default_rng(seed)

    def widened(self, index: Any) -> Any:
        return index.astype(np.int64)

    def store(self, spec: Tensor, value: Any) -> None:
        self.view(spec, self.arena)[...] = np.asarray(value)

    def spoil(self, value: Any) -> None:
        if value.flags.writeable and not np.may_share_memory(value, self.arena):
            value[...] = np.nan

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def forward(
        self, function: Forward, wanted: dict[str, Any], autocast: str | None
    ) -> tuple[list[Any], Any, Backward]:
        with np.errstate(all="ignore"):
            return *function(wanted), lambda upstream: []
