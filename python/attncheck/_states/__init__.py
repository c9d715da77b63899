"""Recognises serving stacks' functions for state pools, convolutions and merges by their names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from attncheck._declare import UsageError
from attncheck._states.convolution import Convolution
from attncheck._states.merge import Merge
from attncheck._states.recurrences import DeltaRule, StateUpdate
from attncheck._states.translation import Translation


def translate(
    function: Callable[..., Any], op: str, declared: Mapping[str, str], mutable: bool
) -> Translation | None:
    """None for any other function. `mutable`: whether it can update arrays. Raises UsageError."""
    for kind in (DeltaRule, StateUpdate, Convolution, Merge):
        found = kind(function, op, declared)
        if (op and op not in kind.operators) or not found.recognise():
            continue
        if not op and len(kind.operators) > 1:
            names = ", ".join(kind.operators)
            raise UsageError(f"its parameters fit several operators: give op, one of {names}")
        if "state_pool" in found.names and not mutable:
            raise UsageError("a pool of states is updated in place, and its arrays are immutable")
        return found
    return None
