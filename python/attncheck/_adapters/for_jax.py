"""jax.nn.dot_product_attention, one implementation at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from attncheck._declare import Declarations, Unavailable, Unsupported, declare

_ALL = "b>=1 tq>=1 tk>=1 dv=d mixed=0"
_DECLARED: dict[tuple[str, str], Declarations] = {
    # Its backward pass stores dP in the dtype of the inputs. XLA has no fp16 product for a CPU.
    ("xla", "host"): {"domain": f"{_ALL} dtype=bf16,fp32", "profile": "default+scores"},
    ("xla", "cuda"): {"domain": _ALL, "profile": "default+scores"},
    ("cudnn", "cuda"): {"domain": f"{_ALL} dtype=fp16,bf16 d%8=0 d<=128 tq%2=0 tk%2=0"},
}


def adapter(backend: str, device: str) -> Callable[..., Any]:
    if (backend, device) not in _DECLARED:
        raise Unavailable("this implementation needs a GPU")
    compiled = jax.jit(
        functools.partial(jax.nn.dot_product_attention, implementation=backend),
        static_argnames=("is_causal", "scale"),
    )

    @declare(**_DECLARED[backend, device])
    @declare(backward=True, compiles=True, workers=8)
    def attention(q: Any, k: Any, v: Any, is_causal: bool, scale: float | None = None) -> Any:
        # Left to itself, XLA multiplies fp32 in tf32 on a GPU.
        with jax.default_matmul_precision("highest" if q.dtype == "float32" else None):
            try:
                return compiled(q, k, v, is_causal=is_causal, scale=scale)
            except NotImplementedError as error:
                raise Unsupported(str(error)) from None

    return attention
