"""Tells from its operations whether a function of FlexAttention only adds a bias to the scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from attncheck._formula import operations
from attncheck._formula.arithmetic import Tensor
from attncheck._formula.shadows import tensors_in
from attncheck._formula.tracing import Arguments, Keywords, Values


def _has_score(x: object) -> bool:
    return isinstance(x, torch.Tensor) and hasattr(x.untyped_storage(), "attncheck_score")


def _is_score_or_hidden(x: Any) -> bool:
    return _has_score(x) or bool(torch.as_tensor(x).isneginf().all())


def _keeps_score(operation: Any, args: Arguments, kwargs: Keywords) -> bool:
    """Whether its result is the score plus a number, with the score's gradient, if its operands
    that hold the score are."""
    # Gradients are off under no_grad, and inside an autograd Function, which has its own.
    if not torch.is_grad_enabled():
        return False
    match operations.name_of(operation).removesuffix("_"):
        case "detach":
            return False
        case "add" if _has_score(args[1]):
            return not _has_score(args[0]) and bool(kwargs.get("alpha", 1) == 1)
        case "add" | "sub":
            return not _has_score(args[1])
        case "where":
            return not _has_score(args[0]) and all(map(_is_score_or_hidden, args[1:]))
        case "masked_fill":
            return not _has_score(args[1]) and all(map(_is_score_or_hidden, args[::2]))
        case "clone" | "_to_copy":
            return bool(kwargs.get("dtype", torch.float64).is_floating_point)
    return operations.rule_of(operation) == "view"


class _FollowsScores(Values):
    """Marks each storage that depends on the scores."""

    only_adds = True

    def __torch_dispatch__(
        self, operation: Any, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        reads = any(map(_has_score, tensors_in([args, list(kwargs.values())])))
        reads &= operations.rule_of(operation) != "factory"
        self.only_adds &= not reads or _keeps_score(operation, args, kwargs)
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        for x in tensors_in(result) if reads else ():
            x.untyped_storage().attncheck_score = True
        return result


def only_adds(function: Callable[[Tensor], Tensor], shape: Sequence[int]) -> bool:
    """Whether each element of the result is its score plus a term without the score, or -inf."""
    scores = torch.zeros(shape)
    scores.untyped_storage().attncheck_score = True
    with (mode := _FollowsScores()):
        result = function(scores)
    return mode.only_adds and _has_score(result)
