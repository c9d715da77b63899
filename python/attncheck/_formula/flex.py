"""FlexAttention's score_mod and mask_mod, as a formula like softmax attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from attncheck._formula import formula

Mod = Callable[..., Any]


class _NoBatch:
    """Stands for the batch index. Any use of it raises, but that which `and_masks` makes."""

    def __eq__(self, other: object) -> bool:
        raise TypeError

    def __getattr__(self, name: str) -> Any:
        import torch

        if name not in ("new_ones", "new_zeros"):
            raise AttributeError(name)
        return getattr(torch.tensor(0), name)


@dataclass(frozen=True)
class Mods:
    score_mod: Mod | None
    mask_mod: Mod | None

    def _one(self, score: Any, *indices: Any) -> Any:
        import torch

        if self.score_mod:
            score = self.score_mod(score, *indices)
        return torch.where(self.mask_mod(*indices), score, -math.inf) if self.mask_mod else score

    def apply(self, scores: Any) -> Any:
        """To [b, h, tq, tk]. The functions are written for single elements."""
        import torch

        mapped = self._one
        for axis in reversed(range(4)):
            mapped = torch.vmap(mapped, (0, *(0 if i == axis else None for i in range(4))))
        return mapped(scores, *map(torch.arange, scores.shape))

    def read_the_batch(self) -> bool:
        import torch

        try:
            self._one(torch.tensor(0.0), _NoBatch(), *[torch.tensor(0)] * 3)
        except Exception:
            return True
        return False

    def as_bias(self, shape: Sequence[int], errors: Any) -> Any:
        """What they add to any score, if that is one number which fp32 holds exactly; else None."""
        import torch

        from attncheck._formula.bias import only_adds
        from attncheck._formula.shadows import estimate

        if self.score_mod and not only_adds(self.apply, shape):
            return None
        with errors:
            bias = self.apply(torch.zeros(shape))
        return bias if estimate(bias).error is None and (bias < math.inf).all() else None


def mods_of(function: object) -> Mods | None:
    return getattr(function, "__mods__", None)


def flex(
    score_mod: Mod | None = None, mask_mod: Mod | None = None, *, where: str = ""
) -> Callable[..., Any]:
    """Softmax attention with FlexAttention's two functions, as a formula for `op` in `verify`.

    `where` holds conditions on the cases, such as "tk<=1024" for a function that reads a table.
    """
    mods = Mods(score_mod, mask_mod)

    @formula(
        like="softmax_attention", returns="o lse", where=where + " b=1" * mods.read_the_batch()
    )
    def flex_attention(q: Any, k: Any, v: Any, scale: float, mask: Any = None) -> tuple[Any, Any]:
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (k, v))
        scores = mods.apply(q.transpose(1, 2) @ k.mT * scale)
        scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
        is_empty = scores.isneginf().all(-1, keepdim=True)
        scores = scores.masked_fill(is_empty, 0)
        o = scores.softmax(-1).masked_fill(is_empty, 0) @ v
        lse = scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
        return o.transpose(1, 2), lse.transpose(1, 2)

    vars(flex_attention)["__mods__"] = mods
    return flex_attention
