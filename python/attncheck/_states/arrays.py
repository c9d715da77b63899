"""The few operations on arrays that PyTorch and NumPy spell differently."""

from __future__ import annotations

from typing import Any

import numpy as np


def dense_copy(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x.copy()
    return x.new_empty(x.shape).copy_(x) if hasattr(x, "new_empty") else x  # JAX has no strides


def expanded(x: Any, shape: tuple[int, ...]) -> Any:
    """With strides of 0."""
    return np.broadcast_to(x, shape) if isinstance(x, np.ndarray) else x.expand(shape)


def is_at(x: Any, other: Any) -> bool:
    """Whether both start at one address."""
    if isinstance(x, np.ndarray):
        return bool(x.ctypes.data == other.ctypes.data)
    return hasattr(x, "data_ptr") and bool(x.data_ptr() == other.data_ptr())


def agree(a: Any, b: Any) -> bool:
    """Of one shape. A NaN equals another."""
    return bool(((a == b) | ((a != a) & (b != b))).all())


def first(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) else result
