"""NumPy arrays that lie in the shared memory itself."""

from __future__ import annotations

import importlib.util
from typing import Any

import numpy as np

from attncheck._declare import Unsupported
from attncheck._frameworks import Backward, Forward, Framework, Tensor, choose_device

_DTYPES = {"fp32": "float32", "fp16": "float16"}
if importlib.util.find_spec("ml_dtypes"):
    _DTYPES["bf16"] = "bfloat16"


class Arrays(Framework):
    name = "numpy"
    has_autograd = False
    domain = ("dtype=" + ",".join(_DTYPES),)
    notes = (*Framework.notes, "gradients: NumPy has no autograd")

    def __init__(self, device: str) -> None:
        choose_device(device, "NumPy", sees_gpu=False, built_for_gpu=False)

    def versions(self) -> dict[str, str]:
        return super().versions() | {"numpy": np.__version__}

    def view(self, spec: Tensor) -> Any:
        if spec["dtype"] not in _DTYPES:
            raise Unsupported("NumPy has bf16 only where ml_dtypes is installed")
        # ml_dtypes is slow to import, so that waits for the first bf16 tensor.
        module = importlib.import_module("ml_dtypes" if spec["dtype"] == "bf16" else "numpy")
        dtype = np.dtype(getattr(module, _DTYPES[spec["dtype"]]))
        offset = spec["start"] + spec["offset"] * dtype.itemsize
        strides = [stride * dtype.itemsize for stride in spec["strides"]]
        # np.ndarray(buffer=) would not keep the memory mapped.
        first = np.frombuffer(self.memory, dtype, count=1, offset=offset)
        bits = first.view(f"u{dtype.itemsize}")
        return np.lib.stride_tricks.as_strided(bits, spec["shape"], strides).view(dtype)

    def tensor(self, spec: Tensor) -> Any:
        return self.view(spec)

    def store(self, spec: Tensor, value: Any) -> None:
        self.view(spec)[...] = np.asarray(value)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def forward(
        self, function: Forward, inputs: dict[str, Any], wanted: list[str], autocast: str | None
    ) -> tuple[Any, Any, Backward]:
        with np.errstate(all="ignore"):
            return *function(inputs), lambda upstream: []
