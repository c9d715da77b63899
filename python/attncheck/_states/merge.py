"""The functions that merge partial attention results by their LSEs."""

from __future__ import annotations

import math
from typing import Any

from attncheck._states.arrays import dense_copy, first
from attncheck._states.translation import Translation

# An output and its LSE for each of two parts.
_TWO_PARTS = (
    ("prefix_output", "prefix_lse", "suffix_output", "suffix_lse"),
    ("v_a", "s_a", "v_b", "s_b"),
    ("o_a", "lse_a", "o_b", "lse_b"),
)
# All outputs [rows, parts, h, d], and all LSEs [rows, parts, h].
_ALL_PARTS = (("o_parts", "lse_parts"), ("v", "s"))


class Merge(Translation):
    """As vLLM's merge_attn_states, and FlashInfer's merge_state and merge_states."""

    operators = ("lse_merge",)

    def recognise(self) -> bool:
        required = {*filter(self.is_required, self.own)} - {"output", "out", "output_lse"}
        fitting = (x for x in _TWO_PARTS + _ALL_PARTS if {*x} <= self.own.keys())
        self._parts = next((x for x in fitting if x != ("v", "s") or required == {*x}), ())
        if not self._parts:
            return False
        self.hide(*self._parts, "output_lse")
        self.allow("o_parts")
        self.allow("lse_parts")
        self.take("out", "output", "out")
        # Each of two parts is dense if the parts lie outermost.
        self.settle_layout("tbhd" if self._parts in _TWO_PARTS else "bthd")
        if self._parts in _TWO_PARTS:
            self.require("n=2")
        # vLLM's LSEs are [h, rows]. It alone takes the output first.
        self._heads_first = next(iter(self.own)) == "output" and "prefix_lse" in self.own

        # The declared base is that of the inputs too, so the result needs no conversion.
        self.allow(
            "base", self.declared.get("lse_base", "2" if self.package == "flashinfer" else "e")
        )
        self.declared["lse_base"] = "e"
        takes_both = "prefix_lse" in self.own
        marks = self.declared.get("lse_empty", "-inf,inf" if takes_both else "-inf")
        self.allow("empty", "none", marks)
        self.allow("empty_rows")
        return True

    def run(self, given: dict[str, Any]) -> Any:
        outputs, lses = given["o_parts"], given["lse_parts"]
        parts = [outputs, lses]
        if self._parts in _TWO_PARTS:
            both = [dense_copy(x.T) if self._heads_first else x for x in lses]
            parts = [outputs[0], both[0], outputs[1], both[1]]
        own = dict(zip(self._parts, parts, strict=True))
        lse = None
        if "output_lse" in self.own:
            like = parts[1] if self._parts in _TWO_PARTS else lses[:, 0]
            own["output_lse"] = lse = dense_copy(like) * math.nan
        result = self.call(given, own)
        if lse is None and isinstance(result, (tuple, list)) and len(result) > 1:
            lse = result[1]
        o = first(result) if given.get("out") is None else given["out"]
        return o, lse.T if self._heads_first and lse is not None else lse
