"""The functions that decode the delta rules and Mamba from a pool of states."""

from __future__ import annotations

from typing import Any

from attncheck._states.arrays import expanded, first
from attncheck._states.translation import Translation

_POOLS = ("state_pool", "initial_state", "initial_state_source", "state")
_INDICES = ("state_indices", "ssm_state_indices", "initial_state_indices", "state_batch_indices")
# These keep a head's state as [value, key], and so do functions with their names for the indices.
_SERVERS = ("vllm", "flashinfer", "sglang")


def _one_slot_each(given: dict[str, Any]) -> None:
    if given.get("num_accepted_tokens") is None:
        given["state_indices"] = given["state_indices"][:, 0]


class DeltaRule(Translation):
    """As vLLM's fused_recurrent_gated_delta_rule and fused_sigmoid_gating_delta_rule_update."""

    operators = ("gated_delta_rule", "kda")

    def recognise(self) -> bool:
        if not {"q", "k", "v"} <= self.own.keys() or self._is_for_training():
            return False
        if not self.take_pool(_POOLS, _INDICES):
            return False
        if {"a", "b", "A_log"} <= self.own.keys():
            self.take("g", "a")
            self.take("beta", "b")
            self.take("softplus_beta", "softplus_beta", "beta")
            self.allow("beta_sigmoid", "yes")
            self.require("gate_in_kernel=yes")
        self.take("beta_sigmoid", "beta_is_logit")
        self.take("l2norm", "use_qk_l2norm")
        self.give("is_kda", self.op == "kda")
        self.give("softplus_threshold", 20.0)  # past it, softplus(x) is x in fp32
        if self.package in _SERVERS or self.names["state_indices"] != "state_indices":
            self.allow("transposed_state", "yes")
        if "num_spec_tokens" in self.own:  # FlashInfer's, whose drafts need more than the counts
            self.leave_out_drafts("it has num_spec_tokens too")
        elif "num_accepted_tokens" in self.names and "inplace_final_state" in self.own:
            self.require("drafts=no->t<=1")  # vLLM's stores a state after every token
        return True

    def _is_for_training(self) -> bool:
        """With FLA's interface and optional indices, it is checked with its states' gradients."""
        needs_pool = self.package in _SERVERS or any(map(self.is_required, _INDICES))
        return "output_final_state" in self.own and not needs_pool and "pool" not in self.fixed

    def run(self, given: dict[str, Any]) -> Any:
        _one_slot_each(given)
        return first(self.call(given))


class StateUpdate(Translation):
    """selective_state_update, whose tensors have one token axis, or none."""

    operators = ("selective_scan", "ssd")

    def recognise(self) -> bool:
        if not ({"x", "dt", "A", "B", "C"} <= self.own.keys() and self.take_pool(_POOLS, _INDICES)):
            return False
        self.settle_layout("bthd")
        self.require("varlen!=packed->t=1")
        # With one token, the count of accepted tokens is always 1.
        if "cu_seqlens" in self.names:
            self.require("drafts=yes->varlen=packed")
        elif self.requires_drafts():
            self.notes.append("more than one accepted token, since it takes no cu_seqlens")
        else:
            self.leave_out_drafts("it takes no cu_seqlens, and so gets one token at a time")
        if "out" in self.own:  # its default is None, which vLLM's and SGLang's do not take
            self.own["out"] = self.own["out"].replace(default=self.own["out"].empty)
        if self.op == "ssd":
            self.allow("transposed_state", "yes")
        else:
            self.take("u", "x")
            self.take("delta", "dt")
            self.take("delta_bias", "dt_bias")
            self.take("delta_softplus", "dt_softplus")
        for option in ("D", "dt_bias" if self.op == "ssd" else "delta_bias"):
            if self.is_required(self.names.get(option, option)):
                self.require(f"{option}=yes")
        return True

    def run(self, given: dict[str, Any]) -> Any:
        _one_slot_each(given)
        packed = given.get("cu_seqlens") is not None
        for name in ("u", "delta", "x", "dt", "B", "C", "z", "out"):
            if given.get(name) is not None:
                given[name] = given[name][0] if packed else given[name][:, 0]
        if self.op == "ssd":  # Mamba-2 repeats one number for each head, with strides of 0
            heads, rate = given["state_pool"].shape[1:], given["A"]
            given["dt"] = expanded(given["dt"][..., None], given["x"].shape)
            given["A"] = expanded(rate[:, None, None], heads)
            for name in ("D", "dt_bias"):
                if given.get(name) is not None:
                    given[name] = expanded(given[name][:, None], heads[:2])
        o = first(self.call(given))
        if not hasattr(o, "shape"):
            return o  # `out` is judged, if there is one
        return o[None] if packed else o[:, None]
