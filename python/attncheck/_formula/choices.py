"""Where a right kernel may choose otherwise than PyTorch: among equal maxima, and among writes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from attncheck._formula.arithmetic import Tensor

# Given a size for each maximum, it gives each operand those of the maxima that it vies for.
Rivals = Callable[[Tensor], Tensor]

_NODE_OF_MAXIMUM = re.compile(r"(Amax|Amin|Max|Min|Cummax|Cummin|LinalgVectorNorm)Backward\d")


def rivals(name: str, x: Tensor, reach: Tensor, more: Sequence[Any]) -> Rivals | None:
    """Of a maximum or a minimum of x, with its other arguments. None if no two come that close."""
    x = -x if "min" in name else x
    high, low = x + reach, x - reach
    axes = more[0] if more else ()
    if not name.startswith("cum"):
        least = low.amax(axes, keepdim=True)
        may_win = high >= least
        may_win &= may_win.sum(axes, keepdim=True) > 1
        return (lambda size: size.reshape(least.shape).where(may_win, 0)) if may_win.any() else None
    least = low.cummax(axes).values
    before = high.cummax(axes).values.roll(1, axes).index_fill(axes, torch.tensor(0), -torch.inf)
    is_close = high.minimum(before).cummax(axes).values >= least  # the second largest may win
    may_win = high >= least

    def of_later_maxima(size: Tensor) -> Tensor:
        return size.where(is_close, 0).flip(axes).cumsum(axes).flip(axes).where(may_win, 0)

    return of_later_maxima if is_close.any() else None


def maxima_behind(results: Iterable[Tensor]) -> Iterator[tuple[Any, Tensor]]:
    """Autograd's node of each maximum and minimum, and the result that it has saved."""
    waiting, seen = [x.grad_fn for x in results], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if _NODE_OF_MAXIMUM.fullmatch(node.name()):
            # It raises for a result that was changed in place, as the backward pass then will.
            with contextlib.suppress(RuntimeError):
                has_indices = hasattr(node, "_saved_indices")
                yield node, node._saved_indices if has_indices else node._saved_result


def repeated_writes(name: str, args: Sequence[Any], y: Tensor) -> Tensor | None:
    """Which elements of y an operation wrote with different values. None if it wrote none twice."""
    is_put = "index_put" in name and list(args[3:4]) != [True]
    is_scatter = name in ("scatter", "index_copy") and isinstance(args[3], torch.Tensor)
    if not (is_put or is_scatter):
        return None
    places = torch.arange(y.numel()).view(y.shape)
    if is_put:
        places, written = torch.ops.aten.index(places, args[1]), args[2]
    elif name == "scatter":
        places, written = places.gather(*args[1:3]), args[3][tuple(map(slice, args[2].shape))]
    else:
        places, written = places.index_select(*args[1:3]), args[3]
    if places.unique().numel() == places.numel():
        return None
    differs = torch.zeros(y.numel(), dtype=torch.bool)
    differs[places[y.flatten()[places] != written]] = True
    return differs.view(y.shape)
