"""An operator's signature, as the runner describes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Operator:
    """The entries of `options` and `tensors` have the keys that harness/python.cpp writes."""

    def __init__(self, described: Mapping[str, Any]) -> None:
        self.name: str = described["name"]
        self.options = {option["name"]: option for option in described["options"]}
        self.tensors = {tensor["name"]: tensor for tensor in described["tensors"]}
        # For each suffix, as of cu_seqlens_q, the token dimension along which sequences differ.
        self.ragged: dict[str, str] = dict(described["ragged"])
        self.inputs = self.with_role("input", "index")
        self.required = [name for name in self.inputs if not self.tensors[name]["needs"]]
        self.outputs = self.with_role("output")
        # The options under which a kernel draws random numbers.
        self.random = [x for name in self.with_role("observed") for x in self.needs(name)]

    def with_role(self, *roles: str) -> list[str]:
        return [name for name, tensor in self.tensors.items() if tensor["role"] in roles]

    def needs(self, tensor: str) -> list[str]:
        """The options that can bring a tensor into a case."""
        return [need.partition("=")[0] for need in self.tensors[tensor]["needs"]]

    def brought_by(self, option: str, *roles: str) -> list[str]:
        return [name for name in self.with_role(*roles) if option in self.needs(name)]

    def default(self, option: str) -> str:
        return str(self.options[option]["choices"][0])
