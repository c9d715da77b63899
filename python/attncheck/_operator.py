"""An operator's signature, as the runner describes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def is_on_by_default(option: Mapping[str, Any]) -> bool:
    """Whether it is a boolean whose default is True, which only a formula can have."""
    return option["choices"] in (["yes", "no"], ["yes", "none"])


class Operator:
    """fixtures/signature.hpp explains the entries of `options` and `tensors`."""

    def __init__(self, signature: Mapping[str, Any]) -> None:
        self.name: str = signature["name"]
        self.dimensions = [dimension["name"] for dimension in signature["dimensions"]]
        self.options = {option["name"]: option for option in signature["options"]}
        # Gradients come from autograd, and an output that updates an input is that input.
        own = [x for x in signature["operands"] if not x["of"] and not x["updates"]]
        self.tensors = {tensor["name"]: tensor for tensor in own}
        # For each suffix, as of cu_seqlens_q, the token dimension along which sequences differ.
        self.ragged: dict[str, str] = {x["suffix"]: x["dimension"] for x in signature["ragged"]}
        self.inputs = self.with_role("query", "key", "value", "parameter", "index")
        self.required = [name for name in self.inputs if not self.tensors[name]["needs"]]
        self.outputs = self.with_role("output")
        # The options under which a kernel draws random numbers.
        self.random = [x for name in self.with_role("observed") for x in self.needs(name)]

    def with_role(self, *roles: str) -> list[str]:
        return [name for name, tensor in self.tensors.items() if tensor["role"] in roles]

    def needs(self, tensor: str) -> list[str]:
        """The options that can bring a tensor into a case."""
        return [need.partition("=")[0] for need in self.tensors[tensor]["needs"]]

    def inputs_of(self, option: str) -> list[str]:
        """The inputs that an option brings into a case."""
        return [name for name in self.inputs if option in self.needs(name)]

    def default(self, option: str) -> str:
        return str(self.options[option]["choices"][0])
