"""Binds the parameters of serving kernels whose meaning depends on the function's other ones."""

from __future__ import annotations

from collections.abc import Mapping
from inspect import Parameter

from attncheck._libraries import Meanings

# The parts of Q and K that follow their first dv channels, where a function takes them apart.
TAILS = {"q_pe": "q", "k_pe": "k"}
_SPLIT = {
    "q": ("q_nope",),
    "q_pe": ("q_pe", "q_rope"),
    "k": ("ckv_cache", "ckv"),
    "k_pe": ("kpe_cache", "kpe", "k_pe"),
}
_LATENT_CACHES = ("kv", "kv_cache", "kv_c_and_k_pe_cache", "blocked_k")
_MASKS = ("tree_mask", "custom_mask", "mask", "attn_mask")
# Without the tensor before them, parameters of these names mean something else.
_BESIDE = {
    "indices": ("topk", "index_block", "topk_length"),
    "k_new": ("rotary_cos", "rotary_sin"),
    "rotary_cos": ("rotary_dim", "rotary_interleaved"),
}


class Serving:
    """Amends `bound`, for an operator that has these options.

    `options` says of an opt-in option whether the function reads it, where no parameter of its name
    does. `implied` has the tensors that it is told by others. Cases must meet the `conditions`.
    """

    def __init__(
        self,
        named: Mapping[str, Parameter],
        bound: dict[str, Parameter],
        library: Meanings,
        fixed: Mapping[str, str],
    ) -> None:
        self._named, self._bound, self._library = named, bound, library
        self._fixed = fixed
        self.notes: list[str] = []  # what is not checked
        self.options: dict[str, bool] = {}
        self.implied: dict[str, Parameter] = {}
        self.conditions: list[str] = []
        self.lacks_v = False  # it finds V in K
        self.pool_of_tokens = False  # a cache is [slots, h, d]

    def bind(self) -> None:
        self._bind_new_tokens()
        self._bind_latent_cache()
        self._bind_pages()
        self._bind_tree()
        self._bind_descales()
        for tensor, names in _BESIDE.items():
            for name in () if tensor in self._bound else names:
                self._bound.pop(name, None)
        self._require("indices", "topk!=0")
        self._require("topk_length", "topk!=0 topk_length=yes")
        self._require("rotary_cos", "append=yes rotary_dim!=0")
        for name in ("cache_batch_idx", "cache_leftpad"):
            # Neither goes with a page table, so beside one they must take None.
            if "block_table" not in self._bound and self._require(name, f"{name}=yes"):
                self.notes.append(f"calls without {name}, which has no default")

    def _first(self, *spellings: str) -> Parameter | None:
        return next((self._named[x] for x in spellings if x in self._named), None)

    def _all(self, spellings: Mapping[str, tuple[str, ...]]) -> dict[str, Parameter]:
        """A parameter for each of the names, or else nothing."""
        found = {name: p for name, words in spellings.items() if (p := self._first(*words))}
        return found if len(found) == len(spellings) else {}

    def _require(self, name: str, condition: str) -> bool:
        """A function that has no default for that tensor always gets it."""
        required = name in self._bound and self._bound[name].default is Parameter.empty
        self.conditions += [condition] * required
        return required

    def _bind_new_tokens(self) -> None:
        """Beside k_cache and v_cache, k and v are the new tokens."""
        bound = self._bound
        bound |= self._all(
            {
                "k": ("k_cache", "key_cache"),
                "v": ("v_cache", "value_cache"),
                "k_new": ("k_new", "k"),
                "v_new": ("v_new", "v"),
                "seqused_before": ("seqused_before", "cache_seqlens"),
            }
        )
        self._require("k_new", "append=yes")
        if "k_new" in bound and (offsets := self._first("cu_seqlens_k_new")):
            bound["cu_seqlens_k_new"] = offsets

    def _bind_latent_cache(self) -> None:
        bound = self._bound
        if self._fixed.get("mla") in ("no", "False"):
            return
        if split := self._all(_SPLIT):
            bound |= split
            self.conditions += ["dv<d", "hkv=1"]
        elif "v" not in bound and "size:dv" in bound:
            if "k" not in bound and (cache := self._first(*_LATENT_CACHES)):
                # MLA cannot do without dv, and FlashAttention's kv is a stack of K and V.
                stacks = cache is self._named.get("kv") and bound["size:dv"].default is None
                bound |= {} if stacks and "mla" not in self._fixed else {"k": cache}
        else:
            return
        if "k" in bound:
            self.lacks_v = self.options["mla"] = True
            self.conditions.append("mla=yes")

    def _bind_pages(self) -> None:
        bound = self._bound
        parts = ["page_indptr", "page_indices"]
        csr = {x: bound.pop(x) for x in parts if x in bound}
        csr = csr if len(csr) == len(parts) else {}  # either name alone means something else
        if csr:
            for name in ("cu_seqlens_k", "indices"):
                if bound.get(name) in csr.values():
                    del bound[name]
            bound |= csr
            self.implied = dict.fromkeys(("block_table", "seqused_k"), csr["page_indptr"])
            # With no other word of the lengths, an entry can only be a token.
            self.pool_of_tokens = bound.keys().isdisjoint(("last_page_len", "seqused_k"))
            if self._require("page_indptr", "csr=yes"):
                self.conditions += ["page=1" if self.pool_of_tokens else "page!=0"]
            elif "block_table" not in bound:
                self.conditions += ["page!=0->csr=yes", *["page<=1"] * self.pool_of_tokens]
        self.options["csr"] = bool(csr)
        paged = bool(csr) or "block_table" in bound
        self.options["pool_start"] = paged and self._library.takes_any_pool and "k_pe" not in bound
        if not paged:
            bound.pop("kv_layout", None)

    def _bind_tree(self) -> None:
        bound = self._bound
        positions, mask = self._first("tree_positions", "positions"), self._first(*_MASKS)
        if positions and mask:
            bound |= {"tree_positions": positions, "tree_mask": mask}
        elif "tree_mask" in bound:
            self.conditions += ["tree!=none->window_left=-1", "tree!=none->attention_chunk=0"]
        self.options["tree"] = "tree_mask" in bound
        # A mask that serves other cases too may be required without a tree.
        shared = any(bound.get(x) is bound.get("tree_mask") for x in ("mask", "bias") if x in bound)
        always = self._require("tree_positions", "tree!=none") or (
            not shared and self._require("tree_mask", "tree!=none")
        )
        for name in ("mask", "bias"):
            if name in bound and bound[name] is bound.get("tree_mask"):
                self.conditions.append(f"tree!=none->{name}=none")
                self.options |= {name: False} if always else {}

    def _bind_descales(self) -> None:
        bound = self._bound
        has_descales = {"k_descale", "v_descale"} <= bound.keys()
        by_head = has_descales and not self._library.reads_one_descale
        if has_descales and not by_head and "descales" not in self._fixed:
            self.notes.append(
                "descales that differ by sequence or head: it gets one value throughout, as in "
                'vLLM; fixed="descales=head" checks those'
            )
        by_block = {"k_block_descale", "v_block_descale"} <= bound.keys()
        self.options["descales"] = by_head or by_block
        self.options["fp8_query"] = not bound.keys().isdisjoint(("q_scale", "q_block_descale"))
        if not self._require("k_block_descale", "descales=block") and by_head != by_block:
            self.conditions.append(f"descales!={'block' if by_head else 'head'}")
        for kind, name in (("head", "q_descale"), ("block", "q_block_descale")):
            if self.options["descales"] and self.options["fp8_query"] and name not in bound:
                self.conditions.append(f"descales={kind}->fp8_query=no")
