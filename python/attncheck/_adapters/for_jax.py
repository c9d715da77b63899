"""jax.nn.dot_product_attention, one implementation at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from attncheck._declare import Declarations, Unavailable, Unsupported, declare

_ALL = "b>=1 tq>=1 tk>=1 dv=d mixed=0"
# XLA multiplies the weight 0 of an unused slot with whatever that holds.
_XLA = f"{_ALL} unused=data"
# cuDNN takes a window that ends at the query, and a mask with a row for each query.
_CUDNN = "window_right=-1,0 window_left!=-1->causal=none->window_right=0 mask!=keys"
_DECLARED: dict[tuple[str, str], Declarations] = {
    # Its backward pass stores dP in the dtype of the inputs. XLA has no fp16 product for a CPU.
    ("xla", "host"): {"domain": f"{_XLA} dtype=bf16,fp32", "profile": "default+scores"},
    ("xla", "cuda"): {"domain": _XLA, "profile": "default+scores"},
    ("cudnn", "cuda"): {"domain": f"{_ALL} {_CUDNN} dtype=fp16,bf16 d%8=0 d<=128 tq%2=0 tk%2=0"},
}


def adapter(backend: str, device: str) -> Callable[..., Any]:
    if (backend, device) not in _DECLARED:
        raise Unavailable("this implementation needs a GPU")
    compiled = jax.jit(
        functools.partial(jax.nn.dot_product_attention, implementation=backend),
        static_argnames=("is_causal", "scale", "local_window_size"),
    )

    @declare(**_DECLARED[backend, device])
    @declare(backward=True, compiles=True)
    def attention(
        q: Any,
        k: Any,
        v: Any,
        bias: Any,
        mask: Any,
        seqused_q: Any,
        seqused_k: Any,
        is_causal: bool,
        local_window_size: tuple[int, int] | None = None,
        scale: float | None = None,
    ) -> Any:
        if local_window_size and is_causal:  # with lengths, cuDNN takes no other right side
            local_window_size = (local_window_size[0], 0)
        # Left to itself, XLA multiplies fp32 in tf32 on a GPU.
        with jax.default_matmul_precision("highest" if q.dtype == "float32" else None):
            try:
                return compiled(
                    *(q, k, v, bias, mask),
                    is_causal=is_causal,
                    scale=scale,
                    query_seq_lengths=seqused_q,
                    key_value_seq_lengths=seqused_k,
                    local_window_size=local_window_size,
                )
            except NotImplementedError as error:
                raise Unsupported(str(error)) from None

    return attention
