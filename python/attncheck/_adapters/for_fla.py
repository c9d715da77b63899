"""The chunk and fused recurrent functions of fla-core, whose parameters need no translation."""

from __future__ import annotations

import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any

from attncheck._declare import Unavailable, declare

# Importing FLA initialises CUDA, so workers are forked after importing only what it builds on.
PRELOADED = ("torch._dynamo", "triton")

_LIMITS = {
    "chunk_delta_rule": "hv=h d<=256 dtype=fp16,bf16",
    "fused_recurrent_delta_rule": "hv=h scale>0",
    "chunk_gated_delta_rule": "d<=256",
    "chunk_kda": "d<=256",
    "chunk_rwkv7": "d<=256",
    # Its final state has the dtype of x, and so has the gradient that autograd gives it.
    "fused_recurrent_hgrn": "x.dtype=fp16->dfinal_state.dtype=fp16 "
    "x.dtype=bf16->dfinal_state.dtype=bf16",
}
_FORWARD_ONLY = (
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "fused_recurrent_rwkv7",
)
# What these read from **kwargs.
_GATE_IN_KERNEL = {"use_gate_in_kernel": False, "A_log": None, "dt_bias": None}
_KEYWORDS = {"chunk_gated_delta_rule": _GATE_IN_KERNEL, "chunk_kda": _GATE_IN_KERNEL}
# FLA stops where it knows that Triton compiles a gated backward pass wrongly.
_REFUSALS = "on Hopper GPUs produces incorrect results"


def _signature(function: Callable[..., Any], name: str) -> inspect.Signature:
    own = inspect.signature(function).parameters
    parameters = {key: p for key, p in own.items() if p.kind is not p.VAR_KEYWORD}
    for key, default in _KEYWORDS.get(name, {}).items():
        parameters.setdefault(
            key, inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default)
        )
    if name.endswith("rwkv7"):  # for None, FLA takes the scale of the other operators
        parameters["scale"] = parameters["scale"].replace(default=1.0)
    return inspect.Signature(list(parameters.values()))


def adapter(name: str, device: str) -> Callable[..., Any]:
    if device != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise Unavailable("FLA needs a GPU, or TRITON_INTERPRET=1")
    family = name.removeprefix("chunk_").removeprefix("fused_recurrent_")
    try:
        function = getattr(importlib.import_module(f"fla.ops.{family}"), name)
    except ModuleNotFoundError as error:
        raise Unavailable(f"it needs fla-core, and there is no module {error.name}") from None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dt_bias") is not None:  # KDA's has no axis of heads
            kwargs["dt_bias"] = kwargs["dt_bias"].flatten()
        return function(*args, **kwargs)

    vars(kernel)["__signature__"] = _signature(function, name)
    return declare(
        domain="b>=1 t>=1 " + _LIMITS.get(name, ""),
        refusals=_REFUSALS,
        # Triton multiplies fp32 tiles in tf32.
        profile="tf32" if name.startswith("chunk_") and family != "hgrn" else "default",
        backward=name not in _FORWARD_ONLY,
        compiles=True,
        packages=["fla-core"],
    )(kernel)
