"""One attention call in the operator's terms, whichever library made it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from attncheck._operator import Operator

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_LETTERS = {"batch": "b", "token": "t", "head": "h", "channel": "d"}


class Unreadable(Exception):
    """The call cannot be checked. The message says why."""


class Shaped(Operator):
    """An operator that also knows what each axis of its tensors is."""

    def __init__(self, signature: Mapping[str, Any]) -> None:
        super().__init__(signature)
        axes = {x["name"]: x["axis"] for x in [*signature["dimensions"], *signature["derived"]]}
        self.letters: dict[str, str] = {
            name: x["letters"] or "".join(_LETTERS[axes[size]] for size in x["dimensions"])
            for name, x in self.tensors.items()
        }
        self.activations = self.with_role("query", "key", "value", "output")

    def suffix(self, name: str) -> str | None:
        """That of the cu_seqlens and seqused which count the tensor's tokens, if any do."""
        tensor = self.tensors[name]
        found = (x for x, size in self.ragged.items() if tensor["dimensions"][1:2] == [size])
        return None if tensor["order"] else next(found, None)


@dataclass
class Form:
    """All about a call but its tensors. Hooks keep it, so it must not keep the autograd graph."""

    operator: Shaped
    kernel: str
    profile: str
    options: list[str]  # words of --case
    layout: str
    # For tensors whose axes have an order of their own.
    orders: dict[str, str] = field(default_factory=dict)
    # What makes the operator's tensor of the function's, and likewise of its gradient.
    views: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)  # arguments that were given and mean nothing

    def view(self, name: str, tensor: Any) -> Any:
        return self.views[name](tensor) if name in self.views else tensor

    def usual_axes(self, name: str) -> str:
        letters = self.operator.letters[name]
        return self.operator.tensors[name]["order"] or "".join(
            x for x in self.layout if x in letters
        )

    def axes(self, name: str, rank: int) -> str:
        """Packed tokens may lack the batch axis, and a mask any of its first axes."""
        axes = self.orders.get(name) or self.usual_axes(name)
        if self.operator.tensors[name]["order"]:
            return axes[max(len(axes) - rank, 0) :]
        axes = axes.replace("b", "") if rank < len(axes) else axes
        if len(axes) != rank:
            raise Unreadable(f"{name} has {rank} axes, and the layout is {self.layout}")
        return axes


@dataclass
class Call:
    """`inputs` are as the function got them. A mask may be a function that makes a part of it."""

    form: Form
    inputs: dict[str, Any]
    # The outputs by name, from the function's result.
    outputs: Callable[[Any], dict[str, Any]]
    # With dropout: calls the function again with this q and v, and with scores that are all equal.
    probe: Callable[[Any, Any], Any] | None = None
    score_mod: Callable[..., Any] | None = None  # FlexAttention's


def flattened(value: object) -> Iterator[Any]:
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from flattened(item)
    else:
        yield value
