"""The functions that merge partial attention results by their LSEs."""

from __future__ import annotations

import math
from typing import Any

from attncheck._binding import BadResult
from attncheck._states.arrays import agree, dense_copy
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
        if self._heads_first:  # it gets copies, which are written back
            self.require(*(f"lse_parts.stride_{x}!=0" for x in "bth"))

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
        optional = "output_lse" in self.own and not self.is_required("output_lse")
        if not (optional and self.omits_buffers):
            return self._merge(given, "output_lse" in self.own)
        o, lse = self._merge(given, False)
        if lse is None:  # it takes a second call, which must leave the first one's output alone
            spare = {} if given.get("out") is None else {"out": dense_copy(given["out"])}
            _, lse = self._merge(given | spare, True)
        return o, lse

    def _merge(self, given: dict[str, Any], with_buffer: bool) -> tuple[Any, Any]:
        """One call. `with_buffer`: it gets one for the LSE."""
        outputs, lses = given["o_parts"], given["lse_parts"]
        parts = [outputs, lses]
        if self._parts in _TWO_PARTS:
            both = [dense_copy(x.T) if self._heads_first else x for x in lses]
            parts = [outputs[0], both[0], outputs[1], both[1]]
        own = dict(zip(self._parts, parts, strict=True))
        like = parts[1] if self._parts in _TWO_PARTS else lses[:, 0]
        if with_buffer:
            own["output_lse"] = dense_copy(like) * math.nan
        result = self.call(given, own)
        if self._heads_first:  # so that a change to them shows
            lses[0], lses[1] = parts[1].T, parts[3].T

        results = list(result) if isinstance(result, (tuple, list)) else [result]
        if given.get("out") is not None and results and getattr(results[0], "ndim", 3) < 3:
            results.insert(0, None)  # it returned the LSE alone
        o, lse, *_ = *results, None, None
        lse = self._one_lse(lse, own.get("output_lse"), list(like.shape))
        return o, lse.T if self._heads_first and lse is not None else lse

    def _one_lse(self, returned: Any, buffer: Any, shape: list[int]) -> Any:
        """Unless its axes are declared, the LSE has the shape of a part's."""
        if not hasattr(returned, "shape") or returned is buffer:
            return buffer
        if buffer is None and "lse" in self.declared:
            return returned
        if list(returned.shape) not in (shape, [*shape, 1]):
            raise BadResult(f"lse has the shape {list(returned.shape)}, and a part's has {shape}")
        if buffer is not None and not agree(returned.reshape(shape), buffer):
            raise BadResult("it returned other values than it left in output_lse")
        return returned
