"""What a tensor carries beside its values: a kernel's error in it, and where it comes from.

The error belongs to a tensor's storage, and has the same layout. So views need no rule.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from attncheck._formula import choices
from attncheck._formula.arithmetic import Estimate, Tensor


class Traits(NamedTuple):
    """Where a tensor comes from. A constant has none."""

    is_data: bool = False  # it depends on queries, keys, values, states or upstream gradients
    unit: float = 0  # the relative error with which a kernel rounds it, to multiply it
    products: int = 0  # of two data tensors, on the longest way from the inputs
    parameters: frozenset[str] = frozenset()  # the other inputs that it depends on, token by token
    shares_an_error: bool = False  # one number was added to all of a row, as softmax's Δ is


@dataclass
class Shadow:
    """What a storage carries."""

    error: Tensor | None  # for booleans and integers: whether a kernel may have another value
    traits: Traits | None
    factors: tuple[Estimate, Estimate] | None = None  # of a product of two data tensors
    rivals: choices.Rivals | None = None  # of a maximum


_NO_SHADOW = Shadow(None, None)


def shadow_of(x: object) -> Shadow:
    if not isinstance(x, torch.Tensor):
        return _NO_SHADOW
    return getattr(x.untyped_storage(), "attncheck_shadow", _NO_SHADOW)


def in_layout_of(x: Tensor, error: Tensor) -> Tensor:
    return error.as_strided(x.shape, x.stride(), x.storage_offset())


def estimate(x: Any) -> Estimate:
    error = shadow_of(x).error
    return Estimate(x, None if error is None else in_layout_of(x, error))


def attach(x: Tensor, error: Tensor | None, traits: Traits | None) -> Tensor:
    """Gives a tensor that has a storage of its own an error that nothing else holds."""
    if error is not None and (error.stride() != x.stride() or error.shape != x.shape):
        error = torch.empty_strided(x.shape, x.stride(), dtype=error.dtype).copy_(error)
    x.untyped_storage().attncheck_shadow = Shadow(error, traits)
    return x


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values if isinstance(values, (list, tuple)) else [values]:
        if isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, torch.Tensor):
            found.append(value)
    return found


def merged_traits(operands: Sequence[Any], least_unit: float = 0) -> Traits | None:
    found = [traits for x in tensors_in(operands) if (traits := shadow_of(x).traits)]
    return _merged(frozenset(found), least_unit) if found else None


@functools.lru_cache(1024)  # a loop over tokens merges the same few, again and again
def _merged(found: frozenset[Traits], least_unit: float) -> Traits:
    return Traits(
        is_data=any(x.is_data for x in found),
        unit=max(least_unit, *(x.unit for x in found)),
        products=max(x.products for x in found),
        parameters=frozenset().union(*(x.parameters for x in found)),
        shares_an_error=any(x.shares_an_error for x in found),
    )


def holds_data(x: object) -> bool:
    traits = shadow_of(x).traits
    return traits is not None and traits.is_data


def is_number(x: Any) -> bool:
    return not isinstance(x, torch.Tensor) or (x.dim() == 0 and shadow_of(x).traits is None)
