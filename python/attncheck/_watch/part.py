"""Chooses the part of a call that is checked, and copies it out of the model's tensors."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch

from attncheck._watch.call import Form, Unreadable

Place = tuple[int | None, int | None]  # a sequence and a group

# What the references take, in pairs of a query and a key of one head.
_PAIRS_OF_A_KEY = 32  # to load it, however few queries there are
_PAIRS_OF_A_STEP = 1024  # of a recurrence, for one token of one head
# Elements. The judge holds a mask or a bias whole and in fp64, also where it samples the queries.
_LARGEST_MASK = 1 << 28


def _window(size: int, count: int, turn: int, at: int | None) -> range:
    """`count` of `size` items: around the item `at`, or else the ones whose turn it is."""
    start = at if at is not None else turn % math.ceil(size / count) * count
    return range(min(start, size - count), min(start, size - count) + count)


class Part:
    """Some sequences and some groups of heads of a call. At first it is the whole call.

    A group is a KV head with its query heads. Sequences and groups are independent of each other,
    so a part has whole gradients too, unless its queries are sampled.
    """

    def __init__(self, form: Form, inputs: Mapping[str, Any]) -> None:
        self._form, self._operator = form, (operator := form.operator)
        self._offsets = {
            x: inputs[f"cu_seqlens{x}"].tolist()
            for x in operator.ragged
            if f"cu_seqlens{x}" in inputs
        }
        self._is_paged = "block_table" in inputs
        self._is_padded = any(f"seqused{x}" in inputs for x in operator.ragged)
        self._pages: Any = None
        self.sizes: dict[str, int] = {"b": 1}  # of the whole call, by the operator's dimensions
        heads = []
        for name in reversed(operator.required):
            x = form.view(name, inputs[name])
            sizes = dict(zip(form.axes(name, x.dim()), x.shape, strict=False))
            named = zip(operator.letters[name], operator.tensors[name]["dimensions"], strict=True)
            self.sizes |= {size: sizes.get(letter, 1) for letter, size in named}
            heads += [sizes["h"]] if "h" in sizes else []
        self._lengths = {x: self._lengths_along(x, inputs) for x in operator.ragged}
        for suffix, lengths in self._lengths.items():
            self.sizes[operator.ragged[suffix]] = max(lengths, default=0)
        self.sizes["b"] = len(next(iter(self._lengths.values()), range(self.sizes["b"])))
        # Retention's decay follows from the number of the head.
        self._groups = 1 if operator.name == "retention" else max(math.gcd(*heads), 1)
        self._heads = max(heads, default=1)
        self.sequences, self.groups, self.sample = range(self.sizes["b"]), range(self._groups), 1
        self.step = 1  # between the queries that are copied: `sample`, or 1 if the judge samples

    def _lengths_along(self, suffix: str, inputs: Mapping[str, Any]) -> list[int]:
        if f"seqused{suffix}" in inputs:
            return list(inputs[f"seqused{suffix}"].tolist())
        if offsets := self._offsets.get(suffix):
            return [end - start for start, end in itertools.pairwise(offsets)]
        return [self.sizes[self._operator.ragged[suffix]]] * self.sizes["b"]

    def _pairs_of_one(self) -> int:
        """Of a group of the longest of its sequences."""
        chosen = slice(self.sequences.start, self.sequences.stop)
        longest = [max(x[chosen], default=0) for x in self._lengths.values()]
        longest = longest or [self.sizes[x] for x in ("tq", "tk", "t") if x in self.sizes]
        rows = self._heads // self._groups * longest[0]
        pairs = max(rows, _PAIRS_OF_A_KEY) * longest[1] if longest[1:] else rows * _PAIRS_OF_A_STEP
        return max(pairs, 1)

    @property
    def share(self) -> float:
        """Of the call's rows, as if its sequences had one length."""
        return len(self.sequences) * len(self.groups) / self.sizes["b"] / self._groups / self.sample

    @property
    def heads(self) -> range:
        size = self._heads // self._groups
        return range(self.groups.start * size, self.groups.stop * size)

    def within(self, pairs: float, turn: int, place: Place, one_sequence: bool = False) -> Part:
        """Leaves out heads first, then sequences, then queries. `place` is what `locate` gave."""
        part, batch = copy.copy(self), 1 if one_sequence else self.sizes["b"]
        room = max(int(min(pairs / self._pairs_of_one(), batch * self._groups)), 1)
        count = max(room // batch, 1)
        part.groups = _window(self._groups, count, turn, place[1])
        turn //= math.ceil(self._groups / count)
        part.sequences = _window(self.sizes["b"], min(room, batch), turn, place[0])
        if part._pairs_of_one() > pairs and self.sizes.get("tq", 1) > 1:
            part.sample = math.ceil(part._pairs_of_one() / pairs) | 1  # odd, to meet all of a tile
        return part

    def describe(self) -> str:
        """As in "sequences 2:3, heads 8:12"; "" for the whole call."""
        words = [
            f"sequences {self.sequences.start}:{self.sequences.stop}",
            f"heads {self.heads.start}:{self.heads.stop}",
            f"one query in {self.sample}",
        ]
        cut = (len(self.sequences) < self.sizes["b"], len(self.groups) < self._groups)
        return ", ".join(x for x, y in zip(words, (*cut, self.sample > 1), strict=True) if y)

    def is_all_used(self, name: str) -> bool:
        """Whether every element counts. Unused slots may hold anything."""
        return name in self._operator.activations and not (
            (self._is_padded or self._is_paged)
            and (self._operator.tensors[name]["cache"] or self._has_padded_queries())
        )

    def _has_padded_queries(self) -> bool:
        suffix, size = next(iter(self._operator.ragged.items()))
        return suffix not in self._offsets and min(self._lengths[suffix]) < self.sizes[size]

    def locate(self, name: str, tensor: Any) -> Place:
        """The sequence and the group of the first element that is not finite."""
        x = self._form.view(name, tensor)
        axes = self._form.axes(name, x.dim())
        first = torch.unravel_index(x.isfinite().flatten().byte().argmin(), x.shape)
        at = dict(zip(axes, map(int, first), strict=False))
        if offsets := self._offsets.get(self._operator.suffix(name) or ""):
            at["b"] = sum(start <= at.get("t", 0) for start in offsets[1:-1])
        group = at["h"] * self._groups // x.shape[axes.index("h")] if "h" in at else None
        return at.get("b"), group

    def _ranges(self, name: str, shape: Any) -> dict[int, range | None]:
        """For each axis along which the call is cut, what is left; None where it is shared."""
        axes = self._form.axes(name, len(shape))
        sizes = dict(zip(axes, shape, strict=False))
        wanted: dict[str, range | None] = {}
        suffix = self._operator.suffix(name)
        if self._is_paged and self._operator.tensors[name]["cache"]:
            pass
        elif suffix in self._offsets:
            offsets = self._offsets[suffix]
            wanted["t"] = range(offsets[self.sequences.start], offsets[self.sequences.stop])
        elif len(self.sequences) < self.sizes["b"]:
            wanted["b"] = self.sequences if sizes.get("b", 1) > 1 else None
        if len(self.groups) < self._groups:
            each = sizes.get("h", 1) // self._groups
            wanted["h"] = range(self.groups.start * each, self.groups.stop * each) or None
        return {axes.find(letter): span for letter, span in wanted.items()}

    def has_gradient(self, name: str, tensor: Any) -> bool:
        """Whether that input's gradient depends on nothing outside the part."""
        if self.sample > 1 and self._operator.tensors[name]["role"] != "query":
            return False
        return None not in self._ranges(name, self._form.view(name, tensor).shape).values()

    def cut(self, name: str, tensor: Any) -> Any:
        """A copy on the CPU of the part of that tensor, or of its gradient."""
        x = self._form.view(name, tensor.detach())
        for axis, span in self._ranges(name, x.shape).items():
            x = x if span is None else x.narrow(axis, span.start, len(span))
        if self.step > 1 and "tq" in self._operator.tensors[name]["dimensions"]:
            axis = self._form.axes(name, x.dim()).index("t")
            x = x[(slice(None),) * axis + (slice(None, None, self.step),)]
        if self._pages is not None and self._operator.tensors[name]["cache"]:
            x = x[self._pages]
        if self._operator.letters[name].endswith("s"):
            self._require_room(x.numel())
        return x.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def _require_room(self, elements: int) -> None:
        if elements > _LARGEST_MASK:
            raise Unreadable("its mask or bias has over 2^28 elements in the part to be checked")

    def cut_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """With index tensors that count from the part's start, and only the pages in use."""
        first, stop = self.sequences.start, self.sequences.stop
        cut = {}
        for name in self._operator.with_role("index"):
            if name.startswith("cu_seqlens") and name in inputs:
                cut[name] = (inputs[name][first : stop + 1] - inputs[name][first]).cpu()
            elif name in inputs:
                cut[name] = inputs[name][first:stop].to("cpu", copy=True)
        if self._is_paged:
            # The entries past a sequence's end may hold anything.
            table = cut["block_table"].clamp(0, inputs["k"].shape[0] - 1)
            pages, cut["block_table"] = table.unique(return_inverse=True)
            self._pages = pages.long().to(inputs["k"].device)
        for name, x in inputs.items():
            if callable(x):
                pairs = self.sizes["tq"] * self.sizes["tk"]
                self._require_room(len(self.sequences) * len(self.heads) * pairs)
                cut[name] = x(self.sequences, self.heads)[:, :, :: self.step].cpu().contiguous()
            elif name not in cut:
                cut[name] = self.cut(name, x)
        return cut
