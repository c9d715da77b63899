"""causal_conv1d_fn and causal_conv1d_update, whose tokens lie along the last axis."""

from __future__ import annotations

from typing import Any

from attncheck._states.arrays import dense_copy, first, is_at
from attncheck._states.translation import Translation

_POOLS = ("state_pool", "conv_state", "conv_states")
_INDICES = ("state_indices", "conv_state_indices", "cache_indices")


class Convolution(Translation):
    """x is [b, d, t]. Packed, it is [d, all tokens] to prefill, and [all tokens, d] to decode."""

    operators = ("causal_conv1d",)

    def recognise(self) -> bool:
        if "x" not in self.own or not self.take("conv_weight", "weight", "conv_weight"):
            return False
        if not self.take_pool(_POOLS, _INDICES) and not self.op_was_given:
            return False
        self.settle_layout("bthd")
        self.allow("width")
        self._decodes = self.names.get("state_pool") == "conv_state"
        if self._decodes:
            self.require("x.stride_b!=0 x.stride_t!=0 x.stride_d!=0")  # it may overwrite x
        self.take("cu_seqlens", "cu_seqlens", "query_start_loc")
        self.take("max_seqlen", "max_query_len")
        if self.is_required(self.names.get("cu_seqlens", "")):
            self.require("varlen=packed")
        if self.is_required("has_initial_state") and not self.requires_drafts():
            self.leave_out_drafts("it needs has_initial_state")
        if "has_initial_state" in self.own:  # libraries disagree on what None means
            premise = "drafts=no->" * ("num_accepted_tokens" in self.names)
            self.require(f"{premise}has_initial_state=yes")
        self.hide("seq_lens_cpu")
        return True

    def run(self, given: dict[str, Any]) -> Any:
        x, out, offsets = given["x"], given.get("out"), given.get("cu_seqlens")
        if "activation" in given:
            given["activation"] = "silu" if given["activation"] else None
        if offsets is not None and "seq_lens_cpu" in self.own:
            given["seq_lens_cpu"] = (offsets[1:] - offsets[:-1]).tolist()
        # The axis of [b, t, d] that the function does not see, and whether the others swap.
        dropped = 0 if offsets is not None else 1 if self._decodes and x.shape[1] == 1 else None
        swapped = dropped is None or not self._decodes
        for name in ("x", "out"):
            if (tensor := given.get(name)) is not None:
                tensor = tensor if dropped is None else tensor[:, 0] if dropped else tensor[0]
                given[name] = tensor.swapaxes(-1, -2) if swapped else tensor

        before = dense_copy(x) if self._decodes and out is None else None
        o = first(self.call(given))
        if not hasattr(o, "swapaxes") or len(o.shape) != len(given["x"].shape):
            return o  # which is reported, unless there is `out` to judge
        o = o.swapaxes(-1, -2) if swapped else o
        o = o if dropped is None else o[:, None] if dropped else o[None]
        if before is not None and is_at(o, x):  # it returned its result in x, as vLLM's does
            o = dense_copy(o)
            x[...] = before
        return o
