"""Saves the shapes that a watch saw as a file of cases."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from attncheck._declare import UsageError
from attncheck._watch.report import some_layers

if TYPE_CHECKING:
    from attncheck._watch.seen import Layer

# The dimensions that change from call to call. The others are the layer's own.
VARYING = ("b", "t", "tq", "tk")
_HEADER = "# Shapes that attncheck.watch saw, for attncheck verify KERNEL --model THIS_FILE\n"


@dataclass
class Shape:
    """Of a layer's calls with the same heads and head dims: the largest sizes, and the options."""

    sizes: dict[str, int] = field(default_factory=dict)
    options: dict[str, str] | None = None  # the judge reads them

    def add_sizes(self, sizes: Mapping[str, int]) -> None:
        self.sizes = {name: max(size, self.sizes.get(name, 0)) for name, size in sizes.items()}

    def add_options(self, options: Mapping[str, str]) -> None:
        """They add up, as a causal layer needs no mask for the one query of a decoding step."""
        self.options = {**options, **(self.options or {})}

    def line(self, op: str, dtype: str) -> str:
        keys = {**self.sizes, "dtype": dtype, **(self.options or {})}
        if "causal" in keys and keys["tq"] != keys["tk"]:
            keys["causal"] = "bottom_right"  # a cache has grown since the prompt
        return " ".join([op, *(f"{key}={value}" for key, value in keys.items())])


def save(path: Path, layers: Iterable[Layer]) -> None:
    names: dict[str, list[str]] = {}
    for layer in layers:
        for shape in layer.shapes.values():
            if shape.options is not None:
                names.setdefault(shape.line(layer.op, layer.dtype), []).append(layer.name)
    if path.suffix != ".txt":
        raise UsageError(f"{path}: --model knows a file of cases by its name, which ends in .txt")
    if not names:
        raise UsageError("the watch judged no call, so it has no shape to save")
    if path.is_file() and path.stat().st_size:
        with path.open(errors="replace") as earlier:
            if earlier.readline(len(_HEADER)) != _HEADER:
                raise UsageError(f"{path} was not written by a watch: choose another name")
    lines = (f"{line}  # {' '.join(some_layers(x).split())}\n" for line, x in names.items())
    path.write_text(_HEADER + "".join(lines))
